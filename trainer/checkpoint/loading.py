"""Loads a checkpoint on any mesh. Every rank makes every call, in the same order."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from trainer.backends.backend import backend_of
from trainer.checkpoint import base as frozen
from trainer.checkpoint import compatibility, folder
from trainer.checkpoint.collective_io import on_first, open_verified
from trainer.checkpoint.holding import Holds
from trainer.checkpoint.kept_base import located_base
from trainer.checkpoint.manifest import Checkpoint
from trainer.checkpoint.rounding import with_rounding
from trainer.checkpoint.tensors import read_shard, read_values
from trainer.config.schema import Config
from trainer.errors import InputError, RunError
from trainer.models.parameters import ParamSpec, Shard
from trainer.models.units import ModelSpec
from trainer.nn.state import State, WeightSource
from trainer.parallel.world import World

_CHOICES = 3  # how often a checkpoint is chosen, if each is deleted before it has been checked


class Deleted(RunError):
    """A chosen checkpoint is gone, which `Holds` cannot prevent where hosts share no locks.

    The argument is its folder.
    """

    def __str__(self) -> str:
        return (
            f"The checkpoint {self.args[0]} was deleted while it was being read, as a live run "
            "does once it has saved newer ones. Try again, or name a checkpoint that stays, such "
            "as one of checkpoint.keep_every."
        )


def held_reader(world: World, holds: Holds) -> Callable[[Path], Checkpoint]:
    """Return a function that verifies a checkpoint on all ranks, while rank 0 holds it."""
    read = partial(open_verified, world)
    return holds.before(read) if world.rank == 0 else read


class CheckpointLoader:
    """Gives a model its weights, and keeps track of where its frozen weights come from.

    `stored` is None for a run that starts from no checkpoint. If the run `resumes`, its trainable
    weights are loaded together with the optimizer's state, and not while the model is built.
    `base_places` says where each of `base.checkpoints` can be read now.
    """

    def __init__(
        self,
        config: Config,
        model: ModelSpec,
        world: World,
        stored: Checkpoint | None,
        resumes: bool,
        holds: Holds,
    ) -> None:
        self._config = config
        self._model = model
        self._world = world
        self.stored = stored
        self._resumes = resumes
        self._read = held_reader(world, holds)
        self.base = frozen.own_base(config)
        self.base_places: dict[str, Path] = {}
        self._sums: frozen.ShardSums = {}
        if stored and stored.manifest.base:
            self.base = frozen.inherited_base(stored.manifest, config, model)
            places = on_first(world, partial(self._find_base, stored))
            self.base_places = dict(zip(self.base.checkpoints, places, strict=True))

    def _find_base(self, stored: Checkpoint) -> list[Path]:
        """A base with no copy in the run, which has moved, is looked for at `init_from`."""
        places = [*map(Path, located_base(stored).checkpoints)]
        path = self._config.checkpoint.init_from
        if self._resumes and path and places and not places[0].exists():
            found = folder.candidates(path, f"checkpoint.init_from={path}")
            places[0] = next((step for step in found if step.name == places[0].name), found[0])
        return places

    def weights(self, fallback: WeightSource) -> WeightSource:
        """Return the weights to build the model from. `fallback` gives those not stored."""
        start = self.stored
        world = self._world
        from_base = fallback
        if start and start.manifest.base:
            own = fallback if self._model.backend.has_own_initializer else None
            located = replace(self.base, checkpoints=[*map(str, self.base_places.values())])
            from_base = frozen.base_weights(located, self._model, self._read, own)

        def choose(param: ParamSpec, shard: Shard) -> Tensor:
            world.doing(f"reading {param.name}")
            if self._resumes and param.trainable:
                return torch.zeros(shard.shape(param.shape))
            if start and start.holds(param):
                values = read_shard(start, param, shard)
            elif not param.trainable or param.name in self.base.sums:
                values = from_base(param, shard)
            else:
                values = fallback(param, shard)
            if not param.trainable or param.name in self.base.sums:
                self._sums[param.name, shard] = frozen.shard_sum(values, shard)
            return values

        if start and compatibility.stored_lora(start.manifest).rank and not self._config.lora.rank:
            rounded = backend_of(self._model).quantized_names(
                compatibility.stored_lora(start.manifest)
            )
            as_trained = with_rounding(choose, rounded & self.base.sums.keys())
            return frozen.merged_weights(start, self._model, as_trained)
        return choose

    def check_frozen_weights(self) -> None:
        """Refuse frozen weights that are not those which the checkpoint was trained with."""
        sums = frozen.whole_sums(self._model, self._world.all_gather(self._sums))
        frozen.check_sums(self.base, sums)
        self.base = replace(self.base, sums={**self.base.sums, **sums})

    def load(self, state: State) -> None:
        """Check the frozen weights that were read, and restore the state if the run resumes."""
        self.check_frozen_weights()
        start = self.stored
        if not start:
            return
        if not self._resumes:
            if any(start.holds(p) and not p.trainable for p in self._model.params.values()):
                self.base_places = {str(start.folder): start.folder} | self.base_places
                self.base = replace(self.base, checkpoints=list(self.base_places))
            return
        with torch.no_grad():
            for fragment in state.fragments():
                self._world.doing(f"loading {fragment.param.name}")
                for value, live in fragment.values.items():
                    own = slice(fragment.offset, fragment.offset + live.numel())
                    live.copy_(read_values(start, fragment.param, fragment.shard, value, own))
        state.updates = start.manifest.updates
        state.refresh_weights()
        self._world.barrier()  # rank 0 holds the checkpoint until all have read it


def open_weights(
    config: Config, model: ModelSpec, world: World, path: Path, holds: Holds
) -> tuple[CheckpointLoader, list[str]]:
    """Open the last sound checkpoint at `path` for its weights alone. Nothing is written.

    The notices name the checkpoints that were passed over.
    """
    stored, notices = _last_sound(world, path, holds, _CHOICES)
    compatibility.check_same_model(config, model, stored)
    return CheckpointLoader(config, model, world, stored, resumes=False, holds=holds), notices


def _last_sound(
    world: World, path: Path, holds: Holds, choices: int
) -> tuple[Checkpoint, list[str]]:
    def read(candidate: Path) -> Checkpoint:
        try:
            return held_reader(world, holds)(candidate)
        except InputError:
            if on_first(world, candidate.exists):
                raise
            raise Deleted(candidate) from None

    folders, notices = on_first(world, partial(folder.undiverged, path, str(path)))
    try:
        stored, damaged = folder.first_sound(folders, read)
    except Deleted:  # a live run has saved a newer one
        if choices == 1:
            raise
        return _last_sound(world, path, holds, choices - 1)
    return stored, [*notices, *map(str, damaged)]
