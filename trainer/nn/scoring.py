"""What a head does in a forward-only pass whose results are kept, in place of a loss."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.data.documents import Counts
from trainer.data.tree.microbatch import TokenTree
from trainer.losses.distill import TopK
from trainer.nn.batch import Batch, to_device
from trainer.parallel.tensor import TensorParallel

# A CPU prepares a product anew for each shape, and a kernel would be compiled anew for one row.
ROW_MULTIPLE = 32
_LEAST_LOGPROB = -1e30  # stands for that of a token which the model rules out, and is finite

# Gives the logits of some rows for each run of this rank's vocabulary, with its first token.
Logits = Callable[[Tensor], Iterable[tuple[int, Tensor]]]


class Scored(NamedTuple):
    """This rank's trained nodes of a microbatch. The tensors have a row for each, in order."""

    tree: TokenTree
    nodes: Counts
    ids: Tensor
    logprobs: Tensor


class Scoring:
    """Collects the log-probabilities of the `top` tokens, or without that those of the labels."""

    def __init__(self, top: TopK | None, tp: TensorParallel) -> None:
        self.results: list[Scored] = []
        self._top = top
        self._k = top.k if top else 1
        self._tp = tp

    def add(self, batch: Batch, x: Tensor, piece: int, logits_of: Logits) -> Tensor:
        """Score the head's input, `piece` rows at a time. Return a loss of 0."""
        assert batch.tree is not None
        nodes = np.flatnonzero(batch.tree.weights[batch.start : batch.start + len(x)])
        rows = to_device(np.pad(nodes, (0, -len(nodes) % ROW_MULTIPLE)), x.device)
        found = []
        for own in rows.split(piece) if len(nodes) else ():
            labels = batch.labels.reshape(-1, 1).index_select(0, own)
            runs = []
            for first, logits in logits_of(x.index_select(0, own)):
                runs.append(self._summary(first, logits, labels))
                del logits
            summary = self._merged(torch.stack(runs))
            if self._tp.size > 1:
                summary = self._merged(self._tp.concatenate(summary[None]))
            found.append(summary)
        if found and not self._tp.rank:
            logsumexp, logits, ids = self._parts(torch.cat(found)[: len(nodes)])
            logprobs = (logits - logsumexp).clamp_(min=_LEAST_LOGPROB)
            self.results.append(Scored(batch.tree, batch.start + nodes, ids.int(), logprobs))
        return x.new_zeros((), dtype=torch.float32)

    def _summary(self, first: int, logits: Tensor, labels: Tensor) -> Tensor:
        """A run's logsumexp, and its k candidates' logits and ids, side by side in fp32.

        That type holds every id exactly. A candidate that the run lacks has the logit -inf.
        """
        if self._top:
            allowed = logits[:, : max(0, self._top.vocab - first)]
            chosen, ids = allowed.topk(min(self._k, allowed.shape[1]))
            lacking = (0, self._k - ids.shape[1])
            chosen = F.pad(chosen.float(), lacking, value=-math.inf)
            ids = F.pad(ids + first, lacking)
        else:
            ids = labels
            own = (labels - first).clamp(0, logits.shape[1] - 1)
            chosen = logits.gather(1, own).float().masked_fill(own + first != labels, -math.inf)
        largest = logits.amax(1, True).float()
        sums = logits.float().sub_(largest).exp_().sum(1, True)  # `logsumexp` would copy them again
        return torch.cat([largest + sums.log(), chosen, ids.float()], 1)

    def _merged(self, runs: Tensor) -> Tensor:
        """The summary of several runs together, given theirs as (runs, rows, columns)."""
        if len(runs) == 1:
            return runs[0]
        logsumexps, logits, ids = (part.flatten(1) for part in self._parts(runs.transpose(0, 1)))
        best, places = logits.topk(self._k)
        return torch.cat([logsumexps.logsumexp(1, True), best, ids.gather(1, places)], 1)

    def _parts(self, summary: Tensor) -> tuple[Tensor, ...]:
        return tuple(summary.split([1, self._k, self._k], -1))
