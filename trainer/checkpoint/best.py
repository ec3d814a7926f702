"""The held-out losses of a run's checkpoints, by which `checkpoint.keep_best` chooses.

The best checkpoint is the one with the lowest loss among those that exist. A loss can therefore be
recorded while its checkpoint is still being written: if that save never ends, the earlier best is
still the best.
"""

from pathlib import Path

from trainer.checkpoint import folder
from trainer.errors import InputError
from trainer.runs.files import read_json, write_json

BEST = "best.json"


def _read(root: Path) -> tuple[str | None, dict[str, float]]:
    """Return what identifies the held-out data, and the loss on it by checkpoint name."""
    if (stored := read_json(root / BEST)) is None:
        return None, {}
    try:
        return stored["held_out"], {name: float(loss) for name, loss in stored["losses"].items()}
    except (KeyError, TypeError, ValueError, AttributeError):
        raise InputError(
            f"{root / BEST} does not list the checkpoints' losses. Restore the file, or delete it."
        ) from None


def _write(root: Path, held_out: str, losses: dict[str, float]) -> None:
    draft = root / f".{BEST}"
    write_json(draft, {"held_out": held_out, "losses": losses})
    folder.publish(draft, root / BEST)


def _existing(root: Path, losses: dict[str, float]) -> dict[str, float]:
    return {name: loss for name, loss in losses.items() if (root / name).is_dir()}


def record(root: Path, step: int, loss: float, held_out: str) -> Path | None:
    """Add a loss. Earlier ones on other data are dropped, and their best is marked and returned."""
    earlier, losses = _read(root)
    changed = earlier not in (None, held_out)
    if former := next(iter(ranked(root)), None) if changed else None:
        (former / folder.EARLIER_BEST).touch()
    _write(root, held_out, ({} if changed else _existing(root, losses)) | {f"step-{step}": loss})
    return former


def forget_missing(root: Path) -> None:
    """A step that is trained again must not inherit the loss of a checkpoint that was lost."""
    held_out, losses = _read(root)
    if held_out is not None and (existing := _existing(root, losses)) != losses:
        _write(root, held_out, existing)


def ranked(root: Path) -> dict[Path, float]:
    """The evaluated checkpoints that are not marked as diverged, with the lowest loss first."""
    losses = _read(root)[1]
    found = [path for path in reversed(folder.steps(root)) if path.name in losses]
    found.sort(key=lambda path: losses[path.name])
    return {path: losses[path.name] for path in found if not folder.is_diverged(path)}


def best_candidates(path: Path) -> dict[Path, float]:
    """Rank the checkpoints of the run that `stagewise export --best` was given."""
    newest = folder.candidates(path, str(path))[0]
    if newest == path.expanduser().absolute():
        raise InputError(
            f"--best chooses among a run's checkpoints, but {path} is one checkpoint. "
            "Give the run's folder, or leave --best out."
        )
    if found := ranked(newest.parent):
        return found
    raise InputError(
        f"{path} has no best checkpoint, because no sound one was evaluated with "
        "checkpoint.keep_best=true. Leave --best out to export the newest."
    )
