"""Records a run in its folder and shows it on the terminal. Only rank 0 does this."""

import time
import traceback
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from trainer import console
from trainer.config import stored
from trainer.config.schema import Config
from trainer.console.wording import topic
from trainer.diagnosis.findings import Diagnosis
from trainer.errors import InputError
from trainer.models.units import ModelSpec
from trainer.planning.plan import Plan
from trainer.report.terminal import printable, show_run
from trainer.runs.files import (
    CONFIG,
    PLAN,
    REPORT,
    RUNNING,
    SUMMARY,
    TRACE,
    Json,
    read_json,
    write_json,
    write_text,
)
from trainer.runs.history import METRICS, at_start
from trainer.runs.run import read_state
from trainer.runs.rundir import Anchor
from trainer.runs.samples import forget_samples, write_samples
from trainer.runs.trace import to_trace
from trainer.schedule.records import StepRecord
from trainer.tracking.ending import mark_ended
from trainer.tracking.journal import Journal
from trainer.tracking.metrics import Metrics, finite
from trainer.tracking.progress import Progress
from trainer.tracking.wandb_link import WandbLink

# A snapshot holds up every rank, so the pause after one is a multiple of what it cost.
_PAUSE_PER_COST = 400
_SHORTEST_PAUSE_S = 2.0


