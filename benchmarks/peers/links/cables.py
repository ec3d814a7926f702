"""The kinds of link, each of which is sized by the pace of the stages that it joins."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import NamedTuple
from unittest.mock import patch

from benchmarks.peers.links.relay import delay_in
from tests.launch.network import Host, bare_hosts, two_hosts

KINDS = ("busy", "far", "10gbe", "fast")
_DELAY_FILE = "STAGEWISE_RELAY_DELAY"  # ranks of the pool get the variables with this prefix
_FAR_STAGES = 1.5  # the delay, in stage times
# FSDP2 moves each value three times in a step. For two RTX 4090s on 10 GbE with 4,096 tokens each,
# that takes ten times as long as the arithmetic, whatever the model's size.
_FSDP_PASSES = 3
_FSDP_TRAFFIC_OVER_WORK = 10
_ETHERNET_PAYLOAD = 1448 / 1514  # what TCP gets of a frame
# Jumbo frames spare the relay's core, and TCP's window is open from the start.
_FAR_MTU = "32000"
# Connections are made before the delay begins, and must not take it for a loss.
_FAR_ROUTE = "initcwnd 200 initrwnd 200 rto_min 3s congctl reno"
_FAR_TCP = {
    "tcp_early_retrans": "0",
    "tcp_slow_start_after_idle": "0",
    "tcp_rmem": "4096 8388608 33554432",
    "tcp_wmem": "4096 8388608 33554432",
}


class Pace(NamedTuple):
    """Of the job on a fast link."""

    stage_s: float  # the mean stage's work on a microbatch
    microbatches: int
    transfer_bytes: int
    weight_bytes: int


class Shape(NamedTuple):
    bytes_per_s: float | None = None
    delay_s: float = 0.0


def shape_of(kind: str, pace: Pace) -> Shape:
    if kind == "busy":
        return Shape(pace.transfer_bytes / pace.stage_s)
    if kind == "far":
        return Shape(delay_s=_FAR_STAGES * pace.stage_s)
    if kind == "10gbe":
        traffic_s = _FSDP_TRAFFIC_OVER_WORK * pace.microbatches * pace.stage_s
        return Shape(_FSDP_PASSES * pace.weight_bytes / 2 / traffic_s)
    return Shape()


@contextmanager
def joined_hosts(kind: str) -> Iterator[tuple[list[Host], Callable[[Shape], None]]]:
    """Yield two hosts on a fast link, and the function that slows it down."""
    if kind == "far":
        with _relayed_hosts() as found:
            yield found
        return
    with two_hosts() as hosts:

        def throttle(shape: Shape) -> None:
            for host in hosts if shape.bytes_per_s else ():
                host.throttle(shape.bytes_per_s / _ETHERNET_PAYLOAD, burst_bytes=8192)

        yield hosts, throttle


@contextmanager
def _relayed_hosts() -> Iterator[tuple[list[Host], Callable[[Shape], None]]]:
    with bare_hosts("alpha", "beta", "relay") as (*hosts, middle):
        for host, peer in zip(hosts, hosts[::-1], strict=True):
            far_end = "peer", "name", host.name, "netns", middle.namespace, "mtu", _FAR_MTU
            host.ip("link", "add", "cable", "mtu", _FAR_MTU, "type", "veth", *far_end)
            host.ip("address", "add", host.address, "peer", peer.address, "dev", "cable")
            host.ip("link", "set", "cable", "up")
            host.ip("route", "replace", peer.address, "dev", "cable", *_FAR_ROUTE.split())
            middle.ip("link", "set", host.name, "up")
            for name, value in _FAR_TCP.items():
                setting = host.command("tee", f"/proc/sys/net/ipv4/{name}")
                subprocess.run(setting, input=value.encode(), capture_output=True, check=True)
        with NamedTemporaryFile() as file, patch.dict(os.environ, {_DELAY_FILE: file.name}):
            file.truncate(8)
            script = Path(__file__).with_name("relay.py")
            relay = middle.command(sys.executable, script, file.name, "alpha", "beta")
            middle.servers.append(subprocess.Popen(relay))
            yield hosts, lambda shape: set_delay(shape.delay_s)


def set_delay(delay_s: float) -> float:
    """Give the relay a new delay, if there is one, and return its last. Ranks may call this too."""
    if _DELAY_FILE not in os.environ:
        return 0.0
    shared = delay_in(os.environ[_DELAY_FILE])
    last_s = shared[0]
    shared[0] = delay_s
    return last_s
