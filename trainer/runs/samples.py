"""The answers of `train.samples`: a file for each evaluation, as `samples/step-N.json`."""

import re
from contextlib import suppress
from pathlib import Path

from trainer.errors import InputError
from trainer.runs.files import Json, read_json, write_json

_FOLDER = "samples"
_NAME = re.compile(r"step-(0|[1-9][0-9]*)\.json")


def _path(folder: Path, step: int) -> Path:
    return folder / _FOLDER / f"step-{step}.json"


def sampled_steps(folder: Path) -> list[int]:
    names = (_NAME.fullmatch(path.name) for path in folder.glob(f"{_FOLDER}/step-*.json"))
    return sorted(int(name[1]) for name in names if name)


def write_samples(folder: Path, step: int, samples: list[Json]) -> None:
    (folder / _FOLDER).mkdir(exist_ok=True)
    write_json(_path(folder, step), {"step": step, "samples": samples}, indent=None)


def read_samples(folder: Path, step: int) -> list[Json]:
    """A host's crash can empty the file, and that must not cost the run its report."""
    with suppress(InputError):
        return list((read_json(_path(folder, step)) or {}).get("samples", ()))
    return []


def forget_samples(folder: Path, first_step: int) -> None:
    """Delete those of the steps that a start takes again. Step 0's go with those of step 1.

    A file that holds no samples is not Stagewise's, and stays.
    """
    for step in sampled_steps(folder):
        if max(step, 1) >= first_step and read_samples(folder, step):
            _path(folder, step).unlink(missing_ok=True)
