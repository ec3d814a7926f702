"""A run that starts from another run's checkpoint does not depend on that run afterwards."""

import errno
import os
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.training.runs import column, saved, summary, write_sequences
from tests.training.test_evaluation import evaluate  # noqa: F401
from trainer.export.command import export

LORA = "lora.rank=2 optim.lr=0.02 optim.lr_decay=constant data.eval_path=held.npy"


@pytest.fixture(autouse=True)
def _base(run):
    write_sequences("held.npy", 4)
    run("train.steps=1 run.dir=base checkpoint.keep=1")


def merged(source):
    shutil.rmtree("out", ignore_errors=True)
    export(Path(source), Path("out"), merge=True)
    return load_file("out/model.safetensors")


def copies(folder="run"):
    return [Path(folder, "checkpoints", name) for name in saved(folder) if name.startswith("base-")]


def on_another_file_system(stack, world):
    stack.enter_context(patch("os.link", side_effect=OSError(errno.EXDEV, "cross-device link")))


@pytest.mark.parametrize(("mishap", "links"), [(None, 2), (on_another_file_system, 1)])
def test_a_lora_run_outlives_the_run_of_its_base(run, evaluate, mishap, links):  # noqa: F811
    started = f"{LORA} checkpoint.init_from=base"
    run(f"{started} train.steps=3 run.dir=straight")
    run(f"{started} train.steps=2", mishap)
    shutil.rmtree(copies("straight")[0])
    assert {file.stat().st_nlink for file in copies()[0].iterdir()} == {links}
    before = merged("run")
    run("train.steps=3 run.dir=base")
    assert saved("base") == ["step-3"]
    np.testing.assert_equal(merged("run"), before)
    shutil.copytree("run/checkpoints/step-2", "elsewhere/step-2")
    np.testing.assert_equal(merged("elsewhere/step-2"), before)

    shutil.rmtree("base")
    os.rename("run", "moved")
    found = evaluate("moved mesh.pp=1")
    assert found["eval/loss"] == pytest.approx(summary("moved")["eval/loss"], abs=1e-5)
    run(f"{started} train.steps=3 run.dir=moved")
    assert column("train/loss", "moved") == column("train/loss", "straight")


@pytest.mark.parametrize("key", ["init_from", "resume"])
def test_the_base_is_handed_down_a_chain_of_runs(run, key):
    run(f"{LORA} checkpoint.init_from=base train.steps=1 run.dir=second")
    shutil.rmtree("base")
    run(f"{LORA} checkpoint.{key}=second train.steps=2")
    before = merged("run")
    shutil.rmtree("second")
    np.testing.assert_equal(merged("run"), before)


def test_a_run_without_a_copy_gets_one_that_serves_its_earlier_checkpoints_too(run):
    run(f"{LORA} checkpoint.init_from=base train.steps=1")
    shutil.rmtree(copies()[0])  # the releases made none
    before = merged("run")
    run(f"{LORA} train.steps=2")
    shutil.rmtree("base")
    np.testing.assert_equal(merged("run/checkpoints/step-1"), before)


def test_a_start_that_saved_nothing_leaves_no_stale_base(run):
    run(f"{LORA} checkpoint.init_from=base train.steps=1")
    shutil.rmtree("run/checkpoints/step-1")
    run("train.steps=2 run.dir=base")
    run(f"{LORA} checkpoint.init_from=base train.steps=1")
    (copy,) = copies()
    assert (copy / "manifest.json").samefile("base/checkpoints/step-2/manifest.json")
