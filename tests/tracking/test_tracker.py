import gc
import io
import math
import resource
import tracemalloc
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import psutil
import pytest

from tests.tracking.runs import SimulatedRun
from trainer import console
from trainer.console.wording import duration
from trainer.planning.planner import with_batch
from trainer.runs.recuts import Recut
from trainer.runs.run import read_run
from trainer.tracking import tracker as tracker_module
from trainer.tracking.ending import mark_ended


@pytest.fixture
def run(tmp_path):
    return SimulatedRun(tmp_path / "run")


def steps(run):
    return [row["step"] for row in run.rows()]


def test_a_completed_run_leaves_its_folder(run, capsys):
    run.train(1, 20)
    assert {path.name for path in run.folder.iterdir()} == {
        "resolved.yaml",
        "plan.json",
        "metrics.jsonl",
        "summary.json",
        "trace.json",
        "report.html",
    }
    assert steps(run) == list(range(1, 21))
    summary = run.read("summary.json")
    assert (summary["format"], summary["status"], summary["steps"]) == (1, "completed", 20)
    assert (summary["train/loss"], summary["findings"], summary["emulated"]) == (6 / 20, [], True)
    shown = capsys.readouterr().out
    assert "step 20/20  loss 0.3000" in shown and "(emulated)" in shown
    assert shown.count("█░") == 4 and "\r" not in shown and "\x1b" not in shown
    assert shown.endswith(f"Report: {run.folder / 'report.html'}\n")


def test_the_summary_leaves_out_the_warm_up(run):
    tracker = run.tracker(1, 3)
    for step, step_s in enumerate([50.0, 40.0, 3.0], 1):
        ranks = tuple(replace(rank, step_s=step_s) for rank in run.ranks)
        tracker.log(run.record(step, ranks=ranks), evaluation_follows=step == 2)
        if step == 2:
            tracker.log_evaluation(step, {"eval/loss": 2.5})
    tracker.close("completed")
    summary = run.read("summary.json")
    assert (summary["train/step_s"], summary["eval/loss"]) == (3.0, 2.5)


def test_a_non_finite_step_is_null(run):
    tracker = run.tracker()
    tracker.log(run.record(1, loss=math.nan, grad_norm=math.inf, skipped=True), True)
    tracker.log_evaluation(1, {"eval/loss": math.nan})
    tracker.close("failed", "The loss is not finite.")
    [row] = run.rows()
    assert row["train/loss"] is row["train/grad_norm"] is row["eval/loss"] is None
    assert run.read("summary.json")["train/loss"] is None


