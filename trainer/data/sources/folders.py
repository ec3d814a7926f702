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
_PAGES = {".md", ".rst"}
_TEXT = {".txt", ".text"}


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
    found = []
    rest = parts[at + 1 :]
    for root in glob.glob(str(Path(*parts[:at]))):
        if not rest:
            found += [Path(root)]
        for folder, _ in _walk(Path(root), runs) if rest else ():
            found += matches(str(Path(glob.escape(str(folder)), *rest)), runs)
    return sorted(found, key=str)


def _walk(root: Path, runs: list[Path]) -> Iterator[tuple[Path, list[str]]]:
    """Yield each real folder once, with its files. Links come last, so real paths win."""
    seen: set[Path] = set()
    above = set(root.resolve().parents)
    links = [root]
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


def splits_of(folder: Path, files: list[Path]) -> dict[Path, str | None]:
    """Return the split of each file, or None. A word such as `dev` names a split only where the
    same name with `train` in its place lies beside it, and the other way round."""
    marks = {file: list(_marks(file.relative_to(folder))) for file in files}
    found = {mark for own in marks.values() for mark in own}
    trained = {place for place, split in found if split == "train"}
    paired = {place for place, split in found if split != "train" and place in trained}
    return {
        file: next((split for place, split in own if place in paired), None)
        for file, own in marks.items()
    }


def split_in_name(file: Path) -> str | None:
    return next((split for _, split in _marks(Path(file.name))), None)


def _marks(relative: Path) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yield each split that a path names, with the parts of the path that its siblings share."""
    parts = [part.lower() for part in relative.parts]
    endings = set(Path(parts[-1]).suffixes)
    for depth, part in enumerate(parts):
        is_file = depth == len(parts) - 1
        for word in re.finditer("[a-z]+", part):
            split = next((split for split, names in _SPLITS.items() if word[0] in names), None)
            # Manuals have pages and chapters on training, evaluation and development.
            if split is None or (endings & _PAGES and (is_file or word[0] not in _SPLITS)):
                continue
            # The shards of records differ after the split's name, by their count and a digest.
            is_shard = is_file and not endings & _TEXT
            rest = "" if is_shard else re.sub(r"\d+", "", part[word.end() :])
            yield (*parts[:depth], part[: word.start()], rest), split
