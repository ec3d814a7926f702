"""Kills a job again and again, and compares its end with that of an undisturbed run.

python -m benchmarks.soaks.soak [--kills 50] [--seed 0] [--saves | --full-disk]

`--saves` kills only while a checkpoint is being written, with `checkpoint.keep_best` on. It forks
its ranks and has no launcher, so that a start takes about a second.

`--full-disk` fills the disk under that job in place of each kill. It mounts a small tmpfs, so run
it under `unshare --map-root-user --mount`.
"""

import argparse
import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.launch.jobs import SMALL, STAGEWISE, Job, losses, rank_pids, steps, wait_for
from tests.pool import Ranks
from trainer.checkpoint.best import ranked
from trainer.checkpoint.manifest import open_checkpoint, verify_files
from trainer.config.compose import compose
from trainer.config.schema import Config
from trainer.parallel.world import World
from trainer.training.preflight import preflight

RANKS = 4
JOB = [*SMALL, "mesh.pp=2", "mesh.dp=2", "model.dropout=0.1", "data.shuffle=true"]
STEPS_PER_KILL = 8  # more than a start gets to take
GONE_S = 15
DISK_BYTES = 2**24


def newest(folder: Path) -> int:
    names = (path.name.removeprefix("step-") for path in folder.glob("checkpoints/step-*"))
    return max((int(name) for name in names if name.isdigit()), default=0)


def kill_once(job: Job, folder: Path, chance: random.Random) -> tuple[str, str]:
    """Returns whom it killed, and when."""
    saved = newest(folder)
    if chance.random() < 0.1:
        time.sleep(chance.uniform(0, 2))
        job.process.kill()
        return "the launcher", "starting"
    wait_for(lambda: newest(folder) > saved or job.process.poll() is not None)
    assert job.process.poll() is None, job.output
    assert not saved or f"Resuming from {folder}/checkpoints/step-{saved}." in job.output
    time.sleep(chance.uniform(0, 3 * steps_s(folder)))
    if chance.random() < 0.3:  # saves are short, so chance alone would seldom hit one
        while not saving(folder) and job.process.poll() is None:
            time.sleep(0.001)
    victim = chance.randrange(RANKS + 2)
    pid = rank_pids(folder, victim)[-1] if victim < RANKS else job.process.pid
    moment = "saving" if saving(folder) else "training"
    os.kill(pid, signal.SIGKILL)
    return "a rank" if victim < RANKS else "the launcher", moment


def steps_s(folder: Path) -> float:
    return min((step["train/step_s"] for step in steps(folder)), default=0.05)


def saving(folder: Path) -> bool:
    return any(folder.glob("checkpoints/.*step-*"))


def final_files(folder: Path) -> dict[str, dict[str, object]]:
    """The checksums of all weights and optimizer state."""
    stored = open_checkpoint(folder / f"checkpoints/step-{newest(folder)}")
    verify_files(stored)
    return stored.manifest.files


def soak(kills: int, seed: int, root: Path) -> bool:
    chance = random.Random(seed)
    last = STEPS_PER_KILL * (kills + 2)
    command = [*STAGEWISE, *JOB, f"train.steps={last}"]
    calm, folder = root / "calm", root / "soaked"
    # W&B adds a process that must not be left either.
    soaked = [*command, f"run.dir={folder}", "checkpoint.every=1", "wandb.mode=offline"]
    tally: Counter[tuple[str, str]] = Counter()
    slowest_s = 0.0
    with contextlib.ExitStack() as stack:

        def launch(words: list[str]) -> Job:
            job = Job(words, root)
            stack.callback(job.kill)
            return job

        launch([*command, f"run.dir={calm}"]).finish(0, limit_s=1800)
        for count in range(1, kills + 1):
            job = launch(soaked)
            whom, moment = kill_once(job, folder, chance)
            killed_at = time.monotonic()
            job.finish(1 if whom == "a rank" else -signal.SIGKILL, GONE_S)
            took_s = time.monotonic() - killed_at
            slowest_s = max(slowest_s, took_s)
            tally[whom, moment] += 1
            print(f"{count}: {whom}, {moment}; gone in {took_s:.1f} s, at step {newest(folder)}")
        launch(soaked).finish(0, limit_s=1800)
    checks = {
        f"no process left after {GONE_S} s (longest: {slowest_s:.1f} s)": slowest_s < GONE_S,
        "each step logged once": [row["step"] for row in steps(folder)] == [*range(1, last + 1)],
        "the same losses": losses(folder) == losses(calm),
        "the same bits in weights and optimizer state": final_files(folder) == final_files(calm),
    }
    for (whom, moment), count in sorted(tally.items()):
        print(f"{count:3} kills of {whom} while {moment}")
    return passes(checks)


