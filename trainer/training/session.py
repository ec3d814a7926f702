"""Joins one rank's engine to its data. Training, `verify` and the benchmarks all step this."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from torch import Tensor

from trainer.checkpoint.base import imported_weights
from trainer.config.schema import Config
from trainer.data.prepare import open_data
from trainer.data.sequences import IGNORED, Sequences
from trainer.engine.engine import Engine, StepResult
from trainer.errors import RunError, StagewiseError
from trainer.models.blocks.residual import is_adapter
from trainer.models.parameters import ParamSpec, Shard
from trainer.models.units import ModelSpec
from trainer.nn.batch import Batch, microbatches
from trainer.nn.state import WeightSource
from trainer.parallel.world import World
from trainer.planning.bill import with_bill
from trainer.planning.plan import Layout, Plan
from trainer.planning.planner import make_plan, needs_profile
from trainer.training import profiler


def shared_plan(
    config: Config,
    model: ModelSpec,
    world: World,
    stored: dict[str, Any] | None = None,
    profiles: bool = True,
) -> Plan:
    """Rank 0 measures and decides, so that all ranks run one plan or raise one error.

    A `stored` plan is used again. Without `profiles`, times come from the hardware's rates.
    """
    outcome: Plan | StagewiseError | None = None
    world.doing("waiting for rank 0 to plan" if world.rank else "planning")
    if world.rank == 0:
        try:
            if stored is not None:
                outcome = with_bill(config, model, Plan.from_json(stored))
            else:
                profiles &= needs_profile(config)
                measured = profiler.profiles(config, model) if profiles else {}
                outcome = make_plan(config, model, measured)
        except StagewiseError as error:
            outcome = error
    outcome = world.broadcast(outcome)
    if isinstance(outcome, StagewiseError):
        raise outcome
    assert outcome is not None
    return outcome


def initial_weights(config: Config, model: ModelSpec, fresh: WeightSource) -> WeightSource:
    """An imported model brings its own weights. All others, and its adapters, are `fresh`."""
    if model.kind != "hf":
        return fresh
    imported = imported_weights(config.model, model)
    return lambda param, shard: (fresh if is_adapter(param.name) else imported)(param, shard)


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
    sequences: Future[Sequences]


class Session:
    def __init__(
        self,
        config: Config,
        model: ModelSpec,
        layout: Layout,
        world: World,
        weights: Callable[[WeightSource], WeightSource] = lambda initial: initial,
    ) -> None:
        def initial(fresh: WeightSource) -> WeightSource:
            source = weights(initial_weights(config, model, fresh))

            def reporting(param: ParamSpec, shard: Shard) -> Tensor:
                world.doing(f"setting up {param.name}")
                return source(param, shard)

            return reporting

        self.config, self.world = config, world
        self.data = open_data(config, model.vocab)[0]
        world.doing("building its stage")
        self.engine = Engine(config, model, layout, world, initial)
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
        layout, ahead = self.layout, self._ahead
        count = layout.global_batch_size // layout.mesh.dp
        offset = count * self.engine.place.dp
        if ahead and (ahead.first, ahead.size) == (first, count):
            sequences = ahead.sequences.result()
        else:
            sequences = self.data.read(first + offset, count)
        if end is not None:
            sequences = masked_after(sequences, end - first - offset)
        draw = self.config.train.seed, step
        batches = microbatches(sequences, layout.micro_batch_size, self.world.device, draw, offset)
        first += layout.global_batch_size
        reading = self._reader.submit(self.data.read, first + offset, count)
        self._ahead = _Prefetch(first, count, reading)
        return batches

    def reading_failure(self) -> str | None:
        """Return why the next batch cannot be read, if that is known already."""
        if self._ahead is None or not self._ahead.sequences.done():
            return None
        error = self._ahead.sequences.exception()
        return str(error) if isinstance(error, RunError) else None

    def step(self, step: int, lr: float) -> StepResult:
        """Train on the global batch that follows `step - 1` earlier ones."""
        first = (step - 1) * self.layout.global_batch_size
        return self.engine.train_batch(self.batches(step, first), lr)
