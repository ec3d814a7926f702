"""Plans a forward-only pass over examples, on a job's own ranks.

It holds no gradients, no optimizer state and no stash, so it needs no search over schedules.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from trainer.config.mesh import Mesh
from trainer.config.schema import Config
from trainer.data.tree.batching import Batching
from trainer.models.blocks.block import Microbatch, TreeSize
from trainer.models.units import ModelSpec, Recompute
from trainer.planning.costs.analytic import analytic_profile
from trainer.planning.costs.collectives import collectives
from trainer.planning.costs.rates import Rates
from trainer.planning.costs.workload import INPUT_BYTES, TEACHER_BYTES, microbatch
from trainer.planning.hardware import network_of
from trainer.planning.memory.budget import budgets_bytes
from trainer.planning.memory.state import ModelState
from trainer.planning.plan import Layout
from trainer.planning.search.options import PLAINEST, divisors
from trainer.planning.search.partition import Bounds, balanced, min_max
from trainer.planning.steps.batching import length_multiple
from trainer.schedule import registry, transfers
from trainer.schedule.actions import SENDS_IN_FLIGHT

_USUAL_TOKENS = {"cuda": 4096, "cpu": 1024}  # in a microbatch; more would be no faster
_FILLING = 8  # microbatches for each stage in a round, after which the pipeline drains
_UNSTAGED_ROUND = 2  # microbatches. One stage has nothing to fill, and a stop waits for the round
_BUFFERS = SENDS_IN_FLIGHT + 3  # hidden states: those being sent, two receives, and the input


@dataclass(frozen=True)
class ForwardPlan:
    """A *round* is the microbatches that go through the pipeline before their results are read."""

    layout: Layout
    round_tokens: int  # of all replicas
    peaks_bytes: tuple[float, ...]  # for each stage
    budgets_bytes: tuple[float, ...]

    @property
    def fullest(self) -> int:
        """The stage that has least of its budget left."""
        rooms = [
            room - peak for room, peak in zip(self.budgets_bytes, self.peaks_bytes, strict=True)
        ]
        return rooms.index(min(rooms))

    @property
    def excess_bytes(self) -> float:
        return max(0.0, self.peaks_bytes[self.fullest] - self.budgets_bytes[self.fullest])


def plan_forward(config: Config, model: ModelSpec, longest: int, results: int) -> ForwardPlan:
    """Return the first plan that fits, or else the one that comes nearest.

    `longest` is the longest document, and `results` how many tokens are kept for each target.
    """
    limit = max(_USUAL_TOKENS[config.hardware.device or "cpu"], 2 * longest)
    limit = min(limit, config.train.micro_batch_tokens or limit)
    shares = config.schedule.share_prefixes and model.can_share
    may_lend = model.can_lend and config.schedule.open_trunks != 0
    # A trunk keeps the keys of all its stage's layers, so this is the first thing to give up.
    choices = [(limit, True)] if may_lend and (shares or limit < longest) else []
    choices += [(tokens, False) for tokens in dict.fromkeys((limit, min(limit, longest)))]
    tried = []
    for mesh in _meshes(config, model):
        for tokens, lends in choices:
            batching = _batching(config, mesh, tokens, longest, shares, lends)
            tried.append(_plan(config, model.frozen(), mesh, batching, longest, results))
            if not tried[-1].excess_bytes:
                return tried[-1]
    return min(tried, key=lambda plan: plan.excess_bytes)


def forward_s(config: Config, model: ModelSpec, layout: Layout, typical: TreeSize) -> float:
    """The time between two such microbatches of one replica, by the hardware's rates."""
    mesh = layout.mesh
    times_s = _unit_times_s(
        config, model, mesh, microbatch(config, model, mesh, 1).holding(typical)
    )
    slowest_s = max(sum(times_s[start:stop]) for start, stop in pairwise(layout.bounds))
    return slowest_s * (1 + (mesh.pp - 1) / (_FILLING * mesh.pp))


