"""The choice among the installed versions of FlashAttention."""

import sys
from itertools import pairwise
from types import ModuleType
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from trainer.data.sequences import Sequences
from trainer.nn.attention import flash, kernels
from trainer.nn.batch import microbatches

CPU = torch.device("cpu")
MODULES = {4: "flash_attn.cute", 3: "flash_attn_interface"}


def documents_attention(q, k, v, edges, left):
    results = []
    for start, stop in pairwise(edges.tolist()):
        mask = torch.ones(stop - start, stop - start, dtype=torch.bool).tril()
        mask = mask if left < 0 else mask.triu(-left)
        heads = (x[None, start:stop].transpose(1, 2).float() for x in (q, k, v))
        out = F.scaled_dot_product_attention(*heads, mask, enable_gqa=True)
        results.append(out[0].transpose(0, 1).to(q.dtype))
    return torch.cat(results)


def package(version, flaw, calls):
    """Version 4 also returns the log-sums."""

    def flash_attn_varlen_func(q, k, v, *, cu_seqlens_q, causal, window_size=(-1, -1), **others):
        assert causal and set(others) == {"cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"}
        left = -1 if flaw == "ignores the window" else window_size[0]
        if flaw == "refuses" or (flaw == "needs a window" and left < 0):
            raise ValueError("too many values to unpack\nand more")
        if (flaw == "only size 128" and q.shape[2] != 128) or (
            flaw == "only ungrouped" and q.shape != k.shape
        ):
            raise NotImplementedError("no such heads")
        if flaw == "wrong backward":
            k = k * 2 - k.detach()
        calls.append(version)
        out = documents_attention(q, k, v, cu_seqlens_q, left)
        return (out, None) if version == 4 else out

    module = ModuleType(MODULES[version])
    module.flash_attn_varlen_func = flash_attn_varlen_func
    return module


@pytest.fixture
def gpu(monkeypatch):
    """Installs versions with their flaws, and returns the list of the versions that are called."""

    def install(capability, flaws):
        calls = []

        def varlen_attn(q, k, v, edges, *_, window_size, enable_gqa):
            calls.append(2)
            return documents_attention(q, k, v, edges, window_size[0])

        for version, name in MODULES.items():
            module = package(version, flaws[version], calls) if version in flaws else None
            monkeypatch.setitem(sys.modules, name, module)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (capability, 0))
        monkeypatch.setattr(kernels, "varlen_attn", varlen_attn)
        return calls

    flash.choose.cache_clear()
    yield install
    flash.choose.cache_clear()


def attend(window, lengths=(24, 16)):
    """Attend as on a GPU, and compare with plain products."""
    positions = np.concatenate([np.arange(length) for length in lengths])[None]
    (batch,) = microbatches(Sequences(positions, positions, positions), 1, CPU)
    generator = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(1, 40, 4, 16, generator=generator).bfloat16().split([2, 1, 1], 2)
    with patch.object(torch.Tensor, "is_cuda", property(lambda _: True)), torch.no_grad():
        found = torch.cat(kernels.fused(q, k, v, batch, window))
    wanted = kernels.unfused(q.float(), k.float(), v.float(), batch, window)
    torch.testing.assert_close(found.float(), wanted, atol=0.02, rtol=0.02)


@pytest.mark.parametrize(
    ("capability", "flaws", "window", "chosen", "reason"),
    [
        (9, {4: None, 3: None}, 5, 4, None),
        (9, {3: None}, None, 3, None),
        (9, {}, 5, 2, None),
        (10, {3: None}, None, 2, None),
        (8, {4: None, 3: None}, None, 2, None),
        (9, {4: "refuses", 3: None}, None, 3, "with ValueError: too many values to unpack."),
        (9, {3: "ignores the window"}, 5, 2, "under a sliding window, because its output has"),
        (9, {3: "ignores the window"}, None, 3, None),
        (9, {3: "needs a window"}, None, 2, "FlashAttention-3 is not used"),
        (10, {4: "only size 128"}, None, 2, "for heads of size 16, because"),
        (10, {4: "only ungrouped"}, None, 2, "no such heads"),
        (10, {4: "wrong backward"}, None, 2, "gradient of the keys has a relative error of 1"),
    ],
)
def test_the_newest_kernel_that_serves_the_call_is_used(
    gpu, capsys, capability, flaws, window, chosen, reason
):
    calls = gpu(capability, flaws)
    attend(window)
    attend(window)
    assert calls[-2:] == [chosen] * 2
    notices = capsys.readouterr().out.splitlines()
    assert [reason in notice for notice in notices] == ([True] if reason else [])


def test_a_package_whose_import_fails_is_named(gpu, monkeypatch, tmp_path):
    gpu(9, {})
    (tmp_path / "flash_attn_interface.py").write_text("import its_compiled_part")
    monkeypatch.delitem(sys.modules, "flash_attn_interface")
    monkeypatch.syspath_prepend(tmp_path)
    (reason,) = flash.choose(CPU, flash.Heads(2, 1, 16, False)).passed_over
    assert reason.startswith("FlashAttention-3") and "its_compiled_part" in reason


@pytest.mark.parametrize("version", MODULES)
def test_a_newer_kernel_serves_no_other_attention(gpu, version):
    calls = gpu(9, {version: None})
    attend(None)
    assert calls[-1] == version and torch.nn.attention.current_flash_attention_impl() is None
    calls.clear()
    attend(None, lengths=[40])
    assert not calls


@pytest.mark.cuda
@pytest.mark.parametrize("window", [None, 100])
def test_on_a_gpu_the_chosen_kernel_is_right_and_leaves_dropout_working(window):
    device = torch.device("cuda", 0)
    positions = np.arange(512)[None] % 200
    (batch,) = microbatches(Sequences(positions, positions, positions), 1, device)
    q, k, v = torch.randn(1, 512, 8, 64, device=device).bfloat16().split([4, 2, 2], 2)
    found = torch.cat(kernels.fused(q, k, v, batch, window))
    wanted = kernels.unfused(q.float(), k.float(), v.float(), batch, window)
    torch.testing.assert_close(found.float(), wanted, atol=0.02, rtol=0.02)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        F.scaled_dot_product_attention(*[q.transpose(1, 2)] * 3, dropout_p=0.1, is_causal=True)
