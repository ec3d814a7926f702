"""What fused attention over a tree takes beyond attention over rows, since chains see their paths.

`queries` and `keys` are one rank's bytes of each, for all the microbatch's tokens.
"""

import math

from trainer.models.blocks.block import Kernel, Microbatch, TreeSize

GATHERED_KEYS_PER_TOKEN = 4  # in one call, for each token of the microbatch
MASKED_QUERIES = {"cpu": 256, "cuda": 1024}  # in one call under a mask
FLASH_HEAD_SIZES = range(8, 257, 8)

_MASK_BYTES = 7  # for each of its pairs, while it is built
_INDEX_BYTES = 24  # for each gathered key
_CPU_CALLS = 8  # for each chain: its blocks, and the merging of their results


def _keys_per_token(tree: TreeSize, window: int | None) -> float:
    """1 where no chain has a path before it."""
    seen = min(tree.document_tokens, tree.tokens + tree.documents * (window or math.inf))
    return max(1.0, seen / tree.tokens)


def path_kernels(batch: Microbatch, queries: int, keys: int, window: int | None) -> list[Kernel]:
    if not batch.tree or (gathered := _keys_per_token(batch.tree, window)) == 1:
        return []
    if batch.cuda:  # the backward gathers again, and adds the gradients up in fp32
        return [Kernel("F", 4 * gathered * keys), Kernel("I", 16 * gathered * keys)]
    calls = math.ceil(_CPU_CALLS * batch.tree.documents)
    return [Kernel(phase, 8 * queries / calls, calls=calls) for phase in "FI"]


def path_workspace(
    batch: Microbatch, queries: int, keys: int, head_dim: int, window: int | None
) -> float:
    """Nothing that is gathered is stashed."""
    if not (tree := batch.tree):
        return 0.0
    joined = queries  # the results of several calls
    past = batch.past_share
    if (gathered := min(GATHERED_KEYS_PER_TOKEN + past, _keys_per_token(tree, window))) == 1:
        return joined
    to_fp32 = 4 / batch.value_bytes
    borrowed = 2 * (1 + to_fp32) * past * keys  # joined with its own, and their gradients in fp32
    if batch.cuda and batch.value_bytes == 2 and head_dim in FLASH_HEAD_SIZES:
        # The kernel's backward gives a key's gradient for each query head, and then sums them.
        expanded = 2 * gathered * queries * (keys < queries)
        summing = 5 * keys + _INDEX_BYTES * gathered * tree.tokens
        is_one_path = tree.documents <= 1 and not window  # which is gathered without a copy
        held = 4 * gathered * keys + borrowed * (not is_one_path)
        return joined + held + max(2 * keys + expanded, summing)
    masked = min(tree.tokens, MASKED_QUERIES["cuda" if batch.cuda else "cpu"])
    mask = _MASK_BYTES * (tree.tokens + tree.past) * masked
    if batch.cuda:
        return joined + mask + 6 * to_fp32 * queries * (1 + past) + borrowed
    if not window and batch.value_bytes == 4:  # the past is read in place, and nothing is cast
        borrowed /= 2
    return joined + mask * bool(window) + (1 + to_fp32) * (queries + 2 * keys) + borrowed
