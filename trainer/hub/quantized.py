"""Reads the tensors of a model that was published in FP8 or MXFP4 as plain numbers."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trainer.errors import InputError
from trainer.hub.tensor_files import LazyTensor

_METHODS = ("fp8", "mxfp4")
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the magnitudes of a 4-bit float
_EXPONENT_BIAS = 127


def check_quantization(settings: dict[str, Any], shown: str) -> None:
    given = settings.get("quantization_config")
    method = given.get("quant_method") if isinstance(given, dict) else None
    if given and method not in _METHODS:
        raise InputError(
            f"{shown} has a quantization_config with quant_method={method} in config.json. Only "
            f"{' and '.join(_METHODS)} are read. Use the model's unquantized weights."
        )


def dequantized(
    tensors: Mapping[str, LazyTensor], settings: dict[str, Any]
) -> dict[str, LazyTensor]:
    """The same tensors, where each quantized one is joined with its scales. Those count as bf16."""
    quantization, plain = settings.get("quantization_config") or {}, dict(tensors)
    for name, tensor in tensors.items() if quantization else ():
        stem = name.removesuffix("_blocks")
        if tensor.dtype.startswith("F8") and f"{name}_scale_inv" in plain:
            scales, block = plain.pop(f"{name}_scale_inv"), quantization.get("weight_block_size")
            _check_grid(name, tensor, scales, block)
            plain[name] = LazyTensor("BF16", tensor.shape, partial(_fp8, tensor, scales, block))
        elif stem != name and f"{stem}_scales" in plain:
            experts, outputs, groups, pairs = plain.pop(name).shape
            read = partial(_mxfp4, tensor, plain.pop(f"{stem}_scales"))
            plain[stem] = LazyTensor("BF16", (experts, 2 * groups * pairs, outputs), read, read)
        elif name.endswith(("activation_scale", "input_scale", ".k_scale", ".v_scale")):
            del plain[name]
    return plain


def _fp8(tensor: LazyTensor, scales: LazyTensor, block: list[int] | None) -> Tensor:
    """Each block of the matrix has one scale. The last blocks may be cut short."""
    values, factors = tensor.make().float(), scales.make().float()
    if scales.dtype == "U8":
        factors = (factors - _EXPONENT_BIAS).exp2()
    if not block or factors.dim() < 2:
        return values.mul_(factors).bfloat16()
    factors = factors.repeat_interleave(block[1], -1)[..., : values.shape[-1]]
    for rows, row_factors in zip(values.split(block[0], -2), factors.split(1, -2), strict=True):
        rows.mul_(row_factors)
    return values.bfloat16()


def _check_grid(name: str, tensor: LazyTensor, scales: LazyTensor, block: list[int] | None) -> None:
    grid = [-(-size // step) for size, step in zip(tensor.shape[-2:], block or (), strict=False)]
    if math.prod(scales.shape) > 1 and list(scales.shape[-2:]) != (grid or [tensor.shape[-2], 1]):
        raise InputError(
            f"The scales of {name} have shape {list(scales.shape)}, which does not suit "
            f"weight_block_size={block} in config.json. Use the model's unquantized weights."
        )


def _mxfp4(blocks: LazyTensor, scales: LazyTensor, own: slice = slice(None)) -> Tensor:
    """A byte holds two values, the low half first, and each group of them has a power of two."""
    table, packed = torch.tensor([*_E2M1, *(-value for value in _E2M1)]), blocks.part(own)
    experts, outputs, groups, pairs = packed.shape
    values = torch.empty(experts, 2 * groups * pairs, outputs, dtype=torch.bfloat16)
    for expert, codes, exponents in zip(values, packed, scales.part(own), strict=True):
        numbers = table[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).int()]
        numbers *= (exponents.float() - _EXPONENT_BIAS).exp2()[..., None]
        expert.copy_(numbers.flatten(1).T)
    return values
