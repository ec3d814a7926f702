"""Whole training runs for benchmarks: fresh ranks each time, with the imports paid once."""

import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from trainer.cli import main
from trainer.runs.run import Run, read_run


@contextmanager
def _output_to(file: IO[str]) -> Iterator[None]:
    sys.stdout.flush()
    terminal = os.dup(1)
    os.dup2(file.fileno(), 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(terminal, 1)
        os.close(terminal)


def stagewise(arguments: Sequence[str], output: IO[str]) -> None:
    """Run a command, and exit if it fails."""
    with _output_to(output):
        status = main(list(arguments))
    if status:
        raise SystemExit(f"Exit status {status} from: stagewise {' '.join(arguments)}")


def train(overrides: Sequence[str]) -> Run:
    """The run's summary and plan. Its folder is gone afterwards."""
    with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as nowhere:
        quiet = [f"run.dir={folder}", "wandb.mode=disabled", "checkpoint.enabled=false"]
        stagewise([*overrides, *quiet], nowhere)
        return read_run(Path(folder))


def emulated(layers: int, layer_ms: float) -> list[str]:
    """Equal layers whose F, I and W each take `layer_ms`, cut evenly."""
    times = [f"model.{name}_ms={layer_ms:g}" for name in ("forward", "input_grad", "weight_grad")]
    return ["model=emulated", f"model.layers={layers}", *times, "partition=uniform"]
