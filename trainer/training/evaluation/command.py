"""What the ranks of `stagewise eval` do: load a checkpoint's weights alone, and evaluate them."""

import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from trainer import console
from trainer.backends.backend import backend_of
from trainer.checkpoint.changes import stored_config
from trainer.checkpoint.collective_io import on_first
from trainer.checkpoint.holding import Holds
from trainer.checkpoint.loading import CheckpointLoader, Deleted, open_weights
from trainer.config.schema import Config
from trainer.data.prepare import open_held_out
from trainer.engine.engine import Engine
from trainer.errors import InputError
from trainer.losses.registry import loss_of
from trainer.models.units import ModelSpec
from trainer.parallel.world import World
from trainer.planning.plan import Layout
from trainer.runs.files import FORMAT, write_json
from trainer.tracking.metrics import finite
from trainer.training.describe import describe
from trainer.training.evaluation import held_out
from trainer.training.evaluation.checks import check_held_out
from trainer.training.evaluation.result import RESULT_FILE, show_result
from trainer.training.reference.job import Reference
from trainer.training.session import shared_plan


def evaluate_checkpoint(
    config: Config, world: World, as_json: bool, agree: Callable[[dict[str, str]], None]
) -> int:
    """Evaluate the last sound checkpoint at `checkpoint.init_from`, with `run.dir` for logs."""
    model = describe(config)
    holds = Holds()
    source = Path(str(config.checkpoint.init_from))
    loader, notices = open_weights(config, model, world, source, holds)
    assert loader.stored
    manifest = loader.stored.manifest
    run_batch_size = stored_config(manifest.config).train.global_batch_size
    assert run_batch_size
    batches = config.train.eval_batches or sys.maxsize  # only training samples by default
    config = replace(config, train=replace(config.train, eval_batches=batches))
    sets = open_held_out(config, model.vocab, run_batch_size)
    samples = held_out.samples(sets, config, run_batch_size)
    data = repr([sorted(s.fingerprint.items()) for s in sets.values()])
    agree(backend_of(model).versions() | {"the held-out data": data})
    coverage = held_out.coverage(samples, sets)
    notices += on_first(world, lambda: check_held_out(config, manifest, sets))
    with console.json_only(as_json):
        layout = shared_plan(config, model.frozen(), world, profiles=False).layout
        if loss_of(config.loss).reference:
            reference = Reference(config, model, world, loader.stored, True, layout.compiled)
            attach = reference.compute(list(samples.values())).attach
            samples = {name: each.annotated(attach) for name, each in samples.items()}
    if world.rank == 0 and not as_json:
        for line in (line for each in sets.values() for line in each.summary):
            console.say(line)
    engine = frozen_engine(config, model, layout, world, loader, holds)
    if not (losses := held_out.losses(config, model, engine, samples)):
        raise InputError("The held-out data has no token that counts. Give another data.eval_path.")
    if world.rank == 0:
        result = {
            "format": FORMAT,
            "checkpoint": str(loader.stored.folder),
            "step": manifest.position.step,
            **{name: finite(loss) for name, loss in losses.items()},
            **coverage,
            **({} if model.backend.computes else {"emulated": True}),
            **({"notices": notices} if notices else {}),
        }
        show_result(result, as_json)
        write_json(Path(str(config.run.dir), RESULT_FILE), result)
    return 0


def frozen_engine(
    config: Config,
    model: ModelSpec,
    layout: Layout,
    world: World,
    loader: CheckpointLoader,
    holds: Holds,
) -> Engine:
    """Build an engine that only runs forwards on the loader's checkpoint, and let go of that."""
    assert loader.stored
    backend = backend_of(model)
    world.doing("building its stage")
    try:
        engine = Engine(
            config,
            model,
            layout,
            world,
            lambda fresh: loader.weights(backend.first_weights(config.model, fresh)),
            trains=False,
        )
    except (OSError, RuntimeError):
        if loader.stored.fetch or loader.stored.folder.exists():
            raise
        raise Deleted(loader.stored.folder) from None
    finally:
        holds.close()
    loader.check_frozen_weights()
    return engine
