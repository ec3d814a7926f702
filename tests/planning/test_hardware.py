import io
import json

import pytest

from tests.planning.plans import planned, settled
from trainer.cli import main
from trainer.errors import InputError
from trainer.planning import hardware, planner
from trainer.report.plan import show_plan

MINE = "memory_gib: 24\npeak_tflops: 100\nmemory_gb_per_s: 900\n"


def test_auto_takes_every_visible_gpu(gpus, monkeypatch):
    gpus(4)
    config, _ = settled("hardware=auto")
    found = config.hardware
    assert (found.device, found.devices, found.memory_gib) == ("cuda", 4, 80)
    assert (found.peak_tflops, config.train.precision) == (989, "bf16")
    for visible, count in (("1,3", 2), ("GPU-2", 1), ("0,9,1", 1), ("", 0), ("-1", 0)):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert len(hardware.visible_gpus()) == count


def test_an_unknown_gpu_has_no_peak(gpus):
    gpus(1, "NVIDIA T4")
    assert planned("hardware=auto").predicted.mfu is None


def test_more_ranks_than_gpus_are_refused(gpus):
    gpus(2)
    with pytest.raises(InputError, match="4 ranks, and this host has 2 visible GPUs"):
        settled("hardware=auto mesh.pp=4")
    with pytest.raises(InputError, match="4 ranks, and this host has 2 visible GPUs"):
        hardware.require_present(settled("hardware=h100 mesh.pp=4 mesh.dp=1")[0], True)


def test_named_hardware_is_profiled_only_where_it_is(gpus):
    gpus(1)
    assert planner.needs_profile(settled("hardware=h100 mesh=single")[0])
    assert not planner.needs_profile(settled("hardware=a100_80g mesh=single")[0])
    assert not planner.needs_profile(settled("hardware=h100 mesh=single partition=analytic")[0])
    gpus(0)
    with pytest.raises(InputError, match="hardware=cpu to train here"):
        hardware.require_present(settled("hardware=h100 mesh=single")[0])


def test_a_users_own_file(tmp_path, capsys):
    (tmp_path / "hardware").mkdir()
    command = ["plan", "--json", "--config-dir", str(tmp_path), "hardware=mine", "mesh=single"]
    (tmp_path / "hardware" / "mine.yaml").write_text(MINE)
    assert main(command) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["budget_gib"] == pytest.approx(24 * 0.95 - 1.5 - 0.5)
    assert plan["predicted"]["mfu"] == pytest.approx(plan["predicted"]["tflops_per_device"] / 100)
    assert main([*command, "hardware.matmul_efficiency=80"]) == 2
    assert main([*command, "hardware.peak_tflops=null"]) == 2
    assert "Set hardware.peak_tflops" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_the_plan_shows_ranks_and_hosts(encoding):
    config, model = settled("mesh.pp=2 mesh.tp=2 mesh.dp=2 partition=uniform schedule=1f1b")
    stream = io.TextIOWrapper(io.BytesIO(), encoding)
    hosts = ["[red]a"] * 4 + ["b"] * 3 + ["c\x1b"]
    show_plan(planner.make_plan(config, model, {}), model, stream, hosts)
    stream.seek(0)
    text = " ".join(stream.read().split())
    assert "0 0-3 [red]a embedding+0-2" in text
    assert "1 4-7 b, c? 2-4+head" in text
    assert "Warning: mesh.tp=2 crosses nodes" in text
    assert ("stage 0 F0" in text) == (encoding == "utf-8")


@pytest.mark.parametrize(
    ("capability", "overrides", "precision"),
    [
        ("7.5", "hardware=auto", "fp32"),
        ("7.0", "hardware=auto hardware.device=cuda", "fp32"),
        ("8.0", "hardware=auto", "bf16"),
        ("12.0", "hardware=auto", "bf16"),
        ("7.5", "hardware=h100 mesh=single", "bf16"),  # planned for other GPUs than this host's
    ],
)
def test_auto_precision_is_bf16_only_where_the_gpu_computes_it(
    gpus, capability, overrides, precision
):
    gpus(1, "Tesla T4", capability)
    assert settled(overrides)[0].train.precision == precision


@pytest.mark.parametrize(
    ("mesh", "communicators"),
    [("mesh=single", 1), ("mesh.pp=4 mesh.dp=1", 4), ("mesh.pp=4 mesh.tp=4 mesh.dp=2", 7)],
)
def test_the_budget_leaves_room_for_cuda_nccl_and_fragmentation(mesh, communicators):
    plan = planned(f"hardware=h100 hardware.memory_gib=16 model.layers=4 schedule=1f1b {mesh}")
    assert plan.budget_gib == pytest.approx(16 - 0.8 - 1.5 - 0.5 * communicators)


@pytest.mark.parametrize(
    ("job", "groups", "all_to_all_gb"),
    [
        ("hardware=h100 mesh.dp=8 mesh.ep=8", 2, 3.28),  # as measured in NCCL's issue 1685
        ("hardware=h100 mesh.dp=1 mesh.cp=2 mesh.ep=2", 2, 3.28 / 7),  # they share a group
        ("hardware=h100 mesh.dp=2 mesh.cp=2 mesh.ep=4", 3, 3.28 * (1 + 3) / 7),
        ("hardware=h100 mesh.dp=8 mesh.ep=8 hardware.devices_per_node=4", 2, 3.28 * 3.5 / 7),
        ("hardware=rtx4090 mesh.dp=4 mesh.ep=4", 2, 3.28 * 3 / 8 / 7),
    ],
)
def test_the_budget_leaves_room_for_each_peer_of_an_all_to_all(job, groups, all_to_all_gb):
    plan = planned(f"model=tiny_moe hardware.memory_gib=16 mesh.pp=1 mesh.tp=1 {job}")
    reserved_gib = 16 - 0.8 - 1.5 - 0.5 * groups - plan.budget_gib
    assert reserved_gib * 2**30 / 1e9 == pytest.approx(all_to_all_gb, rel=0.005)


@pytest.mark.parametrize("where", ["hardware=auto", "hardware=h100 mesh.pp=4 mesh.dp=1"])
def test_an_emulated_model_runs_on_the_cpu_beside_gpus(gpus, where):
    gpus(2)
    config, _ = settled(f"model=emulated {where}")
    assert (config.hardware.device, config.train.precision) == ("cpu", "fp32")
    hardware.require_present(config, True)
