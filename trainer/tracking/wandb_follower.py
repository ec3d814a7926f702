"""The process that follows a run folder into W&B.

A byte on standard input means that the run has ended. The end of input means that rank 0 is gone.
What goes to standard output is shown to the user.
"""

import fcntl
import json
import os
import shlex
import shutil
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from trainer import console
from trainer.console.wording import recut, topic
from trainer.errors import InputError
from trainer.runs.files import CONFIG, PLAN, Json, read_json, write_json
from trainer.runs.history import METRICS, parse_head, parse_row
from trainer.runs.run import read_run, read_state
from trainer.runs.rundir import Anchor
from trainer.tracking.wandb_link import STOP_REQUEST

_POLL_S = 1.0
_ORPHAN_S = 4.0
_NETWORK_S = 20.0
_FIRST_PANELS_S = 20.0
_LONGEST_PANEL_PAUSE_S = 3600.0
_EXIT_CODES = {"completed": 0, "stopped": 255}  # W&B shows 255 as "killed"


class Follower:
    def __init__(self, folder: Path, job: Json) -> None:
        self._anchor = Anchor(folder)
        self._job = job
        self._first_folder = folder
        stored = folder / CONFIG
        self._config = yaml.safe_load(stored.read_bytes()) if stored.exists() else None
        # The ledger holds the W&B run's id, the last step and the findings that earlier sessions
        # sent, and the offline session under way. Until the run completes it also holds the config.
        ledger: Json = {}
        with suppress(InputError):
            ledger = read_json(self._ledger_path) or {}
        restarted = self._config and ledger.get("config") == self._config  # with no checkpoint yet
        self._ledger = {"step": 0, "alerted": [], **(ledger if job["resumed"] or restarted else {})}
        self._run = self._start()
        self._run.define_metric("*", step_metric="step")
        # W&B cannot take steps back, so those that a resume repeats are not sent again.
        self._step = self._ledger["step"] if self._run.offline else self._run.step - 1
        self._step_open = False

    @property
    def _folder(self) -> Path:
        return self._anchor.path

    @property
    def _ledger_path(self) -> Path:
        return self._folder / "wandb" / "stagewise.json"

    def follow(self, ended: threading.Event) -> None:
        pause_s = _FIRST_PANELS_S
        panels_due = time.monotonic() + pause_s
        with (self._folder / METRICS).open("rb") as lines:
            while True:
                last_round = ended.is_set()
                while (line := lines.readline()).endswith(b"\n"):
                    # Its start may have been read before the evaluation was added to it.
                    self._send(os.pread(lines.fileno(), len(line), lines.tell() - len(line)))
                lines.seek(-len(line), os.SEEK_CUR)
                self._alert()
                if last_round:
                    return self._finish()
                if self._step_open and time.monotonic() >= panels_due:
                    self._send_panels()
                    pause_s = min(3 * pause_s, _LONGEST_PANEL_PAUSE_S)
                    panels_due = time.monotonic() + pause_s
                ended.wait(_POLL_S)

    def _start(self) -> Any:
        import wandb

        why = ""
        if self._job["mode"] not in ("offline", "dryrun"):
            try:
                if wandb.login(prompt=False, verify=False):
                    run = self._init("online")
                    _say(f"W&B: {run.url}")
                    return run
                why = ", as there is no login"
            except (wandb.Error, TimeoutError):
                why = ", as it could not connect (see logs/wandb.log)"
                traceback.print_exc()
                wandb.teardown()
        if torn := self._ledger.get("unfinished"):  # killed midway: its steps are sent again
            shutil.rmtree(self._folder / "wandb" / Path(torn).name, ignore_errors=True)
        run = self._init("offline")
        sessions = shlex.quote(str(self._folder / "wandb")) + f"/offline-run-*-{run.id}"
        _say(f"W&B is offline{why}. To upload this run: wandb sync {sessions}")
        return run

    def _init(self, mode: Any) -> Any:
        import wandb

        job = self._job
        state = read_state(self._folder)
        probes = ("x_disable_meta", "x_disable_stats", "x_disable_machine_info")
        settings: Json = dict.fromkeys(probes, True) if mode == "offline" else {}
        tags = job["tags"] + ["emulated"] * state["emulated"]
        run = wandb.init(
            mode=mode,
            dir=self._folder,
            id=self._ledger.get("id"),
            resume="allow",
            name=state["name"],
            project=job["project"],
            entity=job["entity"],
            group=job["group"],
            tags=tags or None,
            # A sweep's parameters replace config entries of the same name, so ours are nested.
            config={"resolved": self._config, "plan": read_json(self._folder / PLAN)},
            allow_val_change=True,
            settings=wandb.Settings(
                console="off",
                init_timeout=_NETWORK_S,
                finish_timeout=_NETWORK_S,
                stop_fn=lambda: _say(f"{STOP_REQUEST}W&B has asked the run to stop."),
                **settings,
            ),
        )
        self._ledger.update(id=run.id, config=self._config)  # a sweep agent's id overrides ours
        if run.offline:
            self._ledger["unfinished"] = Path(run.dir).parent.name
        write_json(self._ledger_path, self._ledger)
        return run

    def _send(self, line: bytes) -> None:
        head = parse_head(line)
        if head and head["step"] > self._step and (row := parse_row(line)):
            self._step = row["step"]
            self._step_open = True
            # Left open, so that panels can join this step and never use up the next one's number.
            self._run.log({k: v for k, v in row.items() if v is not None}, step=self._step)

    def _alert(self) -> None:
        state = read_state(self._folder)
        alerts = [(topic(finding), finding["message"], "WARN") for finding in state["findings"]]
        for number, each in enumerate(state.get("recuts", ()), 1):
            if each["measured_gain"] is not None:
                alerts.append((f"Re-cut {number}", recut(each), "INFO"))
        for title, text, level in alerts:
            if title not in self._ledger["alerted"]:
                self._ledger["alerted"].append(title)
                self._run.alert(title, text, level)

    def _send_panels(self) -> Json:
        from trainer.tracking.wandb_panels import panels

        run = read_run(self._folder)
        # Panels are files, for which W&B would make a renamed folder again under its old name.
        if self._step_open and self._folder == self._first_folder:
            try:
                self._run.log(panels(run), step=self._step)
            except Exception:  # a table asks the server at once; metrics must outlive its failure
                traceback.print_exc()
        return run.summary

    def _finish(self) -> None:
        import wandb

        summary = self._send_panels()
        if self._step_open:  # otherwise the last row would overwrite the medians of the summary
            self._run.log({}, step=self._step, commit=True)
        status = summary["status"].replace("running", "failed")
        metrics = {name: value for name, value in summary.items() if "/" in name}
        if status == "failed" and summary.get("diverged"):  # a sweep would rank it by any of them
            metrics = dict.fromkeys(metrics)
        kinds = ", ".join(finding["kind"] for finding in summary["findings"])
        self._run.summary.update({**metrics, "status": status, "findings": kinds})
        if self._run.offline:
            self._ledger.pop("unfinished")
        if status == "completed":
            self._ledger.pop("config")
        self._run.finish(_EXIT_CODES.get(status, 1))
        write_json(self._ledger_path, {**self._ledger, "step": self._step})
        wandb.teardown()


