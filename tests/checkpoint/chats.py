"""Tiny models that learn one answer, and what an export of them does when loaded as it says."""

import json
import textwrap

import torch
import torch.nn.functional as F
import transformers

from tests.data.samples import SPECIALS, chat, jsonl, write_tokenizer
from trainer.config.compose import compose
from trainer.config.mesh import Mesh
from trainer.export.command import export
from trainer.training.preflight import ready

END, IM_START, IM_END = (SPECIALS.index(t) for t in ("</s>", "<|im_start|>", "<|im_end|>"))
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)
TAUGHT = ("Wind?", "No")
HELD_OUT = [("Tide?", "It is low."), ("Which quay?", "The north one.")]
_TEXT = {
    "vocab_size": 400,
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "intermediate_size": 64,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "pad_token_id": None,
}
_SPARSE = {"num_local_experts": 4, "num_experts_per_tok": 2}
_TOWER = {"model_type": "pixtral", "hidden_size": 64, "intermediate_size": 64, "head_dim": 32}
_OWN = {
    "mixtral": _SPARSE | {"intermediate_size": 40},
    "gpt_oss": _SPARSE,
    "gemma2": {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 32},
    "gpt2": dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0),
}


def save_base(kind, folder, stop=IM_END, edit=None, dtype=torch.float32, **settings):
    """A model with a tokenizer and a chat template. `edit(model)` may change its weights."""
    torch.manual_seed(0)
    text = _TEXT | _OWN.get(kind, {}) | {"eos_token_id": [END, stop]} | settings
    if kind == "mistral3":
        tower = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=tower)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        config = transformers.AutoConfig.for_model(kind, **text)
        model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        if edit:
            edit(model)
    model.to(dtype).save_pretrained(folder)
    write_tokenizer(folder)
    # Without a class, the tokenizer would get the rules and tokens that the model's type has.
    names = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(names))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def forget_chat_tokens(model):
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight[END + 1 : len(SPECIALS)] = 0


def job(folder, source, *overrides):
    """The config that the command would give its ranks, for a run in `folder / "run"`."""
    data = jsonl(folder / "chats.jsonl", [chat(*TAUGHT)] * 4)
    held_out = jsonl(folder / "held_out.jsonl", [chat(*turns) for turns in HELD_OUT])
    usual = (
        f"model.pretrained={source} data.path={data} data.eval_path={held_out} data.seq_len=48 "
        f"run.dir={folder / 'run'} hardware=cpu partition=analytic wandb.mode=disabled mesh.pp=1 "
        "train.global_batch_size=2 train.precision=fp32 train.steps=12 optim.lr=0.02"
    )
    return ready(compose([*usual.split(), *overrides]))


def _train(world, config):
    from trainer.training.loop import train

    return train(config, world, lambda: 0, lambda facts: None)


def fine_tune(pool, config):
    """Train, and return the run's last held-out loss."""
    size = Mesh.of(config.mesh).size
    assert pool(size).run(_train, config) == [0] * size
    with open(f"{config.run.dir}/metrics.jsonl") as rows:
        return [row["eval/loss"] for row in map(json.loads, rows) if "eval/loss" in row][-1]


def exported(capsys, run, out, merge=False):
    """Export, and run the lines that are printed. Return the model, its tokenizer and the text."""
    capsys.readouterr()
    export(run, out, merge)
    said = capsys.readouterr().out
    lines = [line for line in said.splitlines() if line.startswith("    ")]
    names = {}
    exec(textwrap.dedent("\n".join(lines)), names)
    return names["model"], names["tokenizer"], said


def _prompt(tokenizer, question):
    messages = chat(question)["messages"]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


@torch.no_grad()
def held_out_loss(model, tokenizer):
    losses = []
    for turns in HELD_OUT:
        tokens = torch.tensor(tokenizer.apply_chat_template(chat(*turns)["messages"])["input_ids"])
        start = len(_prompt(tokenizer, turns[0]))
        logits = model(input_ids=tokens[None]).logits[0, start - 1 : -1].float()
        losses.append(F.cross_entropy(logits, tokens[start:], reduction="none"))
    return torch.cat(losses).mean().item()


def answer(model, tokenizer):
    prompt = _prompt(tokenizer, TAUGHT[0])
    tokens = model.generate(input_ids=torch.tensor([prompt]), max_new_tokens=8)
    return tokenizer.decode(tokens[0, len(prompt) :])
