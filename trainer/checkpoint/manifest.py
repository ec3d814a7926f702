"""What a checkpoint says about itself. docs/checkpoints.md gives the format.

The fields of `Manifest` and of its parts are the stored names, in their stored order.
"""

import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from trainer.errors import InputError, RunError, StagewiseError
from trainer.models.parameters import ParamSpec, Shard
from trainer.runs.files import as_json

FORMAT = 1
MANIFEST = "manifest.json"
_BLOCK = 16 << 20

T = TypeVar("T")


class Damaged(InputError):
    """A checkpoint that is not as it was written."""

    def __init__(self, folder: Path, cause: str) -> None:
        super().__init__(folder, cause)
        self.folder = folder
        self.cause = cause

    def __str__(self) -> str:
        return f"The checkpoint {self.folder} is damaged: {self.cause}."


@dataclass(frozen=True)
class Position:
    """How far a run has come: steps done, and sequences and tokens read."""

    step: int
    sequences: int
    tokens: int
    extra: dict[str, Any] = field(default_factory=dict)

    @property
    def sound_step(self) -> int:
        """The last step whose weights were known to be sound."""
        return self.extra.get("sound_step", self.step - 1)

    @property
    def data_from_step(self) -> int:
        """The first step that read the present data."""
        return self.extra.get("data_from_step", 1)

    @property
    def reference(self) -> dict[str, Any] | None:
        """What identifies the run's reference or teacher, if it has had one."""
        return self.extra.get("reference")


@dataclass(frozen=True)
class Piece:
    """A range of a parameter's flattened shard, and the file that holds it."""

    file: str
    shard: Shard
    offset: int
    length: int


@dataclass(frozen=True)
class Base:
    """Where frozen parameters come from, since checkpoints leave them out.

    A parameter is read from the first of `checkpoints` that holds it. If none does, it is read
    from `pretrained`, or drawn from `seed` where there is no pretrained model.
    """

    checkpoints: list[str]
    pretrained: str | None
    revision: str | None
    seed: int
    sums: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Manifest:
    version: str
    position: Position
    updates: int
    config: dict[str, Any]
    plan: dict[str, Any] | None
    data: dict[str, str]
    architecture: dict[str, Any] | None
    shapes: dict[str, list[int]]
    base: Base | None
    source: dict[str, Any] | None  # an imported model's config, generation config and dtypes
    chat_template: str | None
    values: list[str]
    files: dict[str, dict[str, Any]]
    pieces: dict[str, list[Piece]]  # of every trainable parameter
    # Older manifests lack the fields from here on.
    chat_templates: dict[str, str] | None = None  # by name
    chats: bool | None = None  # whether the training data held chats

    @property
    def templates(self) -> dict[str, str]:
        """Each chat template's text, by name. A value that looks like a path is not one."""
        single = {"default": self.chat_template} if self.chat_template else {}
        return self.chat_templates or single


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint on disk, whose manifest has been read."""

    folder: Path
    manifest: Manifest
    # Stands in for `tensors.read_values` on a host that does not see the folder.
    fetch: Callable[[ParamSpec, Shard, str, slice], Any] | None = None

    def holds(self, param: ParamSpec) -> bool:
        manifest = self.manifest
        return param.name in manifest.pieces and tuple(manifest.shapes[param.name]) == param.shape


def _record(kind: type[T], stored: dict[str, Any], **parts: object) -> T:
    """Names that a newer version has added are ignored."""
    known = {name: stored[name] for name in kind.__annotations__ if name in stored}
    return kind(**known | parts)


def _from_json(stored: dict[str, Any]) -> Manifest:
    """The checksum vouches for the values, so `plan` need not wait for pydantic to check them."""
    pieces = {
        name: [_record(Piece, piece, shard=_record(Shard, piece["shard"])) for piece in listed]
        for name, listed in stored["pieces"].items()
    }
    position = _record(Position, stored["position"])
    base = stored["base"] and _record(Base, stored["base"])
    return _record(Manifest, stored, position=position, base=base, pieces=pieces)


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def write_manifest(folder: Path, manifest: Manifest) -> None:
    # The checksum is of what a reader gets back, in which all keys are strings.
    content = {"format": FORMAT, **as_json(manifest)}
    with open(folder / MANIFEST, "w", encoding="utf-8") as file:
        json.dump({**content, "sha256": _checksum(content)}, file)
        file.flush()
        os.fsync(file.fileno())


def _unreadable(folder: Path, name: str, error: OSError) -> StagewiseError:
    """Only a missing file counts as damage, so that a stalled file server cannot rewind a run."""
    if isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError):
        return Damaged(folder, f"{name} is missing")
    message = f"{folder / name} cannot be read: {error.strerror}."
    if isinstance(error, PermissionError):
        return InputError(message)
    return RunError(f"{message} If that lasts, move {folder} away to use the checkpoint before it.")


def _read_manifest(folder: Path) -> Manifest:
    try:
        content = json.loads((folder / MANIFEST).read_bytes())
    except OSError as error:
        raise _unreadable(folder, MANIFEST, error) from None
    except (ValueError, RecursionError):
        raise Damaged(folder, f"{MANIFEST} is cut off or is not JSON") from None
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise Damaged(folder, f"{MANIFEST} has no format number")
    if content["format"] > FORMAT:
        raise InputError(
            f"The checkpoint {folder} has format {content['format']}, and this version reads "
            f"up to format {FORMAT}. Use a newer Stagewise."
        )
    if content.pop("sha256", None) != _checksum(content):
        raise Damaged(folder, f"{MANIFEST} does not match its checksum")
    try:
        return _from_json(content)
    except (KeyError, TypeError, AttributeError):
        raise Damaged(folder, f"{MANIFEST} lacks a part of format {FORMAT}") from None


def open_checkpoint(folder: Path) -> Checkpoint:
    """Check the manifest and the size of every file. `verify_files` checks their content."""
    manifest = _read_manifest(folder)
    used = {piece.file for pieces in manifest.pieces.values() for piece in pieces}
    if any(Path(name).name != name for name in manifest.files) or used - manifest.files.keys():
        raise Damaged(folder, f"{MANIFEST} names a file outside the checkpoint")
    for name, written in manifest.files.items():
        try:
            size = (folder / name).stat().st_size
        except OSError as error:
            raise _unreadable(folder, name, error) from None
        if size != written["bytes"]:
            raise Damaged(folder, f"{name} has {size:,} bytes in place of {written['bytes']:,}")
    return Checkpoint(folder, manifest)


def verify_files(
    stored: Checkpoint,
    worker: int = 0,
    workers: int = 1,
    progress: Callable[[], None] = lambda: None,
) -> None:
    """Compare one worker's share of the files with their checksums."""
    files = sorted(stored.manifest.files.items(), key=lambda item: -item[1]["bytes"])
    for name, written in files[worker::workers]:
        digest = hashlib.sha256()
        try:
            with open(stored.folder / name, "rb") as file:
                while block := file.read(_BLOCK):
                    digest.update(block)
                    progress()
        except OSError as error:
            raise _unreadable(stored.folder, name, error) from None
        if digest.hexdigest() != written["sha256"]:
            raise Damaged(stored.folder, f"{name} does not match its checksum")
