"""The schedules, chunk counts and microbatch sizes that a config leaves open."""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from math import ceil, gcd, isqrt
from typing import NamedTuple

from trainer.config.batch import MAX_ACTIONS, resolve_batch, within_action_limit
from trainer.config.keys import MAX_MICROBATCHES, show
from trainer.config.mesh import Mesh
from trainer.config.schema import Config, TrainConfig
from trainer.data.tree.batching import Batching
from trainer.errors import InputError
from trainer.models.units import ModelSpec
from trainer.planning.plan import Layout
from trainer.planning.search.partition import Bounds, uniform
from trainer.planning.steps.batching import open_counts
from trainer.planning.steps.sample import sample_of
from trainer.planning.steps.slices import open_slice_counts
from trainer.schedule import registry
from trainer.schedule.actions import NO_LEAD, Lead, Schedule

_CHUNKS = (2, 3, 4)
PLAINEST = "1f1b"


class Option(NamedTuple):
    schedule: str
    chunks: int
    microbatches: int
    micro_batch_size: float  # for examples, the mean
    lead: Lead = NO_LEAD

    def build(self, stages: int) -> Schedule:
        return registry.build(self.schedule, stages, self.microbatches, self.chunks, lead=self.lead)

    def shape(self, stages: int) -> "ScheduleShape":
        return _shape(self.schedule, stages, self.chunks)

    def actions(self, stages: int) -> int:
        return (2 + self.shape(stages).split) * stages * self.chunks * self.microbatches

    def complexity(self, stages: int) -> tuple[int, bool]:
        return self.chunks, self.shape(stages).split


class ScheduleShape(NamedTuple):
    placement: tuple[int, ...]
    split: bool  # whether the backward is run as I and W


@cache
def _shape(name: str, stages: int, chunks: int) -> ScheduleShape:
    schedule = registry.build(name, stages, 1, chunks)
    return ScheduleShape(schedule.placement, schedule.split)


def mesh_overrides(mesh: Mesh, model: ModelSpec) -> tuple[str, ...]:
    """The overrides that give this mesh. A mixture's open mesh.ep would be searched again."""
    undivided = ["mesh.ep=1"] if model.experts and mesh.ep == 1 else []
    return (*mesh.overrides(), *undivided)


def budget_override(budgets_gib: Sequence[float], digits: int) -> str:
    """The override that gives each stage its budget, with one number where they are equal."""
    each = [f"{size:.{digits}g}" for size in budgets_gib]
    return "memory.budget_gib=" + (each[0] if len(set(each)) == 1 else f"[{','.join(each)}]")


def batching_overrides(batching: Batching, model: ModelSpec) -> tuple[str, ...]:
    """A given limit allows slices. Trunks without them have the limit that their count implies."""
    limit = "auto" if batching.open_trunks and not batching.slices else batching.max_tokens
    return (
        f"schedule.microbatches={batching.microbatches}",
        f"train.micro_batch_tokens={limit}",
        *[f"schedule.open_trunks={batching.open_trunks}"] * model.can_lend,
    )


def row_overrides(size: int, slices: Sequence[int]) -> tuple[str, ...]:
    """The overrides that give microbatches of so many rows, or of these slices of one."""
    whole = f"train.micro_batch_size={size}"
    if not slices:
        return (whole,)
    return whole, f"train.micro_batch_tokens={slices[0]}", f"schedule.open_trunks={len(slices) - 1}"


def batch_overrides(config: Config, model: ModelSpec, layout: Layout) -> tuple[str, ...]:
    """The overrides that give the layout's global batch and microbatches."""
    if not layout.batching:
        count = f"schedule.microbatches={layout.whole_microbatches}"
        return count, *row_overrides(layout.micro_batch_size, layout.slices)
    unset = ["train.micro_batch_size=null"] if config.train.micro_batch_size else []
    total = f"train.global_batch_size={layout.global_batch_size}"
    return (*batching_overrides(layout.batching, model), total, *unset)


