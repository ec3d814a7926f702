"""What the units beside attention do with a tree: the head's rows, RoPE and dropout's masks."""

import numpy as np
import pytest
import torch

from tests.data.trees import random_sequences
from trainer.backends.native.rope import Rotary
from trainer.data.documents import Document, Example
from trainer.data.tree.batching import Batching
from trainer.data.tree.step import lay_out
from trainer.models.blocks.attention import Rope
from trainer.nn.batch import Batch, tree_batch
from trainer.nn.loss import ALL, Scores, head_loss
from trainer.nn.unit import lone_context

CPU = torch.device("cpu")


def batches(sequences, count=1, share=True, dropout_seed=None):
    step = lay_out(sequences, Batching(count, length_multiple=16, share_prefixes=share), 1)
    return [tree_batch(tree, CPU, dropout_seed) for tree in step.microbatches(0)]


def example(length, trained):
    return Example.of([Document(np.arange(length) + 1, np.arange(length) >= length - trained)])


@pytest.mark.parametrize(("documents", "rows"), [(3, 64), (0, 16)])
def test_the_head_computes_each_trained_token_once_and_weighs_it_by_its_documents(documents, rows):
    def head_pass(x, labels, report, weigh):
        assert len(x) == len(labels) == rows
        scores = Scores(-torch.ones(rows, 1), torch.zeros(rows, 1))
        report(ALL, scores)
        return weigh(ALL, scores).token * x

    (batch,) = batches([[example(200, 40)] * documents])
    x = torch.ones(batch.tokens.numel(), 1)
    loss, grad = head_loss(lone_context(torch.float32, 8), batch, x, head_pass, True)
    assert loss == grad.sum() == 40 * documents
    assert (grad[159:199] == documents).all()


@pytest.mark.parametrize("first_length", [5, 20, 70])
def test_rope_reaches_any_depth_with_bits_that_do_not_depend_on_earlier_batches(first_length):
    def turned(rotary, length):
        (batch,) = batches([[example(length, 1)]])
        x = torch.ones(1, batch.tokens.shape[1], 1, 8)
        return rotary(x, x, batch)[0]

    short, fresh, long = (Rotary(Rope(1e4), 8, n, CPU, torch.float32) for n in (7, 7, 64))
    turned(short, first_length)
    assert turned(short, 50).equal(turned(fresh, 50))
    torch.testing.assert_close(turned(short, 50), turned(long, 50))


def test_a_token_keeps_the_dropout_mask_of_its_row_in_any_layout():
    seq_len = 32
    sequences = random_sequences(0, 3)

    def masks(count):
        found = {}
        for batch in batches(sequences, count, share=False, dropout_seed=(0, 1)):
            rows = iter(batch.stream_mask(seq_len, 64, 0.5, "unit")[0].tolist())
            for sequence, offset, length in batch.origins:
                found |= {(sequence, offset + n): tuple(next(rows)) for n in range(length)}
        return found

    found = masks(1)
    assert found == masks(4) and len(set(found.values())) == len(found)
    assert max(offset for _, offset in found) > 2 * seq_len
    tokens = torch.zeros(3, seq_len)
    rows = Batch(tokens, tokens, tokens, dropout_seed=(0, 1)).keep_mask((seq_len, 64), 0.5, "unit")
    assert all(list(mask) == rows[at].tolist() for at, mask in found.items() if at[1] < seq_len)
