"""Writes a run's checkpoints. Every rank makes every call, in the same order."""

import errno
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from trainer.checkpoint import folder
from trainer.checkpoint.collective_io import appears, on_all, on_first, say_once
from trainer.checkpoint.manifest import Manifest, Piece, write_manifest
from trainer.checkpoint.tensors import tensor_key
from trainer.errors import RunError
from trainer.hub.tensor_files import LazyTensor, write_tensors
from trainer.nn.state import Fragment
from trainer.parallel.world import World
from trainer.runs.rundir import Anchor


class _RankPart(NamedTuple):
    """What one rank adds to the manifest's fields of the same names."""

    files: dict[str, dict[str, Any]]
    values: list[str]
    pieces: dict[str, Piece]


def _save_failure(final: Path, error: OSError) -> RunError:
    advice = "Start the run again to resume."
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        advice = "The disk is full: free some space, then start the run again to resume."
    return RunError(
        f"Saving {final} failed: {error.strerror}. Earlier checkpoints are whole. {advice}"
    )


class CheckpointWriter:
    """Changes the `checkpoints` folder at `root`, and follows it if the run's folder is renamed."""

    def __init__(self, world: World, root: Path) -> None:
        self._world, self._root = world, root
        self._anchor = Anchor(root.parent) if world.rank == 0 else None

    def write(
        self, fragments: list[Fragment], header: Manifest, written: Callable[[], None]
    ) -> None:
        """`header` is the manifest, but with no files and an empty list of each one's pieces."""
        name = f"step-{header.position.step}"
        written = cache(written)  # a second try must not call it again
        while True:
            root = on_first(self._world, self._present_root)
            try:
                return self._write(root / name, fragments, header, written)
            except OSError as error:
                present = on_first(self._world, self._present_root)
                # Free the space before any rank ends the job.
                on_first(self._world, partial(folder.clear_scratch, present))
                if present == root:  # otherwise the run's folder was renamed during the save
                    raise _save_failure(root / name, error) from None

    def tidy(self, work: Callable[[Path], None], what: str) -> None:
        """Let rank 0 work on the folder. A failure is only a warning, since nothing is lost."""
        try:
            on_first(self._world, lambda: work(self._present_root()))
        except OSError as error:
            say_once(self._world, f"Warning: could not {what} in {self._root}: {error.strerror}.")

    def _present_root(self) -> Path:
        """Return where the folder is now. Only rank 0 can tell."""
        assert self._anchor
        self._root = self._anchor.path / self._root.name
        if self._anchor.lost:
            with suppress(OSError):  # the save then fails, and says why
                self._root.mkdir(parents=True, exist_ok=True)
        return self._root

    def _write(
        self, final: Path, fragments: list[Fragment], header: Manifest, written: Callable[[], None]
    ) -> None:
        world, draft = self._world, folder.scratch(final.parent, final.name)
        if on_first(world, final.exists):
            on_first(world, written)
            return
        world.doing(f"saving {final.name}")

        def begin() -> None:
            final.parent.mkdir(exist_ok=True)  # but never a run folder that was just renamed
            draft.mkdir(exist_ok=True)

        def finish() -> None:
            write_manifest(draft, _completed(header, parts))
            written()
            folder.publish(draft, final)

        on_first(world, begin)
        parts = on_all(world, partial(self._write_part, fragments, draft))
        on_first(world, finish)

    def _write_part(self, fragments: list[Fragment], draft: Path) -> _RankPart:
        if not fragments:
            return _RankPart({}, [], {})
        name = f"rank-{self._world.rank:05}.safetensors"

        def reporting(values: Tensor) -> Tensor:
            self._world.doing(f"writing {draft / name}")
            return values

        entries, pieces = {}, {}
        for fragment in fragments:
            param, length = fragment.param, fragment.values["weight"].numel()
            pieces[param.name] = Piece(name, fragment.shard, fragment.offset, length)
            for value, tensor in fragment.values.items():
                entry = LazyTensor("F32", (length,), partial(reporting, tensor))
                entries[tensor_key(param.name, value)] = entry
        appears(draft)
        return _RankPart({name: write_tensors(draft / name, entries)}, [*fragment.values], pieces)


def _completed(header: Manifest, parts: list[_RankPart]) -> Manifest:
    pieces = {name: [p.pieces[name] for p in parts if name in p.pieces] for name in header.pieces}
    for name, found in pieces.items():
        if sum(piece.length for piece in found) != math.prod(header.shapes[name]):
            raise RunError(f"The ranks do not hold {name} exactly once. This is a bug.")
    return replace(
        header,
        values=next((part.values for part in parts if part.values), []),
        files={name: file for part in parts for name, file in part.files.items()},
        pieces=pieces,
    )
