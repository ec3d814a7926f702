"""One model on one mesh at one microbatch size: what any run of its units costs and holds."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from trainer.config.mesh import Mesh
from trainer.config.schema import Config
from trainer.models.blocks.block import Microbatch
from trainer.models.units import ModelSpec, Recompute
from trainer.planning.costs.analytic import analytic_profile
from trainer.planning.costs.collectives import Collectives, collectives
from trainer.planning.costs.documents import pair_share
from trainer.planning.costs.rates import Rates, value_bytes
from trainer.planning.costs.table import Profile, UnitCost
from trainer.planning.hardware import GIB, budgets_bytes, resolve_hardware, unlike_stages
from trainer.planning.memory.activations import StashTable
from trainer.planning.memory.state import ModelState, ParamShare
from trainer.planning.plan import Plan
from trainer.planning.search.partition import Bounds, balanced

_MODES: dict[str, tuple[Recompute, ...]] = {
    "auto": ("none", "selective", "full"),
    "none": ("none",),
    "selective": ("selective",),
    "recompute": ("full",),
}


def microbatch(config: Config, model: ModelSpec, mesh: Mesh, sequences: int) -> Microbatch:
    """Describe a microbatch of so many sequences, as the blocks price it."""
    cuda = config.hardware.device == "cuda"
    asked = config.model.compile
    return Microbatch(
        sequences,
        config.data.seq_len,
        value_bytes(config),
        mesh.tp,
        mesh.sequence_parallel,
        cuda,
        mesh.cp,
        mesh.ep,
        compiled=cuda and model.backend.supports_compile if asked is None else asked,
    )


def _rated_profile(config: Config, model: ModelSpec, mesh: Mesh, batch: Microbatch) -> Profile:
    """The analytic times on the fastest stage's device, and how much slower the others are."""
    batch = replace(batch, pair_share=pair_share(config, model))
    if not (stages := unlike_stages(config, mesh)):
        return analytic_profile(config, model, batch)
    profiles = [analytic_profile(own, model, batch) for own in stages]
    totals_s = [sum(own.units[u.cost_key].whole_s for u in model.units) for own in profiles]
    slowness = tuple(total_s / min(totals_s) for total_s in totals_s)
    return replace(profiles[slowness.index(1.0)], slowness=slowness)


