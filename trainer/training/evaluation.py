"""Measures the loss on held-out data."""

from trainer.checkpoint.changes import evaluation_notices
from trainer.data.sequences import Dataset
from trainer.engine.engine import Engine
from trainer.nn.batch import microbatches
from trainer.training.run import TrainingRun, is_multiple
from trainer.training.session import masked_after

_SAMPLED_SEQUENCES = 128


def summed_loss(engine: Engine, sample: Dataset) -> tuple[float, int]:
    """Return the loss summed over one epoch of `sample`, and the number of tokens that count."""
    layout, loss, supervised = engine.layout, 0.0, 0
    count = layout.global_batch_size // layout.mesh.dp
    offset = count * engine.place.dp
    for first in range(offset, sample.epoch_length + offset, layout.global_batch_size):
        # The last batch wraps around, and no sequence may count twice.
        sequences = masked_after(sample.read(first, count), sample.epoch_length - first)
        batches = microbatches(sequences, layout.micro_batch_size, engine.world.device)
        more_loss, more = engine.eval_batch(batches)
        loss, supervised = loss + more_loss, supervised + more
    return loss, supervised


class Evaluator:
    """Evaluates a training run on a fixed sample of its held-out data."""

    def __init__(self, run: TrainingRun) -> None:
        self._run, whole, earlier = run, run.session.held_out, run.checkpoints.earlier
        batches = run.config.train.eval_batches
        wanted = batches * run.plan.layout.global_batch_size if batches else _SAMPLED_SEQUENCES
        self._sample = sample = whole.sample(wanted) if whole else None
        if earlier and whole and sample:
            for notice in evaluation_notices(earlier, sample.epoch_length, whole.epoch_length):
                run.say(notice)

    def is_due(self, step: int) -> bool:
        due = step == self._run.last_step or is_multiple(step, self._run.config.train.eval_every)
        return due and self._sample is not None

    def evaluate(self, step: int) -> None:
        assert self._sample
        loss, supervised = summed_loss(self._run.session.engine, self._sample)
        if self._run.tracker and supervised:
            self._run.tracker.log_evaluation(step, loss / supervised)

    def catch_up(self) -> None:
        """Evaluate the resumed step if the last start ended between its save and its evaluation."""
        run, step = self._run, self._run.resumed.step
        missing = run.tracker is not None and run.tracker.lacks_evaluation(step)
        if step and self.is_due(step) and run.world.broadcast(missing):
            self.evaluate(step)
