"""Takes training steps and evaluations on one rank."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.config.schema import Config
from trainer.data.sequences import IGNORED
from trainer.engine.devices import require_precision
from trainer.engine.executor import Execution, Executor
from trainer.engine.memory import MemoryMeter, distinct_bytes
from trainer.engine.overrides import StagedEngine, StagedModule
from trainer.engine.store import ParameterStore
from trainer.engine.timings import RankTimings, summarize
from trainer.engine.transport import Links
from trainer.models.units import ModelSpec
from trainer.nn.batch import Batch
from trainer.nn.build import rank_context
from trainer.nn.state import WeightSource
from trainer.parallel.stopwatch import Stopwatch
from trainer.parallel.tensor import TensorParallel
from trainer.parallel.world import World
from trainer.planning.plan import Layout
from trainer.schedule.actions import Action, Program
from trainer.schedule.transfers import forward_only


@dataclass(frozen=True)
class StepResult:
    """The result of one step. Only `timings` differs between ranks."""

    loss: float
    grad_norm: float
    supervised: int
    timings: RankTimings

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.loss + self.grad_norm)


class Engine(StagedEngine):
    """`weights` is given the source of fresh weights, and returns the one to start from.

    Unless it `trains`, the engine can only evaluate, and holds no gradients or optimizer state.
    """

    def __init__(
        self,
        config: Config,
        model: ModelSpec,
        layout: Layout,
        world: World,
        weights: Callable[[WeightSource], WeightSource] = lambda fresh: fresh,
        trains: bool = True,
    ) -> None:
        model = model if trains else model.frozen()
        require_precision(world.device, config.train.precision)
        mesh, place, watch = layout.mesh, layout.mesh.place(world.rank), Stopwatch(world.device)
        tp_group = world.along(mesh, "tp") if mesh.tp > 1 else None
        tp = TensorParallel(watch, mesh.tp, place.tp, mesh.sequence_parallel, tp_group)
        units = [n for chunk in layout.schedule.chunks_of(place.stage) for n in layout.units(chunk)]
        context = rank_context(config, model, units, tp, world.device, world.rank)
        # The values come last, when the masters exist and the groups have their memory.
        fresh, context.source = context.source, None
        module = StagedModule(model, layout, context, world)
        store = ParameterStore(config, model, layout, module, context, world)
        super().__init__(config, layout, module, store.optimizer)
        self.context, self.store, self.layout, self.world = context, store, layout, world
        self.watch, self.place, self._clip = watch, place, config.optim.clip
        links = Links(layout, world, _boundary_shape(config, model, layout), context.dtype)
        world.connect([tp_group, *store.groups()])
        assert fresh
        store.load(weights(fresh))
        self._executor = Executor(layout, context, module.chunks, links, world.doing)
        self.memory = MemoryMeter(
            world.device, distinct_bytes([*store.tensors(), *module.buffers()])
        )

    def reschedule(self, layout: Layout) -> None:
        """Go on with a layout that differs only in its number or order of microbatches."""
        self.layout, self.memory.peak_bytes = layout, 0
        self.__dict__.pop("_forward_program", None)

    def train_batch(self, batches: Sequence[Batch], lr: float) -> StepResult:
        """Take a step on this pipeline's microbatches. It is timed from the last `watch.laps()`."""
        watch, store = self.watch, self.store
        with self.memory.measuring():
            watch.switch("optimizer")
            store.clear_gradients()
            self.world.doing("waiting for the other ranks to open the step")
            watch.switch("wait")
            self.world.barrier()
            opening = watch.switch("other")
            execution = self._executor.run(self.layout.programs[self.place.stage], batches)
            store.reduce(self.sum_over_dp)
            watch.switch("optimizer")
            share = store.squared_norm()
            watch.switch("wait")
            squares, loss, supervised = self._totals(share, *self._loss(execution, batches))
            count = max(supervised, 1)
            loss, norm = loss / count, math.sqrt(squares) / count
            if supervised and math.isfinite(loss + norm):
                self.world.doing("updating the weights")
                watch.switch("optimizer")
                store.step(lr, count * max(1, norm / self._clip if self._clip else 1))
            laps = watch.laps()
        timings = summarize(laps, opening, execution, self.memory, self.layout, self.world)
        return StepResult(loss, norm, int(supervised), timings)

    def eval_batch(self, batches: Sequence[Batch]) -> tuple[float, int]:
        """Return the summed loss of a global batch, and its number of supervised tokens."""
        with torch.no_grad():
            execution = self._executor.run(self._forward_program, batches)
        loss, supervised = self._totals(*self._loss(execution, batches))
        self.watch.laps()
        return loss, int(supervised)

    def microbatch_squared_norm(self, batch: Batch) -> float:
        """Return the squared norm of one microbatch's summed gradient, averaged over the replicas.

        This takes a pass of its own: within a step, later microbatches have added to some
        accumulators before the first is complete.
        """
        program = tuple(
            order
            for order in self.layout.programs[self.place.stage]
            if (order if isinstance(order, Action) else order.transfer.producer).microbatch == 0
        )
        self.store.clear_gradients()
        self._executor.run(program, [batch])
        self.store.reduce(sum_over_dp=None)
        (squares,) = self._totals(self.store.squared_norm())
        self.watch.laps()
        return squares

    @cached_property
    def _forward_program(self) -> Program:
        return forward_only(self.layout.schedule)[self.place.stage]

    def _loss(
        self, execution: Execution, batches: Sequence[Batch]
    ) -> tuple[Tensor | float, Tensor | float]:
        if not execution.losses or self.place.tp:
            return 0.0, 0.0
        labels = torch.cat([batch.labels for batch in batches])
        return torch.stack(execution.losses).double().sum(), (labels != IGNORED).sum()

    def _totals(self, *shares: Tensor | float) -> list[float]:
        self.world.doing("waiting for the other ranks to end the step")
        totals = torch.tensor([float(share) for share in shares], dtype=torch.float64)
        dist.all_reduce(totals, group=self.world.control)
        return totals.tolist()


def _boundary_shape(config: Config, model: ModelSpec, layout: Layout) -> tuple[int, ...]:
    if model.kind == "custom":
        return layout.micro_batch_size, config.data.seq_len, model.hidden
    shards = layout.mesh.tp if layout.mesh.sequence_parallel else 1
    return layout.micro_batch_size * config.data.seq_len // shards, model.hidden
