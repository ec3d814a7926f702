"""`verify` refuses a user's loss that is not a sum over tokens."""

from unittest.mock import patch

import pytest
import torch

from tests import cases, users_models
from trainer.errors import InputError
from trainer.nn.batch import Batch
from trainer.verify.custom_loss import check_loss_is_sum


def check(reduce, seq_len=16):
    torch.manual_seed(0)
    tokens, labels = torch.randint(256, (2, 1, seq_len))
    labels[:, : seq_len // 2] = -100
    check_loss_is_sum(users_models.scored(reduce), Batch(tokens, labels, torch.arange(seq_len)))


def in_chunks(losses, counted):
    total = torch.zeros(())
    for chunk in losses.flatten().split(5):
        total += chunk.sum()
    return total


@pytest.mark.parametrize(
    "reduce",
    [
        lambda losses, counted: losses.sum() / counted.sum(),
        lambda losses, counted: losses.sum() / counted.sum().clamp(min=1),
        lambda losses, counted: losses.sum() / (counted.float().sum() + 1e-8),
        lambda losses, counted: losses.sum() / losses.numel(),
        lambda losses, counted: losses.sum() * (1 / counted.count_nonzero()),
        lambda losses, counted: (losses / counted.sum()).sum(),
        lambda losses, counted: losses.gather(1, counted.long()[:, :1]).mean(),
        lambda losses, counted: losses.flatten()[counted.long().flatten()].sum() / counted.sum(),
        lambda losses, counted: losses.sum(1).mean(),
        lambda losses, counted: losses.mean().double() * 2,
    ],
)
def test_a_mean_over_the_microbatch_is_refused(reduce):
    with pytest.raises(InputError, match="two copies.* Return the sum"):
        check(reduce)


@pytest.mark.parametrize("seq_len", [7, 16])
@pytest.mark.parametrize(
    "reduce",
    [
        lambda losses, counted: (losses.sum(1) / counted.sum(1)).sum(),
        lambda losses, counted: losses.mean(1).sum(),
    ],
)
def test_a_mean_over_each_sequence_is_refused(reduce, seq_len):
    with pytest.raises(InputError, match="two halves.* Return the sum"):
        check(reduce, seq_len)


@pytest.mark.parametrize("seq_len", [1, 16])
@pytest.mark.parametrize(
    "reduce",
    [
        lambda losses, counted: (losses * counted).sum() / 0.693,
        lambda losses, counted: losses.mean() * losses.numel(),
        lambda losses, counted: losses.sum() / counted.sum() * counted.sum(),
        lambda losses, counted: losses.sum() + 1e-4 * losses.square().sum(),
        lambda losses, counted: torch.stack([row.sum() for row in losses]).sum(),
        lambda losses, counted: torch.einsum("bt,bt->b", losses, counted.float()).sum(),
        lambda losses, counted: losses.flatten() @ counted.flatten().float(),
        lambda losses, counted: torch.where(counted, losses, 0).sum().nan_to_num(),
        lambda losses, counted: torch.where(counted.any(1), losses.sum(1), 0).sum(),
        in_chunks,
        lambda losses, counted: losses[:, -1].sum(),
        lambda losses, counted: losses[:, 0].sum(),
        lambda losses, counted: losses.gather(1, counted.cumsum(1).argmax(1, True)).sum(),
    ],
)
def test_a_sum_is_accepted_even_over_one_token_of_each_sequence(reduce, seq_len):
    check(reduce, seq_len)


def test_a_sum_that_works_for_one_length_only_is_accepted():
    check(lambda losses, counted: (losses @ torch.ones(16)).sum())


def _refusal(world):
    model = "model._target_=tests.users_models.positioned model.args.reduction=mean"
    with patch.object(cases, "SMALL", "data.seq_len=16"), pytest.raises(InputError) as raised:
        cases.checks(world, f"{model} mesh.pp=2 partition=analytic")
    return str(raised.value)


def test_verify_refuses_on_every_rank(pool):
    assert all("does not return a sum" in message for message in pool(2).run(_refusal))
