"""The training loop, which every rank runs. It sets the order of events and leaves the rest."""

from collections.abc import Callable

from trainer.checkpoint.resume import resume_command
from trainer.config.schema import Config
from trainer.errors import RunError
from trainer.garbage import collect_garbage, collection_paused
from trainer.parallel.world import World
from trainer.training import stopping
from trainer.training.evaluation.during_training import Evaluator
from trainer.training.reference.job import Interrupted
from trainer.training.run import TrainingRun
from trainer.training.saving import Saver
from trainer.training.stepping import Stepper


def train(
    config: Config,
    world: World,
    stop_signal: Callable[[], int],
    agree: Callable[[dict[str, str]], None],
) -> int:
    """Return the exit status, which is 0, or 128 + N after saving on signal N.

    A run that ends diverged has failed.
    """
    run = TrainingRun(config, world)
    if run.has_completed():
        return 0
    try:
        run.start(agree, stop_signal)
        with collection_paused():
            signal = _loop(run, stop_signal)
        run.checkpoints.wait()
    except Interrupted as stop:
        run.say(f"{stop} To go on: {resume_command(config)}")
        return 128 + stop.signal
    except Exception as error:
        cause = stopping.explain(run, error)
        stopping.finish_save(run)
        run.close("failed", str(cause))
        if isinstance(error, stopping.Diverged):
            world.barrier()  # a rank that has failed ends the job, and rank 0 needs time for W&B
        if cause is error:
            raise
        raise cause from error
    run.close("stopped" if signal else "completed")
    if signal:
        run.say(stopping.how_to_go_on(run))
    return 128 + signal if signal else 0


def _loop(run: TrainingRun, stop_signal: Callable[[], int]) -> int:
    """Return the signal that stopped the run before its last step, or 0."""

    def has_news() -> bool:
        return stopping.has_news(run, stop_signal(), saver.overdue)

    stepper = Stepper(run, has_news)
    evaluator = Evaluator(run)
    saver: Saver = Saver(run, stepper)
    evaluator.begin()
    for step in run.steps:
        run.set_batch_size(step)
        record = stepper.take(step)
        last = step == run.last_step
        saver.observe(record)
        if saver.health.hopeless:
            run.log(record)
            raise stopping.divergence(run, saver.health, step)
        agreed = stopping.Interruption()
        if not stepper.is_quiet:
            agreed = stopping.interruption(run, stop_signal(), saver.overdue, last)
        signal, failure, overdue = agreed
        ends = bool(last or signal)
        evaluates = evaluator.is_due(step) and not failure
        # The step is saved before it is evaluated, so that a failed evaluation cannot lose it.
        if saved := saver.is_due(step, ends or overdue, evaluates):
            saver.save(record, ends, evaluates)
        else:
            run.log(record, evaluates)
        if failure:
            raise RunError(f"{failure} Step {step} was {'saved' if saved else 'not saved'}.")
        if evaluates:
            evaluator.evaluate(step)
        if signal and not last:
            if saver.health.diverged:  # it may only have met a hard batch
                saver.judge_last_weights()
            if saver.health.diverged:
                run.say(f"Warning: {stopping.divergence(run, saver.health, step)}")
            return signal
        run.rebalance(record)
        collect_garbage(step)
    saver.judge_last_weights()
    if saver.health.diverged:
        raise stopping.divergence(run, saver.health, stepper.position.step)
    return 0
