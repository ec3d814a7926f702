"""A document's loss is that of a model which has seen no other document."""

from copy import deepcopy
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from benchmarks.architectures import on_two_stages
from tests.transformers_backend import tiny
from tests.transformers_backend.test_settling import edited
from trainer.backends.transformers.selfcheck.trial import oracle
from trainer.backends.transformers.weights import LibraryWeights
from trainer.config.compose import compose
from trainer.data.sequences import IGNORED, Sequences
from trainer.nn.batch import microbatches
from trainer.training.describe import describe

CONTEXT = 6
# Beyond the context: a shorter one after a longer one, in either order, and one of its very length.
DOCUMENTS = [[12, 8], [CONTEXT, 14], [9, 11], [1, 19]]
PADDING = 14  # of the last sequence, which leaves a document that ends within the context
DYNAMIC = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100.0}
LONG = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": CONTEXT}
LONG |= {"short_factor": [1.0] * 8, "long_factor": [9.0] * 8}
BY_KIND = {"full_attention": DYNAMIC, "sliding_attention": DYNAMIC | {"factor": 3.0}}


def each_alone(model, sequences):
    total = 0.0
    for tokens, labels, positions in zip(*map(torch.tensor, sequences), strict=True):
        end = len(tokens) - PADDING * bool(labels[-1] == IGNORED)
        for start, stop in pairwise([*np.flatnonzero(positions == 0), end]):
            logits = deepcopy(model)(tokens[None, start:stop], use_cache=False).logits[0]
            total += F.cross_entropy(logits, labels[start:stop], reduction="sum").item()
    return total


@pytest.mark.parametrize(
    ("kind", "rope", "context"),
    [("llama", DYNAMIC, CONTEXT), ("gemma3_text", BY_KIND, CONTEXT), ("llama", LONG, 80)],
)
def test_rope_follows_each_documents_own_length(published, tmp_path, kind, rope, context):
    settings = {"rope_parameters": rope, "max_position_embeddings": context}
    source = edited(published(kind), tmp_path / "source", **settings)
    config = compose([f"model.pretrained={source}", "data.seq_len=20", "train.precision=fp32"])
    model = describe(config)
    weights = LibraryWeights(config.model, model)
    tokens, labels = np.random.default_rng(0).integers(100, size=(2, 4, 20))
    tokens[-1, -PADDING:] = 0
    labels[-1, -PADDING - 1 :] = IGNORED
    positions = np.array([np.concatenate([*map(np.arange, each)]) for each in DOCUMENTS])
    sequences = Sequences(tokens, labels, positions)
    (batch,) = microbatches(sequences, 4, torch.device("cpu"), dropout_seed=(0, 0))

    wanted = pytest.approx(each_alone(tiny.load(source), sequences), rel=1e-6)
    assert on_two_stages(model, weights, batch)[0] == wanted
    values = {name: weights(param, param.shard()) for name, param in model.params.items()}
    assert -oracle(model.library, torch.float32).logprobs(values, batch).sum().item() == wanted


def test_evaluating_rwkv_leaves_its_weights_alone(train, published, tmp_path):
    source = edited(published("rwkv"), tmp_path / "source", rescale_every=1)
    run = [f"model.pretrained={source}", *tiny.documents(tmp_path), "mesh=single"]
    run += [f"data.eval_path={tmp_path / 'tokens.npy'}", "train.eval_batches=1"]
    losses = train(tmp_path / "run", *run, "train.steps=2", "train.eval_every=1")
    wanted = tiny.sgd(tiny.load(source).train(), tmp_path / "run", 2)
    assert losses == pytest.approx(wanted, abs=1e-5)
