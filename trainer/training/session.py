"""Joins one rank's engine to its data. Training, `verify` and the benchmarks all step this."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from trainer.backends.backend import backend_of
from trainer.checkpoint.collective_io import on_first
from trainer.config.schema import Config
from trainer.data.prepare import open_data
from trainer.data.sequences import IGNORED, Sequences
from trainer.engine.engine import Engine, StepResult
from trainer.errors import RunError
from trainer.models.parameters import ParamSpec, Shard
from trainer.models.units import ModelSpec
from trainer.nn.batch import Batch, microbatches
from trainer.nn.state import WeightSource
from trainer.parallel.world import World
from trainer.planning.bill import with_bill
from trainer.planning.plan import Layout, Plan
from trainer.planning.planner import make_plan, needs_profile
from trainer.training import compiling
from trainer.training.dealing import Dealer, Share
from trainer.training.profiles import shared_profiles, with_shared_budgets


def shared_plan(
    config: Config,
    model: ModelSpec,
    world: World,
    stored: dict[str, Any] | None = None,
    profiles: bool = True,
) -> Plan:
    """The ranks measure and rank 0 decides, so that all run one plan or raise one error.

    A `stored` plan is used again, unless its kernels were compiled and no longer can be. Without
    `profiles`, times come from the hardware's rates.
    """

    def read() -> Plan | None:
        return None if stored is None else with_bill(config, model, Plan.from_json(stored))

    earlier = on_first(world, read)
    if earlier and not earlier.layout.compiled:
        return earlier
    config = compiling.settle(config, model, world)
    if earlier and config.model.compile:
        return earlier
    config = with_shared_budgets(config, world)
    profiles = profiles and on_first(world, partial(needs_profile, config))
    measured = shared_profiles(config, model, world) if profiles else {}
    world.doing("waiting for rank 0 to plan" if world.rank else "planning")
    return on_first(world, partial(make_plan, config, model, measured))


def masked_after(sequences: Sequences, count: int) -> Sequences:
    """Return the same sequences, of which only the first `count` add to the loss."""
    if count >= len(sequences.labels):
        return sequences
    labels = sequences.labels.copy()
    labels[max(0, count) :] = IGNORED
    return sequences._replace(labels=labels)


class _Prefetch(NamedTuple):
    first: int
    size: int
    share: Future[Share]


class Session:
    """`engine` may be replaced by another on the same mesh, as a live re-cut does.

    `microbatch_costs` has the modelled cost of each of this replica's latest microbatches, in the
    order in which they run. 1 is the mean of the data's first sequences. It is empty where
    documents make no difference.
    """

    def __init__(
        self,
        config: Config,
        model: ModelSpec,
        layout: Layout,
        world: World,
        weights: Callable[[WeightSource], WeightSource] = lambda initial: initial,
    ) -> None:
        def initial(fresh: WeightSource) -> WeightSource:
            source = weights(backend_of(model).first_weights(config.model, fresh))

            def reporting(param: ParamSpec, shard: Shard) -> Tensor:
                world.doing(f"setting up {param.name}")
                return source(param, shard)

            return reporting

        self.config = config
        self.world = world
        self.data = open_data(config, model.vocab)[0]
        world.doing("building its stage")
        self.engine = Engine(config, model, layout, world, initial)
        self.microbatch_costs: tuple[float, ...] = ()
        self._dealer = Dealer(config, model, self.data)
        self._reader = ThreadPoolExecutor(1, "data")
        self._ahead: _Prefetch | None = None

    @property
    def layout(self) -> Layout:
        return self.engine.layout

    def batches(self, step: int, first: int, end: int | None = None) -> list[Batch]:
        """Return this pipeline's share of the global batch that starts at sequence `first`.

        Sequences from `end` on only fill the batch up, and are not trained on.
        """
        self.world.doing("reading data")
        self.engine.watch.switch("data")
        layout = self.layout
        ahead = self._ahead
        size = self.layout.global_batch_size
        read = partial(self._dealer.share, layout, self.engine.place.dp)
        is_read = ahead and (ahead.first, ahead.size) == (first, size)
        share = ahead.share.result() if ahead and is_read else read(first)
        sequences, global_indices, self.microbatch_costs = share
        if end is not None and end < first + size:
            labels = np.where(global_indices[:, None] < end - first, sequences.labels, IGNORED)
            sequences = sequences._replace(labels=labels)
        batches = self._microbatches(sequences, step, global_indices.tolist())
        self._ahead = _Prefetch(first + size, size, self._reader.submit(read, first + size))
        return batches

    def probe_batch(self, step: int, first: int) -> Batch:
        """Return this replica's first microbatch before dealing, which is a fair sample."""
        layout = self.layout
        start = layout.global_batch_size // layout.mesh.dp * self.engine.place.dp
        global_indices = list(range(start, start + layout.micro_batch_size))
        reading = self._reader.submit(self.data.read, first + start, len(global_indices))
        return self._microbatches(reading.result(), step, global_indices)[0]

    def dealing_gain(self, plan: Plan, first: int = 0) -> float:
        """Simulate the share of a step that `schedule.balance` saves, from sequence `first` on."""
        return self._reader.submit(self._dealer.gain, plan, first).result()

    def _microbatches(
        self, sequences: Sequences, step: int, global_indices: list[int]
    ) -> list[Batch]:
        size = self.layout.micro_batch_size
        dropout_seed = (self.config.train.seed, step)
        return microbatches(sequences, size, self.world.device, dropout_seed, global_indices)

    def reading_failure(self) -> str | None:
        """Return why the next batch cannot be read, if that is known already."""
        if self._ahead is None or not self._ahead.share.done():
            return None
        error = self._ahead.share.exception()
        return str(error) if isinstance(error, RunError) else None

    def step(self, step: int, lr: float) -> StepResult:
        """Train on the global batch that follows `step - 1` earlier ones."""
        first = (step - 1) * self.layout.global_batch_size
        return self.engine.train_batch(self.batches(step, first), lr)
