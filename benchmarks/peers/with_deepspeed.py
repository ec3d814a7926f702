"""Stock DeepSpeed: its own pipeline engines, with given cuts and a right gradient norm."""

import warnings
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import deepspeed
import torch
from deepspeed.pipe import DualPipeVModule, LayerSpec, PipelineModule, TiedLayerSpec
from deepspeed.runtime.pipe.schedule import BackwardPass, DualPipeVSchedule, ForwardPass
from deepspeed.runtime.utils import partition_balanced
from torch import Tensor

from benchmarks.peers.job import Job, Result, Setup
from benchmarks.peers.kit import Kit, Layer, create_state, fused_adamw
from trainer.engine.overrides import TiedWeight
from trainer.models.units import ModelSpec
from trainer.nn.gradients import accumulator
from trainer.schedule import registry
from trainer.schedule.actions import Action, ActionKind, Schedule

_KINDS: dict[type, ActionKind] = {ForwardPass: "F", BackwardPass: "B"}

# DeepSpeed broadcasts the initial weights without torch.no_grad.
warnings.filterwarnings("ignore", message="c10d::broadcast_")


def default_bounds(model: ModelSpec, stages: int) -> tuple[int, ...]:
    """What partition_method="parameters" makes of the embedding, whole layers and the head."""
    starts = [0, *range(1, len(model.units), model.units_per_layer), len(model.units)]
    sizes = [
        sum(param.numel for unit in model.units[start:stop] for param in unit.params)
        for start, stop in zip(starts, starts[1:], strict=False)
    ]
    return tuple(starts[part] for part in partition_balanced(sizes, stages))


class _GivenCuts(PipelineModule):
    """DeepSpeed has no setting for manual cuts."""

    def __init__(self, specs: list[LayerSpec], parts: list[int], **settings: Any) -> None:
        self.parts = parts
        super().__init__(specs, **settings)

    def _partition_layers(self, method: str) -> None:
        self._set_bounds(*self.parts[self.stage_id : self.stage_id + 2])


class _GivenCutsV(DualPipeVModule, _GivenCuts):
    pass


class WithDeepSpeed:
    @staticmethod
    def schedules(job: Job) -> Iterator[Schedule]:
        """DualPipeV takes microbatches of one shape only."""
        stages = job.plan.layout.mesh.pp
        microbatches = job.microbatches
        yield registry.build("1f1b", stages, microbatches)
        if microbatches >= 2 * stages and not job.has_examples:
            placement = (*range(stages), *reversed(range(stages)))
            orders = (tuple(_dual_pipe(stages, microbatches, stage)) for stage in range(stages))
            yield Schedule("DualPipeV", microbatches, placement, tuple(orders))

    def __init__(self, job: Job, setup: Setup, our_layers: bool, tuned: bool = True) -> None:
        self.kit = kit = Kit(job, our_layers, setup.recomputed)
        layout, units, optim = job.plan.layout, job.model.units, job.config.optim
        self.microbatches, self.norm = job.microbatches, 0.0
        specs: list[list[LayerSpec]] = [[LayerSpec(Layer, kit, n)] for n in range(len(units))]
        if (table := units[-1].params[-1:]) and table == units[0].params[:1]:
            for end in (specs[0], specs[-1]):
                args = TiedWeight, table[0], kit.context
                end.append(TiedLayerSpec("table", *args, forward_fn=lambda _, x: x))
        starts = list(accumulate(map(len, specs), initial=0))
        module = (_GivenCuts if setup.schedule == "1f1b" else _GivenCutsV)(
            [spec for unit in specs for spec in unit],
            [starts[bound] for bound in setup.bounds],
            num_stages=layout.mesh.pp,
            loss_fn=self._loss,
            dynamic_shape=job.has_examples,
        )
        self.params = list(module.parameters())
        self.optimizer = fused_adamw(self.params, optim)
        self.mixed = kit.context.dtype != torch.float32
        settings = {
            "train_micro_batch_size_per_gpu": job.micro_batch_size,
            "gradient_accumulation_steps": self.microbatches,
            "gradient_clipping": (optim.clip or 1e20) * job.pipeline_tokens,
            "bf16": {"enabled": self.mixed},
            "data_types": {"grad_accum_dtype": "fp32"},
            "communication_data_type": job.config.deepspeed.communication_data_type,
            "zero_optimization": {"stage": int(self.mixed)},  # fp32 accumulation needs it
            "zero_allow_untested_optimizer": True,
            "timers": {"throughput": {"enabled": not tuned}},  # it synchronizes the device
        }
        self.engine = deepspeed.initialize(model=module, optimizer=self.optimizer, config=settings)[
            0
        ]
        create_state(self.optimizer)
        # Its fp32 norm counts only the first stage. That of its bf16 optimizer is right.
        self.engine.clip_fp32_gradients = self._clip
        # It would otherwise copy all gradients, to reduce them over one rank.
        if tuned and layout.mesh.dp == 1:
            self.engine.pipeline_enable_backward_allreduce = False
        if self.mixed:  # it would clear the bf16 gradients after the head's backward; see _loss
            self.engine.optimizer.backward_prologue = lambda: None
        if our_layers:
            self._give_accumulators()

    def _loss(self, x: Tensor, ticket: Tensor) -> Tensor:
        loss = self.kit.summed_loss(x, ticket) * self.microbatches  # DeepSpeed divides by it
        if self.mixed:
            loss.register_hook(lambda _: self.engine.optimizer.clear_lp_grads())
        return loss

    def _give_accumulators(self) -> None:
        """Our layers add their weight gradients straight to where the optimizer reads them."""
        if self.mixed:
            flat = self.engine.optimizer
            for params, totals in zip(flat.bf16_groups, flat.fp32_groups_gradients, strict=True):
                for param, total in zip(params, totals, strict=True):
                    param._hp_grad = param.accumulator = total.view(param.shape)
        else:
            for param in self.params:
                vars(param)["accumulator"] = torch.zeros_like(param)

    def _clip(self) -> None:
        grads = [p.grad for p in self.params if p.grad is not None and not p.ds_pipe_replicated]
        self.norm = self.kit.clip(self.optimizer, grads, self.kit.supervised)

    def step(self, number: int) -> Result:
        if self.kit.our_layers and self.mixed:
            for flags in self.engine.optimizer.fp32_groups_has_gradients:
                flags[:] = [True] * len(flags)
        elif self.kit.our_layers:
            for param in self.params:
                param.grad = accumulator(param).zero_()
        tickets = self.kit.read(number).split(1)
        count = self.kit.supervised
        if self.mixed:
            self.engine.optimizer.clip_grad = (self.kit.job.config.optim.clip or 1e20) * count
            self.optimizer.grad_scale = torch.tensor(count, device=self.kit.context.device)
        loss = self.engine.train_batch(zip(tickets, tickets, strict=True))
        # DualPipeV's last graph has hooks that hold the engine, which would never be freed.
        self.engine.loss = self.engine.loss.detach()
        norm = float(self.engine.get_global_grad_norm()) / count if self.mixed else self.norm
        return Result(float(loss) / count, norm)


def _dual_pipe(stages: int, microbatches: int, stage: int) -> Iterator[Action]:
    seen: Counter[tuple[ActionKind, int]] = Counter()
    for commands in DualPipeVSchedule(microbatches, stages, stage):
        for command in commands:
            if kind := _KINDS.get(type(command)):
                key = kind, 2 * stages - 1 - stage if command.phase else stage
                yield Action(*key, seen[key])
                seen[key] += 1
