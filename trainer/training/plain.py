"""Every model in plain PyTorch, sharing no layer code with the pipeline: the oracle of `verify`."""

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trainer.config.schema import Config
from trainer.data.sequences import IGNORED
from trainer.models.architecture import Architecture
from trainer.models.native import lora_input, lora_scale
from trainer.models.units import ModelSpec, UnitSpec
from trainer.nn import emulated
from trainer.nn.batch import Batch
from trainer.nn.custom import Seeded, users_units
from trainer.nn.kernels import rope_frequencies

_TOKENS_AT_ONCE = 1024  # whose scores or logits exist together


class PlainModel:
    """The weights and the hidden states between units stay on the host. The batch's device holds
    one unit at a time, so a model that is spread over many devices can be checked on one."""

    def __init__(self, config: Config, model: ModelSpec) -> None:
        self.model, self.lora_scale = model, lora_scale(config.lora)
        self.modules: dict[int, nn.Module] = {}
        if model.kind == "custom":
            self.modules = users_units(config.model, config.train.seed, range(len(model.units)))[0]

    def loss(self, weights: Mapping[str, Tensor], batch: Batch) -> Tensor:
        """Summed over the supervised tokens."""
        return self.losses(weights, batch).sum()

    def losses(self, weights: Mapping[str, Tensor], batch: Batch) -> Tensor:
        """The terms of the loss: one for each token, or only their sum from a user's own head."""
        x = batch.tokens
        for index in range(len(self.model.units)):
            x = _recomputed(self._unit, index, x, weights, batch)
        return x.flatten()

    def _unit(self, index: int, x: Tensor, weights: Mapping[str, Tensor], batch: Batch) -> Tensor:
        unit, device = self.model.units[index], batch.tokens.device
        x, dtype = x.to(device), next(iter(weights.values())).dtype
        own = {
            p.name.removeprefix(f"{unit.name}."): weights[p.name].to(device) for p in unit.params
        }
        if self.model.architecture:
            x = _Transformer(self.model.architecture, unit, own, batch, self.lora_scale).run(x)
        elif self.modules:
            module = Seeded(self.modules[index], unit.name)
            given = dict(zip(dict(module.named_parameters()), own.values(), strict=True))
            given |= {name: buffer.to(device) for name, buffer in module.named_buffers()}
            x = torch.func.functional_call(module, given, (x.to(dtype) if index else x, batch))
        elif unit.kind == "layer":
            x = x + x * own["weight"]
        else:
            x = emulated.squared_error(x, batch.labels) if index else emulated.embed(x, dtype)
        return x.cpu()


def _recomputed(function: Callable[..., Tensor], *args: object) -> Tensor:
    return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=False)


def _in_pieces(function: Callable[[slice], Tensor], seq_len: int) -> list[Tensor]:
    """Apply `function` to runs of positions, keeping nothing of one run while the next is done."""
    starts = range(0, seq_len, _TOKENS_AT_ONCE)
    if len(starts) == 1:
        return [function(slice(None))]
    return [_recomputed(function, slice(start, start + _TOKENS_AT_ONCE)) for start in starts]


class _Transformer:
    def __init__(
        self,
        shape: Architecture,
        unit: UnitSpec,
        own: dict[str, Tensor],
        batch: Batch,
        scale: float,
    ) -> None:
        self.shape, self.unit, self.own, self.batch, self.scale = shape, unit, own, batch, scale

    def run(self, x: Tensor) -> Tensor:
        if self.unit.kind == "embedding":
            x = F.embedding(x, self.own["weight"], self.shape.padding_token)
            if self.shape.positions:
                x = x + F.embedding(self.batch.positions, self.own["positions"])
            return self.dropout(x)
        normed = self.norm(x, "norm")
        if self.unit.kind == "head":
            return self.loss(normed)
        return x + self.dropout(
            self.mlp(normed) if self.unit.kind == "mlp" else self.attend(normed)
        )

    def loss(self, x: Tensor) -> Tensor:
        def of(piece: slice) -> Tensor:
            logits = F.linear(x[:, piece], list(self.own.values())[-1]).float().flatten(0, 1)
            labels = self.batch.labels[:, piece].flatten()
            return F.cross_entropy(logits, labels, ignore_index=IGNORED, reduction="none")

        return torch.cat(_in_pieces(of, x.shape[1]))

    def dropout(self, x: Tensor) -> Tensor:
        rate = self.shape.dropout
        if not rate or self.batch.draw is None:
            return x
        return x * self.batch.keep_mask(x.shape[1:], rate, self.unit.name) / (1 - rate)

    def norm(self, x: Tensor, name: str) -> Tensor:
        weight, eps = self.own[f"{name}.weight"], self.shape.norm_eps
        if self.shape.gated:
            return F.rms_norm(x, weight.shape, weight, eps)
        return F.layer_norm(x, weight.shape, weight, self.own[f"{name}.bias"], eps)

    def linear(self, x: Tensor, name: str) -> Tensor:
        y = F.linear(x, self.own[f"{name}.weight"], self.own.get(f"{name}.bias"))
        if f"{name}.lora_b" not in self.own:
            return y
        narrow = F.linear(x, self.own[f"{lora_input(self.shape, name)}.lora_a"])
        return y + F.linear(narrow, self.own[f"{name}.lora_b"]) * self.scale

    def mlp(self, x: Tensor) -> Tensor:
        up = self.linear(x, "up_proj")
        if self.shape.gated:
            return self.linear(F.silu(self.linear(x, "gate_proj")) * up, "down_proj")
        return self.linear(F.gelu(up, approximate="tanh"), "down_proj")

    def attend(self, x: Tensor) -> Tensor:
        q, k, v = (
            self.linear(x, f"{n}_proj").unflatten(-1, (-1, self.shape.head_dim)) for n in "qkv"
        )
        if self.shape.qk_norm:
            q, k = self.norm(q, "q_norm"), self.norm(k, "k_norm")
        if self.shape.gated:
            q, k = self.rotate(q), self.rotate(k)
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        index = torch.arange(x.shape[1], device=x.device)

        def of(queries: slice) -> Tensor:
            back = index[queries, None] - index  # how far each key lies before each query
            mask = (back >= 0) & (back <= self.batch.positions[:, None, queries, None])
            return F.scaled_dot_product_attention(q[:, :, queries], k, v, mask, enable_gqa=True)

        y = torch.cat(_in_pieces(of, x.shape[1]), 2)
        return self.linear(y.transpose(1, 2).flatten(2), "o_proj")

    def rotate(self, x: Tensor) -> Tensor:
        angles = self.batch.positions[..., None, None] * rope_frequencies(self.shape).to(x.device)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        low, high = x.chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)
