"""Decides when a run is saved, and which of its checkpoints can be trusted."""

import time
from dataclasses import replace

from trainer.schedule.records import StepRecord
from trainer.training.health import Health
from trainer.training.run import TrainingRun, is_multiple
from trainer.training.stepping import Stepper


class Saver:
    def __init__(self, run: TrainingRun, stepper: Stepper) -> None:
        self._run, self._stepper, self._rule = run, stepper, run.config.checkpoint
        self._saved_step: int | None = None
        at = run.resumed
        self.health = Health(run.model.vocab, at.sound_step, at.extra.get("first_loss"))

    def observe(self, record: StepRecord) -> None:
        """Act on what this step shows about earlier saves, and raise the failure of one."""
        checkpoints, health, had_diverged = self._run.checkpoints, self.health, self.health.diverged
        health.observe(record.step, record.loss, record.grad_norm)
        if tracker := self._run.tracker:
            tracker.note(diverged=health.diverged)
        if health.diverged != had_diverged:
            checkpoints.mark_diverged(health.sound_step)
        # The last save kept one checkpoint too many, because its own was not yet known to be sound.
        if self._saved_step == record.step - 1 and self._rule.keep == 1:
            checkpoints.prune(health.sound_step)
        checkpoints.poll()

    def is_due(self, step: int, ends: bool, evaluates: bool) -> bool:
        rule = self._rule
        periodic = is_multiple(step, rule.every) or is_multiple(step, rule.keep_every or 0)
        return rule.enabled and (ends or periodic or (evaluates and bool(rule.keep_best)))

    def save(self, record: StepRecord, ends: bool, evaluation_follows: bool) -> None:
        """Save the step, and log it before its checkpoint appears so that no resume skips a row."""
        run, health, began = self._run, self.health, time.perf_counter()

        def log() -> None:
            metrics = {"train/checkpoint_s": time.perf_counter() - began, **record.metrics}
            run.log(replace(record, metrics=metrics), evaluation_follows)

        extra = {
            "noise": list(self._stepper.noise),
            "skipped_steps": self._stepper.skipped_steps,
            "sound_step": health.sound_step,
            "first_loss": health.first_loss,
            "data_from_step": run.resumed.data_from_step,
        }
        # No step follows the last one to test its weights, so it is trusted unless it diverged.
        sound_step = record.step if ends and not health.diverged else health.sound_step
        position, engine = replace(self._stepper.position, extra=extra), run.session.engine
        plan = run.plan.to_json()
        run.checkpoints.save(engine.store, position, plan, log, sound_step, background=not ends)
        self._saved_step = record.step
        if health.diverged:
            run.checkpoints.mark_diverged(health.sound_step)
        engine.watch.laps()
