"""Stagewise, and the limit that its own arithmetic sets."""

import torch

from benchmarks.peers.job import Job, Result
from trainer.config.schema import LossConfig
from trainer.engine.timings import timeline
from trainer.losses.registry import loss_of
from trainer.schedule.records import StepRecord
from trainer.tracking.tracker import Tracker
from trainer.training.gathering import Gathering
from trainer.training.session import Session

_PLANNED_STEPS = 10_000
_SETTLING_STEPS = 12


class Stagewise:
    """All that the training loop does in a step: data, the engine, gathering and logging."""

    def __init__(self, job: Job) -> None:
        self.job, self.tracker, self.steps = job, None, 0
        self.session = Session(job.config, job.model, job.plan.layout, job.world, data=job.data)
        self.gathering = Gathering(self.session, has_news=lambda: False)
        self.rebalancer = None
        if job.config.partition.rebalance:
            from trainer.training.rebalance import Rebalancer

            self.rebalancer = Rebalancer(self.session, job.model, job.plan)
        if job.world.rank == 0:
            self.tracker = Tracker(job.config, job.model, job.plan, 1, _PLANNED_STEPS)

    def settle(self) -> str:
        """Train for as long as a re-cut may take, and describe the outcome."""
        for _ in range(_SETTLING_STEPS if self.rebalancer else 0):
            self.step(self.steps + 1)
        recuts = self.rebalancer.recuts if self.rebalancer else ()
        return "; ".join(f"cuts {list(r.cuts)} at step {r.step}" for r in recuts) or "no re-cut"

    def step(self, number: int) -> Result:
        world, lr = self.job.world, self.job.config.optim.lr
        number = self.steps = self.steps + 1  # it is ahead of the others once it has settled
        self.session.engine.watch.laps()
        first = (number - 1) * self.session.layout.global_batch_size
        trained, accounts = self.gathering.train(self.session.batches(number, first), lr)
        if not trained.is_quiet:
            world.largest(0)  # the stop signal
        tokens = number * self.job.pipeline_tokens * self.job.plan.layout.mesh.dp
        measured = tuple(account.totals for account in accounts), timeline(accounts)
        record = StepRecord(number, trained.loss, trained.grad_norm, lr, tokens, False, *measured)
        if self.tracker:
            self.tracker.log(record)
        left = _PLANNED_STEPS - number
        moved = self.rebalancer and self.rebalancer.after(record, left)
        if moved and self.tracker:
            self.tracker.reschedule(self.rebalancer.plan)
        return Result(trained.loss, trained.grad_norm)


def with_cross_entropy(job: Job) -> Stagewise:
    """The job's very microbatches, whatever its loss."""
    contender = Stagewise(job)
    contender.session.engine.context.step.loss = loss_of(LossConfig())
    return contender


class Limit:
    """Each rank does its part of a step's arithmetic alone, on made-up hidden states, each
    backward right after its forward. The mean of the ranks' times is that work shared equally."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.session = Session(job.config, job.model, job.plan.layout, job.world)
        self.hidden = torch.empty(0)

    def step(self, number: int) -> None:
        engine = self.session.engine
        layout = engine.layout
        engine.store.clear_gradients()
        for batch in self.session.batches(number, (number - 1) * layout.global_batch_size):
            hidden = self._hidden(batch.tokens.numel())
            for index, chunk in engine.module.chunks.items():
                _, stash = chunk.forward(hidden if index else batch.tokens, batch)
                last = index == len(layout.schedule.placement) - 1
                chunk.backward(stash, None if last else hidden.clone(), batch)
        engine.store.squared_norm()
        engine.store.step(0.0, float(self.job.pipeline_tokens))
        engine.watch.laps()

    def _hidden(self, tokens: int) -> torch.Tensor:
        context = self.session.engine.context
        if len(self.hidden) < tokens:
            size = 2 * tokens, self.job.model.hidden
            self.hidden = torch.randn(size, dtype=context.dtype, device=context.device)
        return self.hidden[:tokens]
