"""Other layouts, planned on the times that the run measured."""

from dataclasses import astuple, replace
from functools import cached_property
from typing import NamedTuple

from trainer.config.keys import show
from trainer.config.schema import Config, PartitionConfig
from trainer.diagnosis.evidence import Evidence
from trainer.errors import InputError
from trainer.planning.costs.table import UnitCost
from trainer.planning.costs.workload import Workload
from trainer.planning.plan import Layout, Plan
from trainer.planning.planner import replan, with_batch
from trainer.planning.search.options import batch_overrides, divisors, row_overrides
from trainer.planning.steps.batching import least_slice
from trainer.planning.steps.slices import slice_lengths

_SLICES = (2, 4, 8, 16)


class Change(NamedTuple):
    """What a remedy does differently. All that it leaves out stays as in the run."""

    recut: bool = False
    schedule: str | None = None  # a name or auto; the cuts are then searched too
    split: int = 1  # each microbatch becomes so many
    growth: int = 1  # so many times the sequences in a step, and so many times the microbatches
    memory: str | None = None
    latency_ms: float | None = None
    links: tuple[tuple[float, ...], ...] = ()  # all of hardware.links

    @property
    def resizes(self) -> bool:
        return self.split * self.growth > 1


class Remedy(NamedTuple):
    plan: Plan
    overrides: tuple[str, ...]
    gain: float  # the share of the step that it saves, for the same number of sequences


