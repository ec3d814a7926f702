"""The job script, run by bash with stand-ins for SLURM's commands."""

import os
import subprocess
from pathlib import Path

import pytest

from trainer import console
from trainer.config import stored
from trainer.config.compose import compose
from trainer.errors import InputError
from trainer.launch import handover, outside, worker
from trainer.launch.causes import Ending
from trainer.launch.cluster import sbatch, slurm
from trainer.launch.place import Place
from trainer.launch.start import start


def job(*overrides):
    return compose(["launcher=slurm", *overrides])


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    (tmp_path / "it's $here").mkdir()
    monkeypatch.chdir(tmp_path / "it's $here")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def stand_in(name, body):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)

    for name in ("sbatch", "squeue", "srun", "scontrol"):
        stand_in(name, "")
    return stand_in


def run_script(config):
    script = sbatch.script(config, "train")
    environment = {**os.environ, "SLURM_JOB_ID": "42"}
    return subprocess.run(["bash", "-c", script], env=environment, capture_output=True, cwd="/")


def test_directives():
    config = job(
        *("launcher.nodes=8", "launcher.gpus_per_node=4", "launcher.time=1-12"),
        *("launcher.account='my \"lab\"'", "launcher.sbatch={cpus_per_task:8,exclusive:true}"),
    )
    lines = sbatch.script(config, "train").splitlines()
    assert {line.removeprefix("#SBATCH ") for line in lines} >= {
        *("--nodes=8", "--ntasks-per-node=4", "--gpus-per-node=4", "--time=1-12", "--requeue"),
        *('--account="my \\"lab\\""', "--cpus-per-task=8", "--exclusive", "--signal=USR1@120"),
    }


def test_users_text_reaches_the_ranks_whole(stand_in):
    stand_in("srun", 'echo "$GREETING"; pwd; printf %s "$STAGEWISE_CONFIG"')
    config = job("wandb.tags=['a b','$(id)',\"it's\"]", "launcher.setup=['export GREETING=hello']")
    greeting, folder, handed = run_script(config).stdout.decode().split("\n", 2)
    assert (greeting, folder) == ("hello", os.getcwd())
    assert stored.loads(handed) == config


@pytest.mark.parametrize(
    ("status", "overrides", "requeued"),
    [(138, [], True), (138, ["checkpoint.enabled=false"], False), (143, [], False), (1, [], False)],
)
def test_requeue_only_after_saving_at_the_time_limit(stand_in, status, overrides, requeued):
    stand_in("srun", f"kill -USR1 $PPID; exit {status}")
    stand_in("scontrol", 'echo "$@"')
    result = run_script(job(*overrides))
    assert (result.returncode, result.stdout) == (status, b"requeue 42\n" * requeued)


def test_a_dry_run_submits_nothing_and_shows_no_secret(stand_in, capsys):
    stand_in("sbatch", "touch submitted")
    assert start(job("launcher.dry_run=true", "launcher.setup=['export HF_TOKEN=hunter2']")) == 0
    script = capsys.readouterr().out
    assert script.startswith("#!/bin/bash\n#SBATCH")
    assert "hunter2" not in script
    assert not os.path.exists("submitted")


def test_the_script_that_slurm_keeps_holds_no_secret(stand_in):
    stand_in("sbatch", "cat > script; bash script > output; echo 42")
    stand_in("srun", 'echo "$HF_TOKEN $STAGEWISE_HELD_BACK"')
    model = ["model._target_=mine.build", "model.args.password=open-sesame"]
    slurm.submit(job(*model, "launcher.setup=['export HF_TOKEN=hunter2']"))
    for secret in ("hunter2", "open-sesame"):
        assert secret not in Path("script").read_text()
        assert secret in Path("output").read_text()
    assert Path("output").read_text().startswith("hunter2 ")


def test_submitting(stand_in, tmp_path):
    config = job(f"run.dir={tmp_path}/run")
    stand_in("sbatch", "echo '42;cluster'")
    assert slurm.submit(config) == "42"
    stand_in("squeue", f"echo 42 {sbatch.folder_tag(config.run.dir)}")
    with pytest.raises(InputError, match="scancel 42"):
        slurm.submit(config)
    stand_in("sbatch", "echo 'Invalid partition name' >&2; exit 1")
    with pytest.raises(InputError, match="Invalid partition name"):
        slurm.submit(job())


