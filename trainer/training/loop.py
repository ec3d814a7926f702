"""The training loop, which every rank runs. It sets the order of events and leaves the rest."""

from collections.abc import Callable

from trainer.config.schema import Config
from trainer.errors import RunError
from trainer.garbage import collect_garbage, collection_paused
from trainer.parallel.world import World
from trainer.training import stopping
from trainer.training.evaluation import Evaluator
from trainer.training.run import TrainingRun
from trainer.training.saving import Saver
from trainer.training.stepping import Stepper


def train(
    config: Config,
    world: World,
    stop_signal: Callable[[], int],
    agree: Callable[[dict[str, str]], None],
) -> int:
    """Return the exit status, which is 0, or 128 + N after saving on signal N."""
    run = TrainingRun(config, world)
    if run.has_completed():
        return 0
    try:
        run.start(agree)
        with collection_paused():
            signal = _loop(run, stop_signal)
        run.checkpoints.wait()
    except Exception as error:
        cause = stopping.explain(run, error)
        stopping.finish_save(run)
        run.close("failed", str(cause))
        if cause is error:
            raise
        raise cause from error
    run.close("stopped" if signal else "completed")
    if signal:
        run.say(stopping.how_to_go_on(run))
    return 128 + signal if signal else 0


def _loop(run: TrainingRun, stop_signal: Callable[[], int]) -> int:
    """Return the signal that stopped the run before its last step, or 0."""
    stepper, evaluator = Stepper(run), Evaluator(run)
    saver = Saver(run, stepper)
    evaluator.begin()
    for step in run.steps:
        run.set_batch_size(step)
        record, last = stepper.take(step), step == run.last_step
        saver.observe(record)
        if saver.health.hopeless:
            run.log(record)
            raise stopping.divergence(run, saver.health, step)
        signal, failure = stopping.reason_to_stop(run, stop_signal(), last)
        ends, evaluates = bool(last or signal), evaluator.is_due(step) and not failure
        # The step is saved before it is evaluated, so that a failed evaluation cannot lose it.
        if saved := saver.is_due(step, ends, evaluates):
            saver.save(record, ends, evaluates)
        else:
            run.log(record, evaluates)
        if failure:
            raise RunError(f"{failure} Step {step} was {'saved' if saved else 'not saved'}.")
        if evaluates:
            evaluator.evaluate(step)
        if ends and saver.health.diverged:
            run.say(f"Warning: {stopping.divergence(run, saver.health, step)}")
        if signal and not last:
            return signal
        run.rebalance(record)
        collect_garbage(step)
    return 0
