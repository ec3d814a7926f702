"""Runs the fine-tuning recipe of docs/hugging-face.md, and asks the export the held-out questions.

python -m benchmarks.finetune [before] [full] [lora] [nf4] [nf4_transformers]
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

ROOT = Path(__file__).parents[1]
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


def stagewise(*arguments: object) -> str:
    command = [sys.executable, "-m", "trainer", *map(str, arguments)]
    said = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
    print(said, file=sys.stderr)
    return said


def examine(loading: str) -> dict[str, Any]:
    """The held-out loss and the greedy answers of the model that the indented lines load."""
    import torch

    from trainer.nn.quantized import bitsandbytes

    # Left to itself, peft would import bitsandbytes, which fetches a kernel from the hub.
    bitsandbytes()
    names: dict[str, Any] = {}
    exec("\n".join(re.findall("^    (.*)", loading, re.MULTILINE)), names)
    model = names["model"]
    tokenizer = names["tokenizer"]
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ways", nargs="*", help=f"any of before, {', '.join(WAYS)}")
    for way in parser.parse_args().ways or ["before", *WAYS]:
        if way not in ("before", *WAYS):
            parser.error(f"{way} is not among before, {', '.join(WAYS)}")
        with tempfile.TemporaryDirectory() as folder:
            result = examine(BEFORE) if way == "before" else fine_tune(way, Path(folder))
        print(json.dumps({way: result}, indent=2), flush=True)


if __name__ == "__main__":
    main()
