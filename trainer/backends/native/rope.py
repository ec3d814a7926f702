"""Rotary position embeddings."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trainer.models.blocks.attention import Rope
from trainer.nn import fused
from trainer.nn.batch import Batch, to_device


def rope_frequencies(rope: Rope, head_dim: int) -> Tensor:
    exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
    frequencies = 1.0 / rope.theta**exponents
    if (scaling := rope.scaling) is None:
        return frequencies
    if scaling.kind == "linear":
        return frequencies / scaling.factor
    if scaling.kind == "llama3":  # the ramp is linear in the number of turns
        turns = scaling.original_positions * frequencies / (2 * math.pi)
        unchanged = (turns - scaling.low_turns) / (scaling.high_turns - scaling.low_turns)
    else:  # under yarn it is linear in the frequency's index
        first, last = (
            head_dim / 2 * math.log(scaling.original_positions / (2 * math.pi * turns), rope.theta)
            for turns in (scaling.high_turns, scaling.low_turns)
        )
        if scaling.truncate:
            first = math.floor(first)
            last = math.ceil(last)
        first = max(first, 0)
        last = min(last, head_dim - 1)
        unchanged = 1 - (torch.arange(head_dim // 2) - first) / (last - first or 1e-3)
    return torch.lerp(frequencies / scaling.factor, frequencies, unchanged.clamp(0, 1))


def _appended(table: Tensor, rows: Tensor) -> Tensor:
    return torch.cat([table, to_device(rows, table.device).to(table.dtype)])


class Rotary:
    """Turns each head of a (sequences, seq_len, heads, head_dim) tensor by its position."""

    def __init__(
        self, rope: Rope, head_dim: int, seq_len: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._frequencies = rope_frequencies(rope, head_dim)
        self._amplitude = rope.scaling.amplitude if rope.scaling else 1.0
        self._seq_len = seq_len
        self._cos, self._sin = (table.to(device, dtype) for table in self._tables(0))

    def _tables(self, start: int) -> tuple[Tensor, Tensor]:
        positions = torch.arange(start, start + self._seq_len, dtype=torch.float32)
        angles = torch.outer(positions, self._frequencies).unsqueeze(1)
        return (angles.cos() * self._amplitude).repeat(1, 1, 2), angles.sin() * self._amplitude

    def _extend(self, batch: Batch) -> None:
        """Reach the end of a tree's longest document.

        The tables grow in equal blocks, so that their bits do not depend on earlier microbatches.
        """
        longest = 0 if batch.tree is None else batch.tree.lengths.max(initial=0)
        if not (starts := range(len(self._cos), longest, self._seq_len)):
            return
        cos, sin = (torch.cat(blocks) for blocks in zip(*map(self._tables, starts), strict=True))
        self._cos = _appended(self._cos, cos)
        self._sin = _appended(self._sin, sin)

    def __call__(self, q: Tensor, k: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        return _Rotate.apply(q, k, self, batch)

    def turn(self, q: Tensor, k: Tensor, batch: Batch, direction: int) -> tuple[Tensor, Tensor]:
        self._extend(batch)
        if batch.documents or batch.whole:
            cos = self._cos[batch.positions]
            sin = self._sin[batch.positions]
        else:
            cos = self._cos[: self._seq_len]
            sin = self._sin[: self._seq_len]

        def turned(x: Tensor) -> Tensor:
            out = x * cos
            (low, high) = x.chunk(2, -1)
            (out_low, out_high) = out.chunk(2, -1)
            out_low.addcmul_(high, sin, value=-direction)
            out_high.addcmul_(low, sin, value=direction)
            return out

        return turned(q), turned(k)

    def fused_turn(self, parts: Sequence[Tensor], batch: Batch, direction: int) -> Tensor:
        self._extend(batch)
        positions = batch.positions.reshape(-1, 1)
        return fused.rotate(*parts, positions, self._cos, self._sin, direction)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, rotary: Rotary, batch: Batch) -> tuple[Tensor, ...]:
        ctx.call = rotary, batch
        return rotary.turn(q, k, batch, 1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        rotary, batch = ctx.call
        return *rotary.turn(*grads, batch, -1), None, None


class FusedRotate(torch.autograd.Function):
    """It takes q, k and v as (tokens, features), either apart or side by side."""

    @staticmethod
    def forward(
        ctx: Any, rotary: Rotary, batch: Batch, widths: list[int], *wide: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.call = rotary, batch, widths, (apart := len(wide) > 1)
        return rotary.fused_turn(wide if apart else wide[0].split(widths, 1), batch, 1).split(
            widths, 1
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        rotary, batch, widths, apart = ctx.call
        turned = rotary.fused_turn(grads, batch, -1)
        return None, None, None, *(turned.split(widths, 1) if apart else [turned])
