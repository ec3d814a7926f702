"""Takes one training step after another, and keeps the run's place in its data."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from trainer.checkpoint.manifest import Position
from trainer.engine.timings import timeline
from trainer.errors import RunError
from trainer.schedule.records import StepRecord
from trainer.training.gathering import Gathering
from trainer.training.noise import NoiseScale
from trainer.training.rate import learning_rate
from trainer.training.run import TrainingRun, is_multiple


class Stepper:
    """`sequences` are those of the latest step, or before the first, the last that were read.

    A step `is_quiet` if the ranks have agreed within it that `has_news` was false on them all.
    """

    def __init__(self, run: TrainingRun, has_news: Callable[[], bool]) -> None:
        self._run = run
        self._gathering = Gathering(run.session, has_news)
        self.is_quiet = False
        self.position = run.resumed
        read = run.resumed.sequences
        self.sequences = range(max(0, read - run.plan.layout.global_batch_size), read)
        stored = run.resumed.extra
        earlier = run.checkpoints.earlier
        self.noise = NoiseScale(*stored.get("noise", ()))
        # Version 0.1.0 stored only the number of updates.
        not_applied = run.resumed.step - earlier.updates if earlier else 0
        self.skipped_steps = stored.get("skipped_steps", not_applied)

    def take(self, step: int) -> StepRecord:
        """Train on the next global batch. Only rank 0's record holds the ranks' timings."""
        run = self._run
        session = self._run.session
        first = self.position.sequences
        engine = session.engine
        size = session.layout.global_batch_size
        probe_size, is_per_replica = session.probe
        count = min(size, (run.last_sequence or first + size) - first)
        lr = learning_rate(run.config.optim, step, run.last_step, size)
        batches = session.batches(step, first, first + count)
        is_due = is_multiple(step, run.config.train.noise_scale_every)
        if probed := is_due and probe_size < size == count:
            probe = session.probe_batches(step, first)
            probe_squared_norm = engine.probe_squared_norm(probe, is_per_replica)
        result, timings = self._gathering.train(batches, lr)
        self.is_quiet = result.is_quiet
        if probed and result.divisor and not result.skipped:
            # The gradient is a sum, so it takes the divisor of as many average sequences.
            probe_squared_norm /= (result.divisor * probe_size / size) ** 2
            self.noise = self.noise.after(probe_squared_norm, probe_size, result.grad_norm**2, size)
        self.skipped_steps += result.skipped
        tokens = self.position.tokens + run.data.counted_tokens(first, count)
        self.position = Position(step, first + count, tokens)
        self.sequences = range(first, first + count)
        metrics = {f"train/{name}": value for name, value in result.metrics.items()}
        if result.router_loss is not None:
            metrics["train/router_loss"] = result.router_loss
        return StepRecord(
            step,
            result.loss if result.divisor or result.skipped else None,
            result.grad_norm,
            lr,
            tokens,
            result.skipped,
            tuple(each.totals for each in timings),
            timeline(timings),
            skipped_steps=self.skipped_steps,
            critical_batch_size=self.noise.critical_batch_size if probed else None,
            metrics=metrics if result.divisor else {},
            dealing_gain=self._dealing_gain,
        )

    def loss_on(self, sequences: range) -> float | None:
        """Return the present weights' `judged_by` on up to one batch of the training data."""
        session = self._run.session
        batches = session.batches(self.position.step, sequences.start, sequences.stop)
        sums = session.engine.eval_batch([replace(b, dropout_seed=None) for b in batches])
        return sums.means().get(session.engine.context.step.loss.judged_by)

    @cached_property
    def _dealing_gain(self) -> float:
        run = self._run
        if run.world.rank == 0 and not run.config.schedule.balance:
            with suppress(RunError):  # the step that needs the damaged data will report it
                return run.session.dealing_gain(run.plan, self.position.sequences)
        return 0.0
