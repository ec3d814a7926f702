"""A PipelineEngine that runs action lists."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from unittest.mock import DEFAULT, patch

import torch
import torch.distributed as dist
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.pipe import p2p
from deepspeed.runtime.pipe.engine import PipelineEngine
from torch import Tensor

from trainer.config.schema import Config
from trainer.data.sequences import IGNORED
from trainer.engine.devices import require_precision
from trainer.engine.executor import Executor, Outcome
from trainer.engine.memory import MemoryMeter, distinct_bytes, release_freed_memory
from trainer.engine.module import StagedModule
from trainer.engine.optimizer import FlatOptimizer
from trainer.engine.replicas import Replicas, neighbour_group
from trainer.engine.timings import Account, settle
from trainer.engine.transport import Links
from trainer.models.units import ModelSpec, ParamSpec, Shard
from trainer.nn.batch import Batch
from trainer.nn.build import open_workshop
from trainer.nn.gradients import accumulator
from trainer.nn.state import Fragment, WeightSource
from trainer.parallel.stopwatch import Stopwatch
from trainer.parallel.tensor import TensorParallel
from trainer.parallel.world import World
from trainer.planning.plan import Layout
from trainer.schedule.actions import Action, Program
from trainer.schedule.transfers import forward_only


@dataclass(frozen=True)
class Trained:
    """But for `account`, the same on every rank."""

    loss: float
    grad_norm: float
    supervised: int
    account: Account

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.loss + self.grad_norm)


class Engine(PipelineEngine):
    """Gradients are of the summed loss until the optimizer divides them by the token count."""

    def __init__(
        self,
        config: Config,
        model: ModelSpec,
        layout: Layout,
        world: World,
        weights: Callable[[WeightSource], WeightSource] = lambda fresh: fresh,
    ) -> None:
        require_precision(world.device, config.train.precision)
        mesh, place = layout.mesh, layout.mesh.place(world.rank)
        chunks = layout.schedule.chunks_of(place.stage)
        watch = Stopwatch(world.device)
        tp_group = neighbour_group(mesh, mesh.tp) if mesh.tp > 1 else None
        tp = TensorParallel(watch, mesh.tp, place.tp, mesh.sequence_parallel, tp_group)
        units = [index for number in chunks for index in layout.units(number)]
        shop = open_workshop(config, model, layout.recompute, units, tp, world.device, world.rank)
        # The values come last, so that each is read once for both the weight and its master.
        source, shop.weights = weights(shop.weights), _zeros
        module = StagedModule(layout, shop)
        settings = DeepSpeedConfig(_settings(config, layout), module.mpu())
        self.shop, self.layout, self.world, self.watch, self.place = (
            shop,
            layout,
            world,
            watch,
            place,
        )
        # DeepSpeed greets its neighbours with a device tensor, which gloo cannot send; Links does
        # its own. Any optimizer makes it call _configure_optimizer, which builds ours.
        with patch.multiple(p2p, send=DEFAULT, recv=DEFAULT):
            super().__init__(
                args=None,
                model=module,
                optimizer=FlatOptimizer,
                mpu=module.mpu(),
                config_class=settings,
            )
        self.updates = 0
        self._replicas = Replicas(shop, mesh)
        links = Links(layout, world, _boundary_shape(config, model, layout), shop.dtype)
        self._executor = Executor(layout, shop, module.chunks, links, world.doing)
        self._program = layout.programs[place.stage]
        self._connect()
        self._load_weights(source)
        resident = [*module.parameters(), *module.buffers(), *self.optimizer.tensors()]
        self.memory = MemoryMeter(world.device, distinct_bytes(resident))

    def _configure_optimizer(self, client_optimizer: Any, model_parameters: Any) -> None:
        mesh, shop = self.layout.mesh, self.shop
        partitioned = self.layout.zero or mesh.dp == 1
        group = self.mpu.get_data_parallel_group() if partitioned else neighbour_group(mesh, 1)
        counted = {
            name
            for name, param in shop.parameters.items()
            if not vars(param)["ds_pipe_replicated"]
            and self.place.tp % shop.model.params[name].copies(mesh.tp) == 0
        }
        self.optimizer = FlatOptimizer(shop, group, counted)
        self.basic_optimizer = self.optimizer.optimizer

    def _broadcast_model(self) -> None:
        """Replicas are built alike, so there is nothing to send."""

    def _connect(self) -> None:
        """NCCL takes a group's memory at its first use, when the allocator may have left none."""
        tied = [group for _, group in self.module.get_tied_weights_and_groups()]
        dp = self.mpu.get_data_parallel_group()
        for group in (self.shop.tp.group, *self._replicas.groups.values(), dp, *tied):
            if group is not None and dist.get_world_size(group) > 1:
                dist.all_reduce(torch.zeros(1, device=self.world.device), group=group)

    def _load_weights(self, source: WeightSource) -> None:
        masters, tp = {part.param.name: part for part in self.fragments()}, self.shop.tp
        for name, param in self.shop.parameters.items():
            spec = self.shop.model.params[name]
            values = source(spec, spec.shard(tp.size, tp.rank)).detach()
            param.detach().copy_(values)
            if name in masters and param.dtype != torch.float32:
                master, offset = masters[name].values["weight"], masters[name].offset
                master.copy_(values.reshape(-1)[offset : offset + len(master)])
        release_freed_memory()

    def fragments(self) -> list[Fragment]:
        """After a step, their gradients are the clipped ones that it applied."""
        return list(self.optimizer.fragments(bool(self.layout.zero) or self.place.dp == 0))

    def refresh_weights(self) -> None:
        self.optimizer.update_lp_params()

    def train_batch(self, batches: Sequence[Batch], lr: float) -> Trained:
        """One step on this pipeline's microbatches. It is timed from the last `watch.laps()`."""
        watch = self.watch
        with self.memory.measuring():
            watch.switch("optimizer")
            self.optimizer.clear_hp_grads()
            self.world.doing("waiting for the other ranks to open the step")
            watch.switch("wait")
            self.world.barrier()
            opening = watch.switch("other")
            outcome = self._executor.run(self._program, batches)
            self._reduce(across_replicas=True)
            watch.switch("optimizer")
            share = self.optimizer.squared_norm() / self.layout.mesh.dp
            watch.switch("wait")
            squares, loss, supervised = self._totals(share, *self._loss(outcome, batches))
            count, clip = max(supervised, 1), self.shop.config.optim.clip
            loss, norm = loss / count, math.sqrt(squares) / count
            if supervised and math.isfinite(loss + norm):
                self.world.doing("updating the weights")
                watch.switch("optimizer")
                self.optimizer.update(lr, count * max(1, norm / clip if clip else 1), self.updates)
                self.updates += 1
            laps = watch.laps()
        account = settle(laps, opening, outcome, self.memory, self.layout, self.world)
        return Trained(loss, norm, int(supervised), account)

    def eval_batch(self, batches: Sequence[Batch]) -> tuple[float, int]:
        """The summed loss of a global batch, and its supervised tokens."""
        with torch.no_grad():
            outcome = self._executor.run(self._forward_program, batches)
        loss, supervised = self._totals(*self._loss(outcome, batches))
        self.watch.laps()
        return loss, int(supervised)

    def microbatch_squared_norm(self, batch: Batch) -> float:
        """Of one microbatch's summed gradient, in the mean over the pipelines.

        It is a pass of its own: within a step, later microbatches have added to some
        accumulators before the first is complete.
        """
        program = tuple(
            order
            for order in self._program
            if (order if isinstance(order, Action) else order.transfer.producer).microbatch == 0
        )
        self.optimizer.clear_hp_grads()
        self._executor.run(program, [batch])
        self._reduce(across_replicas=False)
        (squares,) = self._totals(self.optimizer.squared_norm() / self.layout.mesh.dp)
        self.watch.laps()
        return squares

    @cached_property
    def _forward_program(self) -> Program:
        return forward_only(self.layout.schedule)[self.place.stage]

    def _reduce(self, across_replicas: bool) -> None:
        """Sum over dp, then over tp, then between the stages that share a weight.

        The order in which dp adds depends on where a value lies in a rank's buffer, which differs
        between tp peers. Summing over tp afterwards leaves their copies with the same bits. The
        tied sum comes last, because it must wait for another stage's last action.
        """
        if across_replicas and self.layout.mesh.dp > 1:
            self._meet(self.mpu.get_data_parallel_group(), "its dp peers")
            self.buffered_allreduce_fallback(elements_per_buffer=0)
        self.world.doing("summing gradients with its tp peers")
        self.watch.switch("tp")
        self._replicas.sum_gradients()
        for weight, group in self.module.get_tied_weights_and_groups():
            if dist.get_world_size(group) > 1:
                self._meet(group, "the stage that shares a tied weight")
                dist.all_reduce(accumulator(weight), group=group)

    def _meet(self, group: dist.ProcessGroup, whom: str) -> None:
        """Keeps the wait for a late peer out of the reduction's own time."""
        self.world.doing(f"waiting for {whom}, to sum gradients")
        self.watch.switch("wait")
        dist.all_reduce(torch.zeros(1, device=self.world.device), group=group)
        self.watch.switch("reduce")

    def _loss(
        self, outcome: Outcome, batches: Sequence[Batch]
    ) -> tuple[Tensor | float, Tensor | float]:
        if not outcome.losses or self.place.tp:
            return 0.0, 0.0
        labels = torch.cat([batch.labels for batch in batches])
        return torch.stack(outcome.losses).double().sum(), (labels != IGNORED).sum()

    def _totals(self, *shares: Tensor | float) -> list[float]:
        self.world.doing("waiting for the other ranks to end the step")
        totals = torch.tensor([float(share) for share in shares], dtype=torch.float64)
        dist.all_reduce(totals, group=self.world.control)
        return totals.tolist()


def _zeros(param: ParamSpec, shard: Shard) -> Tensor:
    return torch.zeros(()).expand(shard.shape(param.shape))


def _boundary_shape(config: Config, model: ModelSpec, layout: Layout) -> tuple[int, ...]:
    if model.kind == "custom":
        return layout.micro_batch_size, config.data.seq_len, model.hidden
    shards = layout.mesh.tp if layout.mesh.sequence_parallel else 1
    return layout.micro_batch_size * config.data.seq_len // shards, model.hidden


def _settings(config: Config, layout: Layout) -> dict[str, Any]:
    return {
        "train_micro_batch_size_per_gpu": layout.micro_batch_size,
        "gradient_accumulation_steps": layout.schedule.microbatches,
        "bf16": {"enabled": config.train.precision == "bf16"},
        "data_types": {"grad_accum_dtype": "fp32"},
        "zero_optimization": {"stage": layout.zero},
        "gradient_allreduce_op": "sum",
        "communication_data_type": config.deepspeed.communication_data_type,
    }
