"""`stagewise -m`: each job in its own folder with fresh ranks, and one table at the end."""

import hashlib
import json
import math
import os
import re
import tempfile
import traceback
from dataclasses import dataclass, replace
from pathlib import Path

from trainer import console
from trainer.checkpoint.changes import last_start
from trainer.config.compose import run_settings
from trainer.config.fields import Affects
from trainer.config.keys import DEFAULTS, Values, affects, values_of
from trainer.config.overrides import key_of
from trainer.config.request import Request
from trainer.config.schema import Config
from trainer.config.sweeping import Grid, Record
from trainer.console.redaction import redacted
from trainer.errors import InputError, RunError, StagewiseError
from trainer.launch.cluster import hosts, slurm
from trainer.launch.job import resuming
from trainer.launch.start import start
from trainer.launch.sweeps.input_files import InputFiles
from trainer.report.objective import HELD_OUT_ACCURACY, SPEED, default_objective
from trainer.report.ranking import Cell, has_diverged
from trainer.report.sweep import write_sweep
from trainer.runs.files import CONFIG
from trainer.runs.ownership import protect_users_files
from trainer.runs.run import ended_diverged, has_completed, read_run, read_state, read_summary
from trainer.training.preflight import launchable, locate, run_folder

_LONGEST_NAME = 100


def sweep(request: Request) -> int:
    grid = Grid.of(request)
    run = run_settings(grid.shared.overrides, grid.shared.presets)
    folder = Path(run_folder(run))
    _make_folder(folder)
    try:
        return _run_grid(grid, folder, run.name)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise RunError(
            f"The sweep cannot write to run.dir={folder}: {error.strerror or error}. Make room "
            f"there, and run the same command with run.dir={folder}: finished jobs are kept."
        ) from None


def _run_grid(grid: Grid, folder: Path, name: str | None) -> int:
    records = grid.run(_Job(folder, name, grid.fixed, waits=grid.adaptive), folder)
    stopped = records[-1].get("last") if records else None
    if queued := [record["queued"] for record in records if record.get("queued")]:
        console.say(
            f"Waiting for {len(queued)} SLURM jobs. They go on if you leave; "
            f"the same command with run.dir={folder} shows the table once they have ended."
        )
        slurm.wait(queued)
    cells = list(dict.fromkeys(_cell(record) for record in records if not record.get("printed")))
    if not cells:
        return 0
    write_sweep(folder, cells)
    statuses = {cell.status for cell in cells}
    if statuses == {"skipped"} and not stopped:
        raise InputError("No job of this sweep can run.")
    return stopped or int(not statuses <= {"completed", "skipped"})


def _make_folder(folder: Path) -> None:
    if os.path.exists(folder / CONFIG):
        raise InputError(f"run.dir={folder} holds a single run. Give the sweep its own run.dir.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(
            f"run.dir={folder} cannot be written: {error.strerror}. Choose another run.dir."
        ) from None
    protect_users_files(folder)


