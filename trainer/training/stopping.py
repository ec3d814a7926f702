"""Why a run ends before its last step, and what the user is told to do next."""

import traceback
from dataclasses import replace
from signal import SIGINT
from typing import NamedTuple

from trainer.checkpoint.collective_io import on_first
from trainer.checkpoint.resume import how_to_resume, last_undiverged
from trainer.config.schema import Config
from trainer.engine.devices import is_out_of_memory
from trainer.errors import RunError
from trainer.planning.planner import memory_remedy
from trainer.training.health import Health
from trainer.training.run import TrainingRun

_CANNOT_GO_ON = 1000  # a reason to stop that is larger than every signal's number
# One maximum over the ranks carries these and the signal, so a step needs no second collective.
_OVERDUE = -1
_NOTHING = -2


class Diverged(RunError):
    """All ranks raise this in the same step."""


class Interruption(NamedTuple):
    """What the ranks agree on after a step."""

    signal: int = 0
    failure: str | None = None  # why the run cannot go on
    overdue: bool = False  # the time between two saves has passed on some rank


def has_news(run: TrainingRun, signal: int, overdue: bool) -> bool:
    """Whether this rank has anything to tell in an `interruption`."""
    if run.tracker and (run.tracker.stop_requested or run.tracker.folder_lost):
        return True
    return bool(signal or overdue or run.session.reading_failure())


def interruption(run: TrainingRun, signal: int, overdue: bool, last: bool) -> Interruption:
    """Every rank calls this with its own `signal`, and with what its own clock says."""
    failure = None if last else run.session.reading_failure()
    if tracker := run.tracker:
        signal = signal or SIGINT * tracker.stop_requested
        if tracker.folder_lost:
            tracker.restore_folder()
            failure = (
                f"run.dir={tracker.folder} was deleted or moved to another file system while "
                "the run was using it, so it was made again and the run has stopped."
            )
    if failure:
        signal = _CANNOT_GO_ON
    agreed = run.world.largest(signal or (_OVERDUE if overdue else _NOTHING))
    if agreed == _CANNOT_GO_ON:
        failure = next(filter(None, run.world.all_gather(failure)))
    return Interruption(max(agreed, 0), failure, agreed == _OVERDUE)


def finish_save(run: TrainingRun) -> None:
    """Let a failed run's save in flight end. If that fails too, the first failure still counts."""
    try:
        run.checkpoints.wait()
    except RunError as error:
        run.say(f"Warning: {error}")
    except Exception:  # a rank that was killed takes its writer with it
        traceback.print_exc()


def divergence(run: TrainingRun, health: Health, step: int) -> Diverged:
    """Every rank calls this."""
    what = health.loss.judged_by.replace("_", "-")
    symptom = f"The run has diverged: by step {step} its {what} has exploded or is not finite."
    if health.collapsed:
        symptom = (
            f"The run has diverged: by step {step} its weights overflow, and have no gradient."
        )
    if health.hopeless:
        symptom = (
            f"The loss or gradient was not finite in steps "
            f"{step - health.skipped_in_a_row + 1} to {step}, so none of them was applied."
        )
    others = ", more optim.warmup_steps, or train.precision=fp32"
    if run.config.train.precision == "fp32":
        others = ", or more optim.warmup_steps"
    message = f"{symptom} Try a lower optim.lr than {run.config.optim.lr:g}{others}."
    if sound := on_first(run.world, lambda: last_undiverged(_present_config(run))):
        message += f" The last sound checkpoint is {sound}, which export and resume will use."
    elif run.config.checkpoint.enabled:
        message += " No checkpoint here is known to be sound, so use another run.dir."
    return Diverged(message)


def how_to_go_on(run: TrainingRun) -> str:
    if not run.config.checkpoint.enabled:
        return "Nothing was saved, as checkpoint.enabled=false. Start the run again."
    return how_to_resume(_present_config(run)) or "Start the run again in another run.dir."


def explain(run: TrainingRun, error: Exception) -> Exception:
    """Give running out of memory its stage and a remedy. Any other error is returned as it is."""
    if not is_out_of_memory(error):
        return error
    stage = run.plan.layout.mesh.place(run.world.rank).stage
    remedy = memory_remedy(run.config, run.model, run.plan, stage)
    return RunError(f"Stage {stage} ran out of memory while {run.world.activity[1]}. {remedy}")


def _present_config(run: TrainingRun) -> Config:
    """Return the config with `run.dir` set to where the folder is now, which only rank 0 knows."""
    folder = str(run.tracker.folder) if run.tracker else run.config.run.dir
    return replace(run.config, run=replace(run.config.run, dir=folder))
