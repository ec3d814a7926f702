"""A run's checkpoints as its ranks see them. Every rank makes every call, in the same order."""

import errno
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer import __version__, console
from trainer.checkpoint import base as frozen
from trainer.checkpoint import folder, resume
from trainer.checkpoint.changes import change_notice
from trainer.checkpoint.collective_io import appears, check_shared, on_all, on_first, open_verified
from trainer.checkpoint.manifest import Base, Manifest, Piece, Position, Stored, write_manifest
from trainer.checkpoint.tensors import Entry, read_shard, tensor_key, write_tensors
from trainer.config.schema import Config
from trainer.config.stored import to_dict
from trainer.data.tokenizer import load_tokenizer
from trainer.data.tokenizer_files import chat_templates
from trainer.errors import InputError, RunError
from trainer.hub.weights import PretrainedWeights
from trainer.models.parameters import ParamSpec, Shard
from trainer.models.units import ModelSpec
from trainer.nn.state import State, WeightSource
from trainer.parallel.world import World
from trainer.runs.rundir import Anchor

# One rank's part of a checkpoint: its files, the names of its values, and its pieces.
_Part = tuple[dict[str, dict[str, Any]], list[str], dict[str, Piece]]


def _chat_templates(config: Config) -> dict[str, str]:
    """They are kept as text, since their file may change, and the stored config is redacted."""
    try:
        return chat_templates(config.data.chat_template, load_tokenizer(config).files)
    except InputError:  # token files need no tokenizer; data that does has been checked
        return {}


def _save_failure(final: Path, error: OSError) -> RunError:
    advice = "Start the run again to resume."
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        advice = "The disk is full: free some space, then start the run again to resume."
    return RunError(
        f"Saving {final} failed: {error.strerror}. Earlier checkpoints are whole. {advice}"
    )


