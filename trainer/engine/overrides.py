"""All that Stagewise changes in DeepSpeed. Its private parts are used here and nowhere else."""

from bisect import bisect
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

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

from trainer.config.schema import Config
from trainer.engine.buckets import Bucket
from trainer.engine.memory import release_freed_memory
from trainer.models.parameters import ParamSpec
from trainer.models.units import ModelSpec
from trainer.nn.chunk import Chunk
from trainer.nn.gradients import attach_accumulator
from trainer.nn.unit import RankContext, unit_class
from trainer.optimizers import Optimizer, ParamGroup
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
        self.schedule = layout.schedule
        mesh = layout.mesh
        self.parts = [starts[bound] for bound in layout.bounds]
        # DeepSpeed's groups come from the job too, so that a new plan makes none again.
        with _replaced(deepspeed.comm, new_group=world.group):
            sizes = mesh.pp, mesh.tp, mesh.axes["replicas"]
            super().__init__(specs, topology=PipeModelDataParallelTopology(*sizes))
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


class Flat(NamedTuple):
    """A bucket's buffers. `own` is the run of the first two that this rank updates."""

    bucket: Bucket
    weights: Tensor
    gradients: Tensor
    own: slice
    master: Tensor
    moments: dict[str, Tensor]

    @property
    def group(self) -> ParamGroup:
        return ParamGroup(self.master, self.gradients[self.own], self.moments, self.bucket.decays)


class _HostMasters(list[Tensor]):
    """Drops each master that DeepSpeed makes on the device before it adds the accumulator there."""

    def append(self, master: Tensor) -> None:
        super().append(torch.zeros(len(master), dtype=torch.float32, device="cpu"))


class FlatOptimizer(bf16_optimizer.BF16_Optimizer):
    """DeepSpeed's flat weights, fp32 accumulators and partitioned state, for fp32 weights too.

    Its other wrappers each get the norm, tied weights or non-finite steps wrong in their own way.
    Each bucket is a parameter group, partitioned over the group of its axis. Under ZeRO-0 those
    are groups of one rank. DeepSpeed only lays out the buffers, and `ParameterStore` steps them.
    """

    def __init__(
        self,
        buckets: list[Bucket],
        optimizer: Optimizer,
        groups: Mapping[str, dist.ProcessGroup],
        offload: bool,
    ) -> None:
        self._partitions = [groups[bucket.axis] for bucket in buckets]
        self._offload = offload
        release_freed_memory()
        with _replaced(bf16_optimizer, see_memory_usage=_nothing):  # it collects all garbage
            super().__init__(
                torch.optim.Optimizer([{"params": list(b.params)} for b in buckets], {}),
                {param: "" for bucket in buckets for param in bucket.params},
                SimpleNamespace(enabled=True, immediate_grad_update=False),
                dp_process_group=groups["replicas"],
                grad_acc_dtype=torch.float32,
            )
        release_freed_memory()  # the weights as they were before they were flattened
        self.flats = [self._flat(n, bucket, optimizer) for n, bucket in enumerate(buckets)]
        release_freed_memory()

    def _setup_for_real_optimizer(self) -> None:
        self.real_dp_process_group = self._partitions
        if self._offload:
            self.fp32_groups_flat_partition = _HostMasters()
        super()._setup_for_real_optimizer()

    def _split_flat_tensor(self, flat_tensor: Tensor, num_elem_list: list[int]) -> list[Tensor]:
        """DeepSpeed calls this right after it has made a group's master on the device."""
        n = len(self.bf16_groups) - 1
        masters = self.fp32_groups_flat_partition
        own = self.bf16_partitioned_groups[n][self._partitions[n].rank()]
        if own.dtype == torch.float32 and not self._offload:
            masters[n] = own.data
        return super()._split_flat_tensor(flat_tensor, num_elem_list)

    def _flat(self, n: int, bucket: Bucket, optimizer: Optimizer) -> Flat:
        master = self.fp32_groups_flat_partition[n].data
        gradients = self.fp32_groups_gradients_flat[n]
        start = self._partitions[n].rank() * len(master)
        own = slice(start, start + len(master))
        for param, total in zip(bucket.params, self.fp32_groups_gradients[n], strict=True):
            attach_accumulator(param, total.view(param.shape))
        moments = optimizer.rule_for(bucket.matrices).initial_moments(master)
        return Flat(bucket, self.bf16_groups_flat[n].data, gradients, own, master, moments)

    def share_weights(self) -> None:
        """Give every rank the weights that the others have updated.

        gloo's all-gather would hold a copy of the bucket, so a CPU broadcasts each part in place.
        """
        for flat, group in zip(self.flats, self._partitions, strict=True):
            if group.size() > 1 and flat.weights.is_cuda:
                dist.all_gather_into_tensor(flat.weights, flat.weights[flat.own], group)
            elif group.size() > 1:
                parts = enumerate(flat.weights.chunk(group.size()))
                works = [dist.broadcast(p, None, group, True, group_src=n) for n, p in parts]
                for work in works:
                    work.wait()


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

    def _cast_module_mixed_precision(self, *args: Any) -> None:
        """Each parameter is built in its own type, and some must stay in fp32."""

    def _broadcast_model(self) -> None:
        """Replicas are built alike, so there is nothing to send."""
