"""`stagewise plan -m`: a sweep's jobs ranked by prediction, with none of them started."""

import contextlib
import sys
import tempfile
from pathlib import Path

from trainer import console
from trainer.config.request import Request
from trainer.config.sweeping import Grid, Record
from trainer.console import wording
from trainer.errors import InputError, RunError
from trainer.launch.cluster import hosts
from trainer.report.ranking import batch_caveats
from trainer.report.terminal import table
from trainer.runs.files import FORMAT
from trainer.training.preflight import plan_ahead

_HEADER = ("#", "job", "tokens/s", "step", "idle", "peak memory", "days", "cost", "layout")


def plan_sweep(request: Request, as_json: bool) -> int:
    grid = Grid.of(request)
    try:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
            records = grid.run(_plan, Path(folder))
    except OSError as error:
        raise RunError(
            f"The sweep cannot write its temporary files: {error}. Make room, or set TMPDIR."
        ) from None
    records.sort(key=lambda record: record.get("objective", float("inf")))
    jobs = [_job(rank, record) for rank, record in enumerate(records, 1)]
    if as_json:
        console.say_json({"format": FORMAT, "jobs": jobs, "warnings": batch_caveats(jobs)})
    else:
        _show(jobs)
    if not any(job["plan"] for job in jobs):
        raise InputError("No job of this sweep can run.")
    return 0


def _plan(shared: Request, varied: list[str]) -> Record:
    try:
        config = shared.compose(varied)
        plan, _ = plan_ahead(config, hosts.devices(config), hosts.hosts(config))
    except InputError as error:
        return {"reason": str(error)}
    tokens = plan.layout.global_batch_size * config.data.seq_len
    return {"plan": plan.to_json(), "objective": plan.predicted.step_s / tokens}


def _job(rank: int, record: Record) -> Record:
    plan = record.get("plan")
    return {
        "rank": plan and rank,
        "job": " ".join(record["overrides"]),
        "status": "planned" if plan else "skipped",
        "reason": record.get("reason"),
        "global_batch_size": plan and plan["global_batch_size"],
        "plan": plan,
    }


def _amount(value: float | None) -> str:
    return wording.MISSING if value is None else f"{value:,.2f}"


def _show(jobs: list[Record]) -> None:
    rows = [
        (
            str(job["rank"]),
            job["job"],
            wording.whole(plan["predicted"]["tokens_per_s"]),
            wording.seconds(plan["predicted"]["step_s"]),
            wording.percent(plan["predicted"]["idle_fraction"]),
            wording.memory(max(stage["memory_gib"] for stage in plan["stages"])),
            *(_amount(plan["predicted"][name]) for name in ("days", "cost")),
            f"{wording.layout(plan)} ({plan['costs']})",
        )
        for job in jobs
        if (plan := job["plan"])
    ]
    if rows:
        console.say(f"Predicted:\n\n{table(_HEADER, rows, left=('job', 'layout'))}\n")
    skipped = [f"{job['job']} skipped: {job['reason']}" for job in jobs if job["reason"]]
    for line in skipped + batch_caveats(jobs):
        console.say(line)
