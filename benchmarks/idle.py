"""Measured idle time and stash against the simulator's, on emulated stages.

A stage's F, I and W take 80 ms each. Exits 1 where a figure is out of bounds. With --budget,
it compares 1F1B with the planner's choice, in just the memory that V-Half needs.
"""

import argparse

from benchmarks.runs import emulated, train
from trainer.config.compose import compose
from trainer.schedule.registry import NAMES
from trainer.training.preflight import plan_ahead

STAGE_MS = 80
LAYERS_PER_STAGE = 2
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


def under_a_budget(stages: int) -> bool:
    """Whether the planner's choice is faster than 1F1B, where that must recompute."""
    job = [*BUDGETED.split(), f"mesh.pp={stages}", "schedule.microbatches=16", "train.steps=8"]
    plan = plan_ahead(compose([*job, "schedule=v_half", "memory=none", "partition=uniform"]))[0]
    budget_gib = 1.01 * max(stage.memory_gib for stage in plan.stages)
    steps_s = []
    for name in ("1f1b", "auto"):
        run = train([*job, f"schedule={name}", f"memory.budget_gib={budget_gib}"])
        assert run.plan
        steps_s.append(run.summary["train/step_s"])
        recomputing = sum(stage["recompute_s"] > 0 for stage in run.plan["stages"])
        print(
            f"pp{stages} schedule={name}: {run.plan['schedule']}, {recomputing} stages recompute, "
            f"{run.plan['predicted']['step_s']:.3f} s predicted, {steps_s[-1]:.3f} s measured",
            flush=True,
        )
    return steps_s[1] < steps_s[0]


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