class Checkpoints:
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
        self._root = world.broadcast(folder.checkpoints_folder(config))
        self._base = frozen.own_base(config)
        self._sums: frozen.ShardSums = {}
        self._start: Stored | None = None
        self._source: dict[str, Any] | None = None
        self._anchor: Anchor | None = None
        self.resumed: Position | None = None
        self.earlier: Manifest | None = None  # of the checkpoint that is resumed
        self.stored_plan: dict[str, Any] | None = None

        world.doing("looking for checkpoints")
        origin = on_first(world, partial(resume.find_origin, config))
        if config.checkpoint.enabled:
            check_shared(world, self._root)
            self._anchor = Anchor(self._root.parent) if world.rank == 0 else None
        if origin:
            self._start_from(origin)
        if config.model.kind == "hf" and not self._source:
            self._source = on_first(world, PretrainedWeights(config.model, model).record)
        self._templates = on_first(world, partial(_chat_templates, config))

    def _say(self, message: str) -> None:
        if self._world.rank == 0:
            console.say(message)

    def _start_from(self, origin: resume.Origin) -> None:
        stored, damaged = folder.first_sound(origin.folders, partial(open_verified, self._world))
        self._start, manifest = stored, stored.manifest
        notices = list(origin.notices)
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
            self._say(notice)
            if origin.own and self._config.checkpoint.enabled:
                kept = on_first(self._world, partial(folder.set_aside, passed_over, reason))
                self._say(f"It is kept as {kept}.")
        self._say("\n".join([news, *notices]))
        if manifest.base:
            self._base = frozen.inherited_base(manifest, self._config, self._model)
            if self.resumed:
                self._base = on_first(self._world, self._relocated)

    def _relocated(self) -> Base:
        """A base checkpoint that is no longer where it was is looked for at `init_from`."""
        chain, path = self._base.checkpoints, self._config.checkpoint.init_from
        if not (chain and path) or Path(chain[0]).exists():
            return self._base
        found = folder.candidates(path, f"checkpoint.init_from={path}")
        moved = next((step for step in found if step.name == Path(chain[0]).name), found[0])
        return replace(self._base, checkpoints=[str(moved), *chain[1:]])

    def weights(self, fallback: WeightSource) -> WeightSource:
        """What to build the model from. `load` must follow."""
        start, world = self._start, self._world
        earlier = fallback
        if start and start.manifest.base:
            own = fallback if self._model.kind == "custom" else None
            earlier = frozen.base_weights(
                self._base, self._model, partial(open_verified, world), own
            )

        def choose(param: ParamSpec, shard: Shard) -> Tensor:
            world.doing(f"reading {param.name}")
            if self.resumed and param.trainable:
                return torch.zeros(shard.shape(param.shape))
            if start and start.holds(param):
                values = read_shard(start, param, shard)
            elif not param.trainable or param.name in self._base.sums:
                values = earlier(param, shard)
            else:
                values = fallback(param, shard)
            if not param.trainable or param.name in self._base.sums:
                self._sums[param.name, shard] = frozen.shard_sum(values, shard)
            return values

        if start and resume.stored_lora(start.manifest).rank and not self._config.lora.rank:
            return frozen.merged_weights(start, self._model, choose)
        return choose

    def load(self, state: State) -> None:
        """Check the frozen weights that were read, and restore the state if the run resumes."""
        sums = frozen.whole_sums(self._model, self._world.all_gather(self._sums))
        frozen.check_sums(self._base, sums)
        self._base = replace(self._base, sums={**self._base.sums, **sums})
        start = self._start
        if not start:
            return
        if not self.resumed:
            if any(start.holds(p) and not p.trainable for p in self._model.params.values()):
                chain = [str(start.folder), *self._base.checkpoints]
                self._base = replace(self._base, checkpoints=chain)
                self._say(f"Keep {start.folder}: frozen weights are not saved again.")
            return
        with torch.no_grad():
            for fragment in state.fragments():
                self._world.doing(f"loading {fragment.param.name}")
                for value, live in fragment.values.items():
                    flat = read_shard(start, fragment.param, fragment.shard, value).reshape(-1)
                    live.copy_(flat[fragment.offset : fragment.offset + live.numel()])
        state.updates = start.manifest.updates
        state.refresh_weights()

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
        written = cache(written)  # a second try must not call it again
        while self._config.checkpoint.enabled:
            root = on_first(self._world, self._present_root)
            try:
                self._save(root / f"step-{position.step}", state, position, plan_json, written)
            except OSError as error:
                present = on_first(self._world, self._present_root)
                # Free the space before any rank ends the job.
                on_first(self._world, partial(folder.clear_scratch, present))
                if present == root:  # or else the run's folder was renamed during the save
                    raise _save_failure(root / f"step-{position.step}", error) from None
            else:
                self.prune(position.step if sound_step is None else sound_step)
                break
        on_first(self._world, written)

    def prune(self, sound_step: int) -> None:
        """Delete the checkpoints that are no longer needed, but never the last sound one."""
        rule = self._config.checkpoint
        self._tidy(lambda root: folder.prune(root, rule, sound_step), "delete an old checkpoint")

    def mark_diverged(self, sound_step: int) -> None:
        """Keep export and resume from choosing a checkpoint after `sound_step`."""
        self._tidy(lambda root: folder.mark_diverged(root, sound_step), "mark a checkpoint")

    def _tidy(self, work: Callable[[Path], None], what: str) -> None:
        if self._config.checkpoint.enabled:
            try:
                on_first(self._world, lambda: work(self._present_root()))
            except OSError as error:
                self._say(f"Warning: could not {what} in {self._root}: {error.strerror}.")

    def _present_root(self) -> Path:
        """On rank 0, which follows the run's folder when it is renamed."""
        assert self._anchor
        self._root = self._anchor.path / self._root.name
        if self._anchor.lost:
            with suppress(OSError):  # the save then fails, and says why
                self._root.mkdir(parents=True, exist_ok=True)
        return self._root

    def _save(
        self,
        final: Path,
        state: State,
        position: Position,
        plan_json: dict[str, Any] | None,
        written: Callable[[], None],
    ) -> None:
        world, draft = self._world, folder.scratch(final.parent, final.name)
        if on_first(world, final.exists):
            return
        world.doing(f"saving {final.name}")

        def begin() -> None:
            final.parent.mkdir(exist_ok=True)  # but never a run folder that was just renamed
            draft.mkdir(exist_ok=True)

        def finish() -> None:
            write_manifest(draft, self._manifest(parts, state.updates, position, plan_json))
            written()
            folder.publish(draft, final)

        on_first(world, begin)
        parts = on_all(world, partial(self._write_part, state, draft))
        on_first(world, finish)

    def _write_part(self, state: State, draft: Path) -> _Part:
        name = f"rank-{self._world.rank:05}.safetensors"

        def offer(live: Tensor) -> Tensor:
            self._world.doing(f"writing {draft / name}")
            return live

        entries, pieces = {}, {}
        values: list[str] = []
        for fragment in state.fragments():
            param, length = fragment.param, fragment.values["weight"].numel()
            if fragment.primary and length:
                values = list(fragment.values)
                pieces[param.name] = Piece(name, fragment.shard, fragment.offset, length)
                for value, live in fragment.values.items():
                    entry = Entry("F32", (length,), partial(offer, live))
                    entries[tensor_key(param.name, value)] = entry
        if not entries:
            return {}, [], {}
        appears(draft)
        return {name: write_tensors(draft / name, entries)}, values, pieces

    def _manifest(
        self, parts: list[_Part], updates: int, position: Position, plan: dict[str, Any] | None
    ) -> Manifest:
        params = self._model.params
        pieces: dict[str, list[Piece]] = {name: [] for name in params if params[name].trainable}
        for _, _, held in parts:
            for name, piece in held.items():
                pieces[name].append(piece)
        for name, found in pieces.items():
            if sum(piece.length for piece in found) != params[name].numel:
                raise RunError(f"The ranks do not hold {name} exactly once. This is a bug.")
        sums = {name: value for name, value in self._base.sums.items() if name not in pieces}
        return Manifest(
            version=__version__,
            position=position,
            updates=updates,
            config=self._config_json,
            plan=plan,
            data=self._data,
            architecture=resume.architecture_json(self._model),
            shapes={name: list(param.shape) for name, param in params.items()},
            base=replace(self._base, sums=sums) if len(pieces) < len(params) else None,
            source=self._source,
            chat_template=self._templates.get("default"),
            values=next((values for _, values, _ in parts if values), []),
            files={name: file for files, _, _ in parts for name, file in files.items()},
            pieces=pieces,
            chat_templates=self._templates,
            chats=self._chats,
        )
