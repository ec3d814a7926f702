"""What the ranks of `stagewise generate` do: load a checkpoint's weights alone, and answer."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from trainer import console
from trainer.backends.backend import backend_of
from trainer.checkpoint.collective_io import on_first
from trainer.checkpoint.holding import Holds
from trainer.checkpoint.loading import open_weights
from trainer.checkpoint.manifest import Manifest
from trainer.config.schema import Config
from trainer.data.prepare import open_held_out
from trainer.data.tokenizer import load_tokenizer
from trainer.data.tokenizer_files import chat_templates
from trainer.errors import InputError
from trainer.models.units import ModelSpec
from trainer.parallel.world import World
from trainer.planning.plan import Layout
from trainer.planning.search.options import PLAINEST
from trainer.runs.files import FORMAT, write_json
from trainer.training.describe import describe
from trainer.training.evaluation.checks import check_tokenizer
from trainer.training.evaluation.command import frozen_engine
from trainer.training.generation.prompts import Codec, Prompt, Trained
from trainer.training.generation.samples import answer
from trainer.training.generation.task import (
    DEFAULT_SAMPLES,
    RESULT_FILE,
    GenerateTask,
    show_samples,
)
from trainer.training.session import shared_plan


def generate_from_checkpoint(
    config: Config, world: World, task: GenerateTask, agree: Callable[[dict[str, str]], None]
) -> int:
    """Answer with the last sound checkpoint at `checkpoint.init_from`. `run.dir` is for logs."""
    model = describe(config)
    holds = Holds()
    source = Path(str(config.checkpoint.init_from))
    loader, notices = open_weights(config, model, world, source, holds)
    assert loader.stored
    manifest = loader.stored.manifest
    agree(backend_of(model).versions())
    codec = Codec.of(config, model, _trained(config, manifest))
    prompts = on_first(world, partial(_prompts, config, model, manifest, codec, task))
    with console.json_only(task.as_json):
        layout = generation_layout(config, model, world)
    if not model.can_lend:
        notices.append(
            f"The model computes its prefix again for each token, as {model.why_no_trunks}."
        )
    engine = frozen_engine(config, model, layout, world, loader, holds)
    samples = answer(config, model, engine, codec, prompts, task.max_tokens, task.temperature)
    if world.rank == 0:
        result = {
            "format": FORMAT,
            "checkpoint": str(loader.stored.folder),
            "step": manifest.position.step,
            "samples": samples,
            **({"notices": notices} if notices else {}),
        }
        show_samples(result, task.as_json)
        write_json(Path(str(config.run.dir), RESULT_FILE), result)
    return 0


def generation_layout(config: Config, model: ModelSpec, world: World) -> Layout:
    """Without a backward, further chunks would only add transfers to every token."""
    schedule = config.schedule
    if schedule.kind == "auto" and not (schedule.chunks or config.partition.cuts):
        config = replace(config, schedule=replace(schedule, kind=PLAINEST))
    return shared_plan(config, model.frozen(), world, profiles=False).layout


def _trained(config: Config, manifest: Manifest) -> Trained:
    """The checkpoint has the run's templates, whose files may be gone."""
    is_inherited = config.data.chat_template == manifest.config["data"].get("chat_template")
    templates = manifest.templates if is_inherited else {}
    if not templates:
        templates = chat_templates(config.data.chat_template, load_tokenizer(config).files)
    return Trained(manifest.source, templates, manifest.chats, manifest.data)


def _prompts(
    config: Config, model: ModelSpec, manifest: Manifest, codec: Codec, task: GenerateTask
) -> list[Prompt]:
    check_tokenizer(config, manifest)
    if task.prompts:
        return list(map(codec.given, task.prompts))
    sets = open_held_out(config, model.vocab).values()
    if not (prompts := codec.held_out(sets, config.train.samples or DEFAULT_SAMPLES)):
        raise InputError("The held-out data has no prompt. Give --prompt TEXT.")
    return prompts
