import json
import shutil
from pathlib import Path

import pytest

from tests.report.mutations import mutations
from tests.tracking.runs import SimulatedRun
from trainer.cli import main
from trainer.errors import InputError
from trainer.launch import causes
from trainer.report.command import report
from trainer.report.sweep import Cell, write_sweep
from trainer.tracking.journal import Journal

FIXTURE = Path(__file__).parents[1] / "fixtures" / "run"


def as_json(capsys, *folders):
    capsys.readouterr()
    assert report(folders, as_json=True) == 0
    return json.loads(capsys.readouterr().out)


@pytest.fixture
def run(tmp_path):
    run = SimulatedRun(tmp_path / "run")
    run.train(1, 6)
    return run


def test_a_run_folder_of_format_1_opens(tmp_path, capsys):
    folder = shutil.copytree(FIXTURE, tmp_path / "run")
    stored = json.loads((folder / "summary.json").read_text())
    assert main(["report", "--json", str(folder)]) == 0
    assert json.loads(capsys.readouterr().out).items() >= stored.items()
    page = (folder / "report.html").read_text()
    assert "Measured, step" in page and "Predicted" in page


def test_the_config_and_the_times_of_format_1_plan_a_new_run(capsys):
    again = ["--from", str(FIXTURE), f"partition.from_run={FIXTURE}"]
    assert main(["plan", "--json", *again]) == 0
    plan, stored = map(json.loads, (capsys.readouterr().out, (FIXTURE / "plan.json").read_text()))
    assert plan["costs"] == "measured"
    assert (plan["mesh"], plan["microbatches"]) == (stored["mesh"], stored["microbatches"])


@pytest.mark.parametrize("name", ["running.json", "summary.json"])
def test_a_record_that_a_crash_emptied_does_not_hide_how_a_start_ended(tmp_path, capsys, name):
    (tmp_path / name).touch()
    causes.record(tmp_path, causes.lost("rank 1"), training=False)
    assert name in capsys.readouterr().err


def test_a_run_that_is_still_going_is_reported_and_not_ended(tmp_path, capsys):
    run = SimulatedRun(tmp_path)
    tracker = run.train(1, 5, status=None)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "train/loss": 1.0, "stage/0/utiliz')
    summary = as_json(capsys, tmp_path)
    assert (summary["status"], summary["steps"], summary["train/loss"]) == ("running", 5, 6 / 5)
    assert "not ended after step 5 of 10" in (tmp_path / "report.html").read_text()
    assert not (tmp_path / "summary.json").exists()
    tracker.close("stopped")


def test_a_run_without_a_step_is_reported(tmp_path, capsys):
    SimulatedRun(tmp_path)
    assert report([tmp_path], as_json=False) == 0
    assert "before the first step" in capsys.readouterr().out


