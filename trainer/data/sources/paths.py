"""Resolves `data.path`, `data.dataset` and the held-out sets to weighted lists of files."""

import glob
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

from trainer.config.rules import named_sets
from trainer.config.schema import DataConfig
from trainer.data.kinds import KINDS, suffix
from trainer.data.sources import folders, splits
from trainer.data.sources.cards import NO_OPTIONS, ReaderOptions
from trainer.data.sources.side_files import is_per_token_array, is_side_file
from trainer.errors import InputError

_NOT_DATA = {"readme", "license", "licence", "dataset_info", "dataset_infos", "dataset_dict"}
_RUN_FILES = {
    *("resolved.yaml", "metrics.jsonl", "summary.json", "plan.json", "trace.json", "report.html"),
    *("checkpoints", "logs", "wandb", "multirun.yaml", "sweep.json"),
}
_FORMS = "a file, folder, glob or Megatron prefix, a list of them, or [{path:a,weight:0.7},…]"


@dataclass
class LeftOut:
    """What a source's folders and globs hold beside its files."""

    unknown: list[Path] = field(default_factory=list)  # files of no known kind
    splits: list[Path] = field(default_factory=list)  # files of another split
    repeats: list[Path] = field(default_factory=list)  # further paths to the same file
    runs: list[Path] = field(default_factory=list)
    side_files: list[Path] = field(default_factory=list)  # other tools' indexes and caches
    folders: list[Path] = field(default_factory=list)  # with the name of a Megatron prefix


@dataclass(frozen=True)
class Source:
    """Files that are read as one. A source without files is the built-in sample."""

    name: str  # as in a message: data.path=…
    files: tuple[Path, ...] = ()
    weight: Fraction = Fraction(1)
    left_out: LeftOut = field(default_factory=LeftOut)
    named: frozenset[Path] = frozenset()  # files that no folder or glob stands for
    optional: frozenset[Path] = frozenset()  # tables that a folder holds beside other data
    options: ReaderOptions = NO_OPTIONS


def located(data: DataConfig) -> DataConfig:
    """Make the paths of the training data and the held-out data absolute."""
    dataset = data.dataset
    sets = named_sets(data)
    if dataset and not splits.is_on_hub(dataset):
        dataset = os.path.abspath(os.path.expanduser(dataset))
    held_out = {name: absolute(value) for name, value in sets.items()} or absolute(data.eval_path)
    return replace(data, path=absolute(data.path), dataset=dataset, eval_path=held_out)


def training_sources(data: DataConfig) -> list[Source]:
    if data.dataset:
        return [_split(data, "data.split", data.split)]
    return find_sources("data.path", data.path)


def held_out_sources(data: DataConfig) -> dict[str, list[Source]]:
    """Return the sources of each held-out set. A set without a name is called ""."""
    if data.eval_split:
        return {"": [_split(data, "data.eval_split", data.eval_split)]}
    if data.eval_path in (None, {}):
        return {}
    sets = named_sets(data) or {"": data.eval_path}
    return {
        name: find_sources(f"data.eval_path.{name}".rstrip("."), "" if value is None else value)
        for name, value in sets.items()
    }


def local_files(data: DataConfig, trains: bool = True, missing_ok: bool = False) -> list[Path]:
    """List the files that a job reads, except those of the hub, which is not asked."""
    if data.dataset and splits.is_on_hub(data.dataset):
        data = replace(data, dataset=None, eval_split=None)
    found = []
    ignored = [InputError] if missing_ok else []
    with suppress(*ignored):
        found += training_sources(data) if trains or data.eval_fraction else []
    with suppress(*ignored):
        found += [source for sources in held_out_sources(data).values() for source in sources]
    files: list[Path] = []
    for source in found:
        files += source.files
        files += [f.with_suffix(".idx") for f in source.files if f.suffix == ".bin"]
        files += [f.with_name(f"{f.name}.index") for f in source.files if f.suffix == ".ds"]
    return files


