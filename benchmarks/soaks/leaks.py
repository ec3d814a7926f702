"""Memory and open files of every process of a job, early and late in a long run.

python -m benchmarks.soaks.leaks [--steps 2000] [overrides]
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil

from tests.launch.jobs import SMALL, STAGEWISE, Job, rank_pids

RANKS = 4
JOB = [
    *(*SMALL, "mesh.pp=2", "mesh.dp=2", "wandb.mode=offline"),
    *("checkpoint.every=100", "data.eval_fraction=0.05", "train.eval_every=100"),
]
WINDOWS = ((0.2, 0.3), (0.55, 0.65), (0.9, 1.0))  # shares of the run; the first fifth is warm-up
FLAT_MIB = 5.0

Samples = dict[int, list[tuple[float, float, int]]]  # by pid: share of the run, MiB, open files


def sample(job: Job, folder: Path, last: int) -> tuple[Samples, dict[int, str]]:
    samples: Samples = defaultdict(list)
    names = {job.process.pid: "launcher"}
    metrics = folder / "metrics.jsonl"
    while job.process.poll() is None:
        time.sleep(0.5)
        done = metrics.read_bytes().count(b"\n") if metrics.exists() else 0
        if not 0 < done < last:
            continue
        with contextlib.suppress(psutil.NoSuchProcess):
            launcher = psutil.Process(job.process.pid)
            for process in (launcher, *launcher.children(recursive=True)):
                mib = process.memory_info().rss / 2**20
                samples[process.pid].append((done / last, mib, process.num_fds()))
                if process.ppid() == launcher.pid:
                    names[process.pid] = "node"
                elif any("wandb" in word for word in process.cmdline()):
                    names.setdefault(process.pid, f"W&B ({process.name()})")
    return samples, names | {rank_pids(folder, rank)[-1]: f"rank {rank}" for rank in range(RANKS)}


def measure(last: int, overrides: list[str], root: Path) -> bool:
    folder = root / "run"
    job = Job([*STAGEWISE, *JOB, f"train.steps={last}", f"run.dir={folder}", *overrides], root)
    try:
        samples, names = sample(job, folder, last)
        job.finish(0)
    finally:
        job.kill()
    print(f"Medians around steps {[round(last * (low + high) / 2) for low, high in WINDOWS]}")
    flat = []
    for pid, rows in samples.items():
        windows = [[row for row in rows if low <= row[0] <= high] for low, high in WINDOWS]
        if all(windows):
            mib = [round(statistics.median(row[1] for row in rows), 1) for rows in windows]
            files = [statistics.median_low(row[2] for row in rows) for rows in windows]
            flat.append(mib[-1] - mib[0] < FLAT_MIB and files[-1] <= files[0])
            verdict = "flat" if flat[-1] else "GROWS"
            print(f"{names.get(pid, pid):18} MiB {mib!s:24} open files {files!s:14} {verdict}")
    if len(flat) < RANKS:
        sys.exit("The run was too short to sample. Raise --steps.")
    return all(flat)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(not measure(arguments.steps, arguments.overrides, Path(temporary)))
