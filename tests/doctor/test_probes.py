"""The measurements themselves, and the orders that ask for them."""

import os
import socket
import threading
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from trainer.config.compose import compose
from trainer.doctor import devices, reach, transfers
from trainer.doctor.examination import Answers
from trainer.doctor.probe import Probe
from trainer.engine import startup
from trainer.errors import RunError
from trainer.launch import supervisor
from trainer.launch.rank import answer
from trainer.launch.signals import Stop
from trainer.launch.supervisor import Peer, RankSlot, Supervisor
from trainer.launch.wire import Channel
from trainer.nn.attention import kernels as attention
from trainer.parallel.link_timing import LinkEnd
from trainer.parallel.world import World

CPU = torch.device("cpu")


def _measure(world, spoiled):
    real = getattr(dist, spoiled or "recv")

    def spoil(tensor, *arguments, **options):
        real(tensor, *arguments, **options)
        if spoiled and world.rank == 1 and tensor.numel() > 1000:
            tensor.view(-1)[777] += 1

    group = dist.new_group([0, 1])
    with patch.object(dist, real.__name__, spoil):
        link = LinkEnd(1 - world.rank, group, CPU).measure()
        return link, transfers.measure_group(group, CPU), transfers.measure_exchange(group, CPU)


@pytest.mark.parametrize("spoiled", [None, "recv", "all_reduce", "all_to_all_single"])
def test_one_changed_value_is_noticed(pool, spoiled):
    first, second = pool(2).run(_measure, spoiled)
    intact = [spoiled != name for name in ("recv", "all_reduce", "all_to_all_single")]
    assert [reading.intact for reading in second] == intact
    assert all(each.intact and each.gb_per_s > 0 and each.latency_us > 0 for each in first)


def _transfer_as_on_nccl(world):
    """The limits of the groups that carried a large message, and the step's result."""
    posted, limits, used = [], {}, set()
    new_group, irecv = dist.new_group, dist.irecv

    def limited_group(ranks, pg_options=None):
        group = new_group(ranks)
        limits[group] = pg_options and pg_options.config.max_ctas
        return group

    def receive(tensor, peer, group):
        used.add(limits[group])
        posted.append(work := irecv(tensor, peer, group))
        return SimpleNamespace(wait=lambda: (work.wait(), posted.clear()))

    nccl = SimpleNamespace(Options=lambda: SimpleNamespace(config=SimpleNamespace()))
    probe = Probe(compose(["train.precision=fp32"]))
    with (
        patch.dict(os.environ),
        patch.object(startup, "join", lambda *_: World(CPU, world.control)),
        patch.multiple(dist, get_backend=lambda: "nccl", new_group=limited_group, irecv=receive),
        patch.object(dist, "ProcessGroupNCCL", nccl, create=True),
        patch.object(devices, "product_timer", lambda *_: lambda: 3.0 if posted else 2.0),
    ):
        probe.join([[0, 1]], [[0, 1]])
        return used, probe.transfer([0, 1])


def test_a_product_is_timed_beside_a_receive_that_is_limited_as_in_training(pool):
    for limits, (_, _, intact, slowdown) in pool(2).run(_transfer_as_on_nccl):
        assert (limits, intact, slowdown) == ({4}, True, 1.5)


def test_one_wrong_value_of_a_product_is_noticed():
    config, real = compose(["train.precision=fp32"]), torch.mm
    assert min(devices.benchmark(config, CPU).values()) > 0

    def wrong(left, right, out):
        real(left, right, out=out)[5, 7] += 1e5

    with patch.object(torch, "mm", wrong), pytest.raises(RunError, match="product gave a wrong"):
        devices.benchmark(config, CPU)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_kernel_that_ignores_documents_is_noticed(precision):
    config, real = compose([f"train.precision={precision}"]), attention.fused
    assert "each document" in devices.check_attention(config, CPU).name

    def leaky(q, k, v, batch, window):
        return real(q, k, v, devices._batch(CPU, 128, 1))

    with patch.object(attention, "fused", leaky), pytest.raises(RunError, match="wrong result"):
        devices.check_attention(config, CPU)


def test_an_interface_that_does_not_exist_is_named(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "nothing0")
    with pytest.raises(RunError, match="nothing0 names no interface.* lo"):
        reach.gloo_address()


@pytest.mark.parametrize(("joint", "timeout_s"), [(False, 0.5), (True, 86400)])
def test_ranks_that_answer_fail_stick_and_freeze_are_told_apart(monkeypatch, joint, timeout_s):
    """In a joint step, an error also ends the wait for the other ranks."""
    monkeypatch.setattr(supervisor, "_BEATS_MISSED_S", 1.5)
    monkeypatch.setattr(supervisor, "_AFTER_AN_ERROR_S", 0.5)
    ours, node = map(Channel, socket.socketpair())
    probe = SimpleNamespace(step=lambda rank: 1 / (1 - rank))

    def serve():
        while not node.closed:
            node.send("beat", rank=2, since=1.0)
            if (call := node.receive(0.05)) and call["rank"] < 2:
                node.send("answer", rank=call["rank"], **answer(probe, call))

    threading.Thread(target=serve, daemon=True).start()
    peer = Peer(ours, "a", [RankSlot(rank, rank, 4) for rank in range(4)])
    leader = Supervisor(compose([]), [peer], Stop())
    answers = leader.ask("step", {rank: [rank] for rank in range(4)}, timeout_s, joint)
    ours.close()
    assert answers == Answers({0: 1.0}, {1: "ZeroDivisionError: division by zero"}, [2], [3])
