"""Times every command from its start to its exit, beside its nearest peer or its floor.

python -m benchmarks.commands [--tiny] [--rounds N] [--only NAME]...

The job fine-tunes SmolLM2-135M-Instruct on `examples/ferry`, with 4 chats a step. Ours has two
stages, and a peer is one process on both cores. Each round starts with empty caches.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

from huggingface_hub import snapshot_download

from benchmarks.peers.scripts import BATCH, NEW_TOKENS
from benchmarks.turns import in_turn
from trainer.launch.wire import reserved_port
from trainer.report.terminal import table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parents[1]
TRAINED = ROOT / "examples/ferry/train.jsonl"
HELD_OUT = ROOT / "examples/ferry/held_out.jsonl"
STAGEWISE = [sys.executable, "-m", "trainer"]
SCRIPT = [sys.executable, "-m", "benchmarks.peers.scripts"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
DEEPSPEED = [Path(sys.executable).with_name("deepspeed"), "--num_accelerators=2"]

Command = list[object]


class Row(NamedTuple):
    name: str
    ours: Command
    peer_name: str
    peer: list[Command]  # one after another
    launcher: Sequence[object] = STAGEWISE


def rows(model: Path, folder: Path, port: int) -> list[Row]:
    """In an order in which each finds what it needs."""
    run = folder / "run"
    data = [f"model.pretrained={model}", f"data.path={TRAINED}", f"data.eval_path={HELD_OUT}"]
    # A sequence of this length is one chat.
    job = [*data, "data.seq_len=64", f"train.global_batch_size={BATCH}", "mesh.pp=2"]
    step = [*job, "train.steps=1"]

    def trl(name: str, steps: int = 1) -> Command:
        return ["train", model, TRAINED, folder / name, steps]

    def under(name: str, *launcher: object) -> Row:
        ours: Command = [*step, f"run.dir={folder / name}"]
        return Row(f"under {name}", ours, "TRL", [trl(f"beside-{name}")], launcher)

    return [
        Row("plan", ["plan", *step], "floor: a model on `meta`", [["describe", model, TRAINED]]),
        Row("prepare", ["prepare", *job], "`datasets.map`", [["tokenize", model, TRAINED]]),
        Row("a step and a save", [*step, f"run.dir={run}"], "TRL", [trl("trl")]),
        Row("a resume", [*job, "train.steps=2", f"run.dir={run}"], "TRL", [trl("trl", 2)]),
        Row("eval", ["eval", run], "`transformers`", [["evaluate", model, HELD_OUT]]),
        Row(
            "generate",
            ["generate", "--max-tokens", NEW_TOKENS, run],
            "`transformers`",
            [["answer", model, HELD_OUT]],
        ),
        Row("verify", ["verify", *job], "floor: one backward", [["differentiate", model, TRAINED]]),
        Row(
            "export",
            ["export", run, folder / "export"],
            "`save_pretrained`",
            [["save", model, TRAINED, folder / "saved"]],
        ),
        Row("report", ["report", run], "none", []),
        Row(
            "a sweep of two",
            ["-m", *step, "optim.lr=1e-5,2e-5", f"run.dir={folder / 'sweep'}"],
            "TRL, twice",
            [trl("first"), trl("second")],
        ),
        under("torchrun", *TORCHRUN, "-m", "trainer"),
        under("deepspeed", *DEEPSPEED, f"--master_port={port}", "--module", "trainer"),
    ]


def seconds_of(commands: list[Command], folder: Path) -> float:
    caches = {"STAGEWISE_CACHE": f"{folder}/cache", "HF_DATASETS_CACHE": f"{folder}/datasets"}
    environment = os.environ | caches | {"WANDB_MODE": "offline"}
    began = time.perf_counter()
    for command in commands:
        words = [str(word) for word in command]
        done = subprocess.run(words, cwd=ROOT, env=environment, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{' '.join(words)} failed:\n{(done.stdout + done.stderr)[-3000:]}")
    return time.perf_counter() - began


def contenders(row: Row) -> dict[str, list[Command]]:
    return {"ours": [[*row.launcher, *row.ours]], "peer": [[*SCRIPT, *each] for each in row.peer]}


def tiny_copy(model: Path, folder: Path) -> Path:
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    sizes = {"num_hidden_layers": 2, "hidden_size": 72, "intermediate_size": 128, "head_dim": 8}
    config = AutoConfig.from_pretrained(model, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="shrink the model to two small layers")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", action="append", help="later rows need 'a step and a save'")
    arguments = parser.parse_args()
    model = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.jinja"]))
    times: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as kept:
        if arguments.tiny:
            model = tiny_copy(model, Path(kept))
        for number in range(1, arguments.rounds + 1):
            with tempfile.TemporaryDirectory() as name, reserved_port() as port:
                folder = Path(name)
                for row in rows(model, folder, port):
                    if arguments.only and row.name not in arguments.only:
                        continue
                    for who, commands in in_turn(contenders(row).items(), number):
                        seconds = seconds_of(commands, folder)
                        times[row.name, row.peer_name][who].append(seconds)
                        print(f"{row.name}, {who}: {seconds:.1f} s", file=sys.stderr)
    lines = [
        (name, f"{median(taken['ours']):.1f}", peer, f"{median(taken['peer']):.1f}")
        for (name, peer), taken in times.items()
    ]
    print(table(("command", "seconds", "peer", "seconds"), lines, left=("command", "peer")))


if __name__ == "__main__":
    main()
