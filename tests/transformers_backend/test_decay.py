"""Only the weights of linear maps, experts and embeddings decay."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.transformers_backend import tiny
from tests.users_models import Embed, Head
from trainer.config.compose import compose
from trainer.training.preflight import preflight


class _Gated(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.masked = nn.Parameter(torch.randn(width, width))
        self.stack = nn.Parameter(torch.randn(2, width // 2, width // 2))
        self.conv = nn.Conv1d(width, width, 1)
        self.norm = nn.LayerNorm((2, width // 2))
        self.rates = nn.Parameter(torch.randn(2, width // 2))

    def forward(self, x, batch):
        heads = F.linear(x, self.masked.tril()).unflatten(-1, (2, -1))
        heads = torch.einsum("bthi,hio->btho", self.norm(heads) * self.rates.exp(), self.stack)
        return self.conv(heads.flatten(2).mT).mT


def gated():
    return [Embed(256, 8), _Gated(8), Head(256, 8)]


def _decayed(world, overrides):
    """Take a step with gradients of zero, and return whether each matrix or stack has shrunk."""
    from trainer.training.session import Session, shared_plan

    common = "mesh=single hardware=cpu partition=analytic optim=adamw optim.weight_decay=0.5"
    config, model = preflight(compose([*overrides, *common.split()]), 1)
    store = Session(config, model, shared_plan(config, model, world).layout, world).engine.store
    trained = {name: weight for name, weight in store.weights.items() if weight.requires_grad}
    for fragment in store.fragments():
        fragment.values["weight"].fill_(1)
    store.clear_gradients()
    store.step(lr=1.0, divisor=1.0)
    return {name: (w.dim(), w.unique().item()) for name, w in trained.items()}


@pytest.mark.parametrize(
    ("kind", "settings", "spared"),
    [
        ("cohere", {"use_qk_norm": True}, {"q_norm.weight", "k_norm.weight"}),
        ("mamba", {}, {"mixer.A_log"}),
        ("ergo", {}, {"post_expert_norm.weight"}),
        ("gpt_oss", {}, {"experts.gate_up_proj_bias", "experts.down_proj_bias"}),
    ],
)
def test_a_model_of_transformers(pool, published, tmp_path, kind, settings, spared):
    data = [each for each in tiny.documents(tmp_path) if each.startswith("data.")]
    (found,) = pool(1).run(_decayed, [f"model.pretrained={published(kind, **settings)}", *data])
    kept = (name for name, (dims, value) in found.items() if dims > 1 and value != 0.5)
    assert {".".join(name.split(".")[-2:]) for name in kept} == spared
    assert {value for dims, value in found.values() if dims < 2} == {1}


@pytest.mark.parametrize("offload", ["none", "optimizer"])
def test_a_users_model(pool, offload):
    job = f"model=custom model._target_={__name__}.gated data.seq_len=16 memory.offload={offload}"
    (found,) = pool(1).run(_decayed, job.split())
    decayed = {name for name, (_, value) in found.items() if value != 1}
    assert decayed == {"0.table.weight", "1.masked", "1.stack", "1.conv.weight", "2.out.weight"}
