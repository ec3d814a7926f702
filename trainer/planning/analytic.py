"""Unit times from the hardware's rates: every kernel pays for its arithmetic and its traffic."""

from typing import NamedTuple

from trainer.config.schema import Config
from trainer.models.architecture import Architecture
from trainer.models.footprint import Microbatch
from trainer.models.units import ModelSpec, UnitSpec
from trainer.planning.costs import Profile, UnitCost
from trainer.planning.rates import Rates

# fp32 values that an update reads or writes per parameter: the norm, clipping and clearing of the
# gradient (4), and the gradient, weight and moments in the optimizer itself.
_UPDATE_VALUES = {"adamw": 4 + 7, "sgd": 4 + 3}


class _Kernels(NamedTuple):
    forward_s: float
    input_grad_s: float
    weight_grad_s: float = 0.0
    selective: bool = False  # run again under selective recomputation


def analytic_profile(config: Config, model: ModelSpec, batch: Microbatch) -> Profile:
    """What the profiler would measure, so without tp's collectives."""
    rates = Rates.of(config)
    twins = {unit.twin: unit for unit in model.units}
    values = _UPDATE_VALUES[config.optim.kind] + 1.5 * (batch.value_bytes == 2)
    units = {twin: _unit(model, unit, _Roofline(rates, batch)) for twin, unit in twins.items()}
    return Profile(units, 4 * values / rates.memory_bytes)


def _unit(model: ModelSpec, unit: UnitSpec, roof: "_Roofline") -> UnitCost:
    if unit.emulated_s is not None:
        return UnitCost(*unit.emulated_s)
    shape = model.architecture
    if shape is None:
        kernels = [roof.opaque(unit)]
    elif unit.kind == "embedding":
        kernels = [roof.passes(roof.batch.tokens * shape.hidden, 2, 6)]
    else:
        rest = {"attention": roof.attention, "mlp": roof.mlp, "head": roof.loss}[unit.kind]
        kernels = [roof.norm(shape), *roof.projections(unit), *rest(shape)]
    forward, input_grad, weight_grad = (sum(k[part] for k in kernels) for part in range(3))
    if unit.kind == "head":
        return UnitCost(forward + input_grad + weight_grad, 0.0, 0.0)
    selective = sum(kernel.forward_s for kernel in kernels if kernel.selective)
    return UnitCost(forward, input_grad, weight_grad, selective)


class _Roofline(NamedTuple):
    rates: Rates
    batch: Microbatch

    def passes(
        self, values: float, forward: float, backward: float, selective: bool = False
    ) -> _Kernels:
        """An elementwise kernel that reads or writes a tensor's worth so many times."""
        size = values * self.batch.value_bytes
        kernel = self.rates.kernel
        return _Kernels(kernel(forward * size), kernel(backward * size), selective=selective)

    def projections(self, unit: UnitSpec) -> list[_Kernels]:
        tokens, size = self.batch.tokens, self.batch.value_bytes
        kernels = []
        for param in unit.params:
            if len(param.shape) == 2:
                rows, columns = param.shard(self.batch.tp, self.batch.tp - 1).shape(param.shape)
                flops, ends = 2 * tokens * rows * columns, tokens * (rows + columns) * size
                product = self.rates.kernel(ends + rows * columns * size, flops)
                # The weight gradient is added to an fp32 accumulator, which is read and written.
                gradient = self.rates.kernel(ends + rows * columns * 8, flops)
                kernels.append(_Kernels(product, product, gradient * param.trainable))
        return kernels

    def norm(self, shape: Architecture) -> _Kernels:
        return self.passes(self.batch.local_tokens * shape.hidden, 2, 5, shape.attention == "fused")

    def residual(self, shape: Architecture) -> _Kernels:
        dropped = bool(shape.dropout)
        stream = self.batch.local_tokens * shape.hidden
        return self.passes(stream, 3 + 0.5 * dropped, 3 + 2.5 * dropped)

    def attention(self, shape: Architecture) -> list[_Kernels]:
        batch, heads = self.batch, shape.heads // self.batch.tp
        queries = batch.tokens * heads * shape.head_dim
        keys = batch.tokens * max(1, shape.kv_heads // batch.tp) * shape.head_dim
        scores = heads * batch.tokens * batch.seq_len
        flops = 2 * scores * shape.head_dim  # of one product
        turns = 2 * (shape.gated + shape.qk_norm)
        kernels = [self.residual(shape), self.passes(queries + keys, turns, turns)]
        if shape.attention == "fused":
            # The causal half of two products forward, and of five backward.
            core = flops / self.rates.attention_flops
            return [*kernels, _Kernels(core, 2.5 * core), self.passes(queries + keys, 2, 4)]
        product = self.rates.kernel((scores + 2 * queries) * batch.value_bytes, flops)
        dropout = 2.5 * bool(shape.attention_dropout)
        return [
            *kernels,
            _Kernels(2 * product, 4 * product, selective=True),
            self.passes(scores, 2 + dropout, 3 + dropout, selective=True),
            self.passes(queries, 2, 6),  # heads are laid out for the products, and back
        ]

    def mlp(self, shape: Architecture) -> list[_Kernels]:
        inner = self.batch.tokens * shape.mlp / self.batch.tp
        forward, backward = (3, 5) if shape.gated else (2, 3)
        activation = self.passes(inner, forward, backward, shape.attention == "fused")
        return [self.residual(shape), activation]

    def loss(self, shape: Architecture) -> list[_Kernels]:
        logits = self.batch.tokens * shape.vocab / self.batch.tp
        return [self.passes(logits * 4 / self.batch.value_bytes, 4, 2)]  # in fp32

    def opaque(self, unit: UnitSpec) -> _Kernels:
        """A user's unit, of which only the FLOPs and the kept values are known."""
        moved = 2 * unit.kept_values * self.batch.tokens * self.batch.value_bytes
        once = self.rates.kernel(moved, unit.forward_flops * self.batch.tokens)
        return _Kernels(once, once, once * any(param.trainable for param in unit.params))
