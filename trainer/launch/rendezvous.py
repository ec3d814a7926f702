"""How the processes of an outside launcher find rank 0, and check that they belong together."""

import contextlib
import datetime
import errno
import hmac
import importlib.metadata
import ipaddress
import os
import socket
import sys
import time
from collections.abc import Container, Iterator
from typing import Any

import trainer
from trainer.config import stored
from trainer.config.keys import flatten
from trainer.config.schema import Config
from trainer.console.wording import abridged, name_ranks
from trainer.errors import InputError, RunError
from trainer.launch import causes
from trainer.launch.cluster import hosts
from trainer.launch.place import Place
from trainer.launch.rank import check_agreement
from trainer.launch.supervisor import Peer, RankSlot
from trainer.launch.wire import LOOPBACK, Channel, Message, readable
from trainer.planning.hardware import Gpu, own_gpu, with_hosts

_PACKAGES = ("torch", "deepspeed", "numpy")
_RANK_0_ONLY = ("run.", "wandb.", "launcher.")
_PATIENCE_S = 30.0
_LOST_S = 60.0
_ANOTHER_JOB = "Another job listens at this master address and port. Choose another MASTER_PORT."


def link_timeout_s(config: Config) -> int:
    """Under the hang timeout, so that a lost host is not mistaken for a hang."""
    return int(max(2, min(config.train.hang_timeout_s / 3, _LOST_S)))


def slot(place: Place) -> RankSlot:
    return RankSlot(place.rank, place.local_rank, place.local_size)


def _view(config: Config, place: Place) -> dict[str, str]:
    """All that must be the same on every host."""
    keys = flatten(stored.to_dict(config))
    return {
        "the number of ranks": str(place.size),
        "the version of Stagewise": trainer.__version__,
        "the version of Python": "{}.{}".format(*sys.version_info),
        **{f"the version of {name}": importlib.metadata.version(name) for name in _PACKAGES},
        **{key: str(value) for key, value in keys.items() if not key.startswith(_RANK_0_ONLY)},
    }


def join(config: Config, place: Place, timeout_s: float) -> Channel:
    """On every rank but 0."""
    deadline = time.monotonic() + timeout_s
    address = LOOPBACK if place.one_host else place.address
    port = place.port
    if store := _torchrun_store(place, timeout_s):
        port = int(store.get(_store_key()))
    while True:
        try:
            channel = _channel(socket.create_connection((address, port), 10), config)
            break
        except OSError as error:
            if time.monotonic() > deadline:
                raise RunError(
                    f"Rank {place.rank} on {socket.gethostname()} cannot reach rank 0 at "
                    f"{address}:{port}: {error}. "
                    "Check the master address, and that the job was started on that host."
                ) from None
            time.sleep(0.1)
    view = _view(config, place)
    # Every release must be able to read these fields, to say that the versions differ.
    channel.send(
        "hello",
        seat=slot(place),
        host=socket.gethostname(),
        view=view,
        token=place.token,
        gpu=own_gpu(config, place.local_rank),
    )
    return channel


def gather(config: Config, place: Place, peers: list[Peer], timeout_s: float) -> str:
    """On rank 0: fills `peers`, and returns this host's address as they reach it.

    After an error `peers` holds those that came, so that they can be told.
    """
    views = {0: (socket.gethostname(), _view(config, place))}
    own = LOOPBACK
    for channel, connection, hello in _arrivals(config, place, views, timeout_s):
        rank = hello["seat"][0]
        address = _plain(connection.getpeername()[0])
        peers.append(Peer(channel, hello["host"], [RankSlot(*hello["seat"])], address))
        peers[-1].gpu = Gpu(*hello["gpu"]) if hello.get("gpu") else None
        if rank in views or not 0 < rank < place.size:
            raise InputError(
                f"{hello['host']} has started rank {rank}, which this job of {place.size} ranks "
                "has already or does not have. Check each host's --node_rank and hostfile."
            )
        views[rank] = (hello["host"], hello["view"])
        if not _is_loopback(address):
            own = _plain(connection.getsockname()[0])
    peers.sort(key=lambda peer: peer.slots)
    for peer in peers:
        peer.address = own if _is_loopback(peer.address) else peer.address
    check_agreement([views[rank] for rank in range(place.size)])
    return own


def on_arrived_hosts(config: Config, place: Place, peers: list[Peer]) -> Config:
    """On rank 0, after `gather`: the config that is planned for the hosts and GPUs that came."""
    names = [socket.gethostname(), *(peer.host for peer in peers)]
    gpus = [own_gpu(config, place.local_rank), *(peer.gpu for peer in peers)]
    return with_hosts(config, names, gpus)


