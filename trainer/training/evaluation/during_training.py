"""Decides when a training run is evaluated, and records the losses and samples."""

from trainer.training.evaluation import held_out
from trainer.training.generation.prompts import Codec, Trained
from trainer.training.generation.samples import answer
from trainer.training.run import TrainingRun, is_multiple


class Evaluator:
    def __init__(self, run: TrainingRun) -> None:
        self._run = run
        sets = run.held_out
        self._samples = held_out.samples(sets, run.config, run.plan.layout.global_batch_size)
        self._coverage = held_out.coverage(self._samples, sets)
        chooses_best = run.config.checkpoint.keep_best and run.world.rank == 0
        self._digest = held_out.digest(self._samples, run.config.loss) if chooses_best else ""
        self._codec = None
        self._prompts = []
        if count := run.config.train.samples:
            stored = run.checkpoints
            data = run.data
            trained = Trained(stored.source, stored.templates, data.has_chats, data.provenance)
            self._codec = Codec.of(run.config, run.model, trained)
            self._prompts = self._codec.held_out(sets.values(), count)
        if (every := run.config.train.eval_every) and not sets:
            run.say(
                f"Warning: train.eval_every={every} does nothing, because no data is held out. "
                "Add data.eval_path=FILE."
            )

    def is_due(self, step: int) -> bool:
        due = step == self._run.last_step or is_multiple(step, self._run.config.train.eval_every)
        return due and bool(self._samples)

    def evaluate(self, step: int) -> None:
        """Evaluate the weights after `step`. Step 0 stands for those that the run starts from."""
        run = self._run
        losses = held_out.losses(run.config, run.model, run.session.engine, self._samples)
        if step:
            run.checkpoints.record_evaluation(step, losses.get("eval/loss"), self._digest)
        if run.tracker and losses:
            run.tracker.log_evaluation(step, losses | self._coverage)
        if self._codec and self._prompts:
            samples = answer(run.config, run.model, run.session.engine, self._codec, self._prompts)
            if run.tracker:
                run.tracker.log_samples(step, samples)
        run.session.engine.watch.laps()

    def begin(self) -> None:
        """Evaluate a new run if asked, and a resumed one that ended just before an evaluation."""
        run = self._run
        step = self._run.resumed.step
        missing = run.tracker is not None and run.tracker.lacks_evaluation(step)
        if step == 0:
            if run.config.train.eval_at_start:
                self.evaluate(0)
        elif self.is_due(step) and run.world.broadcast(missing):
            self.evaluate(step)
