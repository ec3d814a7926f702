"""How long `stagewise plan` takes, and how much memory, from a laptop's case to a cluster's.

python -m benchmarks.planning
"""

import json
import os
import subprocess
import sys
import time

from trainer.report.terminal import table

TRILLION = (
    "model=gpt3_175b model.layers=128 model.hidden=25600 model.heads=160 model.vocab=51200 "
    "hardware=a100_80g mesh.pp=64 mesh.tp=8 mesh.dp=6 train.global_batch_size=3072"
)
CASES = {
    "12 layers on 2 CPU ranks": "model.layers=12 model.vocab=16384 partition=analytic hardware=cpu",
    "1T on 3,072, layout given": f"{TRILLION} schedule=1f1b train.micro_batch_size=1",
    "1T on 3,072, mesh given": TRILLION,
    "llama3_70b on 24, little memory": "model=llama3_70b hardware=h100 mesh.pp=3 mesh.tp=8",
    "llama3_70b on 512, mesh search": (
        "model=llama3_70b hardware=h100 hardware.devices=512 train.global_batch_size=1024"
    ),
    "llama3_70b on 64 at 128K, mesh search": (
        "model=llama3_70b hardware=h100 hardware.devices=64 data.seq_len=131072 "
        "train.global_batch_size=32"
    ),
    "qwen3_235b_a22b on 256, mesh search": (
        "model=qwen3_235b_a22b hardware=h100 hardware.devices=256 data.seq_len=4096 "
        "train.global_batch_size=2048"
    ),
}


def measure(overrides: str) -> tuple[str, ...]:
    command = [sys.executable, "-m", "trainer", "plan", "--json", *overrides.split()]
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        plan = json.load(child.stdout)
        usage = os.wait4(child.pid, 0)[2]
    times = (time.perf_counter() - began, usage.ru_utime + usage.ru_stime)
    mesh = " x ".join(f"{axis}{size}" for axis, size in plan["mesh"].items())
    layout = f"{mesh}, {plan['schedule']}"
    return layout, *(f"{seconds:.1f}" for seconds in times), f"{usage.ru_maxrss / 1024:.0f}"


if __name__ == "__main__":
    rows = [(name, *measure(overrides)) for name, overrides in CASES.items()]
    print(table(("case", "plan", "wall s", "CPU s", "peak MiB"), rows, left=("case", "plan")))
