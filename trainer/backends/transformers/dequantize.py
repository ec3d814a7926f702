"""Reads the tensors of a quantized model as plain numbers, with the library's converters.

The library converts a whole model at once. Here each tensor is converted when it is asked for.
"""

import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.errors import InputError
from trainer.hub.files import quantization_of
from trainer.hub.tensor_files import LazyTensor

Json = dict[str, Any]

_COMPRESSED = "compressed-tensors"
_METHODS = ("fp8", "mxfp8", "mxfp4", _COMPRESSED)
_PACKED_FORMATS = (
    *("pack-quantized", "int-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized"),
)
_SCALED_TYPES = ("F8_E4", "F8_E5", "F4", "I8")  # I8 holds pairs of FP4
_SCALE_NAMES = ("{name}_scale_inv", "{name}_scale", "{module}.scale", "{module}.qscale_weight")
# Activations and the cache of keys and values are not quantized in training.
_ACTIVATION_SCALES = (
    *("activation_scale", "qscale_act", ".q_scale", ".k_scale", ".v_scale"),
    *("input_scale", "input_global_scale", "input_zero_point"),
)
_WAY_OUT = "Use the model's unquantized weights."


def check_quantization(settings: Json, shown: str) -> None:
    """Refuse from config.json alone, so that nothing has been downloaded yet."""
    if not (given := quantization_of(settings)):
        return
    said = f"{shown} has a quantization_config with"
    method = given.get("quant_method") if isinstance(given, dict) else None
    if method not in _METHODS:
        raise InputError(
            f"{said} quant_method={method} in config.json. Only {', '.join(_METHODS)} are read. "
            f"{_WAY_OUT}"
        )
    if method != _COMPRESSED:
        return
    try:
        fault = _unreadable(given)
        schemes = [] if fault else _packed_schemes(given)
        if schemes and not find_spec("compressed_tensors"):
            raise InputError(
                f"{said} format={schemes[0]['format']} in config.json, which transformers reads "
                "through another package. Run `pip install compressed-tensors` on every host."
            )
        for scheme in schemes:
            _decompressor(scheme)
    except (AttributeError, TypeError, ValueError):
        fault = "config_groups of an unknown form"
    if fault:
        raise InputError(f"{said} {fault} in config.json, which cannot be read. {_WAY_OUT}")


