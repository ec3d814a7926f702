"""The layers, data and gradient norm that either peer is given."""

from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from benchmarks.peers import plain
from benchmarks.peers.job import Job
from trainer.data.prepare import open_data
from trainer.nn.batch import Batch
from trainer.nn.build import rank_context
from trainer.nn.unit import unit_class
from trainer.parallel.stopwatch import Stopwatch
from trainer.parallel.tensor import TensorParallel


class Kit:
    """As in Stagewise, gradients are of the summed loss, and the fused optimizer divides them."""

    def __init__(self, job: Job, our_layers: bool, recomputed: tuple[int, ...] = ()) -> None:
        self.job, self.our_layers, self.recomputed = job, our_layers, recomputed
        config, model, device = job.config, job.model, job.world.device
        alone = TensorParallel(Stopwatch(device), 1, 0, False)
        self.context = rank_context(config, model, (), alone, device, job.world.rank)
        shape = job.plan.layout.micro_batch_size, config.data.seq_len
        positions = torch.arange(shape[1], device=device).expand(shape)
        tokens = positions % (model.vocab or 256)
        self.batch = Batch(tokens, tokens, positions)
        self.hidden_shape = (*([positions.numel()] if our_layers else shape), model.hidden)
        self._data = open_data(config, model.vocab)[0]
        self._head: nn.Module | None = None

    def unit(self, index: int) -> nn.Module:
        spec = self.job.model.units[index]
        unit = (unit_class(spec) if self.our_layers else plain.UNITS[spec.kind])(spec, self.context)
        if spec.kind == "head":
            self._head = unit
        return unit

    def summed_loss(self, x: Tensor, labels: Tensor) -> Tensor:
        """The head runs here, since both peers hand labels to the loss function only."""
        assert self._head
        return self.run(self._head, x, replace(self.batch, labels=labels))

    def run(self, unit: nn.Module, x: Tensor, batch: Batch) -> Tensor:
        """Stagewise's head hands its loss to the step, from where the peers take it."""
        y = unit(x, batch)
        return next(iter(self.context.step.collect().losses), y)

    def read(self, step: int) -> tuple[Tensor, Tensor]:
        """This pipeline's tokens and labels."""
        layout, world = self.job.plan.layout, self.job.world
        count = layout.global_batch_size // layout.mesh.dp
        first = (step - 1) * layout.global_batch_size + count * layout.mesh.place(world.rank).dp
        tokens, labels, _ = (torch.from_numpy(array) for array in self._data.read(first, count))
        return tokens.to(world.device), labels.to(world.device)

    def clip(self, optimizer: torch.optim.Optimizer, grads: list[Tensor], tokens: int) -> float:
        """Make the next step clip by the norm over all stages, at no cost, and return that norm."""
        world, limit = self.job.world, self.job.config.optim.clip
        squares = torch.nn.utils.get_total_norm(grads).square().to(world.device)
        dist.all_reduce(squares)
        norm = (float(squares) / self.job.plan.layout.mesh.dp) ** 0.5 / tokens
        divisor = tokens * max(1, norm / limit if limit else 1)
        vars(optimizer)["grad_scale"] = torch.tensor(float(divisor), device=world.device)
        return norm


class Layer(nn.Module):
    """A unit as a module of one argument."""

    def __init__(self, kit: Kit, index: int) -> None:
        super().__init__()
        self.unit, self.batch = kit.unit(index), kit.batch
        self.is_head = kit.job.model.units[index].kind == "head"
        self.recomputed = index in kit.recomputed

    def forward(self, x: Tensor) -> Tensor:
        if self.is_head:
            return x.view_as(x)
        if self.recomputed:
            return checkpoint(
                self.unit, x, self.batch, use_reentrant=False, preserve_rng_state=False
            )
        return self.unit(x, self.batch)
