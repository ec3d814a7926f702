"""Every way of attending over a tree gives what its documents give one by one."""

import gc
import weakref
from contextlib import ExitStack
from itertools import pairwise
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.data.trees import random_sequences
from trainer.data.documents import Document, Example
from trainer.data.tree.batching import Batching
from trainer.data.tree.step import lay_out
from trainer.nn.attention import blocks, flash, kernels, paths
from trainer.nn.attention.keys import exchange_past
from trainer.nn.batch import tree_batch
from trainer.nn.step import StepContext
from trainer.parallel.stopwatch import Stopwatch

CPU = torch.device("cpu")
SDPA = F.scaled_dot_product_attention


def plain(q, k, v, window, shift=0):
    mask = torch.ones(len(q), len(k), dtype=torch.bool).tril(shift)
    mask = mask.triu(shift + 1 - window) if window else mask
    heads = (x.float().transpose(0, 1)[None] for x in (q, k, v))
    return SDPA(*heads, mask, enable_gqa=True)[0].transpose(0, 1)


class Varlen(torch.autograd.Function):
    """A stand-in for `varlen_attn`, which stashes its inputs as that does."""

    @staticmethod
    def compute(q, k, v, query_edges, key_edges, window, from_lower_right):
        results = []
        for rows, columns in zip(pairwise(query_edges), pairwise(key_edges), strict=True):
            own = q[slice(*rows)], k[slice(*columns)], v[slice(*columns)]
            results.append(plain(*own, window, (len(own[1]) - len(own[0])) * from_lower_right))
        return torch.cat(results).to(q.dtype)

    @staticmethod
    def forward(ctx, q, k, v, *options):
        ctx.options = options
        ctx.save_for_backward(q, k, v)
        return Varlen.compute(q, k, v, *options)

    @staticmethod
    @torch.enable_grad()
    def backward(ctx, grad):
        inputs = [x.detach().requires_grad_() for x in ctx.saved_tensors]
        grads = torch.autograd.grad(Varlen.compute(*inputs, *ctx.options), inputs, grad)
        return *grads, *(None for _ in ctx.options)


def varlen_stand_in(from_lower_right=True):
    def varlen_attn(q, k, v, rows, columns, most_rows, most_columns, *, window_size, **_):
        assert q.dtype == torch.bfloat16 and rows.dtype == columns.dtype == torch.int32
        assert (most_rows, most_columns) == (rows.diff().max(), columns.diff().max())
        assert (len(q), len(k), window_size[1]) == (rows[-1], columns[-1], 0)
        edges = rows.tolist(), columns.tolist()
        return Varlen.apply(q, k, v, *edges, window_size[0] + 1, from_lower_right)

    return varlen_attn


@pytest.fixture
def as_on_cuda(monkeypatch):
    """Installs a `varlen_attn`, and returns the number of keys in each later call of a kernel."""
    with ExitStack() as stack:

        def install(from_lower_right=True):
            varlen = varlen_stand_in(from_lower_right)
            calls = {"varlen": [], "sdpa": []}

            def counted_varlen(q, k, *args, **options):
                calls["varlen"].append(len(k))
                return varlen(q, k, *args, **options)

            def counted_sdpa(q, k, *args, **options):
                assert q.shape[1] == k.shape[1], "CUDA would store scores."
                calls["sdpa"].append(k.shape[2])
                return SDPA(q, k, *args, **options)

            stack.enter_context(patch.object(torch.Tensor, "is_cuda", property(lambda _: True)))
            stack.enter_context(patch.object(torch.Tensor, "is_cpu", property(lambda _: False)))
            stack.enter_context(patch("torch.cuda.get_device_capability", lambda _: (8, 0)))
            # A test patches these again, and only one `monkeypatch` undoes both in order.
            monkeypatch.setattr(kernels, "varlen_attn", counted_varlen)
            monkeypatch.setattr(F, "scaled_dot_product_attention", counted_sdpa)
            for cached in flash.choose, kernels.varlen_serves_chains:
                cached.cache_clear()
                stack.callback(cached.cache_clear)
            kernels.varlen_serves_chains(CPU)
            for each in calls.values():
                each.clear()
            return calls

        yield install


def random_tree(seed, share=True):
    batching = Batching(1, length_multiple=16, share_prefixes=share, min_shared=1 + seed % 8)
    return lay_out(random_sequences(seed, 5), batching, 1).microbatches(0)[0]


def bushy_tree(prompt=200, answers=40):
    rng = np.random.default_rng(0)
    shared = rng.integers(1, 99, prompt)
    tokens = [np.append(shared, [n, *rng.integers(1, 99, 3)]) for n in range(answers)]
    example = Example.of([Document(each, each >= 0) for each in tokens])
    return lay_out([[example]], Batching(1, length_multiple=16), 1).microbatches(0)[0]


def fused(*args):
    return torch.cat(kernels.fused(*args))


def results(attend, tree, window, dtype=torch.float32, device=CPU):
    """The output and the three gradients, at the tokens that do not only round up."""
    generator = torch.Generator().manual_seed(0)
    drawn = torch.randn(1, len(tree), 12, 8, generator=generator).bfloat16().to(device, dtype)
    *inputs, grad = drawn.split([4, 2, 2, 4], 2)
    inputs = [x.detach().requires_grad_() for x in inputs]
    real = tree.edges[-1]
    out = attend(*inputs, tree_batch(tree, device), window)
    grads = torch.autograd.grad(out[:real], inputs, grad[0, :real].flatten(1))
    assert out.isfinite().all()
    return [each.float().cpu() for each in (out[:real], *grads)]


