import gzip
import itertools
import json
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from tests.tracking.runs import SimulatedRun
from trainer.runs.history import PARTS
from trainer.runs.recuts import Recut
from trainer.tracking import wandb_link

KEY = "0123456789abcdef" * 2 + "01234567"


@pytest.fixture(autouse=True)
def logged_out(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    for probe in ("META", "STATS", "MACHINE_INFO"):
        monkeypatch.setenv(f"WANDB_X_DISABLE_{probe}", "true")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path / "config"))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))


class Server(ThreadingHTTPServer):
    """As much of W&B as a run needs in order to start, stream its history and resume."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.history, self.summary, self.ids, self.alerts = [], {}, set(), []
        self.refusing = self.stopped = False

    def answer(self, request):
        query, given = request.get("query", ""), request.get("variables") or {}
        files = request.get("files") or {}
        self.history += map(json.loads, files.get("wandb-history.jsonl", {}).get("content", ()))
        for line in files.get("wandb-summary.json", {}).get("content", ()):
            self.summary = json.loads(line)
        if "upsertBucket" in query:
            self.ids.add(given["name"])
            project = {"name": "stagewise", "entity": {"name": "team"}}
            run = {"id": "1", "name": given["name"], "project": project}
            return {"upsertBucket": {"bucket": run}}
        if "RunResumeStatus" in query and not self.history:
            return {"model": {"bucket": None}}
        if "RunResumeStatus" in query:
            run = {
                "id": "1",
                "name": given["name"],
                "historyLineCount": len(self.history),
                "historyTail": json.dumps([json.dumps(self.history[-1])]),
                "summaryMetrics": json.dumps(self.summary),
                "wandbConfig": '{"t": 1}',
                "eventsLineCount": 0,
                "logLineCount": 0,
                "eventsTail": "[]",
                "config": "{}",
            }
            return {"model": {"bucket": run}}
        if "notifyScriptableRunAlert" in query:
            self.alerts.append(given["text"])
            return {"notifyScriptableRunAlert": {"success": True}}
        if "RunStoppedStatus" in query:
            return {"project": {"run": {"stopped": self.stopped}}}
        if "ArtifactType" in query.partition("(")[0]:
            return {"project": None}
        return {"viewer": {"id": "1", "entity": "team"}} if "viewer" in query else None


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(body) if body.startswith(b"\x1f\x8b") else body)
        data = self.server.answer(request)
        unknown = {"errors": [{"message": "not mocked"}]} if "query" in request else {}
        if "query" not in request and self.server.stopped:
            unknown = {"stopped": True}
        reply = json.dumps({"data": data} if data else unknown).encode()
        self.send_response(401 if self.server.refusing else 200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(logged_out, monkeypatch):
    with Server() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", KEY)
        yield server
        server.shutdown()


def offline_records(folder):
    """The records of a run folder's offline sessions, in order, by their type."""
    records = {}
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", path]
        for line in subprocess.check_output(command, timeout=60).splitlines():
            record = json.loads(line)
            records.setdefault(kind := record["type"], []).append(record[kind])
    return records


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_with_no_login_the_offline_run_has_every_stage_at_every_step(tmp_path, capsys):
    options = "wandb.mode=auto", "wandb.group=g", "model.layers=16", "wandb.tags=[x]"
    run = SimulatedRun(tmp_path, *options, slow_stage=2)
    tracker = run.train(1, 16, status=None)
    tracker.log(run.record(17, ranks=tuple(replace(rank, step_s=99.0) for rank in run.ranks)))
    tracker.close("completed")
    records = offline_records(tmp_path)
    [started], history = records["run"], [record["item"] for record in records["history"]]
    for logged, row in zip(history, run.rows(), strict=True):
        assert logged.items() >= row.items()
        assert all(0 < logged[f"stage/{n}/utilization"] < 1 for n in range(4))
    config = started["config"]["update"]
    assert (config["resolved"]["model"]["layers"], config["plan"]["cuts"]) == (16, [4, 8, 12])
    assert (started["run_group"], started["tags"]) == ("g", ["x", "emulated"])
    assert history[-1]["overview/timeline._type"] == "html-file"
    assert history[-1]["Custom Chart Tables/overview/utilization_table.nrows"] == 4 * 15
    [alert], summary = records["alert"], run.read("summary.json")
    assert alert["text"] == summary["findings"][0]["message"]
    final = {k: v for record in records["summary"] for k, v in record["update"].items()}
    assert final["train/step_s"] == summary["train/step_s"] < 99
    shown = capsys.readouterr().out
    assert f"no login. To upload this run: wandb sync {tmp_path}/wandb/offline-run-" in shown


def test_a_recut_is_shown_with_its_promised_and_its_measured_gain(tmp_path):
    run = SimulatedRun(tmp_path, "wandb.mode=offline")
    tracker = run.train(1, 2, status=None)
    made = Recut(3, (2, 4, 6), (2, 4, 5.5), 0.2, 0.18, 1.5), Recut(3, (2, 4, 5.5), (2, 4, 6), 0.1)
    tracker.note(recuts=[recut.to_json() for recut in made])
    tracker.log(run.record(3))
    tracker.close("completed")
    records = offline_records(tmp_path)
    [alert], history = records["alert"], [record["item"] for record in records["history"]]
    assert alert["text"].endswith("That promised 20% of the step, and won 18%.")
    assert [row["pipeline/recuts"] for row in history] == [0, 0, 2]
    assert history[-1]["overview/recuts.nrows"] == 2


