"""Reads a run from its folder, whether it has ended or not."""

from dataclasses import dataclass
from pathlib import Path

from trainer.errors import InputError
from trainer.runs.files import FORMAT, PLAN, RUNNING, SUMMARY, Json, read_json
from trainer.runs.history import History, read_history

_STATE = (
    *("name", "status", "cause", "diverged", "emulated", "planned_steps", "starts"),
    *("data", "data_from_step", "findings", "measured", "recuts", "expert_load"),
)


@dataclass(frozen=True)
class Run:
    folder: Path
    summary: Json  # what summary.json holds, or would hold if the run ended now
    plan: Json | None  # None where the run failed before it had one
    history: History

    @property
    def stages(self) -> list[Json]:
        """Each stage's summary values, by their names after `stage/N/`."""
        stages: dict[int, Json] = {}
        for key, value in self.summary.items():
            if key.startswith("stage/"):
                _, stage, name = key.split("/")
                stages.setdefault(int(stage), {})[name] = value
        return [stages[n] for n in sorted(stages)]


def read_state(folder: Path) -> Json:
    """The part of the summary that does not come from the metrics."""
    stored = read_json(folder / RUNNING) or read_json(folder / SUMMARY) or {}
    state = {key: stored[key] for key in _STATE if key in stored}
    if state.get("status") == "completed" and state.get("diverged"):  # as version 0.2.0 wrote it
        state.update(status="failed", cause="The run has diverged.")
    return state


def read_run(folder: Path, **changes: str | None) -> Run:
    blank = {"name": folder.resolve().name, "status": "running", "cause": None, "emulated": False}
    state = {"starts": [1], "findings": [], "measured": {}, **read_state(folder), **changes}
    history = read_history(folder, state["starts"], _held_out_from(state))
    results = {"steps": history.last_step, **history.summary}
    if not history.last_step:  # a folder is often passed on without its long metrics.jsonl
        results |= read_json(folder / SUMMARY) or {}
    summary = {"format": FORMAT, **blank, **results, **state}
    return Run(folder, summary, read_json(folder / PLAN), history)


def _held_out_from(state: Json) -> int:
    """The first step whose evaluation still speaks of the run's present data."""
    sources = state.get("data")
    if sources and not any(source["held_out"] for source in sources):
        return max(state["starts"], default=1)
    return state.get("data_from_step", 1)


def read_summary(folder: Path) -> Json | None:
    """Return None until the run has ended."""
    return read_json(folder / SUMMARY)


def has_completed(folder: Path) -> bool:
    summary = _readable_summary(folder)
    return summary.get("status") == "completed" and not summary.get("diverged")


def ended_diverged(folder: Path) -> bool:
    """Whether the run took all its steps and diverged, as it would on another try."""
    summary = _readable_summary(folder)
    return bool(summary.get("diverged")) and summary.get("steps") == summary.get("planned_steps")


def _readable_summary(folder: Path) -> Json:
    try:
        return read_summary(folder) or {}
    except InputError:  # a host's crash can empty the summary
        return {}
