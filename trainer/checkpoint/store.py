"""What a run starts from and what it saves. Every rank makes every call, in the same order."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from trainer import __version__
from trainer.backends.backend import backend_of
from trainer.checkpoint import compatibility, folder, resume
from trainer.checkpoint.biases import bias_fragments, moved_biases
from trainer.checkpoint.changes import change_notice
from trainer.checkpoint.collective_io import on_first, open_verified, say_once
from trainer.checkpoint.holding import Holds
from trainer.checkpoint.kept_config import keep_config
from trainer.checkpoint.loading import CheckpointLoader, held_reader
from trainer.checkpoint.manifest import Checkpoint, Manifest, Piece, Position
from trainer.checkpoint.saving import CheckpointWriter
from trainer.config.schema import Config
from trainer.config.stored import to_dict
from trainer.data.tokenizer import load_tokenizer
from trainer.data.tokenizer_files import chat_templates
from trainer.errors import InputError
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
        self._config = config
        self._model = model
        self._world = world
        self._config_json = to_dict(config)
        self._data = data_provenance
        self._chats = chats
        self.source: dict[str, Any] | None = None
        self.resumed: Position | None = None
        self.earlier: Manifest | None = None  # of the checkpoint that is resumed
        self.stored_plan: dict[str, Any] | None = None
        self.resumed_diverged = False
        self._holds = Holds()

        world.doing("looking for checkpoints")
        origin = on_first(world, partial(resume.find_origin, config))
        self._writer = CheckpointWriter(config, world) if config.checkpoint.enabled else None
        self.start = start = self._start_from(origin) if origin else None
        if self._writer:
            self._writer.begin(self.resumed.sound_step if self.resumed else 0)
        resumes = bool(self.resumed)
        self._biases = moved_biases(config, model, start.manifest if start else None)
        self._saved = [*(p for p in model.params.values() if p.trainable), *self._biases]
        self._loader = CheckpointLoader(config, model, world, start, resumes, self._holds)
        self.weights = self._loader.weights
        if config.model.pretrained and not self.source:
            self.source = on_first(world, backend_of(model).pretrained(config.model).record)
        if config.model.config and not self.source:
            self.source = on_first(world, partial(backend_of(model).drawn_record, config.model))
        if config.model.config and self._writer:
            on_first(world, partial(keep_config, config, resumes))
        self.templates = on_first(world, partial(_chat_templates, config))

    def load(self, state: State) -> None:
        """Restore the state if the run resumes. After this, it needs no other run's folder."""
        with self._holds:
            self._loader.load(state)
            if self._writer and len(self._saved) < len(self._model.params):
                self._writer.keep_bases(self._loader.base_places)

    def _start_from(self, origin: resume.Origin) -> Checkpoint:
        # Only this job deletes the checkpoints in its own folder.
        world = self._world
        read = partial(open_verified, world) if origin.own else held_reader(world, self._holds)
        stored, damaged = folder.first_sound(origin.folders, read)
        manifest = stored.manifest
        notices = list(origin.notices)
        if origin.weights_only:
            notes = compatibility.check_init(self._config, self._model, stored)
            news = "\n".join([f"Starting from the weights of {stored.folder}.", *notes])
        else:
            compatibility.check_same_run(self._config, self._model, stored)
            position = manifest.position
            if manifest.data != self._data:
                check = partial(compatibility.check_same_data, self._config, self._model, stored)
                data_notices, is_new = on_first(self._world, check)
                notices += data_notices
                if is_new:
                    extra = position.extra | {"data_from_step": position.step + 1}
                    position = replace(position, sequences=0, extra=extra)
            news = f"Resuming from {stored.folder}."
            named = self._config.model.pretrained
            if named and named != manifest.config["model"]["pretrained"] and not manifest.base:
                news += f" The weights are the checkpoint's, not those of model.pretrained={named}."
            if self._world.rank == 0:
                news += change_notice(manifest.config, self._config, origin.own)
            if manifest.version != __version__:
                news += f"\nVersion {manifest.version} wrote it, so the run is planned anew."
            self.resumed = position
            self.earlier = manifest
            self.source = manifest.source
            is_diverged = partial(folder.is_diverged, stored.folder)
            self.resumed_diverged = on_first(self._world, is_diverged)
            same = resume.plan_inputs(manifest.config) == resume.plan_inputs(self._config_json)
            if "longest_document" in manifest.data | self._data:  # chats are planned by length
                same = same and manifest.data == self._data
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
        background: bool = False,
    ) -> None:
        """Save the state, after waiting for any earlier save.

        Rank 0 calls `written` in this thread before the checkpoint appears, so that a log never
        lags behind it. `sound_step` is the last step whose weights are known to be sound, by
        default this one. With `background`, the call may return as soon as the state has been
        copied, and `poll` or `wait` then raises any failure.
        """
        if not self._writer:
            on_first(self._world, written)
            return
        fragments = [f for f in state.fragments() if f.primary and f.values["weight"].numel()]
        fragments = [*bias_fragments(self._biases, state, self._world), *fragments]
        header = self._header(state.updates, position, plan_json)
        sound_step = position.step if sound_step is None else sound_step
        self._writer.save(fragments, header, written, sound_step, background)

    def poll(self) -> None:
        """Raise the failure of a background save on all ranks, without waiting for the disk."""
        if self._writer:
            self._writer.poll()

    def wait(self) -> None:
        """Wait for the save in flight, and raise its failure. One rank may call this alone."""
        if self._writer:
            self._writer.wait()

    def drop_snapshot(self) -> None:
        """Wait for the save in flight and free its buffer, before the ranks' shares change."""
        if self._writer:
            self._writer.drop_snapshot()

    def prune(self, sound_step: int) -> None:
        """Have the checkpoints deleted that are no longer needed, but never the last sound one."""
        if self._writer:
            self._writer.prune(sound_step)

    def mark_diverged(self, sound_step: int) -> None:
        """Keep export and resume from choosing a checkpoint after `sound_step`."""
        if self._writer:
            self._writer.mark_diverged(sound_step)

    def record_evaluation(self, step: int, loss: float | None, held_out: str) -> None:
        """Give `checkpoint.keep_best` the loss of a saved step. `held_out` identifies the data.

        Call this before the loss is logged, since a resume evaluates only what the log lacks.
        """
        if self._writer and self._config.checkpoint.keep_best:
            loss = self._world.broadcast(loss)
            if loss is not None and math.isfinite(loss):
                self._writer.record_loss(step, loss, hashlib.sha256(held_out.encode()).hexdigest())

    def _header(self, updates: int, position: Position, plan: dict[str, Any] | None) -> Manifest:
        params = self._model.params
        base = self._loader.base
        pieces: dict[str, list[Piece]] = {param.name: [] for param in self._saved}
        sums = {name: value for name, value in base.sums.items() if name not in pieces}
        return Manifest(
            version=__version__,
            position=position,
            updates=updates,
            config=self._config_json,
            plan=plan,
            data=self._data,
            architecture=compatibility.architecture_json(self._model),
            shapes={name: list(param.shape) for name, param in params.items()},
            base=replace(base, sums=sums) if len(pieces) < len(params) else None,
            source=self.source,
            chat_template=self.templates.get("default"),
            values=[],
            files={},
            pieces=pieces,
            chat_templates=self.templates,
            chats=self._chats,
        )
