"""Plans for a few ordinary hosts."""

import json
import re

import pytest

from tests.planning.plans import composed, planned, settled
from tests.transformers_backend.tiny import default_settings
from trainer.cli import main
from trainer.errors import InputError
from trainer.planning import hardware
from trainer.planning.hardware import GIB, Gpu
from trainer.planning.plan import Plan
from trainer.planning.planner import DoesNotFit
from trainer.schedule.actions import NO_LEAD

LAB = "model=llama3_8b model.layers=8 hardware=rtx4090 data.seq_len=2048 lora.rank=16"
FOUR = (
    f"{LAB} hardware.devices_per_node=2 mesh.pp=4 mesh.dp=1 schedule=1f1b train.micro_batch_size=1 "
    "train.global_batch_size=32"
)
HIDDEN_BYTES = 2048 * 4096 * 2
GBIT_BYTES_PER_S = 0.8 * 1e9 / 8  # with the preset's efficiency


def printed(capsys, overrides):
    assert main(["plan", *overrides.split()]) == 0
    return " ".join(capsys.readouterr().out.split())


def test_the_plan_blames_the_link_and_says_what_it_assumes(capsys):
    text = printed(
        capsys,
        "model=llama3_8b hardware=rtx4090 hardware.devices=8 hardware.devices_per_node=2 "
        "hardware.inter_node_gb_per_s=0.125 data.seq_len=2048 mesh.pp=8",
    )
    assert "assumes 4 hosts of 2 devices, and a network that carries 800 Mbit/s for each" in text
    assert "% to the slow links between stages 1 and 2, and 3 and 4, and 5 and 6" in text
    assert float(re.search(r"([\d.]+)% to the bubble", text)[1]) < 30


def test_only_a_slow_link_gets_a_lead_and_only_within_the_budget():
    slow = f"{FOUR} hardware.network_gbit_per_s=2 memory=none partition=uniform"
    plan = planned(slow)
    before, lead, after = plan.layout.schedule.lead.links
    assert before == after == 0 < lead
    assert [link.stages for link in plan.layout.slow_links] == [(1, 2)]
    assert Plan.from_json(json.loads(json.dumps(plan.to_json()))).layout.slow_links
    assert Plan.from_json(json.loads(json.dumps(plan.to_json()))) == plan

    budgets = [plan.stages[0].memory_gib - 0.1, 20, 20, 20]
    tight = planned(slow, memory={"budget_gib": budgets})
    assert tight.fits
    assert sum(tight.layout.schedule.lead.links) < lead
    assert tight.predicted.step_s > plan.predicted.step_s


def test_a_fast_network_changes_no_schedule():
    layout = planned(f"{FOUR} hardware.inter_node_gb_per_s=25").layout
    assert (layout.slow_links, layout.schedule.lead) == ((), NO_LEAD)


@pytest.mark.parametrize(
    ("overrides", "gbit_per_s"),
    [
        ("hardware.network_gbit_per_s=1 hardware.inter_node_gb_per_s=50", 1),
        ("hardware.network_gbit_per_s=1 mesh.pp=2 mesh.dp=2", 0.5),  # both replicas send
        ("hardware.inter_node_gb_per_s=0.125 mesh.pp=2 mesh.dp=2", 1),
        ("hardware.network_gbit_per_s=1 hardware.links=[[1,0,0.2,0]]", 0.25),
    ],
)
def test_a_hosts_devices_share_its_link_and_a_listed_link_wins(overrides, gbit_per_s):
    (link,) = planned(f"{FOUR} {overrides}").layout.slow_links
    assert link.busy_s == pytest.approx(HIDDEN_BYTES / (gbit_per_s * GBIT_BYTES_PER_S))


def test_on_a_slow_network_stages_and_not_replicas_span_the_hosts():
    job = f"{LAB} lora.rank=0 model.layers=2 model.vocab=8192 hardware.devices_per_node=[2,2]"
    fast, slow = (planned(f"{job} hardware.network_gbit_per_s={rate}") for rate in (3200, 1))
    assert fast.layout.mesh.pp == 1
    assert slow.layout.mesh.pp > 1
    assert slow.layout.schedule.chunks == 1


