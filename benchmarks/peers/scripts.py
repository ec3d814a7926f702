"""What users would write with TRL and `transformers` in place of each command.

python -m benchmarks.peers.scripts NAME MODEL DATA [FOLDER [STEPS]]

Each imports only what it needs, since its imports are part of its time.
"""

import sys
from typing import Any

NEW_TOKENS = 16
BATCH = 4


def _chats(data: str) -> Any:
    from datasets import load_dataset

    return load_dataset("json", data_files=data, split="train")


def _loaded(model: str) -> tuple[Any, Any]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    weights = AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    return weights, AutoTokenizer.from_pretrained(model, padding_side="left")


def _loss(weights: Any, tokenizer: Any, chats: list[Any]) -> Any:
    batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return weights(**batch, labels=labels).loss


def describe(model: str, data: str) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        print(AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model)).num_parameters())


def tokenize(model: str, data: str) -> None:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    _chats(data).map(lambda chat: tokenizer.apply_chat_template(chat["messages"]))


def train(model: str, data: str, folder: str, steps: str) -> None:
    from trl import SFTConfig, SFTTrainer

    settings = SFTConfig(
        folder,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=BATCH,
        max_steps=int(steps),
        report_to="none",
    )
    weights, tokenizer = _loaded(model)
    trainer = SFTTrainer(weights, settings, train_dataset=_chats(data), processing_class=tokenizer)
    trainer.train(resume_from_checkpoint=int(steps) > 1)


def evaluate(model: str, data: str) -> None:
    import torch

    with torch.no_grad():
        print(_loss(*_loaded(model), _chats(data)[:]["messages"]))


def answer(model: str, data: str) -> None:
    weights, tokenizer = _loaded(model)
    prompts = [chat[:-1] for chat in _chats(data)[:]["messages"]]
    batch = tokenizer.apply_chat_template(
        prompts, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    print(tokenizer.batch_decode(weights.generate(**batch, max_new_tokens=NEW_TOKENS)))


def differentiate(model: str, data: str) -> None:
    _loss(*_loaded(model), _chats(data)[:BATCH]["messages"]).backward()


def save(model: str, data: str, folder: str) -> None:
    for part in _loaded(model):
        part.save_pretrained(folder)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
