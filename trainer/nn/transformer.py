"""The units of the built-in families."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from trainer.models.native import lora_input, lora_scale, projections
from trainer.nn import attention_kernels as attention
from trainer.nn.batch import Batch
from trainer.nn.head import summed_loss
from trainer.nn.kernels import Rotary, SwiGlu, rms_norm
from trainer.nn.linear import Linear, look_up, project
from trainer.nn.unit import Unit, Workshop

Rebuild = Callable[[], Tensor] | None


class _TransformerUnit(Unit):
    def __init__(self, shop: Workshop, index: int) -> None:
        super().__init__(shop, index)
        assert shop.model.architecture
        self.shape = shop.model.architecture

    def norm(self, x: Tensor) -> Tensor:
        weight, eps = self.own["norm.weight"], self.shape.norm_eps
        if self.shape.gated:
            return rms_norm(x, weight, eps)
        return F.layer_norm(x, weight.shape, weight, self.own["norm.bias"], eps)

    def dropout(self, x: Tensor, batch: Batch) -> Tensor:
        if not self.shape.dropout or batch.draw is None:
            return x
        size = (batch.tokens.shape[1], self.shape.hidden)
        mask = batch.keep_mask(size, self.shape.dropout, self.spec.name).flatten(0, 1)
        if self.shop.tp.sequence_parallel:
            mask = self.shop.tp.own_tokens(mask).clone()  # a view would stash the whole
        return x * mask / (1 - self.shape.dropout)


class Embedding(_TransformerUnit):
    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        table, tp, rows = self.own["weight"], self.shop.tp, tokens.flatten()
        padding = self.shape.padding_token
        if tp.size == 1:
            x = look_up(self.shop, table, rows, None, padding)
        else:
            first = self.spec.params[0].shard(tp.size, tp.rank).start
            inside = (rows - first).clamp(0, len(table) - 1)
            present, padding = inside == rows - first, None if padding is None else padding - first
            x = tp.leave(look_up(self.shop, table, inside, present[:, None], padding))
        if self.shape.positions:
            positions = tp.own_tokens(batch.positions.flatten())
            x = x + look_up(self.shop, self.own["positions"], positions)
        return self.dropout(x, batch)


class Head(_TransformerUnit):
    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        spec = self.spec.params[-1]
        table = self.shop.parameters[spec.name]
        return summed_loss(self.norm(x), table, spec, batch.labels, self.shop.tp)


class _Half(_TransformerUnit):
    """Norm, column-parallel projections, an inner function, a row-parallel one, the residual."""

    def __init__(self, shop: Workshop, index: int) -> None:
        super().__init__(shop, index)
        *self.columns, self.row = (row.name for row in projections(self.shape, self.spec.kind))
        selective = shop.recompute[index] == "selective"
        self.rebuilds_scores = selective and self.shape.attention == "unfused"
        self.rebuilds_inputs = selective and not self.rebuilds_scores

    def inner(self, wide: list[Tensor], batch: Batch) -> tuple[Tensor, Rebuild]:
        raise NotImplementedError

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        norm = partial(self.norm, x)
        wide = self._project(self.columns, norm(), norm if self.rebuilds_inputs else None)
        y = self.shop.tp.leave(self._project([self.row], *self.inner(wide, batch))[0])
        if (bias := self.own.get(f"{self.row}.bias")) is not None:
            y = y + bias
        return x + self.dropout(y, batch)

    def _project(self, names: list[str], x: Tensor, rebuild: Rebuild) -> list[Tensor]:
        """LoRA's first matrices ride along with the base, so they need no further collective."""
        own, column = self.own, names is self.columns
        adapted = {n: f"{lora_input(self.shape, n)}.lora_a" for n in names if f"{n}.lora_b" in own}
        firsts = list(dict.fromkeys(adapted.values()))
        linears = [
            Linear(own[f"{n}.weight"], own.get(f"{n}.bias") if column else None) for n in names
        ]
        linears += [Linear(own[first]) for first in firsts]
        results = project(self.shop, x, linears, enters_tp=column, rebuild=rebuild)
        outputs = dict(zip(names + firsts, results, strict=True))
        for name, first in adapted.items():
            narrow = outputs[first] * lora_scale(self.shop.config.lora)
            (change,) = project(self.shop, narrow, [Linear(own[f"{name}.lora_b"])])
            outputs[name] = outputs[name] + change
        return [outputs[name] for name in names]


class Attention(_Half):
    def __init__(self, shop: Workshop, index: int) -> None:
        super().__init__(shop, index)
        self.rotary: Rotary | None = shop.shared(Rotary) if self.shape.gated else None

    def inner(self, wide: list[Tensor], batch: Batch) -> tuple[Tensor, Rebuild]:
        q, k, v = (x.view(*batch.tokens.shape, -1, self.shape.head_dim) for x in wide)
        if self.shape.qk_norm:
            q = rms_norm(q, self.own["q_norm.weight"], self.shape.norm_eps)
            k = rms_norm(k, self.own["k_norm.weight"], self.shape.norm_eps)
        if self.rotary:
            q, k = self.rotary(q, k, batch)
        if self.rebuilds_scores:
            return checkpoint(
                attention.unfused, q, k, v, batch, use_reentrant=False, preserve_rng_state=False
            ), None
        if self.shape.attention == "unfused":
            return attention.unfused(q, k, v, batch), None
        runs = attention.fused(q, k, v, batch)
        if len(runs) == 1:
            return runs[0], None
        return torch.cat(runs), partial(torch.cat, runs)  # attention has stashed the runs already


class Mlp(_Half):
    def inner(self, wide: list[Tensor], batch: Batch) -> tuple[Tensor, Rebuild]:
        function = SwiGlu.apply if self.shape.gated else partial(F.gelu, approximate="tanh")
        activate = partial(function, *wide)
        return activate(), activate if self.rebuilds_inputs else None
