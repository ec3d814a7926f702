import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from trainer.cli import main
from trainer.config import stored

ROOT = Path(__file__).parents[1]
QUICK = ["model=emulated", "model.layers=2", "hardware=cpu", "wandb.mode=disabled"]
QUICK += ["schedule.microbatches=2", "train.steps=2"]


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def python(*arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=180)


@pytest.mark.parametrize(
    ("arguments", "status", "shown"),
    [
        (["--help"], 0, "pp4_32layers"),
        (["mesh.pp=16"], 2, "mesh.pp=16"),
        (["plan", "hardware=h100", "model=gpt2", "mesh=single"], 0, "Predicted"),
    ],
)
def test_answers_come_without_torch(arguments, status, shown):
    done = python("-X", "importtime", "-m", "trainer", *arguments)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == status
    assert shown in done.stdout + done.stderr
    assert "trainer.cli" in imported
    assert not imported & {"torch", "deepspeed", "wandb", "transformers"}


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ("--frobnicate", "--frobnicate"),
        ("--json", "--json goes with"),
        ("--from nowhere", "nowhere"),
        ("--config-dir nowhere", "not a folder"),
        ("--config-name nothing", "nothing"),
        ("hydra.nothing=1", "hydra.nothing"),
        ("plan --json train.stpes=1", "train.steps"),
        ("verify -m mesh=pp2,pp4", "-m goes with"),
        ("verify launcher=slurm", "srun stagewise verify"),
        ("report", "DIR"),
        ("trian mesh=pp2", "Did you mean to train?"),
        ("plna", "Did you mean stagewise plan?"),
        ("EXPROT --merge run out", "Did you mean stagewise export?"),
        ("evaluate run", "Did you mean stagewise eval?"),
        ("xyzzy", "plan, verify, doctor, prepare, eval, generate, report and export"),
        ("mesh=pp2 plan", "must come first"),
        ("eval", "RUN_OR_CHECKPOINT"),
        ("generate nowhere --prompt a", "nowhere"),
        ("generate run --max-tokens 0", "Use 1 or more"),
        ("generate run --temperature -1", "Use 0 for the likeliest"),
        ("generate run --temperature nan", "Use 0 for the likeliest"),
        ("generate run --prompt caf\udce9", "not valid UTF-8"),
        ("eval nowhere mesh=pp2", "nowhere"),
        ("export --best nowhere out", "nowhere"),
        ("export nowhere out --merge", "nowhere"),
    ],
)
def test_a_wrong_command_exits_2_with_a_message(arguments, told, capsys, tmp_path):
    assert main(arguments.split()) == 2
    out, err = capsys.readouterr()
    assert (out, list(tmp_path.iterdir())) == ("", [])
    assert told in err


def test_hydras_flags(capsys, caplog, monkeypatch):
    caplog.set_level(logging.WARNING)  # --info changes the root logger; these two restore it
    monkeypatch.setattr(logging.root, "handlers", [])
    assert main(["--local_rank=0", "mesh=pp4", "--cfg", "job", "train.seed=3", "--resolve"]) == 0
    shown = yaml.safe_load(capsys.readouterr().out)
    assert (shown["mesh"]["pp"], shown["train"]["seed"]) == (4, 3)
    for flags, word in [("--cfg hydra", "sweeper"), ("--info defaults", "model/tiny")]:
        assert main(flags.split()) == 0
        assert word in capsys.readouterr().out


@pytest.mark.parametrize(("budget", "status"), [("1", 0), ("1e-9", 2)])
def test_plan_prints_only_json(budget, status, capsys, tmp_path):
    assert main(["--json", "plan", *QUICK, f"memory.budget_gib={budget}"]) == status
    assert json.loads(capsys.readouterr().out)["fits"] is (status == 0)
    assert list(tmp_path.iterdir()) == []


def test_prepare_describes_the_data(capsys, tmp_path):
    (tmp_path / "é=1.txt").write_text("some words " * 100)
    assert main(["prepare", "data.path=é=1.txt"]) == 0
    assert "some words" in capsys.readouterr().out


def test_a_run_is_trained_repeated_and_reported(capfd, tmp_path):
    assert main([*QUICK, "run.name=first", "train.seed=5"]) == 0
    assert main(["--from", "outputs/first", "run.dir=second", "schedule=gpipe"]) == 0
    second = stored.load(tmp_path / "second/resolved.yaml")
    assert (second.train.seed, second.schedule.kind) == (5, "gpipe")
    capfd.readouterr()
    assert main(["report", "second", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["steps"] == 2


def test_verify_leaves_no_folder(capfd, tmp_path):
    assert main(["verify", "--json", "hardware=cpu", "model.layers=2", "data.seq_len=16"]) == 0
    assert json.loads(capfd.readouterr().out)
    assert list(tmp_path.iterdir()) == []
