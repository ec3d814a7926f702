"""A run's own copies of the checkpoints that hold its frozen weights.

A manifest names such a checkpoint by the path that it had. The copy's name is a digest of that
path, so it also serves the checkpoints that were saved before the copy was made.
"""

import hashlib
import os
import shutil
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from trainer.checkpoint import folder
from trainer.checkpoint.collective_io import appears, on_all, on_first, sharing_ranks
from trainer.checkpoint.manifest import MANIFEST, Base, Checkpoint, open_checkpoint
from trainer.parallel.world import World

_PREFIX = "base-"
_DIGITS = 12
_BLOCK_BYTES = 64 << 20


def _copy_name(recorded: str) -> str:
    return _PREFIX + hashlib.sha256(os.fsencode(recorded)).hexdigest()[:_DIGITS]


def located_base(stored: Checkpoint) -> Base:
    """The checkpoint's base, with the paths at which its checkpoints can be read now."""
    base = stored.manifest.base
    assert base
    # The second place serves a step's folder that was copied out of its run.
    run_dir = stored.manifest.config["run"]["dir"]
    homes = [stored.folder.resolve().parent, Path(str(run_dir), "checkpoints")]

    def place(recorded: str) -> str:
        copies = (str(home / _copy_name(recorded)) for home in homes)
        return next(filter(os.path.isdir, copies), recorded)

    return replace(base, checkpoints=[*map(place, base.checkpoints)])


def keep_bases(world: World, root: Path, places: Mapping[str, Path], sees_root: bool) -> None:
    """Give `root` a copy of each base. `places` says where each recorded path can be read.

    Every rank calls this.
    """
    for recorded, source in places.items():
        final = root / _copy_name(recorded)
        draft = folder.scratch(root, final.name)
        if names := on_first(world, partial(_begin, source, draft, final)):
            copiers = sharing_ranks(world, sees_root and (source / MANIFEST).exists())
            share = (
                names[copiers.index(world.rank) :: len(copiers)] if world.rank in copiers else []
            )
            on_all(world, partial(_link_or_copy, world, source, draft, share))
            on_first(world, partial(_finish, draft, final))
    on_first(world, partial(_drop_unused, root, {*map(_copy_name, places)}))


def _begin(source: Path, draft: Path, final: Path) -> list[str]:
    """Return the files to copy, which are none if the copy is there already."""
    kept = final / MANIFEST
    if kept.exists() and kept.read_bytes() == (source / MANIFEST).read_bytes():
        return []
    draft.mkdir(exist_ok=True)
    return [*open_checkpoint(source).manifest.files, MANIFEST]


def _link_or_copy(world: World, source: Path, draft: Path, names: list[str]) -> None:
    for name in names:
        appears(draft)
        try:
            os.link((source / name).resolve(), draft / name)
        except OSError:  # another file system, another owner, or no hard links
            with (source / name).open("rb") as old, (draft / name).open("wb") as new:
                while block := old.read(_BLOCK_BYTES):
                    world.doing(f"copying {source / name}")
                    new.write(block)
            folder.sync(draft / name)


def _finish(draft: Path, final: Path) -> None:
    if final.exists():  # an earlier start found other weights at the same path
        folder.set_aside(final, "earlier")
    folder.publish(draft, final)


def _drop_unused(root: Path, used: set[str]) -> None:
    """A start that saved nothing may have left the copy of another base."""
    if not any(root.glob("*step-*")):
        for path in root.glob(_PREFIX + "[0-9a-f]" * _DIGITS):
            if path.name not in used:
                shutil.rmtree(path)
