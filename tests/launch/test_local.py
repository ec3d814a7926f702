"""How a job on one host ends. Most jobs start from this process, which imports only once."""

import os
import re
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.launch.jobs import BIN, SMALL, STAGEWISE, losses, rank_pids, steps, summary, wait_for
from trainer.config import stored
from trainer.config.compose import compose
from trainer.launch.start import start
from trainer.runs.rundir import LOCK_FILE
from trainer.training.preflight import ready

ENDLESS = "train.steps=100000"
_WAITING_MODEL = """
import os, time
while not os.path.exists("go"):
    time.sleep(0.05)
"""


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def train(folder):
    """Trains on two stages, and calls `meanwhile` after the second step."""

    def train(*overrides, meanwhile=None):
        config = ready(compose([*SMALL, "mesh.pp=2", f"run.dir={folder}", *overrides]))
        over = []

        def interfere():
            wait_for(lambda: over or len(steps(folder)) >= 2)
            if meanwhile and not over:
                meanwhile()
            try:
                wait_for(lambda: over, 60)
            except AssertionError:
                os.kill(psutil.Process(rank_pids(folder, 0)[-1]).ppid(), signal.SIGKILL)
                raise

        with ThreadPoolExecutor() as threads:
            interference = threads.submit(interfere)
            try:
                status = start(config)
            finally:
                over.append(True)
        interference.result()
        assert not any(psutil.pid_exists(pid) for rank in (0, 1) for pid in rank_pids(folder, rank))
        return status

    return train


def send(folder, rank, number):
    return lambda: os.kill(rank_pids(folder, rank)[-1], number)


def test_each_job_has_fresh_ranks_from_one_import(train, folder, capfd):
    parents = []

    def note_parent():
        parents.append(psutil.Process(rank_pids(folder, 0)[-1]).ppid())
        send(folder, 0, signal.SIGTERM)()

    assert train(ENDLESS, meanwhile=note_parent) == 143
    assert train(f"train.steps={len(steps(folder)) + 2}") == 0
    assert len(set(rank_pids(folder, 0))) == 2
    assert any("libtorch" in each.path for each in psutil.Process(parents[0]).memory_maps())
    assert summary(folder)["status"] == "completed"
    assert "loss" in capfd.readouterr().out


@pytest.mark.parametrize("rank", [0, 1])
def test_a_killed_rank_is_the_cause_and_its_peers_errors_are_not(train, folder, capfd, rank):
    assert train(ENDLESS, meanwhile=send(folder, rank, signal.SIGKILL)) == 1
    shown = capfd.readouterr()
    assert re.match(rf"Rank {rank} on \S+ was killed by SIGKILL.*memory", shown.err)
    assert "Connection" not in shown.out + shown.err
    assert summary(folder)["status"] == "failed"
    assert "SIGKILL" in summary(folder)["cause"]


FAULTY = """
import os, subprocess, torch

class Embed(torch.nn.Embedding):
    def forward(self, tokens, batch):
        return super().forward(tokens)

class Head(torch.nn.Linear):
    def forward(self, hidden, batch):
        if os.environ.get("RANK") == "1" and not hidden.is_meta:
            helper = subprocess.Popen(["sleep", "100"], start_new_session=True)
            raise KeyError(f"helper {helper.pid}")
        return super().forward(hidden).sum()

def build():
    return [Embed(256, 8), Head(8, 256)]
"""


def test_an_exception_is_shown_once_and_what_the_rank_started_ends(tmp_path, monkeypatch, capfd):
    (tmp_path / "faulty.py").write_text(FAULTY)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    job = ["model._target_=faulty.build", "mesh.pp=2", "partition=analytic", "wandb.mode=disabled"]
    assert start(ready(compose([*job, "hardware=cpu", "data.seq_len=16"]))) == 1
    shown = capfd.readouterr().err
    cause = re.search(r"^Rank 1 on \S+ failed: KeyError: 'helper (\d+)'\n\nTraceback", shown, re.M)
    assert cause, shown
    assert shown.count("Traceback") == 1
    assert not psutil.pid_exists(int(cause[1]))


