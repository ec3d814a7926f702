"""Runs stored by version 0.2.0 must always open. Never write these fixtures again.

`chat` trains a native Llama under a template that drops earlier turns' reasoning. `lora` adapts a
Gemma 2, and `experts` a DeepSeek-V3, through transformers. Each was saved after step 2.
"""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from peft import PeftModel

from tests.checkpoint.references import load
from tests.checkpoint.released import FIXTURES, copy_release
from tests.transformers_backend.tiny import summed_loss
from trainer.checkpoint.changes import change_notice, stored_config
from trainer.checkpoint.compatibility import check_same_data
from trainer.checkpoint.folder import offered
from trainer.cli import main
from trainer.config import stored
from trainer.config.compose import compose
from trainer.data.prepare import open_data
from trainer.export.command import export
from trainer.training.preflight import preflight

RUNS = json.loads((FIXTURES / "release-0.2/runs.json").read_text())
pytestmark = pytest.mark.parametrize("name", RUNS)


@pytest.fixture(autouse=True)
def _copy(tmp_path, monkeypatch):
    monkeypatch.chdir(copy_release("release-0.2", tmp_path / "copy"))


def expected(name, what):
    return {int(step): loss for step, loss in RUNS[name][what].items()}


def test_it_resumes_on_another_mesh_with_the_losses_that_the_release_had(train, name):
    overrides = ("data.turns=joined", "mesh.pp=2", "train.steps=4")
    losses = train(name, *RUNS[name]["overrides"], *overrides)
    assert losses == pytest.approx(expected(name, "losses"), abs=1e-5)
    summary = json.loads(Path(name, "summary.json").read_text())
    assert summary["status"] == "completed"
    last = json.loads(Path(name, "metrics.jsonl").read_text().splitlines()[-1])
    assert last["eval/loss"] == pytest.approx(expected(name, "held_out_losses")[4], abs=1e-5)


def test_it_keeps_its_limit_and_its_place_in_chats_that_are_now_read_by_turn(name):
    quick = ["hardware=cpu", "partition=analytic", "mesh=single", f"run.dir={name}"]
    given = [*RUNS[name]["overrides"], *quick, "data.max_len=auto"]
    for config in (compose(quick, earlier=Path(name)), compose(given)):
        config, model = preflight(config)
        assert config.data.max_len == 80
        assert config.schedule.open_trunks == 0
        notices, is_new = check_same_data(config, model, offered(Path(name))[0])
        assert "goes on at its place" in notices[0] and not is_new
        assert "data.turns=joined" in notices[1]


def test_a_new_run_from_its_config_may_have_trunks(name):
    assert compose([], earlier=Path(name)).schedule.open_trunks is None
    resumed, _ = preflight(compose(["hardware=cpu", f"run.dir={name}"], earlier=Path(name)))
    Path(name, "resolved.yaml").write_text(stored.dump(resumed))
    assert compose([], earlier=Path(name)).schedule.open_trunks == 0
    assert compose(["loss=simpo"], earlier=Path(name)).schedule.open_trunks is None


def test_the_same_command_changes_no_key(name):
    manifest = offered(Path(name))[0].manifest
    overrides = "hardware=cpu partition=analytic wandb.mode=disabled mesh=single train.steps=2"
    config, _ = preflight(
        compose([*RUNS[name]["overrides"], *overrides.split(), f"run.dir={name}"])
    )
    changed = re.findall(r"(\S+) was ", change_notice(manifest.config, config, own_folder=True))
    # The list that `experts` gave now means more, so it is rewritten to name the run's adapters.
    assert changed == (["lora.targets"] if name == "experts" else [])


def test_it_reports(name, capsys):
    assert main(["report", name]) == 0
    assert f"held out {expected(name, 'held_out_losses')[2]:.4f}" in capsys.readouterr().out
    assert Path(name, "report.html").exists()


@pytest.mark.parametrize("merge", [False, True])
def test_its_export_has_the_loss_of_the_next_step(name, merge):
    export(Path(name), Path("out"), merge=merge, best=True)
    config = stored_config(offered(Path(name))[0].manifest.config)
    if config.lora.rank and not merge:
        model = PeftModel.from_pretrained(load(Path(config.model.pretrained)), "out")
    else:
        model = load(Path("out"))
    config = replace(config, data=replace(config.data, turns="joined"))
    sequences = open_data(config, model.config.vocab_size)[0].read(4, 2)
    loss = summed_loss(model, sequences) / (sequences.labels >= 0).sum()
    assert loss.item() == pytest.approx(expected(name, "losses")[3], abs=1e-4)
