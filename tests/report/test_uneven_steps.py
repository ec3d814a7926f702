"""Metrics, findings and re-cuts on simulated steps of chats, which differ widely in size."""

import json
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
import pytest

from tests.report.simulated import planned
from tests.report.test_recutting import follow
from trainer.data.prepare import open_data
from trainer.diagnosis.findings import Diagnosis
from trainer.planning.costs.analytic import rescaled
from trainer.planning.costs.workload import Workload, microbatch
from trainer.schedule.graph import Graph
from trainer.schedule.records import RankStep, StepRecord
from trainer.schedule.timeline import Event, Timeline, TransferEvent
from trainer.tracking.metrics import Metrics
from trainer.training.feeds import feed_for

LLAMA = (
    "hardware=h100 model=llama2_7b model.layers=16 model.vocab=64000 mesh.pp=4 mesh.tp=1 mesh.dp=1 "
    "schedule=1f1b partition=analytic memory=none data.seq_len=512 data.max_len=4096 "
    "data.shuffle=false train.global_batch_size=32 train.micro_batch_tokens=2048"
)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A step's chats are alike, and differ from other steps' in length and trained share."""
    rng = np.random.default_rng(0)
    path = tmp_path_factory.mktemp("chats") / "chats.jsonl"
    with path.open("w") as file:
        for typical, trained in zip([300, 1700, 600, 900] * 2, [0.9, 0.2, 0.5] * 3, strict=False):
            for length in rng.integers(typical, 1.2 * typical, 32):
                tokens = rng.integers(9, size=length).tolist()
                prompt = round(length * (1 - trained))
                labels = [-100] * prompt + tokens[prompt:]
                print(json.dumps({"input_ids": tokens, "labels": labels}), file=file)
    return cache(lambda *overrides: planned([*LLAMA.split(), f"data.path={path}", *overrides]))


@dataclass
class Machines:
    """Each microbatch takes what the hardware's rates give for its own size."""

    config: object
    slow_ranks: dict = field(default_factory=dict)
    link_s: float = 0.0  # between the first two stages
    fixed: float = 0.0  # the share of a typical microbatch's time that every microbatch takes
    peak_share: float = 0.5  # of the budget

    def record(self, model, plan, step):
        layout = plan.layout
        data = open_data(self.config, model.vocab)[0]
        size = layout.global_batch_size
        ranks = []
        timelines = []
        for replica in range(layout.mesh.dp):
            feed = feed_for(self.config, model, data, layout, layout.mesh.rank(0, replica))
            load = feed.training(layout, (step - 1) * size, size).load
            timelines.append(self.timeline(model, plan, replica, load.microbatch_sizes))
            for stage, events in enumerate(timelines[-1].stages):
                rank = self.rank_step(plan, layout.mesh.rank(stage, replica), stage, events)
                ranks.append(replace(rank, load=None if stage else load))
        # The machines are the same, whatever the plan was told about their links.
        trips_s = Workload.of_plan(self.config, model, plan).round_trips_s(
            layout.schedule.placement
        )
        after_s = plan.predicted.step_s - plan.predicted.span_s - trips_s
        step_s = max(timeline.span_s for timeline in timelines) + after_s
        ranks = tuple(replace(rank, step_s=step_s, wait_s=step_s - rank.busy_s) for rank in ranks)
        return StepRecord(step, 1.0, 1.0, 0.1, 0, False, ranks, timelines[0])

    def rank_step(self, plan, rank, stage, events):
        work_s = Counter()
        for (kind, chunk, _), start_s, end_s in events:
            work_s[kind, chunk] += end_s - start_s
        peak_bytes = int(self.peak_share * plan.budget_gib * 2**30)
        times = events[-1].end_s, work_s.total(), *[0.0] * 7
        return RankStep(rank, stage, f"node{rank}", 0.0, *times, work_s, 0, peak_bytes, 0.0)

    def units_s(self, model, plan, size):
        row = microbatch(self.config, model, plan.layout.mesh, 1)
        typical = plan.steps.typical
        own = typical._replace(tokens=size[0], pairs=max(1, size[1]), targets=size[2])
        units = rescaled(plan.unit_costs, self.config, model, *map(row.holding, (typical, own)))
        times_s = np.array([[unit.to_json()[:3] for unit in u] for u in (plan.unit_costs, units)])
        return self.fixed * times_s[0] + (1 - self.fixed) * times_s[1]

    def timeline(self, model, plan, replica, sizes):
        layout = plan.layout.with_microbatches(len(sizes))
        chunks_s = [
            np.add.reduceat(self.units_s(model, plan, s), layout.bounds[:-1]) for s in sizes
        ]
        graph = Graph(layout.schedule)
        inputs = {transfer.consumer: transfer for _, _, transfer in graph.transfers()}
        stages = [[] for _ in plan.stages]
        ends_s = {}
        transfers = []
        for action in graph.actions:
            stage = layout.schedule.placement[action.chunk]
            start_s = stages[stage][-1].end_s if stages[stage] else 0.0
            if transfer := inputs.get(action):
                sent_s = ends_s[transfer.producer]
                start_s = max(start_s, sent_s + self.link_s * (transfer.source + stage == 1))
                transfers.append(TransferEvent(transfer, sent_s, start_s))
            f, i, w = chunks_s[action.microbatch][action.chunk]
            pace = self.slow_ranks.get(layout.mesh.rank(stage, replica), 1)
            ends_s[action] = start_s + pace * {"F": f, "I": i, "W": w, "B": i + w}[action.kind]
            stages[stage].append(Event(action, start_s, ends_s[action]))
        return Timeline(tuple(map(tuple, stages)), tuple(transfers))


