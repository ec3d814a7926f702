"""Stagewise, and the limit that its own arithmetic sets."""

import torch

from benchmarks.peers.job import Job, Result
from trainer.engine.engine import Engine
from trainer.engine.timings import timeline
from trainer.nn.batch import Batch
from trainer.schedule.records import StepRecord
from trainer.tracking.tracker import Tracker
from trainer.training.session import Session

_PLANNED_STEPS = 10_000


class Stagewise:
    """All that the training loop does in a step: data, the engine, gathering and logging."""

    def __init__(self, job: Job) -> None:
        self.job, self.tracker = job, None
        self.session = Session(job.config, job.model, job.plan.layout, job.world)
        if job.world.rank == 0:
            self.tracker = Tracker(job.config, job.model, job.plan, 1, _PLANNED_STEPS)

    def step(self, number: int) -> Result:
        world, lr = self.job.world, self.job.config.optim.lr
        self.session.engine.watch.laps()
        trained = self.session.step(number, lr)
        accounts = world.gather(trained.timings)
        world.largest(0)  # the stop signal
        if self.tracker:
            tokens = number * self.job.pipeline_tokens * self.job.plan.layout.mesh.dp
            measured = tuple(account.totals for account in accounts), timeline(accounts)
            self.tracker.log(
                StepRecord(number, trained.loss, trained.grad_norm, lr, tokens, False, *measured)
            )
        return Result(trained.loss, trained.grad_norm)


class Limit:
    """Each rank does its part of a step's arithmetic alone, on made-up inputs, each backward right
    after its forward. The mean of the ranks' times is that arithmetic shared equally."""

    def __init__(self, job: Job) -> None:
        config, layout, device = job.config, job.plan.layout, job.world.device
        self.job, self.engine = job, Engine(config, job.model, layout, job.world)
        shape = layout.micro_batch_size, config.data.seq_len
        tokens = torch.randint(job.model.vocab or 256, shape, device=device)
        self.batch = Batch(tokens, tokens, torch.arange(shape[1], device=device).expand(shape))
        size = tokens.numel(), job.model.hidden
        self.hidden = torch.randn(size, dtype=self.engine.context.dtype, device=device)

    def step(self, number: int) -> None:
        engine, batch, schedule = self.engine, self.batch, self.job.plan.layout.schedule
        engine.store.clear_gradients()
        for _ in range(schedule.microbatches):
            for index, chunk in engine.module.chunks.items():
                _, stash = chunk.forward(self.hidden if index else batch.tokens, batch)
                last = index == len(schedule.placement) - 1
                chunk.backward(stash, None if last else self.hidden.clone(), batch)
        engine.store.squared_norm()
        engine.store.step(0.0, float(self.job.pipeline_tokens))
        engine.watch.laps()
