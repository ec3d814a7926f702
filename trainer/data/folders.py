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
    """Recognize a run's or a sweep's folder. A run that failed early has only a lock and logs."""
    marks = (("resolved.yaml",), ("multirun.yaml",), (".lock", "logs"))
    return any(all((folder / name).exists() for name in names) for names in marks)


def files_in(folder: Path, runs: list[Path]) -> list[Path]:
    """List all files below a folder except hidden ones. Run folders are added to `runs`."""
    found = [inner / name for inner, names in _walk(folder, runs) for name in names]
    return sorted(found, key=str)


def matches(pattern: str, runs: list[Path]) -> list[Path]:
    """Expand a glob. With **, the `glob` module would follow links in circles."""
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
    """Yield each real folder once, with its files. Links come last, so real paths win."""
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
    """An unreadable folder may hold data and is an error, unless it is a disk's lost+found."""
    if not isinstance(error, NotADirectoryError) and Path(error.filename).name != "lost+found":
        raise error


def split_of(relative: Path) -> str | None:
    """Return the split that a path names, as in train-00000.parquet or test/a.jsonl."""
    for part in relative.parts:
        words = re.findall("[a-z]+", part.lower())
        for split, names in _SPLITS.items():
            if any(word in names for word in words):
                return split
    return None
