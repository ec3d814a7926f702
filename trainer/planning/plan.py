"""Everything that is decided before a step runs, and its stored form.

Users' scripts and old checkpoints rely on the stored names. Those of a stage, a prediction and an
alternative are their fields. A field that the first release did not write must have a default.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import cast

from trainer.config.mesh import Mesh
from trainer.data.tree.batching import Batching
from trainer.errors import InputError
from trainer.models.units import Recompute
from trainer.planning.costs.table import UnitCost
from trainer.planning.network import Network
from trainer.planning.steps.sizes import StepSizes
from trainer.runs.files import FORMAT, Json, as_json, parse
from trainer.schedule import registry, transfers
from trainer.schedule.actions import NO_LEAD, Action, ActionKind, ChunkCost, Lead, Program, Schedule
from trainer.schedule.checker import check, check_blocking
from trainer.schedule.links import SlowLink, slow_links, transfer_times
from trainer.schedule.posting import posted_early, posted_late
from trainer.schedule.simulator import simulate
from trainer.schedule.timeline import Timeline
from trainer.schedule.trunks import for_parents, slice_parents


@dataclass(frozen=True)
class Layout:
    """The part of a plan that the engine executes.

    For examples, `schedule` is that of a typical step, and `batching` gives each step's number of
    microbatches. Its backwards are numbered as if there were no trunks.
    """

    mesh: Mesh
    schedule: Schedule
    programs: tuple[Program, ...]  # per stage
    bounds: tuple[int, ...]  # chunk c holds units bounds[c] to bounds[c + 1]
    recompute: tuple[Recompute, ...]  # per unit
    micro_batch_size: int  # for examples, the mean, rounded up
    zero: int
    compiled: bool = False
    # The planned times, by which receives are posted on NCCL. Without them, all chunks are alike.
    chunk_costs: tuple[ChunkCost, ...] = field(default=(), compare=False)
    transfer_s: Sequence[float] = field(default=(), compare=False)
    global_batch_size: int = field(kw_only=True)
    batching: Batching | None = field(default=None, kw_only=True)  # None for rows
    # The lengths into which each row is cut, a microbatch each. It is empty for whole rows.
    slices: tuple[int, ...] = field(default=(), kw_only=True)

    @property
    def slow_links(self) -> tuple[SlowLink, ...]:
        return slow_links(self.transfer_s)

    @property
    def has_far_link(self) -> bool:
        return any(link.is_far for link in self.slow_links)

    @property
    def mean_microbatch_size(self) -> float:
        """The sequences in a microbatch of a typical step."""
        if not self.batching:
            return 1 / len(self.slices) if self.slices else self.micro_batch_size
        return self.global_batch_size / (self.mesh.dp * self.schedule.microbatches)

    @property
    def whole_microbatches(self) -> int:
        """The number of microbatches before any row is sliced, which the config's key counts."""
        return self.schedule.microbatches // max(1, len(self.slices))

    def with_microbatches(self, count: int) -> "Layout":
        """Return the layout with the schedule and the programs for a step of so many microbatches.

        Another number than the planned one gets the plain order, for which the search made room.
        """
        if count == self.schedule.microbatches:
            return self
        schedule = registry.resized(self.schedule, count)
        programs = transfers.programs(schedule, self.chunk_costs, self.transfer_s or 0.0)
        check(schedule, programs)
        return replace(self, schedule=schedule, programs=programs)

    def units(self, chunk: int) -> range:
        return range(self.bounds[chunk], self.bounds[chunk + 1])

    def step_programs(self, on_nccl: bool) -> tuple[Program, ...]:
        """Posting receives later takes no more buffers. The plan counts those posted early."""
        if not on_nccl:
            return tuple(posted_early(program, self.slow_links) for program in self.programs)
        late = posted_late(self.programs, self._timeline(self.schedule), self.slow_links)
        check(self.schedule, late)
        return late

    def evaluation_programs(self, on_nccl: bool) -> tuple[Program, ...]:
        programs = transfers.forward_only(self.schedule)
        if not on_nccl:
            return programs
        late = posted_late(programs, self._timeline(self.schedule.forwards()), self.slow_links)
        check_blocking(self.schedule.name, late)
        return late

    def _timeline(self, schedule: Schedule) -> Timeline:
        costs = self.chunk_costs or (ChunkCost(1.0, 1.0, 1.0),) * len(schedule.placement)
        return simulate(schedule, costs, self.transfer_s or 0.0)


