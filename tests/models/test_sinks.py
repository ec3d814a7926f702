"""Attention with sinks, by every kernel, against a softmax that has the sink as one more score."""

import sys
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.models.test_tree_attention import random_tree
from trainer.data.sequences import Sequences
from trainer.nn.attention import flash, kernels
from trainer.nn.batch import microbatches, tree_batch

CPU = torch.device("cpu")
FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


class Varlen(torch.autograd.Function):
    """Like FlashAttention, it stashes its result and its logsumexp for the backward."""

    @staticmethod
    def forward(ctx, q, k, v, barred, keeps_a_copy):
        heads = (x.transpose(0, 1)[None].float() for x in (q, k, v))
        out, logsumexp = FORWARD(*heads, attn_mask=barred)
        out = out[0].transpose(0, 1).to(q.dtype)
        ctx.save_for_backward(q, k, v, out.clone() if keeps_a_copy else out, logsumexp, barred)
        return out, logsumexp[0]

    @staticmethod
    def backward(ctx, grad, _):
        *tensors, logsumexp, barred = ctx.saved_tensors
        heads = (x.transpose(0, 1)[None].float().contiguous() for x in (grad, *tensors))
        grads = BACKWARD(*heads, logsumexp, 0.0, False, attn_mask=barred)
        return *(each[0].transpose(0, 1).to(grad.dtype) for each in grads), None, None


def varlen(q, k, v, query_edges, key_edges, left, keeps_a_copy=False):
    runs = zip(pairwise(query_edges.tolist()), pairwise(key_edges.tolist()), strict=True)
    blocks = []
    for (first, end), (first_key, end_key) in runs:
        shift = end_key - first_key - (end - first)
        seen = torch.ones(end - first, end_key - first_key).tril(shift)
        blocks.append(seen if left < 0 else seen.triu(shift - left))
    return Varlen.apply(q, k, v, torch.block_diag(*blocks).log(), keeps_a_copy)


def efficient(q, k, v, bias, keeps_logsumexp, dropout=0.0, is_causal=False):
    """CUDA's kernel takes no grouped heads, and pads its logsumexp to a multiple of 32."""
    assert keeps_logsumexp and q.shape[1] == k.shape[1]
    assert bias is None or (bias.shape[:2] == q.shape[:2] and bias.stride(2) % 16 == 0)
    out, logsumexp = FORWARD(q, k, v, dropout, is_causal, attn_mask=bias)
    return out, F.pad(logsumexp, (0, -q.shape[2] % 32)), torch.tensor(0), torch.tensor(0)


def efficient_backward(grad, q, k, v, bias, out, sums, seed, offset, dropout, mask, causal=False):
    sums = sums[..., : q.shape[2]]
    return *BACKWARD(grad, q, k, v, out, sums, dropout, causal, attn_mask=bias), None


@pytest.fixture
def as_on_cuda(monkeypatch):
    """Returns a function that installs the kernels, and gives the list of those that are called."""
    calls = []

    def varlen_attn(q, k, v, rows, columns, *_, window_size, return_aux=None, enable_gqa):
        calls.append(2)
        out, logsumexp = varlen(q, k, v, rows, columns, window_size[0])
        return (out, logsumexp) if return_aux and return_aux.lse else out

    def install(third_keeps_a_copy=None):
        def third(q, k, v, *, window_size=(-1, -1), return_attn_probs=False, **options):
            calls.append(3)
            edges = options["cu_seqlens_q"], options["cu_seqlens_k"]
            results = varlen(q, k, v, *edges, window_size[0], third_keeps_a_copy)
            return results if return_attn_probs else results[0]

        if third_keeps_a_copy is not None:
            package = SimpleNamespace(flash_attn_varlen_func=third)
            monkeypatch.setitem(sys.modules, "flash_attn_interface", package)
        monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda _: True))
        monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda _: False))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
        monkeypatch.setattr(kernels, "varlen_attn", varlen_attn)
        return calls

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_efficient_attention", efficient, "CPU")
        library.impl("_scaled_dot_product_efficient_attention_backward", efficient_backward, "CPU")
        yield install
    flash.choose.cache_clear()
    kernels.varlen_serves_chains.cache_clear()
    kernels.varlen_serves_sinks.cache_clear()