def _unreadable(quantization: Json) -> str | None:
    """What a model of compressed-tensors has that no unquantized model could stand for."""
    if quantization.get("transform_config"):
        return "a transform_config"
    if (sparsity := (quantization.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        return f"the sparse format {sparsity}"
    if quantization.get("format") == "dense":
        return "format=dense"
    schemes = _packed_schemes(quantization)
    if any(scheme["weights"].get("actorder") in (True, "group", "dynamic") for scheme in schemes):
        return "reordered groups (actorder)"
    if len(schemes) > 1:
        return "several schemes other than FP8"
    if schemes and schemes[0]["format"] not in _PACKED_FORMATS:
        return f"format={schemes[0]['format']}"
    return None


def _packed_schemes(quantization: Json) -> list[Json]:
    """The different ways in which compressed-tensors has stored weights, apart from FP8."""
    schemes: list[Json] = []
    for group in (quantization.get("config_groups") or {}).values():
        weights = group.get("weights")
        is_packed = weights and (weights.get("type"), weights.get("num_bits")) != ("float", 8)
        scheme = {"weights": weights, "format": group.get("format") or quantization.get("format")}
        if is_packed and scheme not in schemes:
            schemes.append(scheme)
    return schemes


def dequantized(tensors: Mapping[str, LazyTensor], settings: Json) -> dict[str, LazyTensor]:
    """The same tensors, where each quantized one is joined with its scales. Those count as bf16."""
    if not (quantization := quantization_of(settings)):
        return dict(tensors)
    plain = {name: t for name, t in tensors.items() if not name.endswith(_ACTIVATION_SCALES)}
    is_compressed = quantization["quant_method"] == _COMPRESSED
    packed = _packed_schemes(quantization) if is_compressed else []
    blocks = _block_sizes(quantization)
    for name, tensor in tensors.items():
        module, _, leaf = name.rpartition(".")
        spellings = (each.format(name=name, module=module) for each in _SCALE_NAMES)
        is_packed = leaf == "weight_packed" or (leaf, tensor.dtype) == ("weight", "I8")
        if packed and is_packed and f"{module}.weight_scale" in plain:
            plain[f"{module}.weight"] = _decompressed(_take_weight(plain, module), packed[0])
        elif tensor.dtype.startswith(_SCALED_TYPES) and len(tensor.shape) in (2, 3):
            if scales := next((each for each in spellings if each in plain), None):
                plain[name] = _scaled(name, tensor, plain.pop(scales), blocks)
        elif name.endswith("_blocks") and f"{name.removesuffix('_blocks')}_scales" in plain:
            stem = name.removesuffix("_blocks")
            experts, outputs, groups, pairs = plain.pop(name).shape
            read = partial(_mxfp4, tensor, plain.pop(f"{stem}_scales"))
            plain[stem] = LazyTensor("BF16", (experts, 2 * groups * pairs, outputs), read, read)
    return plain


def _block_sizes(quantization: Json) -> list[list[int]]:
    groups = (quantization.get("config_groups") or {}).values()
    sizes = [(group.get("weights") or {}).get("block_structure") for group in groups]
    sizes.append(quantization.get("weight_block_size"))
    # Older files of compressed-tensors spell a size as "128x128".
    return [list(map(int, re.findall(r"\d+", str(size)))) for size in sizes if size]


def _scaled(
    name: str, codes: LazyTensor, scales: LazyTensor, blocks: list[list[int]]
) -> LazyTensor:
    """A matrix, or a stack of them, in FP8 or in pairs of FP4, with a scale for each block."""
    *experts, rows, columns = codes.shape
    columns *= 2 if codes.dtype == "I8" else 1
    grid = scales.shape[len(experts) :]
    grid = (1, 1) if math.prod(grid) == 1 else grid
    # The library finds the blocks by dividing, so a last block that is cut short must be filled.
    fitting = (b for b in blocks if grid == (math.ceil(rows / b[0]), math.ceil(columns / b[1])))
    block = next(fitting, None) if grid != (1, 1) and codes.dtype.startswith("F8") else None
    if not block and (len(grid) != 2 or rows % grid[0] or columns % grid[1]):
        raise InputError(
            f"The scales of {name} have shape {list(scales.shape)}, which does not suit its shape "
            f"{list(codes.shape)} and the quantization_config in config.json. {_WAY_OUT}"
        )
    filling = (0, -columns % block[1], 0, -rows % block[0]) if block else (0,) * 4

    def matrix(values: Tensor, factors: Tensor) -> Tensor:
        return _fp8(values, factors.reshape(grid), filling)[:rows, :columns]

    def stack(own: slice = slice(None)) -> Tensor:
        parts = codes.part(own)
        factors = scales.make()
        factors = factors[own] if factors.numel() > 1 else factors.flatten().expand(len(parts))
        values = torch.empty(len(parts), rows, columns, dtype=torch.bfloat16)
        for expert, *stored in zip(values, parts, factors, strict=True):
            expert.copy_(matrix(*stored))
        return values

    if experts:
        return LazyTensor("BF16", (*experts, rows, columns), stack, stack)
    return LazyTensor(
        "BF16", (rows, columns), lambda: matrix(codes.make(), scales.make()).contiguous()
    )


def _fp8(codes: Tensor, scales: Tensor, filling: tuple[int, ...]) -> Tensor:
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    if any(filling):
        codes = F.pad(codes.view(torch.uint8), filling).view(codes.dtype)
    # The result has the scales' type, and bytes stand for powers of two.
    scales = scales if scales.dtype == torch.uint8 else scales.float()
    stored: Any = {"weight": codes, "weight_scale_inv": scales}
    converter: Any = Fp8Dequantize(None)
    return converter.convert(stored)["weight"].bfloat16()


def _mxfp4(blocks: LazyTensor, scales: LazyTensor, own: slice = slice(None)) -> Tensor:
    """An expert at a time, because the converter needs several times the room of its result."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    packed = blocks.part(own)
    experts, outputs, groups, pairs = packed.shape
    values = torch.empty(experts, 2 * groups * pairs, outputs, dtype=torch.bfloat16)
    for expert, codes, exponents in zip(values, packed, scales.part(own), strict=True):
        expert.copy_(convert_moe_packed_tensors(codes[None], exponents[None])[0])
    return values


def _take_weight(tensors: dict[str, LazyTensor], module: str) -> dict[str, LazyTensor]:
    """Remove and return the tensors in which compressed-tensors stores a module's weight."""
    endings = "", "_packed", "_scale", "_global_scale", "_zero_point", "_shape"
    leaves = (f"weight{ending}" for ending in endings)
    return {n: tensors.pop(f"{module}.{n}") for n in leaves if f"{module}.{n}" in tensors}


def _decompressor(scheme: Json) -> Callable[[dict[str, Tensor]], dict[str, Tensor]]:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    compressor = BaseCompressor.get_value_from_registry(scheme["format"])
    parsed = QuantizationScheme(targets=["Linear"], weights=scheme["weights"])
    return partial(compressor.decompress, scheme=parsed)


def _decompressed(stored: dict[str, LazyTensor], scheme: Json) -> LazyTensor:
    def make() -> Tensor:
        tensors = {name: tensor.make() for name, tensor in stored.items()}
        return _decompressor(scheme)(tensors)["weight"].bfloat16()

    if "weight" in stored:
        return LazyTensor("BF16", stored["weight"].shape, make)
    # Groups give the shape from the headers. A large mixture has too many to read each stored one.
    if (group_size := scheme["weights"].get("group_size") or 0) > 0:
        *rows, groups = stored["weight_scale"].shape
        return LazyTensor("BF16", (*rows, groups * group_size), make)
    return LazyTensor("BF16", tuple(stored["weight_shape"].make().tolist()), make)
