"""`stagewise doctor` as users start it."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.launch.jobs import BIN, STAGEWISE, rank_pids, wait_for
from tests.launch.network import ssh_servers, two_hosts
from trainer.cli import main


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def hosts():
    with two_hosts() as hosts:
        yield hosts


def report_in(output):
    return json.JSONDecoder().raw_decode(output[output.index('{\n  "ok"') :])[0]


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ("plan --save mine.yaml", "--save goes with doctor"),
        ("doctor --save .", "is a folder"),
        ("doctor --save /dev/null/mine.yaml", "cannot be written"),
        ("doctor --save conf/hardware/h100.yaml", "shipped preset"),
        ("doctor -m mesh=pp2,pp4", "-m goes with"),
        ("doctor mesh.tp=3", "does not divide"),
    ],
)
def test_a_wrong_command_is_refused_before_any_rank_starts(arguments, told, capsys, tmp_path):
    assert main(arguments.split()) == 2
    assert told in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_gpus_that_are_not_there(capsys, tmp_path):
    assert main(["doctor", "--json", "--save", "mine.yaml", "hardware=h100"]) == 1
    assert "none is visible" in json.loads(capsys.readouterr().out)["findings"][0]["message"]
    assert list(tmp_path.iterdir()) == []


def test_slurm_gives_the_jobs_verdict(tmp_path, monkeypatch, capfd):
    """The job asks for a GPU and sees none. Its data does not exist, and its run is left alone."""
    step = {"JOB_ID": os.getpid(), "STEP_ID": 0, "STEP_NUM_TASKS": 1, "STEP_TASKS_PER_NODE": 1}
    step |= {"STEP_NODELIST": "localhost", "PROCID": 0, "LOCALID": 0, "NODEID": 0}
    variables = " ".join(f"SLURM_{name}={value}" for name, value in step.items())
    for name, body in {
        "sbatch": "cat >job.sh; bash job.sh >slurm-42.out 2>&1; echo 42",
        "srun": f'while [ "${{1#--}}" != "$1" ]; do shift; done; exec env {variables} "$@"',
        "squeue": "",
    }.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert main(["doctor", "--json", "launcher=slurm", "data.path=none.txt", "run.dir=run"]) == 1
    (finding,) = json.loads(capfd.readouterr().out)["findings"]
    assert (finding["kind"], finding["ranks"]) == ("failed_rank", [0])
    assert "hardware=cpu" in finding["message"]
    assert os.listdir("run") == ["doctor"]


@pytest.mark.parametrize(
    ("rank", "number", "status", "told"),
    [
        (0, signal.SIGSTOP, 1, "No answer came from rank 0 on"),
        (1, signal.SIGKILL, 1, "was killed by SIGKILL"),
        (1, signal.SIGTERM, 143, "Stopped by SIGTERM"),
    ],
)
def test_a_rank_that_is_frozen_killed_or_told_to_stop(rank, number, status, told, launch, tmp_path):
    folder = tmp_path / "run/doctor"
    log = folder / f"logs/rank-{rank}.log"
    command = ["doctor", "hardware=cpu", "mesh.pp=2", "run.dir=run", "train.hang_timeout_s=2"]
    job = launch([*STAGEWISE, *command])
    (pid,) = wait_for(lambda: log.exists() and rank_pids(folder, rank))
    os.kill(pid, number)
    assert told in job.finish(status)
    assert (folder / "doctor.json").exists() == (number == signal.SIGSTOP)


@pytest.mark.root
def test_two_sound_hosts(hosts, launch, tmp_path, capsys):
    (tmp_path / "hostfile").write_text("alpha slots=2\nbeta slots=2\n")
    save = "my conf/hardware/mine.yaml"
    command = ["doctor", "--json", "--save", save, "launcher.hostfile=hostfile", "mesh.pp=2"]
    with ssh_servers(hosts, tmp_path / "ssh") as ssh:
        report = json.loads(launch(hosts[0].command(*STAGEWISE, *command), ssh).finish(0))
    assert (report["ok"], report["findings"]) == (True, [])
    assert [rank["host"] for rank in report["ranks"]] == ["alpha", "alpha", "beta", "beta"]
    assert [each["intact"] for each in report["links"] + report["groups"]] == [True] * 6
    assert "inter_node_gb_per_s" in (tmp_path / save).read_text()
    assert main(["plan", "--config-dir=my conf", "hardware=mine", "partition=analytic"]) == 0
    assert "Predicted" in capsys.readouterr().out


@pytest.mark.root
def test_a_link_that_is_throttled_in_one_direction(hosts, launch, tmp_path):
    throttle = ["tc", "qdisc", "add", "dev", "cable", "root", "tbf", "rate", "80mbit"]
    subprocess.run(hosts[1].command(*throttle, "burst", "32kb", "latency", "400ms"), check=True)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
    torchrun.append(f"--master-addr={hosts[0].address}")
    jobs = [
        launch(host.command(*torchrun, f"--node-rank={n}", BIN / "stagewise", "doctor", "--json"))
        for n, host in enumerate(hosts)
    ]
    report = report_in([job.finish(0) for job in jobs][0])
    assert [(f["kind"], f["hosts"]) for f in report["findings"]] == [
        ("slow_link", ["alpha", "beta"])
    ]
    assert 0.001 < report["links"][0]["gb_per_s"] < 0.015


@pytest.mark.root
def test_a_cut_in_the_link_that_only_the_ranks_use(hosts, launch):
    hosts[0].ip("link", "add", "fast", "type", "veth", "peer", "fast", "netns", hosts[1].namespace)
    for number, host in enumerate(hosts, 1):
        host.ip("address", "add", f"10.78.0.{number}/24", "dev", "fast")
    hosts[0].ip("link", "set", "fast", "up")
    place = {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_SIZE": "1", "GLOO_SOCKET_IFNAME": "fast"}
    place |= {"MASTER_ADDR": hosts[0].address, "MASTER_PORT": "29500"}
    jobs = [
        launch(host.command(*STAGEWISE, "doctor"), place | {"RANK": str(rank)})
        for rank, host in enumerate(hosts)
    ]
    for job in jobs:
        assert "The link between alpha and beta does not answer" in job.finish(1)