def _split(data: DataConfig, key: str, split: str | None) -> Source:
    files, options = splits.files_of(data, key, split)
    chosen = {"data.dataset": data.dataset, "data.subset": data.subset, key: split}
    name = " ".join(f"{key}={value}" for key, value in chosen.items() if value)
    return Source(name, tuple(files), named=frozenset(files), options=options)


def absolute(value: Any) -> Any:
    """Make the paths in any form of `data.path` absolute."""
    if isinstance(value, list):
        return [absolute(entry) for entry in value]
    if isinstance(value, dict) and "path" in value:
        return {**value, "path": absolute(value["path"])}
    if not isinstance(value, str) or not value:
        return value
    path = os.path.expanduser(value)
    is_glob = glob.has_magic(path) and not _literal(path)
    whole = os.path.normpath(
        os.path.join(glob.escape(os.getcwd()) if is_glob else os.getcwd(), path)
    )
    # Only its final slash tells a folder from a Megatron prefix of the same name.
    return f"{whole}/" if path.endswith(("/", ".")) and _is_prefix(whole) else whole


def find_sources(key: str, value: Any) -> list[Source]:
    if value is None:
        return [Source("data=sample")]
    entries = value if isinstance(value, list) else [value]
    if not any(isinstance(entry, dict) for entry in entries):
        return [_source(key, value, 1)]
    for entry in entries:
        if not isinstance(entry, dict) or set(entry) != {"path", "weight"}:
            raise InputError(
                f"{key} has the entry {entry}, but each entry of a mixture holds a path and a "
                f"weight and nothing else, as in {key}=[{{path:a,weight:0.7}},…]."
            )
        weight = entry["weight"]
        if type(weight) not in (int, float) or not 0 <= weight < math.inf:
            raise InputError(
                f"{key} gives {entry['path']} the weight {weight!r}. Use a number, 0 or more."
            )
    if not any(entry["weight"] for entry in entries):
        raise InputError(f"Every weight in {key} is 0. Give one source a positive weight.")
    return [_source(key, e["path"], e["weight"]) for e in entries if e["weight"]]


def _source(key: str, value: Any, weight: float) -> Source:
    paths = value if isinstance(value, list) else [value]
    if not paths or not all(isinstance(path, str) and path for path in paths):
        raise InputError(f"{key}={value!r} is not {_FORMS}.")
    files: dict[Path, None] = {}
    left_out = LeftOut()
    named: set[Path] = set()
    optional: set[Path] = set()
    for path in paths:
        pattern = os.path.expanduser(path)
        inside: set[Path] = set()
        side_files_before = len(left_out.side_files)
        try:
            listed = list(_expand(key, pattern, left_out, inside))
        except OSError as error:
            raise InputError(
                f"{key}={path}: {error.filename} cannot be read ({error.strerror}). "
                "Make it readable, or name the other files with a glob."
            ) from None
        # A Megatron index is reached through its tokens.
        found = [f.with_suffix(".bin") if f.suffix == ".idx" else f for f in listed]
        if not found and len(left_out.side_files) > side_files_before:
            raise InputError(
                f"{key}={path} gives only other tools' side files, such as "
                f"{left_out.side_files[-1]}. Name the data that they belong to."
            )
        if not found:
            raise InputError(
                f"{key}={path} holds no data file. A folder gives its files that end in "
                f"{', '.join(KINDS)}; name others with a glob, as in {key}='{path}/**/*.py'."
                if os.path.isdir(path)
                else f"{key}={path} matches no file. Give {_FORMS}."
            )
        files.update(dict.fromkeys(found))
        if os.path.isfile(_literal(pattern) or ""):
            named.update(found)
            continue
        _refuse_masks(f"{key}={path}", found)
        if not all(map(_is_table, found)):
            optional.update(filter(_is_table, inside))
    for file in files:
        if not file.is_file():
            raise InputError(f"{key}: {file} is missing or is not a regular file.")
    name = paths[0] if len(paths) == 1 else f"[{','.join(paths)}]"
    share = Fraction(str(weight))
    kept = _each_once(list(files), left_out)
    left_out.splits = [file for file in left_out.splits if file not in files]
    return Source(
        f"{key}={name}", kept, share, left_out, frozenset(named), frozenset(optional - named)
    )


