"""One model on one mesh at one microbatch size: what any run of its units costs and holds."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import accumulate

import numpy as np

from trainer.config.mesh import Mesh
from trainer.config.schema import Config
from trainer.losses.registry import loss_of
from trainer.models.blocks.block import Microbatch, TreeSize
from trainer.models.units import ModelSpec, Recompute
from trainer.planning.costs.analytic import analytic_profile, rescaled
from trainer.planning.costs.collectives import Collectives, collectives
from trainer.planning.costs.documents import pair_share
from trainer.planning.costs.links import Traffic
from trainer.planning.costs.rates import Rates, value_bytes
from trainer.planning.costs.table import Profile, UnitCost
from trainer.planning.hardware import GIB, resolve_hardware, unlike_stages
from trainer.planning.memory.activations import StashTable
from trainer.planning.memory.budget import budgets_bytes
from trainer.planning.memory.state import ModelState, ParamShare, Span
from trainer.planning.network import Network
from trainer.planning.plan import Plan
from trainer.planning.search.partition import Bounds, balanced
from trainer.planning.steps.batching import Steps, open_counts, sizes_of, steps_at, varying_sizes
from trainer.planning.steps.sample import Sample, sample_of, with_batch_settled
from trainer.planning.steps.slices import Slices, slice_lengths
from trainer.planning.steps.uneven import by_pass, mean_span_s
from trainer.schedule.graph import Graph
from trainer.schedule.links import slow_links
from trainer.schedule.trunks import slice_parents

INPUT_BYTES = 88  # for each token of a tree: its id, label, position, weight and indices
TEACHER_BYTES = 8  # for each of a target's top k: its id and its log-probability
_LABEL_BYTES = 48  # and what the head makes of those, for one microbatch
_MODES: dict[str, tuple[Recompute, ...]] = {
    "auto": ("none", "selective", "full"),
    "none": ("none",),
    "selective": ("selective",),
    "recompute": ("full",),
}


def microbatch(config: Config, model: ModelSpec, mesh: Mesh, sequences: float) -> Microbatch:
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
    if not batch.tree:
        batch = replace(batch, pair_share=pair_share(config, model))
    if not (stages := unlike_stages(config, mesh)):
        return analytic_profile(config, model, batch)
    profiles = [analytic_profile(own, model, batch) for own in stages]
    totals_s = [sum(own.units[u.cost_key].whole_s for u in model.units) for own in profiles]
    slowness = tuple(total_s / min(totals_s) for total_s in totals_s)
    return replace(profiles[slowness.index(1.0)], slowness=slowness)


def _count_at(sample: Sample, mesh: Mesh, size: float) -> int:
    return round(sample.global_batch_size / mesh.dp / size)


def sampled_steps(
    config: Config, model: ModelSpec, mesh: Mesh, size: float, lends: bool = False
) -> Steps | None:
    """The data's steps in microbatches of so many sequences on average, or None for rows."""
    if not (sample := sample_of(config, model, mesh.dp)):
        return None
    config = with_batch_settled(config, model, mesh.dp)
    return steps_at(config, model, mesh, sample, _count_at(sample, mesh, size), lends)


def profiled_steps(config: Config, model: ModelSpec, mesh: Mesh, size: float) -> Steps | None:
    """One profile serves the steps with trunks and those without. The first are timed."""
    if not (sample := sample_of(config, model, mesh.dp)):
        return None
    lending = open_counts(with_batch_settled(config, model, mesh.dp), model, mesh, sample, True)
    return sampled_steps(config, model, mesh, size, _count_at(sample, mesh, size) in lending)


def row_slices_at(config: Config, model: ModelSpec, mesh: Mesh, size: float) -> Slices | None:
    """The slices of which each is `size` rows on average, or None for whole rows."""
    if size >= 1:
        return None
    return Slices(slice_lengths(config, model, mesh, round(1 / size)), pair_share(config, model))


