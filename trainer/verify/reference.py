"""Compares the stored results of a reference or a teacher with one plain process.

The steps of both sides then read the stored ones. Rounding may turn a near tie for a teacher's
last place either way, so the plain process follows the stored tokens, and checks that they lead.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from trainer import console
from trainer.checkpoint.snapshot import free_host_bytes
from trainer.losses.loss import REFERENCE, TEACHER_IDS, TEACHER_LOGPROBS
from trainer.nn.batch import Batch
from trainer.parallel.world import World
from trainer.training.reference.scorer import Scorer
from trainer.verify.comparison import Check, allowed_ratio, norm
from trainer.verify.inputs import PlainInput
from trainer.verify.losses import Oracle
from trainer.verify.models import first_masters, in_precision, plain_model

_BYTES_A_PARAMETER = 8  # in fp32, again in the run's precision, and room to work


@dataclass(frozen=True)
class _PickingBatch(Batch):
    """`pick` returns the wanted ones among the log-probabilities of a run of positions."""

    pick: Callable[[slice, Tensor], Tensor] = field(kw_only=True)


def with_teacher_labels(batch: Batch, token_columns: Mapping[str, Tensor], vocab: int = 0) -> Batch:
    """Have an oracle give a document's log-probabilities of the teacher's tokens, if it has those.

    With `vocab`, they are followed by as many of the highest among so many tokens.
    """
    if TEACHER_IDS not in token_columns:
        return batch
    given = token_columns[TEACHER_IDS].long()
    ids = given.new_zeros(*batch.labels.shape, given.shape[1])
    ids[batch.labels.cpu() >= 0] = given

    def pick(positions: slice, logits: Tensor) -> Tensor:
        picked = logits.gather(-1, ids[:, positions].to(logits.device))
        if not vocab:
            return picked
        return torch.cat([picked, logits[..., :vocab].topk(ids.shape[2]).values], -1)

    return _PickingBatch(**{name: getattr(batch, name) for name in Batch.__match_args__}, pick=pick)


def reference_checks(
    scorer: Scorer, steps: list[list[PlainInput]], world: World
) -> Iterator[Check]:
    """Yield a check for each step's documents, unless the teacher is too large for this host."""
    config = scorer.config
    model = scorer.model
    size = _BYTES_A_PARAMETER * sum(param.numel for param in model.params.values())
    if scorer.teacher and size > free_host_bytes():
        console.say("The teacher is too large for one plain process, so its results go unchecked.")
        return
    masters = first_masters(config, model, plain_model(config, model)[1], world.device)
    results = []
    for precision in dict.fromkeys(("fp32", config.train.precision)):
        oracle = plain_model(config, model, precision)[0]
        weights = in_precision(masters, model, precision)
        results.append([_plain_values(scorer, oracle, weights, step, world) for step in steps])
    for number, step in enumerate(steps):
        exact = results[0][number]
        rounded = results[-1][number]
        if scorer.top:
            stored = torch.cat([each.token_columns[TEACHER_LOGPROBS].repeat(1, 2) for each in step])
            terms = torch.ones_like(exact)
        else:
            stored = torch.stack([each.columns[REFERENCE] for each in step])
            terms = torch.tensor([sum(each.batch.supervised) for each in step])
        # A log-probability near 0 has the rounding errors of logits, which are not.
        room = 1e-5 * norm(exact.abs() + terms) + allowed_ratio(len(exact)) * norm(rounded - exact)
        yield Check(number + 1, scorer.name.removeprefix("the "), None, norm(stored - exact), room)


@torch.no_grad()
def _plain_values(
    scorer: Scorer, oracle: Oracle, weights: dict[str, Tensor], step: list[PlainInput], world: World
) -> Tensor:
    values = []
    for each in step:
        world.doing(f"computing {scorer.name} in one plain process")
        batch = replace(each.batch, dropout_seed=None)
        if scorer.top:
            batch = with_teacher_labels(batch, each.token_columns, scorer.top.vocab)
        logprobs = oracle.scores(weights, batch)[0].double()
        values.append(logprobs if scorer.top else logprobs.sum(0, keepdim=True))
    return torch.cat(values)