def one_by_one(q, k, v, batch, window):
    chains = []
    for path, depth in zip(batch.tree.paths, batch.tree.depths, strict=True):
        index = torch.cat([torch.arange(*run) for run in path])
        chains.append(plain(q[0, index], k[0, index], v[0, index], window)[depth:])
    return torch.cat(chains).flatten(1)


def assert_right(attend, tree, window, dtype=torch.float32, device=CPU):
    tolerance = 1e-5 if dtype == torch.float32 else 0.01
    found = results(attend, tree, window, dtype, device)
    for ours, right in zip(found, results(one_by_one, tree, window), strict=True):
        assert (ours - right).norm() <= tolerance * right.norm()


@pytest.mark.parametrize("window", [None, 2, 7, 30])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("on_cuda", [False, True])
def test_random_trees_match_their_documents(monkeypatch, as_on_cuda, on_cuda, dtype, window):
    monkeypatch.setattr(blocks, "_TILE", 2)
    monkeypatch.setitem(paths.MASKED_QUERIES, "cpu", 24)
    if on_cuda:
        as_on_cuda()
    for seed in range(5):
        assert_right(fused, random_tree(seed, share=seed > 0), window, dtype)


def step_gradient(seed, batching, window, dtype, device):
    """The gradient of a table that has q, k and v for each position and kind of token."""
    generator = torch.Generator().manual_seed(0)
    table = torch.randn(48, 4, 12, 8, generator=generator).bfloat16().float().to(device)
    table.requires_grad_()
    step = StepContext(Stopwatch(CPU))
    roots = []
    for tree in lay_out(random_sequences(seed, 3), batching, 1).microbatches(0):
        batch = tree_batch(tree, device)
        q, k, v, grad = table[batch.positions, batch.tokens % 4].split([4, 2, 2, 4], 2)
        q, k, v = (x.to(dtype) for x in (q, k, v))
        out = fused(q, k, v, batch, window, exchange_past(step, batch, "layer", k, v))
        loss = (out * grad[0].flatten(1)).sum(1) @ torch.tensor(tree.weights).float().to(device)
        roots.append([loss, *step.collect().losses])
    for own in reversed(roots):
        torch.autograd.backward(own)
    return table.grad


def assert_right_across_microbatches(seed, window, dtype, device=CPU):
    sliced = Batching(1, 12, length_multiple=4, min_shared=2, open_trunks=4, slices=True)
    found = step_gradient(seed, sliced, window, dtype, device)
    right = step_gradient(seed, Batching(1, share_prefixes=False), window, torch.float32, device)
    assert (found - right).norm() <= (1e-5 if dtype == torch.float32 else 0.01) * right.norm()


@pytest.mark.parametrize("window", [None, 7])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_kernels_of_cuda_read_borrowed_keys(monkeypatch, as_on_cuda, dtype, window):
    monkeypatch.setitem(paths.MASKED_QUERIES, "cpu", 8)
    calls = as_on_cuda()
    for seed in range(3):
        assert_right_across_microbatches(seed, window, dtype)
    assert bool(calls["varlen"]) == (dtype == torch.bfloat16)


@pytest.mark.parametrize("window", [None, 7])
def test_plain_products_match_too(window):
    for seed in range(3):
        assert_right(kernels.unfused, random_tree(seed, share=seed > 0), window)


@pytest.mark.parametrize(("window", "count"), [(None, 6), (20, 1)])
def test_a_call_takes_many_chains_and_a_bounded_number_of_keys(as_on_cuda, window, count):
    calls = as_on_cuda()
    tree = bushy_tree()
    assert_right(fused, tree, window, torch.bfloat16)
    assert len(calls["varlen"]) == count and not calls["sdpa"]
    assert max(calls["varlen"]) <= paths.GATHERED_KEYS_PER_TOKEN * len(tree)


def test_a_kernel_that_aligns_at_the_upper_left_is_not_used(as_on_cuda, capsys):
    calls = as_on_cuda(from_lower_right=False)
    assert "varlen_attn is not used for shared prefixes" in capsys.readouterr().out
    assert_right(fused, bushy_tree(), None, torch.bfloat16)
    assert calls["sdpa"] and not calls["varlen"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_gathered_keys_and_no_masks_are_stashed(as_on_cuda, monkeypatch, dtype):
    as_on_cuda()
    storages = []

    def watched(kernel):
        def call(q, k, v, third, *args, **options):
            copies = [k, v, third] if third.is_floating_point() else [k, v]
            storages.extend(weakref.ref(each.untyped_storage()) for each in copies)
            return kernel(q, k, v, third, *args, **options)

        return call

    monkeypatch.setattr(kernels, "varlen_attn", watched(kernels.varlen_attn))
    monkeypatch.setattr(F, "scaled_dot_product_attention", watched(SDPA))

    def attend(*args):
        gc.disable()
        out = fused(*args)
        alive = [storage for storage in storages if storage() is not None]
        gc.enable()
        assert storages and not alive
        return out

    assert_right(attend, bushy_tree(), None, dtype)


@pytest.mark.cuda
@pytest.mark.parametrize("window", [None, 100])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_on_a_gpu(dtype, window):
    device = torch.device("cuda", 0)
    assert kernels.varlen_serves_chains(device)
    for tree in random_tree(1), bushy_tree(prompt=1500):
        assert_right(fused, tree, window, dtype, device)
    assert_right_across_microbatches(0, window and 7, dtype, device)
