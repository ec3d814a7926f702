"""The result of `stagewise eval`, which the ranks and the command that waits for SLURM show."""

from trainer import console
from trainer.console.wording import coverage, figure, loss
from trainer.runs.files import Json
from trainer.runs.history import loss_metrics
from trainer.training.generation.task import GenerateTask

RESULT_FILE = "eval.json"  # among the evaluation's logs, and never in the run
EVAL_TASKS = ("eval", "eval-json")


def takes_steps(task: str) -> bool:
    """Whether a job is planned as one that trains. The others only run a checkpoint forwards."""
    return task not in EVAL_TASKS and not GenerateTask.parse(task)


def show_result(result: Json, as_json: bool) -> None:
    if as_json:
        console.say_json(result)
        return
    for notice in result.get("notices", ()):
        console.say(notice)
    metrics = {name: value for name, value in result.items() if name.endswith("/loss")}
    width = max(map(len, metrics))
    console.say(f"The loss of {result['checkpoint']}{' (emulated)' * ('emulated' in result)}:")
    for name, value in metrics.items():
        prefix = name.removesuffix("loss")
        others = (f"  {own} {figure(result[prefix + own])}" for own in loss_metrics(result, prefix))
        line = f"  {name:<{width}}  {loss(value)}  {coverage(result, prefix)}"
        console.say(line + "".join(others))
