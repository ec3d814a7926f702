"""The score head. A loss gets its scores where it would get the labels' log-probabilities."""

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.models.blocks.score import SCORE, ScoreBlock
from trainer.nn.batch import Batch
from trainer.nn.loss import ALL, Report, Scores, Weigh, head_loss
from trainer.nn.residual import StreamUnit


class ScoreHead(StreamUnit):
    """Scoring every token costs less than a norm, and only the scores then cross tp's ranks."""

    block: ScoreBlock

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        tp = self.context.tp
        scores = F.linear(self.norm(x), self.own[SCORE]).float()
        loss, grad = head_loss(
            self.context,
            batch,
            tp.all_tokens(scores.detach()),
            lambda rows, labels, report, weigh: score_gradient(rows, ALL, report, weigh),
            has_trained_params=False,  # autograd takes the weight's gradient from the scores'
        )
        if torch.is_grad_enabled():
            self.context.step.add_loss((scores * tp.own_tokens(grad)).sum())
        return loss


def score_gradient(scores: Tensor, rows: slice, report: Report, weigh: Weigh | None) -> Tensor:
    """Report the (rows, 1) scores. Return their gradient, or zeros if they are not weighed."""
    found = Scores(scores, torch.zeros_like(scores))
    report(rows, found)
    return -weigh(rows, found).token if weigh else torch.zeros_like(scores)
