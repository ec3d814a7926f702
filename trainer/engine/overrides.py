"""All that Stagewise changes in DeepSpeed. Its private parts are used here and nowhere else."""

from bisect import bisect
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from deepspeed.runtime import bf16_optimizer
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.pipe import p2p
from deepspeed.runtime.pipe.engine import PipelineEngine
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology
from torch import Tensor, nn

from trainer.config.schema import Config, OptimConfig
from trainer.engine.memory import release_freed_memory
from trainer.engine.optimizer import basic_optimizer
from trainer.models.parameters import ParamSpec
from trainer.models.units import ModelSpec
from trainer.nn.chunk import Chunk
from trainer.nn.gradients import attach_accumulator
from trainer.nn.unit import RankContext, unit_class
from trainer.parallel.world import World
from trainer.planning.plan import Layout

# Reading this table probes for compilers, and then DeepSpeed compiles an op that we never use.
vars(deepspeed.ops)["__compatible_ops__"] = {}


@contextmanager
def _replaced(module: Any, **functions: Any) -> Iterator[None]:
    originals = {name: getattr(module, name) for name in functions}
    vars(module).update(functions)
    try:
        yield
    finally:
        vars(module).update(originals)


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


class TiedWeight(nn.Module):
    """TiedLayerSpec shares a whole module, so a tied parameter gets one to itself."""

    def __init__(self, param: ParamSpec, context: RankContext) -> None:
        super().__init__()
        self.weight = context.parameter(param)


class StagedModule(PipelineModule):
    """It has the plan's cuts, and is run through `chunks`, never through its own `forward`."""

    def __init__(
        self, model: ModelSpec, layout: Layout, context: RankContext, world: World
    ) -> None:
        uses = Counter(p.name for unit in model.units for p in unit.params if p.trainable)
        specs: list[LayerSpec] = []
        starts = [0]
        for unit, mode in zip(model.units, layout.recompute, strict=True):
            for param in (param for param in unit.params if uses[param.name] > 1):
                specs.append(
                    TiedLayerSpec(param.name.replace(".", "/"), TiedWeight, param, context)
                )
            specs.append(LayerSpec(unit_class(unit), unit, context, mode == "selective"))
            starts.append(len(specs))
        self.schedule, mesh = layout.schedule, layout.mesh
        self.parts = [starts[bound] for bound in layout.bounds]
        # DeepSpeed's groups come from the job too, so that a new plan makes none again.
        with _replaced(deepspeed.comm, new_group=world.group):
            super().__init__(
                specs, topology=PipeModelDataParallelTopology(mesh.pp, mesh.tp, mesh.dp)
            )
        self.chunks: dict[int, Chunk] = {}
        for number in self.schedule.chunks_of(self.stage_id):
            own = layout.units(number)
            built = {index: self.get_submodule(str(starts[index + 1] - 1)) for index in own}
            self.chunks[number] = Chunk(model, layout.recompute, built, own, context.step)

    def _partition_layers(self, method: Any = None) -> None:
        """The plan has made the cuts."""

    def _build(self) -> None:
        for number in self.schedule.chunks_of(self.stage_id):
            self._set_bounds(self.parts[number], self.parts[number + 1])
            super()._build()

    def _synchronize_tied_weights(self) -> None:
        """Copies are built alike, so there is nothing to send."""

    def stage_owner(self, layer_idx: int) -> int:
        return self.schedule.placement[bisect(self.parts, layer_idx) - 1]


def is_tied_copy(param: Tensor) -> bool:
    """Whether an earlier stage holds this parameter too."""
    return vars(param)["ds_pipe_replicated"]


class FlatOptimizer(bf16_optimizer.BF16_Optimizer):
    """DeepSpeed's flat weights, fp32 accumulators and partitioned state, for fp32 weights too.

    Its other wrappers each get the norm, tied weights or non-finite steps wrong in their own way.
    ZeRO-0 is this one, partitioned over a group of one rank.
    """

    def __init__(
        self, params: list[Tensor], optim: OptimConfig, group: dist.ProcessGroup, bucket_size: int
    ) -> None:
        self._bucket_size = bucket_size
        release_freed_memory()
        with _replaced(bf16_optimizer, see_memory_usage=_nothing):  # it collects all garbage
            super().__init__(
                basic_optimizer(params, optim),
                dict.fromkeys(params, ""),
                SimpleNamespace(enabled=True, immediate_grad_update=False),
                dp_process_group=group,
                grad_acc_dtype=torch.float32,
            )
        for n, master in enumerate(self.fp32_groups_flat_partition):
            if params[0].dtype == torch.float32:
                master.data = self.bf16_partitioned_groups[n][self.dp_rank].data
            master.grad = self.fp32_groups_gradient_flat_partition[n]
            for param, total in zip(
                self.bf16_groups[n], self.fp32_groups_gradients[n], strict=True
            ):
                attach_accumulator(param, total.view(param.shape))
        self._link_all_hp_params()  # the first links would keep the replaced masters alive
        release_freed_memory()

    def flat_groups(self) -> Iterator[tuple[list[Tensor], Tensor, Tensor]]:
        """Each group's parameters, their flat gradients, and this rank's part of their masters."""
        flats = self.fp32_groups_gradients_flat, self.fp32_groups_flat_partition
        return zip(self.bf16_groups, *flats, strict=True)

    def get_grads_for_reduction(self) -> tuple[list[Tensor], dict[str, Any]]:
        """The buckets are views, so that DeepSpeed reduces them in place."""
        flats = self.fp32_groups_gradients_flat
        return [bucket for flat in flats for bucket in flat.split(self._bucket_size)], {}


class StagedEngine(PipelineEngine):
    """DeepSpeed's engine around a `StagedModule` and a `FlatOptimizer`."""

    def __init__(
        self, config: Config, layout: Layout, module: StagedModule, optimizer: FlatOptimizer
    ) -> None:
        settings = {
            "train_micro_batch_size_per_gpu": layout.micro_batch_size,
            "gradient_accumulation_steps": layout.schedule.microbatches,
            "bf16": {"enabled": config.train.precision == "bf16"},
            "data_types": {"grad_accum_dtype": "fp32"},
            "zero_optimization": {"stage": layout.zero},
            "gradient_allreduce_op": "sum",
            "communication_data_type": config.deepspeed.communication_data_type,
        }
        # DeepSpeed greets its neighbours with a device tensor, which gloo cannot send.
        with _replaced(p2p, send=_nothing, recv=_nothing):
            super().__init__(
                args=None,
                model=module,
                optimizer=lambda: optimizer,  # it accepts no wrapper, but any function
                mpu=module.mpu(),
                config_class=DeepSpeedConfig(settings, module.mpu()),
            )

    def _configure_optimizer(self, client_optimizer: Any, model_parameters: Any) -> None:
        self.optimizer = client_optimizer()
        self.basic_optimizer = self.optimizer.optimizer

    def _broadcast_model(self) -> None:
        """Replicas are built alike, so there is nothing to send."""

    def sum_over_dp(self) -> None:
        self.buffered_allreduce_fallback(elements_per_buffer=0)
