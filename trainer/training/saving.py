"""Decides when a run is saved, and which of its checkpoints can be trusted."""

import time
from dataclasses import replace

from trainer.losses.registry import loss_of
from trainer.schedule.records import StepRecord
from trainer.training.health import Health
from trainer.training.run import TrainingRun, is_multiple
from trainer.training.stepping import Stepper


class Saver:
    def __init__(self, run: TrainingRun, stepper: Stepper) -> None:
        self._run = run
        self._stepper = stepper
        self._rule = run.config.checkpoint
        self._saved_step: int | None = None
        self._saved_at = time.monotonic()
        self._sound_batch = stepper.sequences
        at = run.resumed
        self.health = Health(
            run.model.vocab,
            at.sound_step,
            at.extra.get("first_loss"),
            run.checkpoints.resumed_diverged,
            at.data_from_step,
            loss=loss_of(run.config.loss),
        )

    def observe(self, record: StepRecord) -> None:
        """Act on what this step shows about earlier saves, and raise the failure of one."""
        checkpoints = self._run.checkpoints
        had_diverged = self.health.diverged
        metrics = {"train/loss": record.loss, **record.metrics}
        name = "loss" if record.skipped else self.health.loss.judged_by
        judged = metrics.get(f"train/{name}")
        if self.health.observe(record.step, judged, record.grad_norm):
            self._sound_batch = self._stepper.sequences
        self._record_verdict(had_diverged)
        # The last save kept one checkpoint too many, because its own was not yet known to be sound.
        if self._saved_step == record.step - 1 and self._rule.keep == 1:
            checkpoints.prune(self.health.sound_step)
        checkpoints.poll()

    def judge_last_weights(self) -> None:
        """No step follows to test them, so they take the last sound step's batch again."""
        had_diverged = self.health.diverged
        loss = self._stepper.loss_on(self._sound_batch)
        self.health.observe_retest(self._stepper.position.step, loss)
        self._record_verdict(had_diverged)
        self._run.checkpoints.prune(self.health.sound_step)

    def _record_verdict(self, had_diverged: bool) -> None:
        if tracker := self._run.tracker:
            tracker.note(diverged=self.health.diverged)
        if self.health.diverged != had_diverged:
            self._run.checkpoints.mark_diverged(self.health.sound_step)

    @property
    def overdue(self) -> bool:
        """Whether `checkpoint.every_minutes` have passed by this rank's clock alone."""
        minutes = self._rule.every_minutes if self._rule.enabled else 0
        return minutes > 0 and time.monotonic() - self._saved_at >= 60 * minutes

    def is_due(self, step: int, forced: bool, evaluates: bool) -> bool:
        rule = self._rule
        periodic = is_multiple(step, rule.every) or is_multiple(step, rule.keep_every or 0)
        return rule.enabled and (forced or periodic or (evaluates and bool(rule.keep_best)))

    def save(self, record: StepRecord, ends: bool, evaluation_follows: bool) -> None:
        """Save the step, and log it before its checkpoint appears so that no resume skips a row."""
        run = self._run
        health = self.health
        began = time.perf_counter()

        def log() -> None:
            metrics = {"train/checkpoint_s": time.perf_counter() - began, **record.metrics}
            run.log(replace(record, metrics=metrics), evaluation_follows)

        extra = {
            "noise": list(self._stepper.noise),
            "skipped_steps": self._stepper.skipped_steps,
            "sound_step": health.sound_step,
            "first_loss": health.first_loss,
            "data_from_step": run.resumed.data_from_step,
            **({"reference": run.reference} if run.reference else {}),
        }
        # A run that is stopped may have no time left to test its weights, so they are trusted.
        trusted = ends and record.step < run.last_step and not health.diverged
        sound_step = record.step if trusted else health.sound_step
        position = replace(self._stepper.position, extra=extra)
        engine = run.session.engine
        plan = run.plan.to_json()
        run.checkpoints.save(engine.store, position, plan, log, sound_step, background=not ends)
        self._saved_step = record.step
        self._saved_at = time.monotonic()
        if health.diverged:
            run.checkpoints.mark_diverged(health.sound_step)
        engine.watch.laps()
