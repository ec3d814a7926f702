"""Lists the files in a folder or a glob, and tells the splits of a data set apart."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

_SPLITS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev", "eval", "evaluation"),
    "test": ("test", "testing"),
}


def is_run_folder(folder: Path) -> bool:
    """Or a sweep's. A run that failed at its start has only its lock and logs."""
    marks = (("resolved.yaml",), ("multirun.yaml",), (".lock", "logs"))
    return any(all((folder / name).exists() for name in names) for names in marks)


def files_in(folder: Path, runs: list[Path]) -> list[Path]:
    """All files below it, sorted, but for hidden ones. Run folders go to `runs` instead."""
    found = [inner / name for inner, names in _walk(folder, runs) for name in names]
    return sorted(found, key=str)


def matches(pattern: str, runs: list[Path]) -> list[Path]:
    """What a glob stands for. `glob` itself follows links in circles where it meets **."""
    parts = Path(pattern).parts
    if "**" not in parts:
        return [Path(match) for match in sorted(glob.glob(pattern))]
    at = parts.index("**")
    found, rest = [], parts[at + 1 :]
    for root in glob.glob(str(Path(*parts[:at]))):
        if not rest:
            found += [Path(root)]
        for folder, _ in _walk(Path(root), runs) if rest else ():
            found += matches(str(Path(glob.escape(str(folder)), *rest)), runs)
    return sorted(found, key=str)


def _walk(root: Path, runs: list[Path]) -> Iterator[tuple[Path, list[str]]]:
    """Each real folder once, with its files. Links come last, so that real paths are preferred."""
    seen: set[Path] = set()
    above, links = set(root.resolve().parents), [root]
    for start in links:
        for folder, folders, names in os.walk(start, onerror=_raise):
            here = Path(folder)
            inner = sorted(name for name in folders if not name.startswith("."))
            folders.clear()
            if (real := here.resolve()) in seen or real in above:
                continue
            seen.add(real)
            if here != root and is_run_folder(here):
                runs.append(here)
                continue
            folders += [name for name in inner if not (here / name).is_symlink()]
            links += [here / name for name in inner if (here / name).is_symlink()]
            yield here, [name for name in names if not name.startswith(".")]


def _raise(error: OSError) -> None:
    """A folder that cannot be listed may hold data. The one at the top of a disk never does."""
    if not isinstance(error, NotADirectoryError) and Path(error.filename).name != "lost+found":
        raise error


def split_of(relative: Path) -> str | None:
    """The split that a path names, as in train-00000.parquet, test/a.jsonl or wiki.valid.txt."""
    for part in relative.parts:
        words = re.findall("[a-z]+", part.lower())
        for split, names in _SPLITS.items():
            if any(word in names for word in words):
                return split
    return None
