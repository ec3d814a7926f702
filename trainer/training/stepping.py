"""Takes one training step after another, and keeps the run's place in its data."""

from trainer.checkpoint.manifest import Position
from trainer.engine.timings import timeline
from trainer.schedule.records import StepRecord
from trainer.training.noise import NoiseScale
from trainer.training.rate import learning_rate
from trainer.training.run import TrainingRun, is_multiple


class Stepper:
    def __init__(self, run: TrainingRun) -> None:
        self._run, self.position = run, run.resumed
        stored, earlier = run.resumed.extra, run.checkpoints.earlier
        self.noise = NoiseScale(*stored.get("noise", ()))
        # Version 0.1.0 stored only the number of updates.
        not_applied = run.resumed.step - earlier.updates if earlier else 0
        self.skipped_steps = stored.get("skipped_steps", not_applied)

    def take(self, step: int) -> StepRecord:
        """Train on the next global batch. Only rank 0's record holds the ranks' timings."""
        run, session, first = self._run, self._run.session, self.position.sequences
        size, micro_size = session.layout.global_batch_size, session.layout.micro_batch_size
        count = min(size, (run.last_sequence or first + size) - first)
        lr = learning_rate(run.config.optim, step, run.last_step, size)
        batches = session.batches(step, first, first + count)
        probed = (
            is_multiple(step, run.config.train.noise_scale_every) and micro_size < size == count
        )
        small = session.engine.microbatch_squared_norm(batches[0]) if probed else 0.0
        result = session.engine.train_batch(batches, lr)
        if probed and result.supervised and not result.skipped:
            # The gradient is a sum, so it is divided by the tokens of an average microbatch.
            small /= (result.supervised * micro_size / size) ** 2
            self.noise = self.noise.after(small, micro_size, result.grad_norm**2, size)
        self.skipped_steps += result.skipped
        tokens = self.position.tokens + count * run.config.data.seq_len
        self.position = Position(step, first + count, tokens)
        run.world.doing("waiting for the other ranks' measurements")
        timings = run.world.gather(result.timings)
        return StepRecord(
            step,
            result.loss,
            result.grad_norm,
            lr,
            tokens,
            result.skipped,
            tuple(each.totals for each in timings),
            timeline(timings),
            skipped_steps=self.skipped_steps,
            critical_batch_size=self.noise.critical_batch_size if probed else None,
        )
