"""Plain TCP connections between rank 0 and each other rank.

A message on gloo leaves only once its receiver has asked for it, and a collective takes several of
those round trips. Here a message takes one delay of its link, and its sender does not wait.
"""

import hmac
import os
import pickle
import secrets
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

from trainer.parallel.listening import listener

_TOKEN_BYTES = 16
_RANK_BYTES = 4
_GREETING_S = 10.0  # for which a connection that is no rank's can hold up the others

Invitation = tuple[int, bytes]  # a port, and the token that admits a rank there


class Star:
    """Every rank makes this at once. `broadcast` must give each of them rank 0's value."""

    def __init__(self, rank: int, size: int, broadcast: Callable[[Invitation], Invitation]) -> None:
        address = os.environ["MASTER_ADDR"]
        if rank:
            port, token = broadcast((0, b""))
            with _losing(0):
                end = socket.create_connection((address, port))
                end.sendall(token + rank.to_bytes(_RANK_BYTES, "big"))
            self._peers = {0: _framed(end)}
            return
        with listener(address) as server:
            _, token = broadcast((server.getsockname()[1], secrets.token_bytes(_TOKEN_BYTES)))
            self._peers = _admitted(server, token, size - 1)

    def send(self, value: object) -> None:
        """From rank 0 to all the others, or from another to rank 0."""
        message = pickle.dumps(value)
        for peer, connection in self._peers.items():
            with _losing(peer):
                connection.send_bytes(message)

    def receive(self) -> list[Any]:
        """The next value of each rank that `send` reaches, in the order of the ranks."""
        messages = []
        for peer, connection in self._peers.items():
            with _losing(peer):
                messages.append(connection.recv_bytes())
        return [pickle.loads(message) for message in messages]


def _admitted(server: socket.socket, token: bytes, count: int) -> dict[int, Connection]:
    peers: dict[int, Connection] = {}
    while len(peers) < count:
        with server.accept()[0] as end, suppress(OSError):
            end.settimeout(_GREETING_S)
            greeting = end.recv(_TOKEN_BYTES + _RANK_BYTES)  # which comes in one segment
            if hmac.compare_digest(greeting[:-_RANK_BYTES], token):
                peers[int.from_bytes(greeting[-_RANK_BYTES:], "big")] = _framed(end)
    return dict(sorted(peers.items()))


def _framed(end: socket.socket) -> Connection:
    """It never times out: hangs and lost hosts are the supervisor's to find."""
    end.settimeout(None)
    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(end.detach())


@contextmanager
def _losing(peer: int) -> Iterator[None]:
    """Fail as gloo does. Callers would take an OSError for a disk's, and the launcher knows these
    words as the echo of another rank's failure."""
    try:
        yield
    except (EOFError, OSError) as error:
        raise RuntimeError(f"Connection closed by rank {peer}.") from error
