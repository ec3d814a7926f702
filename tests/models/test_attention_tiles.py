import pytest
import torch
import torch.nn.functional as F

from trainer.nn.attention.tiles import TiledAttention, gains_from_tiles


@pytest.mark.parametrize(("length", "kv_heads"), [(256, 4), (257, 2), (333, 1)])
def test_tiles_compute_causal_attention_and_its_gradients(length, kv_heads):
    torch.manual_seed(0)
    inputs = [torch.randn(2, length, heads, 16) for heads in (4, kv_heads, kv_heads)]
    inputs = [x.transpose(1, 2).requires_grad_() for x in inputs]
    grad = torch.randn_like(inputs[0])
    assert gains_from_tiles(inputs[0])
    expected = F.scaled_dot_product_attention(
        *(x.double() for x in inputs), is_causal=True, enable_gqa=True
    ).float()
    ours, theirs = (
        (out, *torch.autograd.grad(out, inputs, grad))
        for out in (TiledAttention.apply(*inputs), expected)
    )
    torch.testing.assert_close(ours, theirs)
