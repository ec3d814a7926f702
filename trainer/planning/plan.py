"""All that is decided before a step runs, and its stored form."""

from dataclasses import asdict, astuple, dataclass
from typing import Any

from trainer.config.mesh import Mesh
from trainer.errors import InputError
from trainer.models.units import Recompute
from trainer.planning.costs import UnitCost
from trainer.schedule import registry, transfers
from trainer.schedule.actions import Action, ChunkCost, Program, Schedule
from trainer.schedule.simulator import simulate
from trainer.schedule.timeline import Timeline

FORMAT = 1


@dataclass(frozen=True)
class Layout:
    """The part of a plan that the engine executes."""

    mesh: Mesh
    schedule: Schedule
    programs: tuple[Program, ...]  # per stage
    bounds: tuple[int, ...]  # chunk c holds units bounds[c] to bounds[c + 1]
    recompute: tuple[Recompute, ...]  # per unit
    micro_batch_size: int
    zero: int

    @property
    def global_batch_size(self) -> int:
        return self.micro_batch_size * self.schedule.microbatches * self.mesh.dp

    def units(self, chunk: int) -> range:
        return range(self.bounds[chunk], self.bounds[chunk + 1])


@dataclass(frozen=True)
class StagePlan:
    """`params` counts the whole stage's; sizes and times are those of one of its ranks."""

    params: int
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


@dataclass(frozen=True)
class Prediction:
    step_s: float
    span_s: float
    idle_fraction: float
    tokens_per_s: float
    tflops_per_device: float  # of the model itself: recomputation does not count
    mfu: float | None  # where the device's peak is known
    device_hours: float | None  # where the number of steps is known


@dataclass(frozen=True)
class Alternative:
    """A layout that was weighed. Without `memory_gib` it was ruled out by a lower bound."""

    overrides: tuple[str, ...]
    step_s: float | None  # None where it does not fit
    memory_gib: float | None
    verdict: str


@dataclass(frozen=True)
class Plan:
    layout: Layout
    cuts: tuple[float, ...]
    costs: str  # where the times come from: profiled, measured, analytic or emulated
    unit_costs: tuple[UnitCost, ...]  # without tp's collectives
    chunk_costs: tuple[ChunkCost, ...]  # with them, and with recomputation
    transfer_s: tuple[float, ...]  # per chunk boundary
    fitted: bool  # whether the schedule's order was changed to suit the costs
    budget_gib: float
    stages: tuple[StagePlan, ...]
    predicted: Prediction
    pins: tuple[str, ...]  # the overrides that give this layout again
    limit: str = ""  # what keeps the step from being shorter
    warnings: tuple[str, ...] = ()
    runners_up: tuple[Alternative, ...] = ()
    meshes: tuple[Alternative, ...] = ()  # best first, where the mesh was searched for

    @property
    def fits(self) -> bool:
        return all(stage.memory_gib <= self.budget_gib for stage in self.stages)

    def timeline(self) -> Timeline:
        return simulate(self.layout.schedule, self.chunk_costs, self.transfer_s)

    def to_json(self) -> dict[str, Any]:
        layout, mesh, schedule = self.layout, self.layout.mesh, self.layout.schedule
        order = [
            " ".join(f"{kind}{chunk}.{n}" for kind, chunk, n in actions)
            for actions in (schedule.actions if self.fitted else ())
        ]
        return {
            "format": FORMAT,
            "mesh": {"pp": mesh.pp, "tp": mesh.tp, "dp": mesh.dp},
            "sequence_parallel": mesh.sequence_parallel,
            "schedule": schedule.name,
            "chunks": schedule.chunks,
            "microbatches": schedule.microbatches,
            "micro_batch_size": layout.micro_batch_size,
            "global_batch_size": layout.global_batch_size,
            "cuts": list(self.cuts),
            "zero": layout.zero,
            "fits": self.fits,
            "budget_gib": self.budget_gib,
            "costs": self.costs,
            "stages": [asdict(stage) for stage in self.stages],
            "predicted": asdict(self.predicted),
            "limit": self.limit,
            "warnings": list(self.warnings),
            "overrides": list(self.pins),
            "runners_up": [_flat(other) for other in self.runners_up],
            "meshes": [_flat(other) for other in self.meshes],
            "detail": {
                "bounds": list(layout.bounds),
                "recompute": list(layout.recompute),
                "order": order,
                "unit_costs_s": [list(astuple(cost)) for cost in self.unit_costs],
                "chunk_costs_s": [list(cost) for cost in self.chunk_costs],
                "transfer_s": list(self.transfer_s),
            },
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Plan":
        if isinstance(number := stored.get("format"), int) and number > FORMAT:
            raise InputError(
                f"The plan has format {number}, and this version of Stagewise reads up to "
                f"{FORMAT}. Upgrade Stagewise."
            )
        try:
            return _read(stored)
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(f"The stored plan is damaged ({error!r}).") from None


def _flat(other: Alternative) -> dict[str, Any]:
    return asdict(other) | {"overrides": list(other.overrides)}


def _action(word: Any) -> Action:
    chunk, microbatch = word[1:].split(".")
    return Action(word[0], int(chunk), int(microbatch))


def _read(stored: dict[str, Any]) -> Plan:
    detail = stored["detail"]
    mesh = Mesh(**stored["mesh"], sequence_parallel=stored["sequence_parallel"])
    schedule = registry.build(stored["schedule"], mesh.pp, stored["microbatches"], stored["chunks"])
    if order := tuple(tuple(map(_action, line.split())) for line in detail["order"]):
        schedule = Schedule(schedule.name, schedule.microbatches, schedule.placement, order)
    costs = tuple(ChunkCost(*cost) for cost in detail["chunk_costs_s"])
    transfer_s = tuple(detail["transfer_s"])
    runners_up, meshes = (
        tuple(Alternative(**row | {"overrides": tuple(row["overrides"])}) for row in stored[key])
        for key in ("runners_up", "meshes")
    )
    return Plan(
        layout=Layout(
            mesh,
            schedule,
            transfers.programs(schedule, costs, transfer_s),
            tuple(detail["bounds"]),
            tuple(detail["recompute"]),
            stored["micro_batch_size"],
            stored["zero"],
        ),
        cuts=tuple(stored["cuts"]),
        costs=stored["costs"],
        unit_costs=tuple(UnitCost(*cost) for cost in detail["unit_costs_s"]),
        chunk_costs=costs,
        transfer_s=transfer_s,
        fitted=bool(order),
        budget_gib=stored["budget_gib"],
        stages=tuple(StagePlan(**stage) for stage in stored["stages"]),
        predicted=Prediction(**stored["predicted"]),
        pins=tuple(stored["overrides"]),
        limit=stored["limit"],
        warnings=tuple(stored["warnings"]),
        runners_up=runners_up,
        meshes=meshes,
    )
