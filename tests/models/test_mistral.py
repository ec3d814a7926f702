"""Sliding windows and scaled RoPE, against `transformers`."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests import cases
from tests.planning.plans import planned, settled
from trainer.errors import InputError

LENGTHS = [[16], [7, 9], [1, 15], [3, 13]]
ORIGINAL = {"original_max_position_embeddings": 64, "rope_theta": 100.0}


def _packed_step(world, overrides, tokens):
    from unittest.mock import patch

    from trainer.data.sequences import Sequences
    from trainer.nn.batch import microbatches

    with patch.object(cases, "SMALL", "data.seq_len=16 partition=analytic optim.clip=0"):
        session = cases.session(world, f"{overrides} schedule.microbatches=2")
    positions = np.array([np.concatenate([np.arange(n) for n in row]) for row in LENGTHS])
    result = session.engine.train_batch(
        microbatches(Sequences(*tokens, positions), 2, world.device), 0.0
    )
    parts = [part for part in session.engine.store.fragments() if part.primary]
    return result.loss, [(p.param.name, p.shard, p.gradient.numpy().copy()) for p in parts]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mistral", {"sliding_window": 5}),
        ("mistral", {"sliding_window": None}),
        (
            "mistral",
            {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 100.0}},
        ),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}}),
        (
            "qwen2",
            {
                "rope_parameters": {
                    "rope_type": "yarn",
                    "factor": 8.0,
                    "beta_fast": 4.0,
                    "truncate": False,
                    "mscale": 2.0,
                    "mscale_all_dim": 0.5,
                    **ORIGINAL,
                }
            },
        ),
        (
            "qwen3",
            {
                "rope_parameters": {
                    "rope_type": "yarn",
                    "factor": 2.0,
                    "attention_factor": 0.7,
                    **ORIGINAL,
                }
            },
        ),
    ],
)
def test_packed_documents_on_pp2_tp2_equal_transformers(pool, tmp_path, family, settings):
    from tests.checkpoint.references import load, save_tiny
    from trainer.hub.names import hub_tensors
    from trainer.nn.batch import Batch
    from trainer.verify.models import plain_model

    source = save_tiny(family, tmp_path, pad_token_id=None, **settings)
    tokens, theirs = np.random.default_rng(0).integers(256, size=(2, 4, 16)), load(source)
    flat = [n for row in LENGTHS for n in row]
    documents = list(
        zip(*(torch.tensor(t).view(1, -1).split(flat, 1) for t in tokens), strict=True)
    )
    loss = (
        sum(F.cross_entropy(theirs(x).logits[0], y[0], reduction="sum") for x, y in documents) / 64
    )
    loss.backward()

    overrides = f"model.pretrained={source} mesh.pp=2 mesh.tp=2"
    config, model = settled(f"{overrides} data.seq_len=16")
    wanted = {t.params[0].name: theirs.get_parameter(n) for n, t in hub_tensors(model).items()}
    seen = set()
    for our_loss, parts in pool(4).run(_packed_step, overrides, tokens):
        assert our_loss == pytest.approx(loss.item(), rel=1e-6)
        for name, shard, ours in parts:
            gradient = wanted[name].grad[shard.index(wanted[name].shape)].flatten()
            assert (torch.from_numpy(ours) - gradient).norm() <= 1e-5 * gradient.norm() + 1e-7, name
            seen.add(name)
    assert seen == set(model.params)

    oracle = plain_model(config, model)[0]
    terms = (
        oracle.losses(wanted, Batch(x, y, torch.arange(x.shape[1])[None])) for x, y in documents
    )
    assert sum(each.sum().item() for each in terms) / 64 == pytest.approx(loss.item(), rel=1e-6)


def test_the_plan_costs_the_window():
    def attention(window):
        plan = planned(
            "hardware=h100 model=llama3_8b model.family=mistral model.layers=1 mesh=single",
            model={"sliding_window": window},
        )
        return plan.unit_costs[1].forward_s

    # A window of w in s tokens leaves out a triangle with sides of s - w.
    whole, half, quarter = map(attention, (None, 4096, 2048))
    assert (whole - quarter) / (whole - half) == pytest.approx((3 / 4) ** 2 / (1 / 2) ** 2)
    assert half < whole == attention(8192) == attention(100_000)


def test_a_window_is_refused_where_the_family_has_none():
    with pytest.raises(InputError, match="does not apply to qwen2.*model.family=mistral"):
        settled("model.family=qwen2 model.sliding_window=8")


@pytest.mark.parametrize("window", [None, 7])
def test_a_built_in_mistral_is_written_as_transformers_reads_it(tmp_path, window):
    from transformers import AutoConfig

    from trainer.hub.exported_config import model_settings

    _, model = settled("model.family=Mistral", model={"sliding_window": window})
    (tmp_path / "config.json").write_text(json.dumps(model_settings(model.architecture, 128)))
    assert AutoConfig.from_pretrained(tmp_path).sliding_window == window
    assert settled(f"model.pretrained={tmp_path}")[1].units == model.units
