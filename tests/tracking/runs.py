"""Runs without ranks: the simulator stands in for the engine, behind the real tracker."""

import json
from collections import defaultdict
from dataclasses import replace

from trainer.config import stored
from trainer.config.compose import compose
from trainer.planning.planner import make_plan
from trainer.schedule.actions import ChunkCost
from trainer.schedule.records import RankStep, StepRecord
from trainer.schedule.simulator import peak_stash, simulate
from trainer.tracking.tracker import Tracker
from trainer.training.preflight import preflight

DEFAULTS = (
    "model=emulated",
    "mesh.pp=4",
    "schedule=1f1b",
    "schedule.microbatches=32",
    "partition=uniform",
    "wandb.mode=disabled",
)
MIXTURE = ("model=tiny_moe", "model.experts=4", "mesh.pp=2", "mesh.dp=2", "mesh.ep=2")
OPTIMIZER_S = 0.002
OTHER_S = 0.001


class SimulatedRun:
    def __init__(self, folder, *overrides, slow_stage=None):
        config, self.model = preflight(compose([*DEFAULTS, *overrides]))
        self.config = replace(config, run=replace(config.run, dir=str(folder)))
        self.folder = folder
        self.plan = make_plan(self.config, self.model, {})
        schedule = self.plan.layout.schedule
        costs = [
            ChunkCost(*(s * (1.5 if stage == slow_stage else 1) for s in cost))
            for stage, cost in zip(schedule.placement, self.plan.chunk_costs, strict=True)
        ]
        self.timeline = simulate(schedule, costs, self.plan.transfer_s)
        self.ranks = tuple(self._rank(rank) for rank in range(self.plan.layout.mesh.size))
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "resolved.yaml").write_text(stored.dump(self.config))

    def _rank(self, rank):
        layout = self.plan.layout
        stage = layout.mesh.place(rank).stage
        work_s = defaultdict(float)
        for action, start_s, end_s in self.timeline.stages[stage]:
            work_s[action.kind, action.chunk] += end_s - start_s
        forward_s = sum(s for (kind, _), s in work_s.items() if kind == "F")
        return RankStep(
            rank=rank,
            stage=stage,
            host="node",
            step_s=self.timeline.span_s + OPTIMIZER_S + OTHER_S,
            span_s=self.timeline.stages[stage][-1].end_s,
            forward_s=forward_s,
            backward_s=sum(work_s.values()) - forward_s,
            recompute_s=0.0,
            tp_s=0.0,
            wait_s=self.timeline.span_s - sum(work_s.values()),
            data_s=0.0,
            reduce_s=0.0,
            optimizer_s=OPTIMIZER_S,
            work_s=dict(work_s),
            sent_bytes=2**20,
            peak_bytes=2**20 * (stage + 1),
            peak_stash=peak_stash(layout.schedule)[stage],
        )

    def record(self, step, **changes):
        record = StepRecord(step, 6 / step, 1.0, 1e-3, 100 * step, False, self.ranks, self.timeline)
        return replace(record, **changes)

    def tracker(self, first_step=1, last_step=20):
        return Tracker(self.config, self.model, self.plan, first_step, last_step)

    def train(self, first_step, last_step, status="completed", cause=None):
        """With no status, the tracker is left open."""
        tracker = self.tracker(first_step, last_step if status == "completed" else 2 * last_step)
        for step in range(first_step, last_step + 1):
            tracker.log(self.record(step))
        if status:
            tracker.close(status, cause)
        return tracker

    def rows(self):
        return [_strict(line) for line in (self.folder / "metrics.jsonl").read_text().splitlines()]

    def read(self, name):
        return _strict((self.folder / name).read_text())


def _strict(text):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)
