"""Every launcher on two hosts, against the same job on one."""

import contextlib
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.launch.jobs import BIN, SMALL, STAGEWISE, losses, steps, summary, wait_for
from tests.launch.network import ssh_servers, two_hosts
from trainer.config import stored
from trainer.config.compose import compose
from trainer.launch.start import start
from trainer.training.preflight import ready

pytestmark = pytest.mark.root

TAGS = ["two words", "$HOME", "a;b"]
JOB = [*SMALL, "mesh.pp=2", "mesh.dp=2", "train.steps=4", "wandb.tags=['two words','$HOME','a;b']"]
ENDLESS = [*SMALL, "mesh.pp=2", "train.steps=100000", "run.dir=run"]
SECRET = "hf_not-for-anyone-to-see"


@pytest.fixture(scope="module")
def one_host_losses(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one-host")
    assert start(ready(compose([*JOB, f"run.dir={folder}"]))) == 0
    return losses(folder)


@pytest.fixture
def hosts(tmp_path):
    (tmp_path / "hostfile").write_text("alpha slots=2\nbeta slots=2\n")
    with two_hosts() as hosts:
        yield hosts


@pytest.fixture
def ssh(hosts, tmp_path):
    with ssh_servers(hosts, tmp_path / "ssh") as environment:
        yield environment


def check_run(folder, expected):
    assert len(expected) == 4
    assert losses(folder) == pytest.approx(expected, rel=1e-6)
    assert summary(folder)["status"] == "completed"
    assert stored.load(folder / "resolved.yaml").wandb.tags == TAGS


def only_sshd_is_left(hosts):
    return all(len(host.pids()) == 1 for host in hosts)


@pytest.mark.parametrize("launcher", ["deepspeed", "torchrun"])
def test_outside_launcher(launcher, hosts, launch, tmp_path, one_host_losses):
    command = {
        "deepspeed": [BIN / "deepspeed", "--hostfile=hostfile", "--no_ssh"],
        "torchrun": [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nnodes=2",
            "--nproc-per-node=2",
        ],
    }[launcher]
    jobs = [
        launch(
            host.command(
                *(*command, f"--node_rank={node_rank}", f"--master_addr={hosts[0].address}"),
                *("--module", "trainer", *JOB, f"run.dir={host.name}"),
            )
        )
        for node_rank, host in enumerate(hosts)
    ]
    for job in jobs:
        job.finish(0)
    check_run(tmp_path / "alpha", one_host_losses)
    assert not (tmp_path / "beta").exists()


def test_hostfile(hosts, ssh, launch, tmp_path, one_host_losses):
    (tmp_path / "trainer.py").write_text("raise SystemExit('shadowed')")
    command = [BIN / "stagewise", *JOB, "launcher.hostfile=hostfile", "run.dir=run"]
    job = launch(hosts[0].command(*command), {**ssh, "HF_TOKEN": SECRET})
    wait_for(lambda: (tmp_path / "run/logs/rank-3.log").exists() or job.process.poll() is not None)
    tokens = set()
    for pid in hosts[0].pids() | hosts[1].pids():
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            assert SECRET not in " ".join(process.cmdline())
            if pid in hosts[1].pids():
                tokens.add(process.environ().get("HF_TOKEN"))
    assert SECRET in tokens, job.output
    job.finish(0)
    check_run(tmp_path / "run", one_host_losses)
    wait_for(lambda: only_sshd_is_left(hosts), 15)
    for path in tmp_path.rglob("*"):
        assert not path.is_file() or SECRET.encode() not in path.read_bytes(), path


@pytest.fixture
def running(hosts, ssh, launch, tmp_path):
    (tmp_path / "hostfile").write_text("alpha slots=1\nbeta slots=1\n")
    command = [*STAGEWISE, *ENDLESS, "launcher.hostfile=hostfile", "train.hang_timeout_s=10"]
    job = launch(hosts[0].command(*command), ssh)
    job.reach_step(tmp_path / "run", 2)
    return job


def listening_at(host):
    """The addresses at which the host listens, other than for ssh."""
    lines = subprocess.check_output(host.command("ss", "-Hltn"), text=True).splitlines()
    sockets = [line.split()[3].rpartition(":") for line in lines]
    return {address for address, _, port in sockets if port != "22"}


@pytest.mark.parametrize(
    ("master", "expected"), [("10.77.0.1", {"10.77.0.1"}), ("localhost", None)]
)
def test_rank_0_waits_at_the_masters_address_if_others_can_use_that(
    hosts, launch, master, expected
):
    place = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "LOCAL_SIZE": "1"}
    place |= {"MASTER_ADDR": master, "MASTER_PORT": "29500"}
    launch(hosts[0].command(*STAGEWISE, *ENDLESS), place)
    addresses = wait_for(lambda: listening_at(hosts[0]))
    assert addresses == expected if expected else addresses <= {"*", "0.0.0.0"}


def test_a_cut_link_ends_both_hosts(hosts, running, tmp_path):
    hosts[1].set_links("down")
    assert "Lost rank 1 on beta" in running.finish(1, limit_s=30)
    assert summary(tmp_path / "run")["status"] == "failed"


def test_a_job_listens_only_on_its_own_link_and_saves_on_ctrl_c(hosts, running, tmp_path):
    for host in hosts:
        assert listening_at(host) == {host.address}
    os.killpg(running.process.pid, signal.SIGINT)
    running.finish(130)
    last = len(steps(tmp_path / "run"))
    assert (tmp_path / f"run/checkpoints/step-{last}").is_dir()
    wait_for(lambda: only_sshd_is_left(hosts), 15)


def test_an_unreachable_host_is_named_before_any_rank_starts(hosts, ssh, launch, tmp_path):
    (tmp_path / "hostfile").write_text("alpha slots=1\nbeta slots=1\n")
    hosts[1].ip("address", "flush", "dev", "cable")
    job = launch(hosts[0].command(*STAGEWISE, *ENDLESS, "launcher.hostfile=hostfile"), ssh)
    output = job.finish(1)
    assert "Cannot start on beta" in output
    assert "ssh: connect to host" in output
    assert not (tmp_path / "run/logs").exists()
