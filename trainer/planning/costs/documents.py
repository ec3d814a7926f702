"""What packed documents do to a sequence's cost, and how to deal sequences so that costs are even.

A fused attention kernel takes time for each pair of a query and a key that it sees. All other work
is the same for every sequence.
"""

import heapq
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from trainer.config.schema import Config
from trainer.data.sequences import Sequences
from trainer.errors import InputError
from trainer.models.blocks.block import Block, Microbatch
from trainer.models.units import ModelSpec
from trainer.planning.costs.analytic import analytic_profile
from trainer.planning.costs.rates import Rates, value_bytes
from trainer.planning.plan import Plan
from trainer.planning.steps import uneven
from trainer.schedule.graph import Graph

SAMPLED_SEQUENCES = 32
_LARGEST_GROUP = 8  # of replicas, since each of their ranks reads the whole group's sequences

Positions = NDArray[np.int64]  # (sequences, seq_len)

_pair_shares: dict[str, float] = {}


def visible_pairs(positions: Positions, window: int | None = None) -> NDArray[np.int64]:
    """Count each sequence's pairs of a query and a key that it sees, itself included."""
    return np.minimum(positions + 1, window or positions.shape[1]).sum(axis=1)


def first_rows(config: Config, model: ModelSpec) -> Sequences | None:
    """Return a sample of the training data, if that can be had at once."""
    from trainer.data.peeking import peek_data  # most plans need none of the data's imports

    with suppress(InputError, OSError):  # the step that needs damaged data reports it
        if data := peek_data(config, model.vocab):
            return data.read(0, SAMPLED_SEQUENCES)
    return None


def pair_share(config: Config, model: ModelSpec) -> float:
    """Return the share of causal attention's work that is left within the user's documents.

    It is 1 where the user has given no data, or where that cannot be opened at once.
    """
    data = config.data
    if not (data.document_mask and (data.path or data.dataset)):
        return 1.0
    if (key := repr((data, config.train.seed, config.model, model.vocab))) not in _pair_shares:
        sample = first_rows(config, model)
        whole = math.comb(data.seq_len + 1, 2)
        _pair_shares[key] = float(visible_pairs(sample.positions).mean()) / whole if sample else 1.0
    return _pair_shares[key]


def _flash_flops(block: Block, batch: Microbatch) -> float:
    return sum(kernel.flops for kernel in block.kernels(batch) if kernel.flash)


class SequenceCosts:
    """The modelled cost of a sequence, through the whole model and all three passes."""

    def __init__(self, config: Config, model: ModelSpec) -> None:
        self._config = config
        self._model = model
        self._batch = Microbatch(1, config.data.seq_len, value_bytes(config))
        self._whole = whole = np.arange(config.data.seq_len)[None]
        self._flops_per_pair: dict[int | None, float] = {}  # by window
        documents = config.data.document_mask and model.backend.masks_documents
        for key, count in Counter(unit.cost_key for unit in model.units if documents).items():
            if flops := _flash_flops(block := model.blocks[key], self._batch):
                window = getattr(block, "window", None)
                each = count * flops / int(visible_pairs(whole, window)[0])
                self._flops_per_pair[window] = self._flops_per_pair.get(window, 0.0) + each
        self.vary = bool(self._flops_per_pair)
        self._other_flops = self._other_work() if self.vary else 1.0

    def _other_work(self) -> float:
        """Return the FLOPs that attention would do in the time of a sequence's other kernels."""
        costs = analytic_profile(self._config, self._model, self._batch).units
        whole_s = sum(costs[unit.cost_key].whole_s for unit in self._model.units)
        attention = float(self.attention_flops(self._whole)[0])
        return whole_s * Rates.of(self._config).attention_flops - attention

    def attention_flops(self, positions: Positions) -> NDArray[np.float64]:
        """Sequences are dealt by these alone, so no hardware's rates can change the outcome."""
        flops = np.zeros(len(positions))
        for window, each in self._flops_per_pair.items():
            flops += each * visible_pairs(positions, window)
        return flops

    def totals(self, positions: Positions) -> NDArray[np.float64]:
        """Return each sequence's whole cost, in a unit that is good only for comparing them."""
        return self.attention_flops(positions) + self._other_flops


def dealing_group(replicas: int, replica: int) -> range:
    """Return the replicas that deal their sequences among themselves, this one included."""
    count = math.ceil(replicas / _LARGEST_GROUP)
    edges = [n * replicas // count for n in range(count + 1)]
    return next(range(a, b) for a, b in zip(edges, edges[1:], strict=False) if replica < b)


def deal(costs: NDArray[np.float64], replicas: int, micro_batch_size: int) -> NDArray[np.int64]:
    """Return the sequences' indices as (replica, microbatch, sequence), in the order to run them.

    Equal costs keep the order of the data.
    """
    if costs.min() == costs.max():
        return np.arange(len(costs)).reshape(replicas, -1, micro_batch_size)
    microbatches = _longest_first(costs, len(costs) // micro_batch_size)
    shares = _longest_first(costs[microbatches].sum(axis=1), replicas)
    return microbatches[shares[:, _running_order(shares.shape[1])]]


def _longest_first(costs: NDArray[np.float64], bins: int) -> NDArray[np.int64]:
    """Give each item, from the costliest down, to the lightest bin that is not yet full."""
    members: list[list[int]] = [[] for _ in range(bins)]
    loads = [(0.0, n) for n in range(bins)]
    each = costs.tolist()
    for item in np.argsort(-costs, kind="stable").tolist():
        load, lightest = heapq.heappop(loads)
        members[lightest].append(item)
        if len(members[lightest]) < len(each) // bins:
            heapq.heappush(loads, (load + each[item], lightest))
    return np.array(members)


def _running_order(count: int) -> list[int]:
    """Order microbatches that are sorted from the costliest down: light, then heavy, then light.

    A pipeline fills and drains on light ones, and neighbours cost much the same.
    """
    return [*reversed(range(1, count, 2)), *range(0, count, 2)]


def dealing_gain(costs: SequenceCosts, plan: Plan, steps: Sequence[Positions]) -> float:
    """Simulate the share of these steps' time that dealing saves. Each holds one group's batch."""
    size = plan.layout.micro_batch_size
    graph = Graph(plan.layout.schedule)
    typical = np.mean([costs.totals(positions) for positions in steps])
    after_s = plan.predicted.step_s - plan.predicted.span_s  # the sums and the update

    def step_s(positions: Positions, dealt: bool) -> float:
        replicas = len(positions) // (size * plan.layout.whole_microbatches)
        order = deal(costs.attention_flops(positions) * dealt, replicas, size)
        shares = (costs.totals(positions)[order].mean(axis=2) / typical).tolist()
        return after_s + max(uneven_span_s(graph, plan, share) for share in shares)

    before, after = (sum(step_s(each, dealt) for each in steps) for dealt in (False, True))
    return 1 - after / before


def uneven_span_s(graph: Graph, plan: Plan, costs: Sequence[float]) -> float:
    """Simulate a pipeline whose microbatches cost so many times what the plan says.

    The difference is attention's, so it falls on F and I alone. A row's slices share its cost.
    """
    costs = np.repeat(costs, graph.schedule.microbatches // len(costs)).tolist()
    chunks = plan.chunk_costs
    varying = sum(f + i for f, i, _ in chunks) / sum(map(sum, chunks))
    factors = [max(0.0, 1 + (cost - 1) / varying) for cost in costs]
    times_s = [[(f * factor, i * factor, w) for factor in factors] for f, i, w in chunks]
    return float(uneven.uneven_span_s(graph, times_s, plan.transfer_s))
