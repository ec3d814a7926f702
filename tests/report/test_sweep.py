import csv
import json

import pytest

from tests.tracking.runs import SimulatedRun
from trainer.cli import main
from trainer.report.ranking import Cell, ranking
from trainer.report.sweep import read_cells, write_sweep


def trained(sweep, *overrides, status="completed", cause=None):
    run = SimulatedRun(sweep / ",".join(overrides), *overrides)
    run.train(1, 4, status, cause)
    return Cell(overrides, status, run.folder)


def table_of(sweep):
    with (sweep / "sweep.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_completed_jobs_are_ranked_and_the_others_explained(tmp_path, capsys):
    cells = [
        Cell(("mesh.pp=99",), "skipped", reason="more stages than [bold]layers[/]"),
        trained(tmp_path, "mesh.pp=2"),
        trained(tmp_path, "mesh.pp=8", status="failed", cause="rank 3 was killed"),
        trained(tmp_path, "mesh.pp=4"),
    ]
    capsys.readouterr()
    write_sweep(tmp_path, cells)
    rows = table_of(tmp_path)
    assert [(row["rank"], row["job"], row["status"], row["reason"]) for row in rows] == [
        ("1", "mesh.pp=4", "completed", ""),
        ("2", "mesh.pp=2", "completed", ""),
        ("", "mesh.pp=8", "failed", "rank 3 was killed"),
        ("", "mesh.pp=99", "skipped", "more stages than [bold]layers[/]"),
    ]
    assert float(rows[0]["pipeline/idle_fraction"]) == pytest.approx(3 / 35, abs=2e-3)
    assert (float(rows[0]["peak_memory_gib"]), rows[0]["folder"]) == (4 / 1024, "mesh.pp=4")
    shown = capsys.readouterr().out
    assert shown.index("mesh.pp=4") < shown.index("mesh.pp=2") < shown.index("mesh.pp=8")
    assert "[bold]layers[/]" in shown and "(emulated)" in shown and "Warning" not in shown
    assert read_cells(tmp_path) == cells


def test_unlike_global_batches_are_a_warning(tmp_path, capsys):
    write_sweep(tmp_path, [trained(tmp_path, f"schedule.microbatches={m}") for m in (4, 16)])
    assert "global batches differ (4, 16)" in capsys.readouterr().out
    assert "global batches differ (4, 16)" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("text", ["=1+1", "+model.args.x=1", "-2+3", "@SUM(A1)", "\t=1+1"])
def test_a_cell_that_looks_like_a_formula_stays_text(tmp_path, text):
    write_sweep(tmp_path, [Cell((text,), "skipped", reason=text)])
    [row] = table_of(tmp_path)
    assert row["job"] == row["reason"] == f"'{text}"


def test_a_job_that_never_made_its_folder_is_listed(tmp_path):
    write_sweep(tmp_path, [Cell(("a=[1,2]",), "failed", tmp_path / "absent", "exit status 1")])
    assert [row["job"] for row in table_of(tmp_path)] == ["a=[1,2]"]


def logged(folder, objective, losses, last=None, cause=None):
    """A job whose records hold these training losses, and `last` in its last row."""
    folder.mkdir()
    rows = [
        {"step": n, "train/loss": loss, "train/tokens_per_s": 9} for n, loss in enumerate(losses, 1)
    ]
    rows[-1] |= last or {}
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    status = "failed" if cause else "completed"
    summary = {"format": 1, "status": status, "cause": cause}
    (folder / "summary.json").write_text(json.dumps(summary))
    return Cell((folder.name,), status, folder, None, objective)


@pytest.mark.parametrize(
    ("objective", "order"),
    [
        ("eval/loss", "bca"),
        ("eval/code/loss", "bca"),
        ("train/step_s", "bca"),
        ("train/mfu", "acb"),
        ("train/tokens_per_s", "acb"),
    ],
)
def test_losses_and_times_rank_lowest_first_and_rates_highest(objective, order, tmp_path, capsys):
    values = {"a": 0.75, "b": 0.25, "c": 0.5}
    cells = [logged(tmp_path / n, objective, [5], {objective: v}) for n, v in values.items()]
    write_sweep(tmp_path, cells)
    assert "".join(row["job"] for row in table_of(tmp_path)) == order
    assert [float(row["objective_value"]) for row in table_of(tmp_path)] == [
        values[name] for name in order
    ]
    capsys.readouterr()
    assert main(["report", "--json", str(tmp_path)]) == 0
    assert "".join(job["job"] for job in json.loads(capsys.readouterr().out)["jobs"]) == order


def test_runs_that_are_compared_bring_their_own_objective(tmp_path):
    cells = [
        trained(tmp_path, f"mesh.pp={n}", "run.objective=pipeline/idle_fraction") for n in "42"
    ]
    assert [job["job"][:9] for job in ranking(cells)] == ["mesh.pp=2", "mesh.pp=4"]


def test_an_objective_that_was_not_measured_is_told(tmp_path, capsys):
    lacking = logged(tmp_path / "a", "eval/loss", [5])
    write_sweep(tmp_path, [lacking])
    assert "ranked by tokens per second" in capsys.readouterr().out
    write_sweep(tmp_path, [lacking, logged(tmp_path / "b", "eval/loss", [5], {"eval/loss": 4})])
    assert [(row["rank"], row["job"]) for row in table_of(tmp_path)] == [("1", "b"), ("", "a")]
    assert "has no eval/loss" in capsys.readouterr().out


def test_diverged_jobs_are_marked_and_flatten_no_curve(tmp_path, capsys):
    cells = [
        logged(tmp_path / "failed", "", [5, 6, 14], cause="The run has diverged: by step 3"),
        logged(tmp_path / "exploded", "", [5, 1e4, 1e9]),
        logged(tmp_path / "nan", "", [5, 4, None]),
        logged(tmp_path / "spiked", "", [5, 900, 3]),
        logged(tmp_path / "sound", "", [5, 4, 3]),
    ]
    assert {
        job["job"]: (
            job["diverged"],
            bool(job["rank"]),
            [y for _, y in job["losses"]["train/loss"]],
        )
        for job in ranking(cells)
    } == {
        "failed": (True, False, [5, 6]),
        "exploded": (True, False, [5]),
        "nan": (True, False, [5, 4]),
        "spiked": (False, True, [5, 3]),
        "sound": (False, True, [5, 4, 3]),
    }
    write_sweep(tmp_path, cells)
    assert capsys.readouterr().out.count("(diverged)") == 3
    assert "exploded (diverged)" in (tmp_path / "report.html").read_text()
