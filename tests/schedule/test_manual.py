"""What docs/schedules.md shows is what the product does."""

import re
from dataclasses import replace
from pathlib import Path

from tests.report.simulated import EMULATED, planned
from trainer.planning.planner import make_plan
from trainer.report.drawing import draw
from trainer.schedule.actions import NO_LEAD, ChunkCost
from trainer.schedule.checker import check
from trainer.schedule.graph import Graph
from trainer.schedule.registry import KINDS, ScheduleKind, build
from trainer.schedule.simulator import simulate

PAGE = (Path(__file__).parents[2] / "docs" / "schedules.md").read_text(encoding="utf-8")
PICTURES = re.findall(r"^`(\w+)`.*?```text\n(stage 0.*?)\n```", PAGE, re.DOTALL | re.MULTILINE)


def test_the_timelines_are_the_products_own():
    assert [name for name, _ in PICTURES] == list(KINDS)
    for name, picture in PICTURES:
        schedule = build(name, 4, 8)
        costs = [ChunkCost(*[0.08 / schedule.chunks] * 3)] * len(schedule.placement)
        assert draw(simulate(schedule, costs), picture.index("\n")).plain.startswith(picture)


def test_the_example_schedule_is_planned_and_hides_slow_transfers(monkeypatch):
    example = {}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], example)
    monkeypatch.setitem(KINDS, "eager", ScheduleKind(example["eager"], chunks=1))
    config, model, usual = planned([*EMULATED, "hardware.p2p_latency_ms=10"])
    plan = make_plan(replace(config, schedule=replace(config.schedule, kind="eager")), model, {})
    check(plan.layout.schedule, plan.layout.programs)
    assert plan.layout.schedule.name == "eager"
    plain = build("1f1b", usual.layout.mesh.pp, usual.layout.schedule.microbatches)
    plain_s = Graph(plain).span_s(usual.chunk_costs, usual.transfer_s)
    assert plan.layout.schedule.lead == NO_LEAD
    assert plan.predicted.span_s < 0.95 * plain_s
