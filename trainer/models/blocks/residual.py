"""What the blocks of a transformer have in common."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from trainer.models.blocks.block import (
    Block,
    Footprint,
    Kernel,
    Microbatch,
    dequantized_bytes,
    dequantizing,
    elementwise,
    products,
)
from trainer.models.parameters import Matrices, ParamSpec


class ResidualStream(NamedTuple):
    """The hidden state between units, with the norm and dropout that units apply to it."""

    hidden: int
    norm: Literal["rms", "layer"]
    norm_eps: float
    dropout: float
    fused: bool  # False where attention stores its scores, and selective rebuilds only those
    frozen: bool  # under LoRA
    quantized: bool = False  # whether the frozen projections are held in 4 bits

    def norm_params(self) -> Iterator[ParamSpec]:
        inits: dict[str, Literal["ones", "zeros"]] = {"weight": "ones", "bias": "zeros"}
        for name in ("weight",) if self.norm == "rms" else inits:
            yield self.replicated(f"norm.{name}", (self.hidden,), inits[name])

    def replicated(
        self, name: str, shape: tuple[int, ...], init: Literal["normal", "ones", "zeros"]
    ) -> ParamSpec:
        return ParamSpec(name, shape, init, sees_all_features=True, trainable=not self.frozen)

    def norm_kernels(self, batch: Microbatch) -> list[Kernel]:
        return elementwise(batch.boundary_bytes(self.hidden), 2, 5, selective=self.fused)

    def mask_bytes(self, batch: Microbatch) -> int:
        return batch.local_tokens * self.hidden if self.dropout else 0

    def statistics_bytes(self, batch: Microbatch, per_token: int = 0) -> int:
        """The fp32 values that a norm keeps, with any others. Beside scores they are nothing."""
        return 4 * (2 * batch.local_tokens + per_token * batch.tokens) if self.fused else 0


class Projection(NamedTuple):
    """A linear map. tp divides a column projection's outputs, and a row projection's inputs."""

    name: str
    inputs: int
    outputs: int
    column: bool
    step: int  # features that must stay on one rank
    bias: bool


class Adapters(NamedTuple):
    """LoRA on a block's projections."""

    rank: int = 0
    scale: float = 0.0
    # Each adapted projection, with the name under which its first matrix is kept. Projections
    # that PEFT takes for one matrix share theirs.
    targets: tuple[tuple[str, str], ...] = ()
    doubled: tuple[str, ...] = ()  # joined projections that have the rank once for each half
    dropout: float = 0.0  # of each first matrix's input

    def rank_of(self, name: str) -> int:
        return self.rank * (2 if name in self.doubled else 1)


