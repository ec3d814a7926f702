"""The local files that decide a job's result, so that a sweep notices when one was edited."""

import functools
import hashlib
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trainer.checkpoint.folder import undiverged
from trainer.checkpoint.manifest import MANIFEST
from trainer.config.schema import Config
from trainer.data.sources import paths as sources
from trainer.errors import InputError
from trainer.runs.files import SUMMARY

_DIGITS = 8
_HASHED_BYTES = 256 << 20  # larger inputs are known by their sizes and modification times


@dataclass(frozen=True)
class InputFiles:
    stats: dict[Path, os.stat_result]
    starts: tuple[str, ...] = ()  # the paths at which the job looks for a checkpoint to start from

    @classmethod
    def of(cls, located: Config, but_in: Path) -> "InputFiles":
        """A missing file is left out here: the job itself reports it, or its setup fetches it."""
        own_output = f"{but_in}{os.sep}"
        files = (file for file in _files(located) if not str(file).startswith(own_output))
        stats = {file: file.stat() for file in files if os.path.isfile(file)}
        return cls(stats, _starts(located))

    def mark(self) -> str:
        """The digest of the other files, and then that of the checkpoint to start from."""
        return self._others().digest() + self._start().digest()

    def patterns(self) -> Iterator[str]:
        """The marks of the jobs that had these inputs, as globs.

        A job that has begun needs its starting checkpoint no more, so that may be deleted.
        """
        yield self.mark()
        yield self.digest()  # the mark up to version 0.2.0
        if self.starts and not self._start().stats:
            yield self._others().digest() + "?" * _DIGITS

    def _others(self) -> "InputFiles":
        manifests = {file for start in self.starts for file in _manifests(start)}
        return InputFiles({f: stat for f, stat in self.stats.items() if f not in manifests})

    def _start(self) -> "InputFiles":
        chosen = []
        for start in self.starts:
            with suppress(InputError):  # a job that needs the checkpoint reports it
                chosen.append(undiverged(start, start)[0][0] / MANIFEST)
        return InputFiles({file: self.stats[file] for file in chosen if file in self.stats})

    def digest(self) -> str:
        """Empty where the job reads no local file."""
        small = sum(stat.st_size for stat in self.stats.values()) <= _HASHED_BYTES
        versions = [
            (file.name, _content(file, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_size))
            if small and os.access(file, os.R_OK)
            else (file.name, f"{stat.st_size} {stat.st_mtime_ns}")
            for file, stat in self.stats.items()
        ]
        return hashlib.sha256(ascii(versions).encode()).hexdigest()[:_DIGITS] if versions else ""

    def changed_since(self, record: Path) -> bool:
        written = record.stat().st_mtime if record.exists() else float("inf")
        return any(max(stat.st_mtime, stat.st_ctime) > written for stat in self.stats.values())


@functools.cache
def _content(file: Path, *version: int) -> str:
    """`version` is only a part of the cache's key, as every job of a sweep asks again."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _starts(config: Config) -> tuple[str, ...]:
    paths = (config.checkpoint.init_from, config.checkpoint.resume)
    return tuple(path for path in paths if path and os.path.isabs(path))


def _manifests(start: str) -> list[Path]:
    """A manifest holds the checksums of its weights."""
    return sorted(Path(start).glob(f"**/{MANIFEST}"))


def _files(config: Config) -> Iterator[Path]:
    data = config.data
    model = config.model
    yield from sources.local_files(data, missing_ok=True)
    models = model.pretrained, model.adapter, model.config, config.loss.teacher
    for name in filter(None, (data.tokenizer, data.chat_template, *models)):
        path = Path(os.path.expanduser(name))
        yield from sorted(path.glob("[!.]*")) if os.path.isdir(path) else [path]
    for start in _starts(config):
        yield from _manifests(start)
    if config.partition.from_run:
        yield Path(config.partition.from_run, SUMMARY)
    for target in filter(None, (model._target_, config.loss._target_)):
        yield from _modules_on_the_way_to(target)


def _modules_on_the_way_to(target: str) -> Iterator[Path]:
    """The files that `a.b.build` may be defined in, found without importing them."""
    parts = re.findall(r"\w+", target)
    for root in dict.fromkeys(os.path.abspath(entry) for entry in (*sys.path, ".")):
        for length in range(1, len(parts)):
            module = Path(root, *parts[:length])
            yield from (module.with_suffix(".py"), module / "__init__.py")