@dataclass(frozen=True)
class StagePlan:
    """The sizes and times of one rank of a stage."""

    params: int  # of the whole stage
    memory_gib: float  # at its peak: the sum of the next four
    weights_gib: float
    gradients_gib: float
    optimizer_gib: float
    activations_gib: float  # with workspace and transfer buffers
    peak_stash: float
    utilization: float
    work_s: float  # per microbatch, with recomputation
    recompute_s: float  # per microbatch
    reduce_s: float
    optimizer_s: float
    budget_gib: float
    host_memory_gib: float = 0.0  # for an offloaded optimizer, and a background save's copy


@dataclass(frozen=True)
class Prediction:
    step_s: float
    span_s: float
    idle_fraction: float
    tokens_per_s: float
    tflops_per_device: float  # of the model itself: recomputation does not count
    mfu: float | None  # where the device's peak is known
    # Of the whole run, where its length is known.
    device_hours: float | None = None
    days: float | None = None
    cost: float | None = None  # in the currency of hardware.price_per_hour


@dataclass(frozen=True)
class Alternative:
    """A layout that the search considered and did not choose."""

    overrides: tuple[str, ...]
    step_s: float | None  # None where it does not fit
    memory_gib: float | None  # None where a lower bound ruled it out
    verdict: str


@dataclass(frozen=True)
class Plan:
    layout: Layout
    cuts: tuple[float, ...]
    costs: str  # where the times come from: profiled, measured, analytic or emulated
    unit_costs: tuple[UnitCost, ...]  # without collectives, on the fastest kind of device
    chunk_costs: tuple[ChunkCost, ...]  # with them, and with recomputation
    transfer_s: Sequence[float]  # per chunk boundary
    fitted: bool  # whether the schedule's order was changed to suit the costs
    budget_gib: float  # the smallest of the stages'
    stages: tuple[StagePlan, ...]
    predicted: Prediction
    pins: tuple[str, ...]  # the overrides that give this layout again
    limit: str = ""  # what keeps the step from being shorter
    bill: tuple[str, ...] = ()  # sentences on the whole run's time and cost
    warnings: tuple[str, ...] = ()
    runners_up: tuple[Alternative, ...] = ()
    meshes: tuple[Alternative, ...] = ()  # best first, where the mesh was searched for
    # For each stage, the slowness that its kind of device explains. It is all ones if left out.
    rated: tuple[float, ...] = ()
    steps: StepSizes | None = None  # None for rows
    network: Network | None = None  # None on one node

    def __post_init__(self) -> None:
        if not self.rated:
            object.__setattr__(self, "rated", (1.0,) * len(self.stages))

    @property
    def fits(self) -> bool:
        return all(stage.memory_gib <= stage.budget_gib for stage in self.stages)

    @property
    def fullest(self) -> int:
        """The stage that has least of its budget left."""
        rooms = [stage.budget_gib - stage.memory_gib for stage in self.stages]
        return rooms.index(min(rooms))

    @property
    def parents(self) -> tuple[int, ...]:
        """The trunk that each microbatch of a typical step reads, or -1."""
        count = self.layout.schedule.microbatches
        if self.layout.slices:
            return slice_parents(count, len(self.layout.slices))
        sampled = self.steps.parents[:count] if self.steps else ()
        return sampled + (-1,) * (count - len(sampled))

    def timeline(self) -> Timeline:
        schedule = self.layout.schedule
        if schedule.lead.trunks:
            schedule = for_parents(schedule, self.parents)
        return simulate(schedule, self.chunk_costs, self.transfer_s)

    def to_json(self) -> Json:
        layout = self.layout
        mesh = layout.mesh
        schedule = layout.schedule
        order = [
            " ".join(f"{a.kind}{a.chunk}.{a.microbatch}" for a in actions)
            for actions in (schedule.actions if self.fitted else ())
        ]
        return {
            "format": FORMAT,
            "mesh": mesh.named(),
            "sequence_parallel": mesh.sequence_parallel,
            "schedule": schedule.name,
            "chunks": schedule.chunks,
            "microbatches": schedule.microbatches,
            "micro_batch_size": layout.micro_batch_size,
            "global_batch_size": layout.global_batch_size,
            **self._tokens_json(),
            "cuts": list(self.cuts),
            "zero": layout.zero,
            "fits": self.fits,
            "budget_gib": self.budget_gib,
            "costs": self.costs,
            "stages": as_json(self.stages),
            "predicted": as_json(self.predicted),
            "limit": self.limit,
            "warnings": list(self.warnings),
            "overrides": list(self.pins),
            "runners_up": as_json(self.runners_up),
            "meshes": as_json(self.meshes),
            "detail": {
                "bounds": list(layout.bounds),
                "recompute": list(layout.recompute),
                "order": order,
                "unit_costs_s": [cost.to_json() for cost in self.unit_costs],
                "chunk_costs_s": as_json(self.chunk_costs),
                "transfer_s": list(self.transfer_s),
                "bill": list(self.bill),
                "compiled": layout.compiled,
                "rated": list(self.rated),
                **as_json({"network": self.network} if self.network else {}),
                **as_json({"slow_links": layout.slow_links} if layout.slow_links else {}),
                **as_json({"lead": schedule.lead} if schedule.lead != NO_LEAD else {}),
                **as_json({"batching": layout.batching, "steps": self.steps} if self.steps else {}),
            },
        }

    def _tokens_json(self) -> Json:
        if slices := self.layout.slices:
            return {"micro_batch_tokens": max(slices), "slices": list(slices)}
        if not (self.steps and self.layout.batching):
            return {}
        return {
            "micro_batch_tokens": self.layout.batching.max_tokens,
            "share_prefixes": self.layout.batching.share_prefixes,
            "document_tokens": round(self.steps.document_tokens),
            "computed_tokens": round(self.steps.computed_tokens),
            "trained_tokens": round(self.steps.trained_tokens),
        }

    @classmethod
    def from_json(cls, stored: Json) -> "Plan":
        if isinstance(number := stored.get("format"), int) and number > FORMAT:
            raise InputError(
                f"The plan has format {number}, and this version of Stagewise reads up to "
                f"{FORMAT}. Upgrade Stagewise."
            )
        try:
            return _read(stored)
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(f"The stored plan is damaged ({error!r}).") from None


