"""Updates masters and moments in host memory, while gradients and weights cross in pieces."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.engine.overrides import Flat
from trainer.optimizers import MatrixRule, Optimizer, ParamGroup, Update

PIECE_VALUES = 2**23


class _Piece(NamedTuple):
    gradients: Tensor  # this and the next are on the device
    weights: Tensor
    master: Tensor
    moments: dict[str, Tensor]
    decays: bool
    matrices: bool


class HostOptimizer:
    """While the CPU updates one piece, the next one's gradients come down and the last one's
    weights go up. Two pinned buffers for each direction and type take turns."""

    def __init__(self, flats: Sequence[Flat], optimizer: Optimizer, device: torch.device) -> None:
        self._optimizer = optimizer
        self._cuda = device.type == "cuda"
        self._pieces = [
            _Piece(
                flat.gradients[flat.own][run],
                flat.weights[flat.own][run],
                flat.master[run],
                {name: values[run] for name, values in flat.moments.items()},
                flat.bucket.decays,
                flat.bucket.matrices,
            )
            for flat in flats
            for start in range(0, len(flat.master), PIECE_VALUES)
            for run in [slice(start, start + PIECE_VALUES)]
        ]
        self._down = self._buffers(self._pieces, torch.float32)
        self._up = {
            dtype: self._buffers([p for p in self._pieces if p.weights.dtype == dtype], dtype)
            for dtype in {piece.weights.dtype for piece in self._pieces}
        }

    def _buffers(self, pieces: Sequence[_Piece], dtype: torch.dtype) -> Tensor:
        buffers = torch.empty(2, max(len(piece.master) for piece in pieces), dtype=dtype)
        return buffers.pin_memory() if self._cuda else buffers

    def directions(self, rule: MatrixRule) -> None:
        """Replace the matrices' gradients on the device, which have been divided already."""
        pieces = [piece for piece in self._pieces if piece.matrices]
        for piece, group in zip(pieces, self._arriving(pieces, None), strict=True):
            rule.directions([group])
            piece.gradients.copy_(group.gradients, non_blocking=True)

    def step(self, lr: float, divisor: Tensor, updates: int) -> None:
        """All copies are on one stream. So once a piece's gradients have come, the weights that
        last used its upward buffer have gone."""
        for n, group in enumerate(self._arriving(self._pieces, divisor)):
            piece = self._pieces[n]
            rule = self._optimizer.rule_for(piece.matrices)
            rule.step([group], Update(lr, None, updates))
            rounded = self._up[piece.weights.dtype][n % 2, : len(piece.master)].copy_(piece.master)
            piece.weights.copy_(rounded, non_blocking=True)

    def _arriving(self, pieces: Sequence[_Piece], divisor: Tensor | None) -> Iterator[ParamGroup]:
        """Yield each piece with its gradients on the host, while the next one's come down."""
        coming = [self._fetch(piece, 0, divisor) for piece in pieces[:1]]
        for n, piece in enumerate(pieces):
            gradients, arrival = coming.pop()
            if n + 1 < len(pieces):
                coming.append(self._fetch(pieces[n + 1], n + 1, divisor))
            if arrival:
                arrival.synchronize()
            yield ParamGroup(piece.master, gradients, piece.moments, piece.decays)

    def _fetch(
        self, piece: _Piece, n: int, divisor: Tensor | None
    ) -> tuple[Tensor, torch.cuda.Event | None]:
        if divisor is not None and not piece.matrices:
            piece.gradients.div_(divisor)
        buffer = self._down[n % 2, : len(piece.master)].copy_(piece.gradients, non_blocking=True)
        if not self._cuda:
            return buffer, None
        arrival = torch.cuda.Event()
        arrival.record()
        return buffer, arrival
