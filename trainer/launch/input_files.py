"""The local files that decide a job's result, so that a sweep notices when one was edited."""

import functools
import hashlib
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from trainer.config.schema import Config
from trainer.data import sources
from trainer.runs.files import SUMMARY

_HASHED_BYTES = 256 << 20  # larger inputs are known by their sizes and modification times


@dataclass(frozen=True)
class InputFiles:
    stats: dict[Path, os.stat_result]

    @classmethod
    def of(cls, located: Config, but_in: Path) -> "InputFiles":
        """A missing file is left out here: the job itself reports it, or its setup fetches it."""
        own_output = f"{but_in}{os.sep}"
        files = (file for file in _files(located) if not str(file).startswith(own_output))
        return cls({file: file.stat() for file in files if os.path.isfile(file)})

    def digest(self) -> str:
        """Empty where the job reads no local file."""
        small = sum(stat.st_size for stat in self.stats.values()) <= _HASHED_BYTES
        versions = [
            (file.name, _content(file, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_size))
            if small and os.access(file, os.R_OK)
            else (file.name, f"{stat.st_size} {stat.st_mtime_ns}")
            for file, stat in self.stats.items()
        ]
        return hashlib.sha256(ascii(versions).encode()).hexdigest()[:8] if versions else ""

    def changed_since(self, record: Path) -> bool:
        written = record.stat().st_mtime if record.exists() else float("inf")
        return any(max(stat.st_mtime, stat.st_ctime) > written for stat in self.stats.values())


@functools.cache
def _content(file: Path, *version: int) -> str:
    """`version` is only a part of the cache's key, as every job of a sweep asks again."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _files(config: Config) -> Iterator[Path]:
    data, model, checkpoint = config.data, config.model, config.checkpoint
    yield from sources.local_files(data, missing_ok=True)
    for name in filter(None, (data.tokenizer, data.chat_template, model.pretrained)):
        path = Path(os.path.expanduser(name))
        yield from sorted(path.glob("[!.]*")) if os.path.isdir(path) else [path]
    for start in (checkpoint.init_from, checkpoint.resume):
        if start and os.path.isabs(start):  # a manifest holds the checksums of its weights
            yield from sorted(Path(start).glob("**/manifest.json"))
    if config.partition.from_run:
        yield Path(config.partition.from_run, SUMMARY)
    if model._target_:
        yield from _modules_on_the_way_to(model._target_)


def _modules_on_the_way_to(target: str) -> Iterator[Path]:
    """The files that `a.b.build` may be defined in, found without importing them."""
    parts = re.findall(r"\w+", target)
    for root in dict.fromkeys(os.path.abspath(entry) for entry in (*sys.path, ".")):
        for length in range(1, len(parts)):
            module = Path(root, *parts[:length])
            yield from (module.with_suffix(".py"), module / "__init__.py")
