"""Convolutions, recurrences and sinks, against `transformers` on each document alone."""

import inspect
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from benchmarks.architectures import (
    ACROSS,
    TOLERANCE,
    as_a_whole,
    on_a_tree,
    on_two_stages,
    worst_error,
)
from tests.transformers_backend import gpu_packages, tiny
from tests.transformers_backend.test_trees import described
from trainer.backends.transformers import cache
from trainer.backends.transformers.mixing import chains, convolution, levels, recurrence
from trainer.backends.transformers.selfcheck.check import self_check
from trainer.backends.transformers.skeleton import skeleton
from trainer.backends.transformers.units import LibraryUnit
from trainer.data.documents import Document, Example
from trainer.data.sequences import IGNORED, Sequences
from trainer.data.tree.batching import Batching
from trainer.data.tree.rows import row_slices
from trainer.data.tree.step import lay_out
from trainer.errors import InputError
from trainer.models.blocks.block import Microbatch
from trainer.models.blocks.recurrence import MOST_PADDING
from trainer.nn.batch import microbatches, tree_batch
from trainer.nn.chunk import Chunk
from trainer.nn.unit import lone_context

CPU = torch.device("cpu")
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 4}
MODELS = {
    "qwen3_5_text": {},
    "lfm2": {},
    "bamba": MAMBA | {"time_step_limit": (0.3, 0.9)},  # padding must not get the least time step
    "gpt_oss": {},
}
DELTA_LAYERS = 3  # of the tiny Qwen3.5


@pytest.fixture
def hybrid(published):
    def folder_model_and_weights(kind):
        folder = published(kind, **MODELS[kind])
        return folder, *described(folder)

    return folder_model_and_weights


@pytest.fixture
def recurrences(monkeypatch):
    """The shapes of the library's calls of the delta rule, as rows and length."""
    shapes = []
    function = qwen.torch_chunk_gated_delta_rule

    def counted(query, *args, **options):
        shapes.append(tuple(query.shape[:2]))
        return function(query, *args, **options)

    monkeypatch.setattr(qwen, "torch_chunk_gated_delta_rule", counted)
    return shapes


def branching(*levels):
    """A tree in which each segment has a child of each of the next level's lengths."""
    rng = np.random.default_rng(0)
    paths = [np.zeros(0, int)]
    for lengths in levels:
        paths = [
            np.concatenate([path, [n + 1], rng.integers(1, 99, length - 1)])
            for path in paths
            for n, length in enumerate(lengths)
        ]
    step = [[Example.of([Document(path, path > 0) for path in paths])]]
    (tree,) = lay_out(step, Batching(1, min_shared=1), 1).microbatches(0)
    return step, tree_batch(tree, CPU, (0, 1))


def packed_rows():
    """The second row ends in padding."""
    tokens, labels = np.random.default_rng(0).integers(1, 99, (2, 2, tiny.SEQ_LEN))
    tokens[1, -7:] = 0
    labels[1, -7:] = IGNORED
    positions = [np.concatenate([*map(np.arange, each)]) for each in ([4, 1, 15], [5, 15])]
    return Sequences(tokens, labels, np.stack(positions))


@pytest.mark.parametrize("kind", MODELS)
def test_random_trees_match_inside_and_across_microbatches(hybrid, kind):
    folder, model, weights = hybrid(kind)
    assert model.can_share and model.can_lend and model.library.attention == "stagewise"
    assert ACROSS.max_tokens < 14  # the shorter prompt
    assert on_a_tree(folder, model, weights, seed=2) is None
    assert on_a_tree(folder, model, weights, seed=3, recompute="full") is None


@pytest.mark.parametrize("kind", MODELS)
def test_packed_rows_match_whole_and_in_slices(hybrid, kind):
    folder, model, weights = hybrid(kind)
    rows = packed_rows()
    (whole,) = microbatches(rows, 2, CPU, (0, 1))
    slices = [tree_batch(tree, CPU, (0, 1)) for tree in row_slices(rows, (5, 2, 8, 5), (0, 1))]
    wanted = as_a_whole(folder, partial(tiny.summed_loss, sequences=rows), whole)
    assert model.library.packs
    for batches in [whole], slices:
        assert worst_error(on_two_stages(model, weights, *batches), wanted)[1] <= TOLERANCE


