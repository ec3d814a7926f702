"""One model on one mesh at one microbatch size: what any run of its units costs and holds."""

import math
from bisect import bisect
from collections import Counter
from collections.abc import Sequence
from functools import cache

import numpy as np

from trainer.config.mesh import Mesh
from trainer.config.schema import Config
from trainer.models.blocks.block import Microbatch
from trainer.models.units import ModelSpec, Recompute
from trainer.planning.activations import StashTable
from trainer.planning.analytic import analytic_profile
from trainer.planning.costs import Profile, UnitCost
from trainer.planning.hardware import budget_bytes
from trainer.planning.memory import StateBytes, state_bytes, zero_stage
from trainer.planning.partition import Bounds, balanced
from trainer.planning.rates import Rates, value_bytes
from trainer.schedule.actions import ChunkCost

Span = tuple[int, int]  # a chunk's first unit, and the one after its last

_MODES: dict[str, tuple[Recompute, ...]] = {
    "auto": ("none", "selective", "full"),
    "none": ("none",),
    "selective": ("selective",),
    "recompute": ("full",),
}


def microbatch(config: Config, model: ModelSpec, mesh: Mesh, sequences: int) -> Microbatch:
    """Describe a microbatch of so many sequences, as the blocks price it."""
    cuda, asked = config.hardware.device == "cuda", config.model.compile
    return Microbatch(
        sequences,
        config.data.seq_len,
        value_bytes(config),
        mesh.tp,
        mesh.sequence_parallel,
        cuda,
        mesh.cp,
        mesh.ep,
        compiled=cuda and model.architecture is not None if asked is None else asked,
    )


