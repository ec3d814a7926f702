"""Predicted against measured step time and memory, on two real stages.

    python -m benchmarks.predictions [--rounds N] [--quick | --agent]

The contenders of one shape live side by side in the same two ranks and take turns, step by step.
The machine drifts, so the ranks profile each layout anew just before each of its steps, as they do
when training starts, and the step is set against the time that this profile predicts.

With --agent the steps are trees of chats. Their memory is planned for the worst step, so its error
may be large, but must never be negative.
"""

import argparse
import os
import shutil
import tempfile
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.peers.chats import ChatShape, Words, write_chats, write_tokenizer
from benchmarks.peers.workloads import WORKLOADS
from benchmarks.turns import in_turn
from tests.pool import Ranks
from trainer.config.compose import compose
from trainer.parallel.world import World
from trainer.planning.hardware import GIB
from trainer.planning.planner import make_plan
from trainer.report.terminal import table
from trainer.training.describe import describe
from trainer.training.preflight import preflight

COMMON = "hardware=cpu mesh.pp=2 train.global_batch_size=8"
SHAPES = {
    "heavy head": "model.layers=8 model.hidden=256 model.vocab=16384 data.seq_len=256",
    "deep": "model.layers=16 model.hidden=192 data.seq_len=256",
    "gpt2, tied": "model.family=gpt2 model.layers=6 model.hidden=384 model.vocab=4096",
}
CHOSEN = "schedule=auto"
CONTENDERS = (
    CHOSEN,
    "schedule=1f1b schedule.microbatches=8",
    "schedule=gpipe schedule.microbatches=4 memory=recompute",
    "schedule=interleaved schedule.chunks=2 schedule.microbatches=4",
    "schedule=zb_h1 schedule.microbatches=8 memory=selective",
    "schedule=zb_v schedule.microbatches=8",
)
AGENT_CONTENDERS = (
    CHOSEN,
    *(f"schedule.microbatches={count}" for count in (2, 3, 4, 6, 8)),
    "schedule=1f1b",
    "schedule=interleaved",
    "schedule=zb_h1",
)
# Without recomputation, no layout of the deep shape fits in this.
BUDGET = "memory.budget_gib=0.075"
WARMUP_ROUNDS = 1


class Result(NamedTuple):
    layout: str
    predicted_s: list[float]
    steps_s: list[float]
    predicted_gib: float
    measured_gib: float
    budget_gib: float


def race(world: World, contenders: list[str], rounds: int, cache: str) -> list[Result]:
    from trainer.training.profiles import shared_profiles
    from trainer.training.session import Session, shared_plan

    plans, sessions, pinned = [], [], []
    for overrides in contenders:
        config, model = preflight(compose(overrides.split()), world.size)
        plans.append(shared_plan(config, model, world))
        sessions.append(Session(config, model, plans[-1].layout, world))
        pinned.append(preflight(compose([*overrides.split(), *plans[-1].pins]), world.size)[0])
    steps, predictions = [[] for _ in contenders], [[] for _ in contenders]
    for step in range(1, WARMUP_ROUNDS + rounds + 1):
        for n in in_turn(range(len(sessions)), step):
            if step > WARMUP_ROUNDS:
                if world.rank == 0:
                    shutil.rmtree(Path(cache, "profiles"))
                if profiles := shared_profiles(pinned[n], model, world):
                    predictions[n].append(make_plan(pinned[n], model, profiles).predicted.step_s)
            world.barrier()
            sessions[n].engine.watch.laps()
            steps[n].append(sessions[n].step(step, 1e-4).timings.totals)
    return [
        Result(
            f"{plan.layout.schedule.name} {plan.layout.schedule.microbatches}x"
            f"{plan.steps.typical.tokens if plan.steps else plan.layout.micro_batch_size} "
            f"{list(plan.cuts)}",
            predicted,
            [totals.step_s for totals in own[WARMUP_ROUNDS:]],
            plan.stages[world.rank].memory_gib,
            own[-1].peak_bytes / GIB,
            plan.budget_gib,
        )
        for plan, own, predicted in zip(plans, steps, predictions, strict=True)
    ]


def speed(one: Result, other: Result) -> float:
    """How many times faster `one` is, as the median of paired rounds."""
    return median(b / a for a, b in zip(one.steps_s, other.steps_s, strict=True))


def agent_shape(folder: Path) -> str:
    """Write the workload's data, and return its overrides."""
    words = Words(describe(compose(WORKLOADS["agent"].split())).vocab)
    write_tokenizer(folder / "tokenizer", words)
    write_chats(folder / "chats.jsonl", words, ChatShape())
    data = f"data.path={folder / 'chats.jsonl'} data.tokenizer={folder / 'tokenizer'}"
    return f"{WORKLOADS['agent']} {data}"


def main(cache: str) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--quick", action="store_true", help="only the two under a budget")
    parser.add_argument("--agent", action="store_true", help="only the workload of chats")
    arguments = parser.parse_args()
    races = {} if arguments.quick else {name: (shape, CONTENDERS) for name, shape in SHAPES.items()}
    races["deep, budget"] = (f"{SHAPES['deep']} {BUDGET}", ("memory=auto", "memory=recompute"))
    if arguments.agent:
        races = {"agent": (agent_shape(Path(cache)), AGENT_CONTENDERS)}
    ranks, rows, time_errors, memory_errors, notes = Ranks(2), [], [], [], []
    try:
        for name, (shape, contenders) in races.items():
            commands = [f"{COMMON} {shape} {contender}" for contender in contenders]
            stages = ranks.run(race, commands, arguments.rounds, cache)
            for contender, *both in zip(contenders, *stages, strict=True):
                step_s = median(map(max, both[0].steps_s, both[1].steps_s))
                pairs = zip(both[0].predicted_s, both[0].steps_s, strict=True)
                time_errors.append(median(a / b for a, b in pairs) - 1)
                memory_errors += [stage.predicted_gib / stage.measured_gib - 1 for stage in both]
                if any(stage.measured_gib > stage.budget_gib for stage in both):
                    notes.append(f"{name}, {contender}: OVER THE BUDGET")
                errors = (f"{error:+.1%}" for error in (time_errors[-1], *memory_errors[-2:]))
                rows.append((name, contender, both[0].layout, f"{step_s:.3f}", *errors))
            chosen, *others = stages[0]
            lead = min(speed(chosen, other) for other in others)
            notes.append(f"{name}: {contenders[0]} runs at {lead:.3f}x the fastest of the others")
    finally:
        ranks.close()
    header = ("shape", "asked", "layout", "step s", "time", "memory 0", "memory 1")
    print(table(header, rows, left=header[:3]), "", *notes, sep="\n")
    error, bias = median(map(abs, time_errors)), median(time_errors)
    print(f"Time: median error {error:.1%} over {len(rows)} configs, and {bias:+.1%} with its sign")
    print(f"Memory: errors from {min(memory_errors):+.1%} to {max(memory_errors):+.1%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:  # the user's own profiles are left alone
        os.environ.update(STAGEWISE_CACHE=cache, DS_ACCELERATOR="cpu")
        main(cache)