class Tracker:
    def __init__(
        self, config: Config, model: ModelSpec, plan: Plan, first_step: int, last_step: int
    ) -> None:
        assert config.run.dir, "the run folder is not resolved yet"
        self._announced = folder = Path(config.run.dir)
        folder.mkdir(parents=True, exist_ok=True)
        self._anchor = Anchor(folder)
        self._config = config
        self._model = model
        earlier = {}
        earlier_plan = None
        planned = plan.to_json()
        self._planned = planned
        if first_step > 1:
            with suppress(InputError):  # a host's crash can empty these, and must not bar a resume
                earlier, earlier_plan = read_state(folder), read_json(folder / PLAN)
        if earlier_plan != planned and (first_step <= last_step or not earlier_plan):
            write_json(folder / PLAN, planned)
            # A longer run has another bill, and what was found about its layout still holds.
            if not earlier_plan or earlier_plan.get("stages") != planned["stages"]:
                earlier.update(findings=[], measured={})
        starts = [s for s in earlier.get("starts", ()) if s < first_step]
        self._state: Json = {
            "name": config.run.name or folder.name,
            "status": "running",
            "emulated": not model.backend.computes,
            "planned_steps": last_step,
            "starts": [*starts, first_step] if first_step <= last_step else starts,
            "findings": earlier.get("findings", []),
            "measured": earlier.get("measured", {}),
        }
        for key in ("diverged", "expert_load"):  # these hold until a step of this start is judged
            if key in earlier:
                self._state[key] = earlier[key]
        write_json(folder / RUNNING, self._state)
        for stale in (SUMMARY, REPORT) if first_step > 1 else (SUMMARY, REPORT, TRACE):
            (folder / stale).unlink(missing_ok=True)
        forget_samples(folder, first_step)
        self._journal = Journal(folder, first_step)
        if (logged := self._journal.last_row.get("step", first_step)) < first_step - 1:
            console.say(
                f"Warning: {folder / METRICS} lacks steps {logged + 1:,} to {first_step - 1:,}, "
                "which an earlier start saved but could not log."
            )
        self._metrics = Metrics(config, model, plan)
        self._diagnosis = Diagnosis(config, model, plan)
        self._progress = Progress(config, first_step, last_step, not model.backend.computes)
        self._recent: deque[StepRecord] = deque(maxlen=5)
        self._at_start: dict[str, float] = {}  # waits for step 1's row
        self._warned: set[str] = set()
        self._snapshot_due = 0.0
        self._wandb = WandbLink(config.wandb, folder, resumed=first_step > 1)

    @property
    def folder(self) -> Path:
        """The run's folder, which is followed when it is renamed."""
        if (folder := self._anchor.path) != self._announced:
            console.say(f"The run's folder was renamed to {folder}. The run goes on there.")
            self._announced = folder
        return folder

    @property
    def folder_lost(self) -> bool:
        return self._anchor.lost

    @property
    def stop_requested(self) -> bool:
        """Whether somebody has pressed "Stop run" in W&B."""
        self._wandb.relay()
        return self._wandb.stop_requested

    def note(self, **facts: object) -> None:
        """Give the summary what the metrics do not show."""
        if not facts.items() <= self._state.items():
            self._state.update(facts)
            with self._surviving_the_disk():
                write_json(self.folder / RUNNING, self._state)

    def lacks_evaluation(self, step: int) -> bool:
        row = self._journal.last_row
        return row.get("step") == step and "eval/loss" not in row

    def restore_folder(self) -> None:
        """Make a lost folder again, with the config and the metrics so far."""
        folder = self.folder
        with self._surviving_the_disk():
            folder.mkdir(parents=True, exist_ok=True)
            write_text(folder / CONFIG, stored.dump(self._config))
            write_json(folder / PLAN, self._planned)
            if not (folder / METRICS).exists():
                self._journal.copy_to(folder)

    def reschedule(self, plan: Plan) -> None:
        """Judge the next steps by the plan for their batch size, and apart from earlier steps."""
        self._metrics = Metrics(self._config, self._model, plan)
        self._diagnosis = Diagnosis(self._config, self._model, plan)
        self._recent.clear()
        self._state["findings"] = []

    def replace_plan(self, plan: Plan) -> None:
        """Store the plan of a re-cut. Follow this with `reschedule`."""
        self._planned = plan.to_json()
        with self._surviving_the_disk():
            write_json(self.folder / PLAN, self._planned)

    def log(self, record: StepRecord, evaluation_follows: bool = False) -> None:
        if record.step == 1:
            record = replace(record, metrics={**record.metrics, **self._at_start})
        row = self._metrics.row(record, len(self._state.get("recuts", ())))
        if record.skipped:
            what = "loss" if finite(record.loss) is None else "gradient"
            console.say(
                f"Warning: step {record.step} was skipped, as its {what} was not finite. Its "
                f"batch is not trained on (train/skipped_steps is now {record.skipped_steps})."
            )
        self._diagnosis.observe(record)
        self._recent.append(record)
        self._progress.update(row)
        self._wandb.relay()
        with self._surviving_the_disk():
            self._journal.append(row, leave_open=evaluation_follows)
            if (began := time.monotonic()) >= self._snapshot_due:
                for finding in self._snapshot():
                    self._say_once(topic(finding), f"Warning: {printable(finding['message'])}")
                cost_s = time.monotonic() - began
                self._snapshot_due = began + max(_SHORTEST_PAUSE_S, _PAUSE_PER_COST * cost_s)

    def log_evaluation(self, step: int, results: dict[str, float]) -> None:
        """Complete the row of `step`, which was logged first in case the evaluation failed.

        Step 0 has no row, so its results go into step 1's, under names such as `eval/start_loss`.
        """
        metrics = {name: finite(value) for name, value in results.items()}
        self._progress.evaluated(step, metrics)
        if step == 0:
            self._at_start = {at_start(name): value for name, value in results.items()}
        elif self.lacks_evaluation(step):
            with self._surviving_the_disk():
                self._journal.amend(metrics)

    def log_samples(self, step: int, samples: list[Json]) -> None:
        with self._surviving_the_disk():
            write_samples(self.folder, step, samples)

    def close(self, status: str, cause: str | None = None) -> None:
        try:
            self._progress.close()
            with self._surviving_the_disk():
                self._journal.close()
            if lost := self._journal.waiting_rows:
                console.say(
                    f"Warning: {self.folder / METRICS} could not be written to the end, and lacks "
                    f"its last {lost:,} row{'s' * (lost > 1)}."
                )
            with self._surviving_the_disk():
                if self._recent:
                    self._snapshot()
                run = mark_ended(self.folder, status, cause)
                if self._recent and status != "failed":  # a failure's cause must not be buried
                    show_run(run)
                console.say(f"Report: {self.folder / REPORT}")
        finally:
            # A sweep in W&B has to hear that this run gives no result, and there is no hurry.
            diverged = status == "failed" and self._state.get("diverged")
            self._wandb.close("completed" if diverged else status)

    def _snapshot(self) -> list[Json]:
        """Put on disk what a report needs beyond the metrics, and return this start's findings."""
        by_span = sorted(self._recent, key=lambda record: record.ranks[0].span_s)
        typical = by_span[(len(by_span) - 1) // 2]
        trace = to_trace(typical.timeline, typical.step, self._state["emulated"])
        write_json(self.folder / TRACE, trace, indent=None)
        if load := self._diagnosis.expert_load():
            self._state["expert_load"] = {str(layer): shares for layer, shares in load.items()}
        try:
            findings = [finding.to_json() for finding in self._diagnosis.findings()]
            measured = self._diagnosis.measured()
        except Exception as error:  # a fault in the advice must not end the run
            traceback.print_exc()
            self._say_once("findings", f"Warning: could not work out findings: {error!r}")
            return []
        if measured:  # until then, the findings of an earlier start are kept
            self._state.update(findings=findings, measured=measured)
        write_json(self.folder / RUNNING, self._state)
        return findings

    def _say_once(self, about: str, message: str) -> None:
        if about not in self._warned:
            self._warned.add(about)
            console.say(message)

    @contextmanager
    def _surviving_the_disk(self) -> Iterator[None]:
        """A disk that is full for a while delays the records, and does not end the run."""
        try:
            yield
        except OSError as error:
            self._say_once(
                "disk",
                f"Warning: cannot write records to {self.folder}: {error}. They are kept in "
                "memory until there is room, or until the run ends.",
            )
