"""The training loop, as every rank runs it."""

import hashlib
import math
import time
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from signal import SIGINT

from trainer import console
from trainer.checkpoint.changes import evaluation_notices
from trainer.checkpoint.manifest import Position
from trainer.checkpoint.resume import how_to_resume, last_undiverged
from trainer.checkpoint.store import Checkpoints
from trainer.config.keys import show
from trainer.config.schema import Config
from trainer.data.prepare import open_data
from trainer.engine.devices import is_out_of_memory
from trainer.engine.engine import StepResult
from trainer.engine.timings import timeline
from trainer.errors import RunError
from trainer.parallel.world import World
from trainer.planning.planner import memory_remedy
from trainer.report.plan import show_plan
from trainer.runs.run import has_completed
from trainer.schedule.records import StepRecord
from trainer.tracking.tracker import Tracker
from trainer.training.describe import describe
from trainer.training.health import Health
from trainer.training.noise import NoiseScale
from trainer.training.notices import model_notices
from trainer.training.rate import learning_rate, rate_notices
from trainer.training.session import Session, shared_plan

_CANNOT_GO_ON = 1000  # a reason to stop that outranks every signal's number


def train(
    config: Config,
    world: World,
    stop_signal: Callable[[], int],
    agree: Callable[[dict[str, str]], None],
) -> int:
    """The exit status: 0, or 128 + N after saving on signal N."""
    run = _Run(config, world)
    if run.has_completed():
        return 0
    try:
        run.start(agree)
        signal = run.loop(stop_signal)
    except Exception as error:
        cause = run.explain(error)
        run.close("failed", str(cause))
        if cause is error:
            raise
        raise cause from error
    run.close("stopped" if signal else "completed")
    if signal:
        run.say(run.way_on())
    return 128 + signal if signal else 0


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


