"""The layers as the peers' users write them: PyTorch's own operators, and its autograd."""

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.nn.batch import Batch
from trainer.nn.kernels import rope_frequencies
from trainer.nn.unit import Unit, Workshop


class _Plain(Unit):
    def __init__(self, shop: Workshop, index: int) -> None:
        super().__init__(shop, index)
        assert shop.model.architecture
        self.shape = shop.model.architecture

    def norm(self, x: Tensor, name: str = "norm") -> Tensor:
        weight, eps = self.own[f"{name}.weight"], self.shape.norm_eps
        if self.shape.gated:
            return F.rms_norm(x, weight.shape, weight, eps)
        return F.layer_norm(x, weight.shape, weight, self.own[f"{name}.bias"], eps)

    def linear(self, x: Tensor, name: str) -> Tensor:
        return F.linear(x, self.own[f"{name}.weight"], self.own.get(f"{name}.bias"))


class Embedding(_Plain):
    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        x = F.embedding(tokens, self.own["weight"], self.shape.padding_token)
        if self.shape.positions:
            x = x + F.embedding(batch.positions, self.own["positions"])
        return x


class Attention(_Plain):
    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        normed, heads = self.norm(x), (-1, self.shape.head_dim)
        q, k, v = (self.linear(normed, f"{name}_proj").unflatten(-1, heads) for name in "qkv")
        if self.shape.qk_norm:
            q, k = self.norm(q, "q_norm"), self.norm(k, "k_norm")
        if self.shape.gated:
            cos, sin = self.shop.shared(_rope_tables)
            q, k = (t * cos + t.roll(self.shape.head_dim // 2, -1) * sin for t in (q, k))
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=q.shape != k.shape)
        return x + self.linear(y.transpose(1, 2).flatten(2), "o_proj")


class Mlp(_Plain):
    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        normed = self.norm(x)
        up = self.linear(normed, "up_proj")
        if self.shape.gated:
            return x + self.linear(F.silu(self.linear(normed, "gate_proj")) * up, "down_proj")
        return x + self.linear(F.gelu(up, approximate="tanh"), "down_proj")


class Head(_Plain):
    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        logits = F.linear(self.norm(x), self.shop.parameters[self.spec.params[-1].name])
        return F.cross_entropy(
            logits.float().flatten(0, 1), batch.labels.flatten(), reduction="sum"
        )


UNITS = {"embedding": Embedding, "attention": Attention, "mlp": Mlp, "head": Head}


def _rope_tables(shop: Workshop) -> tuple[Tensor, ...]:
    """The sines carry the sign, so that swapping a head's halves is one roll."""
    assert shop.model.architecture
    positions = torch.arange(shop.config.data.seq_len, dtype=torch.float32)
    angles = torch.outer(positions, rope_frequencies(shop.model.architecture)).unsqueeze(1)
    angles = torch.cat([-angles, angles], -1)
    return tuple(table.to(shop.device, shop.dtype) for table in (angles.cos(), angles.sin()))
