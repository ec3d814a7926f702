"""The time, cost and host memory of a whole run, and the words of the plan's tables."""

import json
import re
from dataclasses import replace

import pytest

from tests.planning.plans import changed, planned, settled
from trainer.cli import main
from trainer.planning.bill import with_bill
from trainer.planning.planner import DoesNotFit, make_plan

GPT2 = (
    "model=gpt2 hardware=h100 mesh.pp=2 mesh.tp=1 mesh.dp=2 data.seq_len=1000 schedule=1f1b "
    "partition=uniform train.micro_batch_size=1 train.global_batch_size=16"
)


def test_days_hours_and_cost_follow_from_the_step():
    predicted = planned(f"{GPT2} train.steps=86400 hardware.price_per_hour=2.5").predicted
    assert predicted.days == pytest.approx(predicted.step_s)
    assert predicted.device_hours == pytest.approx(24 * 4 * predicted.days)
    assert predicted.cost == pytest.approx(2.5 * predicted.device_hours)
    assert planned(GPT2).predicted.cost is None
    assert planned(GPT2, hardware={"price_per_hour": 0}).predicted.cost == 0


def test_tokens_and_a_ramp_are_billed_at_the_step_of_each_size():
    # 100 steps of 4,000 tokens leave 600,000, which take 38 steps of 16,000.
    plan = planned(f"{GPT2} train.tokens=1000000 train.batch_ramp=[[100,4]]")
    small_s = planned(GPT2, train={"global_batch_size": 4}).predicted.step_s
    assert plan.predicted.days * 86_400 == pytest.approx(100 * small_s + 38 * plan.predicted.step_s)
    assert plan.bill[0].startswith("The run of 138 steps and 1.01M tokens takes")
    assert plan.bill[0].endswith("Its global batch is 4 through step 100, and then 16.")


def test_epochs_are_billed_where_the_data_is_at_hand_and_assumed_otherwise(tmp_path):
    path = tmp_path / "text.jsonl"
    overrides = f"partition=analytic data.path={path} data.seq_len=50 train.epochs=2"
    unknown = planned(overrides)
    assert unknown.predicted.days is unknown.predicted.device_hours is None
    assert "This assumes 1,000 steps" in " ".join(unknown.bill)
    path.write_text(f"{json.dumps({'text': 'x' * 99})}\n" * 80)  # 160 sequences, or 10 steps
    known = planned(f"{overrides} data.eval_path={tmp_path / 'absent.jsonl'}")
    assert known.predicted.days * 86_400 == pytest.approx(20 * known.predicted.step_s)
    assert "assumes" not in " ".join(known.bill)


@pytest.mark.parametrize(
    ("change", "sentence"),
    [
        ({"kind": "h100"}, "hardware=h100 in bf16 have not been checked"),
        ({"kind": "a100_80g"}, "six published Megatron-LM steps"),
        ({"kind": "a100_80g", "matmul_efficiency": 0.5}, "have not been checked"),
        ({"kind": "cpu"}, "rough guesses"),
    ],
)
def test_the_plan_says_how_far_its_rates_were_checked(change, sentence):
    plan = planned(f"{GPT2} hardware={change['kind']}", hardware=change)
    assert sentence in " ".join(plan.bill)


@pytest.mark.parametrize(
    ("overrides", "bytes_each"),
    [
        ("", 12 / 2),
        ("memory.zero=0", 12),
        ("optim=sgd optim.betas=[0.9,0]", 8 / 2),
        ("checkpoint.background=false", 0),
        ("checkpoint.enabled=false", 0),
    ],
)
def test_a_stage_holds_the_copy_of_a_background_save(overrides, bytes_each):
    plan = planned(f"{GPT2} {overrides}")
    for stage in plan.to_json()["stages"]:
        assert stage["host_memory_gib"] * 2**30 == pytest.approx(bytes_each * stage["params"])
        assert stage["budget_gib"] == plan.budget_gib
    assert not plan.warnings


@pytest.mark.parametrize("zero", [0, 1])
def test_a_host_without_room_is_named_and_changes_no_layout(zero):
    config, model = settled(GPT2, memory={"zero": zero})
    roomy = make_plan(config, model, {})
    whole_gib = 12 * sum(stage.params for stage in roomy.stages) / 2**30
    enough, short = (
        make_plan(changed(config, hardware={"host_memory_gib": share * whole_gib}), model, {})
        for share in (1.01, 0.99)
    )
    assert enough == roomy and short.layout == roomy.layout
    assert short.warnings[0].startswith("A host has no room for background saves")
    assert with_bill(config, model, short) == roomy


def test_a_stored_plan_is_billed_again_for_a_longer_run():
    config, model = settled(f"{GPT2} train.steps=10")
    plan = make_plan(config, model, {})
    longer = with_bill(replace(config, train=replace(config.train, steps=30)), model, plan)
    assert longer.predicted.days == pytest.approx(3 * plan.predicted.days)


def test_the_terminal_shows_the_bill_and_plain_verdicts(capsys):
    layout = "model=llama3_70b hardware=h100 mesh.pp=8 mesh.tp=2 mesh.dp=4"
    batch = "train.global_batch_size=1024 train.micro_batch_size=1"
    assert main(f"plan {layout} {batch} train.tokens=1e11 hardware.price_per_hour=2".split()) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert re.search(r"100B tokens takes [\d.]+ days and [\d,]+ device-hours", shown)
    assert re.search(r"At 2 a device-hour, it costs [\d,]+\.\d\d", shown)
    assert re.search(r"(full|selective) on [\d.]+ layers", shown)
    needed = float(re.search(r"schedule=gpipe \S+ - - needs ([\d.]+) GiB of 71.5 ", shown)[1])
    with pytest.raises(DoesNotFit) as refusal:
        planned(f"{layout} {batch} schedule=gpipe")
    least = max(stage.memory_gib for stage in refusal.value.plan.stages)
    assert 0.8 * least < needed <= least
