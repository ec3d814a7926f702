"""Reads metrics.jsonl, which may be gigabytes long, still growing, or torn at its end."""

import json
import re
from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median, mode
from typing import Any

METRICS = "metrics.jsonl"
PARTS = (
    "forward_s",
    "backward_s",
    "recompute_s",
    "tp_s",
    "cp_s",
    "ep_s",
    "wait_s",
    "data_s",
    "reduce_s",
    "optimizer_s",
    "other_s",
)
WARMUP_STEPS = 2
_OPTIONAL_PARTS = ("cp_s", "ep_s")  # a row has them only where the mesh has those axes
NEW_PLAN = ("train/global_batch_size", "pipeline/recuts")  # when one of these changes
_SAMPLED_ROWS = 1000
_LARGEST_STEP = 2**62
_LARGEST_VALUE = 1e100  # far above any fp32, and small enough to add up
_STAGE_KEY = re.compile(r"stage/[0-9]{1,9}/[^/]+")
_SET_LOSS = re.compile(r"eval/(.+)/loss")
_COVERAGE = ("sequences", "total_sequences")
_AT_START = "start_"
# Every other name under train/ and eval/ is a metric of the run's loss.
_STANDARD = (
    *("loss", "router_loss", "grad_norm", "lr", "skipped_steps", *_COVERAGE),
    *("tokens", "document_tokens", "computed_tokens", "trained_tokens", "tokens_per_s"),
    *("global_batch_size", "critical_batch_size"),
    *("step_s", "predicted_step_s", "checkpoint_s", "mfu"),
)
# The summary has the last value of these, of the loss's metrics and of every eval/ metric, and the
# median of the rest.
_LATEST = (
    "train/loss",
    "train/grad_norm",
    "train/lr",
    "train/tokens",
    "train/skipped_steps",
    "train/critical_batch_size",
    "train/global_batch_size",
    "train/router_loss",
    "pipeline/recuts",
)

Row = dict[str, Any]


@dataclass
class Curve:
    steps: "array[int]" = field(default_factory=lambda: array("q"))
    values: "array[float]" = field(default_factory=lambda: array("d"))


@dataclass(frozen=True)
class History:
    curves: dict[str, Curve]  # over all steps, except that the stages' curves are sampled
    summary: Row  # the last losses, and medians since the latest start, batch size or re-cut
    last_step: int
    damaged_lines: tuple[int, ...] = ()  # the numbers of the lines that were left out


def parse_row(line: bytes) -> Row | None:
    """Return None for a line that is not a whole row of numbers."""
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if not isinstance(row, dict) or type(row.get("step")) is not int:
        return None
    sound = all(_is_metric(name, value) for name, value in row.items() if "/" in name)
    return row if sound and 0 <= row["step"] < _LARGEST_STEP else None


def _is_metric(name: str, value: object) -> bool:
    if name.startswith("stage/") and not _STAGE_KEY.fullmatch(name):
        return False
    return value is None or (isinstance(value, int | float) and abs(value) < _LARGEST_VALUE)


def parse_head(line: bytes) -> Row | None:
    """Parse a row without its stages' metrics, which takes a fraction of the time."""
    head, stages, _ = line.partition(b', "stage/0/')
    whole = stages and line.rstrip().endswith(b"}")
    return (parse_row(head + b"}") if whole else None) or parse_row(line)


