"""Runs that exist only in the simulator, with seeded noise and planted faults."""

import random
from collections import Counter
from dataclasses import astuple, dataclass, field
from itertools import pairwise
from statistics import median

from trainer.config.compose import compose
from trainer.diagnosis.findings import Diagnosis
from trainer.planning.planner import make_plan
from trainer.schedule.actions import ChunkCost
from trainer.schedule.records import RankStep, StepRecord
from trainer.schedule.simulator import simulate
from trainer.training.preflight import preflight

EMULATED = [
    "model=emulated",
    "model.layers=64",
    "model.forward_ms=2",
    "model.input_grad_ms=2",
    "model.weight_grad_ms=2",
    "mesh.pp=4",
    "mesh.dp=2",
    "schedule=1f1b",
    "schedule.microbatches=16",
    "partition=uniform",
]


def planned(overrides):
    config, model = preflight(compose(overrides))
    return config, model, make_plan(config, model, {})


def slow_layers(layers, factor=1.2):
    return f"model.layer_factors={[factor if n in layers else 1 for n in range(64)]}"


@dataclass
class Cluster:
    """How the machines differ from what the plan assumes."""

    slow_ranks: dict = field(default_factory=dict)  # rank: factor
    dear_kinds: dict = field(default_factory=dict)  # kind of unit: factor
    slow_links: dict = field(default_factory=dict)  # (replica, stage, next stage): seconds
    data_s: dict = field(default_factory=dict)  # step: seconds, on the last rank
    peak_share: float = 1.0  # of the predicted memory
    critical_batch_size: float | None = None
    core_waits: dict = field(default_factory=dict)  # rank: share of the step
    optimizer_s: float = 0.0
    noise: float = 0.03
    seed: int = 0

    def record(self, model, plan, step):
        rng, layout = random.Random(f"{self.seed} {step}"), plan.layout
        mesh, schedule = layout.mesh, layout.schedule
        drift = rng.uniform(1 - 3 * self.noise, 1 + 3 * self.noise)
        # The first step warms up, and in the third something else takes one rank's core.
        upset = {rng.randrange(mesh.size): 3.0} if self.noise and step in (1, 3) else {}
        pace = [
            drift
            * rng.gauss(1, self.noise)
            * self.slow_ranks.get(r, 1)
            * upset.get(r, 1)
            * plan.rated[mesh.place(r).stage]
            for r in range(mesh.size)
        ]
        costs = []
        for chunk, cost in enumerate(plan.chunk_costs):
            # Where they say all, the units are taken: a plan's chunks may count slow devices in.
            if mesh.tp == 1 and set(layout.recompute) == {"none"}:
                units = [astuple(plan.unit_costs[n])[:3] for n in layout.units(chunk)]
                cost = [sum(times) for times in zip(*units, strict=True)]
            for n in layout.units(chunk):
                unit, more = plan.unit_costs[n], self.dear_kinds.get(model.units[n].kind, 1) - 1
                times = unit.forward_s, unit.input_grad_s, unit.weight_grad_s
                cost = [time + more * own for time, own in zip(cost, times, strict=True)]
            costs.append(cost)
        timelines, paces = [], []
        for dp in range(mesh.dp):
            peers = [[mesh.rank(s, dp, tp=tp) for tp in range(mesh.tp)] for s in range(mesh.pp)]
            paces.append([max(pace[rank] for rank in ranks) for ranks in peers])
            scaled = [
                ChunkCost(*(time * paces[dp][stage] for time in cost))
                for cost, stage in zip(costs, schedule.placement, strict=True)
            ]
            links = pairwise(schedule.placement)
            delays = [self.slow_links.get((dp, *sorted(pair)), 0.0) for pair in links]
            timelines.append(
                simulate(schedule, scaled, delays if self.slow_links else plan.transfer_s)
            )
        data_s = self.data_s.get(step, 0.0)
        step_s = max(timeline.span_s for timeline in timelines) + data_s + self.optimizer_s
        ranks = []
        for rank in range(mesh.size):
            stage, dp, _, _ = mesh.place(rank)
            events, work_s = timelines[dp].stages[stage], Counter()
            for action, start, end in events:
                work_s[action.kind, action.chunk] += (end - start) * pace[rank] / paces[dp][stage]
            forward_s = sum(time for (kind, _), time in work_s.items() if kind == "F")
            busy_s = sum(end - start for _, start, end in events)
            ranks.append(
                RankStep(
                    rank, stage, f"node{rank // mesh.tp}", step_s, events[-1].end_s,
                    forward_s, work_s.total() - forward_s, 0.0, busy_s - work_s.total(),
                    step_s - busy_s, data_s * (rank == mesh.size - 1), 0.0, self.optimizer_s,
                    dict(work_s), 0,
                    int(plan.stages[stage].memory_gib * 2**30 * self.peak_share), 0.0,
                    core_wait_s=self.core_waits.get(rank, 0.0) * step_s,
                )
            )  # fmt: skip
        return StepRecord(
            step, 1.0, 1.0, 0.1, 0, False, tuple(ranks), timelines[0],
            critical_batch_size=self.critical_batch_size,
        )  # fmt: skip

    def diagnosis(self, config, model, plan, steps=6):
        diagnosis = Diagnosis(config, model, plan)
        for step in range(1, steps + 1):
            diagnosis.observe(self.record(model, plan, step))
        return diagnosis

    def findings(self, overrides):
        return self.diagnosis(*planned(overrides)).findings()

    def gain(self, overrides, remedy):
        """The share of the time per sequence that the remedy really saves."""
        times = []
        for _, model, plan in (planned(overrides), planned([*overrides, *remedy])):
            step_s = median(self.record(model, plan, n).ranks[0].step_s for n in range(4, 9))
            times.append(step_s / plan.layout.global_batch_size)
        return 1 - times[1] / times[0]