@dataclass(frozen=True)
class _Job:
    sweep: Path
    sweep_name: str | None
    fixed: frozenset[str]  # keys that the sweeper gives all jobs alike
    waits: bool  # for a SLURM job, before the next one is submitted

    def __call__(self, shared: Request, varied: list[str]) -> Record:
        label = " ".join(map(redacted, varied))
        swept = set(map(key_of, varied)) - self.fixed
        console.say(f"\n=== {label}")
        try:
            config = self._placed(locate(shared.compose(varied)), label, varied)
            folder = Path(str(config.run.dir))
            if has_completed(folder) or ended_diverged(folder):
                console.say("Done by an earlier call.")
                return _result(config, swept)
            config = resuming(config) if folder.exists() else config
            config = launchable(config, hosts.devices(config))
        except StagewiseError as error:
            status = "skipped" if isinstance(error, InputError) else "failed"
            console.say(f"{status.capitalize()}: {error}")
            return {"status": status, "reason": str(error)}
        except Exception as error:  # as from a user's own model: the other jobs may well run
            console.tell(traceback.format_exc())
            return {"status": "failed", "reason": console.safe(repr(error))}
        try:
            return self._launch(config, swept)
        except StagewiseError as error:
            console.tell(str(error))
            return {"status": "failed", "reason": str(error)}

    def _launch(self, config: Config, swept: set[str]) -> Record:
        if config.launcher.kind == "slurm":
            job = slurm.queued_job(Path(str(config.run.dir))) or slurm.submit(config)
            if job is None:
                return {"printed": True}
            if not self.waits:
                return _started(config) | {"queued": job}
            slurm.wait([job])
            return _result(config, swept)
        status = start(config)
        if status > 128:
            return _started(config) | {"status": "stopped", "last": status}
        summary = read_summary(Path(str(config.run.dir))) or {}
        # A refusal before the first step, such as no fit once the units are measured.
        if status == InputError.exit_status and not summary.get("steps"):
            return {"status": "skipped", "reason": summary.get("cause") or "refused by its ranks"}
        return _result(config, swept)

    def _placed(self, config: Config, label: str, varied: list[str]) -> Config:
        """A job is known by its whole config: neither its place in the grid nor the way that its
        overrides were written matters, and a changed setting or input file makes it a new job."""
        name = config.run.name if config.run.name != self.sweep_name else None
        values = values_of(config) | {"run.name": name}
        swept = {".".join(key_of(override).split(".")[:2]) for override in varied}
        own = {
            key: value
            for key, value in values.items()
            if value != DEFAULTS[key] and (key in swept or affects(key, Affects.RESULT))
        }
        words = re.sub(r"[^\w.=]+", "_", label, flags=re.ASCII).strip("_.=")[:_LONGEST_NAME]
        words = words or "job"
        digest = self._released_digest(config, own, words) or _digest(own)
        folder = self._folder(words, digest, InputFiles.of(config, but_in=self.sweep))
        return replace(
            config,
            run=replace(config.run, dir=str(folder), name=name or label or None),
            wandb=replace(config.wandb, group=config.wandb.group or self.sweep.name),
        )

    def _released_digest(self, config: Config, own: Values, words: str) -> str | None:
        """The job's digest up to version 0.2.0, if a folder has it. Two implied keys are newer.

        That folder's run keeps its lack of a warm-up, as any resumed run does.
        """
        implied = {"data.max_len": config.data.seq_len, "optim.warmup_fraction": None}
        newer = {key for key in implied.keys() & own.keys() if own[key] == implied[key]}
        if not newer or any(self.sweep.glob(f"*-{_digest(own)}*")):
            return None
        digest = _digest({key: value for key, value in own.items() if key not in newer})
        # Jobs of today with optim.warmup_steps=0 or data.max_len=auto have that digest too.
        name = words if "optim.warmup_fraction" in newer else "*"
        for folder in self.sweep.glob(f"{name}-{digest}*"):
            earlier = last_start(replace(config, run=replace(config.run, dir=str(folder))))
            if earlier and config.data.max_len in (None, earlier.data.max_len):
                return digest
        return None

    def _folder(self, words: str, digest: str, inputs: InputFiles) -> Path:
        """The folder's name ends in the digests of the job's config and of its input files."""
        for pattern in inputs.patterns():
            if same := list(self.sweep.glob(f"*-{digest}{pattern}")):
                return max(same, key=os.path.getmtime)
        # A folder whose name says nothing of the inputs is judged by its age.
        for earlier in self.sweep.glob(f"*-{digest}"):
            if not inputs.changed_since(earlier / CONFIG):
                return earlier
        if earlier_ones := sorted(self.sweep.glob(f"*-{digest}*")):
            console.say(
                f"This job's input files have changed since {earlier_ones[0]} was started, so it "
                "runs again in a new folder."
            )
        return self.sweep / f"{words}-{digest}{inputs.mark()}"


def _digest(values: Values) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:10]


def _status(folder: Path) -> str:
    """A run that left no summary was killed."""
    return read_state(folder).get("status", "running").replace("running", "failed")


def _started(config: Config) -> Record:
    return {"folder": config.run.dir, "metric": config.run.objective or ""}


def _result(config: Config, swept: set[str]) -> Record:
    """A sweeper minimizes by default, so it gets seconds per token and the share of errors."""
    run = read_run(Path(str(config.run.dir)))
    record = _started(config)
    if run.summary["status"] != "completed" or has_diverged(run):
        return record
    default = default_objective(swept, run.summary["emulated"], run.summary)
    name = config.run.objective or default
    value = run.summary.get(name)
    if not isinstance(value, int | float) or not math.isfinite(value):
        console.tell(f"The sweep's objective, {name}, is not in this job's summary.json.")
        return record
    if name == SPEED and not config.run.objective:
        value = 1 / value
    elif name == HELD_OUT_ACCURACY and not config.run.objective:
        value = 1 - value
    return record | {"objective": value}


def _cell(record: Record) -> Cell:
    folder = Path(record["folder"]) if record.get("folder") else None
    status = record.get("status") or _status(Path(record["folder"]))
    started = folder if folder and (folder / CONFIG).exists() else None
    return Cell(
        tuple(record["overrides"]), status, started, record.get("reason"), record.get("metric")
    )
