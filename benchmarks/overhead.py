"""What measuring and logging cost, as a share of a real step.

    python -m benchmarks.overhead [overrides]

The costs are far below the drift between two runs, so each is timed where it happens, on rank 0.
"""

import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import psutil

from tests.pool import Ranks
from trainer.config.compose import compose
from trainer.config.schema import Config
from trainer.parallel.world import World
from trainer.report.terminal import table
from trainer.training.describe import describe
from trainer.training.preflight import ready

WORKLOAD = (
    "model.vocab=16384 model.hidden=256 model.heads=4 model.kv_heads=4 model.mlp=704 "
    "model.layers=12 data.seq_len=256 train.micro_batch_size=1 schedule.microbatches=8 "
    "train.steps=100 wandb.mode=offline"
)
WARMUP_STEPS = 2


def measure(world: World, config: Config) -> dict[str, float]:
    """Seconds per step."""
    from trainer.engine import engine
    from trainer.engine.timings import summarize, timeline
    from trainer.parallel.stopwatch import Stopwatch
    from trainer.schedule.records import StepRecord
    from trainer.tracking.tracker import Tracker
    from trainer.training.session import Session, shared_plan

    model, steps = describe(config), config.train.steps or 0
    plan = shared_plan(config, model, world)
    session = Session(config, model, plan.layout, world)
    tracker = Tracker(config, model, plan, 1, steps) if world.rank == 0 else None
    spent: dict[str, float] = defaultdict(float)

    @contextmanager
    def timing(name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        spent[name] += time.perf_counter() - began

    def timed(name: str, function: Any) -> Any:
        def call(*args: Any) -> Any:
            began = time.perf_counter()
            result = function(*args)
            spent[name] += time.perf_counter() - began
            return result

        return call

    with (
        patch.object(Stopwatch, "switch", timed("clock marks", Stopwatch.switch)),
        patch.object(Stopwatch, "laps", timed("adding up", Stopwatch.laps)),
        patch.object(engine, "summarize", timed("adding up", summarize)),
    ):
        for step in range(1, steps + 1):
            if step == WARMUP_STEPS + 1:
                spent.clear()
            with timing("step"):
                trained = session.step(step, config.optim.lr)
                world.barrier()  # waiting for the slower optimizer is no cost of measuring
                with timing("gathering"):
                    accounts = world.gather(trained.timings)
                    totals, events = tuple(a.totals for a in accounts), timeline(accounts)
                record = StepRecord(
                    step, trained.loss, trained.grad_norm, 0.0, 0, False, totals, events
                )
                if tracker:
                    with timing("tracker"):
                        tracker.log(record)
            if step == steps // 2:  # W&B has started by now
                wandb_s = -_children_cpu_s()
    costs = {name: total_s / (steps - WARMUP_STEPS) for name, total_s in spent.items()}
    costs["wandb"] = (wandb_s + _children_cpu_s()) / (steps - steps // 2)
    if tracker:
        tracker.close("completed")
    return costs


def _children_cpu_s() -> float:
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))


def main(overrides: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        config = ready(compose([*WORKLOAD.split(), f"run.dir={folder}", *overrides]), None)
        assert config.hardware.devices and config.hardware.device
        ranks = Ranks(config.hardware.devices, config.hardware.device)
        try:
            costs = ranks.run(measure, config, deadline_s=3600)[0]
        finally:
            ranks.close()
    step_s, wandb_s = costs.pop("step"), costs.pop("wandb")
    costs |= {"all that holds up a step": sum(costs.values()), "W&B's processes, beside": wandb_s}
    rows = [(name, f"{s * 1e3:.2f}", f"{s / step_s:.2%}") for name, s in costs.items()]
    print(table(("cost", "ms", f"of a {step_s * 1e3:.0f} ms step"), rows, left=("cost",)))


if __name__ == "__main__":
    main(sys.argv[1:])
