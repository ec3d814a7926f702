"""Stages on unlike GPUs, each with a speed and a budget of its own."""

from dataclasses import replace

import pytest

from tests.planning.plans import planned, settled
from trainer.config.shipped import shipped_hardware
from trainer.errors import InputError
from trainer.planning import hardware, planner
from trainer.planning.costs.analytic import analytic_profile
from trainer.planning.costs.workload import microbatch
from trainer.planning.hardware import Gpu

JOB = "model=llama3_8b lora.rank=16 data.seq_len=2048 schedule=1f1b train.micro_batch_size=1"
PAIR = f"{JOB} hardware.stages=[a100_40g,rtx3090]"


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        ("NVIDIA A100-SXM4-40GB", "a100_40g"),
        ("NVIDIA H200", "h200"),
        ("NVIDIA L40S", "l40s"),
        ("NVIDIA GeForce RTX 3090", "rtx3090"),
        ("NVIDIA GeForce RTX 4090", "rtx4090"),
    ],
)
def test_auto_recognises_each_preset(gpus, name, preset):
    gpus(1, name)
    rates, wanted = hardware.with_rates(settled("hardware=auto")[0]), shipped_hardware(preset)
    assert (rates.peak_tflops, rates.gpu_name) == (wanted["peak_tflops"], wanted["gpu_name"])


def pair(overrides=PAIR):
    config, model = settled(f"hardware=auto {overrides}")
    return config, model, planner.make_plan(config, model, {})


def test_the_faster_card_gets_more_layers_and_each_fits_its_own_memory():
    plan, swapped = pair()[2], pair(f"{JOB} hardware.stages=[rtx3090,a100_40g]")[2]
    assert plan.cuts[0] > 22 and swapped.cuts[0] < 10
    assert plan.rated[0] == 1 and 3 < plan.rated[1] < 312 / 71
    assert [stage.budget_gib for stage in plan.stages] == pytest.approx([35, 19.8])
    assert plan.fits and plan.stages[0].memory_gib > plan.stages[1].budget_gib == plan.budget_gib
    assert pair(" ".join([PAIR, *plan.pins]))[2].layout == plan.layout


def test_the_slowest_link_counts():
    assert pair()[2].transfer_s == pytest.approx([20e-6 + 2048 * 4096 * 2 / (0.8 * 16e9)])


def test_each_stage_is_held_to_its_own_budget():
    job = "experiment=pp4_32layers partition=uniform memory.budget_gib="
    plan = planned(f"{job}[1,1,0.012,1]")
    assert [stage.recompute_s > 0 for stage in plan.stages] == [False, False, True, False]
    assert plan.fits and plan.fullest == 2
    with pytest.raises(planner.DoesNotFit, match=r"=\[1,1,0.002,1\]. At best, stage 2 needs"):
        settled(f"{job}[1,1,0.002,1]")


def test_a_profile_of_unlike_devices_is_kept_by_later_plans():
    config, model = settled("model.layers=12 schedule=1f1b train.micro_batch_size=1")
    even = analytic_profile(config, model, microbatch(config, model, planned().layout.mesh, 1))
    profile = replace(even, slowness=(2.0, 1.0), budgets_gib=(0.5, 0.25))
    plan = planner.make_plan(config, model, {1: profile})
    assert plan.cuts == (4,)
    same, slower = (planner.replan(config, model, plan, slowness=s) for s in ((), (2, 4)))
    assert same.cuts == (4,) and 8 <= slower.cuts[0] <= 8.5
    for other in (plan, same, slower, planner.with_batch(config, model, plan, 4)):
        assert other.rated == (2, 1)
        assert [stage.budget_gib for stage in other.stages] == [0.5, 0.25]


def test_a_host_of_unlike_gpus_is_not_judged_by_its_smallest(monkeypatch):
    cards = Gpu("NVIDIA A100-SXM4-80GB", 80.0), Gpu("NVIDIA GeForce RTX 3090", 24.0)
    monkeypatch.setattr(hardware, "visible_gpus", lambda: cards)
    job = "model=llama3_8b model.layers=12 mesh.pp=2 mesh.dp=1 schedule=1f1b hardware.device=cuda"
    config, model = settled(
        f"{job} hardware=auto launcher=slurm launcher.nodes=1 hardware.devices=2"
    )
    plan = planner.make_plan(config, model, {})
    assert plan.fits and plan.stages[0].memory_gib > 24


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("hardware=auto hardware.stages=[h100,t4]", "names t4.*Use a100_40g, a100_80g"),
        ("hardware=h100 hardware.stages=[h100,h100]", "both choose the devices"),
        ("hardware=auto hardware.stages=[h100,h100] mesh.pp=4", "Use mesh.pp=2, or list 4"),
        ("hardware=auto hardware.stages=[h100,h100] model=emulated", "model.slow_ranks"),
        ("memory.budget_gib=[1,1,1]", "Use mesh.pp=3, or list 2"),
    ],
)
def test_lists_that_do_not_suit_the_stages_are_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        settled(overrides)
