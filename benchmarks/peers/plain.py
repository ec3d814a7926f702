"""The layers as the peers' users write them: PyTorch's own operators, and its autograd."""

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.models.blocks.attention import Rope
from trainer.nn.batch import Batch
from trainer.nn.rope import rope_frequencies
from trainer.nn.unit import Unit


class _Plain(Unit):
    def norm(self, x: Tensor, name: str = "norm") -> Tensor:
        weight, eps = self.own[f"{name}.weight"], self.block.stream.norm_eps
        if self.block.stream.norm == "rms":
            return F.rms_norm(x, weight.shape, weight, eps)
        return F.layer_norm(x, weight.shape, weight, self.own[f"{name}.bias"], eps)

    def linear(self, x: Tensor, name: str) -> Tensor:
        return F.linear(x, self.own[f"{name}.weight"], self.own.get(f"{name}.bias"))


class Embedding(_Plain):
    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        x = F.embedding(tokens, self.own["weight"], self.block.padding_token)
        if self.block.positions:
            x = x + F.embedding(batch.positions, self.own["positions"])
        return x


class Attention(_Plain):
    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        normed, heads = self.norm(x), (-1, self.block.head_dim)
        q, k, v = (self.linear(normed, f"{name}_proj").unflatten(-1, heads) for name in "qkv")
        if self.block.qk_norm:
            q, k = self.norm(q, "q_norm"), self.norm(k, "k_norm")
        if self.block.rope:
            sizes = self.block.head_dim, self.context.seq_len
            cos, sin = self.context.shared(_rope_tables, self.block.rope, *sizes, x.device, x.dtype)
            q, k = (t * cos + t.roll(self.block.head_dim // 2, -1) * sin for t in (q, k))
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=q.shape != k.shape)
        return x + self.linear(y.transpose(1, 2).flatten(2), "o_proj")


class Mlp(_Plain):
    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        normed = self.norm(x)
        up = self.linear(normed, "up_proj")
        if self.block.activation == "swiglu":
            return x + self.linear(F.silu(self.linear(normed, "gate_proj")) * up, "down_proj")
        return x + self.linear(F.gelu(up, approximate="tanh"), "down_proj")


class Head(_Plain):
    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        logits = F.linear(self.norm(x), self.own["weight"])
        return F.cross_entropy(
            logits.float().flatten(0, 1), batch.labels.flatten(), reduction="sum"
        )


UNITS = {"embedding": Embedding, "attention": Attention, "mlp": Mlp, "head": Head}


def _rope_tables(
    rope: Rope, head_dim: int, seq_len: int, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, ...]:
    """The sines carry the sign, so that swapping a head's halves is one roll."""
    angles = torch.outer(torch.arange(float(seq_len)), rope_frequencies(rope, head_dim)).unsqueeze(
        1
    )
    angles = torch.cat([-angles, angles], -1)
    return tuple(table.to(device, dtype) for table in (angles.cos(), angles.sin()))