def test_a_finding_is_one_warning(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(tracker_module, "_SHORTEST_PAUSE_S", 0)
    monkeypatch.setattr(tracker_module, "_PAUSE_PER_COST", 0)
    run = SimulatedRun(tmp_path, "model.layers=16", slow_stage=2)
    tracker = run.train(1, 16, status=None)
    during = capsys.readouterr().out
    tracker.close("stopped")
    [finding] = run.read("summary.json")["findings"]
    assert finding["stage"] == 2
    assert during.count(finding["message"]) == during.count("Warning") == 1
    assert finding["message"] in capsys.readouterr().out


def test_a_terminal_gets_one_line_that_is_redrawn(run, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(console, "_terminal", terminal := Terminal())
    run.train(1, 20)
    bar = terminal.getvalue().split("\n")[0]
    assert bar.startswith("\r") and "step  1/20" in bar and "step 20/20" in bar


@pytest.mark.parametrize("torn", [b"", b'{"step": 9, "train/lo', b"\0" * 70, b'{"step": 9}'])
@pytest.mark.parametrize("saved", [5, 8])
def test_a_resume_after_a_kill_has_each_step_once(run, saved, torn):
    run.train(1, 8, status=None)._journal.close()
    with (run.folder / "metrics.jsonl").open("ab") as file:
        file.write(torn)
    run.train(saved + 1, 12)
    assert steps(run) == list(range(1, 13))
    assert run.read("summary.json")["starts"] == [1, saved + 1]


@pytest.mark.parametrize("evaluated", [False, True])
def test_a_kill_during_an_evaluation_keeps_the_row_of_that_step(run, evaluated):
    tracker = run.train(1, 2, status=None)
    tracker.log(run.record(3), evaluation_follows=True)
    tracker._journal._file.close()
    tracker = run.tracker(4, 4)
    if evaluated:
        tracker.log_evaluation(3, {"eval/loss": 1.5})
    tracker.log(run.record(4))
    tracker.close("completed")
    assert steps(run) == [1, 2, 3, 4]
    assert run.read("summary.json").get("eval/loss") == (1.5 if evaluated else None)


def test_a_resume_on_another_mesh_is_summarized_alone(run):
    run.train(1, 30, status="stopped")
    SimulatedRun(run.folder, "mesh.pp=2").train(31, 35)
    summary = run.read("summary.json")
    assert summary["train/step_s"] == run.rows()[-1]["train/step_s"]
    assert "stage/1/utilization" in summary and "stage/2/utilization" not in summary
    assert read_run(run.folder).history.curves["stage/1/utilization"].steps[0] == 3


def test_a_short_resume_keeps_the_findings_of_its_plan(tmp_path):
    run = SimulatedRun(tmp_path, "model.layers=16", slow_stage=2)
    run.train(1, 8, status="stopped")
    run.train(9, 9)
    assert len(run.read("summary.json")["findings"]) == 1
    SimulatedRun(tmp_path, "mesh.pp=2").train(10, 10)
    assert run.read("summary.json")["findings"] == []


def test_files_that_a_crash_emptied_do_not_bar_a_resume(run):
    run.train(1, 4, status=None)._journal.close()
    for path in run.folder.glob("*.json"):
        path.write_text("")
    run.train(5, 6)
    assert steps(run) == [1, 2, 3, 4, 5, 6]


def test_a_run_with_nothing_left_keeps_its_records(tmp_path):
    run = SimulatedRun(tmp_path, "model.layers=16", slow_stage=2)
    run.train(1, 16)
    before, trace = run.read("summary.json"), run.read("trace.json")
    SimulatedRun(tmp_path, "mesh.pp=2").train(17, 16)
    assert before["findings"] and run.read("summary.json") == before
    assert (run.read("trace.json"), run.read("plan.json")["mesh"]["pp"]) == (trace, 4)


def test_a_run_whose_first_rank_died_is_ended_from_its_folder(run):
    run.train(1, 6, status=None)._journal.close()
    assert not (run.folder / "summary.json").exists()
    mark_ended(run.folder, "failed", "rank 0 was killed")
    summary = run.read("summary.json")
    assert (summary["status"], summary["steps"], summary["emulated"]) == ("failed", 6, True)
    assert "rank 0 was killed" in (run.folder / "report.html").read_text()


@contextmanager
def full_disk(run, room_bytes):
    """No file can grow further than metrics.jsonl is now, with so much more."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    size = (run.folder / "metrics.jsonl").stat().st_size + room_bytes
    with patch("trainer.console.say") as say:
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            yield say
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("room_bytes", [0, 100, 5000])
def test_a_briefly_full_disk_is_one_warning_and_loses_no_row(run, room_bytes):
    tracker = run.train(1, 2, status=None)
    with full_disk(run, room_bytes) as say:
        for step in range(3, 12):
            tracker.log(run.record(step), evaluation_follows=step % 3 == 0)
            if step % 3 == 0:
                tracker.log_evaluation(step, {"eval/loss": step})
    tracker.log(run.record(12))
    tracker.close("completed")
    assert steps(run) == list(range(1, 13))
    assert [row["eval/loss"] for row in run.rows() if "eval/loss" in row] == [3, 6, 9]
    assert str(say.call_args_list).count("cannot write records") == 1


def test_rows_that_never_find_room_are_counted_and_missed_on_resuming(run, capsys):
    tracker = run.train(1, 2, status=None)
    with full_disk(run, 100) as say:
        for step in (3, 4, 5):
            tracker.log(run.record(step))
        tracker.close("stopped")
    assert "lacks its last 3 rows" in str(say.call_args_list)
    run.train(6, 7)
    assert steps(run) == [1, 2, 6, 7] and "lacks steps 3 to 5" in capsys.readouterr().out


def test_a_fault_in_the_findings_does_not_end_the_run(run, capsys, monkeypatch):
    monkeypatch.setattr(tracker_module.Diagnosis, "findings", lambda self: 1 / 0)
    run.train(1, 5)
    assert run.read("summary.json")["status"] == "completed"
    assert capsys.readouterr().out.count("could not work out findings") == 1


def test_memory_and_open_files_stay_flat(tmp_path):
    run = SimulatedRun(tmp_path, "mesh.pp=2", "schedule.microbatches=4")
    tracker, marks = run.tracker(1, 2000), []
    tracemalloc.start()
    for step in range(1, 2001):
        tracker.log(run.record(step))
        if step % 1000 == 0:
            gc.collect()
            marks.append((tracemalloc.get_traced_memory()[0], psutil.Process().num_fds()))
    tracemalloc.stop()
    tracker.close("completed")
    (early_bytes, early_files), (late_bytes, late_files) = marks
    assert late_bytes - early_bytes < 30_000 and late_files <= early_files


def test_the_trace_has_every_action_and_transfer(run):
    run.train(1, 3)
    events = run.read("trace.json")["traceEvents"]
    for stage in range(4):
        slices = [e for e in events if e["ph"] == "X" and e["pid"] == stage]
        assert len(slices) == 2 * 32
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in zip(slices, slices[1:], strict=False))
    begun, ended = ({e["id"] for e in events if e["ph"] == phase} for phase in "be")
    assert begun == ended and len(begun) == 2 * 3 * 32


def test_a_ramp_is_judged_and_timed_at_its_present_size(tmp_path, capsys):
    small = SimulatedRun(tmp_path, "schedule.microbatches=4", slow_stage=2)
    run = SimulatedRun(tmp_path, "train.batch_ramp=[[6,4]]")
    tracker = run.tracker(1, 12)
    tracker.reschedule(with_batch(run.config, run.model, run.plan, 4))
    for step in range(1, 7):
        tracker.log(small.record(step))
    sequences_left = 5 * 4 + 6 * 32
    left_s = sequences_left / 4 * run.rows()[0]["train/step_s"]
    assert f"{duration(left_s)} left" in capsys.readouterr().out.splitlines()[0]
    tracker.reschedule(run.plan)
    for step in range(7, 13):
        tracker.log(run.record(step))
    tracker.close("completed")
    summary = run.read("summary.json")
    assert summary["findings"] == [] and summary["train/global_batch_size"] == 32
    assert summary["train/step_s"] == run.rows()[-1]["train/step_s"]


def test_the_summarys_medians_start_anew_at_a_recut(tmp_path):
    run, slow = SimulatedRun(tmp_path), SimulatedRun(tmp_path, slow_stage=1)
    tracker = run.tracker()
    for step in range(1, 21):
        if step == 15:
            tracker.note(recuts=[Recut(15, (4, 8, 12), (5, 8, 12), 0.2).to_json()])
        tracker.log((slow if step < 15 else run).record(step))
    tracker.close("completed")
    summary = run.read("summary.json")
    assert (summary["pipeline/recuts"], summary["pipeline/imbalance"]) == (1, 0)
