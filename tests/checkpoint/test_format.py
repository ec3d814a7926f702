"""Checkpoints written by version 0.1.0 must always open. Never write these fixtures again."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoint.references import load, loss_at
from tests.report.mutations import mutations
from trainer.checkpoint.changes import change_notice, stored_config
from trainer.checkpoint.manifest import open_checkpoint, write_manifest
from trainer.checkpoint.resume import plan_inputs
from trainer.config.stored import to_dict
from trainer.errors import InputError
from trainer.export.command import export

FIXTURE = Path(__file__).parents[1] / "fixtures/checkpoint-v1"


@pytest.mark.parametrize("name", ["full", "lora"])
def test_a_format_1_checkpoint_resumes_and_exports(train, tmp_path, monkeypatch, name):
    """Each was saved after step 2 on tp2 x dp2. `full` is the base of `lora`."""
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "copy"))
    run = json.loads(Path("runs.json").read_text())[name]
    expected = {int(step): loss for step, loss in run["later_losses"].items()}

    losses = train(tmp_path / "run", *run["overrides"], "mesh.pp=2", f"checkpoint.resume={name}")
    assert losses == pytest.approx(expected, abs=1e-5)
    export(Path(name), tmp_path / "out", merge=True)
    tokens = torch.from_numpy(np.load("tokens.npy")).long()
    assert loss_at(load(tmp_path / "out"), tokens, 3).item() == pytest.approx(expected[3], abs=1e-5)


@pytest.mark.parametrize("name", ["full", "lora"])
def test_a_released_manifest_is_written_again_with_the_same_names_and_values(tmp_path, name):
    folder = FIXTURE / name / "checkpoints/step-2"
    write_manifest(tmp_path, open_checkpoint(folder).manifest)
    then, now = (json.loads((f / "manifest.json").read_text()) for f in (folder, tmp_path))
    del then["sha256"], now["sha256"]
    assert json.dumps(now) == json.dumps(then | {"chat_templates": None, "chats": None})


def test_every_name_that_a_new_checkpoint_stores(train, tmp_path):
    train(tmp_path, "lora.rank=2", "train.steps=1", "mesh.pp=1")
    folder = tmp_path / "checkpoints/step-1"
    stored = json.loads((folder / "manifest.json").read_text())
    name, (piece,) = next(iter(stored["pieces"].items()))
    expected = [
        (stored, "format version position updates config plan data architecture shapes base source "
         "chat_template values files pieces chat_templates chats sha256"),
        (stored["position"], "step sequences tokens extra"),
        (stored["position"]["extra"], "noise skipped_steps sound_step first_loss data_from_step"),
        (stored["architecture"], "family layers hidden heads kv_heads head_dim mlp vocab "
         "tie_embeddings dropout rope_theta norm_eps init_std attention sliding_window positions "
         "qkv_bias out_bias mlp_bias padding_token experts experts_per_token expert_mlp "
         "normalize_choices router_loss rope_scaling dense_layers"),
        (stored["base"], "checkpoints pretrained revision seed sums"),
        (stored["values"], "weight exp_avg exp_avg_sq"),
        (stored["files"], "rank-00000.safetensors"),
        (stored["files"][piece["file"]], "bytes sha256"),
        (piece, "file shard offset length"),
        (piece["shard"], "dim start stop"),
    ]  # fmt: skip
    for found, names in expected:
        assert list(found) == names.split()
    assert f"{name}:exp_avg" in load_file(folder / piece["file"])


def test_keys_that_are_newer_than_a_checkpoint_count_as_their_defaults():
    manifest = open_checkpoint(FIXTURE / "lora/checkpoints/step-2").manifest
    assert "also_train" not in manifest.config["lora"]
    config = stored_config(manifest.config)
    assert plan_inputs(manifest.config) == plan_inputs(to_dict(config))
    config = replace(config, train=replace(config.train, eval_batches=None))
    assert change_notice(manifest.config, config, own_folder=False) == ""


def test_a_cut_or_changed_manifest_reads_the_same_or_is_refused(tmp_path):
    folder = shutil.copytree(FIXTURE / "lora/checkpoints/step-2", tmp_path / "step-2")
    sound, expected = (folder / "manifest.json").read_bytes(), open_checkpoint(folder)
    refused = 0
    for text in [*mutations(sound, seed=0, count=1500), b"[" * 100_000]:
        (folder / "manifest.json").write_bytes(text)
        try:
            assert open_checkpoint(folder) == expected
        except InputError as error:
            assert str(folder) in str(error)
            refused += 1
    assert refused > 1400


def test_a_manifest_cannot_name_a_file_outside_its_checkpoint(tmp_path):
    folder = shutil.copytree(FIXTURE / "lora/checkpoints/step-2", tmp_path / "step-2")
    manifest = open_checkpoint(folder).manifest
    pieces = next(iter(manifest.pieces.values()))
    pieces[0] = replace(pieces[0], file="../elsewhere.safetensors")
    write_manifest(folder, manifest)
    with pytest.raises(InputError, match="names a file outside"):
        open_checkpoint(folder)