def _refuse_masks(shown: str, files: list[Path]) -> None:
    if mask := next(filter(is_per_token_array, files), None):
        raise InputError(
            f"{shown} takes in {mask}, which by its name holds a mask, labels or positions, but "
            "every token of a token file is trained on. To keep a mask, write records with "
            "input_ids and loss_mask. To train on all tokens, list only the files that hold tokens."
        )


def _is_table(file: Path) -> bool:
    return KINDS.get(suffix(file)) == "table"


def _each_once(files: list[Path], left_out: LeftOut) -> tuple[Path, ...]:
    """Keep only the first of several links to one file."""
    first: dict[tuple[int, int] | Path, Path] = {}
    for file in files:
        status = file.stat()
        # Inodes are trusted only for hard links: some network file systems make them up.
        identity = (status.st_dev, status.st_ino) if status.st_nlink > 1 else file.resolve()
        if first.setdefault(identity, file) != file:
            left_out.repeats.append(file)
    return tuple(first.values())


def _literal(path: str) -> str | None:
    """Return the path if it exists, or else the token file of which it is a Megatron prefix.

    A prefix wins over a folder, since Megatron keeps its cache in a folder of that name.
    """
    if os.path.isdir(path) and _is_prefix(path):
        return f"{path}.bin"
    return next((name for name in (path, f"{path}.bin") if os.path.exists(name)), None)


def _is_prefix(path: str) -> bool:
    return os.path.isfile(f"{path}.bin") and os.path.isfile(f"{path}.idx")


def _expand(key: str, path: str, left_out: LeftOut, inside: set[Path]) -> Iterator[Path]:
    """Files that only their folder stands for are also added to `inside`."""
    literal = _literal(path)
    if literal and literal != path and os.path.isdir(path):
        left_out.folders.append(Path(path))
    for match in [Path(literal)] if literal else folders.matches(path, left_out.runs):
        if not literal and _is_of_a_run(match):
            left_out.runs.append(match)
        elif match.is_dir():
            inside.update(files := list(_in_folder(key, match, left_out)))
            yield from files
        elif is_side_file(match):
            left_out.side_files.append(match)
        else:
            yield match


def _is_of_a_run(path: Path) -> bool:
    if path.name in _RUN_FILES:
        return folders.is_run_folder(path.parent)
    return path.is_dir() and folders.is_run_folder(path)


def _in_folder(key: str, folder: Path, left_out: LeftOut) -> Iterator[Path]:
    """List a folder. If it has splits, data.path gets `train`, and data.eval_path another."""
    if splits.is_saved(folder):
        raise InputError(
            f"{key} names {folder}, which save_to_disk wrote. Give it as data.dataset, or name "
            f"its files, as in {key}='{folder}/**/data-*.arrow'."
        )
    is_run = folders.is_run_folder(folder)  # as with run.dir=. data.path=.
    files: list[Path] = []
    for file in folders.files_in(folder, left_out.runs):
        is_of_the_run = is_run and file.relative_to(folder).parts[0] in _RUN_FILES
        if file.stem.lower() in _NOT_DATA or is_of_the_run:
            continue
        if is_side_file(file):
            left_out.side_files.append(file)
        else:
            (files if suffix(file) in KINDS else left_out.unknown).append(file)
    if any(KINDS[suffix(file)] == "tokens" for file in files):
        left_out.unknown += filter(_is_table, files)
        files = [file for file in files if not _is_table(file)]
    of_file = folders.splits_of(folder, files)
    wanted = present = set(of_file.values())
    if "train" in present:
        held_out = "validation" if "validation" in present else "test"
        wanted = {"train", None} if key == "data.path" else {held_out}
    left_out.splits += [file for file, split in of_file.items() if split not in wanted]
    yield from (file for file, split in of_file.items() if split in wanted)