@pytest.mark.parametrize("kind", ["qwen3_5_text", "bamba"])
def test_states_are_lent_without_a_backward_also_to_single_tokens(hybrid, kind):
    folder, model, weights = hybrid(kind)
    step, whole = branching([6], [2, 3])
    wanted, _ = as_a_whole(folder, partial(tiny.loss_of_examples, step), whole)
    context = lone_context(torch.float32, tiny.SEQ_LEN)
    context.source = weights
    units = range(len(model.units))
    modules = {n: LibraryUnit(model.units[n], context) for n in units}
    chunk = Chunk(model, ["none"] * len(units), modules, units, context.step)
    one_by_one = replace(ACROSS, max_tokens=1, length_multiple=1, open_trunks=9)
    batches = [tree_batch(tree, CPU) for tree in lay_out(step, one_by_one, 1).microbatches(0)]
    assert {batch.tokens.numel() for batch in batches} == {1}
    with torch.no_grad():
        found = sum(chunk.forward(batch.tokens, batch)[0].item() for batch in batches)
    assert found == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "package"), [("qwen3_5_text", "flash-linear-attention"), ("bamba", "mamba-ssm")]
)
def test_a_kernel_is_priced_where_it_is_installed_and_a_gpu_runs_it(
    hybrid, monkeypatch, kind, package
):
    def costs(model, cuda):
        block = model.units[1].block
        batch = Microbatch(4, tiny.SEQ_LEN, 4, cuda=cuda)
        calls = sum(kernel.calls for kernel in block.kernels(batch))
        return calls, block.footprint(batch, selective=False).stash

    monkeypatch.setattr(cache, "find_spec", lambda name: None)
    plain = hybrid(kind)[1]
    monkeypatch.setattr(cache, "find_spec", lambda name: name)
    installed = hybrid(kind)[1]
    assert plain.missing_kernels == (package,) and not installed.missing_kernels
    assert installed == plain.with_kernels()
    assert costs(installed, cuda=False) == costs(plain, cuda=False)
    assert all(np.less(costs(installed, cuda=True), costs(plain, cuda=True)))


def test_a_level_of_like_lengths_is_one_call(hybrid, request):
    _, model, weights = hybrid("qwen3_5_text")
    shapes = request.getfixturevalue("recurrences")
    on_two_stages(model, weights, branching([11], [10, 9], [8, 7, 8])[1])
    assert shapes == [(1, 10), (2, 10), (6, 8)] * DELTA_LAYERS


def test_unlike_lengths_are_not_padded_to_the_longest(hybrid, request):
    _, model, weights = hybrid("qwen3_5_text")
    shapes = request.getfixturevalue("recurrences")
    batch = branching([11], [3, 3, 40, 38, 4, 20])[1]
    on_two_stages(model, weights, batch)
    padded = sum(rows * length for rows, length in shapes) / DELTA_LAYERS
    assert padded <= (1 + MOST_PADDING) * batch.tokens.numel()
    assert len(shapes) <= 5 * DELTA_LAYERS


def test_with_fla_every_level_is_one_call(hybrid, monkeypatch):
    folder, model, weights = hybrid("qwen3_5_text")
    step, tree = branching([11], [2, 66], [8, 1, 3])
    (rows,) = microbatches(packed_rows(), 2, CPU, (0, 1))
    wanted = as_a_whole(folder, partial(tiny.loss_of_examples, step), tree)
    gpu_packages.as_on_a_gpu(monkeypatch, qwen)
    assert worst_error(on_two_stages(model, weights, tree), wanted)[1] <= TOLERANCE
    probing = 3
    assert {"fla": probing + 3 * DELTA_LAYERS, "causal_conv1d": DELTA_LAYERS} == gpu_packages.CALLS
    gpu_packages.CALLS.clear()
    on_two_stages(model, weights, rows)
    assert gpu_packages.CALLS == {"fla": DELTA_LAYERS, "causal_conv1d": DELTA_LAYERS}


