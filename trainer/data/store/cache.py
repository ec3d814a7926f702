"""The cache of prepared data: folders of arrays that appear whole or not at all."""

import fcntl
import glob
import hashlib
import json
import os
import shutil
import socket
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from trainer import console
from trainer.config.cache import cache_dir
from trainer.data.store.arrays import StoredArray
from trainer.data.store.entries import digest_of
from trainer.errors import InputError

FORMAT = 1
_LARGE_BYTES = 1 << 28
_DTYPES = ("u1", "<u2", "<u4", "<i4", "<i8", "<f4", "?")
_SETTLED_S = 2  # The coarsest file systems keep times to two seconds.


@dataclass(frozen=True)
class CacheEntry:
    folder: Path
    digest: str  # of the arrays
    arrays: dict[str, StoredArray]
    facts: dict[str, Any]


class Writer:
    """Appends to the arrays of a new cache entry."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._arrays: dict[str, dict[str, Any]] = {}
        self._digests: dict[str, Any] = {}

    def append(self, name: str, values: ArrayLike, dtype: str) -> None:
        array = np.ascontiguousarray(values, dtype)
        with writing(), open(self._folder / f"{name}.bin", "ab") as stream:
            stream.write(array.data)
        self._arrays.setdefault(name, {"dtype": dtype, "length": 0})["length"] += len(array)
        self._digests.setdefault(name, hashlib.sha256()).update(array.data)

    def finish(self, facts: dict[str, Any]) -> None:
        digest = digest_of({name: sha.hexdigest() for name, sha in self._digests.items()})
        meta = {"format": FORMAT, "digest": digest, "arrays": self._arrays, "facts": facts}
        (self._folder / "meta.json").write_text(json.dumps(_sealed(meta), indent=2) + "\n")
        for file in self._folder.iterdir():
            with file.open("ab") as stream:
                os.fsync(stream.fileno())


def folder_of(key: str) -> Path:
    return cache_dir() / "data" / key


def existing(key: str) -> CacheEntry | None:
    return _open(folder_of(key))


def cached(key: str, build: Callable[[Writer], dict[str, Any]]) -> CacheEntry:
    """Return the entry named `key`. If it is missing or damaged, one caller builds it and the
    others wait."""
    folder = folder_of(key)
    if entry := _open(folder):
        return entry
    with _lock(folder) as locked:
        if entry := _open(folder):
            return entry
        # Some file systems lock within a host only, so another host's folder may be in use.
        stem = f"{folder.name}.{socket.gethostname()}"
        for abandoned in folder.parent.glob(f"{glob.escape(stem)}.*.partial") if locked else ():
            shutil.rmtree(abandoned, ignore_errors=True)
        partial = folder.with_name(f"{stem}.{uuid.uuid4().hex[:8]}.partial")
        try:
            with writing():
                partial.mkdir()
            writer = Writer(partial)
            facts = build(writer)
            with writing():
                writer.finish(facts)
                if not _open(folder):
                    if folder.exists():
                        console.tell(f"{folder} was damaged, and has been prepared again.")
                    shutil.rmtree(folder, ignore_errors=True)
                    partial.rename(folder)
                    if sum(file.stat().st_size for file in folder.iterdir()) > _LARGE_BYTES:
                        # The checksum below is then remembered, and no rank computes it again.
                        time.sleep(_SETTLED_S)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    if entry := _open(folder):
        return entry
    raise InputError(f"{folder} was deleted as soon as it was written. Start again.")


def stamps(files: Sequence[Path]) -> list[tuple[str, int, int, int, int]]:
    """Return values that change with any edit. Unlike mtime, ctime cannot be set back."""
    stats = ((os.path.abspath(file), file.stat()) for file in files)
    return [(name, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats]


def content_digest(files: Sequence[Path]) -> str:
    return digest_of(checksums(files))


def is_digested(files: Sequence[Path]) -> bool:
    return _memo(digest_of("checksums", stamps(files))).exists()


def _memo(key: str) -> Path:
    return cache_dir() / "data" / "digests" / key


def checksums(files: Sequence[Path]) -> list[str]:
    """Return each file's SHA-256. They are read only if one was touched since the last call."""
    seen = stamps(files)

    def compute() -> list[str]:
        digests = []
        for file in files:
            with file.open("rb") as stream:
                digests.append(hashlib.file_digest(stream, "sha256").hexdigest())
        return digests

    # A file written just now could be written again without its times changing.
    if any(time.time() - stamp[-1] / 1e9 <= _SETTLED_S for stamp in seen):
        return compute()
    return list(remembered(digest_of("checksums", seen), compute))


def remembered(key: str, compute: Callable[[], Any]) -> Any:
    """Compute a small result once, and keep it if the cache can be written."""
    value = recalled(key)
    if value is None:
        value = compute()
        remember(key, value)
    return value


def remember(key: str, value: Any) -> None:
    with suppress(OSError):
        _memo(key).parent.mkdir(parents=True, exist_ok=True)
        _memo(key).write_text(json.dumps(_sealed({"value": value})))


def recalled(key: str) -> Any:
    """Return what was remembered under `key`, or None."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        if _is_sealed(content := json.loads(_memo(key).read_text())):
            return content["value"]
    return None


def _sealed(content: dict[str, Any]) -> dict[str, Any]:
    return content | {"checksum": digest_of(content)}


def _is_sealed(content: dict[str, Any]) -> bool:
    return bool(
        content["checksum"] == digest_of({k: content[k] for k in content if k != "checksum"})
    )


def _open(folder: Path) -> CacheEntry | None:
    """Return None for an entry that is missing or damaged."""
    try:
        meta = json.loads((folder / "meta.json").read_text())
        if meta["format"] > FORMAT:
            raise InputError(
                f"The prepared data in {folder} has format {meta['format']}, and this version "
                f"reads up to {FORMAT}. Upgrade Stagewise, or delete that folder."
            )
        if not _is_sealed(meta):
            return None
        arrays = {}
        for name, array in meta["arrays"].items():
            file = folder / f"{name}.bin"
            dtype = array["dtype"]
            length = array["length"]
            if dtype not in _DTYPES or type(length) is not int:
                return None
            arrays[name] = StoredArray(file, np.dtype(dtype), length, is_cached=True)
            if file.stat().st_size != arrays[name].end:
                return None
        digests = checksums([array.path for array in arrays.values()])
        if digest_of(dict(zip(arrays, digests, strict=True))) == meta["digest"]:
            return CacheEntry(folder, meta["digest"], arrays, meta["facts"])
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, AttributeError):
        pass
    return None


@contextmanager
def _lock(folder: Path) -> Iterator[bool]:
    with writing():
        folder.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(f"{folder}.lock", os.O_RDWR | os.O_CREAT, 0o666)
    try:
        locked = False
        with suppress(OSError):  # Lustre may have no locks; then work is repeated, not harmed
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            locked = True
        yield locked
    finally:
        os.close(descriptor)


@contextmanager
def writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write prepared data under {cache_dir()}: {error.strerror}. "
            "Set STAGEWISE_CACHE to a writable folder with enough room."
        ) from None
