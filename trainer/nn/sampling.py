"""What a head does in generation, in place of a loss."""

import numpy as np
import torch
from torch import Tensor

from trainer.nn.batch import Batch, seed_of, to_device
from trainer.nn.scoring import Logits
from trainer.parallel.tensor import TensorParallel


class Sampler:
    """Picks the likeliest token, after adding Gumbel noise of the `temperature`'s scale.

    That is a draw from the softmax. The noise is a function of the seed, the prompt's index and the
    position, so neither the mesh nor the other prompts change it.
    """

    def __init__(self, temperature: float, seed: int, vocab: int, tp: TensorParallel) -> None:
        self._temperature = temperature
        self._seed = seed
        self._vocab = vocab
        self._tp = tp

    def add(self, batch: Batch, x: Tensor, piece: int, logits_of: Logits) -> Tensor:
        """Return the token that follows each chain. Of a stage's ranks, all others give 0."""
        tree = batch.tree
        assert tree is not None
        lasts = tree.edges[1:] - 1 - batch.start
        own = np.flatnonzero((lasts >= 0) & (lasts < len(x)))
        picked = x.new_zeros(tree.documents, dtype=torch.long)
        if not len(own):
            return picked
        draws = np.column_stack([tree.origins.sequences, tree.lengths])[own].tolist()
        noise = self._noise(draws, x.device) if self._temperature else None
        runs = []
        for first, logits in logits_of(x.index_select(0, to_device(lasts[own], x.device))):
            scores = logits.float()
            if noise is not None:
                scores = scores + noise[:, first : first + scores.shape[1]]
            best, tokens = scores.max(1)
            runs.append(torch.stack([best, (tokens + first).float()]))  # fp32 holds every id
        bests, tokens = self._tp.concatenate(torch.stack(runs)).unbind(1)
        if not self._tp.rank:
            chosen = tokens.gather(0, bests.argmax(0, True))[0]
            picked.index_copy_(0, to_device(own, x.device), chosen.long())
        return picked

    def _noise(self, draws: list[list[int]], device: torch.device) -> Tensor:
        uniform = []
        for draw in draws:
            generator = torch.Generator(device)
            generator.manual_seed(seed_of("sample", self._seed, *draw))
            uniform.append(torch.rand(self._vocab, generator=generator, device=device))
        return torch.stack(uniform).log_().neg_().log_().mul_(-self._temperature)
