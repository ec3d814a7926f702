"""Ranks started by hand, with the variables that outside launchers set."""

import os
import shlex
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from tests.launch.jobs import SMALL, STAGEWISE, wait_for
from tests.transformers_backend import tiny
from trainer.config import stored
from trainer.config.compose import compose
from trainer.errors import InputError
from trainer.launch import handover, processes
from trainer.launch.place import Place, detect
from trainer.launch.rank import check_agreement
from trainer.launch.wire import reserved_port

SRUN = {
    "SLURM_JOB_ID": "100",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "20",
    "SLURM_STEP_TASKS_PER_NODE": "8(x2),4",
    "SLURM_STEP_NODELIST": "rack[1-2]-gpu[07,09],spare",
    "SLURM_PROCID": "17",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "2",
}


@pytest.fixture
def rank(launch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def rank(number, *overrides, size=2, parent=(), small=SMALL, words=()):
        place = {"RANK": number, "LOCAL_RANK": 0, "WORLD_SIZE": size, "LOCAL_SIZE": size}
        place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        command = [*parent, *STAGEWISE, "--local_rank=0", *words, *small, "run.dir=run", *overrides]
        return launch(command, {name: str(value) for name, value in place.items()})

    return rank


def test_srun_is_detected_but_not_a_batch_script_or_a_shell(monkeypatch):
    for name, value in SRUN.items():
        monkeypatch.setenv(name, value)
    assert detect() == Place("srun", 17, 20, 1, 4, "rack1-gpu07", 16600)
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "1")
    assert detect() is None
    monkeypatch.delenv("SLURM_STEP_NUM_TASKS")
    assert detect(lone_task=True) is None


@pytest.mark.parametrize(
    ("task", "ranks"), [("bash --norc", "1"), ("sh", "1"), ("bash job.sh", "20"), ("PYTHON", "20")]
)
def test_srun_with_a_terminal_is_a_launch_unless_its_task_is_a_shell(task, ranks, tmp_path):
    count = "from trainer.launch.place import detect; print(getattr(detect(), 'size', 1))"
    python = shlex.join([sys.executable, "-c", count])
    (tmp_path / "job.sh").write_text(script := f"{python}\ntrue\n")
    done = subprocess.run(
        ["sh", "-c", f"export SLURM_TASK_PID=$$; exec {task.replace('PYTHON', python)}"],
        env={**os.environ, **SRUN, "SLURM_PROCID": "0", "SLURM_PTY_PORT": "40000"},
        cwd=tmp_path,
        input=script,
        capture_output=True,
        text=True,
    )
    assert done.stdout.strip() == ranks


def test_mpirun_is_refused(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "4")
    with pytest.raises(InputError, match="each process would train alone"):
        detect()


def test_the_odd_host_is_named_even_if_it_is_the_first():
    views = [("a", {"plan": "1", "data": "x"}), *[(h, {"plan": "1", "data": "y"}) for h in "bc"]]
    with pytest.raises(InputError, match="data: rank 0 on a has x, but .* b has y. Give a "):
        check_agreement(views)
    check_agreement(views[1:])


def test_ranks_with_different_overrides(rank, tmp_path):
    for job in [rank(0, "optim.lr=0.1"), rank(1, "optim.lr=0.2")]:
        assert "disagree on optim.lr: rank 1 on" in job.finish(2)
    assert not (tmp_path / "run").exists()


def _with_another(name, folder):
    package = folder / "other" / f"{name}-99.0.dist-info"
    package.mkdir(parents=True)
    (package / "METADATA").write_text(f"Name: {name}\nVersion: 99.0\n")
    return ["env", f"PYTHONPATH={package.parent}"]


def test_ranks_with_different_versions(rank, tmp_path):
    for job in [rank(0), rank(1, parent=_with_another("deepspeed", tmp_path))]:
        assert "the version of deepspeed: rank 1 on" in job.finish(2)


