"""Takes training steps and evaluations on one rank."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.backends.build import rank_context
from trainer.config.mesh import Mesh
from trainer.config.schema import Config
from trainer.engine.balancing import Balancer
from trainer.engine.devices import require_precision
from trainer.engine.executor import Execution, Executor
from trainer.engine.kernels import probe_for_sinks, probe_for_trees
from trainer.engine.memory import MemoryMeter, distinct_bytes
from trainer.engine.overrides import StagedEngine, StagedModule
from trainer.engine.programs import Programs
from trainer.engine.store import ParameterStore
from trainer.engine.timings import RankTimings, summarize
from trainer.engine.transport import Links
from trainer.losses.loss import Targets
from trainer.losses.sums import LOSS, LossSums, added
from trainer.models.units import ModelSpec
from trainer.nn.batch import Batch
from trainer.nn.loss import METRICS
from trainer.nn.routing import ROUTER_LOSS, router_terms
from trainer.nn.state import WeightSource
from trainer.parallel import connecting
from trainer.parallel.stopwatch import Lap, Stopwatch
from trainer.parallel.tensor import TensorParallel
from trainer.parallel.world import World
from trainer.planning.plan import Layout
from trainer.schedule.actions import Program

# It gets a rank's timings up to the update, and returns whether that rank has news for the others.
EarlyReport = Callable[[RankTimings], bool]


@dataclass(frozen=True)
class StepResult:
    """The result of one step. Only `timings` differs between ranks."""

    loss: float
    grad_norm: float
    divisor: int  # of the loss. It is 0 if the step had nothing to learn from
    timings: RankTimings
    metrics: dict[str, float]  # those of the loss
    router_loss: float | None = None  # without its weight
    is_quiet: bool = False  # every rank has told an `EarlyReport` that it has no news

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.loss + self.grad_norm)


class Engine(StagedEngine):
    """`weights` is given the source of fresh weights, and returns the one to start from.

    Without it nothing is loaded, and the caller fills the store.
    Unless it `trains`, the engine can only evaluate, and holds no gradients or optimizer state.
    """

    def __init__(
        self,
        config: Config,
        model: ModelSpec,
        layout: Layout,
        world: World,
        weights: Callable[[WeightSource], WeightSource] | None = lambda fresh: fresh,
        trains: bool = True,
    ) -> None:
        model = model if trains else model.frozen()
        require_precision(world.device, config.train.precision)
        mesh = layout.mesh
        place = layout.mesh.place(world.rank)
        watch = Stopwatch(world.device)
        tp_group = world.along(mesh, "tp") if mesh.tp > 1 else None
        sharded = mesh.sequence_parallel
        overlap = config.mesh.tp_overlap
        tp = TensorParallel(watch, mesh.tp, place.tp, sharded, tp_group, overlap)
        units = [n for chunk in layout.schedule.chunks_of(place.stage) for n in layout.units(chunk)]
        context = rank_context(
            config, model, units, tp, world.device, world.rank, mesh, world, layout.compiled
        )
        # The values come last, when the masters exist and the groups have their memory.
        fresh = context.source
        context.source = None
        module = StagedModule(model, layout, context, world)
        store = ParameterStore(config, model, layout, module, context, world)
        super().__init__(config, layout, module, store.optimizer)
        self.context = context
        self.store = store
        self.layout = layout
        self.world = world
        self.watch = watch
        self.place = place
        self._clip = config.optim.clip
        self._model = model
        self.programs = Programs(layout, place.stage, world.on_nccl)
        hidden_dtype = torch.float32 if model.fp32_hidden else context.dtype
        links = Links(layout, world, partial(_hidden_shape, model, mesh), hidden_dtype)
        world.doing("connecting to its peers")
        world.expect_delays(layout.has_far_link)
        world.connect([context.cp.group, context.ep.group], connecting.EXCHANGES)
        world.connect([tp_group, *store.groups()], connecting.SUMS)
        probe_for_sinks(config, model, world.device)
        if layout.batching or layout.slices:
            probe_for_trees(config, model, layout.batching, world.device)
        if weights and fresh:
            store.load(weights(fresh))
        self._balancer = Balancer(config, model, store.weights, world.along(mesh, "replicas"))
        self._executor = Executor(layout, context, module.chunks, links, world.doing)
        self.memory = MemoryMeter(
            world.device, distinct_bytes([*store.tensors(), *module.buffers()])
        )

    def reschedule(self, layout: Layout) -> None:
        """Go on with a layout that differs only in its global batch and its microbatches."""
        self.layout = layout
        self.memory.peak_bytes = 0
        self.programs = Programs(layout, self.place.stage, self.world.on_nccl)

    def train_batch(
        self, batches: Sequence[Batch], lr: float, report: EarlyReport | None = None
    ) -> StepResult:
        """Take a step on this pipeline's microbatches. It is timed from the last `watch.laps()`.

        They may be of any lengths, and of any number that is the same on all ranks.
        `report` is called just before the step's sums, which carry its answer too.
        """
        watch = self.watch
        store = self.store
        program = self._training_program(batches)
        with self.memory.measuring(max(batch.tokens.numel() for batch in batches)):
            watch.switch("optimizer")
            store.clear_gradients()
            self.world.doing("waiting for the other ranks to open the step")
            watch.switch("wait")
            terms = self._open(batches)
            opening = watch.switch("other")
            reduction = store.reduction()
            execution = self._executor.run(program, self._own(batches), reduction)
            store.reduce(reduction)
            watch.switch("optimizer")
            share = store.squared_norm()
            watch.switch("wait")
            shares = [share, execution.sums.get(ROUTER_LOSS, 0.0)]
            if report:
                so_far = watch.laps_so_far()
                watch.switch("wait")
                shares.append(report(self._timings(so_far, opening, execution)))
            sums, (squares, routing, *news) = self._loss_sums(execution, batches, *shares)
            count = max(sums.divisor, 1)
            loss = sums.loss / count
            norm = math.sqrt(squares) / count
            if sums.divisor and math.isfinite(loss + norm):
                self.world.doing("updating the weights")
                watch.switch("optimizer")
                store.step(lr, count * max(1, norm / self._clip if self._clip else 1))
                self._balancer.step(execution.sums)
            laps = watch.laps()
        timings = self._timings(laps, opening, execution)
        metrics = {name: mean for name, mean in sums.means().items() if name != LOSS}
        router_loss = routing / terms if terms else None
        return StepResult(loss, norm, sums.divisor, timings, metrics, router_loss, news == [0])

    def _timings(self, laps: Sequence[Lap], opening: int, execution: Execution) -> RankTimings:
        return summarize(laps, opening, execution, self.memory, self.layout, self.world)

    def _training_program(self, batches: Sequence[Batch]) -> Program:
        return self.programs.training(len(batches), [batch.parent for batch in batches])

    def _open(self, batches: Sequence[Batch]) -> int:
        """Synchronize the ranks and set the router loss's scale. Return its denominator."""
        if (weight := self._model.router_loss) is None:
            # Over a far link it would cost a round trip, and align no clocks.
            if not self.layout.has_far_link:
                self.world.barrier()
            return 0
        own_sequences = sum(map(router_terms, batches))
        own_divisor = self._divisor_share(batches, Batch.host_targets)
        divisor, sequences = self._totals(own_divisor, own_sequences * self._is_counting_rank)
        terms = max(1, int(sequences)) * self._model.sparse_layers
        # All gradients are later divided by the loss's divisor.
        self.context.step.router_scale = weight * divisor / terms
        return terms

    def _own(self, batches: Sequence[Batch]) -> list[Batch]:
        """This rank's part of each microbatch."""
        mesh = self.layout.mesh
        if mesh.ep > 1 and self._model.calls_per_document:
            # It is called once for each document, and ep's ranks must make equal numbers of calls.
            own = [len(b.documents.lengths if b.documents else b.tokens) for b in batches]
            dist.all_reduce(most := torch.tensor(own), dist.ReduceOp.MAX, self.world.control)
            batches = [
                replace(b, max_documents=n) for b, n in zip(batches, most.tolist(), strict=True)
            ]
        return [batch.part(mesh.cp, self.place.cp) for batch in batches]

    def eval_batch(self, batches: Sequence[Batch]) -> LossSums:
        """Return the summed loss and metrics of a global batch."""
        program = self.programs.forward_only(len(batches))
        with torch.no_grad():
            execution = self._executor.run(program, self._own(batches))
        sums = self._loss_sums(execution, batches)[0]
        self.watch.laps()
        return sums

    def forwards(self, program: Program, batches: Sequence[Batch]) -> list[Tensor]:
        """Run a program that has no backward, and return what the head gave on this rank."""
        with torch.no_grad():
            return self._executor.run(program, self._own(batches)).losses

    def probe_squared_norm(self, batches: Sequence[Batch], is_per_replica: bool) -> float:
        """Return the squared norm of the summed gradient of all replicas' microbatches, or the mean
        of the replicas' own squared norms.

        This takes a pass of its own: within a step, later microbatches have added to some
        accumulators before the first is complete.
        """
        self.store.clear_gradients()
        self._open(batches)
        self._executor.run(self._training_program(batches), self._own(batches))
        self.store.reduce(None if is_per_replica else self.store.reduction())
        (squares,) = self._totals(self.store.squared_norm(reduced=not is_per_replica))
        self.watch.laps()
        return squares

    @property
    def _is_counting_rank(self) -> bool:
        """One rank of each replica counts its data."""
        has_head = self.place.stage == self.layout.schedule.placement[-1]
        return has_head and not (self.place.cp or self.place.tp)

    def _divisor_share(
        self, batches: Sequence[Batch], targets: Callable[[Batch], Targets]
    ) -> Tensor | float:
        if not self._is_counting_rank:
            return 0.0
        divisor = self.context.step.loss.divisor
        return sum(divisor(targets(batch)) + batch.skipped_targets for batch in batches)

    def _loss_sums(
        self, execution: Execution, batches: Sequence[Batch], *others: Tensor | float
    ) -> tuple[LossSums, list[float]]:
        """Return the sums of all ranks, and the totals of other shares, which travel with them."""
        loss = self.context.step.loss
        names = loss.metric_names if self._model.backend.supports_losses else ()
        own_loss: Tensor | float = 0.0
        own = {}
        if execution.losses and not self.place.tp:
            own_loss = torch.stack(execution.losses).double().sum()
            sums = execution.sums.items()
            own = {key.removeprefix(METRICS): x for key, x in sums if key.startswith(METRICS)}
        own_divisor = self._divisor_share(batches, Batch.targets)
        shares = [own.get(name, 0.0) for name in names]
        total, divisor, *totals = self._totals(own_loss, own_divisor, *shares, *others)
        metrics = dict(zip(names, totals, strict=False))
        if loss.has_open_metrics:
            gathered = self.world.gather({name: float(x) for name, x in own.items()})
            metrics = self.world.broadcast(added(gathered))
        return LossSums(total, int(divisor), metrics), totals[len(names) :]

    def _totals(self, *shares: Tensor | float) -> list[float]:
        self.world.doing("waiting for the other ranks to end the step")
        return self.world.totals([float(share) for share in shares])


def _hidden_shape(model: ModelSpec, mesh: Mesh, batch: Batch) -> tuple[int, ...]:
    """`batch` is this cp rank's part of a microbatch."""
    if not model.backend.has_flat_hidden:
        return *batch.tokens.shape, model.hidden
    return batch.tokens.numel() // (mesh.tp if mesh.sequence_parallel else 1), model.hidden
