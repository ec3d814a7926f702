"""The engine's own costs: `python -m benchmarks.engine [NAME ...]`, by the functions' names."""

import sys
import time
from collections.abc import Callable
from statistics import median, quantiles
from typing import Any
from unittest.mock import patch

from benchmarks.turns import take_turns
from tests.pool import Ranks
from tests.resident import status_bytes
from trainer.config.compose import compose
from trainer.parallel.world import World
from trainer.schedule.records import RankStep
from trainer.training.describe import describe
from trainer.training.preflight import preflight

LLAMA = "model.hidden=256 model.mlp=704 data.seq_len=256 data.document_mask=false"
FIXED = "partition=uniform schedule=1f1b memory=none train.micro_batch_size=1"


def open_session(world: World, overrides: str) -> Any:
    from trainer.training.session import Session, shared_plan

    config, model = preflight(compose(overrides.split()), world.size)
    return Session(config, model, shared_plan(config, model, world).layout, world)


def alternate(world: World, configs: list[str], rounds: int) -> list[list[RankStep]]:
    """Each config's steps, taken in turns after one of warm-up."""
    sessions = [open_session(world, overrides) for overrides in configs]

    def work(session: Any, step: int) -> RankStep:
        session.engine.watch.laps()
        return session.step(step, 1e-4).timings.totals

    return [own.results for own in take_turns(sessions, work, rounds, world).values()]


def on_ranks(size: int, function: Callable[..., Any], *args: Any) -> list[Any]:
    ranks = Ranks(size)
    try:
        return ranks.run(function, *args, deadline_s=900)
    finally:
        ranks.close()


def ratio(tops: list[float], bottoms: list[float]) -> str:
    low, middle, high = quantiles([a / b for a, b in zip(tops, bottoms, strict=True)])
    return f"{middle:.3f} (quartiles {low:.3f} to {high:.3f})"


def split() -> None:
    common = f"{LLAMA} {FIXED} mesh.pp=2 model.layers=8 schedule.microbatches=4"
    memories, schedules = ("none", "recompute"), ("1f1b", "zb_h1")
    configs = [f"{common} memory={m} schedule={s}" for m in memories for s in schedules]
    ranks = on_ranks(2, alternate, configs, 40)
    backward = [
        [sum(s.backward_s + s.recompute_s for s in step) for step in zip(*stages, strict=True)]
        for stages in zip(*ranks, strict=True)
    ]
    for memory, whole, parted in zip(memories, backward[::2], backward[1::2], strict=True):
        print(f"memory={memory}: I plus W over B is {ratio(parted, whole)}")


def recompute() -> None:
    modes = ("none", "selective", "recompute")
    configs = [f"experiment=pp4_32layers partition=uniform memory={mode}" for mode in modes]
    ranks = on_ranks(4, _cpu_time, configs)
    work = [[sum(step) for step in zip(*(r[n][0] for r in ranks), strict=True)] for n in range(3)]
    for n, mode in enumerate(modes):
        held = " ".join(f"{rank[n][1] / 2**20:.1f}" for rank in ranks)
        print(f"memory={mode}: work {ratio(work[n], work[0])}; activations by stage {held} MiB")


def _cpu_time(world: World, configs: list[str]) -> list[tuple[list[float], int]]:
    """By the thread's own clock, so that four ranks on fewer cores do not blur it."""
    sessions = [open_session(world, overrides) for overrides in configs]
    taken = take_turns(
        sessions, lambda each, step: each.step(step, 1e-4), 7, clock=time.thread_time
    )
    seconds = [own.seconds for own in taken.values()]
    meters = [session.engine.memory for session in sessions]
    return [(s, m.peak_bytes - m.resident_bytes) for s, m in zip(seconds, meters, strict=True)]


def executor() -> None:
    for schedule in ("1f1b", "zb_v"):
        overrides = f"{FIXED} mesh.pp=2 schedule={schedule} schedule.microbatches=64"
        micros = [1e6 * seconds for seconds in on_ranks(2, _idle_actions, overrides)]
        print(f"{schedule}: {max(micros):.0f} us per action, with its transfers and bookkeeping")


def _idle_actions(world: World, overrides: str) -> float:
    """The thread's time in a step whose chunks compute nothing, over its actions."""
    import torch

    from trainer.nn.chunk import Chunk, Stash

    session = open_session(world, f"{overrides} model=emulated model.layers=4")
    hidden, loss = torch.zeros(session.config.data.seq_len, 4), torch.zeros(())
    last = len(session.layout.schedule.placement) - 1
    head, stash = session.engine.module.chunks.get(last), Stash([], [], [], None)
    actions, samples = len(session.layout.schedule.actions[world.rank]), []
    with patch.multiple(
        Chunk,
        forward=lambda chunk, *_: (loss if chunk is head else hidden, stash),
        backward=lambda *_: hidden,
    ):
        for step in range(1, 22):
            batches = session.batches(step, 0)
            began = time.thread_time()
            session.engine.train_batch(batches, 0.0)
            samples.append((time.thread_time() - began) / actions)
    return median(samples)


def scaling() -> None:
    counts = (8, 16, 40, 80)
    common = f"{LLAMA} {FIXED} mesh.pp=2 model.layers=2"
    ranks = on_ranks(2, alternate, [f"{common} schedule.microbatches={m}" for m in counts], 7)
    for n, count in enumerate(counts):
        step_s = median(step.step_s for step in ranks[0][n])
        peaks = " ".join(f"{rank[n][-1].peak_bytes / 2**20:.2f}" for rank in ranks)
        print(
            f"{count} microbatches: {step_s:.3f} s a step, {1e3 * step_s / (count + 1):.1f} ms per "
            f"slot (microbatches + pp - 1); peak by stage {peaks} MiB"
        )


def start() -> None:
    shape = "model.layers=24 model.hidden=1280 model.heads=10 model.mlp=3456 model.vocab=16384"
    for precision in ("fp32", "bf16"):
        overrides = f"{FIXED} {shape} mesh.pp=4 data.seq_len=16 train.precision={precision}"
        for rank, (own, grown, total) in enumerate(on_ranks(4, _resident, overrides)):
            print(
                f"{precision}, {total / 1e6:.0f}M parameters, rank {rank}: peak RSS grew "
                f"by {grown / 2**30:.2f} GiB, {grown / own:.2f} x its own state"
            )


def _resident(world: World, overrides: str) -> tuple[int, int, int]:
    import trainer.training.session  # noqa: F401  (its imports belong to the interpreter)

    before = status_bytes("VmRSS")
    session = open_session(world, overrides)
    engine, total = session.engine, sum(p.numel for p in describe(session.config).params.values())
    return engine.memory.resident_bytes, status_bytes("VmHWM") - before, total


if __name__ == "__main__":
    from benchmarks import engine  # the ranks must find these functions under an importable name

    for name in sys.argv[1:] or ("split", "recompute", "executor", "scaling", "start"):
        getattr(engine, name)()