def test_waiting_outlasts_a_busy_controller(stand_in, monkeypatch):
    monkeypatch.setattr(slurm, "_POLL_S", 0)
    stand_in("squeue", "echo >>calls; case $(wc -l <calls) in 1) echo 42;; 2) exit 1;; esac")
    slurm.wait(["42"])
    assert os.path.getsize("calls") == 3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["launcher.time=2h"], "not a time"),
        (["launcher.time=1:00", "launcher.signal_s=60"], "leaves nothing"),
        (["launcher.sbatch={ntasks:3}"], "launcher.nodes"),
        (["launcher.sbatch={wrap:date}"], "launcher.setup"),
        (["launcher.sbatch={c:3}"], "long option"),
        (["launcher.account='a\nb'"], "line break"),
        (["launcher.nodes=3", "launcher.gpus_per_node=0", "mesh.pp=2", "mesh.dp=2"], "divide"),
    ],
)
def test_refusals(overrides, message):
    with pytest.raises(InputError, match=message):
        sbatch.options(job(*overrides))


@pytest.mark.parametrize(
    ("further", "cores"),
    [
        ("{}", 4),
        ("{exclusive:user}", 4),
        ("{cpus-per-task:12}", 12),
        ("{cpus-per-gpu:6}", None),
        ("{exclusive:true}", None),
    ],
)
def test_a_gpu_gets_several_cores_unless_they_are_chosen(further, cores):
    assert sbatch.options(job(f"launcher.sbatch={further}")).get("cpus-per-task") == cores


@pytest.mark.parametrize(
    ("further", "gpus"),
    [
        ("{gres-flags:enforce-binding}", 8),
        ("{gres:'lscratch:100'}", 8),
        ("{gres:'gpumem:20g'}", 8),
        ("{gpus:null}", 8),
        ("{gres:'lscratch:100,gpu:a100:8'}", None),
        ("{gpus-per-task:1}", None),
    ],
)
def test_only_another_request_for_gpus_replaces_ours(further, gpus):
    config = job("launcher.gpus_per_node=8", f"launcher.sbatch={further}")
    assert sbatch.options(config).get("gpus-per-node") == gpus


@pytest.mark.parametrize(("granted", "passed"), [(None, b"unset\n"), ("6", b"6\n")])
def test_srun_is_never_held_to_one_core(stand_in, monkeypatch, granted, passed):
    stand_in("srun", 'echo "${SRUN_CPUS_PER_TASK-unset}"')
    if granted:
        monkeypatch.setenv("SLURM_CPUS_PER_TASK", granted)
    assert run_script(job("launcher.sbatch={exclusive:true}")).stdout == passed


def test_the_keys_beat_sbatchs_variables(stand_in, monkeypatch):
    stand_in("sbatch", "env | grep -o '^SBATCH_[A-Z_]*' > seen; echo 42")
    beaten = ("PARTITION", "TIMELIMIT", "GPUS", "NO_REQUEUE", "MEM_PER_CPU", "EXCLUSIVE", "SIGNAL")
    for name in (*beaten, "ACCOUNT", "JOB_NAME"):
        monkeypatch.setenv(f"SBATCH_{name}", "1")
    monkeypatch.setenv("SBATCH_GRES", "gpu:1")
    further = "launcher.sbatch={mem:0,exclusive:false}"
    slurm.submit(job("launcher.partition=big", "launcher.time=30", further))
    assert set(Path("seen").read_text().split()) == {"SBATCH_ACCOUNT", "SBATCH_JOB_NAME"}


def test_the_job_inherits_deepspeed_env(stand_in):
    stand_in("sbatch", 'printf %s "$MY_FABRIC" > seen; echo 42')
    Path(".deepspeed_env").write_text("MY_FABRIC=efa\n")
    slurm.submit(job())
    assert Path("seen").read_text() == "efa"


def test_min_nodes_asks_for_a_range_and_fewer_nodes_get_an_open_layout(monkeypatch):
    given = ["launcher.min_nodes=2", "launcher.nodes=4", "mesh.pp=4", "train.micro_batch_size=2"]
    config = compose([*given, "train.global_batch_size=24"])
    assert "#SBATCH --nodes=2-4" in sbatch.script(config, "train").splitlines()
    served = []
    monkeypatch.setattr(handover, "take", lambda: (config, ""))
    monkeypatch.setattr(outside, "serve", lambda config, *_: served.append(config) or Ending(0))
    for size in (4, 3):
        place = Place("srun", 0, size, 0, 1, "node1", 1)
        monkeypatch.setattr(worker, "detect", lambda lone_task, place=place: place)
        monkeypatch.setattr("sys.argv", ["worker", "train"])
        monkeypatch.setattr(console, "guard_streams", lambda: None)
        with pytest.raises(SystemExit):
            worker.main()
    kept = [(c.mesh.pp, c.train.micro_batch_size, c.train.global_batch_size) for c in served]
    assert kept == [(4, 2, 24), (None, None, 24)]
