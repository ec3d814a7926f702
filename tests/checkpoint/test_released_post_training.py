"""Runs stored by version 0.3.0 must always open. Never write these fixtures again.

Each was saved after step 2, and uses the models and chats of 0.2.0's fixture. `trunks` has sampled
answers, `muon` has routing biases, and `dpo` started from an adapter that `peft` wrote.
"""

import html
import json
from pathlib import Path

import pytest

from tests.checkpoint.released import FIXTURES, copy_release
from tests.launch.jobs import steps
from trainer.cli import main

RUNS = json.loads((FIXTURES / "release-0.3/runs.json").read_text())


@pytest.fixture(autouse=True)
def _copy(tmp_path, monkeypatch):
    for release in ("release-0.2", "release-0.3"):
        copy_release(release, tmp_path / "copy")
    monkeypatch.chdir(tmp_path / "copy")


@pytest.mark.parametrize("name", RUNS)
def test_it_reports_exports_and_resumes_on_another_mesh(train, name):
    assert main(["report", name]) == 0
    assert main(["export", name, "out"]) == 0
    assert any(Path("out").glob("*.safetensors"))
    train(name, *RUNS[name]["overrides"], "mesh.pp=2", "train.steps=4")
    rows = steps(Path(name))
    assert [row["train/loss"] for row in rows] == pytest.approx(RUNS[name]["losses"], abs=1e-5)
    assert [row["train/grad_norm"] for row in rows] == pytest.approx(RUNS[name]["norms"], rel=1e-4)


def test_its_report_shows_the_sampled_answers():
    assert main(["report", "trunks"]) == 0
    (sample,) = json.loads(Path("trunks/samples/step-2.json").read_text())["samples"]
    assert html.escape(sample["expected"]) in Path("trunks/report.html").read_text()