def test_a_stopped_rank_is_named_with_who_waits_for_it(train, folder, capfd):
    freeze = send(folder, 1, signal.SIGSTOP)
    assert train(ENDLESS, "train.hang_timeout_s=4", meanwhile=freeze) == 1
    head, culprit, waiting, *_ = capfd.readouterr().err.splitlines()
    assert "train.hang_timeout_s" in head
    assert re.match(r"  rank 1 on \S+ is not answering", culprit)
    assert re.match(r"  rank 0 on \S+ is waiting for", waiting)
    assert "most recent call first" in (folder / "logs/rank-0.log").read_text()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_saves_and_is_never_restarted(train, folder, number):
    status = train(
        ENDLESS, "launcher.max_restarts=2", meanwhile=lambda: os.kill(os.getpid(), number)
    )
    assert status == 128 + number
    assert summary(folder)["status"] == "stopped"
    assert (folder / f"checkpoints/step-{len(steps(folder))}").is_dir()
    assert len(rank_pids(folder, 0)) == 1


def test_a_second_ctrl_c_does_not_wait_for_the_step(train, folder):
    def insist():
        send(folder, 1, signal.SIGSTOP)()
        for _ in range(2):
            time.sleep(0.3)
            os.kill(os.getpid(), signal.SIGINT)

    assert train(ENDLESS, meanwhile=insist) == 130
    assert summary(folder)["status"] == "stopped"
    assert not list(folder.glob("checkpoints/step-*"))


def test_a_restart_resumes_even_under_resume_never(train, folder, capfd):
    job = ("train.steps=40", "checkpoint.every=1", "checkpoint.resume=never")
    assert train(*job, "launcher.max_restarts=1", meanwhile=send(folder, 1, signal.SIGKILL)) == 0
    assert "Restart 1 of 1" in capfd.readouterr().err
    assert [step["step"] for step in steps(folder)] == list(range(1, 41))


def test_a_refusal_is_not_restarted_and_leaves_the_earlier_run_as_it_was(train, folder, capfd):
    assert train("train.steps=2") == 0
    before = losses(folder)
    weights = folder / "checkpoints/step-2/rank-00000.safetensors"
    weights.write_bytes(weights.read_bytes()[::-1])  # only the ranks read checksums
    assert train("train.steps=4", "launcher.max_restarts=2") == 2
    assert "does not match its checksum" in capfd.readouterr().err
    assert len(rank_pids(folder, 0)) == 2
    assert stored.load(folder / "resolved.yaml").train.steps == 2
    assert summary(folder)["status"] == "completed"
    assert losses(folder) == before


def test_a_killed_launcher_leaves_nothing_and_frees_the_folder(launch, train, folder, tmp_path):
    (tmp_path / "trainer.py").write_text("raise SystemExit('shadowed')")
    overrides = [*SMALL, "mesh.pp=2", ENDLESS, f"run.dir={folder}"]
    job = launch([BIN / "stagewise", *overrides, "wandb.mode=offline"])
    job.reach_step(folder, 2)
    assert "in use by a live job" in launch([BIN / "stagewise", *overrides]).finish(2)
    send(folder, 1, signal.SIGSTOP)()
    job.process.kill()
    job.finish(-signal.SIGKILL)
    assert "launcher died" in summary(folder)["cause"]
    assert train("train.steps=2") == 0


def test_ctrl_c_before_the_first_step_leaves_a_completed_run_completed(launch, train, folder):
    assert train("train.steps=2") == 0
    job = launch([*STAGEWISE, *SMALL, ENDLESS, f"run.dir={folder}"])
    wait_for(lambda: f'"pid": {job.process.pid}' in (folder / LOCK_FILE).read_text())
    os.killpg(job.process.pid, signal.SIGINT)
    job.finish(130)
    assert summary(folder)["status"] == "completed"


def test_ctrl_c_before_the_first_step(launch, folder):
    job = launch([*STAGEWISE, *SMALL, ENDLESS, f"run.dir={folder}"])
    wait_for((folder / "resolved.yaml").exists)
    os.killpg(job.process.pid, signal.SIGINT)
    assert job.finish(130).strip() == "Stopped by SIGINT before the first step."
    assert summary(folder)["status"] == "stopped"


def test_imports_for_ranks_start_during_preflight_and_end_with_it(launch, folder, tmp_path):
    (tmp_path / "slow.py").write_text(_WAITING_MODEL)
    job = launch([*STAGEWISE, "model=custom", "model._target_=slow.build", f"run.dir={folder}"])

    def has_torch(process):
        return any("libtorch" in part.path for part in process.memory_maps())

    wait_for(lambda: any(map(has_torch, psutil.Process(job.process.pid).children())))
    (tmp_path / "go").touch()
    assert "slow.build" in job.finish(2)
