"""What share of a planned step it takes one rank to read and lay out the step's chats.

python -m benchmarks.data.layout
"""

import tempfile
import time
from pathlib import Path
from statistics import median

import torch

from benchmarks.peers.chats import ChatShape, Words, write_chats, write_tokenizer
from benchmarks.peers.workloads import WORKLOADS
from tests.planning.plans import settled
from trainer.data.prepare import open_data
from trainer.planning.planner import make_plan
from trainer.training.feeds import feed_for

CLUSTER = "model=llama3_8b hardware=h100 hardware.devices=64 train.global_batch_size=512"
JOBS = {
    "agent": (f"{WORKLOADS['agent']} mesh.pp=2", ChatShape()),
    "512 chats of 8,000 tokens in 20 turns": (CLUSTER, ChatShape(1000, 20, 100, 170, 40)),
    "the same in 100 turns": (CLUSTER, ChatShape(1000, 100, 20, 34, 8)),
}
ROUNDS = 5


def measure(overrides: str, shape: ChatShape, folder: Path) -> str:
    words = Words(4096)
    write_tokenizer(folder / "tokenizer", words)
    write_chats(folder / "chats.jsonl", words, shape)
    files = f"data.path={folder / 'chats.jsonl'} data.tokenizer={folder / 'tokenizer'}"
    job = f"{overrides} {files} partition=analytic"
    config, model = settled(job)
    data = open_data(config, model.vocab)[0]
    plan = make_plan(*settled(job), {})
    size = plan.layout.global_batch_size
    feed = feed_for(config, model, data, plan.layout, rank=0)
    seconds = []
    for step in range(ROUNDS):
        began = time.process_time()
        feed.training(plan.layout, step * size, size).batches(torch.device("cpu"), None)
        seconds.append(time.process_time() - began)
    step_s = plan.predicted.step_s
    return (
        f"{median(seconds) * 1e3:.1f} ms of {step_s:.2f} s, or {median(seconds) / step_s:.2%} "
        f"({plan.layout.mesh}, {plan.layout.schedule.microbatches} microbatches)"
    )


if __name__ == "__main__":
    for name, (overrides, shape) in JOBS.items():
        with tempfile.TemporaryDirectory() as temporary:
            print(f"{name}: {measure(overrides, shape, Path(temporary))}", flush=True)
