"""A model whose layers wait instead of computing, so that many stages fit on few cores."""

from dataclasses import dataclass

from trainer.config.schema import ModelConfig
from trainer.errors import InputError
from trainer.models.blocks.traced import TracedBlock
from trainer.models.parameters import ParamSpec
from trainer.models.units import ModelSpec, UnitSpec

HIDDEN = 4


@dataclass(frozen=True)
class EmulatedBlock(TracedBlock):
    module = "trainer.backends.emulated.units.EmulatedUnit"

    seconds: tuple[float, ...] = (0.0, 0.0, 0.0)  # F, I and W of one microbatch
    slow_ranks: tuple[int, ...] = ()
    slow_factor: float = 1.0
    slow_steps: tuple[int, ...] = ()  # the first and the last, unless all are slow

    def against_tp(self, tp: int) -> None:
        """Every tp rank waits as long as one would alone."""


def emulated_spec(model: ModelConfig) -> ModelSpec:
    layers = model.layers or 0
    factors = model.layer_factors or [1.0] * layers
    if len(factors) != layers:
        raise InputError(
            f"model.layer_factors has {len(factors)} values for model.layers={layers}. "
            "Give one value per layer."
        )
    usual = [
        (ms or 0) / 1e3 for ms in (model.forward_ms, model.input_grad_ms, model.weight_grad_ms)
    ]
    units = [UnitSpec.of("embedding", EmulatedBlock("embedding", HIDDEN))]
    for layer, factor in enumerate(factors):
        block = EmulatedBlock(
            "layer",
            HIDDEN,
            (ParamSpec("weight", (HIDDEN,)),),
            stashed_per_token=HIDDEN,
            seconds=tuple(time * factor for time in usual),
            slow_ranks=tuple(model.slow_ranks or ()),
            slow_factor=model.slow_factor or 1.0,
            slow_steps=tuple(model.slow_steps or ()),
        )
        units.append(UnitSpec.of(f"layers.{layer}", block))
    units.append(UnitSpec.of("head", EmulatedBlock("head", HIDDEN)))
    return ModelSpec("emulated", tuple(units), HIDDEN, None)
