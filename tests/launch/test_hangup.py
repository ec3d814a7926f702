"""A closed terminal makes a job save and stop, unless it runs under nohup."""

import os
import pty
import shlex
import signal
import sys

import pytest

from tests.launch.jobs import SMALL, STAGEWISE, steps, summary, wait_for
from tests.launch.test_outside import fake_deepspeed
from trainer.launch.wire import reserved_port

JOB = [*STAGEWISE, *SMALL, "train.steps=100000", "run.dir=run"]
# Takes a terminal as a login shell does, whether or not the tests run under nohup.
LOGIN = (
    "import os, signal, sys; signal.signal(signal.SIGHUP, signal.SIG_DFL); "
    "terminal = os.open(sys.argv[1], os.O_RDWR); [os.dup2(terminal, n) for n in range(3)]; "
    "os.execvp('sh', ['sh', '-c', sys.argv[2] + '; true'])"
)


@pytest.fixture
def close_terminal_of(launch, tmp_path):
    """Starts a command in a terminal, and closes the terminal after the second step."""

    def close_terminal_of(command, environment=None):
        window, terminal = pty.openpty()
        login = [sys.executable, "-c", LOGIN, os.ttyname(terminal), shlex.join(command)]
        job = launch(login, environment)
        job.reach_step(tmp_path / "run", 2)
        os.close(terminal)
        os.close(window)
        assert job.process.wait(30) == -signal.SIGHUP
        return job

    return close_terminal_of


def assert_saved_at_the_end(job, folder):
    wait_for(lambda: not job.processes())
    assert summary(folder)["status"] == "stopped"
    assert (folder / f"checkpoints/step-{len(steps(folder))}").is_dir()


def test_a_local_job_saves(close_terminal_of, tmp_path):
    assert_saved_at_the_end(close_terminal_of([*JOB, "mesh.pp=2"]), tmp_path / "run")


def test_a_job_saves_although_the_hangup_kills_deepspeed(close_terminal_of, tmp_path):
    with reserved_port() as port:
        place = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_PORT": str(port)}
        place["MASTER_ADDR"] = "127.0.0.1"
        slow = ["model=emulated", "model.layers=1", "model.forward_ms=500"]
        slow += [word for word in JOB[len(STAGEWISE) :] if not word.startswith("model.")]
        job = close_terminal_of([*fake_deepspeed(), *STAGEWISE, *slow], place)
    assert_saved_at_the_end(job, tmp_path / "run")


def test_under_nohup_a_job_trains_on(close_terminal_of, tmp_path):
    job = close_terminal_of(["nohup", *JOB, "mesh=single"])
    closed_at = len(steps(tmp_path / "run"))
    wait_for(lambda: len(steps(tmp_path / "run")) > closed_at + 100 or not job.processes())
    assert job.processes()
    assert not list(tmp_path.glob("run/checkpoints/step-*"))
