"""torch.distributed.pipelining, with what its users add: reductions, clipping, master weights."""

from collections.abc import Iterator
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining

from benchmarks.peers.job import Job, Result, Setup
from benchmarks.peers.kit import Kit, Layer, create_state, fused_adamw
from trainer.nn.gradients import accumulator, attach_accumulator
from trainer.schedule import registry
from trainer.schedule.actions import Action, Schedule

_SINGLE = {"1f1b": pipelining.Schedule1F1B, "gpipe": pipelining.ScheduleGPipe}
_LOOPED = ("Interleaved1F1B", "LoopedBFS", "InterleavedZeroBubble")
_V_SHAPED = ("ZBVZeroBubble", "DualPipeV")


class _RaggedStage(pipelining.PipelineStage):
    """PyTorch keeps a buffer for each microbatch, which here follows that microbatch's length."""

    def __init__(self, kit: Kit, *args: Any, **settings: Any) -> None:
        super().__init__(*args, **settings)
        self.kit = kit

    def get_fwd_recv_ops(self, number: int) -> list[dist.P2POp]:
        self._resize(self.args_recv_info, number)
        return super().get_fwd_recv_ops(number)

    def get_bwd_recv_ops(self, number: int) -> list[dist.P2POp]:
        self._resize(self.grad_recv_info, number)
        return super().get_bwd_recv_ops(number)

    def _resize(self, infos: dict[int, Any], number: int) -> None:
        shape = self.kit.hidden_shape(self.kit.batches[number])
        for info in infos.get(number, ()):
            if info.buffer is not None and info.buffer.shape != shape:
                info.buffer = info.buffer.new_empty(shape)


class _DeferringStage(_RaggedStage):
    """Our layers part I from W themselves, more cheaply than the generic split does."""

    def __init__(self, *args: Any, **settings: Any) -> None:
        super().__init__(*args, **settings)
        self.pending = {}

    def backward_one_chunk(
        self, number: int, loss: Any = None, full_backward: bool = True, last_backward: bool = False
    ) -> None:
        if full_backward:
            super().backward_one_chunk(number, loss, True, last_backward)
        else:
            with self.kit.context.step.deferring() as self.pending[number]:
                super().backward_one_chunk(number, loss, True, last_backward)

    @torch.no_grad()
    def backward_weight_one_chunk(self, number: int, last_backward: bool = False) -> None:
        jobs = self.pending.pop(number)
        while jobs:
            jobs.pop()()


