"""What the doctor concludes from each fault of a simulated GPU cluster."""

import json

import pytest

from tests.doctor.cluster import RATES, Cluster
from trainer.cli import main
from trainer.config.mesh import Mesh
from trainer.config.presets import Presets
from trainer.config.request import Request
from trainer.doctor import preset, topology
from trainer.doctor.display import render
from trainer.planning.costs.rates import Rates


def on(steps, ranks, change):
    def fault(step, rank, arguments, result):
        hit = step in steps.split() and rank in ranks
        return (change(result) if callable(change) else change) if hit else result

    return fault


def on_link(pairs, reading):
    def fault(step, rank, arguments, result):
        return reading if step == "link" and arguments[0] in pairs else result

    return fault


def test_the_links_are_each_rings_neighbours():
    mesh, hosts = Mesh(pp=3, tp=2, dp=1), list("aabbcc")
    links = topology.links(mesh, hosts)
    assert {(link.kind, *link.ranks) for link in links} == {
        *(("pp", *pair) for pair in [(0, 2), (2, 4), (0, 4), (1, 3), (3, 5), (1, 5)]),
        *(("tp", *pair) for pair in [(0, 1), (2, 3), (4, 5)]),
    }
    rounds = topology.rounds(links, "ranks")
    assert sum(map(len, rounds)) == len(links) > len(rounds)
    for together in rounds:
        assert len({rank for link in together for rank in link.ranks}) == 2 * len(together)


def test_the_groups_are_those_that_the_job_uses():
    mesh = ("mesh.pp=1", "mesh.tp=2", "mesh.cp=2", "mesh.dp=2", "mesh.ep=4")
    report = Cluster(
        hosts=list("aaaabbbb"), overrides=("model=tiny_moe", "hardware=h100", *mesh)
    ).examine()
    assert report.mesh == {"pp": 1, "tp": 2, "dp": 2, "cp": 2, "ep": 4}
    assert {group.kind: group.ranks for group in report.groups if 0 in group.ranks} == {
        "tp": [0, 1],
        "cp": [0, 2],
        "dp": [0, 2, 4, 6],
        "ep": [0, 1, 2, 3],
        "expert_replicas": [0, 4],
    }
    assert all(group.intact for group in report.groups)
    shared = topology.groups(Mesh(dp=2, ep=2), list("ab"), experts=True)
    assert [(group.kind, group.ranks) for group in shared] == [("dp", [0, 1])]


@pytest.mark.parametrize(
    ("mesh", "exchanging"),
    [("mesh.dp=4 mesh.ep=4", [[0, 1, 2, 3]]), ("mesh.dp=2 mesh.cp=2 mesh.ep=1", [[0, 1], [2, 3]])],
)
def test_the_groups_of_cp_and_ep_run_an_all_to_all(mesh, exchanging):
    job = f"model=tiny_moe hardware=h100 mesh.pp=1 mesh.tp=1 {mesh}"
    report = Cluster(hosts=list("aaaa"), overrides=tuple(job.split())).examine()
    measured = [group for group in report.groups if group.all_to_all_gb_per_s]
    assert [group.ranks for group in measured] == exchanging
    assert (measured[0].all_to_all_gb_per_s, measured[0].all_to_all_gib) == (200.0, 0.4)
    assert "all-to-all GiB" in render(report.to_json())


def test_links_between_stages_are_also_measured_as_nccl_trains_on_them():
    report = Cluster().examine()
    figures = {(*c.ranks,): (c.transfer_gb_per_s, c.product_slowdown) for c in report.links}
    assert figures[0, 2] == (40.0, 1.7) and figures[0, 1] == (None, None)
    assert "beside a receive" in render(report.to_json())
    on_gloo = Cluster(on("join", range(6), "gloo")).examine()
    assert "beside a receive" not in render(on_gloo.to_json())


def test_the_report_says_why_a_kernel_was_passed_over():
    reason = "FlashAttention-4 is not used, because it fails."
    report = Cluster(on("load", [2, 3], lambda found: found | {"passed_over": [reason]})).examine()
    assert f"On b:\n  driver 580.1\n  {reason}" in render(report.to_json())


