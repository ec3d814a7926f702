"""Stand-ins for flash-linear-attention, causal-conv1d and mamba-ssm, which need a GPU.

They have the packages' signatures and limits, and compute token by token. The library's own wrapper
is put around each, as it would be at import.
"""

import inspect
import sys
from collections import Counter
from itertools import pairwise
from types import ModuleType

import torch
import torch.nn.functional as F
from transformers.integrations import hub_kernels

CALLS = Counter()


def _delta_steps(q, k, v, g, beta, state):
    outputs = []
    for t in range(q.shape[1]):
        state = state * g[:, t].exp().view(*state.shape[:2], -1, 1)
        error = v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state)
        state = state + torch.einsum("bhk,bhv->bhkv", k[:, t], error * beta[:, t, :, None])
        outputs.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state))
    return torch.stack(outputs, 1), state


def chunk_gated_delta_rule(
    q,
    k,
    v,
    g,
    beta,
    scale=None,
    initial_state=None,
    output_final_state=False,
    use_qk_l2norm_in_kernel=False,
    use_beta_sigmoid_in_kernel=False,
    allow_neg_eigval=False,
    state_v_first=False,
    cu_seqlens=None,
    cu_seqlens_cpu=None,
    chunk_indices=None,
    cp_context=None,
    **kwargs,
):
    CALLS["fla"] += 1
    dtype = q.dtype
    q, k, v, g, beta = (x.float() for x in (q, k, v, g, beta))
    if use_qk_l2norm_in_kernel:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // k.shape[2], 2) for x in (q, k))
    inputs = q * (scale or k.shape[3] ** -0.5), k, v, g, beta
    count = len(q) if cu_seqlens is None else len(cu_seqlens) - 1
    shape = count, v.shape[2], k.shape[3], v.shape[3]
    first = torch.zeros(shape) if initial_state is None else initial_state
    assert first.shape == shape and first.dtype == torch.float32
    if cu_seqlens is None:
        out, last = _delta_steps(*inputs, first)
    else:
        runs = list(pairwise(cu_seqlens.tolist()))
        assert len(q) == 1 and cu_seqlens.dtype == torch.int64 and runs[-1][1] == q.shape[1]
        # Without these two, the real one makes the host wait.
        chunks = [[n, i] for n, run in enumerate(runs) for i in range(len(range(*run, 64)))]
        assert cu_seqlens_cpu.equal(cu_seqlens) and chunk_indices.tolist() == chunks
        results = [
            _delta_steps(*(x[:, start:stop] for x in inputs), state)
            for (start, stop), state in zip(runs, first.split(1), strict=True)
        ]
        out = torch.cat([each for each, _ in results], 1)
        last = torch.cat([each for _, each in results])
    return out.to(dtype), last if output_final_state else None


def causal_conv1d_fn(
    x,
    weight,
    bias=None,
    seq_idx=None,
    initial_states=None,
    return_final_states=False,
    final_states_out=None,
    activation=None,
):
    CALLS["causal_conv1d"] += 1
    assert activation in (None, "silu") and seq_idx is None and initial_states is None
    assert x.stride(1) == 1 or x.stride(2) == 1, "The real one would copy it."
    windows = F.pad(x, (weight.shape[1] - 1, 0)).unfold(2, weight.shape[1], 1)
    y = (windows * weight[:, None]).sum(3) + (0 if bias is None else bias[:, None])
    return F.silu(y) if activation else y


def mamba_chunk_scan_combined(
    x,
    dt,
    A,
    B,
    C,
    chunk_size,
    D=None,
    z=None,
    dt_bias=None,
    initial_states=None,
    seq_idx=None,
    cu_seqlens=None,
    dt_softplus=False,
    dt_limit=(0.0, float("inf")),
    return_final_states=False,
    return_varlen_states=False,
):
    CALLS["mamba_ssm"] += 1
    assert chunk_size.bit_count() == 1, "Triton needs a power of two, and compiles for each."
    dt = dt if dt_bias is None else dt + dt_bias
    dt = (F.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)[..., None, None]
    B, C = (each.repeat_interleave(x.shape[2] // B.shape[2], 2) for each in (B, C))
    state = 0 if initial_states is None else initial_states
    outputs = []
    for t in range(x.shape[1]):
        written = x[:, t, :, :, None] * B[:, t, :, None] * dt[:, t]
        state = state * (dt[:, t] * A[:, None, None]).exp() + written
        outputs.append(torch.einsum("bhpn,bhn->bhp", state, C[:, t]) + D[:, None] * x[:, t])
    out = torch.stack(outputs, 1)
    return (out, state) if return_final_states else out


def mamba_split_conv1d_scan_combined(zxbcdt, *args, **kwargs):
    raise AssertionError("The kernel for a whole mixer would run across documents.")


# By the library's name: the package, the path within it, and the function.
_FUNCTIONS = {
    "torch_chunk_gated_delta_rule": ("fla", ".ops.gated_delta_rule", chunk_gated_delta_rule),
    "causal_conv1d_fn": ("causal_conv1d", "", causal_conv1d_fn),
    "mamba2_chunk_scan": ("mamba_ssm", ".ops.triton.ssd_combined", mamba_chunk_scan_combined),
    "mamba2_split_conv1d_scan_combined": (
        "mamba_ssm",
        ".ops.triton.ssd_combined",
        mamba_split_conv1d_scan_combined,
    ),
}


def install(monkeypatch, modeling, **others):
    """Make a module of the library find the packages. `others` replace their functions,
    and None leaves one out.
    """
    for name, (package, path, function) in _FUNCTIONS.items():
        if hasattr(modeling, name) and others.get(name, function):
            for module in package, package + path:
                monkeypatch.setitem(sys.modules, module, ModuleType(module))
            setattr(sys.modules[package + path], function.__name__, others.get(name, function))
            monkeypatch.setitem(hub_kernels._PACKAGE_SUPPORTED_DEVICES, package, ("cpu", "cuda"))
            with monkeypatch.context() as plain:
                plain.setattr(hub_kernels, "use_kernel_forward_from_hub", lambda _: lambda f: f)
                wrap = hub_kernels.use_kernel_func_from_hub_with_fallback(
                    function.__name__, package
                )
            monkeypatch.setattr(modeling, name, wrap(inspect.unwrap(getattr(modeling, name))))


def as_on_a_gpu(monkeypatch, modeling, **others):
    install(monkeypatch, modeling, **others)
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda _: True))
    monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda _: False))
    CALLS.clear()