def _action(word: str) -> Action:
    chunk, microbatch = word[1:].split(".")
    return Action(cast(ActionKind, word[0]), int(chunk), int(microbatch))


def _read_layout(stored: Json) -> Layout:
    detail = stored["detail"]
    pp, tp, dp = (stored["mesh"][axis] for axis in ("pp", "tp", "dp"))
    cp, ep = (stored["mesh"].get(axis, 1) for axis in ("cp", "ep"))
    mesh = Mesh(pp=pp, tp=tp, dp=dp, sequence_parallel=stored["sequence_parallel"], cp=cp, ep=ep)
    shape = stored["schedule"], mesh.pp, stored["microbatches"], stored["chunks"]
    schedule = registry.build(*shape, lead=parse(Lead, detail.get("lead", {})))
    if order := tuple(tuple(map(_action, line.split())) for line in detail["order"]):
        schedule = replace(schedule, actions=order)
    costs = parse(tuple[ChunkCost, ...], detail["chunk_costs_s"])
    slow = parse(tuple[SlowLink, ...], detail.get("slow_links", ()))
    transfer_s = transfer_times(detail["transfer_s"], slow)
    return Layout(
        mesh,
        schedule,
        transfers.programs(schedule, costs, transfer_s),
        tuple(detail["bounds"]),
        tuple(detail["recompute"]),
        stored["micro_batch_size"],
        stored["zero"],
        detail.get("compiled", False),
        costs,
        transfer_s,
        global_batch_size=stored["global_batch_size"],
        batching=parse(Batching, detail["batching"]) if "batching" in detail else None,
        slices=parse(tuple[int, ...], stored.get("slices", ())),
    )


def _read(stored: Json) -> Plan:
    detail = stored["detail"]
    layout = _read_layout(stored)
    budget = {"budget_gib": stored["budget_gib"]}  # the first release had none for each stage
    derived = {
        "layout": layout,
        "unit_costs": [UnitCost.from_json(times) for times in detail["unit_costs_s"]],
        "chunk_costs": layout.chunk_costs,
        "fitted": bool(detail["order"]),
        "stages": [budget | stage for stage in stored["stages"]],
        "pins": stored["overrides"],
    }
    return replace(parse(Plan, stored | detail | derived), transfer_s=layout.transfer_s)
