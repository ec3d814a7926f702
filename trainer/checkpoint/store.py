"""What a run starts from and what it saves. Every rank makes every call, in the same order."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from trainer import __version__
from trainer.checkpoint import folder, resume
from trainer.checkpoint.changes import change_notice
from trainer.checkpoint.collective_io import check_shared, on_first, open_verified, say_once
from trainer.checkpoint.loading import CheckpointLoader
from trainer.checkpoint.manifest import Checkpoint, Manifest, Position
from trainer.checkpoint.saving import CheckpointWriter
from trainer.config.schema import Config
from trainer.config.stored import to_dict
from trainer.data.tokenizer import load_tokenizer
from trainer.data.tokenizer_files import chat_templates
from trainer.errors import InputError
from trainer.hub.weights import PretrainedWeights
from trainer.models.units import ModelSpec
from trainer.nn.state import State
from trainer.parallel.world import World


def _chat_templates(config: Config) -> dict[str, str]:
    """The templates are stored as text, since their file may change and the config is redacted."""
    try:
        return chat_templates(config.data.chat_template, load_tokenizer(config).files)
    except InputError:  # token files need no tokenizer; data that does has been checked
        return {}


class Checkpoints:
    """Build the model from `weights`, and then call `load` with its state."""

    def __init__(
        self,
        config: Config,
        model: ModelSpec,
        world: World,
        data_provenance: dict[str, str],
        chats: bool | None = None,
    ) -> None:
        self._config, self._model, self._world = config, model, world
        self._config_json = to_dict(config)
        self._data, self._chats = data_provenance, chats
        self._source: dict[str, Any] | None = None
        self._writer: CheckpointWriter | None = None
        self.resumed: Position | None = None
        self.earlier: Manifest | None = None  # of the checkpoint that is resumed
        self.stored_plan: dict[str, Any] | None = None

        world.doing("looking for checkpoints")
        origin = on_first(world, partial(resume.find_origin, config))
        if config.checkpoint.enabled:
            root = world.broadcast(folder.checkpoints_folder(config))
            check_shared(world, root)
            self._writer = CheckpointWriter(world, root)
        start = self._start_from(origin) if origin else None
        self._loader = CheckpointLoader(config, model, world, start, bool(self.resumed))
        self.weights, self.load = self._loader.weights, self._loader.load
        if config.model.kind == "hf" and not self._source:
            self._source = on_first(world, PretrainedWeights(config.model, model).record)
        self._templates = on_first(world, partial(_chat_templates, config))

    def _start_from(self, origin: resume.Origin) -> Checkpoint:
        stored, damaged = folder.first_sound(origin.folders, partial(open_verified, self._world))
        manifest, notices = stored.manifest, list(origin.notices)
        if origin.weights_only:
            notes = resume.check_init(self._config, self._model, stored)
            news = "\n".join([f"Starting from the weights of {stored.folder}.", *notes])
        else:
            resume.check_same_run(self._config, self._model, stored)
            if manifest.data != self._data:
                check = partial(resume.check_same_data, self._config, self._model, stored)
                notices += on_first(self._world, check)
            news = f"Resuming from {stored.folder}."
            named = self._config.model.pretrained
            if named and named != manifest.config["model"]["pretrained"] and not manifest.base:
                news += f" The weights are the checkpoint's, not those of model.pretrained={named}."
            if self._world.rank == 0:
                news += change_notice(manifest.config, self._config, origin.own)
            self.resumed, self.earlier, self._source = manifest.position, manifest, manifest.source
            same = resume.plan_inputs(manifest.config) == resume.plan_inputs(self._config_json)
            self.stored_plan = manifest.plan if same and manifest.version == __version__ else None
        unsound = [(f, "diverged", folder.divergence_notice(f)) for f in origin.diverged]
        unsound += [(damage.folder, "damaged", str(damage)) for damage in damaged]
        for passed_over, reason, notice in unsound:
            say_once(self._world, notice)
            if origin.own and self._config.checkpoint.enabled:
                kept = on_first(self._world, partial(folder.set_aside, passed_over, reason))
                say_once(self._world, f"It is kept as {kept}.")
        say_once(self._world, "\n".join([news, *notices]))
        return stored

    def save(
        self,
        state: State,
        position: Position,
        plan_json: dict[str, Any] | None,
        written: Callable[[], None] = lambda: None,
        sound_step: int | None = None,
    ) -> None:
        """Rank 0 calls `written` just before the checkpoint appears, so a log never lags it.

        `sound_step` is the last step whose weights are known to be sound, by default this one.
        """
        if not self._writer:
            on_first(self._world, written)
            return
        fragments = [f for f in state.fragments() if f.primary and f.values["weight"].numel()]
        self._writer.write(fragments, self._header(state.updates, position, plan_json), written)
        self.prune(position.step if sound_step is None else sound_step)

    def prune(self, sound_step: int) -> None:
        """Delete the checkpoints that are no longer needed, but never the last sound one."""
        if self._writer:
            work = partial(folder.prune, rule=self._config.checkpoint, sound_step=sound_step)
            self._writer.tidy(work, "delete an old checkpoint")

    def mark_diverged(self, sound_step: int) -> None:
        """Keep export and resume from choosing a checkpoint after `sound_step`."""
        if self._writer:
            work = partial(folder.mark_diverged, sound_step=sound_step)
            self._writer.tidy(work, "mark a checkpoint")

    def _header(self, updates: int, position: Position, plan: dict[str, Any] | None) -> Manifest:
        params, base = self._model.params, self._loader.base
        trainable = {name: param for name, param in params.items() if param.trainable}
        sums = {name: value for name, value in base.sums.items() if name not in trainable}
        return Manifest(
            version=__version__,
            position=position,
            updates=updates,
            config=self._config_json,
            plan=plan,
            data=self._data,
            architecture=resume.architecture_json(self._model),
            shapes={name: list(param.shape) for name, param in params.items()},
            base=replace(base, sums=sums) if len(trainable) < len(params) else None,
            source=self._source,
            chat_template=self._templates.get("default"),
            values=[],
            files={},
            pieces={name: [] for name in trainable},
            chat_templates=self._templates,
            chats=self._chats,
        )
