"""Resuming with the real engine."""

import shlex

import pytest
import torch
from safetensors.torch import load_file

from tests.users_models import awkward
from trainer.checkpoint.folder import candidates
from trainer.checkpoint.manifest import open_checkpoint
from trainer.checkpoint.resume import resume_command
from trainer.checkpoint.tensors import read_shard
from trainer.config.compose import compose
from trainer.config.schema import Config, RunConfig
from trainer.export.command import export
from trainer.models.parameters import ParamSpec

RUN = shlex.split("""
    model.layers=4 model.hidden=32 model.heads=4 model.kv_heads=2 model.mlp=48 model.dropout=0.1
    model.tie_embeddings=true data.seq_len=16 data.shuffle=true
    optim.lr=1e-2 optim.decay_steps=10 optim.warmup_steps=2
    train.global_batch_size=8 train.micro_batch_size=1 train.steps=10
""")


def stored_values(run):
    stored = open_checkpoint(candidates(run, "")[0])
    manifest = stored.manifest
    params = [ParamSpec(name, tuple(manifest.shapes[name])) for name in manifest.pieces]
    return {
        (param.name, value): read_shard(stored, param, param.shard(), value)
        for param in params
        for value in manifest.values
    }


@pytest.mark.parametrize(
    "setting",
    [
        "train.precision=fp32 mesh.pp=2 mesh.dp=2 memory.zero=1 schedule=zb_v",
        "train.precision=bf16 mesh.pp=2 mesh.dp=2 memory.zero=1 schedule=1f1b",
        "train.precision=bf16 mesh.pp=1 mesh.dp=2 memory.zero=0 lora.rank=2",
        "train.precision=fp32 mesh.pp=1 mesh.tp=2 optim=sgd optim.betas=[0.9,0]",
    ],
)
def test_five_steps_and_a_resume_give_the_bits_of_ten(train, tmp_path, setting):
    run = [*RUN, *setting.split()]
    straight = train(tmp_path / "straight", *run)
    assert len(train(tmp_path / "resumed", *run, "train.steps=5")) == 5
    first = (tmp_path / "resumed/checkpoints/step-5/manifest.json").stat().st_mtime_ns
    assert train(tmp_path / "resumed", *run) == straight
    assert (tmp_path / "resumed/checkpoints/step-5/manifest.json").stat().st_mtime_ns == first
    ours, theirs = stored_values(tmp_path / "resumed"), stored_values(tmp_path / "straight")
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.fixture(scope="module")
def cube(train, tmp_path_factory):
    """Ten steps on 2 x 2 x 2: the checkpoint after five, and the losses."""
    folder = tmp_path_factory.mktemp("cube")
    mesh = "mesh.pp=2 mesh.tp=2 mesh.dp=2 memory.zero=1 schedule=1f1b train.precision=fp32"
    losses = train(folder, *RUN, *mesh.split(), "checkpoint.every=5")
    return folder / "checkpoints/step-5", losses


@pytest.mark.parametrize(
    "layout",
    [
        "mesh.pp=4 schedule=gpipe",
        "mesh=single",
        "mesh.pp=2 mesh.dp=2 memory.zero=0 schedule=interleaved",
        "mesh.pp=2 schedule=zb_h1 partition=manual partition.cuts=[0.5] train.micro_batch_size=2",
    ],
)
def test_a_checkpoint_of_2x2x2_resumes_on_any_layout(train, cube, tmp_path, layout):
    checkpoint, losses = cube
    run = [*RUN, *layout.split(), "train.precision=fp32", f"checkpoint.resume={checkpoint}"]
    assert train(tmp_path, *run) == pytest.approx({n: losses[n] for n in range(6, 11)}, abs=1e-5)


def test_a_changed_global_batch_goes_on_from_the_same_place(train, tmp_path):
    run = [*RUN, "mesh=single", "optim.lr=0", "model.dropout=0"]
    halves = train(tmp_path / "a", *run, "train.global_batch_size=4", "train.steps=4")
    train(tmp_path / "b", *run, "train.steps=1")
    changed = train(tmp_path / "b", *run, "train.global_batch_size=4", "train.steps=3")
    assert [changed[2], changed[3]] == [halves[3], halves[4]]


def test_a_custom_model_resumes_and_exports_as_plain_safetensors(train, tmp_path, capsys):
    run = shlex.split("""
        model._target_=tests.users_models.awkward mesh.pp=2 mesh.dp=2 schedule=1f1b data.seq_len=16
        train.global_batch_size=4 train.micro_batch_size=1 train.steps=4 optim.lr_decay=constant
    """)
    straight = train(tmp_path / "straight", *run)
    train(tmp_path / "resumed", *run, "train.steps=2")
    assert train(tmp_path / "resumed", *run) == straight

    export(tmp_path / "resumed", tmp_path / "out")
    assert "left out, as in checkpoints: 1.frozen, 2.frozen, 3.frozen." in capsys.readouterr().out
    exported, stored = (
        load_file(tmp_path / "out/model.safetensors"),
        stored_values(tmp_path / "straight"),
    )
    params = torch.nn.Sequential(*awkward()).named_parameters()
    expected = {name: stored[name, "weight"].view(p.shape) for name, p in params if p.requires_grad}
    torch.testing.assert_close(exported, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "name", ["a,b", "two words", "${HOME}", "a\\${b}", "it's [1]", "null", "7"]
)
def test_the_printed_command_names_the_same_run_again(tmp_path, name):
    config = Config(run=RunConfig(dir=str(tmp_path / name), name=name))
    _, _, folder, *overrides = shlex.split(resume_command(config))
    again = compose(overrides).run
    assert (folder, again.dir, again.name) == (config.run.dir, config.run.dir, name)
