"""`launcher.min_nodes`: which hosts a job starts on, with scripted agents in place of real ones."""

import json
import os
import shlex
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.launch.jobs import wait_for
from trainer.cli import main
from trainer.config import stored
from trainer.config.compose import compose
from trainer.errors import InputError
from trainer.launch.cluster import elastic, hosted, hosts
from trainer.launch.cluster.progress import ProgressReader
from trainer.launch.handover import CONFIG_VARIABLE
from trainer.launch.signals import Stop
from trainer.runs.files import RUNNING, write_json

ALL = ["alpha", "beta", "gamma"]
JOB = ["launcher.hostfile=hosts", "launcher.min_nodes=2", "mesh.pp=3", "run.dir=run"]


def set_pace(on_two, on_three):
    paces = {2: on_two, 3: on_three}
    progress = {n: {"steps_left": 1000, "step_s": 1, "tokens_per_s": paces[n]} for n in paces}
    Path("pace.json").write_text(json.dumps(progress))


def starts():
    lines = Path("starts").read_text().split("\n")[:-1] if Path("starts").exists() else []
    return [json.loads(line) for line in lines]


def await_start(number):
    wait_for(lambda: len(starts()) >= number, 20)
    return list(starts()[number - 1]["hosts"])


@pytest.fixture
def begin(tmp_path, monkeypatch):
    """Starts the job on a thread, and returns the future of its ending."""
    monkeypatch.chdir(tmp_path)
    agent = shlex.join([sys.executable, "-I", str(Path(__file__).with_name("scripted_agent.py"))])
    Path("ssh").write_text(f'#!/bin/sh\nexec {agent} "$@"\n')
    Path("ssh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(hosted, "BEAT_S", 0.02)
    monkeypatch.setattr(elastic, "RETRY_S", 0.1)
    monkeypatch.setattr(elastic, "HANG_UP_S", 0)
    monkeypatch.setattr(elastic, "lease_s", lambda config: 0)
    set_pace(on_two=2, on_three=3)
    stop = Stop()
    job = hosted.HostedJob("train", dict.fromkeys(ALL, 1), {}, stop)
    with ThreadPoolExecutor(1) as thread:
        yield lambda: thread.submit(elastic.ElasticStarts(compose(JOB), job).attempt)
        stop.merge(15)


def finish(job):
    Path("finish").touch()
    assert job.result(20).status == 0


def test_a_job_shrinks_and_grows_and_keeps_the_given_mesh_for_all_hosts(begin):
    job = begin()
    assert await_start(1) == ALL
    Path("down-beta").touch()
    assert await_start(2) == ["alpha", "gamma"]
    Path("down-beta").unlink()
    assert await_start(3) == ALL
    finish(job)
    configs = [stored.loads(start["environment"][CONFIG_VARIABLE]) for start in starts()]
    assert [config.mesh.pp for config in configs] == [3, None, 3]


def test_a_host_that_made_the_job_slower_is_used_only_in_place_of_another(begin):
    set_pace(on_two=3, on_three=2)
    job = begin()
    await_start(1)
    time.sleep(0.5)  # for its pace to be seen
    Path("down-beta").touch()
    await_start(2)
    Path("down-beta").unlink()
    time.sleep(1)
    assert len(starts()) == 2
    Path("down-gamma").touch()
    assert await_start(3) == ["alpha", "beta"]
    finish(job)


def test_growing_does_not_pay_near_the_end():
    present = elastic.Pace(ranks=2, tokens_per_s=100, start_s=60)
    assert elastic.growing_pays(present, left_s=400, ranks=3, known=None)
    assert not elastic.growing_pays(present, left_s=300, ranks=3, known=None)


@pytest.mark.parametrize(
    ("down", "refuse", "why"),
    [
        (["beta", "gamma"], "", "Waiting for beta, gamma: launcher.min_nodes=2, and 1 of"),
        (["gamma"], "2", "Waiting for gamma: the job was refused on alpha, beta"),
    ],
)
def test_a_job_that_the_rest_cannot_hold_waits_and_says_why(begin, monkeypatch, down, refuse, why):
    told = []
    monkeypatch.setattr(elastic.causes, "tell", told.append)
    job = begin()
    await_start(1)
    Path("refuse").write_text(refuse)
    for host in down:
        Path(f"down-{host}").touch()
    wait_for(lambda: any(why in line for line in told), 20)
    for host in down:
        Path(f"down-{host}").unlink()
    wait_for(lambda: len(starts()) > 1 and list(starts()[-1]["hosts"]) == ALL, 20)
    finish(job)


def test_the_next_host_takes_over_only_a_folder_that_it_sees(begin):
    job = begin()
    await_start(1)
    Path("down-alpha").touch()
    assert await_start(2) == ["beta", "gamma"]
    finish(job)
    for name in ("finish", "down-alpha"):
        Path(name).unlink()
    Path("private").touch()
    job = begin()
    await_start(3)
    Path("down-alpha").touch()
    assert "Only alpha has the checkpoints" in job.result(20).cause and len(starts()) == 3


@pytest.mark.parametrize("down", [["alpha"], ["beta", "gamma"]])
def test_the_first_start_needs_the_first_host_and_enough_others(begin, down):
    for host in down:
        Path(f"down-{host}").touch()
    assert f"Cannot start on {down[0]}" in begin().result(20).cause and not starts()


def test_a_wrong_input_is_not_waited_out(begin):
    Path("refuse").write_text("2 3")
    Path("down-gamma").touch()
    assert begin().result(20).status == 2


@pytest.mark.parametrize(
    ("more", "named"),
    [
        ("checkpoint.enabled=false", "writes none"),
        ("schedule.microbatches=4", "Give train.global_batch_size"),
        ("launcher.min_nodes=4", "more than the 3 hosts"),
    ],
)
def test_refusals(tmp_path, monkeypatch, more, named):
    monkeypatch.chdir(tmp_path)
    Path("hosts").write_text("".join(f"{host} slots=1\n" for host in ALL))
    with pytest.raises(InputError, match=named):
        hosts.devices(compose([*JOB, more]))


def test_a_run_that_had_shrunk_is_planned_for_all_hosts_again(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("hosts").write_text("".join(f"{host} slots=1\n" for host in ALL))
    shrunk = compose([*JOB, "mesh.pp=2", "mesh.tp=1", "mesh.dp=1", "partition=analytic"])
    Path("run").mkdir()
    Path("run/resolved.yaml").write_text(stored.dump(shrunk))
    assert main(["plan", "--json", "--from", "run"]) == 0
    assert json.loads(capsys.readouterr().out)["mesh"]["pp"] == 3


def test_progress_counts_only_the_warm_steps_of_this_start(tmp_path):
    def log(steps):
        rows = [{"step": n, "train/step_s": n, "train/tokens_per_s": 10 * n} for n in steps]
        (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    log(range(1, 9))
    write_json(tmp_path / RUNNING, {"planned_steps": 100, "starts": [1]})
    os.utime(tmp_path / RUNNING, (0, 0))
    reader = ProgressReader(tmp_path)
    assert reader.read() is None
    write_json(tmp_path / RUNNING, {"planned_steps": 100, "starts": [1, 9]})
    assert reader.read() == {"steps_left": 92}
    log(range(1, 14))
    assert reader.read() == {"steps_left": 87, "step_s": 12, "tokens_per_s": 120}
