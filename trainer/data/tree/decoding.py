"""The microbatch of one turn of generation."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trainer.data.tree.microbatch import Origins, TokenTree


class Fed(NamedTuple):
    """The tokens that one row feeds the model in a turn. There is at least one."""

    prompt: int  # its index among all prompts
    depth: int  # how many of the row's tokens the stages have kept
    tokens: Sequence[int]


def turn_tree(rows: Sequence[Fed], length_multiple: int, is_decoding: bool) -> TokenTree:
    """Each row is a chain. Unless the tree `is_decoding`, all depths are 0 and nothing is kept."""
    tokens = np.concatenate([row.tokens for row in rows], dtype=np.int64)
    tokens = np.pad(tokens, (0, -len(tokens) % length_multiple))
    prompts = np.array([row.prompt for row in rows])
    zeros = np.zeros_like(prompts)
    return TokenTree(
        tokens,
        next_tokens=np.zeros_like(tokens),
        edges=np.cumsum([0, *(len(row.tokens) for row in rows)]),
        depths=np.array([row.depth for row in rows]),
        spans=np.zeros((0, 3), np.int64),
        origins=Origins(sequences=prompts, offsets=zeros, examples=prompts, numbers=zeros),
        step_examples=(),
        last_reader=1 if is_decoding else -1,
        is_decoding=is_decoding,
    )
