"""The rule by which steps of examples become microbatches. A plan stores it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Batching:
    microbatches: int  # of each replica: at least so many, or exactly if `max_tokens` is None
    max_tokens: int | None = None  # in a microbatch. Only what cannot be sliced may have more
    count_multiple: int = 1  # the number of microbatches is a multiple of this
    length_multiple: int = 1  # and so is the length of each
    share_prefixes: bool = True
    min_shared: int = 8  # a shorter common prefix saves less than it costs to gather its keys
    # Microbatches are made equal in cost. A token costs 1, and these come on top.
    pair_cost: float = 0.0  # of a query and a key that it sees
    target_cost: float = 0.0  # of the head, for a trained token
    whole_examples: bool = False  # all of an example's trained tokens are in one microbatch
    open_trunks: int = 0  # the most ancestors of a microbatch. Past it, a prefix is computed again
    slices: bool = False  # whether a cut may fall inside a document. A slice is a trunk
    # Whether all replicas have the same parents. Experts exchange rows in a backward, so under ep
    # all replicas must run that of the same microbatch.
    lockstep: bool = False

    @property
    def token_limit(self) -> int | None:
        """The most tokens before the rounding."""
        if not self.max_tokens:
            return None
        return max(1, self.max_tokens // self.length_multiple) * self.length_multiple

    def count_for(self, needed: int) -> int:
        """Return the number of microbatches of a step whose fullest replica needs so many."""
        return -(-max(self.microbatches, needed) // self.count_multiple) * self.count_multiple
