"""Rank 0's end of W&B. W&B runs in a child process, where nothing it does can hold up a step."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from trainer import console
from trainer.config.schema import WandbConfig

# How long the end of a run waits for W&B. A failure must be quick, and so must a pre-emption.
_PATIENCE_S = {"completed": 45.0, "stopped": 8.0, "failed": 3.0}
STOP_REQUEST = "\0"  # the child says this when "Stop run" is pressed in W&B


class WandbLink:
    def __init__(self, config: WandbConfig, folder: Path, resumed: bool) -> None:
        self.stop_requested = False
        self._log = folder / "logs" / "wandb.log"
        self._child: subprocess.Popen[bytes] | None = None
        mode = os.environ.get("WANDB_MODE", "auto") if config.mode == "auto" else config.mode
        if mode == "disabled":
            return
        job = json.dumps({**asdict(config), "mode": mode, "resumed": resumed})
        try:
            self._log.parent.mkdir(exist_ok=True)
            with self._log.open("ab") as log:
                # -P: the user's own trainer.py or wandb/ must not shadow the packages.
                self._child = subprocess.Popen(
                    [sys.executable, "-P", "-m", "trainer.tracking.wandb_follower", folder, job],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    bufsize=0,
                )
        except OSError as error:
            console.say(f"Warning: W&B could not start: {error}. Training goes on without it.")
            return
        assert self._child.stdout
        os.set_blocking(self._child.stdout.fileno(), False)

    def relay(self) -> None:
        """Show what the child has to say, without waiting for it."""
        if not (child := self._child):
            return
        assert child.stdin and child.stdout
        ended = child.poll() is not None
        said = (child.stdout.read(1 << 16) or b"").decode(errors="replace")
        self.stop_requested |= STOP_REQUEST in said
        if message := said.replace(STOP_REQUEST, "").rstrip():
            console.say(message)
        if ended:
            self._child = None
            child.stdin.close()
            child.stdout.close()
            if child.returncode:
                console.say(f"Warning: W&B broke off; see {self._log}. metrics.jsonl is whole.")

    def close(self, status: str) -> None:
        if not (child := self._child):
            return
        assert child.stdin
        try:
            with suppress(BrokenPipeError, subprocess.TimeoutExpired):
                child.stdin.write(b".")
                child.wait(_PATIENCE_S[status])
        finally:
            child.kill()
            child.wait()
        self.relay()
