"""Runs the parts' commands offline, with their output in the log and a deadline over them."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TextIO

ROOT = Path(__file__).parents[2]
_DYING_S = 5.0


class Failed(Exception):
    """Its message says what a part found wrong."""


class Runner:
    def __init__(self, scratch: Path, log: TextIO, reduced: bool, site: Path) -> None:
        self.scratch, self.log, self.reduced = scratch, log, reduced
        self.deadline = float("inf")
        first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
        path = [str(ROOT), str(site), os.environ.get("PYTHONPATH")]
        self._environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
            "PYTHONUNBUFFERED": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "CUDA_VISIBLE_DEVICES": "" if reduced else first_gpu,
            "STAGEWISE_CACHE": str(scratch / "cache"),
            "HF_HUB_OFFLINE": "1",
            "WANDB_MODE": "disabled",
        }

    def python(self, *arguments: str, kill_when: Callable[[], bool] = lambda: False) -> None:
        """Raises Failed unless it exits with 0, or is killed because `kill_when` held."""
        self.log.write(f"$ python {shlex.join(arguments)}\n")
        start = self.log.tell()
        process = subprocess.Popen(
            [sys.executable, "-P", *arguments],
            cwd=self.scratch,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=self.log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            while process.poll() is None:
                if kill_when():
                    return
                if time.monotonic() > self.deadline:
                    raise Failed(f"It ran out of time. It last wrote: {self._last_lines(start)}")
                time.sleep(0.02)
        finally:
            _kill_group(process)
        if process.returncode:
            raise Failed(f"Exit status {process.returncode}: {self._last_lines(start)}")

    def stagewise(
        self, name: str, *words: str, kill_when: Callable[[], bool] = lambda: False
    ) -> None:
        """With the run folder `name`. After a failure, the ranks' logs are added to ours."""
        folder = self.scratch / name
        hardware = "hardware=cpu" if self.reduced else "hardware.device=cuda"
        common = (hardware, "wandb.mode=disabled", f"run.dir={name}")
        try:
            self.python("-m", "trainer", *words, *common, kill_when=kill_when)
        except Failed:
            for log in sorted(folder.rglob("rank-*.log")):
                self.log.write(f"--- {log.name}\n{log.read_text(errors='replace')}")
            raise

    def _last_lines(self, start: int) -> str:
        with open(self.log.name, errors="replace") as log:
            log.seek(start)
            return " ".join(log.read().strip().splitlines()[-2:]) or "nothing"


def _kill_group(process: subprocess.Popen[bytes]) -> None:
    """Waits for all of them to go, because they hold the GPU's memory and the run's lock."""
    deadline = time.monotonic() + _DYING_S
    with contextlib.suppress(ProcessLookupError):
        while time.monotonic() < deadline:
            os.killpg(process.pid, signal.SIGKILL)
            process.poll()
            time.sleep(0.05)
