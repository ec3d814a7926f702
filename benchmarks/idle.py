"""Measured idle time and stash against the simulator's, on emulated stages.

A stage's F, I and W take 80 ms each. Exits 1 where a figure is out of bounds. With --budget,
it compares 1F1B with the planner's choice, in just the memory that V-Half needs.
"""

import argparse
import time
from contextlib import closing
from statistics import median

from benchmarks.runs import emulated, train
from tests.pool import Ranks
from trainer.config.compose import compose
from trainer.parallel.world import World
from trainer.schedule.registry import NAMES
from trainer.training.preflight import plan_ahead, preflight

STAGE_MS = 80
LAYERS_PER_STAGE = 2
ROUNDS = 5
# Real layers, since an emulated one stashes only its input and recomputing it saves nothing.
BUDGETED = "model.layers=32 model.hidden=128 model.mlp=352 data.seq_len=256 partition=analytic"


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


def race(world: World, jobs: list[list[str]]) -> list[list[float]]:
    """Each job's step times, taken in turns after a step that warms up."""
    from trainer.training.session import Session, shared_plan

    sessions = []
    for job in jobs:
        config, model = preflight(compose(job), world.size)
        sessions.append(Session(config, model, shared_plan(config, model, world).layout, world))
    seconds: list[list[float]] = [[] for _ in jobs]
    for step in range(1, ROUNDS + 2):
        for n in range(len(jobs))[:: (-1) ** step]:
            world.barrier()
            began = time.perf_counter()
            sessions[n].step(step, 1e-4)
            seconds[n].append(max(world.all_gather(time.perf_counter() - began)))
    return [each[1:] for each in seconds]


def under_a_budget(stages: int) -> bool:
    """Whether the planner chooses V-Half, and it is faster, where 1F1B must recompute."""
    job = [*BUDGETED.split(), f"mesh.pp={stages}", "schedule.microbatches=64"]
    plan = plan_ahead(compose([*job, "schedule=v_half", "memory=none", "partition=uniform"]))[0]
    job.append(f"memory.budget_gib={1.01 * max(stage.memory_gib for stage in plan.stages)}")
    jobs = [[*job, f"schedule={name}"] for name in ("1f1b", "auto")]
    plans = [plan_ahead(compose(each))[0] for each in jobs]
    with closing(Ranks(stages)) as ranks:
        times = ranks.run(race, jobs, deadline_s=3600)[0]
    for each, plan, seconds in zip(jobs, plans, times, strict=True):
        recomputing = sum(stage.recompute_s > 0 for stage in plan.stages)
        print(
            f"pp{stages} {each[-1]}: {plan.layout.schedule.name}, {recomputing} stages recompute, "
            f"{plan.predicted.step_s:.2f} s predicted, {median(seconds):.2f} s measured"
        )
    ratio = median(a / b for a, b in zip(*times, strict=True))
    print(f"1F1B takes {ratio:.3f} times as long.", flush=True)
    return plans[1].layout.schedule.name == "v_half" and ratio > 1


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
