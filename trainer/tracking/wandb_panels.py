"""Builds the overview panels, so that users need not build their own in W&B."""

import wandb

from trainer.report.page import points, run_page
from trainer.runs.files import Json
from trainer.runs.history import parts_of
from trainer.runs.run import Run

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
    return overview
