"""Joins one rank's engine to its data. Training, `verify` and the benchmarks all step this."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from trainer.backends.backend import backend_of
from trainer.checkpoint.collective_io import on_first
from trainer.config.schema import Config
from trainer.data.prepare import open_data
from trainer.data.sequences import Dataset
from trainer.data.tree.batching import Batching
from trainer.engine.engine import EarlyReport, Engine, StepResult
from trainer.engine.programs import Programs
from trainer.engine.timings import RankTimings
from trainer.errors import RunError
from trainer.models.parameters import ParamSpec, Shard
from trainer.models.units import ModelSpec
from trainer.nn.batch import Batch
from trainer.nn.state import WeightSource
from trainer.parallel.world import World
from trainer.planning.bill import with_bill
from trainer.planning.plan import Layout, Plan
from trainer.planning.planner import make_plan, needs_profile, suits_data
from trainer.schedule.records import ReplicaLoad
from trainer.training import compiling
from trainer.training.feeds import Feed, Probe, Share, feed_for
from trainer.training.links import on_real_gpus, with_measured_links
from trainer.training.profiles import shared_profiles, with_shared_budgets


def shared_plan(
    config: Config,
    model: ModelSpec,
    world: World,
    stored: dict[str, Any] | None = None,
    profiles: bool = True,
) -> Plan:
    """The ranks measure and rank 0 decides, so that all run one plan or raise one error.

    A `stored` plan is used again, unless it does not suit the data, or its kernels were
    compiled and no longer can be. Without `profiles`, times come from the hardware's rates.
    """
    config = on_real_gpus(config, world)

    def read() -> Plan | None:
        if stored is None:
            return None
        plan = Plan.from_json(stored)
        return with_bill(config, model, plan) if suits_data(config, model, plan) else None

    earlier = on_first(world, read)
    if earlier and not earlier.layout.compiled:
        return earlier
    config = compiling.settle(config, model, world)
    if earlier and config.model.compile:
        return earlier
    config = with_shared_budgets(config, world)
    profiles = profiles and on_first(world, partial(needs_profile, config))
    config = with_measured_links(config, model, world) if profiles else config
    measured = shared_profiles(config, model, world) if profiles else {}
    world.doing("waiting for rank 0 to plan" if world.rank else "planning")
    return on_first(world, partial(make_plan, config, model, measured))


class _Wanted(NamedTuple):
    """All that decides a replica's share of a step."""

    first: int
    sequences: int
    global_batch_size: int
    batching: Batching | None
    slices: tuple[int, ...]


class _Prefetch(NamedTuple):
    wanted: _Wanted
    share: Future[Share]


class Session:
    """`engine` may be replaced by another on the same mesh, as a live re-cut does.

    A loss with a reference needs `data` that has its columns. See `reference.job`.
    """

    def __init__(
        self,
        config: Config,
        model: ModelSpec,
        layout: Layout,
        world: World,
        weights: Callable[[WeightSource], WeightSource] = lambda initial: initial,
        data: Dataset | None = None,
    ) -> None:
        def initial(fresh: WeightSource) -> WeightSource:
            source = weights(backend_of(model).first_weights(config.model, fresh))

            def reporting(param: ParamSpec, shard: Shard) -> Tensor:
                world.doing(f"setting up {param.name}")
                return source(param, shard)

            return reporting

        self.config = config
        self.world = world
        self.data = data or open_data(config, model.vocab)[0]
        world.doing("building its stage")
        self.engine = Engine(config, model, layout, world, initial)
        self._feed = feed_for(config, model, self.data, layout, world.rank)
        self._reader = ThreadPoolExecutor(1, "data")
        self._ahead: _Prefetch | None = None
        self._load = ReplicaLoad()

    @property
    def layout(self) -> Layout:
        return self.engine.layout

    def batches(self, step: int, first: int, end: int | None = None) -> list[Batch]:
        """Return this pipeline's share of the global batch that starts at sequence `first`.

        Sequences from `end` on are not trained on.
        """
        self.world.doing("reading data")
        self.engine.watch.switch("data")
        layout = self.layout
        size = layout.global_batch_size
        count = size if end is None else min(size, end - first)
        wanted = _Wanted(first, count, size, layout.batching, layout.slices)
        read = partial(_read, self._feed, layout, self.engine.programs)
        ahead = self._ahead
        share = ahead.share.result() if ahead and ahead.wanted == wanted else read(wanted)
        self._load = share.load
        batches = share.batches(self.world.device, (self.config.train.seed, step))
        following = wanted._replace(first=first + size, sequences=size)
        self._ahead = _Prefetch(following, self._reader.submit(read, following))
        return batches

    def train(
        self, batches: Sequence[Batch], lr: float, report: EarlyReport | None = None
    ) -> StepResult:
        """Take a step on what `batches` last returned, and add its load to the timings."""
        loaded = (lambda timings: report(self._with_load(timings))) if report else None
        result = self.engine.train_batch(batches, lr, loaded)
        return replace(result, timings=self._with_load(result.timings))

    def _with_load(self, timings: RankTimings) -> RankTimings:
        place = self.engine.place
        if place.stage or place.cp or place.tp:
            return timings
        return timings._replace(totals=replace(timings.totals, load=self._load))

    @property
    def probe(self) -> Probe:
        return self._feed.probe(self.layout)

    def probe_batches(self, step: int, first: int) -> list[Batch]:
        """Return this pipeline's share of the probe of the global batch that starts at `first`."""
        share = self._reader.submit(self._feed.probed, self.layout, first).result()
        return share.batches(self.world.device, (self.config.train.seed, step))

    def dealing_gain(self, plan: Plan, first: int = 0) -> float:
        """Simulate the share of a step that `schedule.balance` saves, from sequence `first` on."""
        return self._reader.submit(self._feed.dealing_gain, plan, first).result()

    def reading_failure(self) -> str | None:
        """Return why the next batch cannot be read, if that is known already."""
        if self._ahead is None or not self._ahead.share.done():
            return None
        error = self._ahead.share.exception()
        return str(error) if isinstance(error, RunError) else None

    def step(self, step: int, lr: float) -> StepResult:
        """Train on the global batch that follows `step - 1` earlier ones."""
        first = (step - 1) * self.layout.global_batch_size
        return self.train(self.batches(step, first), lr)


def _read(feed: Feed, layout: Layout, programs: Programs, wanted: _Wanted) -> Share:
    """Read a share and build its program, so that a step which was read ahead waits for neither."""
    share = feed.training(layout, wanted.first, wanted.sequences)
    programs.training(share.load.microbatches, share.load.parents)
    return share