class Workload:
    """Unit times come from `units`, else from `profile`, else from the hardware's rates.

    `slowness` is all that each stage is slower by, where that has been measured. Otherwise it is
    `rated`, the part that the kinds of device explain.

    `size` is the number of sequences in a microbatch. With `steps`, which are those of examples, it
    is a mean, and so it is with the `slices` of rows. Times are then those of the typical
    microbatch, and bytes those of the fullest.
    """

    def __init__(
        self,
        config: Config,
        model: ModelSpec,
        mesh: Mesh,
        size: float,
        profile: Profile | None = None,
        units: Sequence[UnitCost] | None = None,
        slowness: Sequence[float] = (),
        steps: Steps | None = None,
        slices: Slices | None = None,
    ) -> None:
        self.config = config
        self.model = model
        self.mesh = mesh
        self.size = size
        self.steps = steps
        self.slices = slices
        self.batch = self.fullest = microbatch(config, model, mesh, size)
        if steps:
            self.batch = self.batch.holding(steps.sizes.typical)
            self.fullest = self.batch.holding(steps.fullest)
        elif slices:
            self.batch = self.batch.holding(slices.typical)
            self.fullest = self.batch.holding(slices.fullest)
        self.emulated = not model.backend.computes
        self.source = "measured" if units else "profiled" if profile else "analytic"
        profile = profile or _rated_profile(config, model, mesh, self.batch)
        self.units = tuple(units or (profile.units[unit.cost_key] for unit in model.units))
        if self.batch.tree and self.source == "profiled":
            profiled = self.batch.holding(self._profiled_size())
            self.units = rescaled(self.units, config, model, profiled, self.batch)
        self.update_s = profile.optimizer_s_per_param
        self.rated = profile.slowness or (1.0,) * mesh.pp
        self.slowness = tuple(slowness) if len(slowness) == mesh.pp else self.rated
        self.rates = Rates.of(config)
        self.budgets = budgets_bytes(config, mesh)  # for each stage
        if profile.budgets_gib and not config.memory.budget_gib:
            self.budgets = tuple(GIB * size for size in profile.budgets_gib)
        self.boundary_bytes = model.boundary_bytes(self.batch)
        self.buffer_bytes = model.boundary_bytes(self.fullest)
        self.modes = _MODES[config.memory.kind]
        self.state = ModelState(config, model, mesh)
        self._add_collectives()
        numbers: dict[object, int] = {}
        kinds = zip(self.state.kinds, self.units, strict=True)
        self._kinds = [numbers.setdefault(kind, len(numbers)) for kind in kinds]
        self._span_keys: dict[tuple[int, ...], int] = {}
        self.span_key = cache(self._span_key)
        self.balanced = cache(self._balanced)
        self.transfer_s = cache(self._transfer_s)
        self.estimates_s: dict[object, float] = {}  # kept here by lower_bounds.estimate_s
        self.mixed = 0  # how many choices of recomputation have been weighed against a budget
        self.stashes = StashTable(model, self.fullest, self._extra_s, self.span_key)

    def _profiled_size(self) -> TreeSize:
        if self.slices:
            return self.slices.size(self.slices.profiled)
        steps = profiled_steps(self.config, self.model, self.mesh, self.size)
        assert steps
        return steps.profiled_size()

    @classmethod
    def of_data(
        cls,
        config: Config,
        model: ModelSpec,
        mesh: Mesh,
        size: float,
        profile: Profile | None = None,
        lends: bool = False,
    ) -> "Workload":
        """The workload of the config's data, whether that is rows or examples.

        If it `lends`, examples have trunks. Rows are sliced where `size` is below 1.
        """
        steps = sampled_steps(config, model, mesh, size, lends)
        slices = None if steps else row_slices_at(config, model, mesh, size)
        return cls(config, model, mesh, size, profile, steps=steps, slices=slices)

    @classmethod
    def of_plan(
        cls,
        config: Config,
        model: ModelSpec,
        plan: Plan,
        units: Sequence[UnitCost] | None = None,
        slowness: Sequence[float] = (),
        growth: float = 1.0,
        count: int | None = None,
    ) -> "Workload":
        """The workload of a plan, with its budgets and kinds of device, and any other times.

        Steps of examples can have `growth` times the sequences, and another `count` of
        microbatches. The times are given for the plan's own, and no data is read.
        """
        layout = plan.layout
        mesh = layout.mesh
        config = replace(config, model=replace(config.model, compile=layout.compiled))
        config = resolve_hardware(plan.network.described_in(config) if plan.network else config)
        units = units or plan.unit_costs
        size = layout.mean_microbatch_size
        steps = None
        if plan.steps and layout.batching:
            steps = Steps(layout.batching, plan.steps, mesh.dp)
            if growth != 1 or count:
                steps = steps.resized(growth, count, mesh, model.can_lend)
                row = microbatch(config, model, mesh, 1)
                sizes = (row.holding(plan.steps.typical), row.holding(steps.sizes.typical))
                units = rescaled(units, config, model, *sizes)
            size = growth * layout.global_batch_size / (mesh.dp * steps.batching.microbatches)
        slices = Slices(layout.slices, pair_share(config, model)) if layout.slices else None
        work = cls(config, model, mesh, size, None, units, slowness or plan.rated, steps, slices)
        work.rated = plan.rated
        work.budgets = tuple(GIB * stage.budget_gib for stage in plan.stages)
        return work

    @property
    def open_trunks(self) -> int:
        """The most trunks that a microbatch may read, for which the schedule needs a lead."""
        if self.steps:
            return self.steps.batching.open_trunks
        return len(self.slices) - 1 if self.slices else 0

    def lent_gradient_bytes(self, spans: Iterable[Span]) -> float:
        """What descendants have added up for these units' trunks, in fp32. Backwards run in
        post-order, so only the trunks of one path have such gradients at a time."""
        return sum(self._lent_gradient_ends[b] - self._lent_gradient_ends[a] for a, b in spans)

    @cached_property
    def _lent_gradient_ends(self) -> list[float]:
        batch = self.fullest
        factor = batch.past_share * 4 / batch.value_bytes
        sizes = {key: factor * block.lent_bytes(batch) for key, block in self.model.blocks.items()}
        return list(accumulate((sizes[unit.cost_key] for unit in self.model.units), initial=0.0))

    def global_batch_size(self, microbatches: int) -> int:
        """That of a step of so many microbatches, which for examples is always the same."""
        count = self.steps.batching.microbatches if self.steps else microbatches
        return round(self.size * count * self.mesh.dp)

    def step_tokens(self, microbatches: int) -> float:
        """The tokens that throughput counts, which for examples are those of all documents."""
        if self.steps:
            return self.steps.sizes.document_tokens
        return self.global_batch_size(microbatches) * self.config.data.seq_len

    def other_counts(self, schedule: str) -> set[int]:
        """The numbers of microbatches that must fit too: a ramp's, and those of larger steps."""
        if not self.steps:
            each = self.size * self.mesh.dp
            return {round(size / each) for _, size in self.config.train.batch_ramp}
        return set().union(*(own.telling_counts(schedule, self.mesh.pp) for own in self._phases))

    @cached_property
    def _phases(self) -> list[Steps]:
        """The steps of examples at the global batch, and at each size of its ramp."""
        if not (steps := self.steps):
            return []
        total = self.global_batch_size(steps.sizes.microbatches)
        ramp = {size for _, size in self.config.train.batch_ramp}
        return [steps, *(steps.resized(size / total, None, self.mesh) for size in ramp)]

    @cached_property
    def input_bytes(self) -> float:
        """A whole step's trees are on the device at once, and RoPE's tables reach its longest
        document. For rows, both are too small to count."""
        if not self.steps:
            return 0.0
        tokens = max(own.most_replica_tokens for own in self._phases)
        head_dim = self.model.architecture.head_dim if self.model.architecture else 0
        positions = self.steps.sizes.longest_document + self.config.data.seq_len
        rope = 1.5 * head_dim * self.batch.value_bytes * positions
        labels = self.config.loss.top_k if self.config.loss.teacher else 0
        teacher = labels * (TEACHER_BYTES * tokens + _LABEL_BYTES * self.fullest.targets)
        return INPUT_BYTES * tokens + rope + teacher

    def stretch(self, graph: Graph) -> float:
        """How many times as long the sampled steps take as one of typical microbatches."""
        if not (self.slices or (self.steps and self.steps.sample)):
            return self.steps.sizes.stretch if self.steps else 1.0
        placement = graph.schedule.placement
        bounds = np.array(self.balanced(placement))
        slow = np.array(self.slowness)[list(placement), None]
        times_s = slow * self.times(bounds, graph.schedule.split)
        slopes_s = slow[..., None] * self.slopes_s(bounds)
        transfer_s = tuple(self.transfer_s(placement))  # uneven steps are simulated with no queues
        steps = self._sampled_sizes
        if self.slices:
            steps = [np.tile(steps[0], graph.schedule.microbatches // len(self.slices))]
        even_s = graph.span_s(times_s.tolist(), transfer_s)
        return mean_span_s(graph, times_s, slopes_s, transfer_s, steps) / even_s

    @cached_property
    def _sampled_sizes(self) -> list[np.ndarray]:
        """Those of the sampled steps, or of one row's slices, over the typical ones."""
        assert self.batch.tree
        means = varying_sizes(self.batch.tree)[:, None, None]
        if slices := self.slices:
            parents = slice_parents(len(slices), len(slices))
            return [by_pass(slices.sizes[:, None] / means, [parents])]
        assert self.steps
        return [
            by_pass(sizes_of(each) / means, each.parents.tolist()) for each in self.steps.layouts
        ]

    def slopes_s(self, bounds: Sequence[int] | np.ndarray) -> np.ndarray:
        """What twice the tokens, pairs or targets add to each chunk, as (chunks, F I W, sizes)."""
        return np.diff(self._slope_ends_s[np.array(bounds)], axis=0)

    @cached_property
    def _slope_ends_s(self) -> np.ndarray:
        typical = self.batch.tree
        assert typical
        doubled = (
            typical._replace(tokens=2 * typical.tokens),
            typical._replace(pairs=2 * typical.pairs),
            typical._replace(targets=2 * typical.targets),
        )
        times_s = np.array([cost.to_json()[:3] for cost in self.units])
        slopes_s = []
        for size in doubled:
            costs = rescaled(
                self.units, self.config, self.model, self.batch, self.batch.holding(size)
            )
            slopes_s.append(np.array([cost.to_json()[:3] for cost in costs]) - times_s)
        return np.cumsum([np.zeros((3, 3)), *np.stack(slopes_s, axis=-1)], axis=0)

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
            times[..., :2] += self.rates.copy(self.boundary_bytes)
        return times

    @property
    def room_bytes(self) -> float:
        """What all stages together have left for activations."""
        state = sum(self.state.device_bytes(self.state.whole))
        return sum(self.budgets) - state - self.lent_gradient_bytes([(0, len(self.units))])

    @property
    def network(self) -> Network | None:
        """None where the mesh fits in one node."""
        network = self.rates.network
        return (
            replace(network, devices=self.mesh.size) if network.node(self.mesh.size - 1) else None
        )

    def _transfer_s(self, placement: tuple[int, ...]) -> Sequence[float]:
        """The time at each chunk boundary. Emulated stages send nothing, and at no fixed cost."""
        added_s = (self.config.hardware.p2p_latency_ms or 0.0) / 1e3
        stage_s = float(self._ends[0][-1].sum()) / sum(1 / slow for slow in self.slowness)
        size_bytes = 0 if self.emulated else self.boundary_bytes
        fixed_s = self.rates.message_s * self.emulated
        traffic = Traffic(self.rates.network, self.mesh, added_s, fixed_s, size_bytes, stage_s)
        return traffic.transfer_s(placement)

    def waiting_bytes(self, placement: tuple[int, ...], stage: int) -> float:
        """The buffers of the receives that gloo posts early. NCCL posts none."""
        links = () if self.batch.cuda else slow_links(self.transfer_s(placement))
        ahead = sum(link.receives_ahead for link in links if stage in link.stages)
        return ahead * self.buffer_bytes

    def reduce_s(self, held: ParamShare, beside_s: float) -> float:
        return 0.0 if self.emulated else self.state.reduce_s(held, beside_s)

    def optimizer_s(self, held: ParamShare, slowness: float = 1.0) -> float:
        return 0.0 if self.emulated else self.state.optimizer_s(held, self.update_s * slowness)

    def agree_s(self, bounds: Sequence[int], placement: Sequence[int]) -> float:
        """The time to sum tied gradients between stages, and the norm among all ranks."""
        far_s = self.round_trips_s(placement)
        if self.emulated or self.mesh.size == 1:
            return far_s
        return 2 * self.rates.message_s + self.state.tied_s(bounds, placement) + far_s

    def round_trips_s(self, placement: Sequence[int]) -> float:
        """Rank 0 ends its passes last, so a far rank gets the step's sums one delay later. On gloo,
        the notice of its next receive takes another. Each further exchange is a round trip."""
        links = slow_links(self.transfer_s(tuple(placement)))
        delay_s = max((link.delay_s for link in links if link.is_far), default=0.0)
        further = (self.model.router_loss is not None) + loss_of(self.config.loss).has_open_metrics
        return (1 + (not self.batch.cuda) + 2 * further) * delay_s