def divisors(number: int) -> list[int]:
    low = [n for n in range(1, isqrt(number) + 1) if number % n == 0]
    return sorted({*low, *(number // n for n in low)})


def batch_shapes(
    config: Config, model: ModelSpec, mesh: Mesh, lends: bool = False
) -> dict[float, int]:
    """The number of microbatches at each of the open sizes, the smallest first.

    With `lends`, these are the sizes for trunks and slices. One of the two kinds may have none.
    """
    sample = sample_of(config, model, mesh.dp)
    settled = resolve_batch(config, mesh.dp, sample is not None)
    if sample:
        counts = open_counts(settled, model, mesh, sample, lends)
        shapes = {sample.global_batch_size / mesh.dp / count: count for count in reversed(counts)}
        return _within_limits(config, model, mesh, shapes, lends)
    slices = open_slice_counts(settled, model, mesh)
    if lends:
        return slice_shapes(config, model, mesh, [n for n in slices if n > 1], slices[0] == 1)
    return row_shapes(config, model, mesh) if slices[0] == 1 else {}


def _within_limits(
    config: Config,
    model: ModelSpec,
    mesh: Mesh,
    counts: dict[float, int],
    is_optional: bool = False,
) -> dict[float, int]:
    """Keep the counts whose schedules can be built. Unless `is_optional`, refuse to keep none."""
    each = Option(*schedules(config, model, mesh)[0], 1, 1).actions(mesh.pp)
    if not counts or (is_optional and min(counts.values()) * each > MAX_ACTIONS):
        return {}
    return within_action_limit(counts, mesh.pp, each)


def slice_shapes(
    config: Config, model: ModelSpec, mesh: Mesh, slices: Sequence[int], is_optional: bool = False
) -> dict[float, int]:
    """The same for rows that are each cut into one of these numbers of slices."""
    train = resolve_batch(config, mesh.dp).train
    assert train.global_batch_size
    _check_ramp(train, mesh.dp)
    rows = max([train.global_batch_size, *(size for _, size in train.batch_ramp)]) // mesh.dp
    most = {1 / n: rows * n for n in reversed(slices) if rows * n <= MAX_MICROBATCHES}
    if not (most or is_optional):
        raise InputError(
            f"{slices[0]} slices for each of {rows} rows make {rows * slices[0]:,} microbatches in "
            f"a step, and the limit is {MAX_MICROBATCHES:,}. Raise train.micro_batch_tokens or "
            "mesh.dp."
        )
    allowed = _within_limits(config, model, mesh, most, is_optional)
    return {size: round(train.global_batch_size // mesh.dp / size) for size in allowed}


def row_shapes(config: Config, model: ModelSpec, mesh: Mesh) -> dict[float, int]:
    """The same for rows, whose sizes must keep the global batch, and divide a ramp's."""
    train = resolve_batch(config, mesh.dp).train
    assert train.global_batch_size
    _check_ramp(train, mesh.dp)
    batches = [train.global_batch_size, *(size for _, size in train.batch_ramp)]
    largest = max(batches) // mesh.dp
    sizes = (
        [train.micro_batch_size] if train.micro_batch_size else divisors(gcd(*batches) // mesh.dp)
    )
    sizes = _within_token_limit(config, sizes)
    most: dict[float, int] = {n: largest // n for n in sizes if largest // n <= MAX_MICROBATCHES}
    if not most:
        raise InputError(
            f"train.batch_ramp={show(train.batch_ramp)} allows microbatches of at most "
            f"{sizes[-1]}, which makes {largest // sizes[-1]} in a step, and the limit is "
            f"{MAX_MICROBATCHES}. Use sizes that are closer together and share a larger factor."
        )
    allowed = _within_limits(config, model, mesh, most)
    sizes = [size for size in sizes if size in allowed]
    # An emulated microbatch takes the same time at any size, so its size cannot be weighed.
    sizes = sizes if model.backend.computes else sizes[:1]
    return {size: train.global_batch_size // mesh.dp // size for size in sizes}


def _within_token_limit(config: Config, sizes: list[int]) -> list[int]:
    """Only a microbatch of one row can be sliced."""
    limit = config.train.micro_batch_tokens
    seq_len = config.data.seq_len
    if kept := [size for size in sizes if not limit or size * seq_len <= limit]:
        return kept
    raise InputError(
        f"train.micro_batch_tokens={limit} is less than the smallest microbatch, which is "
        f"{sizes[0]} rows of data.seq_len={seq_len}. Use train.micro_batch_tokens="
        f"{sizes[0] * seq_len} or more, or train.micro_batch_size=1 without schedule.microbatches."
    )


def _check_ramp(train: TrainConfig, dp: int) -> None:
    each = dp * (train.micro_batch_size or 1)
    if odd := [size for _, size in train.batch_ramp if size % each]:
        factors = f"mesh.dp={dp}"
        if train.micro_batch_size:
            factors += f" × train.micro_batch_size={train.micro_batch_size} = {each}"
        rounded = [[step, ceil(size / each) * each] for step, size in train.batch_ramp]
        raise InputError(
            f"train.batch_ramp={show(train.batch_ramp)} has a global batch of {odd[0]}, which is "
            f"not a multiple of {factors}. Use 'train.batch_ramp={show(rounded)}', or factors "
            "that divide every size."
        )


def schedules(config: Config, model: ModelSpec, mesh: Mesh) -> list[tuple[str, int]]:
    """Return the open schedules with their chunks per stage, 1F1B first. Raise if none works."""
    name = config.schedule.kind
    chunks = _asked_chunks(config, model, mesh)
    if name != "auto":
        registry.build(name, 1, 1, chunks)  # refuses a name, or a number of chunks that it lacks
    names = sorted(registry.KINDS, key=lambda n: n != PLAINEST) if name == "auto" else [name]
    found = [
        (name, count)
        for name in names
        for fixed in [registry.KINDS[name].chunks]
        for count in ((fixed,) if fixed else (chunks,) if chunks else _CHUNKS)
        if chunks in (None, count) and (fixed or count > 1 or len(names) == 1)
    ]
    most = model.layers if config.partition.kind == "uniform" else len(model.units)
    possible = [(name, count) for name, count in found if count * mesh.pp <= most] or found[:1]
    if (count := possible[0][1]) * mesh.pp > len(model.units):
        way_out = f"mesh.pp={len(model.units) // count}" if count <= len(model.units) else ""
        raise InputError(
            f"mesh.pp={mesh.pp} with {count} chunk{'s' * (count > 1)} per stage needs "
            f"{count * mesh.pp} units, and model.layers={model.layers} gives {len(model.units)}. "
            f"Use {way_out + ' or less' if way_out else 'fewer schedule.chunks'}"
            f"{', or schedule=1f1b' * (count > 1 and mesh.pp <= len(model.units))}."
        )
    return possible if mesh.pp > 1 else possible[:1]


def _asked_chunks(config: Config, model: ModelSpec, mesh: Mesh) -> int | None:
    chunks = config.schedule.chunks
    cuts = config.partition.cuts
    if cuts is None:
        return chunks
    kind = registry.KINDS.get(config.schedule.kind)
    chunks = chunks or (kind and kind.chunks) or max(1, round((len(cuts) + 1) / mesh.pp))
    if len(cuts) != (wanted := chunks * mesh.pp - 1):
        way_out = "fewer stages or chunks"
        if wanted < len(model.units):
            example = [model.cut(bound) for bound in uniform(model, range(wanted + 1))[1:-1]]
            way_out = f"cuts such as partition.cuts={show(example)}"
        raise InputError(
            f"partition.cuts={show(cuts)} has {len(cuts)}, and mesh.pp={mesh.pp} with {chunks} "
            f"chunk{'s' * (chunks > 1)} per stage needs {wanted}. Use {way_out}."
        )
    return chunks


def fixed_bounds(config: Config, model: ModelSpec, placement: Sequence[int]) -> Bounds | None:
    """The cuts, where the config does not leave them to the search."""
    cuts = config.partition.cuts
    if cuts is None:
        fixed = config.partition.kind == "uniform" or len(placement) == 1
        return uniform(model, placement) if fixed else None
    step = 1 / model.units_per_layer
    if any(not 0 <= cut <= model.layers or cut % step for cut in cuts):
        raise InputError(
            f"partition.cuts={show(cuts)} has a cut that is not between two units. Use multiples "
            f"of {step:g} from 0 to model.layers={model.layers}."
        )
    if any(a >= b for a, b in pairwise(cuts)):
        raise InputError(
            f"partition.cuts={show(cuts)} leaves a chunk empty. List different cuts, lowest first."
        )
    return (0, *map(model.bound, cuts), len(model.units))