class Remedies:
    def __init__(self, config: Config, evidence: Evidence) -> None:
        self._config = config
        self._evidence = evidence
        self._plan = evidence.plan
        self.searched = config.partition.kind not in ("uniform", "manual")
        self._tried: dict[Change, Remedy | None] = {}

    def attempt(self, change: Change) -> Remedy | None:
        """Return None if the changed layout cannot work, or does not fit in memory."""
        if change not in self._tried:
            self._tried[change] = None
            if (plan := self._replan(change)) and plan.fits and self._baseline:
                step_s = self._evidence.step_s
                new_s = step_s + plan.predicted.step_s - self._baseline.predicted.step_s
                growth = plan.layout.global_batch_size / self._plan.layout.global_batch_size
                gain = 1 - new_s / growth / step_s
                self._tried[change] = Remedy(plan, self._overrides(change, plan), gain)
        return self._tried[change]

    @property
    def splits(self) -> list[int]:
        """The numbers of parts that a microbatch can be split into, from 1 up, with no document
        sliced that was whole."""
        if steps := self._plan.steps:
            return [2**n for n in range(max(1, int(steps.typical.documents)).bit_length())]
        return divisors(self._plan.layout.micro_batch_size)

    @property
    def slicing_splits(self) -> list[int]:
        """The further numbers that slices allow."""
        config = self._config
        steps = self._plan.steps
        if not self._evidence.model.can_lend:
            return []
        tokens = self._plan.layout.mean_microbatch_size * config.data.seq_len
        most = (steps.typical.tokens if steps else tokens) / least_slice(config)
        return [parts for n in _SLICES if (parts := n * self.splits[-1]) <= most]

    @cached_property
    def _baseline(self) -> Plan | None:
        return self._replan(Change())

    def _replan(self, change: Change) -> Plan | None:
        config = self._config
        layout = self._plan.layout
        model = self._evidence.model
        like = self._plan
        units = self._evidence.measured.units
        size = None
        count = layout.schedule.microbatches * change.split * change.growth
        if not layout.batching:  # the planner carries the times of examples to a new size itself
            like = replace(like, layout=self._split_rows(change.split))
            units = self._units(like)
            size = like.layout.micro_batch_size
            count //= max(1, len(like.layout.slices))
        schedule = replace(
            config.schedule,
            kind=change.schedule or layout.schedule.name,
            microbatches=count,
            chunks=None if change.schedule else layout.schedule.chunks,
        )
        partition = PartitionConfig("manual", list(self._plan.cuts))
        recut = change.recut or change.schedule or (self.searched and change.resizes)
        # During a ramp, the changed layout must also fit the full batch that comes after it.
        ramp = config.train.batch_ramp
        if ramp and (full := config.train.global_batch_size or 0) > layout.global_batch_size:
            ramp = [*ramp, [ramp[-1][0] + 1, full]]
        config = replace(
            config,
            schedule=schedule,
            partition=PartitionConfig("analytic") if recut else partition,
            memory=replace(config.memory, kind=change.memory or config.memory.kind),
            train=replace(
                config.train,
                batch_ramp=ramp,
                micro_batch_size=size,
                global_batch_size=layout.global_batch_size * change.growth,
            ),
        )
        if change.latency_ms:
            hardware = replace(config.hardware, p2p_latency_ms=change.latency_ms)
            config = replace(config, hardware=hardware)
        if change.links:
            hardware = replace(config.hardware, links=list(map(list, change.links)))
            config = replace(config, hardware=hardware)
        try:
            return replan(config, model, like, units, self._evidence.measured.slowness)
        except InputError:
            return None

    def _split_rows(self, parts: int) -> Layout:
        """Return the run's layout with its microbatches of rows in so many parts."""
        layout = self._plan.layout
        size = layout.mean_microbatch_size / parts
        if size >= 1 or parts == 1:
            return replace(layout, micro_batch_size=layout.micro_batch_size // parts)
        slices = slice_lengths(self._config, self._evidence.model, layout.mesh, round(1 / size))
        return replace(layout, micro_batch_size=1, slices=slices)

    def _units(self, like: Plan) -> tuple[UnitCost, ...]:
        """The measured times, carried to another microbatch size by the hardware's rates."""
        measured = self._evidence.measured
        if like.layout.mean_microbatch_size == measured.micro_batch_size:
            return measured.units
        new, old = (
            Workload.of_data(self._config, self._evidence.model, like.layout.mesh, size).units
            for size in (like.layout.mean_microbatch_size, measured.micro_batch_size)
        )
        return tuple(
            UnitCost(*(time * a / b if b else time for time, a, b in zip(*times, strict=True)))
            for times in zip(*(map(astuple, u) for u in (measured.units, new, old)), strict=True)
        )

    def _overrides(self, change: Change, plan: Plan) -> tuple[str, ...]:
        """Return overrides that give `plan` when they are appended to the run's own command.
        The changed keys come first, then those that only keep the planner from choosing anew."""
        config = self._config
        layout = plan.layout
        old = self._plan.layout
        changed = [f"memory={change.memory}"] if change.memory else []
        kept: list[str] = []
        if change.latency_ms:
            changed.append(f"hardware.p2p_latency_ms={change.latency_ms:g}")
        if change.links:
            changed.append(f"hardware.links={show(list(map(list, change.links)))}")
        if change.resizes or layout.schedule.lead.trunks or not config.train.micro_batch_size:
            (changed if change.resizes else kept).extend(self._batch_overrides(change, plan))
        name = layout.schedule.name
        chunks = layout.schedule.chunks
        same = (name, chunks) == (old.schedule.name, old.schedule.chunks)
        schedule = [f"schedule={name}"]
        if name == "interleaved" or config.schedule.chunks:
            schedule.append(f"schedule.chunks={chunks}")
        (kept if same else changed).extend(schedule)
        moved = plan.cuts != self._plan.cuts
        if plan.cuts and (moved or self.searched or config.partition.rebalance):
            cuts = ",".join(f"{cut:g}" for cut in plan.cuts)
            partition = ["partition=manual", f"partition.cuts=[{cuts}]"]
            if config.partition.from_run:
                partition.append("partition.from_run=null")
            (changed if moved else kept).extend(partition)
        return (*changed, *kept)

    def _batch_overrides(self, change: Change, plan: Plan) -> tuple[str, ...]:
        """During a ramp, the plan has a smaller batch than the one that these keys set."""
        config = self._config
        layout = plan.layout
        total = config.train.global_batch_size or self._plan.layout.global_batch_size
        total *= change.growth
        if layout.batching:
            full = with_batch(config, self._evidence.model, plan, total)
            return batch_overrides(config, self._evidence.model, full.layout)
        size = layout.micro_batch_size
        return (
            f"schedule.microbatches={total // (size * layout.mesh.dp)}",
            *row_overrides(size, layout.slices),
            f"train.global_batch_size={total}",
        )
