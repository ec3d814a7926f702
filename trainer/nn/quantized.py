"""Frozen weights in 4-bit NormalFloat (Dettmers et al., QLoRA), on bitsandbytes' kernels."""

import importlib
import logging
import math
import sys
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.errors import InputError
from trainer.models.parameters import NF4_BLOCK

_QUANTIZED_BLOCKS = 2**16  # at a time, so that the copy in fp32 stays small
_DEQUANTIZED_BLOCKS = 2**24  # at a time, since the kernel counts its values in 32 bits


@cache
def bitsandbytes() -> Any:
    """Import it with the `kernels` package hidden, through which it would run code from the hub."""
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    modules: dict[str, Any] = sys.modules
    hidden = {"kernels": modules["kernels"]} if "kernels" in modules else {}
    modules["kernels"] = None
    try:
        return importlib.import_module("bitsandbytes")
    except ImportError as error:
        raise InputError(
            f"lora.quantize=nf4 needs the bitsandbytes package ({error}). Run "
            "`pip install bitsandbytes` on every host, or train with lora.quantize=none."
        ) from None
    finally:
        del modules["kernels"]
        modules.update(hidden)


@dataclass(frozen=True)
class Packed:
    """A tensor's values in blocks, each with the largest magnitude in it as its scale."""

    codes: Tensor  # two values to a byte, and a row for each block
    scales: Tensor
    shape: tuple[int, ...]
    index: tuple[slice, ...]  # the part that this rank computes with


def quantized_parameter(
    shape: tuple[int, ...], index: tuple[slice, ...], device: torch.device, dtype: torch.dtype
) -> nn.Parameter:
    """A stand-in that takes no memory. It is NaN, so that no use but `dense` goes unnoticed."""
    bitsandbytes()
    blocks = math.ceil(math.prod(shape) / NF4_BLOCK)
    codes = torch.zeros(blocks, NF4_BLOCK // 2, dtype=torch.uint8, device=device)
    stand_in = torch.full((), math.nan, device=device, dtype=dtype).expand(shape)[index]
    weight = nn.Parameter(stand_in, requires_grad=False)
    vars(weight)["packed"] = Packed(codes, torch.zeros(blocks, device=device), shape, index)
    return weight


def packed(weight: Tensor) -> Packed | None:
    return vars(weight).get("packed")


def assign(weight: Tensor, values: Tensor) -> None:
    """Give any parameter its values."""
    if not (held := packed(weight)):
        weight.detach().copy_(values)
        return
    pieces = values.reshape(-1).split(_QUANTIZED_BLOCKS * NF4_BLOCK)
    places = held.codes.split(_QUANTIZED_BLOCKS), held.scales.split(_QUANTIZED_BLOCKS)
    for piece, codes, scales in zip(pieces, *places, strict=True):
        piece = F.pad(piece.to(codes.device, torch.float32), (0, -len(piece) % NF4_BLOCK))
        found = torch.ops.bitsandbytes.quantize_4bit(piece, NF4_BLOCK, "nf4", torch.uint8)
        codes.copy_(found[0].view_as(codes))
        scales.copy_(found[1])


def dense(weight: Tensor) -> Tensor:
    """The values of any parameter. Those of a 4-bit one are written out anew for each call."""
    if not (held := packed(weight)):
        return weight
    kernel = torch.ops.bitsandbytes.dequantize_4bit.default
    places = held.codes.split(_DEQUANTIZED_BLOCKS), held.scales.split(_DEQUANTIZED_BLOCKS)
    pieces = [
        kernel(codes.view(-1, 1), scales, NF4_BLOCK, "nf4", (len(codes), NF4_BLOCK), weight.dtype)
        for codes, scales in zip(*places, strict=True)
    ]
    flat = (pieces[0] if len(pieces) == 1 else torch.cat(pieces)).view(-1)
    return flat[: math.prod(held.shape)].view(held.shape)[held.index]


def rounded(values: Tensor) -> Tensor:
    """The values in fp32 that a 4-bit weight has once it is given these."""
    weight = quantized_parameter(tuple(values.shape), (), values.device, torch.float32)
    assign(weight, values)
    return dense(weight)