class _Run:
    def __init__(self, config: Config, world: World) -> None:
        self.config, self.world, self.model = config, world, describe(config)
        self.data = data = open_data(config, self.model.vocab)[0]
        self.checkpoints = Checkpoints(config, self.model, world, data.provenance, data.has_chats)
        self.plan = shared_plan(config, self.model, world, self.checkpoints.stored_plan)
        self.batch_size = self.plan.layout.global_batch_size
        self.position = start = self.checkpoints.resumed or Position(0, 0, 0, {})
        self.noise = NoiseScale(*start.extra.get("noise", ()))
        sound_step = start.extra.get("sound_step", start.step - 1)
        self.health = Health(self.model.vocab, sound_step, start.extra.get("first_loss"))
        earlier = self.checkpoints.earlier
        not_applied = start.step - earlier.updates if earlier else 0  # all that older runs stored
        self.skipped_steps = start.extra.get("skipped_steps", not_applied)
        self.last_sequence = self._last_sequence()
        self.steps = range(start.step + 1, self._last_step() + 1)
        self.tracker: Tracker | None = None

    def has_completed(self) -> bool:
        """Whether no step is left and the records say so, in which case nothing is touched."""
        if self.steps:
            return False
        train, step = self.config.train, self.position.step
        key = "steps" if train.steps is not None and train.steps <= step else "epochs"
        completed = self.world.broadcast(has_completed(Path(str(self.config.run.dir))))
        self.say(
            f"There is {'nothing to do' if completed else 'no step left'}: the run has reached "
            f"step {step:,}, and so the end of train.{key}={show(getattr(train, key))}. "
            f"To train on, raise train.{key}. To start anew, use another run.dir."
        )
        return completed

    def start(self, agree: Callable[[dict[str, str]], None]) -> None:
        config, layout = self.config, self.plan.layout
        hosts = self.world.gather(self.world.host)
        if self.world.rank == 0:
            show_plan(self.plan, self.model, console.terminal(), hosts, brief=True)
            rate = rate_notices(config.optim, self.steps, self.batch_size)
            for line in (*self.data.summary, *rate, *model_notices(config, self.model, self.data)):
                console.say(line)
        self.session = Session(config, self.model, layout, self.world, self.checkpoints.weights)
        self.checkpoints.load(self.session.engine.store)
        self._announce_new_evaluation()
        digest = hashlib.sha256(repr(layout).encode()).hexdigest()[:16]
        agree({"plan": digest, "data": repr(sorted(self.data.fingerprint.items()))})
        if self.world.rank == 0:
            first, last = self.steps.start, self.steps.stop - 1
            self.tracker = Tracker(config, self.model, self.plan, first, last, self.skipped_steps)
        self.world.barrier()
        self.session.engine.watch.laps()

    def loop(self, stop_signal: Callable[[], int]) -> int:
        """Returns the signal that stopped the run before its last step, or 0."""
        self._make_up_evaluation()
        saved = False
        for step in self.steps:
            record = self._step(step)
            last = step == self.steps[-1]
            self._update_checkpoints(record, after_a_save=saved)
            if self.health.hopeless:
                self._log(record)
                raise self._divergence()
            signal, failure = self._reason_to_stop(stop_signal(), last)
            ends, evaluates = bool(last or signal), self._evaluates(step) and not failure
            # The step is saved before it is evaluated, so that a failed evaluation cannot cost it.
            if saved := self.config.checkpoint.enabled and (ends or self._milestone(step)):
                self._save(record, ends, evaluates)
            else:
                self._log(record, evaluates)
            if failure:
                raise RunError(f"{failure} Step {step} was {'saved' if saved else 'not saved'}.")
            if evaluates:
                self._evaluate()
            if ends and self.health.diverged:
                self.say(f"Warning: {self._divergence()}")
            if signal and not last:
                return signal
        return 0

    def _step(self, step: int) -> StepRecord:
        session, size = self.session, self.plan.layout.micro_batch_size
        first = self.position.sequences
        count = min(self.batch_size, (self.last_sequence or first + self.batch_size) - first)
        lr = learning_rate(self.config.optim, step, self.steps[-1], self.batch_size)
        batches = session.batches(step, first, first + count)
        probed = _due(step, self.config.train.noise_scale_every) and size < self.batch_size == count
        small = session.engine.microbatch_squared_norm(batches[0]) if probed else 0.0
        trained = session.engine.train_batch(batches, lr)
        if probed and trained.supervised and not trained.skipped:
            # The microbatch is weighed by the tokens that it holds on average.
            small /= (trained.supervised * size / self.batch_size) ** 2
            self.noise = self.noise.after(small, size, trained.grad_norm**2, self.batch_size)
        self.skipped_steps += trained.skipped
        tokens = self.position.tokens + count * self.config.data.seq_len
        self.position = Position(step, first + count, tokens)
        return self._record(trained, lr, self.noise.critical_batch_size if probed else None)

    def _record(self, trained: StepResult, lr: float, critical: float | None) -> StepRecord:
        """Only rank 0's has the measurements."""
        self.world.doing("waiting for the other ranks' measurements")
        timings = self.world.gather(trained.timings)
        return StepRecord(
            self.position.step,
            trained.loss,
            trained.grad_norm,
            lr,
            self.position.tokens,
            trained.skipped,
            tuple(each.totals for each in timings),
            timeline(timings),
            critical_batch_size=critical,
        )

    def _update_checkpoints(self, record: StepRecord, after_a_save: bool) -> None:
        """Act on what this step shows about the weights that earlier steps saved."""
        health, had_diverged = self.health, self.health.diverged
        health.observe(record.step, record.loss, record.grad_norm)
        if health.diverged != had_diverged:
            self.checkpoints.mark_diverged(health.sound_step)
        if after_a_save and self.config.checkpoint.keep == 1:  # the one before it was kept as well
            self.checkpoints.prune(health.sound_step)

    def _reason_to_stop(self, signal: int, last: bool) -> tuple[int, str | None]:
        """The signal that the ranks agree on, and why the run cannot go on, if it cannot."""
        failure = None if last else self.session.reading_failure()
        if tracker := self.tracker:
            signal = signal or SIGINT * tracker.stop_requested
            if tracker.folder_lost:
                tracker.restore_folder()
                failure = (
                    f"run.dir={tracker.folder} was deleted or moved to another file system while "
                    "the run was using it, so it was made again and the run has stopped."
                )
        signal = self.world.largest(_CANNOT_GO_ON if failure else signal)
        if signal == _CANNOT_GO_ON:
            failure = next(filter(None, self.world.all_gather(failure)))
        return signal, failure

    def _milestone(self, step: int) -> bool:
        checkpoint = self.config.checkpoint
        return _due(step, checkpoint.every) or _due(step, checkpoint.keep_every)

    def _save(self, record: StepRecord, ends: bool, evaluation_follows: bool) -> None:
        """The step is logged before its checkpoint appears, so that no resume skips its line."""
        began, health = time.perf_counter(), self.health

        def log() -> None:
            self._log(replace(record, checkpoint_s=time.perf_counter() - began), evaluation_follows)

        extra = {
            "noise": list(self.noise),
            "skipped_steps": self.skipped_steps,
            "sound_step": health.sound_step,
            "first_loss": health.first_loss,
        }
        # No step follows the last one to vouch for it, so it is trusted unless it diverged.
        sound_step = record.step if ends and not health.diverged else health.sound_step
        position = replace(self.position, extra=extra)
        self.checkpoints.save(
            self.session.engine.store, position, self.plan.to_json(), log, sound_step
        )
        if health.diverged:
            self.checkpoints.mark_diverged(health.sound_step)
        self.session.engine.watch.laps()

    def _log(self, record: StepRecord, evaluation_follows: bool = False) -> None:
        if self.tracker:
            self.tracker.log(record, evaluation_follows)

    def _evaluates(self, step: int) -> bool:
        due = step == self.steps.stop - 1 or _due(step, self.config.train.eval_every)
        return due and self.session.eval_sample is not None

    def _evaluate(self) -> None:
        loss = self.session.evaluate()
        if self.tracker:
            self.tracker.log_evaluation(self.position.step, loss)

    def _make_up_evaluation(self) -> None:
        """Evaluate the resumed step, if the last start ended between its save and its result."""
        step = self.position.step
        missing = self.tracker is not None and self.tracker.lacks_evaluation(step)
        if step and self._evaluates(step) and self.world.broadcast(missing):
            self._evaluate()

    def _last_sequence(self) -> int | None:
        """How many sequences `train.epochs` allows in all."""
        if (epochs := self.config.train.epochs) is None:
            return None
        return math.ceil(Fraction(str(epochs)) * self.data.epoch_length)

    def _last_step(self) -> int:
        limits = [] if self.config.train.steps is None else [self.config.train.steps]
        if self.last_sequence is not None:
            left = max(0, self.last_sequence - self.position.sequences)
            limits.append(self.position.step + math.ceil(left / self.batch_size))
        return min(limits)

    def _announce_new_evaluation(self) -> None:
        earlier, whole = self.checkpoints.earlier, self.session.held_out
        if earlier and whole and (sample := self.session.eval_sample):
            for notice in evaluation_notices(earlier, sample.epoch_length, whole.epoch_length):
                self.say(notice)

    def _divergence(self) -> RunError:
        step, health = self.position.step, self.health
        symptom = f"The run has diverged: by step {step} its loss has exploded or is not finite."
        if health.hopeless:
            symptom = (
                f"The loss or gradient was not finite in steps "
                f"{step - health.skipped_in_a_row + 1} to {step}, so none of them was applied."
            )
        message = (
            f"{symptom} Try a lower optim.lr than {self.config.optim.lr:g}, "
            "more optim.warmup_steps, or train.precision=fp32."
        )
        if sound := last_undiverged(self._present_config()):
            message += f" The last sound checkpoint is {sound}, which export and resume will use."
        elif self.config.checkpoint.enabled:
            message += " No checkpoint here is known to be sound, so use another run.dir."
        return RunError(message)

    def _present_config(self) -> Config:
        """On rank 0 its `run.dir` is where the folder is now."""
        if not self.tracker:
            return self.config
        return replace(self.config, run=replace(self.config.run, dir=str(self.tracker.folder)))

    def way_on(self) -> str:
        if not self.config.checkpoint.enabled:
            return "Nothing was saved, as checkpoint.enabled=false. Start the run again."
        return how_to_resume(self._present_config()) or "Start the run again in another run.dir."

    def say(self, message: str) -> None:
        if self.world.rank == 0:
            console.say(message)

    def explain(self, error: Exception) -> Exception:
        if not is_out_of_memory(error):
            return error
        stage = self.plan.layout.mesh.place(self.world.rank).stage
        remedy = memory_remedy(self.config, self.model, self.plan, stage)
        return RunError(f"Stage {stage} ran out of memory while {self.world.activity[1]}. {remedy}")

    def close(self, status: str, cause: str | None = None) -> None:
        if self.tracker:
            self.tracker.close(status, cause)
