"""The head of a reward model, which gives a token one score in place of logits."""

from collections.abc import Iterator
from dataclasses import dataclass

from trainer.models.blocks.block import Block, Footprint, Kernel, Microbatch, products
from trainer.models.blocks.residual import ResidualStream
from trainer.models.parameters import ParamSpec

SCORE = "score.weight"  # its name within the head, and in transformers


def is_score(name: str) -> bool:
    return name in (SCORE, f"head.{SCORE}")


@dataclass(frozen=True)
class ScoreBlock(Block):
    """Every tp rank holds the whole weight and scores its own tokens. LoRA trains it too."""

    module = "trainer.nn.score.ScoreHead"
    kind = "head"
    gathers_over_tp = False

    stream: ResidualStream

    def parameters(self) -> Iterator[ParamSpec]:
        yield from self.stream.norm_params()
        yield ParamSpec(SCORE, (1, self.stream.hidden), sees_all_features=True)

    def flops(self, seq_len: int) -> float:
        return 2.0 * self.stream.hidden

    def kernels(self, batch: Microbatch) -> Iterator[Kernel]:
        yield from self.stream.norm_kernels(batch)
        yield from products(self.params, batch)

    def footprint(self, batch: Microbatch, selective: bool) -> Footprint:
        hidden_bytes = batch.boundary_bytes(self.stream.hidden)
        return Footprint(2 * hidden_bytes + self.stream.statistics_bytes(batch), 0, hidden_bytes)

    def against_cp(self, cp: int, tp: int) -> str | None:
        return None
