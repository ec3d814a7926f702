"""Writes a run's checkpoints. Every rank makes every call, in the same order."""

import errno
import math
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from trainer import console
from trainer.checkpoint import best, folder
from trainer.checkpoint.background import Background
from trainer.checkpoint.collective_io import appears, on_all, on_first, remote_ranks, say_once
from trainer.checkpoint.kept_base import keep_bases
from trainer.checkpoint.manifest import Manifest, Piece, write_manifest
from trainer.checkpoint.remote.checks import accept_private_folders
from trainer.checkpoint.remote.sending import decline_file, receive_file, send_file
from trainer.checkpoint.retention import Pruner
from trainer.checkpoint.snapshot import Snapshot, lack_of_room
from trainer.checkpoint.tensors import tensor_key
from trainer.config.schema import Config
from trainer.errors import InputError, RunError
from trainer.hub.tensor_files import LazyTensor, encoded, write_tensors
from trainer.nn.state import Fragment
from trainer.parallel.world import World
from trainer.runs.rundir import Anchor

T = TypeVar("T")


class _RankPart(NamedTuple):
    """What one rank adds to the manifest's fields of the same names."""

    files: dict[str, dict[str, Any]]
    values: list[str]
    pieces: dict[str, Piece]


def _save_failure(world: World, final: Path, error: OSError) -> RunError:
    if world.broadcast(any(final.parent.glob("step-*"))):
        left = "Earlier checkpoints are whole."
        again = "start the run again to resume."
    else:
        left = "This run has no checkpoint yet, so its steps are lost."
        again = "start the run again."
    advice = again.capitalize()
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        advice = f"The disk is full: free some space, then {again}"
    return RunError(f"Saving {final} failed: {error.strerror}. {left} {advice}")


class CheckpointWriter:
    """Changes the run's `checkpoints` folder, and follows it if the run's folder is renamed."""

    def __init__(self, config: Config, world: World) -> None:
        self._config = config
        self._world = world
        self._root = world.broadcast(folder.checkpoints_folder(config))
        self._remote = remote_ranks(world, self._root)
        if self._remote:
            accept_private_folders(world, self._root, self._remote)
        self._anchor = Anchor(self._root.parent) if world.rank == 0 else None
        self._background = Background(world)
        self.poll = self._background.poll
        self.wait = self._background.wait
        self._snapshot: Snapshot | None = None
        self._may_copy = config.checkpoint.background
        self._pruner = Pruner(config.checkpoint)
        self._sound_step = 0

    def keep_bases(self, places: Mapping[str, Path]) -> None:
        """Link or copy the checkpoints that hold the frozen weights, which their run may delete."""
        root = on_first(self._world, self._present_root)
        try:
            keep_bases(self._world, root, places, self._world.rank not in self._remote)
        except OSError as error:
            on_first(self._world, partial(folder.clear_scratch, root))
            raise RunError(
                f"The frozen weights in {', '.join(map(str, places.values()))} cannot be copied to "
                f"{root}: {error.strerror}. Free some space there, or put run.dir on their file "
                "system, where the copy is a hard link."
            ) from None

    def save(
        self,
        fragments: list[Fragment],
        header: Manifest,
        written: Callable[[], None],
        sound_step: int,
        background: bool,
    ) -> None:
        """`header` is the manifest, except that its files and its lists of pieces are empty."""
        self.wait()
        copied = self._copy(fragments) if background else None
        if copied is None:
            # A second try must not call `written` again.
            self._write(self._world, fragments, header, cache(written))
        else:
            self._on_first(lambda root: written(), f"step-{header.position.step}")
            self._background.start_save(lambda writers: self._write(writers, copied, header))
        self.prune(sound_step)
        if copied is None:
            self.wait()

    def drop_snapshot(self) -> None:
        self.wait()
        self._snapshot = None
        self._may_copy = self._config.checkpoint.background

    def prune(self, sound_step: int) -> None:
        """This happens after the save in flight, and not at all if that fails."""
        self._sound_step = sound_step

        def work(root: Path) -> None:
            self._pruner.prune(root, sound_step, list(best.ranked(root)))

        self._tidy(work, "delete an old checkpoint")

    def mark_diverged(self, sound_step: int) -> None:
        try:
            self.wait()
        finally:  # the earlier checkpoints need their marks even if the last save has failed
            self._tidy(partial(folder.mark_diverged, sound_step=sound_step), "mark a checkpoint")
            self.wait()
        self._world.barrier()

    def record_loss(self, step: int, loss: float, held_out: str) -> None:
        former = self._on_first(lambda root: best.record(root, step, loss, held_out), best.BEST)
        if former:
            say_once(
                self._world,
                "The held-out data has changed, so checkpoint.keep_best chooses anew from step "
                f"{step} on. The earlier best, {former}, is never deleted: when checkpoint.keep "
                f"lets it go, it is renamed to {folder.EARLIER_BEST}-{former.name}.",
            )
        self.prune(self._sound_step)

    def begin(self, sound_step: int) -> None:
        """Call this once the checkpoint to start from is chosen, with what it knew to be sound."""
        self._sound_step = sound_step
        self._on_first(best.forget_missing, best.BEST)

    def _copy(self, fragments: list[Fragment]) -> list[Fragment] | None:
        """Copy the state to the host, or return None on all ranks if they cannot all do so."""
        if self._may_copy and not self._snapshot:
            size = sum(tensor.nbytes for f in fragments for tensor in f.values.values())
            if lack := lack_of_room(self._world, size, self._config.hardware.host_memory_gib):
                self._may_copy = False
                say_once(
                    self._world,
                    f"Checkpoints are saved in the foreground, because {lack} that "
                    "checkpoint.background=true needs for a copy of the state.",
                )
            else:
                self._snapshot = Snapshot(fragments)
        if not self._snapshot:
            return None
        self._world.doing("copying its state for a checkpoint")
        return self._snapshot.take(fragments)

    def _on_first(self, work: Callable[[Path], T], name: str) -> T:
        """Let rank 0 write now. If it fails, the run fails for not having saved `name`."""
        try:
            return on_first(self._world, lambda: work(self._present_root()))
        except OSError as error:
            raise _save_failure(self._world, self._root / name, error) from None

    def _tidy(self, work: Callable[[Path], None], what: str) -> None:
        """Queue work for rank 0. Its failure is only a warning, since nothing is lost by it."""

        def attempt() -> None:
            try:
                work(self._present_root())
            except (OSError, InputError) as error:
                reason = error.strerror if isinstance(error, OSError) else str(error).rstrip(".")
                console.say(f"Warning: could not {what} in {self._root}: {reason}.")

        if self._world.rank == 0:
            self._background.queue(attempt)

    def _present_root(self) -> Path:
        """Return where the folder is now. Only rank 0 can tell."""
        assert self._anchor
        self._root = self._anchor.path / self._root.name
        if self._anchor.lost:
            with suppress(OSError):  # the save then fails, and says why
                self._root.mkdir(parents=True, exist_ok=True)
        return self._root

    def _write(
        self,
        world: World,
        fragments: list[Fragment],
        header: Manifest,
        written: Callable[[], None] = lambda: None,
    ) -> None:
        """Write again if the run's folder is renamed meanwhile, and once if it is deleted."""
        name = f"step-{header.position.step}"
        was_deleted = False
        while True:
            root = on_first(world, self._present_root)
            try:
                return _write_checkpoint(
                    world, root / name, fragments, header, written, self._remote
                )
            except OSError as error:
                present = on_first(world, self._present_root)
                # Free the space before any rank ends the job.
                on_first(world, partial(folder.clear_scratch, present))
                if present == root:
                    if was_deleted or error.errno != errno.ENOENT:
                        raise _save_failure(world, root / name, error) from None
                    was_deleted = True


