"""A user's own module, of which only the FLOPs and the stashed values are known."""

from collections.abc import Iterator
from dataclasses import dataclass

from trainer.models.blocks.block import Block, Footprint, Kernel, Microbatch, UnitKind
from trainer.models.parameters import ParamSpec


@dataclass(frozen=True)
class TracedBlock(Block):
    module = "trainer.backends.custom.units.CustomUnit"

    kind: UnitKind
    hidden: int
    traced_params: tuple[ParamSpec, ...] = ()
    description: str = ""  # tells apart modules whose figures happen to agree
    flops_per_token: float = 0.0
    stashed_per_token: float = 0.0  # in values

    def parameters(self) -> Iterator[ParamSpec]:
        yield from self.traced_params

    def flops(self, seq_len: int) -> float:
        return self.flops_per_token

    def kernels(self, batch: Microbatch) -> Iterator[Kernel]:
        moved = 2 * self.stashed_per_token * batch.tokens * batch.value_bytes
        for phase in "FIW" if any(param.trainable for param in self.params) else "FI":
            yield Kernel(phase, moved, self.flops_per_token * batch.tokens)

    def footprint(self, batch: Microbatch, selective: bool) -> Footprint:
        kept = self.stashed_per_token * batch.tokens * batch.value_bytes
        return Footprint(kept, kept, kept / 2 + batch.boundary_bytes(self.hidden))

    def against_tp(self, tp: int) -> str | None:
        return None if tp == 1 else "needs a sharding table, which model=custom lacks"
