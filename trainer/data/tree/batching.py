"""The rule by which steps of examples become microbatches. A plan stores it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Batching:
    microbatches: int  # of each replica: at least so many, or exactly if `max_tokens` is None
    max_tokens: int | None = None  # in a microbatch. Only a single document may have more
    count_multiple: int = 1  # the number of microbatches is a multiple of this
    length_multiple: int = 1  # and so is the length of each
    share_prefixes: bool = True
    min_shared: int = 8  # a shorter common prefix saves less than it costs to gather its keys
    # Microbatches are made equal in cost. A token costs 1, and these come on top.
    pair_cost: float = 0.0  # of a query and a key that it sees
    target_cost: float = 0.0  # of the head, for a trained token
    whole_examples: bool = False  # all of an example's trained tokens are in one microbatch
