"""One optimizer path for fp32 and bf16, with and without ZeRO-1."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from deepspeed.runtime import bf16_optimizer
from torch import Tensor, nn

from trainer.engine.basic import basic_optimizer
from trainer.engine.memory import release_freed_memory
from trainer.nn.gradients import accumulator, attach_accumulator
from trainer.nn.state import Fragment
from trainer.nn.unit import Workshop


class FlatOptimizer(bf16_optimizer.BF16_Optimizer):
    """DeepSpeed's flat weights, fp32 accumulators and partitioned state, for fp32 weights too.

    Its other wrappers each get the norm, tied weights or non-finite steps wrong in their own way.
    ZeRO-0 is this one, partitioned over a group of one rank.
    """

    def __init__(self, shop: Workshop, partitions: dist.ProcessGroup, counted: set[str]) -> None:
        self._shop, self._counted = shop, counted
        self._names: dict[Tensor, str] = {
            p: n for n, p in shop.parameters.items() if p.requires_grad
        }
        # A stage may have nothing to train, and an optimizer refuses that.
        params = list(self._names) or [
            nn.Parameter(torch.zeros(1, device=shop.device, dtype=shop.dtype))
        ]
        release_freed_memory()
        with patch.object(bf16_optimizer, "see_memory_usage"):  # a full garbage collection per call
            super().__init__(
                basic_optimizer(params, shop.config.optim),
                {param: self._names.get(param, "") for param in params},
                SimpleNamespace(enabled=True, immediate_grad_update=False),
                dp_process_group=partitions,
                grad_acc_dtype=torch.float32,
            )
        for group, master in enumerate(self.fp32_groups_flat_partition):
            if shop.dtype == torch.float32:
                master.data = self.bf16_partitioned_groups[group][self.dp_rank].data
            master.grad = self.fp32_groups_gradient_flat_partition[group]
            pairs = zip(self.bf16_groups[group], self.fp32_groups_gradients[group], strict=True)
            for param, total in pairs:
                attach_accumulator(param, total.view(param.shape))
        self._link_all_hp_params()  # the first links would keep the replaced masters alive
        release_freed_memory()
        for master in self.fp32_groups_flat_partition:
            self._create_state(master)
        self._pieces = list(self._counted_pieces())

    def _create_state(self, master: Tensor) -> None:
        """Before the first step, so that a checkpoint has somewhere to go."""
        optim, state = self._shop.config.optim, self.optimizer.state[master]
        if optim.kind == "adamw":
            state["step"] = master.new_zeros(())
            state["exp_avg"], state["exp_avg_sq"] = (
                torch.zeros_like(master),
                torch.zeros_like(master),
            )
        elif optim.betas[0]:
            state["momentum_buffer"] = torch.zeros_like(master)

    def _counted_pieces(self) -> Iterator[Tensor]:
        # A CPU sums in one long fp32 chain, which loses digits on more values than this.
        size = 2**30 if self._shop.device.type == "cuda" else 2**18
        for params, flat in zip(self.bf16_groups, self.fp32_groups_gradients_flat, strict=True):
            start = stop = 0
            for param in params:
                stop += param.numel()
                if self._names.get(param) not in self._counted:
                    yield from flat[start : stop - param.numel()].split(size)
                    start = stop
            yield from flat[start:stop].split(size)

    def squared_norm(self) -> Tensor:
        """Of the gradients that this rank counts for its pipeline."""
        return torch.stack([torch.dot(piece, piece) for piece in self._pieces]).double().sum()

    def get_grads_for_reduction(self) -> tuple[list[Tensor], dict[str, Any]]:
        """Buckets that are views, so that DeepSpeed reduces them in place."""
        size = self._shop.config.deepspeed.reduce_bucket_size
        return [piece for flat in self.fp32_groups_gradients_flat for piece in flat.split(size)], {}

    def update(self, lr: float, divisor: float, updates_before: int) -> None:
        """The fused kernel divides the gradients as it reads them, so clipping costs no pass."""
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        for state in self.optimizer.state.values():
            if "step" in state:
                state["step"].fill_(updates_before)
        self.optimizer.grad_scale = torch.tensor(float(divisor), device=self._shop.device)
        self.optimizer.step()
        self.update_lp_params()

    def fragments(self, writes: bool) -> Iterator[Fragment]:
        tp = self._shop.tp
        for params, master in zip(self.bf16_groups, self.fp32_groups_flat_partition, strict=True):
            flats = {"weight": master.data, **self.optimizer.state[master]}
            flats.pop("step", None)
            begin = -self.dp_rank * len(master)  # of each parameter, seen from this partition
            for param in params:
                start, stop = max(begin, 0), min(begin + param.numel(), len(master))
                if start < stop and param in self._names:
                    spec = self._shop.model.params[self._names[param]]
                    yield Fragment(
                        spec,
                        spec.shard(tp.size, tp.rank),
                        start - begin,
                        {name: flat[start:stop] for name, flat in flats.items()},
                        accumulator(param).view(-1)[start - begin : stop - begin],
                        writes and spec.name in self._counted,
                    )
                begin += param.numel()

    def tensors(self) -> list[Tensor]:
        """All that stays allocated between steps."""
        state = [t for values in self.optimizer.state.values() for t in values.values()]
        return [*self.fp32_groups_flat_partition, *self.fp32_groups_gradients_flat, *state]
