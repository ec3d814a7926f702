"""The finding `dead_experts`, on simulated steps with given loads."""

from dataclasses import replace

import pytest

from tests.report.simulated import Cluster, planned
from trainer.diagnosis.findings import Diagnosis

JOB = "model=tiny_moe model.layers=2 mesh.pp=1 mesh.dp=2 mesh.ep=2 partition=analytic"
EVEN = (100, 100, 100, 100)
ONE_DEAD = (300, 100, 0, 20)


def dead_findings(loads, overrides="", padding=(0, 0, 0, 0)):
    """Each of `loads` has a step's rows for the second rank's experts in layer 1."""
    config, model, plan = planned(f"{JOB} {overrides}".split())
    diagnosis = Diagnosis(config, model, plan)
    record = Cluster().record(model, plan, 4)
    for step, load in enumerate(loads, 1):
        others = EVEN if sum(load) >= 100 else load
        first = replace(record.ranks[0], expert_rows={0: others, 1: others})
        second = replace(
            record.ranks[1], expert_rows={0: others, 1: load}, expert_padding={1: padding}
        )
        diagnosis.observe(replace(record, step=step, ranks=(first, second)))
    return [finding for finding in diagnosis.findings() if finding.kind == "dead_experts"]


def test_a_dead_expert_is_named_with_a_remedy():
    (finding,) = dead_findings([ONE_DEAD] * 20, "model.router_loss=0")
    assert "1 of 16 experts" in finding.message and "Layer 1 has the most: 6." in finding.message
    assert finding.overrides == ["model.router_loss=0.01"]
    assert finding.message.endswith("\nmodel.router_loss=0.01")


def test_padding_keeps_no_expert_alive():
    assert dead_findings([EVEN] * 20, padding=(100, 0, 0, 0))


@pytest.mark.parametrize(
    "loads",
    [
        [ONE_DEAD] * 19,  # too early to tell
        [ONE_DEAD] * 30 + [EVEN],  # it has come back
        [(380, 10, 5, 5)] * 20,  # uneven, but alive
        [(1, 1, 1, 0)] * 20,  # too few tokens to tell
    ],
)
def test_live_experts_give_no_finding(loads):
    assert not dead_findings(loads)


@pytest.mark.parametrize(
    ("overrides", "note"), [("lora.rank=2", "lora.rank=0"), ("model.router_loss=0.5", "optim.lr")]
)
def test_no_remedy_is_offered_that_would_not_help(overrides, note):
    (finding,) = dead_findings([ONE_DEAD] * 20, overrides)
    assert not finding.overrides and note in finding.message
