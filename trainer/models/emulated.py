"""A model whose layers wait instead of computing, so that many stages fit on few cores."""

from trainer.config.schema import ModelConfig
from trainer.errors import InputError
from trainer.models.units import ModelSpec, ParamSpec, UnitSpec

HIDDEN = 4
_MODULES = "trainer.nn.emulated"


def emulated_spec(model: ModelConfig) -> ModelSpec:
    layers = model.layers or 0
    factors = model.layer_factors or [1.0] * layers
    if len(factors) != layers:
        raise InputError(
            f"model.layer_factors has {len(factors)} values for model.layers={layers}. "
            "Give one value per layer."
        )
    f, i, w = (
        (ms or 0) / 1e3 for ms in (model.forward_ms, model.input_grad_ms, model.weight_grad_ms)
    )
    free = (0.0, 0.0, 0.0)
    units = [
        UnitSpec(
            "embedding", "embedding", f"{_MODULES}.Embedding", (), "embedding", emulated_s=free
        )
    ]
    for n, x in enumerate(factors):
        weight = ParamSpec(f"layers.{n}.weight", (HIDDEN,))
        times = (f * x, i * x, w * x)
        units.append(
            UnitSpec(
                f"layers.{n}",
                "layer",
                f"{_MODULES}.Layer",
                (weight,),
                f"layer x{x}",
                0,
                HIDDEN,
                times,
            )
        )
    units.append(UnitSpec("head", "head", f"{_MODULES}.Head", (), "head", emulated_s=free))
    return ModelSpec("emulated", tuple(units), HIDDEN, None)