def _meshes(config: Config, model: ModelSpec) -> Iterator[Mesh]:
    """The job's mesh, whose groups it needs anyway, and then the others with the most replicas."""
    own = Mesh.of(config.mesh)
    node = network_of(config).common
    others = [
        (own.size // (dp * tp), tp, dp, 1)
        for dp in reversed(divisors(own.size))
        for tp in divisors(own.size // dp)
        if node % tp == 0
    ]
    for pp, tp, dp, cp in dict.fromkeys([(own.pp, own.tp, own.dp, own.cp), *others]):
        blocks = model.blocks.values()
        if pp > len(model.units) or any(b.against_tp(tp) or b.against_cp(cp, tp) for b in blocks):
            continue
        is_sharded = tp > 1 and (own.sequence_parallel or tp != own.tp or bool(model.experts))
        most = math.gcd(model.experts or 1, tp * cp * dp)
        for ep in dict.fromkeys((math.gcd(own.ep, most), most)):
            yield Mesh(pp, tp, dp, is_sharded, cp, ep)


def _budgets_bytes(config: Config, mesh: Mesh) -> tuple[float, ...]:
    """Budgets that are given for the job's stages say only what the smallest device has."""
    own = Mesh.of(config.mesh)
    is_by_stage = isinstance(config.memory.budget_gib, list) or config.hardware.stages
    if is_by_stage and mesh.pp != own.pp:
        return (min(budgets_bytes(config, own)),) * mesh.pp
    return budgets_bytes(config, mesh)


def _unit_times_s(config: Config, model: ModelSpec, mesh: Mesh, batch: Microbatch) -> list[float]:
    rates = Rates.of(config)
    costs = analytic_profile(config, model, batch).units
    times_s = {}
    for key, block in model.blocks.items():
        cost = costs[key]
        if block.kind == "head":  # in training, its forward also takes the gradients' products
            products = 2 + any(param.trainable for param in block.params)
            cost = replace(cost, forward_s=cost.forward_s / products)
        waits = collectives(block, model.hidden, batch, mesh, rates, False)
        times_s[key] = waits.added_to(cost, False).forward_s
    return [times_s[unit.cost_key] for unit in model.units]


def _batching(
    config: Config, mesh: Mesh, limit: int, longest: int, shares: bool, lends: bool
) -> Batching:
    """The open trunks can hold the longest document."""
    multiple = length_multiple(config, mesh, limit)
    limit = math.ceil(limit / multiple) * multiple
    return Batching(
        mesh.pp,
        limit,
        length_multiple=multiple,
        share_prefixes=shares,
        open_trunks=math.ceil(longest / limit) if lends else 0,
        slices=lends and limit < longest,
    )


def _plan(
    config: Config, model: ModelSpec, mesh: Mesh, batching: Batching, longest: int, results: int
) -> ForwardPlan:
    limit = batching.max_tokens
    assert limit
    multiple = batching.length_multiple
    tokens = limit if batching.slices else math.ceil(max(limit, longest) / multiple) * multiple
    past = longest if batching.open_trunks else 0
    keys = tokens * longest if batching.share_prefixes else tokens + past
    row = microbatch(config, model, mesh, 1)
    # The head's logits are taken eagerly, which needs more room.
    fullest = replace(row, compiled=False).holding(
        TreeSize(tokens, tokens * longest, tokens, tokens, keys, longest, past)
    )
    footprints = {key: block.footprint(fullest, False) for key, block in model.blocks.items()}
    at_work = [
        footprints[unit.cost_key].stash + footprints[unit.cost_key].workspace
        for unit in model.units
    ]
    loans = (batching.open_trunks + 1) * min(1, longest / tokens) if past else 0
    lent = [loans * unit.block.lent_bytes(fullest) for unit in model.units]
    count = _FILLING * mesh.pp if mesh.pp > 1 else _UNSTAGED_ROUND
    buffers = _BUFFERS * model.boundary_bytes(fullest) + INPUT_BYTES * count * tokens
    kept = TEACHER_BYTES * results * max(count * tokens, longest)
    state = ModelState(config, model, mesh)
    budgets = _budgets_bytes(config, mesh)

    def peak_bytes(start: int, stop: int) -> float:
        weights = state.held([(start, stop)]).weight_bytes
        activations = max(at_work[start:stop]) + sum(lent[start:stop])
        return weights + activations + buffers + kept * (stop == len(model.units))

    def share_of_budget(stage: int, start: int, stop: int) -> float:
        return peak_bytes(start, stop) / max(1.0, budgets[stage])

    stages = range(mesh.pp)
    bounds: Bounds = balanced(_unit_times_s(config, model, mesh, fullest), stages, [1.0] * mesh.pp)
    if any(share_of_budget(stage, *span) > 1 for stage, span in enumerate(pairwise(bounds))):
        bounds = min_max(bounds, share_of_budget)
    schedule = registry.build(PLAINEST, mesh.pp, count)
    no_recomputation: Recompute = "none"
    layout = Layout(
        mesh,
        schedule,
        transfers.programs(schedule),
        bounds,
        (no_recomputation,) * len(model.units),
        micro_batch_size=1,
        zero=0,
        compiled=row.compiled,
        global_batch_size=count * mesh.dp,
        batching=batching,
    )
    peaks = tuple(peak_bytes(*span) for span in pairwise(bounds))
    return ForwardPlan(layout, count * mesh.dp * limit, peaks, budgets)