def _forgetting(q, k, v, g, beta, initial_state=None, cu_seqlens=None, **options):
    """As a kernel whose backward for varying lengths gives the first states no gradient."""
    if cu_seqlens is not None:
        initial_state = initial_state.detach() + 0 * initial_state
    options |= {"initial_state": initial_state, "cu_seqlens": cu_seqlens}
    return gpu_packages.chunk_gated_delta_rule(q, k, v, g, beta, **options)


_forgetting.__signature__ = inspect.signature(gpu_packages.chunk_gated_delta_rule)


@pytest.mark.parametrize(
    ("kind", "others"),
    [
        ("qwen3_5_text", {}),
        ("qwen3_5_text", {"torch_chunk_gated_delta_rule": _forgetting}),
        ("bamba", {}),
    ],
    ids=["fla", "a wrong fla", "mamba-ssm"],
)
def test_the_packages_for_gpus_match_across_microbatches(hybrid, monkeypatch, capsys, kind, others):
    folder, model, weights = hybrid(kind)
    step, tree = branching([15], [2, 9], [8, 1, 3])
    wanted = as_a_whole(folder, partial(tiny.loss_of_examples, step), tree)
    batches = [tree_batch(each, CPU, (0, 1)) for each in lay_out(step, ACROSS, 1).microbatches(0)]
    modeling = sys.modules[type(tiny.load(folder)).__module__]
    gpu_packages.as_on_a_gpu(monkeypatch, modeling, **others)
    assert worst_error(on_two_stages(model, weights, *batches), wanted)[1] <= TOLERANCE
    assert len(gpu_packages.CALLS) == 2
    assert ("gradient of the first state" in capsys.readouterr().out) == bool(others)


def test_a_kernel_that_the_self_check_could_not_see_is_refused(hybrid, monkeypatch):
    """On a GPU, a newer library might hand a whole mixer to an unknown kernel."""
    _, model, weights = hybrid("qwen3_5_text")
    monkeypatch.setattr(qwen, "causal_conv1d_forward", lambda conv, x, *args, **options: x)
    with pytest.raises(InputError, match="would run across documents"):
        on_two_stages(model, weights, branching([11], [2, 9])[1])


def _without_parents(of, tree, lengths):
    found = of(tree, lengths)
    return found._replace(parents=np.full_like(found.parents, -1))


def _with_early_exits(of, tree, lengths):
    found = of(tree, lengths)
    return found._replace(exits=np.maximum(found.exits - 1, 0))


def _leaking(of, tree, lengths):
    found = of(tree, lengths)
    return found._replace(parents=found.edges[:-1] - 1)


@pytest.mark.parametrize("user", [convolution, levels])
@pytest.mark.parametrize(
    ("fault", "packs", "shares"),
    [(_leaking, False, False), (_without_parents, True, False), (_with_early_exits, True, True)],
)
def test_the_self_check_catches_a_planted_fault(monkeypatch, user, fault, packs, shares):
    monkeypatch.setattr(user, "Chains", SimpleNamespace(of=partial(fault, chains.Chains.of)))
    verdict = _verdict()
    assert (verdict.packs, not verdict.why_unshared) == (packs, shares)
    assert verdict.why_no_trunks


def test_the_self_check_catches_states_that_pass_no_gradient(monkeypatch):
    monkeypatch.setattr(recurrence, "take", lambda rows, index: rows.detach()[index])
    verdict = _verdict()
    assert verdict.packs_trees and verdict.why_unshared and verdict.why_no_trunks


def _verdict():
    kinds = ["linear_attention", "full_attention"]
    settings = tiny.small_settings("qwen3_5_text", num_hidden_layers=2, layer_types=kinds)
    return self_check(skeleton(settings, "eager"), tiny.SEQ_LEN, None, False)
