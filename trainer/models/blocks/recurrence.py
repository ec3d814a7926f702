"""What a recurrence of `transformers` takes where a trace cannot show it.

A trace runs the library's PyTorch form on one row. A GPU may have a package's kernels instead,
whose passes are counted from their sources. A tree adds calls, and a state for each segment.
"""

import math
from typing import NamedTuple

from trainer.models.blocks.block import Footprint, Kernel, Microbatch

MOST_PADDING = 1 / 8  # of a call's tokens, where its segments become rows of one length
DISTRIBUTIONS = {"fla": "flash-linear-attention", "mamba_ssm": "mamba-ssm"}

_FORWARD_PASSES = {"fla": 20, "mamba_ssm": 8}  # over tensors of the output's size
_FORWARD_KERNELS = 8
_BACKWARD = 3  # times the forward, which it repeats
_BACKWARD_TENSORS = 9  # of the output's size, at once
_PLAIN_CALLS = {"F": 70, "I": 140}  # of the PyTorch form, outside its loop over chunks


def _levels(documents: float) -> int:
    """As if every fork had two branches."""
    return 1 + math.ceil(math.log2(max(1, documents)))


def _branches(batch: Microbatch) -> float:
    """Room for a state at every token would be far too much."""
    tree = batch.tree
    return min(tree.documents, 1 + tree.tokens / tree.chain_tokens) if tree else 0


class Recurrence(NamedTuple):
    """Its sizes are those of one token, over all heads."""

    package: str  # the module that has its kernels for a GPU
    chunk: int  # the tokens between the states that those work out
    state_values: int
    output_values: int
    stashed_bytes: int  # by those kernels
    is_packed: bool  # whether a row may have several documents
    is_installed: bool = False

    def has_kernel(self, batch: Microbatch) -> bool:
        return self.is_installed and batch.cuda

    def padding(self, batch: Microbatch) -> float:
        """The most that it adds to the tokens. Only fla takes segments of any lengths."""
        is_ragged = self.has_kernel(batch) and self.package == "fla"
        return MOST_PADDING if (self.is_packed or batch.tree) and not is_ragged else 0.0

    def kernels(self, batch: Microbatch) -> list[Kernel]:
        """All of a kernel's work, or the calls that a tree adds to the PyTorch form."""
        levels = _levels(batch.tree.documents if batch.tree else 1)
        if not self.has_kernel(batch):
            more = (Kernel(phase, 0, calls=n * (levels - 1)) for phase, n in _PLAIN_CALLS.items())
            return [kernel for kernel in more if kernel.calls]
        tokens = batch.tokens * (1 + self.padding(batch) / 2)
        values = _FORWARD_PASSES[self.package] * self.output_values
        moved = tokens * (values + 2 * self.state_values / self.chunk) * batch.value_bytes
        flops = tokens * (6 * self.state_values + 10 * self.chunk * self.output_values)
        calls = _FORWARD_KERNELS * levels
        forward = Kernel("F", moved / calls, flops / calls, calls)
        return [forward, forward._replace(phase="I", calls=_BACKWARD * calls)]

    def lent_bytes(self, batch: Microbatch) -> float:
        """A state for each fork on the lent path."""
        return 4 * self.state_values * _levels(_branches(batch))

    def footprint(self, batch: Microbatch) -> Footprint:
        """A state is stashed where a document branches off, and a call gets one for each."""
        state_bytes = 4 * self.state_values
        stash = _branches(batch) * state_bytes
        workspace = 4 * stash  # the first and the last states, and their gradients
        if self.has_kernel(batch):
            tokens = batch.tokens * (1 + self.padding(batch))
            tensors = _BACKWARD_TENSORS * self.output_values * batch.value_bytes
            stash += tokens * self.stashed_bytes
            workspace += tokens * (tensors + 2 * state_bytes / self.chunk)
        return Footprint(stash, 0, workspace)