def passes(checks: dict[str, bool]) -> bool:
    for check, held in checks.items():
        print(f"{'yes' if held else 'NO '} {check}")
    return all(checks.values())


def train_rank(world: World, config: Config) -> int:
    from trainer.training.loop import train

    return train(config, world, lambda: 0, lambda facts: None)


def kill_a_save(ranks: Ranks, config: Config, chance: random.Random) -> bool:
    """Kill one rank or all during a save. Return whether that left the save unfinished."""
    folder = Path(str(config.run.dir))
    saved = newest(folder)
    target = saved + chance.randint(2, 3)
    with ThreadPoolExecutor(1) as thread:
        job = thread.submit(ranks.run, train_rank, config)
        while not (has_draft(folder, target) or newest(folder) >= target):
            assert not job.done(), job.result()
            time.sleep(0.001)
        time.sleep(chance.uniform(0, 0.02))
        for process in chance.sample(ranks.processes, chance.randint(1, ranks.size)):
            process.kill()
        assert job.exception(), "the job outlived its kill"
    check_whole(folder, target - 1)
    return has_draft(folder, newest(folder) + 1)


def has_draft(folder: Path, step: int) -> bool:
    return any(folder.glob(f"checkpoints/.partial-step-{step}-*"))


def fill_the_disk(ranks: Ranks, config: Config, chance: random.Random) -> bool:
    """Keep the disk full from some step on, until the job has failed for it."""
    folder = Path(str(config.run.dir))
    target, ballast = newest(folder) + chance.randint(1, 3), folder.with_name("ballast")
    with ThreadPoolExecutor(1) as thread, ballast.open("wb", buffering=0) as file:
        job = thread.submit(ranks.run, train_rank, config)
        wait_for(lambda: newest(folder) >= target or job.done())
        time.sleep(chance.uniform(0, 0.05))
        while not job.done():
            with contextlib.suppress(OSError):
                file.write(bytes(DISK_BYTES))
            time.sleep(0.001)
    ballast.unlink()
    assert "The disk is full" in str(job.exception()), job.exception()
    check_whole(folder, target)
    return True


def check_whole(folder: Path, at_least: int) -> None:
    assert newest(folder) >= at_least, "a whole checkpoint was lost"
    for checkpoint in folder.glob("checkpoints/step-*"):
        verify_files(open_checkpoint(checkpoint))


def soak_disk(kills: int, seed: int, root: Path) -> bool:
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={DISK_BYTES}", "none", root], check=True)
    try:
        return soak_saves(kills, seed, root, fill_the_disk)
    finally:
        subprocess.run(["umount", "--lazy", root], check=True)


def soak_saves(
    kills: int,
    seed: int,
    root: Path,
    disturb: Callable[[Ranks, Config, random.Random], bool] = kill_a_save,
) -> bool:
    chance, ranks = random.Random(seed), Ranks(2)
    calm, folder = root / "calm", root / "soaked"
    job = [*SMALL, "mesh.pp=2", "model.dropout=0.1", "data.shuffle=true", "optim.lr=0.05"]
    job += ["optim.decay_steps=100000", "data.eval_fraction=0.1", "train.eval_batches=1"]
    job += ["train.eval_every=2", "checkpoint.keep_best=true", "checkpoint.keep=1"]

    def configured(folder: Path, last: int, *more: str) -> Config:
        return preflight(compose([*job, f"run.dir={folder}", f"train.steps={last}", *more]))[0]

    config, made, cut_short = configured(folder, 100_000, "checkpoint.every=1"), 0, 0
    try:
        while cut_short < kills:
            made, cut_short = made + 1, cut_short + disturb(ranks, config, chance)
            print(
                f"{made} starts, {cut_short} saves cut short; at step {newest(folder)}", flush=True
            )
        last = newest(folder) + 2
        ranks.run(train_rank, configured(folder, last, "checkpoint.every=1"))
        ranks.run(train_rank, configured(calm, last, "checkpoint.background=false"))
    finally:
        ranks.close()
    evaluated, expected = (
        {row["step"]: row["eval/loss"] for row in steps(run) if "eval/loss" in row}
        for run in (folder, calm)
    )
    best = f"step-{min(expected, key=expected.__getitem__)}"
    checks = {
        "each step logged once": [row["step"] for row in steps(folder)] == [*range(1, last + 1)],
        "the same losses and evaluations": (losses(folder), evaluated) == (losses(calm), expected),
        "the same bits in weights and optimizer state": final_files(folder) == final_files(calm),
        f"the best checkpoint is {best}": next(iter(ranked(folder / "checkpoints"))).name == best,
    }
    return passes(checks)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--saves", dest="run", action="store_const", const=soak_saves, default=soak)
    parser.add_argument("--full-disk", dest="run", action="store_const", const=soak_disk)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(not arguments.run(arguments.kills, arguments.seed, Path(temporary).resolve()))
