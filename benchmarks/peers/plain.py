"""The layers as the peers' users write them: PyTorch's own operators, and its autograd."""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from trainer.backends.native.rope import rope_frequencies
from trainer.models.blocks.attention import Rope
from trainer.models.units import UnitSpec
from trainer.nn.batch import Batch, to_device
from trainer.nn.unit import RankContext, Unit


class _Plain(Unit):
    """Where a user has a choice among `KERNELS`, the benchmark times them and sets `kernel`."""

    KERNELS: tuple[str, ...] = ()
    kernel = ""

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
    # For packed documents. Flex attention has no backward on a CPU, and varlen_attn needs CUDA.
    KERNELS = ("a call per document", "a mask", "varlen_attn")

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        normed, heads = self.norm(x), (-1, self.block.head_dim)
        q, k, v = (self.linear(normed, f"{name}_proj").unflatten(-1, heads) for name in "qkv")
        if self.block.qk_norm:
            q, k = self.norm(q, "q_norm"), self.norm(k, "k_norm")
        if self.block.rope:
            longest = int(batch.tree.lengths.max()) if batch.tree else self.context.seq_len
            sizes = self.block.head_dim, 2 ** (longest - 1).bit_length()
            cos, sin = self.context.shared(_rope_tables, self.block.rope, *sizes, x.device, x.dtype)
            if batch.documents:
                cos, sin = cos[batch.positions], sin[batch.positions]
            else:
                cos, sin = cos[:longest], sin[:longest]
            q, k = (t * cos + t.roll(self.block.head_dim // 2, -1) * sin for t in (q, k))
        return x + self.linear(self._attend(q, k, v, batch).reshape(*x.shape[:2], -1), "o_proj")

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        if not batch.documents:
            return _causal(q, k, v)
        if self.kernel == "a mask":
            return _causal(q, k, v, _document_mask(batch.positions, q.dtype))
        lengths, edges = batch.documents.lengths, batch.documents.edges
        flat = [t.flatten(0, 1) for t in (q, k, v)]
        if self.kernel == "varlen_attn":
            sizes, grouped = (edges, edges, max(lengths), max(lengths)), q.shape != k.shape
            return varlen_attn(*flat, *sizes, window_size=(-1, 0), enable_gqa=grouped)
        documents = zip(*(t.unsqueeze(0).split(lengths, 1) for t in flat), strict=True)
        return torch.cat([_causal(*document) for document in documents], 1)


def _causal(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    heads_first, grouped = (t.transpose(1, 2) for t in (q, k, v)), q.shape != k.shape
    y = F.scaled_dot_product_attention(
        *heads_first, mask, is_causal=mask is None, enable_gqa=grouped
    )
    return y.transpose(1, 2)


@lru_cache(maxsize=64)
def _document_mask(positions: Tensor, dtype: torch.dtype) -> Tensor:
    """All layers share a microbatch's mask."""
    index = torch.arange(positions.shape[1], device=positions.device)
    back = index[:, None] - index
    seen = (back >= 0) & (back <= positions[:, :, None])
    return torch.where(seen, 0, -torch.inf).to(dtype).unsqueeze(1)


class Mlp(_Plain):
    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        normed = self.norm(x)
        up = self.linear(normed, "up_proj")
        if self.block.activation == "swiglu":
            return x + self.linear(F.silu(self.linear(normed, "gate_proj")) * up, "down_proj")
        return x + self.linear(F.gelu(up, approximate="tanh"), "down_proj")


class Experts(_Plain):
    """The expert layer of `transformers`, behind a router with Stagewise's balancing loss."""

    KERNELS = ("grouped_mm", "eager", "batched_mm")

    def __init__(self, spec: UnitSpec, context: RankContext) -> None:
        from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralExperts

        super().__init__(spec, context)
        sizes = {"hidden_size": self.block.stream.hidden, "intermediate_size": self.block.width}
        with torch.device("meta"):
            self.experts = MixtralExperts(
                MixtralConfig(num_local_experts=self.block.experts, **sizes)
            )
        for name in ("gate_up_proj", "down_proj"):
            setattr(self.experts, name, self.own[f"{name}.weight"])

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        block, normed = self.block, self.norm(x)
        probs = self.linear(normed, "gate").float().softmax(-1)
        weights, chosen = probs.topk(block.per_token)
        if block.normalize:
            weights = weights / weights.sum(-1, keepdim=True)
        if scale := self.context.step.router_scale:
            shares = F.one_hot(chosen, block.experts).sum(2).float().mean(1)
            balance = block.experts * (shares * probs.mean(1)).sum()
            self.context.step.add_loss(balance * scale)
        self.experts.config._experts_implementation = self.kernel
        routed = (t.flatten(0, 1) for t in (normed, chosen, weights.to(x.dtype)))
        return x + self.experts(*routed).view_as(x)


class Head(_Plain):
    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = x.flatten(0, 1)
        labels = batch.labels.flatten()
        if batch.tree is not None:
            trained = to_device(batch.tree.weights.nonzero()[0], x.device)
            x = x.index_select(0, trained)
            labels = labels[trained]
        logits = F.linear(self.norm(x), self.own["weight"])
        return F.cross_entropy(logits.float(), labels, reduction="sum")


def unit_class(spec: UnitSpec) -> type[_Plain]:
    kinds = {"embedding": Embedding, "attention": Attention, "mlp": Mlp, "head": Head}
    return Experts if spec.block.expert_count else kinds[spec.kind]


def _rope_tables(
    rope: Rope, head_dim: int, seq_len: int, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, ...]:
    """The sines carry the sign, so that swapping a head's halves is one roll."""
    angles = torch.outer(torch.arange(float(seq_len)), rope_frequencies(rope, head_dim)).unsqueeze(
        1
    )
    angles = torch.cat([-angles, angles], -1)
    return tuple(table.to(device, dtype) for table in (angles.cos(), angles.sin()))