def test_real_ranks_give_wandb_every_stages_utilization_at_every_step(tmp_path):
    options = ["model=emulated", "model.layers=2", "schedule.microbatches=2", "train.steps=4"]
    command = [sys.executable, "-m", "trainer", *options, "mesh.pp=2", f"run.dir={tmp_path}"]
    subprocess.run(command, check=True, timeout=180)
    history = [record["item"] for record in offline_records(tmp_path)["history"]]
    assert [row["step"] for row in history] == [1, 2, 3, 4]
    for row, stage in itertools.product(history, ("stage/0/", "stage/1/")):
        assert 0 < row[stage + "utilization"] < 1
        assert min(row.get(stage + part, 0) for part in PARTS) > -1e-6
        assert sum(row.get(stage + part, 0) for part in PARTS) == pytest.approx(row["train/step_s"])


def test_offline_a_run_has_each_step_once_however_it_was_cut_off(tmp_path):
    run = SimulatedRun(tmp_path, "wandb.mode=offline")
    orphan = run.train(1, 4, status=None)._wandb._child  # rank 0 dies before any checkpoint
    until(lambda: list(tmp_path.glob("wandb/stagewise.json")))
    orphan.communicate(timeout=60)

    known = None, run.read("wandb/stagewise.json").get("unfinished")
    killed = psutil.Process(run.train(1, 9, status=None)._wandb._child.pid)  # the whole job dies
    until(lambda: run.read("wandb/stagewise.json").get("unfinished") not in known)
    for process in [*killed.children(recursive=True), killed]:
        process.kill()

    run.train(7, 12)
    records = offline_records(tmp_path)
    assert [record["item"]["step"] for record in records["history"]] == list(range(1, 13))
    assert len({record["run_id"] for record in records["run"]}) == 1


def test_online_a_resume_continues_the_run_with_each_step_once(tmp_path, server, capsys):
    run = SimulatedRun(tmp_path / "run", "wandb.mode=auto", "model.layers=16", slow_stage=2)
    run.train(1, 16)
    run.train(13, 20)
    assert [row["step"] for row in server.history] == list(range(1, 21))
    [run_id] = server.ids
    assert f"/team/stagewise/runs/{run_id}" in capsys.readouterr().out
    assert "stage 2" in server.alerts[0]
    files = [path for path in run.folder.rglob("*") if path.is_file()]
    assert not [path for path in files if KEY.encode() in path.read_bytes()]


@pytest.mark.parametrize(("switch", "sessions"), [("offline", 1), ("disabled", 0)])
def test_nothing_is_uploaded_after_wandbs_own_command_turned_that_off(
    tmp_path, server, monkeypatch, capsys, switch, sessions
):
    monkeypatch.chdir(tmp_path)
    subprocess.run([sys.executable, "-m", "wandb", switch], check=True, timeout=60)
    SimulatedRun(tmp_path / "run", "wandb.mode=auto").train(1, 3)
    assert not server.ids and not server.history
    assert len(list(tmp_path.glob("run/wandb/offline-run-*"))) == sessions
    assert "no login" not in capsys.readouterr().out


def test_a_diverged_run_leaves_a_sweep_nothing_to_rank_it_by(tmp_path, server):
    run = SimulatedRun(tmp_path / "run", "wandb.mode=auto")
    tracker = run.train(1, 2, status=None)
    tracker.log(run.record(3, loss=None, grad_norm=0.0))
    tracker.log(run.record(4, loss=90.0))
    tracker.note(diverged=True)
    tracker.close("failed", "The run has diverged.")
    assert [row.get("train/loss") for row in server.history] == [6, 3, None, 90]
    assert server.summary["status"] == "failed"
    assert server.summary.get("train/loss") is server.summary.get("train/tokens_per_s") is None


def test_the_stop_button_reaches_the_run(tmp_path, server, capsys):
    server.stopped = True
    tracker = SimulatedRun(tmp_path / "run", "wandb.mode=online").train(1, 3, status=None)
    until(lambda: tracker.stop_requested)
    tracker.close("stopped")
    assert "W&B has asked the run to stop." in capsys.readouterr().out


def test_a_renamed_folder_keeps_its_wandb_run_whole(tmp_path):
    run = SimulatedRun(tmp_path / "old", "wandb.mode=offline")
    tracker = run.train(1, 3, status=None)
    until(lambda: (run.folder / "wandb/stagewise.json").exists())
    run.folder.rename(tmp_path / "new")
    tracker.log(run.record(4), evaluation_follows=True)
    tracker.log_evaluation(4, {"eval/loss": 1.5, "eval/web/loss": 1.25})
    tracker.close("completed")
    assert not run.folder.exists()
    history = [record["item"] for record in offline_records(tmp_path / "new")["history"]]
    assert [row["step"] for row in history] == [1, 2, 3, 4] and history[-1]["eval/loss"] == 1.5
    assert history[-1]["eval/web/loss"] == 1.25


def test_a_server_that_refuses_leaves_an_offline_run(tmp_path, server, capsys):
    server.refusing = True
    SimulatedRun(tmp_path, "wandb.mode=online").train(1, 3)
    assert "W&B is offline, as it could not connect" in capsys.readouterr().out
    assert len(offline_records(tmp_path)["history"]) == 3


@pytest.mark.parametrize("fate", [signal.SIGSTOP, signal.SIGKILL])
def test_training_goes_on_when_wandb_hangs_or_dies(tmp_path, fate, capsys, monkeypatch):
    monkeypatch.setitem(wandb_link._PATIENCE_S, "completed", 0.1)
    run = SimulatedRun(tmp_path, "wandb.mode=offline")
    tracker = run.tracker(1, 200)
    follower = psutil.Process(tracker._wandb._child.pid)
    follower.send_signal(fate)
    for step in range(1, 201):
        tracker.log(run.record(step))
    tracker.close("completed")
    assert len(run.rows()) == 200 and not follower.is_running()
    assert capsys.readouterr().out.count("W&B broke off") == 1