def test_a_gpu_is_held_to_its_own_model_and_memory():
    small = {"name": "NVIDIA GeForce RTX 3090", "memory_gib": 24.0, "free_memory_gib": 23.0}
    loaded = on("load", [4, 5], lambda found: found | small)
    timed = on("benchmark", [4, 5], RATES | {"bf16_tflops": 60.0})

    def fault(step, rank, arguments, result):
        return timed(step, rank, arguments, loaded(step, rank, arguments, result))

    stages = "hardware.stages=[h100,h100,{}]"
    assert Cluster(fault, overrides=(stages.format("rtx3090"),)).examine().findings == []
    wrong = Cluster(fault, overrides=(stages.format("h100"),)).examine()
    assert [found.kind for found in wrong.findings] == ["low_memory"] * 2


def test_the_preset_gives_back_the_rate_of_the_attention_kernel_that_was_timed(tmp_path):
    cluster = Cluster(overrides=(*Cluster.overrides, "data.document_mask=false"))
    preset.save(tmp_path / "hardware/mine.yaml", cluster.examine(), cluster.config)
    config = Request(("hardware=mine", "data.document_mask=false"), Presets(tmp_path)).compose()
    assert Rates.of(config).attention_flops == pytest.approx(300e12, rel=1e-3)


def test_a_sound_cluster_has_no_finding():
    report = Cluster().examine()
    assert (report.findings, report.backend) == ([], "nccl")
    assert [each.intact for each in report.links + report.groups] == [True] * 12
    assert "nothing stands out" in render(report.to_json())


@pytest.mark.parametrize(
    ("fault", "kind", "ranks", "words"),
    [
        (on("benchmark", [3], RATES | {"bf16_tflops": 500.0}), "slow_device", [3], "500 TFLOP/s"),
        (on("benchmark", [0], RATES | {"memory_gb_per_s": 900.0}), "slow_device", [0], "900 GB/s"),
        (on_link([[2, 3]], (10.0, 20.0, True)), "slow_link", [2, 3], "topo -m"),
        (on_link([[1, 3]], (30.0, 12.0, True)), "slow_link", [1, 3], "rank 1 on a and rank 3 on b"),
        (on_link([[1, 3]], (900.0, 45.0, True)), "slow_link", [1, 3], "900 µs"),
        (on("group", [4, 5], (10.0, 30.0, True)), "slow_group", [4, 5], "dp group"),
        (on("versions", [2, 3], {"driver": "570.2"}), "version", [2, 3], "driver is 570.2"),
        (on("load", [1], lambda r: r | {"uuid": "GPU-0"}), "shared_device", [0, 1], "gloo"),
        (on("load", [5], lambda r: r | {"free_memory_gib": 9.0}), "low_memory", [5], "9.0 GiB"),
    ],
)
def test_what_only_stands_out_is_a_warning(fault, kind, ranks, words):
    report = Cluster(fault).examine()
    assert [(found.kind, found.ranks) for found in report.findings] == [(kind, ranks)]
    assert report.ok
    assert words in render(report.to_json())


def cut_from(pairs):
    def fault(step, rank, arguments, result):
        if step != "reach":
            return result
        return ["timed out" if "aabbcc"[rank] + a[-1] in pairs else None for a, _ in arguments[0]]

    return fault