class WithTorch:
    @staticmethod
    def schedules(job: Job) -> Iterator[Schedule]:
        stages = job.plan.layout.mesh.pp
        microbatches = job.microbatches
        for name in _SINGLE if microbatches >= stages else ["gpipe"]:
            yield registry.build(name, stages, microbatches)
        for name in (*_LOOPED, *_V_SHAPED):
            for chunks in (2, 4) if name in _LOOPED else (2,):
                with suppress(ValueError):  # it refuses this number of microbatches
                    yield _order(name, stages, microbatches, chunks)

    def __init__(self, job: Job, setup: Setup, our_layers: bool) -> None:
        self.kit = kit = Kit(job, our_layers, setup.recomputed)
        self.mesh = mesh = job.plan.layout.mesh
        place, count = mesh.place(job.world.rank), job.microbatches
        placement = _placement(setup.schedule, mesh.pp, len(setup.bounds) - 1)
        pipelines = [[mesh.rank(stage, dp) for stage in range(mesh.pp)] for dp in range(mesh.dp)]
        pipeline = _own_group(pipelines)
        self.replicas = _own_group([list(mesh.stage_ranks(stage)) for stage in range(mesh.pp)])
        own = [chunk for chunk, stage in enumerate(placement) if stage == place.stage]
        stages = [self._stage(setup.bounds, chunk, pipeline) for chunk in own]
        self.feeds, self.scores = own[0] == 0, own[-1] == len(placement) - 1
        single = setup.schedule in _SINGLE
        kind = _SINGLE[setup.schedule] if single else _multiple(setup.schedule)
        self.schedule = kind(
            stages[0] if single else stages, count, kit.summed_loss, scale_grads=False
        )

        self.params = list(kit.context.parameters.values())
        self.tied: Tensor | None = None
        shape = job.model.architecture
        if shape and shape.tie_embeddings and placement[-1] != 0:
            self.ends = _own_group([[ranks[0], ranks[placement[-1]]] for ranks in pipelines])
            self.tied = kit.context.parameters.get("embedding.weight")
        self.mixed = kit.context.dtype != torch.float32
        self.masters = [param.detach().float() if self.mixed else param for param in self.params]
        for param in self.params if self.mixed or our_layers else ():
            attach_accumulator(param, torch.zeros_like(param, dtype=torch.float32))
        self.optimizer = fused_adamw(self.masters, job.config.optim)
        create_state(self.optimizer)

    def _stage(
        self, bounds: tuple[int, ...], chunk: int, pipeline: dist.ProcessGroup
    ) -> pipelining.PipelineStage:
        kit, context = self.kit, self.kit.context
        layers = nn.Sequential(*(Layer(kit, n) for n in range(*bounds[chunk : chunk + 2])))
        # Given the shapes, it makes no trial pass, which would add to our layers' gradients.
        hidden = torch.empty(
            kit.hidden_shape(kit.batch), dtype=context.dtype, device="meta", requires_grad=True
        )
        shapes = hidden if chunk else kit.batch.tokens.new_zeros(1), hidden
        args = layers, chunk, len(bounds) - 1, context.device, *shapes
        return (_DeferringStage if kit.our_layers else _RaggedStage)(kit, *args, group=pipeline)

    def step(self, number: int) -> Result:
        job, losses = self.kit.job, []
        tickets = self.kit.read(number)
        self.schedule.step(
            *([tickets] if self.feeds else []),
            target=tickets if self.scores else None,
            losses=losses,
            return_outputs=False,
        )
        count = self.kit.supervised * self.mesh.dp
        norm = self.kit.clip(self.optimizer, self._reduce(), count)
        self.optimizer.step()
        for param, master in zip(self.params, self.masters, strict=True):
            if self.mixed:
                param.detach().copy_(master)
            if self.mixed or self.kit.our_layers:
                accumulator(param).zero_()
            param.grad = None
        loss = sum((loss.detach() for loss in losses), torch.zeros((), device=job.world.device))
        dist.all_reduce(loss)
        return Result(float(loss) / count, norm)

    def _reduce(self) -> list[Tensor]:
        """The whole gradients that this rank counts in the norm."""
        counted, sums = [], []
        for param, master in zip(self.params, self.masters, strict=True):
            if self.mixed or self.kit.our_layers:
                late = param.grad  # the generic W sets it without calling hooks
                master.grad = accumulator(param) if late is None else accumulator(param).add_(late)
            if param is self.tied:
                dist.all_reduce(master.grad, group=self.ends)
            if self.mesh.dp > 1:
                sums.append(dist.all_reduce(master.grad, group=self.replicas, async_op=True))
            if param is not self.tied or self.feeds:
                counted.append(master.grad)
        for work in sums:
            work.wait()
        return counted


def _own_group(groups: list[list[int]]) -> dist.ProcessGroup:
    return dist.new_subgroups_by_enumeration(groups)[0]


def _multiple(name: str) -> Any:
    return getattr(pipelining, f"Schedule{name}")


def _placement(name: str, stages: int, chunks: int) -> tuple[int, ...]:
    if name in _V_SHAPED:
        return (*range(stages), *reversed(range(stages)))
    return tuple(chunk % stages for chunk in range(chunks))


def _order(name: str, stages: int, microbatches: int, chunks: int) -> Schedule:
    """PyTorch's own order of actions, for the simulator."""
    sizes = {"num_stages": stages * chunks, "group_size": stages, "group_rank": 0}
    stand_ins = [SimpleNamespace(submod=nn.Identity(), **sizes) for _ in range(chunks)]
    orders = _multiple(name)(stand_ins, microbatches).pipeline_order
    actions = tuple(
        tuple(
            Action(part.computation_type.value, part.stage_index, part.microbatch_index)
            for action in filter(None, orders[stage])
            for part in action.sub_actions or [action]
        )
        for stage in range(stages)
    )
    return Schedule(name, microbatches, _placement(name, stages, stages * chunks), actions)
