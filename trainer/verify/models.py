"""Builds the oracle of a model, and its first weights."""

from dataclasses import asdict
from functools import partial

import torch
from torch import Tensor

from trainer.backends.backend import backend_of
from trainer.backends.custom.units import Seeded
from trainer.config.schema import Config
from trainer.models.native import lora_scale
from trainer.models.parameters import NF4_BLOCK
from trainer.models.units import ModelSpec
from trainer.nn.quantized import bitsandbytes
from trainer.nn.state import WeightSource
from trainer.nn.unit import DTYPES
from trainer.verify import oracle as plain
from trainer.verify.losses import Oracle


def plain_model(
    config: Config, model: ModelSpec, precision: str = "fp32", routing: plain.Routing | None = None
) -> tuple[Oracle, WeightSource]:
    """The oracle for this model, and its fresh weights."""
    modules, fresh = backend_of(model).initialize(config, range(len(model.units)))
    routing = routing or plain.Routing()
    if model.library:
        from trainer.backends.transformers.selfcheck.trial import oracle

        whole = oracle(model.library, DTYPES[precision], routing)
        if rate := model.library.lora_dropout:
            whole.drop_adapters_inputs(model.params, rate, config.data.seq_len)
        return Oracle(whole.scores), fresh
    units: list[plain.PlainUnit] = [partial(plain.emulated_unit, model.hidden)] * len(model.units)
    if model.architecture:
        numbers = asdict(model.architecture)
        scale = lora_scale(config.lora)
        unit_of = partial(
            plain.TransformerUnit, seq_len=config.data.seq_len, lora_dropout=config.lora.dropout
        )
        units = [unit_of(unit.name, numbers, scale, routing) for unit in model.units]
    elif modules:
        units = [partial(plain.users_unit, Seeded(m, str(n))) for n, m in modules.items()]
    names = [[param.name for param in unit.params] for unit in model.units]
    forward = plain.PlainModel(list(zip(units, names, strict=True)))
    return Oracle(forward, has_own_loss=not model.backend.supports_losses), fresh


def first_masters(
    config: Config, model: ModelSpec, fresh: WeightSource, device: torch.device
) -> dict[str, Tensor]:
    """A 4-bit weight is quantized whole by bitsandbytes itself, and written out again."""
    source = backend_of(model).first_weights(config.model, fresh)
    masters = {}
    for name, spec in model.params.items():
        values = source(spec, spec.shard()).to(getattr(torch, spec.dtype or "float32"))
        if spec.quantized:
            library = bitsandbytes().functional
            flat = values.flatten().to(device)
            packed = library.quantize_4bit(flat, blocksize=NF4_BLOCK, quant_type="nf4")
            values = library.dequantize_4bit(*packed).cpu().reshape(spec.shape)
        masters[name] = values
    return masters


def in_precision(masters: dict[str, Tensor], model: ModelSpec, precision: str) -> dict[str, Tensor]:
    return {
        name: masters[name].detach().to(getattr(torch, spec.dtype or "", DTYPES[precision]))
        for name, spec in model.params.items()
    }
