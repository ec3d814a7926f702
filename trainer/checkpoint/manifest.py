"""What a checkpoint says about itself. docs/checkpoints.md gives the format."""

import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from trainer.errors import InputError, RunError, StagewiseError
from trainer.models.parameters import ParamSpec, Shard

FORMAT = 1
MANIFEST = "manifest.json"
_BLOCK = 16 << 20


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


@dataclass(frozen=True)
class Piece:
    """A run of a parameter's flattened shard, and the file that holds it."""

    file: str
    shard: Shard
    offset: int
    length: int


@dataclass(frozen=True)
class Base:
    """Where frozen parameters come from, since checkpoints leave them out."""

    checkpoints: list[str]  # the first that holds a parameter gives it,
    pretrained: str | None  # or else this model,
    revision: str | None
    seed: int  # or else this seed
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


@dataclass(frozen=True)
class Stored:
    folder: Path
    manifest: Manifest

    def holds(self, param: ParamSpec) -> bool:
        manifest = self.manifest
        return param.name in manifest.pieces and tuple(manifest.shapes[param.name]) == param.shape


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def write_manifest(folder: Path, manifest: Manifest) -> None:
    # The checksum is of what a reader gets back, in which all keys are strings.
    content = json.loads(json.dumps({"format": FORMAT, **asdict(manifest)}))
    with open(folder / MANIFEST, "w", encoding="utf-8") as file:
        json.dump({**content, "sha256": _checksum(content)}, file)
        file.flush()
        os.fsync(file.fileno())


def _unreadable(folder: Path, name: str, error: OSError) -> StagewiseError:
    """A fault that may pass is no damage, or one hiccup of a file server would rewind the run."""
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
        return _parsed(content)
    except (KeyError, TypeError, AttributeError):
        raise Damaged(folder, f"{MANIFEST} lacks a part of format {FORMAT}") from None


def _parsed(content: dict[str, Any]) -> Manifest:
    content["position"] = Position(**content["position"])
    content["base"] = content["base"] and Base(**content["base"])
    content["pieces"] = {
        name: [Piece(**{**piece, "shard": Shard(**piece["shard"])}) for piece in pieces]
        for name, pieces in content["pieces"].items()
    }
    return Manifest(**{k: v for k, v in content.items() if k in Manifest.__dataclass_fields__})


def open_checkpoint(folder: Path) -> Stored:
    """Checks the manifest and the size of every file. `verify_files` reads them."""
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
    return Stored(folder, manifest)


def verify_files(
    stored: Stored, worker: int = 0, workers: int = 1, moved: Callable[[], None] = lambda: None
) -> None:
    """Compare one worker's share of the files with their checksums."""
    files = sorted(stored.manifest.files.items(), key=lambda item: -item[1]["bytes"])
    for name, written in files[worker::workers]:
        digest = hashlib.sha256()
        try:
            with open(stored.folder / name, "rb") as file:
                while block := file.read(_BLOCK):
                    digest.update(block)
                    moved()
        except OSError as error:
            raise _unreadable(stored.folder, name, error) from None
        if digest.hexdigest() != written["sha256"]:
            raise Damaged(stored.folder, f"{name} does not match its checksum")
