"""Runs the fine-tuning recipe of docs/hugging-face.md, and asks the export the held-out questions.

python -m benchmarks.learning.finetune [before] [full] [lora] [nf4] [nf4_transformers] [reasoning]

`reasoning` teaches one chat of two turns, under a template that drops reasoning from the history.
Its export must then reason in both turns, and stop by itself.
"""

import argparse
import json
import re
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
RECIPE = shlex.split(f"""
    model.pretrained={BASE} mesh.pp=2
    data.path=examples/ferry/train.jsonl data.eval_path=examples/ferry/held_out.jsonl
    data.seq_len=128 train.global_batch_size=2 train.steps=12 train.eval_every=4
""")
WAYS = {"full": ["optim.lr=2e-4"], "lora": ["optim.lr=2e-3", "lora.rank=16", "train.steps=20"]}
WAYS["nf4"] = [*WAYS["lora"], "lora.quantize=nf4"]
WAYS["nf4_transformers"] = [*WAYS["nf4"], "model.backend=transformers"]
BEFORE = f"""
    from transformers import AutoModelForCausalLM, AutoTokenizer
    model = AutoModelForCausalLM.from_pretrained("{BASE}", dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained("{BASE}")
"""
LAST_THOUGHT_ONLY = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}"
    "{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)
# Each turn's question, reasoning and answer. A model wrote them.
TURNS = [
    ("The ferry leaves at 9 and takes 2 hours. When is it in?", "9 plus 2 is 11.", "At 11."),
    ("And if it is an hour late?", "11 plus 1 is 12.", "At noon."),
]
REASONING = shlex.split(f"""
    model.pretrained={BASE} mesh=single data.seq_len=128 train.global_batch_size=1 train.steps=16
    optim.lr=2e-4 optim.warmup_steps=2
""")


def stagewise(*arguments: object) -> str:
    command = [sys.executable, "-m", "trainer", *map(str, arguments)]
    said = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
    print(said, file=sys.stderr)
    return said


def loaded(loading: str) -> tuple[Any, Any]:
    """The model and the tokenizer that the indented lines load."""
    from trainer.nn.quantized import bitsandbytes

    # Left to itself, peft would import bitsandbytes, which fetches a kernel from the hub.
    bitsandbytes()
    names: dict[str, Any] = {}
    exec("\n".join(re.findall("^    (.*)", loading, re.MULTILINE)), names)
    return names["model"], names["tokenizer"]


def examine(loading: str) -> dict[str, Any]:
    """The held-out loss and the greedy answers of a model."""
    import torch

    model, tokenizer = loaded(loading)
    tokenizer.padding_side = "left"
    lines = (ROOT / "examples/ferry/held_out.jsonl").read_text().splitlines()
    chats = [json.loads(line)["messages"] for line in lines]
    prompts = tokenizer.apply_chat_template(
        [chat[:1] for chat in chats], add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    total, count = 0.0, 0
    with torch.no_grad():
        for chat, ids, mask in zip(chats, prompts.input_ids, prompts.attention_mask, strict=True):
            question = ids[mask.bool()].tolist()
            answer = tokenizer(chat[1]["content"] + tokenizer.eos_token).input_ids
            labels = torch.tensor([[-100] * len(question) + answer])
            total += model(torch.tensor([question + answer]), labels=labels).loss * len(answer)
            count += len(answer)
        written = model.generate(**prompts, max_new_tokens=20, do_sample=False)
    answers = tokenizer.batch_decode(
        written[:, prompts.input_ids.shape[1] :], skip_special_tokens=True
    )
    taught = sum(answer == chat[1]["content"] for answer, chat in zip(answers, chats, strict=True))
    return {
        "held_out_loss": round(float(total / count), 4),
        "as_taught": f"{taught} of {len(chats)}",
        "answers": {chat[0]["content"]: text for chat, text in zip(chats, answers, strict=True)},
    }


def fine_tune(way: str, folder: Path) -> dict[str, Any]:
    began = time.monotonic()
    stagewise(*RECIPE, *WAYS[way], f"run.dir={folder / 'run'}", "wandb.mode=disabled")
    train_s = round(time.monotonic() - began)
    loading = stagewise("export", folder / "run", folder / "export")
    rows = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
    return {
        "train_s": train_s,
        "eval/loss": {
            row["step"]: round(row["eval/loss"], 4) for row in rows if "eval/loss" in row
        },
        **examine(loading),
    }


def reason(folder: Path) -> dict[str, Any]:
    """Teach the chat, and then hold it with the export, which sees its own earlier answer."""
    messages = []
    for question, thought, answer in TURNS:
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "reasoning_content": thought, "content": answer})
    (folder / "chat.jsonl").write_text(json.dumps({"messages": messages}))
    (folder / "chat.jinja").write_text(LAST_THOUGHT_ONLY)
    files = [f"data.path={folder / 'chat.jsonl'}", f"data.chat_template={folder / 'chat.jinja'}"]
    stagewise(*REASONING, *files, f"run.dir={folder / 'run'}", "wandb.mode=disabled")
    model, tokenizer = loaded(stagewise("export", folder / "run", folder / "export"))
    history = []
    written = []
    for question, _, _ in TURNS:
        history.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(
            history, add_generation_prompt=True, return_tensors="pt"
        )
        tokens = model.generate(**prompt, max_new_tokens=40, do_sample=False)
        written.append(tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :]))
        answer = written[-1].rpartition("</think>")[2].removesuffix("<|im_end|>")
        history.append({"role": "assistant", "content": answer})
    taught = [f"<think>{thought}</think>{answer}<|im_end|>" for _, thought, answer in TURNS]
    right = sum(said == wanted for said, wanted in zip(written, taught, strict=True))
    return {"as_taught": f"{right} of {len(TURNS)}", "turns": written}


def result_of(way: str, folder: Path) -> dict[str, Any]:
    if way == "before":
        return examine(BEFORE)
    return reason(folder) if way == "reasoning" else fine_tune(way, folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    ways = ["before", *WAYS, "reasoning"]
    parser.add_argument("ways", nargs="*", help=f"any of {', '.join(ways)}")
    for way in parser.parse_args().ways or ways:
        if way not in ways:
            parser.error(f"{way} is not among {', '.join(ways)}")
        with tempfile.TemporaryDirectory() as folder:
            result = result_of(way, Path(folder))
        print(json.dumps({way: result}, indent=2), flush=True)


if __name__ == "__main__":
    main()