class Workload:
    """Unit times come from `units`, else from `profile`, else from the hardware's rates.

    `slowness` is all that each stage is slower by, where that has been measured. Otherwise it is
    `rated`, the part that the kinds of device explain.
    """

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
        self.config = config
        self.model = model
        self.mesh = mesh
        self.batch = microbatch(config, model, mesh, micro_batch_size)
        self.emulated = not model.backend.computes
        self.source = "measured" if units else "profiled" if profile else "analytic"
        profile = profile or _rated_profile(config, model, mesh, self.batch)
        self.units = tuple(units or (profile.units[unit.cost_key] for unit in model.units))
        self.update_s = profile.optimizer_s_per_param
        self.rated = profile.slowness or (1.0,) * mesh.pp
        self.slowness = tuple(slowness) if len(slowness) == mesh.pp else self.rated
        self.rates = Rates.of(config)
        self.budgets = budgets_bytes(config, mesh)  # for each stage
        if profile.budgets_gib and not config.memory.budget_gib:
            self.budgets = tuple(GIB * size for size in profile.budgets_gib)
        self.boundary_bytes = model.boundary_bytes(self.batch)
        self.modes = _MODES[config.memory.kind]
        self.state = ModelState(config, model, mesh)
        self._add_collectives()
        numbers: dict[object, int] = {}
        kinds = zip(self.state.kinds, self.units, strict=True)
        self._kinds = [numbers.setdefault(kind, len(numbers)) for kind in kinds]
        self._span_keys: dict[tuple[int, ...], int] = {}
        self.span_key = cache(self._span_key)
        self.balanced = cache(self._balanced)
        self.estimates_s: dict[object, float] = {}  # kept here by lower_bounds.estimate_s
        self.mixed = 0  # how many choices of recomputation have been weighed against a budget
        self.stashes = StashTable(model, self.batch, self._extra_s, self.span_key)

    @classmethod
    def of_plan(
        cls,
        config: Config,
        model: ModelSpec,
        plan: Plan,
        units: Sequence[UnitCost] | None = None,
        slowness: Sequence[float] = (),
    ) -> "Workload":
        """The workload of a plan, with its budgets and kinds of device, and any other times."""
        layout = plan.layout
        config = replace(config, model=replace(config.model, compile=layout.compiled))
        work = cls(
            resolve_hardware(config),
            model,
            layout.mesh,
            layout.micro_batch_size,
            units=units or plan.unit_costs,
            slowness=slowness or plan.rated,
        )
        work.rated = plan.rated
        work.budgets = tuple(GIB * stage.budget_gib for stage in plan.stages)
        return work

    def _add_collectives(self) -> None:
        model = self.model
        overlap = self.batch.cuda and self.config.mesh.tp_overlap
        by_key = {
            key: Collectives()
            if self.emulated
            else collectives(block, model.hidden, self.batch, self.mesh, self.rates, overlap)
            for key, block in model.blocks.items()
        }
        self.collectives = [by_key[unit.cost_key] for unit in model.units]
        pairs = list(zip(self.collectives, self.units, strict=True))
        # Under an undivided backward, and then under a split one.
        self._times = [
            [own.added_to(cost, split) for own, cost in pairs] for split in (False, True)
        ]
        self._ends = [np.cumsum([(0.0, 0.0, 0.0), *times], axis=0) for times in self._times]
        self.heaviest_s = max(map(sum, self._times[0]))  # of one unit, which no cut can divide

    def _extra_s(self, unit: int, mode: Recompute) -> float:
        if mode == "none":
            return 0.0
        return self._times[0][unit].forward_s if mode == "full" else self.units[unit].selective_s

    def _span_key(self, start: int, stop: int) -> int:
        """Return a number that is the same for all runs of units with equal times and sizes.

        A run is known by its length and by two runs that cover it, whose length is a power of two.
        Keys that listed the units would take memory by the square of the model's depth.
        """
        if (length := stop - start) <= 1:
            parts = tuple(self._kinds[start:stop])
        else:
            half = 2 ** ((length - 1).bit_length() - 1)
            parts = length, self.span_key(start, start + half), self.span_key(stop - half, stop)
        return self._span_keys.setdefault(parts, len(self._span_keys))

    def _balanced(self, placement: tuple[int, ...]) -> Bounds:
        return balanced([sum(times) for times in self._times[0]], placement, self.slowness)

    def earliest_bounds(self, most_s: float, split: bool) -> list[int]:
        """For one chunk per stage: how early each can start if none is to take over `most_s`."""
        ends = self._ends[split].sum(axis=1)
        bounds = [len(self.units)]
        for slow in reversed(self.slowness):
            bounds.append(int(np.searchsorted(ends, ends[bounds[-1]] - 1.000001 * most_s / slow)))
        return bounds[::-1]

    def times(self, bounds: np.ndarray, split: bool) -> np.ndarray:
        """F, I and W of each chunk without recomputation, for each row of `bounds`."""
        times = np.diff(self._ends[split][bounds], axis=-2)
        if self.config.hardware.device == "cpu" and not self.emulated and self.mesh.pp > 1:
            # With no engine to copy for them, the cores that compute also move the tensors.
            times[..., :2] += self.rates.send(self.boundary_bytes, self.mesh, 0, 1)
        return times

    @property
    def room_bytes(self) -> float:
        """What all stages together have left for activations."""
        return sum(self.budgets) - sum(self.state.device_bytes(self.state.whole))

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

    def reduce_s(self, held: ParamShare, beside_s: float) -> float:
        return 0.0 if self.emulated else self.state.reduce_s(held, beside_s)

    def optimizer_s(self, held: ParamShare, slowness: float = 1.0) -> float:
        return 0.0 if self.emulated else self.state.optimizer_s(held, self.update_s * slowness)

    def agree_s(self, bounds: Sequence[int], placement: Sequence[int]) -> float:
        """The time to sum tied gradients between stages, and the norm among all ranks."""
        if self.emulated or self.mesh.size == 1:
            return 0.0
        return 2 * self.rates.message_s + self.state.tied_s(bounds, placement)
