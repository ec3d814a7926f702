"""What a plan knows of its steps of examples, so that it can be worked on without the data."""

import math
from dataclasses import dataclass, replace

from trainer.models.blocks.block import TreeSize


@dataclass(frozen=True)
class StepSizes:
    """The counts of tokens are of all replicas, and the means over the sampled steps."""

    microbatches: int  # of each replica, in a typical step
    typical: TreeSize  # the microbatch whose times the plan gives
    document_tokens: float
    distinct_tokens: float
    computed_tokens: float
    trained_tokens: float
    prefix_tokens: float  # what one more cut between two documents would compute again
    # Of all the data, for the memory of the worst step.
    longest_document: int
    most_tokens: int  # that one microbatch of a whole step would compute
    most_document_tokens: int
    largest_example: int = 0  # where the loss keeps each in one microbatch
    # How many times as long a step takes as one of typical microbatches.
    stretch: float = 1.0
    parents: tuple[int, ...] = ()  # of one replica's microbatches in a sampled step

    @property
    def indivisible(self) -> int:
        """The most tokens that no cut between documents divides."""
        return max(self.longest_document, self.largest_example)

    def resized(self, growth: float, microbatches: int, replicas: int) -> "StepSizes":
        """Estimate steps of `growth` times the sequences, in so many microbatches."""
        before = self.microbatches * replicas
        after = microbatches * replicas
        computed = growth * self.computed_tokens + (after - growth * before) * self.prefix_tokens
        computed = min(max(computed, growth * self.distinct_tokens), growth * self.document_tokens)
        tokens = computed / after / self.typical.tokens
        documents = growth * before / after
        most = max(1.0, growth)  # a few long sequences may make up most of the largest step
        return replace(
            self,
            microbatches=microbatches,
            typical=self.typical._replace(
                tokens=max(1, round(computed / after)),
                pairs=self.typical.pairs * tokens,
                targets=self.typical.targets * documents,
                documents=self.typical.documents * documents,
                document_tokens=self.typical.document_tokens * documents,
            ),
            document_tokens=growth * self.document_tokens,
            distinct_tokens=growth * self.distinct_tokens,
            computed_tokens=computed,
            trained_tokens=growth * self.trained_tokens,
            most_tokens=math.ceil(most * self.most_tokens),
            most_document_tokens=math.ceil(most * self.most_document_tokens),
        )