@pytest.mark.parametrize(
    ("fault", "kind", "ranks", "words"),
    [
        (on("hello", [4, 5], "silent"), "silent_rank", [4, 5], "ranks 4, 5 on c"),
        (on("load", [2], OSError("no driver")), "failed_rank", [2], "no driver"),
        (on("benchmark", [1], "stuck"), "stuck_rank", [1], "rank 1 on a"),
        (cut_from(["bc", "cb"]), "cut_link", [2, 4], "between b and c"),
        (cut_from(["ab", "cb"]), "cut_link", [2], "host b is cut off"),
        (on("join", range(6), lambda _: "stuck"), "cut_link", [*range(6)], "does not answer"),
        (on_link([[3, 5]], "stuck"), "cut_link", [3, 5], "rank 3 on b and rank 5 on c"),
        (on_link([[0, 1]], OSError("ncclSystemError")), "cut_link", [0, 1], "ncclSystemError"),
        (on_link([[0, 2]], (30.0, 45.0, False)), "corrupted", [0, 2], "CORRUPTED"),
        (on("group", [2], (10.0, 350.0, False)), "corrupted", [2, 3], "dp group"),
    ],
)
def test_what_would_stop_training_is_an_error(fault, kind, ranks, words):
    report = Cluster(fault).examine()
    assert [(found.kind, found.ranks) for found in report.findings] == [(kind, ranks)]
    assert not report.ok
    assert words in render(report.to_json())


def test_a_frozen_rank_is_blamed_and_not_its_group():
    def fault(step, rank, arguments, result):
        return {2: "stuck", 3: "silent"}.get(rank, result) if step == "group" else result

    assert [(f.kind, f.ranks) for f in Cluster(fault).examine().findings] == [("silent_rank", [3])]


def test_a_host_whose_links_are_all_slow_is_named():
    report = Cluster(on_link([[2, 4], [3, 5], [0, 4], [1, 5]], (30.0, 1.0, True))).examine()
    assert [found.hosts for found in report.findings] == [["b", "c"], ["a", "c"]]
    assert all("ends at c." in found.remedy for found in report.findings)


def test_a_passing_disturbance_is_no_finding():
    seen = set()

    def fault(step, rank, arguments, result):
        first = (key := (step, rank, repr(arguments))) not in seen
        seen.add(key)
        slow = {"benchmark": RATES | {"bf16_tflops": 70.0}, "link": (5000.0, 1.0, True)}
        return slow.get(step, result) if first and rank == 3 else result

    assert Cluster(fault).examine().findings == []


def test_plans_with_the_preset_rest_on_what_was_measured(tmp_path, capsys):
    cluster = Cluster(on("benchmark", [3], RATES | {"bf16_tflops": 70.0}))
    preset.save(tmp_path / "hardware/mine.yaml", cluster.examine(), cluster.config)
    config = Request(("hardware=mine",), Presets(tmp_path)).compose()
    rates = vars(Rates.of(config)).copy()
    network = rates.pop("network")
    measured = [700e12, 300e12, 300e12, 3000e9, 4e-6, 30e-6, 0, 25e9]
    assert list(rates.values()) == pytest.approx(measured, rel=1e-3)
    assert (network.sizes, network.within_bytes_per_s, network.listed) == ((2,), 350e9, ())
    assert network.usual == (45e9, 30e-6, False)
    fp32 = Request(("hardware=mine", "train.precision=fp32"), Presets(tmp_path)).compose()
    assert Rates.of(fp32).matmul_flops == pytest.approx(50e12, rel=1e-3)
    assert config.hardware.peak_tflops == 989  # so that MFU keeps its meaning
    assert main(["plan", "--json", f"--config-dir={tmp_path}", "hardware=mine"]) == 0
    assert json.loads(capsys.readouterr().out)["fits"]


def test_the_preset_of_a_lab_has_its_hosts_its_ethernet_and_its_far_link(tmp_path):
    def ethernet(step, rank, arguments, result):
        if step == "link" and len(pair := {"aabc"[member] for member in arguments[0]}) == 2:
            return (25_000.0, 0.011, True) if pair == {"b", "c"} else (90.0, 0.117, True)
        return result

    cluster = Cluster(ethernet, list("aabc"), ("hardware=h100", "mesh.pp=4", "mesh.dp=1"))
    preset.save(tmp_path / "hardware/lab.yaml", cluster.examine(), cluster.config)
    hardware = Request(("hardware=lab",), Presets(tmp_path)).compose().hardware
    assert (hardware.devices_per_node, hardware.network_gbit_per_s) == ([2, 1, 1], 0.936)
    assert (hardware.links, hardware.message_us) == ([[1, 2, 0.088, 25]], 90)