def test_files_saved_on_windows_read_the_same(run, capsys):
    clean = as_json(capsys, run.folder)
    for path in run.folder.glob("*.json*"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert as_json(capsys, run.folder) == clean


def test_metrics_with_sorted_keys_read_the_same(run, capsys):
    clean = as_json(capsys, run.folder)
    lines = [json.dumps(row, sort_keys=True) + "\n" for row in run.rows()]
    (run.folder / "metrics.jsonl").write_text("".join(lines))
    assert as_json(capsys, run.folder) == clean


def test_a_run_without_its_metrics_keeps_its_results_and_its_rank(run, capsys):
    clean = as_json(capsys, run.folder)
    (run.folder / "metrics.jsonl").unlink()
    assert as_json(capsys, run.folder) == clean
    assert [job["rank"] for job in as_json(capsys, run.folder.parent)["jobs"]] == [1]


def test_a_summary_that_lost_a_field_is_refused(run):
    summary = {**run.read("summary.json"), "findings": [{"kind": "bubble"}]}
    (run.folder / "summary.json").write_text(json.dumps(summary))
    with pytest.raises(InputError, match="not as Stagewise wrote them .*message"):
        report([run.folder], as_json=False)


def test_several_runs_are_compared(run, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    SimulatedRun(tmp_path / "slow", "mesh.pp=2").train(1, 4)
    jobs = as_json(capsys, "slow", "run")["jobs"]
    assert [(job["rank"], job["job"]) for job in jobs] == [(1, "run"), (2, "slow")]
    assert 'href="./slow/report.html"' in (tmp_path / "comparison.html").read_text()
    assert as_json(capsys, ".")["jobs"] == jobs


def test_a_moved_sweep_keeps_its_skipped_jobs(tmp_path, capsys):
    SimulatedRun(job := tmp_path / "sweep" / "job").train(1, 4)
    write_sweep(job.parent, [Cell(("a=1",), "completed", job), Cell(("a=2",), "skipped")])
    jobs = as_json(capsys, job.parent.rename(tmp_path / "moved"))["jobs"]
    assert [(job["rank"], job["job"]) for job in jobs] == [(1, "a=1"), (None, "a=2")]


def test_a_sweep_that_went_on_is_reported_as_it_stands(tmp_path, capsys):
    write_sweep(tmp_path, [Cell(("a=1",), "failed", tmp_path / "first", "killed")])
    SimulatedRun(tmp_path / "first").train(1, 4)
    SimulatedRun(tmp_path / "second")
    jobs = as_json(capsys, tmp_path)["jobs"]
    assert [(job["status"], job["reason"]) for job in jobs] == [
        ("completed", None),
        ("running", None),
    ]


@pytest.mark.parametrize("name", ["summary.json", "plan.json", "trace.json"])
@pytest.mark.parametrize(
    ("text", "complaint"),
    [('{"format": 2}', "Upgrade Stagewise"), ('{"form', "Cannot read"), ("[]", "no format")],
)
def test_a_newer_or_broken_file_is_named(run, name, text, complaint):
    (run.folder / name).write_text(text)
    with pytest.raises(InputError, match=complaint) as error:
        report([run.folder], as_json=True)
    assert name in str(error.value)


@pytest.mark.parametrize(("name", "complaint"), [("absent", "not a folder"), (".", "holds no run")])
def test_a_folder_without_a_run_is_refused(tmp_path, name, complaint):
    with pytest.raises(InputError, match=complaint):
        report([tmp_path / name], as_json=False)


@pytest.mark.parametrize(
    "damage",
    [
        {"train/loss": "5.1"},
        {"train/step_s": [1]},
        {"train/tokens": 10**400},
        {"step": "3"},
        {"step": 2**70},
        {"eval/loss": {"a": 1}},
    ],
    ids=lambda damage: next(iter(damage)),
)
def test_a_row_of_the_wrong_types_is_named_and_left_out(run, capsys, damage):
    rows = run.rows()
    rows[2] = {**damage, **rows[2], **damage}
    (run.folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    capsys.readouterr()
    assert report([run.folder], as_json=True) == 0
    shown = capsys.readouterr()
    assert json.loads(shown.out)["train/loss"] == 1 and "leaves out line 3 of" in shown.err
    run.train(7, 8)
    assert run.read("summary.json")["steps"] == 8


def test_cut_or_changed_metrics_give_a_report_or_a_clear_error(tmp_path, capsys):
    folder = shutil.copytree(FIXTURE, tmp_path / "run")
    for name in ("plan.json", "trace.json"):  # their timelines would take most of the time
        (folder / name).unlink()
    sound = b"".join((folder / "metrics.jsonl").read_bytes().splitlines(keepends=True)[:4])
    reported = 0
    for n, text in enumerate(mutations(sound, seed=1, count=200)):
        (folder / "metrics.jsonl").write_bytes(text)
        try:
            reported += report([folder], as_json=n % 2 == 0) == 0
        except InputError as error:
            assert str(folder) in str(error)
        Journal(folder, first_step=3).close()
        assert text.startswith((folder / "metrics.jsonl").read_bytes().rstrip(b"\n"))
    assert reported > 150


@pytest.mark.parametrize("name", ["report.html", "sweep.csv", "comparison.html"])
def test_a_report_leaves_a_users_file_alone(run, tmp_path, capsys, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text("mine")
    for folders in ([tmp_path], [run.folder, run.folder]):
        assert report(folders, as_json=False) == report(folders, as_json=False) == 0
    assert (tmp_path / name).read_text() == "mine"
    assert capsys.readouterr().err.count("Stagewise did not write") == 2
