"""What a machine without a GPU lacks for a step on fake CUDA tensors.

Each kernel here allocates and keeps what the CUDA kernel does, where a CPU build of torch would
take the operation apart and so use more memory.
"""

import itertools
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.attention.varlen
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensor

DEVICE = torch.device("cuda", 0)


def _on_device(*tensors):
    assert all(tensor.device == DEVICE for tensor in tensors), "A kernel was given a CPU tensor."


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        _on_device(x, weight)
        ctx.save_for_backward(x, weight, x.new_empty(x.shape[:-1], dtype=torch.float32))
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx, grad):
        x, weight, _ = ctx.saved_tensors
        return torch.empty_like(x), torch.empty_like(weight) if weight.requires_grad else None


class _Silu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx, grad):
        return torch.empty_like(grad)


class _Attention(torch.autograd.Function):
    """Flash attention, on tensors whose last two dimensions are heads and their features."""

    @staticmethod
    def forward(ctx, q, k, v, mask):
        _on_device(q, k, v)
        out = q.new_empty(q.shape)
        ctx.save_for_backward(q, k, v, out, q.new_empty(q.shape[:-1], dtype=torch.float32), mask)
        return out

    @staticmethod
    def backward(ctx, grad):
        q, k, v, _, sums, _mask = ctx.saved_tensors
        grads = tuple(x.new_empty(x.shape) for x in (q, k, v))
        # The kernel adds the queries' gradient up in fp32, and repeats grouped heads' gradients.
        scratch = [torch.empty_like(sums), torch.empty_like(q, dtype=torch.float32)]
        if k.shape[-2] != q.shape[-2]:
            scratch += [k.new_empty(*k.shape[:-2], *q.shape[-2:]) for _ in range(2)]
        return *grads, None


def _sdpa(q, k, v, attn_mask=None, is_causal=False, enable_gqa=False):
    flash = attn_mask is None and q.dtype == torch.bfloat16
    if enable_gqa and k.shape[1] != q.shape[1] and not flash:
        return _SCORE_STORING_SDPA(q, k, v, attn_mask, is_causal=is_causal, enable_gqa=True)
    _on_device(*([] if attn_mask is None else [attn_mask]))
    return _Attention.apply(*(x.transpose(1, 2) for x in (q, k, v)), attn_mask).transpose(1, 2)


def _varlen(
    q, k, v, query_edges, key_edges, longest_query, longest_key, *, window_size, return_aux=None
):
    """It has the arguments of torch 2.11, the oldest that Stagewise allows."""
    _on_device(query_edges, key_edges)
    assert q.dtype == torch.bfloat16 and query_edges.dtype == torch.int32
    out = _Attention.apply(q, k, v, None)
    return (out, q.new_empty(q.shape[1], len(q), dtype=torch.float32)) if return_aux else out


_SCORE_STORING_SDPA = F.scaled_dot_product_attention


class _DeltaRule(torch.autograd.Function):
    """The tensors of `chunk_gated_delta_rule` in flash-linear-attention 0.6.2."""

    @staticmethod
    def forward(ctx, q, k, v, g, beta, first, count, chunks):
        _on_device(q, k, v, g, beta)
        inputs = [x.contiguous() for x in (q, k, v, g, beta)]
        q, k, g = (torch.empty_like(x) for x in (inputs[0], inputs[1], inputs[3]))
        inverses = v.new_empty(*v.shape[:3], 64)
        ctx.save_for_backward(q, k, inputs[2], g, inputs[4], inverses, first)
        ctx.states = chunks, v.shape[2], k.shape[3], v.shape[3]
        _scratch = [v.new_empty(shape) for shape in (v.shape, v.shape, v.shape, ctx.states)]
        return v.new_empty(v.shape), g.new_empty(count, *ctx.states[1:])

    @staticmethod
    def backward(ctx, grad, grad_last):
        *inputs, _, first = ctx.saved_tensors
        # It works the states out again, and has the gradients of q and k for each head of v.
        _scratch = [grad.new_empty(shape) for shape in [grad.shape] * 8 + [ctx.states] * 2]
        grads = (None if x is None else torch.empty_like(x) for x in (*inputs, first))
        return *grads, None, None


def chunk_gated_delta_rule(
    q, k, v, g, beta, initial_state=None, cu_seqlens=None, chunk_indices=None, **others
):
    if cu_seqlens is None:
        sizes = len(q), len(q) * -(-q.shape[1] // 64)
    else:
        _on_device(cu_seqlens, chunk_indices)
        sizes = len(cu_seqlens) - 1, len(chunk_indices)
    return _DeltaRule.apply(q, k, v, g, beta, initial_state, *sizes)


@contextmanager
def with_fla():
    """Its probe runs in the first step, in which Triton's tuning makes the host wait anyway."""
    from transformers.models.qwen3_5 import modeling_qwen3_5

    from tests.transformers_backend import gpu_packages
    from trainer.backends.transformers.mixing import fla

    with pytest.MonkeyPatch.context() as monkeypatch:
        gpu_packages.install(
            monkeypatch,
            modeling_qwen3_5,
            torch_chunk_gated_delta_rule=chunk_gated_delta_rule,
            causal_conv1d_fn=None,
        )
        monkeypatch.setattr(fla, "mismatch", lambda *args: None)
        yield


class _Event:
    clock = itertools.count()

    def __init__(self, enable_timing=False):
        self.time = None

    def record(self):
        self.time = next(self.clock)

    def query(self):
        return True

    def synchronize(self):
        torch.cuda.synchronize()

    def elapsed_time(self, later):
        return float(later.time - self.time)


class _Generator(torch.Generator):
    """Fake tensors draw nothing, so one on the CPU serves."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls, "cpu")


def _embedding_bag(places, rows, *, mode, per_sample_weights):
    _on_device(places, rows)
    return rows.new_empty(len(places), rows.shape[1])


def install():
    """Call this before the product is imported."""
    torch.nn.attention.varlen.varlen_attn = _varlen
    F.rms_norm = lambda x, shape, weight, eps: _RmsNorm.apply(x, weight)
    F.scaled_dot_product_attention = _sdpa
    silu = F.silu
    F.silu = lambda x, **options: _Silu.apply(x) if x.requires_grad else silu(x, **options)
    F.embedding_bag = _embedding_bag
    dist.ProcessGroupNCCL = SimpleNamespace(
        Options=lambda: SimpleNamespace(config=SimpleNamespace())
    )
    new_group = dist.new_group
    dist.new_group = lambda ranks=None, pg_options=None: new_group(ranks)
    torch.Generator = _Generator
    torch.cuda.Event = _Event
    torch.cuda.synchronize = lambda device=None: torch.empty((), device=DEVICE).item()
    torch.cuda.set_device = torch.cuda.reset_peak_memory_stats = lambda device: None
    torch.cuda.max_memory_allocated = torch.cuda.max_memory_reserved = lambda device: 0
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    torch.Tensor.pin_memory = lambda tensor: tensor
    FakeTensor.tolist = _to_list
    dist.get_backend = lambda group=None: "nccl"
    torch.autograd.set_multithreading_enabled(False)


def _to_list(tensor):
    if tensor.is_cuda:
        torch.cuda.synchronize()
    return np.ones(tensor.shape).tolist()
