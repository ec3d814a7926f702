"""`stagewise doctor`, in the process that supervises the ranks: examines them, and reports."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from trainer.config.schema import Config
from trainer.doctor import preset
from trainer.doctor.display import show
from trainer.doctor.examination import Ask, Examination
from trainer.doctor.task import REPORT_FILE, DoctorTask
from trainer.runs.files import write_json


def run_doctor(config: Config, task: DoctorTask, hosts: Sequence[str], ask: Ask) -> str | None:
    """Return why the command fails, if it does. `hosts` has an entry for each rank."""
    folder = Path(str(config.run.dir))
    report = Examination(config, hosts, ask).run()
    failure = None
    if not report.ok:
        failure = f"{report.findings[0].message}\nThe ranks' logs are in {folder / 'logs'}"
        if task.save:
            failure += "\nNo preset was saved."
    elif task.save:
        try:
            preset.save(Path(task.save), report, config)
            report.saved = task.save
        except OSError as error:
            failure = f"Cannot write --save {task.save} on {hosts[0]}: {error.strerror}."
    with contextlib.suppress(BrokenPipeError):  # the reader, such as `head`, has had enough
        show(report.to_json(), task.as_json)
    try:
        write_json(folder / REPORT_FILE, report.to_json())
    except OSError as error:
        return failure or f"Cannot write {folder / REPORT_FILE}: {error.strerror}."
    return failure
