"""A job on one host cannot be reached from another."""

import ipaddress
import socket

import pytest

from tests.launch.jobs import SMALL, STAGEWISE
from trainer.launch import node, rendezvous
from trainer.launch.place import Place, detect


def test_a_local_job_listens_on_loopback_only(launch, tmp_path):
    job = launch([*STAGEWISE, *SMALL, "mesh.pp=2", "train.steps=100000", "run.dir=run"])
    job.reach_step(tmp_path / "run", 1)
    sockets = [each for process in job.processes() for each in process.net_connections()]
    listening = [each.laddr.ip for each in sockets if each.status == "LISTEN"]
    assert len(listening) >= 3  # the store, and gloo on each rank
    assert [ip for ip in listening if not ipaddress.ip_address(ip).is_loopback] == []


@pytest.mark.parametrize(
    ("variables", "one_host"),
    [
        ("RANK=0 LOCAL_RANK=0 WORLD_SIZE=2 MASTER_ADDR=node1 LOCAL_WORLD_SIZE=2", True),
        ("RANK=0 LOCAL_RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost", True),
        ("RANK=0 LOCAL_RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost LOCAL_SIZE=1", False),
        ("RANK=0 LOCAL_RANK=0 WORLD_SIZE=2 MASTER_ADDR=node1", False),
        ("SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=2 MASTER_ADDR=node1", True),
        ("SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=1(x2) MASTER_ADDR=node1", False),
    ],
)
def test_an_outside_launchers_ranks_on_one_host_meet_on_loopback(variables, one_host, monkeypatch):
    for name in ("JOB_ID", "STEP_ID", "PROCID", "LOCALID", "NODEID"):
        monkeypatch.setenv(f"SLURM_{name}", "0")
    for assignment in (*variables.split(), "MASTER_PORT=0"):
        monkeypatch.setenv(*assignment.split("="))
    place = detect()
    assert place.one_host is one_host
    if one_host:
        with rendezvous._listen(place, 1) as server:
            assert server.getsockname()[0] == "127.0.0.1"


@pytest.mark.parametrize(
    ("resolved", "bound"),
    [
        (["192.0.2.7"], "192.0.2.7"),
        (["127.0.1.1", "2001:db8::7", "192.0.2.7", "192.0.2.7"], "192.0.2.7"),
        (["198.51.100.1", "192.0.2.7"], ""),  # the other hosts may know either
        (["127.0.1.1"], ""),
    ],
)
def test_rank_0_listens_wherever_its_name_may_lead(resolved, bound, monkeypatch):
    families = [socket.AF_INET6 if ":" in each else socket.AF_INET for each in resolved]
    found = [(kind, 0, 0, "", (each, 9)) for kind, each in zip(families, resolved, strict=True)]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
    monkeypatch.setattr(socket, "create_server", lambda address, **_: address)
    assert rendezvous._server(Place("srun", 0, 2, 0, 1, "node1", 9), 9) == (bound, 9)


def test_nccl_also_keeps_to_loopback_unless_the_user_chose(monkeypatch):
    loopback = socket.if_indextoname(1)
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "eth7")
    assert node._interfaces("127.0.0.1") == {"NCCL_SOCKET_IFNAME": loopback}
