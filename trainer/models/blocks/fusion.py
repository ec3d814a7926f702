"""A module in a layer of `transformers` that one of the fused kernels can stand in for."""

from typing import NamedTuple

RMS_NORM = "rms_norm"


class ModuleCost(NamedTuple):
    """What lies between the products. A pass reads or writes the module's rows once."""

    forward_calls: float = 0.0
    backward_calls: float = 0.0
    forward_passes: float = 0.0
    backward_passes: float = 0.0
    stashed_copies: float = 0.0


EAGER_GATE = ModuleCost(2, 3, 5, 9, 3)
_FUSED_GATE = ModuleCost(1, 1, 3, 5, 2)
_FUSED_NORM = ModuleCost(1, 2, 2, 3, 1)


class Fusion(NamedTuple):
    """An RMSNorm, or a gated feed-forward: `down(activation(gate(x)) * up(x))`."""

    path: str  # within its layer
    function: str  # RMS_NORM, or the name of the activation
    width: int
    eager: ModuleCost  # of the library's code
    maps: tuple[str, ...] = ()  # the names of gate, up and down
    eps: float = 0.0
    offset: float = 0.0  # that a norm adds to its weight
    is_trained: bool = False  # whether a norm's weight is
    rows: float = 0.0  # for each token, where a trace has shown that

    def saved(self, tokens: int, value_bytes: int) -> ModuleCost:
        """What the kernel spares one call on so many tokens, with passes and copies in bytes."""
        fused = _FUSED_NORM if self.function == RMS_NORM else _FUSED_GATE
        size = tokens * self.rows * self.width * value_bytes
        units = [bool(size)] * 2 + [size] * 3
        differences = zip(self.eager, fused, units, strict=True)
        return ModuleCost(*((eager - own) * unit for eager, own, unit in differences))
