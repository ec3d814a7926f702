"""What a pair and a target cost beside a token, by which microbatches are made equal.

These come from FLOPs and not from times, since the cuts between microbatches decide how sums are
rounded.
"""

import math
from collections import Counter
from typing import NamedTuple

from trainer.models.blocks.block import Microbatch
from trainer.models.units import ModelSpec

_PAIR_SLOWNESS = 1.5  # attention's time for a FLOP, over that of a product


class TokenCosts(NamedTuple):
    pair: float  # of a query and a key that it sees
    target: float  # of the head, for a trained token


def token_costs(model: ModelSpec, seq_len: int) -> TokenCosts:
    row = Microbatch(1, seq_len, 4)
    pairs = math.comb(seq_len + 1, 2)
    flops = {"token": 0.0, "pair": 0.0, "target": 0.0}
    for key, units in Counter(unit.cost_key for unit in model.units).items():
        block = model.blocks[key]
        for kernel in block.kernels(row):
            total = units * kernel.calls * kernel.flops
            if kernel.flash:
                flops["pair"] += _PAIR_SLOWNESS * total / pairs
            else:
                flops["target" if block.kind == "head" else "token"] += total / row.tokens
    costs = {name: float(f"{each / (flops['token'] or 1):.3g}") for name, each in flops.items()}
    return TokenCosts(costs["pair"], costs["target"])
