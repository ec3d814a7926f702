"""`stagewise generate` answers with a checkpoint on any mesh, and changes nothing in its run."""

import math
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trainer.cli.checkpoint_jobs import CheckpointJob, run
from trainer.config.of_checkpoint import compose_generation
from trainer.config.presets import Presets
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.launch import place
from trainer.planning.hardware import resolve_hardware
from trainer.planning.search.meshes import given_axes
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

    def compose(overrides: Sequence[str], presets: Presets, trained: Config, path: Path) -> Config:
        config = compose_generation(overrides, presets, trained, path, bool(options.prompt))
        return _in_one_process(config) if _is_free_on_a_cpu(config) else config

    return run(options, CheckpointJob(compose, task, RESULT_FILE, show_samples))


def _is_free_on_a_cpu(config: Config) -> bool:
    """Whether the job runs on this host's CPU, and nothing asks for several ranks."""
    hardware = config.hardware
    if given_axes(config) or hardware.devices or hardware.stages or config.partition.cuts:
        return False
    is_here = config.launcher.kind == "local" and not place.detect()
    return is_here and resolve_hardware(config).hardware.device == "cpu"


def _in_one_process(config: Config) -> Config:
    """Stages on one CPU share its memory, and each group of prompts reads all the weights again."""
    return replace(config, mesh=replace(config.mesh, pp=1))
