"""Builds the overview panels, so that users need not build their own in W&B."""

from collections.abc import Iterator
from itertools import islice

import wandb

from trainer.report.page import points, run_page
from trainer.runs.files import Json
from trainer.runs.history import parts_of
from trainer.runs.run import Run
from trainer.runs.samples import read_samples, sampled_steps

_TABLE_ROWS = 8000  # W&B shows 10,000 rows of a table at most


def panels(run: Run) -> Json:
    stages = range(len(run.stages))
    most = min(300, _TABLE_ROWS // len(stages))
    lines = [points(run.history.curves[f"stage/{n}/utilization"], most) for n in stages]
    parts = parts_of(run.stages[0])
    breakdown = [[n, *(stage[part] for part in parts)] for n, stage in enumerate(run.stages)]
    overview = {
        "overview/utilization": wandb.plot.line_series(
            xs=[[point[0] for point in line] for line in lines],
            ys=[[point[1] for point in line] for line in lines],
            keys=[f"stage {n}" for n in stages],
            title="Utilization of each stage" + " (emulated)" * run.summary["emulated"],
            xname="step",
            split_table=True,
        ),
        "overview/breakdown": wandb.Html(run_page(run, only="stages"), inject=False),
        "overview/breakdown_table": wandb.Table(columns=["stage", *parts], data=breakdown),
        "overview/timeline": wandb.Html(run_page(run, only="timeline"), inject=False),
    }
    if recuts := run.summary.get("recuts"):
        rows = [[str(v) if isinstance(v, list) else v for v in each.values()] for each in recuts]
        overview["overview/recuts"] = wandb.Table(columns=list(recuts[0]), data=rows)
    if rows := _sample_rows(run):
        columns: list[str | int] = ["step", "prompt", "answer", "expected"]
        overview["overview/samples"] = wandb.Table(columns=columns, data=rows)
    return overview


def _sample_rows(run: Run) -> list[list[object]]:
    """The newest come first."""
    rows: Iterator[list[object]] = (
        [step, sample["prompt"], sample["text"], sample["expected"]]
        for step in reversed(sampled_steps(run.folder))
        for sample in read_samples(run.folder, step)
    )
    return list(islice(rows, _TABLE_ROWS))
