"""The self-check's second part: how a model that packs rows may run a tree.

Passing on rows shows too little. A document may be longer than a row, a microbatch longer than the
model's context, and a token's position is no longer its place in a run.
"""

import json
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from trainer.backends.transformers.mixing.attention import NAME
from trainer.backends.transformers.probe import ProbeResult
from trainer.backends.transformers.selfcheck.trial import SmallModel
from trainer.backends.transformers.skeleton import Json, skeleton
from trainer.backends.transformers.state import follows_length
from trainer.data.documents import Document, Example
from trainer.data.sequences import IGNORED, Sequences
from trainer.data.tree.batching import Batching
from trainer.data.tree.step import lay_out
from trainer.nn.batch import Batch, microbatches, tree_batch

LONGEST = 16  # positions in a document of the probe. Its microbatch has more.
_CPU = torch.device("cpu")
_SEED = 0, 0
_FOLLOWS_LENGTH = "its RoPE follows a document's length, so a prefix differs between documents"
_MIXES = "it mixes tokens in a way of its own, as ALiBi and some recurrent layers do"
_DRAWS = "it draws random numbers for each document (model.dropout=0 turns dropout off)"
_DIFFERS = "the self-check finds other results on a tree than on its documents"
_CUT_DIFFERS = "the self-check finds other results once a tree is cut into microbatches"
_OWN_KERNEL = "its attention runs in the library's own kernel, which takes no borrowed keys"
_WHOLE = Batching(1, length_multiple=8, min_shared=1)
_SLICED = replace(_WHOLE, max_tokens=LONGEST // 2, length_multiple=4, open_trunks=3, slices=True)


class TreeVerdict(NamedTuple):
    packs_trees: bool
    why_unshared: str | None
    why_no_trunks: str | None


def _unshared(packs_trees: bool, why: str) -> TreeVerdict:
    return TreeVerdict(packs_trees, why, why)


def unpacked_verdict(draws: bool, has_growing_rope: bool) -> TreeVerdict:
    """For a model that is called for each document of a row too."""
    if draws:
        return _unshared(False, _DRAWS)
    return _unshared(False, _FOLLOWS_LENGTH if has_growing_rope else _MIXES)


def tree_verdict(settings: Json, outline: ProbeResult) -> TreeVerdict:
    """`outline.model` is the way that has passed on rows, and `settings` another shrunken copy."""
    model = replace(outline.model, settings=json.dumps(settings), packs_trees=True)
    documents = _documents(model.vocab)
    try:
        whole = skeleton(settings, "eager")
        small = SmallModel(whole, outline._replace(model=model))
        wanted = small.reference("eager", _as_row(documents))
    except Exception:  # the smaller limits do not go together
        return _unshared(False, "no copy of it could be shrunk for the self-check of trees")

    def agrees(batching: Batching) -> bool:
        trees = lay_out([[Example.of(documents)]], batching, 1).microbatches(0)
        batches = [tree_batch(tree, _CPU, _SEED) for tree in trees]
        try:
            found = small.split(model, batches, LONGEST, apart=False)
        except Exception:
            return False
        return found.difference(wanted) is None

    # A tree that shares nothing is one more case of a tree that does.
    if not agrees(_WHOLE):
        why = _FOLLOWS_LENGTH if follows_length(whole) else _DIFFERS
        return _unshared(agrees(replace(_WHOLE, share_prefixes=False)), why)
    if agrees(_SLICED):
        return TreeVerdict(True, None, None)
    return TreeVerdict(True, None, _CUT_DIFFERS if model.attention == NAME else _OWN_KERNEL)


def _documents(vocab: int) -> list[Document]:
    """Branches before and beyond the shrunken limits, a document inside another, and two apart.

    The shorter ones end within those limits, where a rule that follows the length would differ.
    Tokens repeat, as in text, since a model that ranks its keys may break ties by their place.
    """
    rng = np.random.default_rng(0)
    alphabet = rng.integers(vocab, size=6)
    trunk = rng.choice(alphabet, LONGEST + 1)
    shapes = [(LONGEST + 1, 0), (LONGEST - 4, 4), (3, 2), (4, 0), (0, 2), (0, 4)]
    branches = (np.append(trunk[:kept], rng.choice(alphabet, own)) for kept, own in shapes)
    return [Document(tokens, np.arange(len(tokens)) > len(tokens) // 4) for tokens in branches]


def _as_row(documents: list[Document]) -> Batch:
    """The oracle runs each document of a row alone."""
    columns: tuple[list[np.ndarray], ...] = (
        [each.tokens[:-1] for each in documents],
        [np.where(each.trained, each.tokens, IGNORED)[1:] for each in documents],
        [np.arange(len(each.tokens) - 1) for each in documents],
    )
    row = Sequences(*(np.concatenate(column)[None] for column in columns))
    return microbatches(row, 1, _CPU, _SEED)[0]
