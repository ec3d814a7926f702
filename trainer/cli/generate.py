"""`stagewise generate` answers with a checkpoint on any mesh, and changes nothing in its run."""

import math
from argparse import Namespace
from functools import partial

from trainer.cli.checkpoint_jobs import CheckpointJob, run
from trainer.config.compose import compose_generation
from trainer.errors import InputError
from trainer.training.generation.task import RESULT_FILE, GenerateTask, show_samples


def execute(options: Namespace) -> int:
    if options.max_tokens is not None and options.max_tokens < 1:
        raise InputError(f"--max-tokens {options.max_tokens} allows no answer. Use 1 or more.")
    if not 0 <= options.temperature < math.inf:
        raise InputError(
            f"--temperature {options.temperature} is out of range. Use 0 for the likeliest tokens, "
            "or a number above 0 to sample."
        )
    if any("\ud800" <= character <= "\udfff" for text in options.prompt for character in text):
        raise InputError("A --prompt is not valid UTF-8. Convert it, as with iconv.")
    task = str(GenerateTask(options.prompt, options.max_tokens, options.temperature, options.json))
    compose = partial(compose_generation, has_prompts=bool(options.prompt))
    return run(options, CheckpointJob(compose, task, RESULT_FILE, show_samples))
