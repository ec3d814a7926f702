"""The run folder's records: their names, and how they are written and read."""

import json
import os
from pathlib import Path
from typing import Any, TypeVar

from trainer.errors import InputError

FORMAT = 1
CONFIG = "resolved.yaml"
PLAN = "plan.json"
RUNNING = "running.json"  # stands in for the summary until the run ends
SUMMARY = "summary.json"
TRACE = "trace.json"
RECUTS = "recuts.json"
REPORT = "report.html"
SWEEP = "sweep.json"

Json = dict[str, Any]
T = TypeVar("T")


def as_json(record: object) -> Any:
    """Return dataclasses as a reader of their JSON gets them: the fields by name, in order."""
    return json.loads(json.dumps(record, default=vars))


def parse(kind: type[T], stored: Any) -> T:
    """Undo `as_json`. Unknown names are ignored, and a ValueError names the first wrong value."""
    from pydantic import TypeAdapter, ValidationError  # only now, since it is slow to start

    try:
        return TypeAdapter(kind).validate_python(stored)
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def write_text(path: Path, text: str) -> None:
    """Write atomically: a reader sees the old file or the new one, never a part."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_text(text, encoding="utf-8", errors="replace", newline="")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Json, indent: int | None = 2) -> None:
    write_text(path, json.dumps({"format": FORMAT, **value}, indent=indent, allow_nan=False) + "\n")


def read_json(path: Path) -> Json | None:
    """Read a record and check its format. Return None if there is no such file."""
    try:
        value = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path}: {error}. Restore the file, or delete it.") from None
    if not isinstance(value, dict) or not isinstance(value.get("format"), int):
        raise InputError(f"{path} has no format number, so Stagewise did not write it.")
    if value["format"] > FORMAT:
        raise InputError(
            f"{path} has format {value['format']}, and this version reads up to {FORMAT}. "
            "Upgrade Stagewise."
        )
    return value