def records(run, steps=8, **faults):
    return [Machines(run[0], **faults).record(*run[1:], step + 1) for step in range(steps)]


def findings(run, steps=8, **faults):
    diagnosis = Diagnosis(*run)
    for record in records(run, steps, **faults):
        diagnosis.observe(record)
    return diagnosis.findings()


def seconds_per_token(run, **faults):
    steps = records(run, **faults)
    tokens = sum(load.document_tokens for record in steps for load in record.loads)
    return sum(record.ranks[0].step_s for record in steps) / tokens


def test_each_step_is_set_against_what_the_plan_expects_of_its_size(job):
    run = job()
    steps = records(run)
    rows = list(map(Metrics(*run).row, steps))
    steps_s, planned_s, counts, idle, mfu = (
        np.array([row[name] for row in rows])
        for name in (
            *("train/step_s", "train/predicted_step_s", "pipeline/microbatches"),
            *("pipeline/ideal_idle_fraction", "train/mfu"),
        )
    )
    assert steps_s.max() > 2 * steps_s.min()
    assert planned_s == pytest.approx(steps_s, rel=0.15)
    assert len(set(counts)) > 2
    assert idle == pytest.approx(3 / (counts + 3))
    tokens, pairs, targets = np.array([np.sum(s.loads[0].microbatch_sizes, 0) for s in steps]).T
    # MFU counts attention as if it were not causal, so a visible pair counts twice.
    layer = 2 * tokens * 4096 * (4 * 4096 + 3 * 11008) + 8 * pairs * 4096
    flops = 3 * (16 * layer + 2 * targets * 4096 * 64000)
    assert mfu == pytest.approx(flops / steps_s / (4 * 989e12), rel=0.01)


@pytest.mark.parametrize(
    ("overrides", "fixed"),
    [((), 0), (("schedule=zb_v",), 0), (("mesh.pp=1", "mesh.dp=4"), 0.9), (("mesh.pp=1",), 0)],
)
def test_a_healthy_run_gets_no_finding_whichever_steps_it_has_seen(job, overrides, fixed):
    run = job(*overrides)
    steps = records(run, fixed=fixed)
    heaviest = max(steps, key=lambda record: record.ranks[0].step_s)
    for seen in (steps, [heaviest] * 5):
        diagnosis = Diagnosis(*run)
        for record in seen:
            diagnosis.observe(record)
        assert diagnosis.findings() == []


@pytest.mark.parametrize(
    ("overrides", "faults", "kind", "stage"),
    [
        (("partition=uniform", "model.vocab=256000"), {}, "imbalanced_stage", 3),
        ((), {"slow_ranks": {1: 1.5}}, "slow_device", 1),
        (("mesh.pp=2", "mesh.dp=2"), {"slow_ranks": {1: 1.5}}, "slow_device", 0),
        (("train.micro_batch_tokens=auto", "schedule.microbatches=4"), {}, "bubble", None),
        (("train.micro_batch_tokens=auto", "train.micro_batch_size=8"), {}, "bubble", None),
        ((), {"link_s": 0.02}, "slow_link", 0),
    ],
)
def test_a_planted_fault_is_found_and_its_remedy_wins(job, overrides, faults, kind, stage):
    run = job(*overrides)
    (finding,) = findings(run, **faults)
    assert (finding.kind, finding.stage) == (kind, stage)
    mended = job(*overrides, *finding.overrides)
    gain = 1 - seconds_per_token(mended, **faults) / seconds_per_token(run, **faults)
    assert gain == pytest.approx(finding.gain, rel=1 / 3)
    assert gain > 0.02


def test_the_remedy_for_memory_needs_less(job):
    given = "train.micro_batch_tokens=4096", "mesh.pp=2"
    (finding,) = findings(job(*given), peak_share=1.1)
    assert finding.kind == "memory_pressure"
    before, after = (job(*given, *more)[2].stages[0].memory_gib for more in ((), finding.overrides))
    assert after < 0.95 * before


def test_only_a_slow_device_causes_a_recut_and_its_gain_is_measured_on_unlike_steps(job):
    run = job("partition.rebalance=true")
    assert follow(run, lambda step: Machines(run[0]), 10)[0] == []
    (recut,), plan = follow(run, lambda step: Machines(run[0], slow_ranks={1: 1.6}), 14)
    assert recut.measured_gain == pytest.approx(recut.promised_gain, abs=0.05)
    assert plan.layout.batching == run[2].layout.batching