def _arrivals(
    config: Config, place: Place, here: Container[int], timeout_s: float
) -> Iterator[tuple[Channel, socket.socket, Message]]:
    began = time.monotonic()
    announced = False
    strangers: dict[Channel, socket.socket] = {}
    with _listen(place, timeout_s) as server:
        while missing := [rank for rank in range(place.size) if rank not in here]:
            waited_s = time.monotonic() - began
            if waited_s > timeout_s:
                known = hosts.hosts(config) or []
                who = f"rank {abridged(missing)} of {place.size}"
                if len(known) == place.size:
                    who = name_ranks(missing, known)
                raise RunError(
                    f"Nothing was heard from {who} within {waited_s:.0f} s. Look at the output on "
                    f"their hosts, and check that they can reach {socket.gethostname()} at "
                    f"{place.address} ({server.getsockname()[0]} on this host): a firewall must "
                    "let the ranks use any TCP port."
                )
            if waited_s > _PATIENCE_S and not announced:
                announced = True
                causes.tell(f"Waiting for rank {abridged(missing)} of {place.size} to start.")
            with contextlib.suppress(TimeoutError):
                connection = server.accept()[0]
                strangers[_channel(connection, config)] = connection
            for channel in readable([*strangers], 0):
                if message := channel.receive():
                    connection = strangers.pop(channel)
                    if message["kind"] == "hello" and _has_token(message, place):
                        yield channel, connection, message
                    else:
                        channel.send("end", status=InputError.exit_status, cause=_ANOTHER_JOB)
                        channel.close()


def _has_token(hello: Message, place: Place) -> bool:
    return hmac.compare_digest(ascii(hello.get("token", "")), ascii(place.token))


def _listen(place: Place, timeout_s: float) -> socket.socket:
    store = _torchrun_store(place, timeout_s)
    port = 0 if store else place.port
    try:
        server = _server(place, port)
    except OSError as error:
        raise InputError(
            f"Rank 0 cannot listen on port {port}: {os.strerror(error.errno or 0)}. "
            "Choose another with --master_port, or under srun with MASTER_PORT."
        ) from None
    server.settimeout(0.05)
    if store:
        store.set(_store_key(), str(server.getsockname()[1]))
    return server


def _server(place: Place, port: int) -> socket.socket:
    """Listen at the master's address alone, if this host can tell which of its addresses that is.

    It cannot where its own name resolves to loopback, as on Debian, or to a NAT's outer address.
    Nor can it where the name resolves to several: systemd gives a host's own name those of all
    its interfaces, and the other hosts may know only one of them.
    """
    if place.one_host:
        return socket.create_server((LOOPBACK, port), backlog=place.size)
    found = _resolved(place.address, port)
    for family, address in found:
        if any(kind == family and other != address for kind, other in found):
            break
        try:
            return socket.create_server(address, family=family, backlog=place.size)
        except OSError as error:
            if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                raise
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(("", port), family=family, backlog=place.size, dualstack_ipv6=both)


def _resolved(name: str, port: int) -> list[tuple[socket.AddressFamily, Any]]:
    """Return the addresses of `name` that another host may reach, with IPv4 first."""
    try:
        found = socket.getaddrinfo(name, port, type=socket.SOCK_STREAM)
    except socket.gaierror:
        return []
    addresses = [(family, address) for family, *_, address in found]
    addresses.sort(key=lambda entry: entry[0] != socket.AF_INET)
    return [entry for entry in addresses if not _is_private_to_host(str(entry[1][0]))]


def _is_private_to_host(address: str) -> bool:
    return _is_loopback(address) or address.startswith("fe80:")


def _torchrun_store(place: Place, timeout_s: float) -> Any:
    """torchrun's own store takes the master port, so ours is published there."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    from torch.distributed import TCPStore

    timeout = datetime.timedelta(seconds=timeout_s)
    return TCPStore(place.address, place.port, timeout=timeout)


def _store_key() -> str:
    return f"stagewise/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/port"


def _channel(connection: socket.socket, config: Config) -> Channel:
    """The kernel closes it once the other host has been silent for the link timeout."""
    timeout_s = link_timeout_s(config)
    probe_s = max(1, timeout_s // 6)
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (
        ("TCP_NODELAY", 1),
        ("TCP_KEEPIDLE", probe_s),
        ("TCP_KEEPINTVL", probe_s),
        ("TCP_USER_TIMEOUT", timeout_s * 1000),
    ):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return Channel(connection)


def _plain(address: str) -> str:
    return address.removeprefix("::ffff:")


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
