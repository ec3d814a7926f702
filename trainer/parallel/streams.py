"""Messages on gloo that take one delay of their link.

gloo sends nothing before it has heard that the receive is posted. On a far link that news takes as
long as the message itself, and a collective waits for it several times. So here the receives are
posted before anybody asks for them.
"""

import pickle
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_LARGEST_PIECE = 2**30
_LENGTH_BYTES = 8


class Stream:
    """Bytes between this rank and one peer, in pieces. Both ends must know each message's size.

    A last piece may be shorter than the buffer that waits for it, which gloo allows.
    """

    def __init__(self, peer: int, group: dist.ProcessGroup, piece_bytes: int) -> None:
        self._peer = peer
        self._group = group
        self._piece_bytes = min(piece_bytes, _LARGEST_PIECE)
        self._tag = self._piece_bytes  # which keeps streams of other pieces apart
        self._posted: deque[tuple[Tensor, dist.Work]] = deque()

    def post(self, pieces: int) -> None:
        """Have at least so many receives posted."""
        while len(self._posted) < pieces:
            buffer = torch.empty(self._piece_bytes, dtype=torch.uint8, device="cpu")
            work = dist.irecv(buffer, self._peer, self._group, self._tag)
            assert work is not None
            self._posted.append((buffer, work))

    def send(self, data: Tensor) -> Callable[[], object]:
        """Start sending a contiguous tensor, and return the function that waits for that."""
        pieces = data.view(-1).view(torch.uint8).split(self._piece_bytes)
        works = [dist.isend(piece, self._peer, self._group, self._tag) for piece in pieces]
        return lambda: ([work.wait() for work in works if work], data)

    def receive(self, size_bytes: int) -> Callable[[], Tensor]:
        """Claim the next bytes, and return the function that waits for them."""
        ahead = len(self._posted)
        count = max(1, -(-size_bytes // self._piece_bytes))
        self.post(count)
        claimed = [self._posted.popleft() for _ in range(count)]
        with suppress(RuntimeError):  # a peer may have left after its last message
            self.post(ahead)

        def arrive() -> Tensor:
            for _, work in claimed:
                work.wait()
            buffers = [buffer for buffer, _ in claimed]
            if count == 1 and size_bytes == self._piece_bytes:
                return buffers[0]
            buffers[-1] = buffers[-1][: size_bytes - (count - 1) * self._piece_bytes]
            return torch.cat(buffers)

        return arrive

    def tell(self, value: object) -> None:
        """Send any value, whose size the peer need not know."""
        data = pickle.dumps(value)
        message = bytearray(len(data).to_bytes(_LENGTH_BYTES, "little") + data)
        self.send(torch.frombuffer(message, dtype=torch.uint8))()

    def hear(self) -> Any:
        message = self.receive(self._piece_bytes)().numpy().tobytes()
        end = _LENGTH_BYTES + int.from_bytes(message[:_LENGTH_BYTES], "little")
        if end > len(message):
            message += self.receive(end - len(message))().numpy().tobytes()
        return pickle.loads(message[_LENGTH_BYTES:end])
