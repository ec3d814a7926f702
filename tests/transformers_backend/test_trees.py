"""Trees in the library's models, against `transformers` on each document alone."""

import json
from dataclasses import replace

import pytest
import torch
from transformers.models.llama import modeling_llama as llama

from benchmarks.architectures import INSIDE, on_a_tree, on_two_stages
from tests.data.trees import random_sequences
from tests.transformers_backend import tiny
from trainer.backends.transformers.selfcheck.check import self_check
from trainer.backends.transformers.skeleton import skeleton
from trainer.backends.transformers.weights import LibraryWeights
from trainer.config.compose import compose
from trainer.data.tree.step import lay_out
from trainer.models.blocks.block import Microbatch, TreeSize
from trainer.nn.batch import tree_batch
from trainer.training.describe import describe


def described(folder, *overrides):
    run = [f"model.pretrained={folder}", "model.backend=transformers", "train.precision=fp32"]
    config = compose([*run, f"data.seq_len={tiny.SEQ_LEN}", "data.max_len=auto", *overrides])
    model = describe(config)
    return model, LibraryWeights(config.model, model)


def with_settings(folder, copy, **changes):
    """The same weights under other settings."""
    settings = json.loads((folder / "config.json").read_text()) | changes
    (copy / "config.json").write_text(json.dumps(settings))
    (copy / "model.safetensors").symlink_to(folder / "model.safetensors")
    return copy


@pytest.mark.parametrize(
    ("kind", "why"),
    [
        ("gemma3_text", None),  # windows in Stagewise's kernel
        ("gemma2", None),  # soft caps and windows in the library's eager attention
        ("mamba", "recurrent layers"),
        ("gpt2", "dropout"),
    ],
)
def test_a_tree_gives_the_gradients_of_its_documents(published, kind, why):
    model, weights = described(published(kind))
    assert why in model.why_unshared if why else model.can_share
    assert on_a_tree(published(kind), model, weights) is None


def test_a_longrope_shares_only_if_no_document_can_pass_its_original_context(published, tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 24}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [9.0] * 8}
    folder = with_settings(published("llama"), tmp_path, rope_parameters=rope)
    assert described(folder, "data.max_len=24")[0].can_share
    model, weights = described(folder)
    assert "follows a document's length" in model.why_unshared and model.library.packs
    assert on_a_tree(folder, model, weights) is None
    forced = replace(model.library, packs_trees=True, why_unshared=None)
    units = tuple(replace(unit, block=replace(unit.block, model=forced)) for unit in model.units)
    assert "differs" in on_a_tree(folder, replace(model, units=units, library=forced), weights)


def test_a_single_layer_is_checked_and_shares():
    settings = tiny.small_settings("llama", num_hidden_layers=1) | {"architectures": None}
    assert self_check(skeleton(settings, "eager"), tiny.SEQ_LEN, None, False).why_unshared is None


def _counting_from_each_start(forward, rope, x, position_ids):
    """Right for packed documents, but a branch does not continue its prefix's positions."""
    index = torch.arange(position_ids.shape[1]).expand_as(position_ids)
    is_start = position_ids.diff(prepend=position_ids[:, :1]) != 1
    return forward(rope, x, index - (index * is_start).cummax(1).values)


def _with_a_table_for_the_context(forward, rope, x, position_ids):
    table = torch.zeros(rope.config.max_position_embeddings, dtype=torch.long)
    return forward(rope, x, position_ids + table[: position_ids.shape[1]])


@pytest.mark.parametrize(
    ("fault", "packs_trees"),
    [(_counting_from_each_start, True), (_with_a_table_for_the_context, False)],
)
def test_what_only_a_tree_shows_is_found(published, monkeypatch, tmp_path, fault, packs_trees):
    source = published("llama")
    monkeypatch.setenv("STAGEWISE_CACHE", str(tmp_path))
    forward = llama.LlamaRotaryEmbedding.forward
    monkeypatch.setattr(
        llama.LlamaRotaryEmbedding, "forward", lambda *args, **kw: fault(forward, *args, **kw)
    )
    model, weights = described(source)
    assert model.library.packs and not model.can_share
    assert model.library.packs_trees == packs_trees
    assert on_a_tree(source, model, weights) is None


def test_stored_scores_are_planned_by_the_square_of_a_trees_length(published):
    def stash(model, tokens):
        size = TreeSize(tokens, tokens, tokens, 1, tokens, longest=tiny.SEQ_LEN)
        batch = Microbatch(1, tiny.SEQ_LEN, 4).holding(size)
        return model.units[1].block.footprint(batch, selective=False).stash

    fused, eager = (described(published(kind))[0] for kind in ("gpt_oss", "gemma2"))
    assert stash(fused, 8000) == pytest.approx(2 * stash(fused, 4000))
    assert stash(eager, 8000) > 3 * stash(eager, 4000)


@pytest.mark.parametrize("kind", ["gemma3_text", "gemma2"])
def test_no_part_of_the_model_asks_the_device_for_a_value(published, monkeypatch, kind):
    """The library leaves its questions out on fake tensors, so the rehearsal cannot see them."""
    model, weights = described(published(kind))
    (tree,) = lay_out(random_sequences(1, 3, model.vocab, longest=9), INSIDE, 1).microbatches(0)
    batch = tree_batch(tree, torch.device("cpu"), (0, 1))
    monkeypatch.setattr(torch.Tensor, "__bool__", lambda _: pytest.fail("The host would wait."))
    on_two_stages(model, weights, batch)


@pytest.mark.parametrize(("overrides", "piece"), [((), 1024), (("lora.rank=2",), 256)])
def test_a_trained_table_of_many_tokens_gets_larger_pieces(tmp_path, overrides, piece):
    sizes = {"vocab_size": 2**18, "hidden_size": 2048, "num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(tiny.small_settings("llama", **sizes)))
    run = [f"model.pretrained={tmp_path}", "model.backend=transformers", "data.seq_len=4096"]
    head = describe(compose([*run, *overrides])).units[-1].block
    logits = head.held.workspace / sizes["vocab_size"] / piece
    assert 8 <= logits < 16  # bytes
