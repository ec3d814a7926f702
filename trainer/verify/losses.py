"""A plain twin of each loss. It imports nothing from Stagewise."""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class PlainDocument(NamedTuple):
    """A microbatch of rows counts as one document."""

    logprobs: Tensor  # of its trained tokens. A reward model has its one score here
    columns: Mapping[str, Tensor]  # one value each
    token_columns: Mapping[str, Tensor]  # a row for each trained token


class PlainLoss(NamedTuple):
    """`terms` gets the `loss.*` keys, and an example's documents or else one document."""

    terms: Callable[[Any, Sequence[PlainDocument]], Tensor]
    mean_over: Literal["tokens", "examples"]
    # Given a document's columns: whether it adds only to the divisor, and reaches no router.
    skips: Callable[[Mapping[str, Tensor]], bool] = lambda columns: False


def _cross_entropy(keys: Any, documents: Sequence[PlainDocument]) -> Tensor:
    (document,) = documents
    return -document.logprobs


def _dpo(keys: Any, documents: Sequence[PlainDocument]) -> Tensor:
    chosen, rejected = (d.logprobs.double().sum() - d.columns["reference"] for d in documents)
    supervised = -documents[0].logprobs.mean()
    return -F.logsigmoid(keys.beta * (chosen - rejected)) + keys.sft_weight * supervised


def _simpo(keys: Any, documents: Sequence[PlainDocument]) -> Tensor:
    chosen, rejected = (document.logprobs.double().mean() for document in documents)
    return -F.logsigmoid(keys.beta * (chosen - rejected) - keys.margin)


def _reward(keys: Any, documents: Sequence[PlainDocument]) -> Tensor:
    chosen, rejected = (document.logprobs.sum() for document in documents)
    return -F.logsigmoid(chosen - rejected)


def _grpo(keys: Any, documents: Sequence[PlainDocument]) -> Tensor:
    (rollout,) = documents
    advantage = rollout.columns["advantage"]
    own = rollout.logprobs.detach()
    sampler = rollout.token_columns.get("logprobs", own)
    ratio = torch.exp(rollout.logprobs - torch.where(sampler.isnan(), own, sampler))
    clipped = ratio.clamp(1 - keys.clip[0], 1 + keys.clip[-1])
    return -torch.minimum(ratio * advantage, clipped * advantage)


def _distill(keys: Any, documents: Sequence[PlainDocument]) -> Tensor:
    """The document's log-probabilities are those of the teacher's tokens."""
    (document,) = documents
    teacher = document.token_columns["teacher_logprobs"].double().softmax(1)
    return F.kl_div(document.logprobs.double(), teacher, reduction="none").flatten()


def _custom(keys: Any, documents: Sequence[PlainDocument]) -> Tensor:
    first = documents[0]
    columns: dict[str, Any] = {
        name: torch.stack([each.columns[name] for each in documents]) for name in first.columns
    }
    columns |= {name: [d.token_columns[name] for d in documents] for name in first.token_columns}
    function = pkgutil.resolve_name(keys._target_)
    result = function([document.logprobs for document in documents], columns, **keys.args)
    value = result[0] if isinstance(result, tuple) else result
    return first.logprobs[:0].sum() + value


PLAIN_LOSSES = {
    "cross_entropy": PlainLoss(_cross_entropy, "tokens"),
    "dpo": PlainLoss(_dpo, "examples"),
    "simpo": PlainLoss(_simpo, "examples"),
    "reward": PlainLoss(_reward, "examples"),
    "grpo": PlainLoss(_grpo, "tokens", skips=lambda columns: bool(columns["advantage"] == 0)),
    "distill": PlainLoss(_distill, "tokens"),
    "custom": PlainLoss(_custom, "examples"),
}


class Oracle(NamedTuple):
    # For each token in turn, its label's log-probability and its logits' logsumexp, or two zeros.
    # For a batch that has `pick`, what that returns stands in place of the first.
    forward: Callable[[Mapping[str, Tensor], Any], Tensor]
    has_own_loss: bool = False  # `forward` then gives the terms of the model's own loss instead

    def losses(self, weights: Mapping[str, Tensor], batch: Any) -> Tensor:
        """The terms of the cross-entropy's sum, or of the model's own loss."""
        return -self.scores(weights, batch)[0]

    def scores(self, weights: Mapping[str, Tensor], batch: Any) -> tuple[Tensor, Tensor]:
        """Return the trained tokens' log-probabilities, and the z-loss's sum.

        A model's own loss takes the place of the cross-entropy.
        """
        outputs = self.forward(weights, batch)
        if self.has_own_loss:
            return -outputs, outputs.new_zeros(())
        is_trained = batch.labels.flatten().cpu() >= 0
        columns = outputs.view(len(is_trained), -1)
        logprobs = columns[:, :-1] if hasattr(batch, "pick") else columns[:, 0]
        return logprobs[is_trained], columns[:, -1].square().sum()
