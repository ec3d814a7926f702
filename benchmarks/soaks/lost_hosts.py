"""Loses hosts of a running job at random, brings them back, and compares it with a calm run.

python -m benchmarks.soaks.lost_hosts [--losses 20] [--seed 0]

The hosts are network namespaces, so this needs root and sshd. The model is emulated, so that three
stages are faster than two on any number of cores, and a host that is back pays.
"""

import argparse
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.soaks.soak import passes
from tests.launch.jobs import STAGEWISE, Job, losses, steps, wait_for
from tests.launch.network import Host, linked_hosts, ssh_servers

JOB = [
    *("model=emulated", "model.layers=6", "train.global_batch_size=6", "train.micro_batch_size=1"),
    *("hardware=cpu", "schedule=1f1b", "partition=analytic", "wandb.mode=disabled"),
    *("optim.decay_steps=100000", "optim.warmup_steps=1"),
]
ELASTIC = [
    *("launcher.hostfile=hostfile", "launcher.min_nodes=2", "mesh.pp=3", "train.steps=100000"),
    *("checkpoint.every=2", "train.hang_timeout_s=12"),
]
INSTANT = ["model.forward_ms=0", "model.input_grad_ms=0", "model.weight_grad_ms=0"]


class Watch:
    """Reads a job's output, in which every change of hosts begins a new start."""

    def __init__(self, job: Job, folder: Path) -> None:
        self.job = job
        self.folder = folder

    def starts(self) -> int:
        assert self.job.process.poll() is None, self.job.output
        return (self.folder / "logs/rank-0.log").read_text().count("--- rank 0, process")

    def await_step(self, starts_before: int, nodes: int) -> None:
        """Wait for a step on so many hosts, of a start later than `starts_before`."""
        wait_for(lambda: self.starts() > starts_before)
        begun_ns = time.time_ns()
        metrics = self.folder / "metrics.jsonl"
        size = metrics.stat().st_size

        def has_stepped() -> bool:
            nonlocal size
            self.starts()
            before = size
            size = metrics.stat().st_size  # a resume first cuts the file back to its checkpoint
            is_new = size > before and metrics.stat().st_mtime_ns > begun_ns
            return is_new and steps(self.folder)[-1]["pipeline/nodes"] == nodes

        wait_for(has_stepped)


def lose_and_return(watch: Watch, victim: Host, how: str) -> float:
    """Return the seconds from the loss to the next step."""
    starts = watch.starts()
    lost_at = time.monotonic()
    if how == "killed":
        victim.kill()
    else:
        victim.set_links("down")
    watch.await_step(starts, nodes=2)
    took_s = time.monotonic() - lost_at
    starts = watch.starts()
    if how == "killed":
        victim.boot()
    else:
        victim.set_links("up")
    watch.await_step(starts, nodes=3)
    return took_s


def soak(count: int, seed: int, root: Path) -> bool:
    chance = random.Random(seed)
    folder = root / "soaked"
    (root / "hostfile").write_text("alpha slots=1\nbeta slots=1\ngamma slots=1\n")
    pauses_s = defaultdict(list)
    with (
        linked_hosts("desk", "alpha", "beta", "gamma") as (desk, *hosts),
        ssh_servers(hosts, root / "ssh") as ssh,
    ):
        job = Job(desk.command(*STAGEWISE, *JOB, *ELASTIC, f"run.dir={folder}"), root, ssh)
        job.reach_step(folder, 3)
        for number in range(1, count + 1):
            time.sleep(chance.uniform(0, 1.5))
            victim = chance.choice(hosts)
            how = chance.choice(["killed", "cut off"])
            pauses_s[how].append(lose_and_return(Watch(job, folder), victim, how))
            print(f"{number}: {victim.name} {how}, {pauses_s[how][-1]:.1f} s", flush=True)
        os.kill(job.process.pid, signal.SIGTERM)
        job.finish(128 + signal.SIGTERM)
        left = [program for host in hosts for program in host.programs()]
    logged = [row["step"] for row in steps(folder)]
    calm = root / "calm"
    once = ["mesh.pp=1", f"train.steps={logged[-1]}", f"run.dir={calm}"]
    Job([*STAGEWISE, *JOB, *INSTANT, *once], root).finish(0)
    for how, seconds in sorted(pauses_s.items()):
        median_s = statistics.median(seconds)
        print(f"{len(seconds)} {how}: a step after {median_s:.1f} s, {max(seconds):.1f} s at most")
    is_calm = np.allclose(losses(folder), losses(calm), rtol=1e-5, atol=0)
    checks = {
        f"each of {logged[-1]} steps logged once": logged == [*range(1, logged[-1] + 1)],
        "the same losses, to rounding": is_calm,
        "no process left": not left,
    }
    return passes(checks)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--losses", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(not soak(arguments.losses, arguments.seed, Path(temporary).resolve()))