def _write_checkpoint(
    world: World,
    final: Path,
    fragments: list[Fragment],
    header: Manifest,
    written: Callable[[], None],
    remote: list[int],
) -> None:
    # No later start uses this name, so a host that was cut off in a save cannot write into its own.
    draft = folder.scratch(final.parent, f"{final.name}-{world.broadcast(uuid.uuid4().hex[:8])}")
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
    has_files = world.all_gather(bool(fragments))
    senders = [rank for rank in remote if has_files[rank]]
    parts = on_all(world, partial(_write_part, world, fragments, draft, senders))
    on_first(world, finish)


def _file_name(rank: int) -> str:
    return f"rank-{rank:05}.safetensors"


def _write_part(
    world: World, fragments: list[Fragment], draft: Path, senders: list[int]
) -> _RankPart:
    """The `senders` do not see the folder, and rank 0 writes their files after its own."""
    name = _file_name(world.rank)

    def reporting(values: Tensor) -> Tensor:
        world.doing(f"writing {draft / name}")
        return values

    entries = {}
    pieces = {}
    for fragment in fragments:
        param = fragment.param
        length = fragment.values["weight"].numel()
        pieces[param.name] = Piece(name, fragment.shard, fragment.offset, length)
        for value, tensor in fragment.values.items():
            entry = LazyTensor("F32", (length,), partial(reporting, tensor))
            entries[tensor_key(param.name, value)] = entry
    files = {}
    waiting = list(senders) if world.rank == 0 else []
    try:
        if world.rank in senders:
            send_file(world, encoded(entries))
        elif entries:
            appears(draft)
            files[name] = write_tensors(draft / name, entries)
        while waiting:
            sender = waiting.pop(0)
            files[_file_name(sender)] = receive_file(world, sender, draft / _file_name(sender))
    except OSError:
        for sender in waiting:
            decline_file(world, sender)
        raise
    values = [value for fragment in fragments for value in fragment.values]
    return _RankPart(files, [*dict.fromkeys(values)], pieces)


def _completed(header: Manifest, parts: list[_RankPart]) -> Manifest:
    pieces = {name: [p.pieces[name] for p in parts if name in p.pieces] for name in header.pieces}
    for name, found in pieces.items():
        if sum(piece.length for piece in found) != math.prod(header.shapes[name]):
            raise RunError(f"The ranks do not hold {name} exactly once. This is a bug.")
    return replace(
        header,
        values=list(dict.fromkeys(value for part in parts for value in part.values)),
        files={name: file for part in parts for name, file in part.files.items()},
        pieces=pieces,
    )
