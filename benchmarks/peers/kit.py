"""The layers, data and gradient norm that either peer is given."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from benchmarks.peers import plain
from benchmarks.peers.job import Job
from benchmarks.peers.packing import packed, step_documents, unshared_batch
from trainer.backends.build import rank_context
from trainer.config.schema import OptimConfig
from trainer.data.prepare import open_data
from trainer.data.sequences import IGNORED, Sequences
from trainer.nn.batch import Batch, microbatches
from trainer.nn.unit import unit_class
from trainer.parallel.stopwatch import Stopwatch
from trainer.parallel.tensor import TensorParallel
from trainer.training.profiles import typical_positions


def fused_adamw(params: list[Tensor], optim: OptimConfig) -> torch.optim.Optimizer:
    """Norms and biases do not decay."""
    groups = [
        {"params": own, "weight_decay": optim.weight_decay * decays}
        for decays in (True, False)
        if (own := [param for param in params if (param.dim() > 1) == decays])
    ]
    betas = optim.betas[0], optim.betas[1]
    return torch.optim.AdamW(groups, optim.lr, betas, optim.eps, fused=True)


def create_state(adamw: torch.optim.Optimizer) -> None:
    """Create the moments before the first step, as Stagewise does."""
    for group in adamw.param_groups:
        for param in group["params"]:
            moments = {name: torch.zeros_like(param) for name in ("exp_avg", "exp_avg_sq")}
            adamw.state[param] = {"step": param.new_zeros(()), **moments}


class Kit:
    """As in Stagewise, gradients are of the summed loss, and the fused optimizer divides them."""

    def __init__(self, job: Job, our_layers: bool, recomputed: tuple[int, ...] = ()) -> None:
        self.job, self.our_layers, self.recomputed = job, our_layers, recomputed
        config, model, device = job.config, job.model, job.world.device
        alone = TensorParallel(Stopwatch(device), 1, 0, False)
        self.context = rank_context(config, model, (), alone, device, job.world.rank)
        self._data = open_data(config, model.vocab)[0]
        self._head: nn.Module | None = None
        self.batch = self._typical_batch()
        self.batches = [self.batch]  # those of the running step
        self._losses = 0
        self._count_targets(job.pipeline_tokens)

    def _typical_batch(self) -> Batch:
        job = self.job
        if job.has_examples:
            return self._packed(1)[0]
        size = job.micro_batch_size
        positions = np.tile(typical_positions(job.config, job.model), (size, 1))
        sample = self._data.read(0, size)._replace(positions=positions)
        return microbatches(sample, size, job.world.device)[0]

    def hidden_shape(self, batch: Batch) -> tuple[int, ...]:
        tokens = [batch.tokens.numel()] if self.our_layers else batch.tokens.shape
        return (*tokens, self.job.model.hidden)

    def _count_targets(self, supervised: float) -> None:
        """Take the running step's number of supervised tokens, in the mean pipeline."""
        model, layout, self.supervised = self.job.model, self.job.plan.layout, supervised
        terms = layout.global_batch_size // layout.mesh.dp * max(1, model.sparse_layers)
        self.context.step.router_scale = (model.router_loss or 0.0) * supervised / terms

    def unit(self, index: int) -> nn.Module:
        spec = self.job.model.units[index]
        unit = (unit_class if self.our_layers else plain.unit_class)(spec)(spec, self.context)
        if not self.our_layers:
            unit.kernel = self.job.kernels.get(type(unit).__name__, "")
        if spec.kind == "head":
            self._head = unit
        return unit

    def summed_loss(self, x: Tensor, ticket: Tensor) -> Tensor:
        """The head runs here, since both peers want a loss function."""
        assert self._head
        batch = self.batches[self._losses]
        self._losses += 1
        return self.run(self._head, x, batch)

    def run(self, unit: nn.Module, x: Tensor, batch: Batch) -> Tensor:
        """Units hand their losses to the step, from where the peers take them."""
        y = unit(x, batch)
        losses = self.context.step.collect().losses
        if unit is self._head:
            return next(iter(losses), y)
        return _WithLosses.apply(y, *losses) if losses else y

    def read(self, step: int) -> Tensor:
        """Every stage reads its pipeline's microbatches, for the documents' edges.

        The peer is fed a ticket for each, since it could only split a batch into equal parts.
        """
        self.batches = self._packed(step) if self.job.has_examples else self._rows(step)
        self._losses = 0
        return torch.zeros(len(self.batches), dtype=torch.long, device=self.job.world.device)

    def _packed(self, step: int) -> list[Batch]:
        job = self.job
        mesh = job.plan.layout.mesh
        documents = step_documents(self._data, step, job.plan.layout.global_batch_size)
        self._count_targets(sum(int(each.trained[1:].sum()) for each in documents) / mesh.dp)
        bins = packed(documents, job.microbatches * mesh.dp)
        own = bins[mesh.place(job.world.rank).dp :: mesh.dp]
        return [unshared_batch(members, job.world.device) for members in own]

    def _rows(self, step: int) -> list[Batch]:
        layout, world = self.job.plan.layout, self.job.world
        size, count = layout.global_batch_size, layout.global_batch_size // layout.mesh.dp
        whole, first = self._data.read((step - 1) * size, size), layout.mesh.place(world.rank).dp
        own = Sequences(*(array[first * count :][:count] for array in whole))
        self._count_targets(int((whole.labels != IGNORED).sum()) / layout.mesh.dp)
        return microbatches(own, self.job.micro_batch_size, world.device)

    def clip(self, optimizer: torch.optim.Optimizer, grads: list[Tensor], tokens: float) -> float:
        """Make the next step clip by the norm over all stages, at no cost, and return that norm."""
        world, limit = self.job.world, self.job.config.optim.clip
        squares = torch.nn.utils.get_total_norm(grads).square().to(world.device)
        dist.all_reduce(squares)
        norm = (float(squares) / self.job.plan.layout.mesh.dp) ** 0.5 / tokens
        divisor = tokens * max(1, norm / limit if limit else 1)
        vars(optimizer)["grad_scale"] = torch.tensor(float(divisor), device=world.device)
        return norm


class _WithLosses(torch.autograd.Function):
    """Neither peer takes a loss from an inner layer, so it rides on that layer's backward."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, *losses: Tensor) -> Tensor:
        ctx.ones = [torch.ones_like(loss) for loss in losses]
        return y.detach()  # PyTorch's split backward refuses a view as a stage's output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return grad, *ctx.ones


class Layer(nn.Module):
    """A unit as a module of one argument. All schedules bring it the microbatches in order."""

    def __init__(self, kit: Kit, index: int) -> None:
        super().__init__()
        self.unit, self.kit, self.calls = kit.unit(index), kit, 0
        self.is_head = kit.job.model.units[index].kind == "head"
        self.recomputed = index in kit.recomputed

    def forward(self, x: Tensor) -> Tensor:
        if self.is_head:
            return x.view_as(x)
        batch = self.kit.batches[self.calls % len(self.kit.batches)]
        inputs = self.unit, x if x.is_floating_point() else batch.tokens, batch
        self.calls += 1
        if self.recomputed:
            return checkpoint(self.kit.run, *inputs, use_reentrant=False, preserve_rng_state=False)
        return self.kit.run(*inputs)