@pytest.mark.parametrize(
    ("words", "backend", "status"),
    [([], "native", 0), ([], "transformers", 2), (["verify"], "transformers", 2)],
)
def test_the_version_of_transformers_counts_where_it_computes(
    rank, tmp_path, words, backend, status
):
    source = tiny.save_tiny(tiny.small_settings("llama"), tmp_path / "model")
    run = [arg for arg in SMALL if not arg.startswith(("model.", "data.", "train.global"))]
    run += [f"model.pretrained={source}", *tiny.documents(tmp_path), f"model.backend={backend}"]
    other = _with_another("transformers", tmp_path)
    for job in [rank(n, "train.steps=1", small=run, parent=other * n, words=words) for n in (0, 1)]:
        assert ("the version of transformers: rank 1 on" in job.finish(status)) == bool(status)


def test_a_mesh_that_does_not_match_the_world_size(rank):
    for job in [rank(number, "mesh.pp=2", "mesh.dp=2") for number in range(2)]:
        assert "mesh" in job.finish(2)


def test_one_rank_started_twice(rank):
    for job in [rank(number, size=3) for number in (0, 1, 1)]:
        assert "--node_rank" in job.finish(2)


def test_a_slurm_job_that_runs_out_of_time_before_a_step_is_not_requeued(launch):
    config = stored.dump(compose(["launcher=slurm", "launcher.gpus_per_node=0"]))
    with reserved_port() as port:
        place = {"SLURM_PROCID": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        place |= {
            "SLURM_STEP_NUM_TASKS": "2",
            "SLURM_STEP_TASKS_PER_NODE": "2",
            "SLURM_NODEID": "0",
        }
        command = [*processes.python_command("trainer.launch.worker"), "train"]
        job = launch(command, {**SRUN, **place, handover.CONFIG_VARIABLE: config})
        wait_for(psutil.Process(job.process.pid).net_connections)
        job.process.send_signal(signal.SIGUSR1)
        assert "before the first step" in job.finish(1)


def fake_deepspeed(*flags):
    """Two parents, with the command lines of `deepspeed` and of its node launcher."""
    runner = ["sh", "-c", f'shift {len(flags)}; "$@"; exit $?', "deepspeed", *flags]
    return [*runner, "sh", "-c", '"$@"; exit $?', "deepspeed.launcher.launch"]


def test_deepspeed_with_a_missing_hostfile(rank):
    job = rank(0, size=1, parent=fake_deepspeed("--hostfile", "nowhere"))
    assert "--hostfile nowhere does not exist" in job.finish(2)


def test_the_death_of_the_deepspeed_command_ends_its_ranks(rank, tmp_path):
    job = rank(0, "train.steps=100000", size=1, parent=fake_deepspeed())
    job.reach_step(tmp_path / "run", 1)
    job.process.terminate()
    assert "The launcher died" in job.finish(-signal.SIGTERM)


@pytest.mark.parametrize(
    ("override", "survives"),
    [
        ("optim.lr=3e-4", True),
        ("partition.cuts=[8,16.5]", True),
        ("wandb.tags=[a, b]", True),
        ("run.name='a b'", True),
        ("run.name='a,b'", False),
        ("run.name=$USER_NAME", False),
        ("model.args={a:1,b:2}", False),
    ],
)
def test_which_overrides_survive_pdsh(override, survives, tmp_path):
    """pdsh joins these words for a shell on each host. Here a local shell only prints them."""
    from deepspeed.launcher.multinode_runner import PDSHRunner

    words = PDSHRunner.parse_user_args(SimpleNamespace(args=SimpleNamespace(user_args=[override])))
    line = shlex.join(["printf", r"%s\n"]) + " " + " ".join(words)
    arrived = subprocess.check_output(["bash", "-c", line], text=True, cwd=tmp_path)
    assert (arrived.splitlines() == [override]) == survives
