"""Plain TCP connections between the hosts.

Gloo connects every rank to every other when they join, and one cut link makes all of them wait.
These connections take the same route first, so that the link can be named.
"""

import os
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import psutil

from trainer.errors import RunError

_AT_ONCE = 256
_IP = (socket.AF_INET, socket.AF_INET6)


def gloo_address() -> str:
    """The address at which gloo would listen on this host."""
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    if not interface:
        return str(socket.getaddrinfo(socket.gethostname(), None)[0][4][0])
    usable = {
        name: addresses[0]
        for name, entries in psutil.net_if_addrs().items()
        if (addresses := [entry.address for entry in entries if entry.family in _IP])
    }
    if interface not in usable:
        raise RunError(
            f"GLOO_SOCKET_IFNAME={interface} names no interface with an address. "
            f"Unset it, or use one of {', '.join(usable)}."
        )
    return usable[interface]


def refusals(targets: Sequence[tuple[str, int]], timeout_s: float) -> list[str | None]:
    """For each address and port, why it cannot be reached, or None."""

    def attempt(target: tuple[str, int]) -> str | None:
        try:
            socket.create_connection((target[0], target[1]), timeout_s).close()
        except OSError as error:
            return error.strerror or f"no answer in {timeout_s:.0f} s"
        return None

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(pool.map(attempt, targets))
