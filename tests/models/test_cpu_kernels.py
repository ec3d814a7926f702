"""The forms of SwiGLU and of the head's softmax that take fewer exponentials on a CPU."""

import pytest
import torch
import torch.nn.functional as F

from trainer.backends.native.mlp import swiglu
from trainer.nn import head, matmul


def _swiglu_and_gradient(x, grad, apart, rebuilt):
    wide = [half.clone() for half in x.chunk(2, 1)] if apart else [x.clone()]
    y, rebuild = swiglu(wide, compiled=False, rebuilt=rebuilt)
    assert not rebuilt or torch.equal(rebuild(), y)
    return y, torch.autograd.grad(y, x, grad)[0]


@pytest.mark.parametrize("apart", [True, False])
def test_swiglu_is_pytorchs_and_has_the_same_bits_whatever_it_stashes(apart):
    generator = torch.Generator().manual_seed(0)
    x, grad = (torch.randn(7, width, generator=generator) * 3 for width in (70, 35))
    x[0, :4] = torch.tensor([-200.0, 200.0, 0.0, -20.0])
    gate, up = x.requires_grad_().double().chunk(2, 1)
    expected = F.silu(gate) * up

    found = _swiglu_and_gradient(x, grad, apart, rebuilt=False)

    torch.testing.assert_close(found[0], expected.float())
    torch.testing.assert_close(found[1], torch.autograd.grad(expected, x, grad.double())[0])
    assert all(map(torch.equal, found, _swiglu_and_gradient(x, grad, apart, rebuilt=True)))
    with torch.no_grad():
        assert torch.equal(swiglu([x.clone()], compiled=False, rebuilt=False)[0], found[0])


@pytest.mark.parametrize("softmax", [head._cpu_softmax, head._eager_softmax])
@pytest.mark.parametrize("scale", [0.1, 100.0], ids=["flat", "probabilities underflow"])
def test_the_heads_softmax_gives_pytorchs_loss_and_gradient(softmax, scale):
    generator = torch.Generator().manual_seed(0)
    x, table = (torch.randn(rows, 16, generator=generator) for rows in (9, 501))
    labels = torch.randint(501, (9, 1), generator=generator)
    logits = matmul.logits_product(x * scale, table)
    torch.testing.assert_close(logits, x * scale @ table.T, atol=1e-5 * scale, rtol=0)
    exact = logits.double().requires_grad_()
    expected = F.cross_entropy(exact, labels[:, 0], reduction="none")

    found = softmax(logits, labels)

    torch.testing.assert_close(-found.logprobs[:, 0], expected.float())
    gradient = torch.autograd.grad(expected.sum(), exact)[0]
    torch.testing.assert_close(found.grad_logits(found.logsumexp, None, None), gradient.float())
