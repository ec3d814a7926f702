"""Jobs that do not fit as they are: offloading, 4 bits, V-Half, and what the refusal offers."""

import re
import shlex

import pytest

from tests.planning.plans import changed, planned, settled
from trainer.errors import InputError
from trainer.planning import planner
from trainer.planning.hardware import GIB
from trainer.training import preflight

LLAMA = "model=llama3_8b data.seq_len=2048"
OFFLOADED = f"{LLAMA} hardware=h100 mesh.pp=2 mesh.dp=2 schedule=1f1b memory.offload=optimizer"


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_offloading_moves_masters_and_moments_to_the_host(precision):
    plan = planned(f"{OFFLOADED} checkpoint.enabled=false train.precision={precision}")
    for stage in plan.stages:
        assert (stage.optimizer_gib, stage.gradients_gib * GIB) == (0, 4 * stage.params)
        assert stage.host_memory_gib * GIB == 12 * stage.params / 2
    assert "the offloaded optimizer" in plan.limit


@pytest.mark.parametrize(("link_gb_per_s", "values_per_s"), [(50, 4e9 / 4), (3, 3e9 / 6)])
def test_the_update_takes_the_slower_of_the_link_and_the_host(link_gb_per_s, values_per_s):
    stage = planned(f"{OFFLOADED} memory.zero=0 hardware.host_gb_per_s={link_gb_per_s}").stages[0]
    assert stage.optimizer_s == pytest.approx(stage.params / values_per_s)


def test_a_host_that_is_too_small_is_refused(monkeypatch, gpus, tmp_path):
    with pytest.raises(InputError, match="needs 89.7 GiB .* the host has 64.0 GiB"):
        settled(f"{OFFLOADED} hardware.host_memory_gib=64")
    # With a host for each stage the mean fits, and the stage with more layers does not.
    uneven = f"{OFFLOADED} hardware.host_memory_gib=64 hardware.devices_per_node=2"
    config, model = settled(f"{uneven} partition.cuts=[28]")
    with pytest.raises(InputError, match="the host has 64.0 GiB"):
        planner.make_plan(config, model, {})
    gpus(4)
    monkeypatch.setattr(preflight, "own_memory_gib", lambda: 32.0)
    with pytest.raises(InputError, match="the host has 32.0 GiB"):
        preflight.ready(changed(settled(OFFLOADED)[0], run={"dir": str(tmp_path / "run")}))


def test_a_base_in_4_bits_takes_its_values_and_their_scales():
    job = f"{LLAMA} hardware=h100 mesh=single lora.rank=8 train.micro_batch_size=1 memory=recompute"
    (plain,), (small,) = planned(job).stages, planned(f"{job} lora.quantize=nf4").stages
    projections = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
    assert (plain.weights_gib - small.weights_gib) * GIB == projections * (2 - 0.5 - 4 / 64)
    assert small.work_s > plain.work_s


def test_every_way_that_the_refusal_offers_fits_at_about_its_speed():
    job = f"{LLAMA} hardware=a100_40g hardware.devices=2"
    with pytest.raises(planner.DoesNotFit) as refusal:
        settled(job)
    ways = re.findall(r"\n  ([^,]+).* about ([\d,]+) tokens/s: (.*)", str(refusal.value))
    names = ["more devices", "offloading", "LoRA", "LoRA on a base rounded to 4 bits"]
    assert [name for name, _, _ in ways] == names
    for _, speed, overrides in ways:
        plan = planned(" ".join([job, *shlex.split(overrides)]))
        assert plan.predicted.tokens_per_s == pytest.approx(int(speed.replace(",", "")), rel=0.05)


def test_the_refusal_leaves_out_what_would_not_fit():
    with pytest.raises(planner.DoesNotFit) as refusal:
        settled("model=llama3_70b model.layers=16 hardware=rtx3090 mesh=single")
    assert re.findall(r"\n  ([^,]+)", str(refusal.value))[1:] == [
        "LoRA on a base rounded to 4 bits"
    ]


def test_more_devices_keep_tp_within_a_node():
    with pytest.raises(planner.DoesNotFit) as refusal:
        settled("model=llama3_70b hardware=rtx3090 mesh=single data.seq_len=2048")
    assert "mesh.tp=4" in refusal.value.remedy.overrides


def test_more_devices_share_a_sequence_that_no_number_of_stages_could_hold():
    job = (
        "model=llama3_8b model.layers=1 hardware=h100 hardware.devices=8 mesh.pp=1 mesh.tp=8 "
        "data.seq_len=2097152 train.global_batch_size=1"
    )
    with pytest.raises(planner.DoesNotFit) as refusal:
        settled(job)
    plan = planned(" ".join([job, *refusal.value.remedy.overrides]))
    assert plan.fits and plan.layout.mesh.cp > 1


@pytest.mark.parametrize("stages", [4, 8])
def test_auto_takes_v_half_where_1f1b_would_recompute(stages):
    # With fewer microbatches, interleaving's smaller bubble is worth its recomputation.
    job = f"model.layers=32 mesh.pp={stages} schedule.microbatches={8 * stages}"
    half = planned(f"{job} schedule=v_half partition=uniform memory=none")
    assert max(stage.peak_stash for stage in half.stages) <= (stages + 2) // 2
    budget = {"budget_gib": 1.01 * max(stage.memory_gib for stage in half.stages)}
    plain, auto = planned(f"{job} schedule=1f1b", memory=budget), planned(job, memory=budget)
    assert plain.stages[0].recompute_s > 0
    assert auto.layout.schedule.name == "v_half"
    assert auto.predicted.step_s < plain.predicted.step_s