@dataclass(frozen=True)
class ResidualBlock(Block):
    """A norm, column projections, an inner function, a row projection, and the residual sum."""

    stream: ResidualStream
    adapters: Adapters

    @property
    def projections(self) -> list[Projection]:
        """The row projection comes last."""
        raise NotImplementedError

    def matrices_of(self, projection: str) -> Matrices:
        """How a projection's weight holds its maps."""
        return Matrices()

    def parameters(self) -> Iterator[ParamSpec]:
        yield from self.stream.norm_params()
        targets = dict(self.adapters.targets)
        trained = not self.stream.frozen
        seconds = []  # they come last, so that the store lays the first matrices end to end
        for name, inputs, outputs, column, step, bias in self.projections:
            out_dim, in_dim = (0, None) if column else (None, 1)
            size = (outputs, inputs)
            dim = 0 if column else 1
            weight = ParamSpec(f"{name}.weight", size, "normal", dim, step, trainable=trained)
            yield replace(weight, quantized=self.stream.quantized, matrices=self.matrices_of(name))
            if bias:
                yield ParamSpec(
                    f"{name}.bias", size[:1], "zeros", out_dim, step, not column, trained
                )
            if name in targets:
                rank = self.adapters.rank_of(name)
                yield ParamSpec(f"{targets[name]}.lora_a", (rank, inputs), "uniform", in_dim, step)
                seconds.append(ParamSpec(f"{name}.lora_b", (outputs, rank), "zeros", out_dim, step))
        yield from seconds

    def flops(self, seq_len: int) -> float:
        return sum(2.0 * each.inputs * each.outputs for each in self.projections)

    @property
    def can_join_columns(self) -> bool:
        """Whether one product serves all the column projections, beside fused kernels.

        4-bit weights stay apart, so that only one is written out at a time.
        """
        return not self.stream.quantized

    @property
    def joined_params(self) -> list[list[str]]:
        """The groups of the column projections' parameters that are then used as one."""
        columns = [each for each in self.projections if each.column]
        owners = dict(self.adapters.targets)
        groups = []
        if self.can_join_columns:
            groups.append([f"{each.name}.weight" for each in columns])
            groups.append([f"{each.name}.bias" for each in columns if each.bias])
        if not self.adapters.dropout:  # which gives each first matrix an input of its own
            firsts = (f"{owners[each.name]}.lora_a" for each in columns if each.name in owners)
            groups.append(list(dict.fromkeys(firsts)))
        return [names for names in groups if len(names) > 1]

    def _multiplied(self, batch: Microbatch) -> tuple[ParamSpec, ...]:
        """The parameters, with one rank's part of those that are joined as one."""
        params = {param.name: param for param in self.params}
        for names in self.joined_params if batch.compiled else ():
            parts = [params.pop(name) for name in names]
            rows = sum(part.largest_shard(batch.tp)[0] for part in parts)
            params[names[0]] = replace(parts[0], shape=(rows, *parts[0].shape[1:]), split_dim=None)
        return tuple(params.values())

    def kernels(self, batch: Microbatch) -> Iterator[Kernel]:
        yield from self.stream.norm_kernels(batch)
        yield from products(self._multiplied(batch), batch)
        for second in (param for param in self.params if param.name.endswith(".lora_b")):
            # Its product also reads the base's result, to which it adds.
            outputs = second.largest_shard(batch.tp)[0]
            yield Kernel("F", batch.tokens * outputs * batch.value_bytes)
        yield from dequantizing(self.params, batch)
        dropped = bool(self.stream.dropout)
        size = batch.boundary_bytes(self.stream.hidden)
        # The fused norm's backward reads the residual's gradient, which saves a pass of its own.
        added = 1 if batch.compiled and self.stream.norm == "rms" else 3
        yield from elementwise(size, 3 + 0.5 * dropped, added + 2.5 * dropped)
        for values in self._dropped_inputs(batch):
            yield from elementwise(values * batch.value_bytes, 3, 8)

    def _dropped_inputs(self, batch: Microbatch) -> list[int]:
        """For each first matrix under `lora.dropout`, the values of its input on one rank."""
        firsts = dict(self.adapters.targets) if self.adapters.dropout else {}
        sizes = {
            firsts[each.name]: each.inputs * batch.local_tokens
            if each.column
            else each.inputs * batch.tokens // batch.tp
            for each in self.projections
            if each.name in firsts
        }
        return list(sizes.values())

    def against_cp(self, cp: int, tp: int) -> str | None:
        return None

    def trains(self, column: bool) -> bool:
        """Whether a projection of this kind has a weight gradient, and so stashes its input."""
        names = {each.name for each in self.projections if each.column == column}
        return not self.stream.frozen or any(name in names for name, _ in self.adapters.targets)

    def _around(self, batch: Microbatch, wide: int, inner: int, rebuilt: bool) -> Footprint:
        """The footprint of all but the inner function, which maps `wide` bytes to `inner` bytes.

        Where the norm's output is `rebuilt`, it is workspace and not stashed.
        """
        hidden = self.stream.hidden
        feature = batch.tokens * batch.value_bytes
        normed = batch.boundary_bytes(hidden) * self.trains(column=True)
        narrow = feature * self.adapters.rank * len({first for _, first in self.adapters.targets})
        stash = batch.boundary_bytes(hidden) + self.stream.mask_bytes(batch) + narrow
        pending = (normed + wide) * self.trains(column=True) + 2 * narrow
        pending += (inner + feature * hidden) * self.trains(column=False)
        workspace = 2 * feature * hidden + wide + dequantized_bytes(self.params, batch)
        if dropped := self._dropped_inputs(batch):
            stash += sum(dropped)  # the masks
            pending += sum(dropped) * batch.value_bytes
            # A mask is drawn for all ranks' tokens and features, and a tree's for a row at a time.
            drawn = (batch.tokens * batch.cp + 2 * batch.seq_len) * max(
                each.inputs for each in self.projections
            )
            workspace += drawn + 2 * max(dropped) * batch.value_bytes
        return Footprint(stash + normed * (not rebuilt), pending, workspace + normed * rebuilt)


def is_adapter(name: str) -> bool:
    return name.endswith((".lora_a", ".lora_b"))
