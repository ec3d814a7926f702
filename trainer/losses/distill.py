"""Distillation: the divergence from the teacher's top k, which are renormalized."""

from trainer.losses.loss import TEACHER_LOGPROBS, Loss, Targets, Tensor


class Distill(Loss):
    weight_depends_on = "token"
    reference = "teacher"

    def sum(self, logprobs: Tensor, targets: Targets) -> Tensor:
        """`logprobs` is (targets, k): the student's, of the teacher's tokens."""
        teacher = targets.columns[TEACHER_LOGPROBS].log_softmax(1)
        return (teacher.exp() * (teacher - logprobs)).sum()