def batches(device):
    """Whole rows, packed rows, and trees."""
    for lengths in [40], [24, 1, 15]:
        positions = np.tile(np.concatenate([*map(np.arange, lengths)]), (2, 1))
        yield microbatches(Sequences(positions, positions, positions), 2, device)[0]
    yield from (tree_batch(random_tree(seed), device) for seed in (1, 2))


def paths_of(batch):
    """Each document's tokens, and how many of them an earlier document has."""
    if batch.tree is None:
        starts = np.flatnonzero(batch.positions.cpu() == 0).tolist()
        return [(torch.arange(*run), 0) for run in pairwise([*starts, batch.tokens.numel()])]
    paths = (torch.cat([torch.arange(*run) for run in path]) for path in batch.tree.paths)
    return zip(paths, batch.tree.depths, strict=True)


def one_by_one(q, k, v, batch, window, sinks):
    results = []
    for index, depth in paths_of(batch):
        queries, keys, values = (x.flatten(0, 1)[index].transpose(0, 1) for x in (q, k, v))
        keys, values = (x.repeat_interleave(2, 0) for x in (keys, values))
        seen = torch.ones(len(index), len(index)).tril().triu(1 - (window or len(index)))
        scores = queries @ keys.mT / q.shape[-1] ** 0.5 + seen.log()
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(index), 1)], 2)
        results.append((scores.softmax(2)[..., :-1] @ values).transpose(0, 1)[depth:].flatten(1))
    return results


def results(attend, batch, window, dtype):
    generator = torch.Generator().manual_seed(0)
    drawn = torch.randn(*batch.tokens.shape, 12, 8, generator=generator).bfloat16()
    *inputs, grad = drawn.to(batch.tokens.device, dtype).split([4, 2, 2, 4], 2)
    sinks = torch.tensor([-2.0, 0.5, 2.0, 5.0], device=grad.device, requires_grad=True)
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = torch.cat(attend(*inputs, batch, window, sinks=sinks))
    assert out.isfinite().all()
    real = batch.tree.edges[-1] if batch.tree else len(out)
    grads = torch.autograd.grad(out[:real], [*inputs, sinks], grad.flatten(2).flatten(0, 1)[:real])
    return [each.float().cpu() for each in (out[:real], *grads)]


def assert_right(window, dtype, device=CPU):
    tolerance = 1e-5 if dtype == torch.float32 else 0.015
    for batch, on_cpu in zip(batches(device), batches(CPU), strict=True):
        wanted = results(one_by_one, on_cpu, window, torch.float32)
        for ours, right in zip(results(kernels.fused, batch, window, dtype), wanted, strict=True):
            assert (ours - right).norm() <= tolerance * right.norm()


@pytest.mark.parametrize("window", [None, 7])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("on_cuda", [False, True])
def test_rows_and_trees_match_their_documents(as_on_cuda, on_cuda, dtype, window):
    calls = as_on_cuda() if on_cuda else []
    assert_right(window, dtype)
    assert bool(calls) == (on_cuda and dtype == torch.bfloat16)


@pytest.mark.parametrize(("keeps_a_copy", "chosen"), [(False, 3), (True, 2)])
def test_a_newer_kernel_serves_only_if_it_stashes_its_result(
    as_on_cuda, capsys, keeps_a_copy, chosen
):
    calls = as_on_cuda(keeps_a_copy)
    assert_right(None, torch.bfloat16)
    assert calls[-1] == chosen
    assert ("with sinks, because its gradient" in capsys.readouterr().out) == keeps_a_copy


@pytest.mark.parametrize("window", [None, 7])
def test_no_more_is_stashed_than_a_value_for_each_query_and_head(window):
    def stashed_bytes(batch, **options):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        q, k, v = (torch.randn(*batch.tokens.shape, n, 8, requires_grad=True) for n in (4, 2, 2))
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            kernels.fused(q, k, v, batch, window, **options)
        return sum(storage.nbytes() for storage in storages.values())

    for batch in list(batches(CPU))[:2]:
        more = stashed_bytes(batch, sinks=torch.zeros(4)) - stashed_bytes(batch)
        assert 0 < more <= batch.tokens.numel() * 4 * 4


@pytest.mark.cuda
@pytest.mark.parametrize("window", [None, 7])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_on_a_gpu(dtype, window):
    assert_right(window, dtype, torch.device("cuda", 0))
