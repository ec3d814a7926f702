import json
import math

import pytest

from benchmarks.peers import command

TINY = (
    "model.vocab=256 model.hidden=32 model.heads=4 model.kv_heads=2 model.mlp=64 model.layers=4 "
    "model.tie_embeddings=true data.seq_len=16 schedule.microbatches=4 optim.lr=0.01 optim.clip=0.5"
)
TINY_MODEL = [each for each in TINY.split() if not each.startswith(("data.", "schedule."))]


def test_all_contenders_train_alike_and_the_report_is_json(capfd):
    status = command.main(["--json", "--rounds", "2", *TINY.split()])
    report = json.loads(capfd.readouterr().out)

    assert status == 0
    assert tuple(report["speed_vs"]) == command.PEERS
    assert all(ratio > 0 for ratio in report["speed_vs"].values())
    ours = report["speed"]["stagewise"]["losses"]
    assert ours[-1] < ours[0] - 0.1
    for table in ("speed", "our_layers"):
        for name in ("deepspeed_default", "deepspeed_best", "torch_best"):
            row = report[table][name]
            assert row["losses"] == pytest.approx(ours, rel=1e-5)
            assert row["difference"]["grad_norm"] < 1e-4
            assert len(row["step_s"]) == 2
            assert row["spread"][0] <= row["speed_vs"] <= row["spread"][1]
    memory = report["memory"]
    assert memory["stagewise_1f1b"]["setup"] == memory["deepspeed_1f1b"]["setup"]
    table_with_state_gib = 256 * 32 * 16 / 2**30
    assert all(peak > table_with_state_gib for peak in memory["deepspeed_1f1b"]["peak_gib"])
    assert "torch_best" in command.as_text(report)

    for wrong in (0.01, math.nan):
        report["speed"]["torch_best"]["difference"]["grad_norm"] = wrong
        (complaint,) = command.disagreements(report)
        assert "torch_best" in complaint


def test_a_mesh_that_the_peers_lack_is_refused(capsys):
    assert command.main(["--json", *TINY.split(), "mesh.tp=2"]) == 2
    out, err = capsys.readouterr()
    assert not out
    assert "mesh.tp=1" in err


@pytest.mark.parametrize(
    ("workload", "peer"),
    [("packed", "deepspeed_default"), ("moe", "deepspeed_default"), ("moe", "torch_best")],
)
def test_the_peers_keep_documents_apart_and_train_routers_alike(capfd, workload, peer):
    experts = ["model.expert_mlp=16", "model.router_loss=1"] * (workload == "moe")
    options = f"--json --rounds 1 --workload {workload} --table speed --peer {peer}"
    assert command.main([*options.split(), *TINY.split(), *experts]) == 0
    report = json.loads(capfd.readouterr().out)
    assert report["speed"][peer]["difference"]["grad_norm"] < 1e-4
    assert list(report["peer_kernels"]) == ["Experts" if experts else "Attention"]


def test_the_peers_and_trl_train_on_the_same_documents_of_chats(capfd):
    options = "--json --rounds 1 --workload agent --chats 12 2 6 6 4 --packs 2 --table our_layers"
    sizes = ["data.seq_len=16", "train.global_batch_size=4", "partition=analytic"]
    assert command.main([*options.split(), *TINY_MODEL, *sizes]) == 0
    report = json.loads(capfd.readouterr().out)
    assert report["token_ratio"]["distinct"] >= report["token_ratio"]["computed"] > 1
    for name in command.CHAT_PEERS:
        assert report["our_layers"][name]["difference"]["grad_norm"] < 1e-4


def test_the_peers_take_the_long_sequence_whole_however_it_is_sliced(capfd):
    options = "--json --rounds 1 --workload long --table our_layers"
    sizes = ["data.seq_len=64", "partition=analytic"]
    assert command.main([*options.split(), *TINY_MODEL, *sizes]) == 0
    rows = json.loads(capfd.readouterr().out)["our_layers"]
    for name in command.CONTENDERS["long"]:
        assert rows[name]["difference"]["grad_norm"] < 1e-4


@pytest.mark.root
def test_over_a_far_link_a_pipeline_and_fsdp2_train_alike_on_the_serial_transport(capfd):
    options = "--json --rounds 1 --workload slow_link --link far --serial"
    peers = "--peer torch_best --peer fsdp2"
    assert command.main([*options.split(), *peers.split(), *TINY.split()]) == 0
    report = json.loads(capfd.readouterr().out)
    ((*_, delay_s),) = report["plan"]["links"]
    assert delay_s >= 0.9 * report["link"]["delay_s"]
    assert "slow link" in command.as_text(report)
    for name in ("torch_best", "fsdp2"):
        assert report["our_layers"][name]["difference"]["grad_norm"] < 1e-4
