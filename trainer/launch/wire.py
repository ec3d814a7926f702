"""Messages between the supervisor, its nodes and their ranks: one JSON object a line."""

import contextlib
import json
import select
import socket
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

Message = dict[str, Any]
LOOPBACK = "127.0.0.1"
_LONGEST_BYTES = 16 << 20


class Channel:
    """One end of a connection. A broken one turns `closed`, and raises nothing."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.closed = False
        self._partial = b""
        self._inbox: deque[Message] = deque()
        self._descriptors: list[int] = []
        self._sending = threading.Lock()

    def send(self, kind: str, descriptors: Sequence[int] = (), **fields: Any) -> None:
        """Open files can travel along between processes of one host."""
        line = json.dumps({"kind": kind, **fields}).encode() + b"\n"
        with self._sending, contextlib.suppress(OSError):
            sent = socket.send_fds(self.socket, [line], descriptors) if descriptors else 0
            self.socket.sendall(line[sent:])

    def receive(self, timeout_s: float | None = 0.0) -> Message | None:
        """The next message, or None after silence for `timeout_s` or once the channel is closed."""
        while not self._inbox and not self.closed and readable([self], timeout_s):
            self._read()
        return self._inbox.popleft() if self._inbox else None

    def take_descriptors(self) -> list[int]:
        taken = self._descriptors
        self._descriptors = []
        return taken

    def close(self) -> None:
        self.closed = True
        self.socket.close()

    def _read(self) -> None:
        try:
            data, descriptors, _, _ = socket.recv_fds(self.socket, 1 << 16, 4)
            *lines, self._partial = (self._partial + data).split(b"\n")
            self._inbox.extend([dict(json.loads(line)) for line in lines])
            self._descriptors += descriptors
        except (OSError, ValueError, TypeError):
            data = b""
        if not data or len(self._partial) > _LONGEST_BYTES:
            self.close()


def readable(channels: Sequence[Channel], timeout_s: float | None) -> list[Channel]:
    """Uses `poll`, as `select` ends at 1,024 descriptors."""
    by_descriptor = {each.socket.fileno(): each for each in channels if not each.closed}
    poll = select.poll()
    for descriptor in by_descriptor:
        poll.register(descriptor, select.POLLIN)
    ready = poll.poll(None if timeout_s is None else timeout_s * 1000)
    return [by_descriptor[descriptor] for descriptor, _ in ready]


@contextlib.contextmanager
def reserved_port() -> Iterator[int]:
    """A port that a server may take, but that the kernel gives to nobody else meanwhile."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        yield holder.getsockname()[1]