def test_the_plan_names_an_order_of_hosts_that_avoids_a_slow_link():
    plan = planned(f"{FOUR} hardware.devices_per_node=1 hardware.links=[[1,2,0.1,30]]")
    assert "Listing the hosts in the order 2, 3, 0, 1 would avoid a slow link." in plan.warnings


def test_a_hostfile_gives_the_hosts_their_sizes_and_names(tmp_path, capsys):
    (tmp_path / "hosts").write_text("big slots=2\nsmall slots=1\n")
    text = printed(capsys, f"{LAB} launcher.hostfile={tmp_path}/hosts hardware.links=[[0,1,1,20]]")
    assert "assumes hosts of 2 and 1 devices." in text
    assert "between big and small carries 1 Gbit/s, with a delay of 20.0 ms" in text


def test_hosts_with_unlike_gpus_get_stages_of_their_own_size(gpus):
    gpus(1, "NVIDIA GeForce RTX 4090")
    arrived = [Gpu("NVIDIA GeForce RTX 4090", 24), Gpu("NVIDIA GeForce RTX 3090", 12)]
    job = f"{LAB} hardware=auto hardware.devices=2 partition=analytic mesh.pp=2"
    try:
        hardware.with_hosts(composed(job), ["new", "old"], arrived)
        first, second = planned(job, hardware={"devices_per_node": 1}).stages
    finally:
        hardware.with_hosts(composed(job), ())
    assert first.budget_gib > 12 > second.budget_gib
    assert first.params > 1.2 * second.params


@pytest.mark.parametrize(
    "wrong",
    ["devices_per_node=[]", "devices_per_node=[2,0]", "network_gbit_per_s=0"]
    + [f"links={each}" for each in ("[0,1,1,0]", "[[0,0,1,0]]", "[[0,1,0,0]]", "[[0,1.5,1,0]]")],
)
def test_a_network_that_cannot_be_is_refused(wrong):
    with pytest.raises(InputError, match=f"hardware.{wrong.partition('=')[0]}"):
        settled(f"{LAB} hardware.{wrong}")


def test_the_bill_has_the_time_of_a_save_that_travels():
    job = f"{FOUR} lora.rank=0 hardware.network_gbit_per_s=1 hardware.message_us=0"
    plan = planned(job)
    sent_bytes = 12 * sum(stage.params for stage in plan.stages[2:])
    minutes = sent_bytes / GBIT_BYTES_PER_S / 60
    assert plan.bill[-1] == (
        f"If the hosts do not share run.dir, a save sends {sent_bytes / GIB:.1f} GiB to the first "
        f"one, which takes at least {minutes:.1f} minutes."
    )
    assert "run.dir" not in " ".join(planned(f"{job} hardware.devices_per_node=4").bill)


def test_a_mixture_is_offered_replicas_that_divide_its_experts():
    """No number of stages divides a single layer's experts."""
    job = "model=mixtral_8x7b model.layers=1 hardware=rtx4090 hardware.devices_per_node=2"
    with pytest.raises(DoesNotFit) as refusal:
        planned(f"{job} hardware.devices=2 mesh.pp=2 mesh.tp=1 data.seq_len=512")
    remedy = refusal.value.remedy
    assert planned(f"{job} data.seq_len=512 {' '.join(remedy.overrides)}").fits
    assert not remedy.adds_devices
    assert "mesh.ep=2" in remedy.overrides


def test_a_missing_kernel_is_named_with_its_gain(tmp_path):
    settings = default_settings("qwen3_5_text", num_hidden_layers=4, vocab_size=8192)
    (tmp_path / "config.json").write_text(json.dumps(settings))
    plan = planned(f"model.pretrained={tmp_path} hardware=h100 mesh=single data.seq_len=2048")
    (gain,) = re.findall(r"flash-linear-attention.* about ([\d.]+) times", " ".join(plan.warnings))
    assert float(gain) > 2


def test_where_most_of_the_layers_time_is_not_arithmetic_the_plan_says_what_it_is():
    small = planned("hardware=h100 mesh=single")
    assert re.search(r"only \d+% of the layers' own time .* lose \d+% to starting", small.limit)
    assert "layers' own time" not in planned(FOUR).limit
