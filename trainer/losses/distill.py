"""Distillation: the divergence from the teacher's top k, which are renormalized."""

from typing import NamedTuple

from trainer.losses.loss import TEACHER_LOGPROBS, Loss, Targets, Tensor


class TopK(NamedTuple):
    """The teacher's `k` likeliest tokens, among the first `vocab`, which the student has too."""

    k: int
    vocab: int


class Distill(Loss):
    weight_depends_on = "token"
    reference = "teacher"

    def sum(self, logprobs: Tensor, targets: Targets) -> Tensor:
        """`logprobs` are the student's, of the teacher's k tokens for each target."""
        teacher = targets.columns[TEACHER_LOGPROBS].log_softmax(1)
        return (teacher.exp() * (teacher - logprobs.view_as(teacher))).sum()
