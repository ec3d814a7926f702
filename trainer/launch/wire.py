"""The control protocol, between all of a job's processes: one JSON object a line, with a `kind`.

hello                     upwards, from a host or a node that has arrived
start, rank               downwards: the job, and one rank's part in it
beat                      a sign of life, with the stop signal that its sender has had
progress                  upwards, from the first host's agent: the run's pace, and its steps left
call, answer              one of the doctor's steps, and a rank's result
stop, signal, clear, end  downwards: save and stop, pass a signal on, kill the ranks, leave
ended, died, cleared      upwards: how a rank ended, and that a node's ranks are gone
output                    any other line, such as a login banner or what a job prints over ssh
"""

import contextlib
import json
import os
import select
import socket
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from typing import IO, Any

Message = dict[str, Any]
LOOPBACK = "127.0.0.1"
BEAT_S = 0.5
_CHUNK_BYTES = 1 << 16
_LONGEST_BYTES = 16 << 20


class Channel:
    """One end of a socket or of two pipes. A broken one turns `closed`, and raises nothing."""

    def __init__(self, source: socket.socket | IO[Any], sink: IO[Any] | None = None) -> None:
        self.source = source
        self.closed = False
        self._sink = sink or source
        self._partial = b""
        self._inbox: deque[Message] = deque()
        self._descriptors: list[int] = []
        self._sending = threading.Lock()

    def send(self, kind: str, descriptors: Sequence[int] = (), **fields: Any) -> None:
        """Open files can travel along on a socket between processes of one host."""
        line = json.dumps({"kind": kind, **fields}).encode() + b"\n"
        with self._sending, contextlib.suppress(OSError, ValueError):
            if descriptors and isinstance(self._sink, socket.socket):
                line = line[socket.send_fds(self._sink, [line], descriptors) :]
            while line:
                line = line[os.write(self._sink.fileno(), line) :]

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
        self.source.close()

    def _read(self) -> None:
        data = b""
        with contextlib.suppress(OSError):
            if isinstance(self.source, socket.socket):
                data, descriptors, _, _ = socket.recv_fds(self.source, _CHUNK_BYTES, 4)
                self._descriptors += descriptors
            else:
                data = os.read(self.source.fileno(), _CHUNK_BYTES)
        *lines, self._partial = (self._partial + data).split(b"\n")
        self._inbox.extend(_parse(line + b"\n") for line in lines)
        if not data and self._partial:
            self._inbox.append(_parse(self._partial))
        if not data or len(self._partial) > _LONGEST_BYTES:
            self.close()


def _parse(line: bytes) -> Message:
    if line.startswith(b'{"kind": '):
        with contextlib.suppress(ValueError):
            return dict(json.loads(line))
    return {"kind": "output", "text": line.decode(errors="replace")}


def readable(channels: Sequence[Channel], timeout_s: float | None) -> list[Channel]:
    """Uses `poll`, as `select` ends at 1,024 descriptors."""
    by_descriptor = {each.source.fileno(): each for each in channels if not each.closed}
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
