"""The feed-forward half of a layer, as a mixture of experts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from trainer.models.blocks.block import (
    AllToAll,
    Footprint,
    Kernel,
    Microbatch,
    dequantized_bytes,
    dequantizing,
    elementwise,
)
from trainer.models.blocks.mlp import swiglu_passes
from trainer.models.blocks.residual import Projection, ResidualBlock
from trainer.models.parameters import Matrices, ParamSpec

# Memory is planned for a rank whose experts get this many times the mean of tokens.
ROUTING_ROOM = 1.5
_INDEX_BYTES = 8
# The small operations that choose, count, sort and weigh, and that compute the router's loss.
_CHOOSING_CALLS = {"F": 48, "I": 24}
_EXCHANGING_CALLS = 11  # those that ep adds, to tell the ranks what arrives


def routing_room(ep: int) -> float:
    return min(ep, ROUTING_ROOM)


def stacked(param: ParamSpec, experts: int) -> ParamSpec:
    """One such parameter for each expert. tp does not divide them, and ep divides the stack."""
    return replace(param, shape=(experts, *param.shape), split_dim=0, split_axis="ep")


def weight_gradient_bytes(params: tuple[ParamSpec, ...], batch: Microbatch) -> int:
    """In bf16, a grouped product's result is rounded before it is added to the accumulator.

    A GPU does that for all its experts at once, and a CPU for one at a time.
    """
    shapes = [p.largest_shard(batch.ep) for p in params if p.is_expert and p.trainable]
    values = max((math.prod(shape[not batch.cuda :]) for shape in shapes), default=0)
    return 2 * values * (batch.value_bytes == 2)


@dataclass(frozen=True)
class ExpertsBlock(ResidualBlock):
    """Each rank routes its own tokens. A *row* is one token on its way through one expert."""

    module = "trainer.backends.native.experts.Experts"
    kind = "mlp"
    gathers_over_tp = False

    experts: int
    per_token: int
    width: int
    normalize: bool  # whether the weights of a token's experts add up to 1

    @property
    def projections(self) -> list[Projection]:
        """Those of one expert."""
        return [
            Projection("gate_up_proj", self.stream.hidden, 2 * self.width, True, 1, False),
            Projection("down_proj", self.width, self.stream.hidden, False, 1, False),
        ]

    def matrices_of(self, projection: str) -> Matrices:
        return Matrices((self.width, self.width) if projection == "gate_up_proj" else ())

    @property
    def active_share(self) -> float:
        return self.per_token / self.experts

    def parameters(self) -> Iterator[ParamSpec]:
        for param in super().parameters():
            yield param if param.sees_all_features else stacked(param, self.experts)
        shape = self.experts, self.stream.hidden
        yield ParamSpec("gate.weight", shape, trainable=not self.stream.frozen)

    @property
    def router_flops(self) -> int:
        return 2 * self.experts * self.stream.hidden

    def flops(self, seq_len: int) -> float:
        return self.per_token * super().flops(seq_len) + self.router_flops

    def exchanges(self, batch: Microbatch) -> list[AllToAll]:
        size = self.per_token * batch.boundary_bytes(self.stream.hidden)
        return [AllToAll("ep", size)] * 2 * (batch.ep > 1)

    def replayed_bytes(self, batch: Microbatch) -> float:
        """Each row's expert, and the orders that sort the rows here and where they arrive."""
        orders = 3 + 2 * routing_room(batch.ep) * (batch.ep > 1)
        return orders * _INDEX_BYTES * self.per_token * batch.local_tokens

    def kernels(self, batch: Microbatch) -> Iterator[Kernel]:
        tokens = batch.local_tokens
        size = batch.value_bytes
        rows = tokens * self.per_token
        boundary = batch.boundary_bytes(self.stream.hidden)
        yield from self.stream.norm_kernels(batch)
        for phase in "FI" if self.stream.frozen else "FIW":
            moved = 4 * tokens * (self.stream.hidden + self.experts)
            yield Kernel(phase, moved, tokens * self.router_flops)
            if size == 2:  # the router's input or its gradient is converted, as it works in fp32
                yield Kernel(phase, 3 * boundary)
        choosing = _CHOOSING_CALLS["F"] + _EXCHANGING_CALLS * (batch.ep > 1)
        yield Kernel("F", 4 * tokens * self.experts, calls=choosing)
        yield Kernel("I", 4 * tokens * self.experts, calls=_CHOOSING_CALLS["I"])
        yield from dequantizing(self.params, batch)
        for param in (param for param in self.params if param.is_expert):
            own, outputs, inputs = param.largest_shard(batch.ep)
            calls = 1 if batch.cuda else own
            values = own * outputs * inputs
            ends = rows * (outputs + inputs) * size
            flops = 2 * rows * outputs * inputs
            traffic = {"F": size, "I": size} | ({"W": 8 + 2 * size} if param.trainable else {})
            for phase, moved in traffic.items():
                yield Kernel(phase, (ends + values * moved) / calls, flops / calls, calls)
        # Each pair is one kernel's passes over the rows, and its backward's.
        passes = [(2, 1), (1, 8)]  # copying tokens to rows, and adding rows up by token
        passes += [(2, 2), (2, 2)] * (batch.ep > 1)  # sorting by expert on arrival, and back
        for forward, backward in passes:
            yield from elementwise(boundary * self.per_token, forward, backward)
        yield from elementwise(rows * self.width * size, *swiglu_passes(batch), selective=True)
        yield from elementwise(boundary, 4, 5)

    def footprint(self, batch: Microbatch, selective: bool) -> Footprint:
        tokens = batch.local_tokens
        size = batch.value_bytes
        boundary = batch.boundary_bytes(self.stream.hidden)
        sent = boundary * self.per_token
        rows = tokens * self.per_token * routing_room(batch.ep)
        arrived = rows * self.stream.hidden * size
        inner = rows * self.width * size
        narrow = rows * size * sum(self.adapters.rank_of(name) for name, _ in self.adapters.targets)
        first = self.trains(column=True)
        second = self.trains(column=False)
        routed = boundary * (not self.stream.frozen)  # the router's input
        weights = self.per_token + self.normalize * (self.per_token + 1)  # and their sum
        routing = 4 * tokens * (2 * self.experts + weights) + self.replayed_bytes(batch)
        stash = boundary + routed + routing + arrived * first + 2 * inner + narrow + sent
        stash += inner * (second and not selective) + self.stream.mask_bytes(batch)
        stash += self.stream.statistics_bytes(batch)
        pending = routed + (arrived + 2 * inner) * first + (inner + arrived) * second + 2 * narrow
        workspace = boundary + max(2 * arrived, 3 * inner) + inner * (second and selective)
        workspace += max(
            weight_gradient_bytes(self.params, batch), dequantized_bytes(self.params, batch)
        )
        return Footprint(stash, pending, workspace)