def read_history(folder: Path, starts: list[int], held_out_from: int = 1) -> History:
    """`starts` are the steps at which the run began and resumed, each perhaps on another plan.

    The summary leaves out the evaluations before the step `held_out_from`.
    """
    if not (folder / METRICS).exists():
        return History({}, {}, 0)
    curves: dict[str, Curve] = defaultdict(Curve)
    latest: Row = {}
    sample: list[bytes] = []  # evenly spaced, for the stages' metrics, which are the bulk
    earlier: list[bytes] = []  # the same for the starts before the latest
    damaged: list[int] = []
    start = 1
    seen = 0
    stride = 1
    last_line = b""
    trained_tokens = 0
    with (folder / METRICS).open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if not (row := parse_head(line)):
                if line.strip() and line.endswith(b"\n"):  # or else it is still being written
                    damaged.append(number)
                continue
            if not row.get("train/loss") and row.get("train/grad_norm") == 0:
                _leave_out_loss(row, latest)
            replanned = any(row[k] != latest[k] for k in NEW_PLAN if k in row and k in latest)
            if not _is_skipped(row):
                trained_tokens += row.get("train/trained_tokens") or 0
            step = row["step"]
            if "eval/loss" in row:  # a held-out set may be gone since a resume
                latest = {k: v for k, v in latest.items() if not _is_of_an_evaluation(k)}
            is_current = step >= held_out_from
            latest |= row if is_current else {k: row[k] for k in row if not k.startswith("eval/")}
            last_line = line
            _extend(curves, row, stages=False)
            if step in starts or replanned:  # a median over two plans would mean nothing
                earlier += sample
                earlier = earlier[:: 1 + len(earlier) // _SAMPLED_ROWS]
                start = step
                seen = 0
                stride = 1
                sample = []
            if step >= start + WARMUP_STEPS:
                if seen % stride == 0:
                    sample.append(line)
                seen += 1
                if len(sample) > _SAMPLED_ROWS:
                    sample = sample[::2]
                    stride *= 2
    for row in filter(None, map(parse_row, earlier + (sample or [last_line]))):
        _extend(curves, row, stages=True)
    last_step = latest.get("step", 0)
    since = min(start + WARMUP_STEPS, last_step)
    summary = {
        name: latest[name] if _is_latest(name) else _typical(name, curve, since)
        for name, curve in curves.items()
        # A stage may be gone since a resume.
        if name in latest
        or (name.startswith("stage/") and curve.steps and curve.steps[-1] >= start)
    }
    if "train/trained_tokens" in curves:  # versions up to 0.2.0 did not count them
        summary["trained_tokens"] = trained_tokens
    return History(dict(curves), summary, last_step, tuple(damaged))


def parts_of(stage: Container[str]) -> list[str]:
    """Return the parts of the step, given the names of a stage's metrics."""
    return [part for part in PARTS if part in stage or part not in _OPTIONAL_PARTS]


def held_out_sets(metrics: Iterable[str]) -> list[str]:
    """Return the names of the held-out sets that have a loss among these metrics."""
    return [found[1] for name in metrics if (found := _SET_LOSS.fullmatch(name))]


def is_loss_metric(name: str) -> bool:
    """Whether a loss may have a metric of this name, which lacks train/ or eval/."""
    return not (name in _STANDARD or name.startswith(_AT_START) or "/" in name)


def loss_metrics(metrics: Iterable[str], prefix: str) -> list[str]:
    """Return the names that the run's loss has given to metrics, as they follow `prefix`."""
    names = (name.removeprefix(prefix) for name in metrics if name.startswith(prefix))
    return list(filter(is_loss_metric, names))


def at_start(metric: str) -> str:
    """Return the name of a held-out metric that was measured before step 1."""
    group, _, name = metric.rpartition("/")
    return metric if name in _COVERAGE else f"{group}/{_AT_START}{name}"


def _leave_out_loss(row: Row, latest: Row) -> None:
    """A step with no trained token has no loss, for which versions up to 0.2.0 logged a 0."""
    if latest.get("train/loss") is None:
        row["train/loss"] = None
    else:
        row.pop("train/loss", None)


def _is_skipped(row: Row) -> bool:
    """A step whose loss or gradient was not finite has trained on nothing."""
    return None in (row.get("train/loss", 0), row.get("train/grad_norm", 0))


def _is_of_an_evaluation(name: str) -> bool:
    """Whether each evaluation measures it anew, unlike the values from before step 1."""
    return name.startswith("eval/") and not name.rpartition("/")[2].startswith(_AT_START)


def _is_latest(name: str) -> bool:
    return name in _LATEST or name.startswith("eval/") or bool(loss_metrics([name], "train/"))


def _extend(curves: dict[str, Curve], row: Row, stages: bool) -> None:
    for name, value in row.items():
        if "/" in name and name.startswith("stage/") == stages:
            curve = curves[name]
            if value is not None:
                curve.steps.append(row["step"])
                curve.values.append(value)


def _typical(name: str, curve: Curve, since: int) -> float | None:
    if not (values := curve.values[bisect_left(curve.steps, since) :] or curve.values):
        return None
    if name.startswith("pipeline/slowest_"):
        return int(mode(values))
    return max(values) if "/peak_" in name or "/reserved_" in name else median(values)
