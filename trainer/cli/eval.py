"""`stagewise eval` measures a checkpoint's loss on any mesh, and changes nothing in its run."""

from argparse import Namespace

from trainer.cli.checkpoint_jobs import CheckpointJob, run
from trainer.config.of_checkpoint import compose_evaluation
from trainer.training.evaluation.result import RESULT_FILE, show_result


def execute(options: Namespace) -> int:
    task = "eval-json" if options.json else "eval"
    return run(options, CheckpointJob(compose_evaluation, task, RESULT_FILE, show_result))
