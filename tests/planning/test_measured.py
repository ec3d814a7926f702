import json

import pytest

from tests.report.simulated import EMULATED, Cluster, planned
from trainer.errors import InputError
from trainer.runs.files import RUNNING, SUMMARY, write_json

GPT2 = [
    "hardware=h100",
    "model=gpt2",
    "mesh.pp=2",
    "mesh.tp=1",
    "mesh.dp=1",
    "schedule.microbatches=8",
    "train.micro_batch_size=8",
    "data.seq_len=1024",
    "partition=uniform",
]


def measure(folder, cluster, overrides, name=SUMMARY):
    """The overrides of a second run, cut from the times of the first."""
    write_json(folder / name, {"measured": cluster.diagnosis(*planned(overrides)).measured()})
    return [*overrides, "partition=profile", f"partition.from_run={folder}"]


@pytest.mark.parametrize("name", [SUMMARY, RUNNING])
def test_cuts_lean_away_from_a_slow_device_only_on_the_same_mesh(tmp_path, name):
    cluster = Cluster(slow_ranks={3: 1.5}, noise=0)
    again = measure(tmp_path, cluster, EMULATED, name)
    cuts = planned(again)[2].cuts
    assert cuts[1] - cuts[0] in (11, 12)
    assert cluster.gain(EMULATED, again[-2:]) > 0.18
    assert planned([*again, "mesh.dp=1"])[2].cuts == (16, 32, 48)


@pytest.mark.parametrize("schedule", ["1f1b", "zb_h1"])
@pytest.mark.parametrize("memory", ["none", "recompute"])
def test_a_surprise_is_put_down_to_the_unit_that_caused_it(tmp_path, schedule, memory):
    overrides = [*GPT2, f"schedule={schedule}", f"memory={memory}"]
    again = measure(tmp_path, Cluster(dear_kinds={"head": 2.0}, noise=0), overrides)
    before, after = planned(overrides)[2].unit_costs, planned(again)[2].unit_costs
    assert after[-1].forward_s == pytest.approx(2 * before[-1].forward_s, rel=0.01)
    for old, new in zip(before[1:-1], after[1:-1], strict=True):
        assert vars(new) == pytest.approx(vars(old), rel=0.01)


def test_a_remedy_for_a_run_that_used_from_run_can_be_appended_to_its_command(tmp_path):
    again = measure(tmp_path, Cluster(noise=0), EMULATED)
    (finding,) = Cluster(slow_ranks={3: 1.5}).findings(again)
    assert planned([*again, *finding.overrides])[2].cuts != planned(again)[2].cuts


def test_another_workload_is_refused(tmp_path):
    again = measure(tmp_path, Cluster(), EMULATED)
    with pytest.raises(InputError, match="measured with model.layers=64, and this run has 32"):
        planned([*again, "model.layers=32"])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda summary: summary.update(format=2), "has format 2.*Upgrade"),
        (lambda summary: summary.update(measured={}), "too short"),
        (lambda summary: summary.clear(), "cannot be read"),
        (lambda summary: summary["measured"]["units_s"].pop(), "damaged"),
        (lambda summary: summary["measured"].update(slowness=[1, 1, 1, "x"]), "damaged"),
        (lambda summary: summary["measured"].pop("mesh"), "damaged"),
    ],
)
def test_a_record_that_cannot_be_used_is_refused(tmp_path, damage, message):
    again = measure(tmp_path, Cluster(), EMULATED)
    summary = json.loads((tmp_path / SUMMARY).read_text())
    damage(summary)
    (tmp_path / SUMMARY).write_text(json.dumps(summary))
    with pytest.raises(InputError, match=message):
        planned(again)


@pytest.mark.parametrize(
    "change",
    [
        "model.mlp=4096",
        "model.family=gpt2",
        "model.attention=unfused",
        "train.precision=bf16",
        "hardware=h100",
    ],
)
def test_another_shape_precision_or_device_is_refused(tmp_path, change):
    again = measure(tmp_path, Cluster(), ["model=tiny", "hardware=cpu", "partition=analytic"])
    with pytest.raises(InputError, match=f"measured with {change.split('=')[0]}"):
        planned([*again, change])


def test_open_mesh_keys_are_those_of_the_run(tmp_path):
    again = measure(tmp_path, Cluster(slow_ranks={3: 1.5}, noise=0), EMULATED)
    unset = [override for override in again if not override.startswith("mesh.")]
    assert planned(unset)[2].cuts == planned(again)[2].cuts != (16, 32, 48)
    assert planned([*unset, "mesh.pp=2"])[2].layout.mesh.size == 2


def test_a_folder_that_is_no_run_is_refused(tmp_path):
    with pytest.raises(InputError, match="partition.from_run=.* holds no summary.json"):
        planned([*EMULATED, "partition=profile", f"partition.from_run={tmp_path}"])