class Workload:
    """Unit times come from `units`, else from `profile`, else from the hardware's rates."""

    def __init__(
        self,
        config: Config,
        model: ModelSpec,
        mesh: Mesh,
        micro_batch_size: int,
        profile: Profile | None = None,
        units: Sequence[UnitCost] | None = None,
        slowness: Sequence[float] = (),
    ) -> None:
        self.config, self.model, self.mesh = config, model, mesh
        self.batch = microbatch(config, model, mesh, micro_batch_size)
        self.emulated = model.kind == "emulated"
        self.source = "measured" if units else "profiled" if profile else "analytic"
        profile = profile or analytic_profile(config, model, self.batch)
        self.units = tuple(units or (profile.units[unit.cost_key] for unit in model.units))
        self.update_s = 0.0 if self.emulated else profile.optimizer_s_per_param
        self.slowness = tuple(slowness) if len(slowness) == mesh.pp else (1.0,) * mesh.pp
        self.rates = Rates.of(config)
        self.budget = budget_bytes(config, mesh)
        self.boundary_bytes = self.batch.boundary_bytes(model.hidden)
        self.modes = _MODES[config.memory.kind]
        self._times = [self._with_collectives(n) for n in range(len(self.units))]
        self._ends = np.cumsum([(0.0, 0.0, 0.0), *self._times], axis=0)
        self.heaviest_s = max(map(sum, self._times))  # of one unit, which no cut can divide
        alone_s = sum(u.forward_s + u.input_grad_s + u.weight_grad_s for u in self.units)
        self.collectives_s = sum(map(sum, self._times)) - alone_s  # per microbatch, in all units
        self._count_values()
        self.span_key, self.balanced = cache(self._span_key), cache(self._balanced)
        self.estimates_s: dict[object, float] = {}  # kept here by floors.estimate_s
        self.mixed = 0  # how many choices of recomputation have been weighed against a budget
        self.stashes = StashTable(model, self.batch, self._extra_s, self.span_key)

    def _with_collectives(self, unit: int) -> ChunkCost:
        cost, spec, batch = self.units[unit], self.model.units[unit], self.batch
        whole = batch.tokens * self.model.hidden * batch.value_bytes
        gather = 0.0 if self.emulated else self.rates.gather(whole, batch.tp)
        sharded = batch.sequence_parallel
        if spec.kind == "embedding":
            counts = (2 - sharded, int(sharded), 0)
        elif spec.kind == "head":
            counts = (2, 0, 0)
        else:
            counts = (2, 2, int(sharded and any(param.trainable for param in spec.params)))
        times = (cost.forward_s, cost.input_grad_s, cost.weight_grad_s)
        return ChunkCost(*(time + n * gather for time, n in zip(times, counts, strict=True)))

    def _extra_s(self, unit: int, mode: Recompute) -> float:
        if mode == "none":
            return 0.0
        return self._times[unit].forward_s if mode == "full" else self.units[unit].selective_s

    def _count_values(self) -> None:
        units, tp = self.model.units, self.mesh.tp
        sizes: dict[object, int] = {}  # most layers repeat the first one's
        users = Counter(param.name for unit in units for param in unit.params)
        # By name: the units that share it, and one rank's values and trainable values.
        self._tied: dict[str, tuple[list[int], int, int]] = {}
        own, kinds = [(0, 0)], []
        for n, unit in enumerate(units):
            values = trainable = 0
            for param in unit.params:
                if (form := (param.shape, param.split_dim, param.split_step)) not in sizes:
                    sizes[form] = math.prod(param.largest_shard(tp))
                size = sizes[form]
                if users[param.name] > 1:
                    entry = self._tied.setdefault(param.name, ([], size, size * param.trainable))
                    entry[0].append(n)
                else:
                    values, trainable = values + size, trainable + size * param.trainable
            own.append((values, trainable))
            tied = tuple(param.name for param in unit.params if users[param.name] > 1)
            kinds.append((unit.cost_key, self.units[n], values, trainable, tied))
        self._values = np.cumsum(own, axis=0).T.tolist()
        numbers: dict[object, int] = {}
        self._kinds = [numbers.setdefault(kind, len(numbers)) for kind in kinds]
        self._span_keys: dict[tuple[int, ...], int] = {}

    def _span_key(self, start: int, stop: int) -> int:
        """Return a number that is the same for all runs of units with equal times and sizes."""
        return self._span_keys.setdefault(tuple(self._kinds[start:stop]), len(self._span_keys))

    def _balanced(self, placement: tuple[int, ...]) -> Bounds:
        return balanced([sum(times) for times in self._times], placement, self.slowness)

    def earliest_bounds(self, most_s: float) -> list[int]:
        """For one chunk per stage: how early each can start if none is to take over `most_s`."""
        ends, bounds = self._ends.sum(axis=1), [len(self.units)]
        for slow in reversed(self.slowness):
            bounds.append(int(np.searchsorted(ends, ends[bounds[-1]] - 1.000001 * most_s / slow)))
        return bounds[::-1]

    def times(self, bounds: np.ndarray) -> np.ndarray:
        """F, I and W of each chunk without recomputation, for each row of `bounds`."""
        times = np.diff(self._ends[bounds], axis=-2)
        if self.config.hardware.device == "cpu" and not self.emulated and self.mesh.pp > 1:
            # With no engine to copy for them, the cores that compute also move the tensors.
            times[..., :2] += self.rates.send(self.boundary_bytes, self.mesh, 0, 1)
        return times

    def state(self, spans: Sequence[Span]) -> StateBytes:
        return state_bytes(self.config, self.mesh, *self.values(spans))

    def values(self, spans: Sequence[Span]) -> tuple[int, int]:
        """The parameter values of a rank that holds these chunks, and the trainable ones."""
        values, trainable = (
            sum(ends[stop] - ends[start] for start, stop in spans) for ends in self._values
        )
        for users, size, trained in self._tied.values():
            if any(start <= user < stop for user in users for start, stop in spans):
                values, trainable = values + size, trainable + trained
        return values, trainable

    def transfer_s(self, placement: Sequence[int]) -> tuple[float, ...]:
        """The delay at each chunk boundary."""
        latency_s = (self.config.hardware.p2p_latency_ms or 0.0) / 1e3

        def delay_s(source: int, target: int) -> float:
            if source == target:
                return 0.0
            if self.emulated:
                return latency_s
            return latency_s + self.rates.send(self.boundary_bytes, self.mesh, source, target)

        return tuple(map(delay_s, placement, placement[1:]))

    def reduce_s(self, trainable: int) -> float:
        """The time that a stage takes to sum its gradients over dp."""
        size = 4 if self.config.deepspeed.communication_data_type == "fp32" else 2
        return 0.0 if self.emulated else 2 * self._over_dp(size * trainable)

    def optimizer_s(self, trainable: int) -> float:
        if self.emulated or not zero_stage(self.config, self.mesh):
            return self.update_s * trainable
        gather_s = self._over_dp(self.batch.value_bytes * trainable)
        return self.update_s * trainable / self.mesh.dp + gather_s

    def _over_dp(self, size_bytes: float) -> float:
        return self.rates.gather(size_bytes, self.mesh.dp, self.mesh.tp)

    def agree_s(self, bounds: Sequence[int], placement: Sequence[int]) -> float:
        """The time to sum tied gradients between stages, and the norm among all ranks."""
        if self.emulated or self.mesh.size == 1:
            return 0.0
        total = 2 * self.rates.message_s
        for users, _, trainable in self._tied.values():
            stages = {placement[bisect(bounds, user) - 1] for user in users}
            if trainable and len(stages) > 1:
                total += self.rates.send(4 * trainable, self.mesh, min(stages), max(stages))
        return total
