"""What a stored config can make Stagewise run. Each target here would only leave a marker file."""

import json
import sys

import pytest

from trainer.cli import main
from trainer.config import stored, targets
from trainer.config.compose import compose
from trainer.errors import InputError

BUILDERS = """
import functools, os, pathlib
from os import mkdir as build_a_folder

marker = pathlib.Path("marker")

def build(width):
    return width

narrow = functools.partial(build, 8)
disguised = functools.partial(os.mkdir, "marker")
"""


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "our_builders.py").write_text(BUILDERS)
    yield
    sys.modules.pop("our_builders", None)


@pytest.fixture
def run_with(tmp_path):
    def run_with(*overrides):
        (tmp_path / "run").mkdir()
        (tmp_path / "run/resolved.yaml").write_text(stored.dump(compose(overrides)))
        return tmp_path / "run"

    return run_with


@pytest.mark.parametrize(
    ("command", "target", "args", "told"),
    [
        ("plan", "os.mkdir", "{path:marker}", "standard library"),
        ("prepare", "posix:mkdir", "{path:marker}", "standard library"),
        ("verify", "numpy.savetxt", "{fname:marker,X:[1]}", "numpy, which Stagewise depends on"),
        ("plan", "filelock.FileLock", "{lock_file:marker}", "depends on"),  # through torch
        ("plan", "trainer.runs.rundir.locked", "{folder:marker}", "Stagewise itself"),
        ("plan", "our_builders.os.mkdir", "{path:marker}", "standard library"),
        ("plan", "our_builders.build_a_folder", "{path:marker}", "standard library"),
        ("plan", "our_builders.marker.touch", "{}", "standard library"),
        ("plan", "our_builders.disguised", "{}", "standard library"),
        ("plan", "our_builders.disguised.__call__", "{}", "standard library"),
    ],
)
def test_a_librarys_function_is_not_called(command, target, args, told, run_with, tmp_path, capsys):
    run = run_with(f"model._target_={target}", f"model.args={args}")
    assert main([command, "--from", str(run), "hardware=cpu"]) == 2
    assert told in capsys.readouterr().err
    assert not (tmp_path / "marker").exists()


def test_a_users_own_function_is_found():
    assert targets.resolve("our_builders.build", "model._target_")(3) == 3
    assert targets.resolve("our_builders:narrow", "model._target_")() == 8


def test_stored_code_is_announced_before_it_is_imported(run_with, capsys):
    run = run_with("model._target_=our_builders.build", "model.args={width:8}")
    compose(["model.args.depth=2"], earlier=run)
    told = capsys.readouterr().err
    assert "imports and calls model._target_=our_builders.build" in told
    assert "model.args={width:8,depth:2}" in told
    assert "our_builders" not in sys.modules


@pytest.mark.parametrize(
    ("override", "told"),
    [
        ("launcher.setup=['touch marker']", "runs the shell lines launcher.setup=[touch marker]"),
        ("launcher.setup=['touch marker #\r\x1b[Kecho']", "touch marker #??[Kecho"),
        ("launcher.sbatch={output:marker}", "launcher.sbatch={output:marker}"),
        ("launcher.hostfile=hosts", "logs in to the hosts in launcher.hostfile=hosts"),
        ("data.chat_template=notes.txt", "reads data.chat_template=notes.txt"),
    ],
)
def test_stored_shell_lines_hosts_and_paths_are_announced_once(override, told, run_with, capsys):
    run = run_with(override)
    for seed in (1, 2):
        compose([f"train.seed={seed}"], earlier=run)
    assert capsys.readouterr().err.count(told) == 1


def test_what_the_user_replaces_is_neither_announced_nor_refused(run_with, capsys):
    run = run_with("model._target_=os.mkdir", "launcher.setup=['touch marker']")
    assert compose(["model=tiny", "launcher=local"], earlier=run).model._target_ is None
    assert capsys.readouterr().err == ""


def test_a_yaml_tag_is_not_run(run_with, tmp_path):
    run = run_with()
    (run / "resolved.yaml").write_text("format: 1\nrun: !!python/object/apply:os.mkdir [marker]")
    with pytest.raises(InputError, match="not valid YAML"):
        compose([], earlier=run)
    assert not (tmp_path / "marker").exists()


def test_a_sweeps_folder_names_no_code_and_no_other_folder(tmp_path, capsys):
    (tmp_path / "sweep").mkdir()
    cell = {"overrides": [], "status": "completed", "folder": "../private", "reason": None}
    (tmp_path / "sweep/sweep.json").write_text(json.dumps({"format": 1, "cells": [cell]}))
    (tmp_path / "sweep/multirun.yaml").write_text(
        "hydra: {callbacks: {mark: {_target_: os.mkdir, path: marker}}}"
    )
    assert main(["plan", "-m", "--config-dir", "sweep", "--config-name", "multirun"]) == 2
    assert "record of an earlier job" in capsys.readouterr().err
    assert not (tmp_path / "marker").exists()
    assert main(["report", "sweep"]) == 2
    assert "outside the sweep's folder" in capsys.readouterr().err
