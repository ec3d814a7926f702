"""The choice among the installed versions of FlashAttention."""

import sys
from types import ModuleType

import pytest
import torch

from trainer.nn import attention_kernels

MODULES = {"FA4": "flash_attn.cute.interface", "FA3": "flash_attn_interface"}


@pytest.mark.parametrize(
    ("generation", "installed", "chosen"),
    [
        (9, {"FA4": "sound", "FA3": "sound"}, "FA4"),
        (9, {"FA3": "sound"}, "FA3"),
        (9, {"FA4": "refuses", "FA3": "sound"}, "FA3"),
        (9, {"FA4": "ignores the window", "FA3": "refuses"}, None),
        (9, {}, None),
        (10, {"FA3": "sound"}, None),
        (8, {"FA4": "sound", "FA3": "sound"}, None),
    ],
)
def test_the_newest_kernel_that_works_is_used(monkeypatch, generation, installed, chosen):
    active, sound = [], attention_kernels.fused

    def kernel(q, k, v, batch, window):
        if installed[active[-1]] == "refuses":
            raise NotImplementedError
        return sound(q, k, v, batch, window if installed[active[-1]] == "sound" else None)

    for name, module in MODULES.items():
        monkeypatch.setitem(sys.modules, module, ModuleType(module) if name in installed else None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (generation, 0))
    monkeypatch.setattr(torch.nn.attention, "activate_flash_attention_impl", active.append)
    monkeypatch.setattr(torch.nn.attention, "restore_flash_attention_impl", active.clear)
    monkeypatch.setattr(attention_kernels, "fused", kernel)
    attention_kernels.use_newest_kernel(torch.device("cpu"))
    assert active == [chosen] * bool(chosen)


def test_a_head_size_that_the_newer_kernel_refuses_goes_back_to_the_older(monkeypatch):
    active, sound = ["FA4"], attention_kernels.fused

    def kernel(q, *rest):
        return sound(q, *rest) if q.shape[-1] < 256 else 1 / 0

    monkeypatch.setattr(torch.nn.attention, "current_flash_attention_impl", lambda: any(active))
    monkeypatch.setattr(torch.nn.attention, "restore_flash_attention_impl", active.clear)
    monkeypatch.setattr(attention_kernels, "fused", kernel)
    monkeypatch.setattr(attention_kernels, "_tried_head_sizes", set())
    for size, left in (64, ["FA4"]), (256, []):
        with torch.no_grad():
            attention_kernels._try_head_size(torch.device("cpu"), size)
        assert active == left
