"""A run's `checkpoints` folder, in which `step-N` only ever names a complete checkpoint."""

import errno
import itertools
import os
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from trainer.checkpoint.manifest import MANIFEST, Checkpoint, Damaged, open_checkpoint
from trainer.config.schema import Config
from trainer.errors import InputError

_STEP = re.compile(r"step-(\d+)")
_SCRATCH = ".partial-"
_DIVERGED = "diverged"  # an empty file in a checkpoint whose weights are not to be trusted
EARLIER_BEST = "earlier-best"  # an empty file in one that was the best on other held-out data


def checkpoints_folder(config: Config) -> Path:
    assert config.run.dir, "run.dir is not resolved yet"
    return Path(config.run.dir) / "checkpoints"


def scratch(root: Path, name: str) -> Path:
    """A temporary folder, which nothing resumes from and which the next start deletes."""
    return root / f"{_SCRATCH}{name}"


def clear_scratch(root: Path) -> None:
    for leftover in root.glob(f"{_SCRATCH}*"):
        shutil.rmtree(leftover, ignore_errors=True)


def steps(root: Path) -> list[Path]:
    """The checkpoints in a folder, the newest first."""
    try:
        names = os.listdir(root)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise InputError(f"{root} cannot be read: {error.strerror}.") from None
    found = [(int(match[1]), name) for name in names if (match := _STEP.fullmatch(name))]
    return [root / name for _, name in sorted(found, reverse=True)]


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


def candidates(path: str | Path, shown: str) -> list[Path]:
    """List the checkpoints at the path of a checkpoint, a run or a run's `checkpoints` folder."""
    folder = Path(path).expanduser().absolute()
    if found := steps(folder / "checkpoints") or steps(folder):
        return found
    if (folder / MANIFEST).exists() or (_STEP.fullmatch(folder.name) and folder.is_dir()):
        return [folder]
    if (folder / "config.json").exists():
        raise InputError(
            f"{shown} is a Hugging Face model, not a checkpoint. "
            f"To train it, use model.pretrained={folder}."
        )
    problem = "holds no checkpoint" if folder.exists() else "does not exist"
    raise InputError(f"{shown} {problem}. Give a run folder, or one of its checkpoints/step-N.")


def first_sound(
    folders: Sequence[Path], read: Callable[[Path], Checkpoint] = open_checkpoint
) -> tuple[Checkpoint, list[Damaged]]:
    """The first checkpoint that `read` accepts, and what is wrong with those passed over."""
    damaged: list[Damaged] = []
    for folder in folders:
        try:
            return read(folder), damaged
        except Damaged as damage:
            damaged.append(damage)
    advice = "Restore a sound checkpoint or name another one. To start over, use another run.dir."
    raise InputError("\n".join([*map(str, damaged), advice]))


def mark_diverged(root: Path, sound_step: int) -> None:
    """Mark the checkpoints after `sound_step`, and take the mark from all others."""
    for folder in steps(root):
        if step_of(folder) > sound_step:
            (folder / _DIVERGED).touch()
        else:
            (folder / _DIVERGED).unlink(missing_ok=True)


def is_diverged(folder: Path) -> bool:
    return (folder / _DIVERGED).exists()


def divergence_notice(folder: Path) -> str:
    return f"The checkpoint {folder} was saved as the run diverged, so its weights may be broken."


def undiverged(path: str | Path, shown: str) -> tuple[list[Path], list[str]]:
    """The candidates that may be used, and notices about those of a diverged run.

    A diverged checkpoint is used only if the user names its own `step-N` folder.
    """
    found = candidates(path, shown)
    notices = [divergence_notice(folder) for folder in found if is_diverged(folder)]
    if found == [Path(path).expanduser().absolute()]:
        return found, notices
    if usable := [folder for folder in found if not is_diverged(folder)]:
        return usable, notices
    raise InputError(
        f"{shown} holds only checkpoints that were saved as the run diverged. Train again in "
        f"another run.dir, with a lower optim.lr. To use one all the same, name it: {found[0]}"
    )


def offered(
    path: Path, read: Callable[[Path], Checkpoint] = open_checkpoint
) -> tuple[Checkpoint, list[str]]:
    """The last sound checkpoint at a path that the user gave, and notices about skipped ones."""
    folders, notices = undiverged(path, str(path))
    stored, damaged = first_sound(folders, read)
    return stored, [*notices, *map(str, damaged)]


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some mounts cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def publish(partial: Path, final: Path) -> None:
    """Give a finished folder or file its name, durably and in one move."""
    sync(partial)
    partial.rename(final)
    sync(final.parent)


def set_aside(folder: Path, reason: str = "damaged") -> Path:
    """Keep a checkpoint under a name that nothing prunes or resumes, and that frees its step."""
    names = (f"{reason}-{folder.name}{f'.{n}' if n else ''}" for n in itertools.count())
    return folder.rename(next(p for name in names if not (p := folder.with_name(name)).exists()))
