"""Measured idle time and stash against the simulator's, on emulated stages.

A stage's F, I and W take 80 ms each. Exits 1 where a figure is out of bounds. With --budget,
it compares 1F1B, V-Half and the planner's choice, in just the memory that V-Half needs.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from statistics import median
from typing import Any

from benchmarks.runs import emulated, train
from benchmarks.turns import take_turns
from tests.pool import Ranks
from trainer.config.compose import compose
from trainer.parallel.world import World
from trainer.planning.plan import Plan
from trainer.schedule.registry import NAMES
from trainer.training.preflight import plan_ahead, preflight

STAGE_MS = 80
LAYERS_PER_STAGE = 2
ROUNDS = 3
# Real layers, since an emulated one stashes only its input and recomputing it saves nothing.
BUDGETED = "model.layers=16 model.hidden=64 model.mlp=176 data.seq_len=128 train.micro_batch_size=1"
PRODUCT_S = 0.002


def compare(name: str, stages: int, microbatches: int, tolerance: float) -> bool:
    run = train(
        [
            *emulated(stages * LAYERS_PER_STAGE, STAGE_MS / LAYERS_PER_STAGE),
            f"mesh.pp={stages}",
            f"schedule={name}",
            *(["schedule.chunks=2"] if name == "interleaved" else []),
            f"schedule.microbatches={microbatches}",
            "train.steps=4",
        ]
    )
    assert run.plan
    idle, simulated = run.summary["pipeline/idle_fraction"], run.plan["predicted"]["idle_fraction"]
    stash, planned = ([s["peak_stash"] for s in rows] for rows in (run.stages, run.plan["stages"]))
    good = abs(idle - simulated) <= tolerance and stash == planned
    print(
        f"{name:12} {stages:6} {microbatches:12} {simulated:9.4f} {idle:8.4f} {stash[0]:7g} "
        f"{'as simulated' if stash == planned else f'{stash}, not {planned}'}"
        f"{'' if good else '  MISSED'}",
        flush=True,
    )
    return good


def _waiting(product: Callable[..., Any]) -> Callable[..., Any]:
    def slow(*args: Any) -> Any:
        time.sleep(PRODUCT_S)
        return product(*args)

    return slow


def race(world: World, jobs: list[list[str]]) -> list[tuple[Plan, list[float]]]:
    """Each job's plan and step times, taken in turns after a step that warms up.

    Every matrix product also waits, as a host does for its device, so that the stages need no core
    each. The profiler, which reads a thread's CPU time, is therefore given the wall clock.
    """
    from trainer.nn import matmul
    from trainer.training.session import Session, shared_plan

    time.thread_time = time.perf_counter
    for name in ("forward_product", "logits_product", "input_gradient", "add_weight_gradient"):
        setattr(matmul, name, _waiting(getattr(matmul, name)))
    plans, sessions = [], []
    for job in jobs:
        config, model = preflight(compose(job), world.size)
        plans.append(shared_plan(config, model, world))
        sessions.append(Session(config, model, plans[-1].layout, world))
    taken = take_turns(sessions, lambda session, step: session.step(step, 1e-4), ROUNDS, world)
    return [(plan, own.seconds) for plan, own in zip(plans, taken.values(), strict=True)]


def under_a_budget(stages: int) -> bool:
    """Whether the planner's choice is within 2% of the fastest, where 1F1B must recompute."""
    job = [*BUDGETED.split(), f"mesh.pp={stages}", f"schedule.microbatches={4 * stages}"]
    plan = plan_ahead(compose([*job, "schedule=v_half", "memory=none", "partition=uniform"]))[0]
    job.append(f"memory.budget_gib={1.01 * max(stage.memory_gib for stage in plan.stages)}")
    jobs = [[*job, f"schedule={name}"] for name in ("1f1b", "v_half", "auto")]
    with tempfile.TemporaryDirectory() as cache, closing(Ranks(stages)) as ranks:
        os.environ["STAGEWISE_CACHE"] = cache  # these profiles are of no use to other jobs
        results = ranks.run(race, jobs, deadline_s=3600)[0]
    for each, (plan, seconds) in zip(jobs, results, strict=True):
        recomputing = sum(stage.recompute_s > 0 for stage in plan.stages)
        print(
            f"pp{stages} {each[-1]}: {plan.layout.schedule.name}, recomputing on {recomputing} of "
            f"its stages, {plan.predicted.step_s:.2f} s predicted, {median(seconds):.2f} s taken",
            flush=True,
        )
    steps_s = [median(seconds) for _, seconds in results]
    return steps_s[-1] <= 1.02 * min(steps_s)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", type=int, nargs="+", default=[4, 8])
    parser.add_argument("--schedules", nargs="+", choices=NAMES)
    parser.add_argument("--budget", action="store_true")
    options = parser.parse_args()
    stages, names = options.stages, options.schedules or NAMES
    if options.budget:
        faster = [under_a_budget(p) for p in stages]
        return 0 if all(faster) else 1
    cases = [("1f1b", 4, n, 0.02) for n in (4, 32) if 4 in stages and not options.schedules]
    for p in stages:
        cases += [(n, p, 16, 0.02 if (n, p) == ("1f1b", 4) else 0.03) for n in names]
    print("schedule     stages microbatches simulated measured stash 0")
    results = [compare(*case) for case in cases]
    return 0 if all(results) else 1


if __name__ == "__main__":
    raise SystemExit(main())