def _say(message: str) -> None:
    with suppress(BrokenPipeError):
        os.write(1, os.fsencode(message + "\n"))


def _watch_rank_zero(ended: threading.Event) -> None:
    while os.read(0, 1):
        ended.set()
    ended.set()
    time.sleep(_ORPHAN_S)
    os._exit(1)


def main(folder: Path, job: Json) -> None:
    console.guard_streams()
    for sent_to_the_whole_job in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(sent_to_the_whole_job, signal.SIG_IGN)
    os.nice(5)  # behind the ranks, but not so far that a busy host starves it
    ended = threading.Event()
    threading.Thread(target=_watch_rank_zero, args=(ended,), daemon=True).start()
    home = folder / "wandb"
    home.mkdir(exist_ok=True)
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ.update(WANDB_DATA_DIR=str(home / "data"), WANDB_CACHE_DIR=str(home / "cache"))
    if job["mode"] != "auto":
        os.environ["WANDB_MODE"] = job["mode"]
    sys.modules["pandas"] = None  # type: ignore[assignment]  # W&B's tables would load it in vain
    import wandb

    job["mode"] = wandb.setup().settings.mode  # `wandb offline` and `wandb disabled` have a say
    if job["mode"] == "disabled":
        return
    with (home / ".lock").open("w") as lock:
        with suppress(OSError):  # after a quick restart, the last follower may still be finishing
            fcntl.flock(lock, fcntl.LOCK_EX)
        Follower(folder, job).follow(ended)


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]))
