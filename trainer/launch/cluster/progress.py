"""How fast a live run is, as its first host's agent reads it from the run's folder."""

import os
from contextlib import suppress
from pathlib import Path
from statistics import median

from trainer.errors import InputError
from trainer.launch.wire import Message
from trainer.runs.files import RUNNING, read_json
from trainer.runs.history import METRICS, WARMUP_STEPS, parse_head

_TAIL_BYTES = 1 << 18
_ROWS = 20


class ProgressReader:
    """Make it before the job starts, so that it can tell this start's records from the last's."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._earlier = self._written_at()

    def read(self) -> Message | None:
        """Return None until the job trains, and no pace until it has warmed up."""
        with suppress(OSError, InputError):
            if self._written_at() != self._earlier and (state := read_json(self._folder / RUNNING)):
                return self._progress(state["planned_steps"], max(state["starts"], default=1))
        return None

    def _written_at(self) -> int | None:
        with suppress(OSError):
            return (self._folder / RUNNING).stat().st_mtime_ns
        return None

    def _progress(self, last_step: int, first_step: int) -> Message:
        with (self._folder / METRICS).open("rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
            rows = filter(None, map(parse_head, file.readlines()[-_ROWS:]))
        warm = [row for row in rows if row["step"] >= first_step + WARMUP_STEPS]
        if not warm:
            return {"steps_left": last_step - first_step + 1}
        return {
            "steps_left": last_step - warm[-1]["step"],
            "step_s": median(row["train/step_s"] for row in warm),
            "tokens_per_s": median(row["train/tokens_per_s"] for row in warm),
        }
