"""FSDP2 on the same ranks, each of which takes its share of the microbatches."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.utils.checkpoint import checkpoint

from benchmarks.peers.job import Job, Result
from benchmarks.peers.kit import Kit, create_state, fused_adamw
from trainer.nn.batch import Batch


class Settings(NamedTuple):
    accumulates: bool  # microbatch by microbatch in whole gradients, or else all go at once
    recomputes: bool
    reshards: bool  # whether weights are gathered again for the backward

    def __str__(self) -> str:
        parts = (
            "whole gradients accumulate" if self.accumulates else "one large microbatch",
            *["recomputed"] * self.recomputes,
            "weights gathered twice" if self.reshards else "weights gathered once",
        )
        return ", ".join(parts)


# The fastest first. Any other settings would move more bytes.
SETTINGS = (
    Settings(accumulates=False, recomputes=False, reshards=False),
    Settings(accumulates=True, recomputes=False, reshards=False),
    Settings(accumulates=False, recomputes=True, reshards=False),
    Settings(accumulates=False, recomputes=True, reshards=True),
)


class _Block(nn.Module):
    """A unit that takes a large microbatch in parts, so that no head holds all its logits."""

    def __init__(self, kit: Kit, index: int, recomputes: bool) -> None:
        super().__init__()
        self.unit = kit.unit(index)
        self.kit = kit
        self.recomputes = recomputes

    def forward(self, parts: list[Tensor], batches: Sequence[Batch]) -> list[Tensor]:
        pairs = zip(parts, batches, strict=True)
        if self.recomputes:
            return [checkpoint(self._run, *pair, use_reentrant=False) for pair in pairs]
        return [self._run(*pair) for pair in pairs]

    def _run(self, x: Tensor, batch: Batch) -> Tensor:
        unit = self.unit
        unit.own = dict(zip(unit.own, unit.registered, strict=True))  # FSDP2 swaps the latter
        return self.kit.run(unit, x, batch)


class _Model(nn.ModuleList):
    def forward(self, batches: Sequence[Batch]) -> Tensor:
        parts = [batch.tokens for batch in batches]
        for block in self:
            parts = block(parts, batches)
        return torch.stack(parts).sum()


class _Collective:
    """For two ranks. gloo's own leave one direction of a slow link idle, or send twice as much."""

    def allocate(self, size: Sequence[int], **like: Any) -> Tensor:
        return torch.empty(*size, **like)

    def swap(self, sent: Tensor, arriving: Tensor, group: dist.ProcessGroup) -> None:
        peer = 1 - group.rank()
        receive = dist.P2POp(dist.irecv, arriving, peer, group)
        send = dist.P2POp(dist.isend, sent, peer, group)
        for work in dist.batch_isend_irecv([receive, send]):
            work.wait()


class _AllGather(_Collective):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, **_: Any
    ) -> None:
        """The input is this rank's part of the output."""
        self.swap(input_tensor, output_tensor.view(2, -1)[1 - group.rank()], group)


class _ReduceScatter(_Collective):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, **_: Any
    ) -> None:
        """It sums, whatever it is asked."""
        halves = input_tensor.view(2, -1)
        self.swap(halves[1 - group.rank()], output_tensor, group)
        output_tensor += halves[group.rank()]


class WithFsdp:
    def __init__(self, job: Job, settings: Settings) -> None:
        self.kit = kit = Kit(job, our_layers=False)
        self.settings = settings
        units = job.model.units
        self.model = model = _Model(_Block(kit, n, settings.recomputes) for n in range(len(units)))
        mesh = init_device_mesh("cpu", (job.world.size,))
        is_tied = units[-1].params[-1:] == units[0].params[:1]
        blocks = list(model)
        for block in blocks[1:-1] if is_tied else blocks:
            fully_shard(block, mesh=mesh, reshard_after_forward=settings.reshards)
        fully_shard(model, mesh=mesh)
        kit.context.parameters.clear()
        for block in blocks:
            block.unit.own = dict.fromkeys(block.unit.own)
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.set_custom_all_gather(_AllGather())
                module.set_custom_reduce_scatter(_ReduceScatter())
                module.set_gradient_divide_factor(1.0)
                module.set_force_sum_reduction_for_comms(True)
        self.params = list(model.parameters())
        self.shards = [param.to_local().detach() for param in self.params]
        self.optimizer = fused_adamw(self.shards, job.config.optim)
        create_state(self.optimizer)

    def step(self, number: int) -> Result:
        kit = self.kit
        world = kit.job.world
        kit.read(number)
        own = kit.batches[world.rank :: world.size]
        passes = [[batch] for batch in own] if self.settings.accumulates else [own]
        total = torch.zeros(())
        for batches in passes:
            self.model.set_requires_gradient_sync(batches is passes[-1])
            self.model.set_reshard_after_backward(batches is passes[-1])
            loss = self.model(batches)
            loss.backward()
            total += loss.detach()
        for shard, param in zip(self.shards, self.params, strict=True):
            shard.grad = param.grad.to_local()
            param.grad = None
        norm = kit.clip(self.optimizer, [shard.grad for shard in self.shards], kit.supervised)
        self.optimizer.step()
        self.optimizer.zero_grad()
        dist.all_reduce(total)
        return Result(float(total) / kit.supervised, norm)
