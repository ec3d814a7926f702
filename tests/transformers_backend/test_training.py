"""Models that the library computes, from import to export, against `transformers` and `peft`."""

import json
import shutil

import pytest
import torch
from peft import AutoPeftModel, AutoPeftModelForCausalLM, PeftModel

from tests import cases
from tests.checkpoint.references import assert_match, tensors_in
from tests.transformers_backend import tiny
from trainer.errors import InputError
from trainer.export.command import export

ONE_BY_ONE = "train.micro_batch_size=1"
# Each is unlike the others, and runs on another layout.
UNLIKE = {
    "gemma3_text": "mesh.pp=2 schedule=zb_v train.micro_batch_size=2",  # windows, scaled embeddings
    "gemma2": "mesh.pp=2 schedule=zb_h1 memory=recompute",  # soft-capped
    "granite": f"mesh.pp=2 mesh.dp=2 schedule=1f1b {ONE_BY_ONE}",  # multipliers outside its layers
    "cohere": f"mesh.pp=4 schedule=gpipe {ONE_BY_ONE}",  # scaled logits
    "gpt_neox": f"mesh.pp=2 schedule=interleaved schedule.chunks=2 {ONE_BY_ONE}",  # parallel halves
    "bloom": "mesh.pp=2 schedule=zb_h1 train.micro_batch_size=2",  # ALiBi
    "opt": "mesh.pp=1 mesh.dp=2 memory=recompute",  # learned positions
    "mamba": "mesh.pp=2 schedule=zb_v memory=recompute",  # state-space
    "qwen3_5_text": "mesh.pp=2 schedule=1f1b",  # a hybrid
    "mixtral": "mesh.pp=2 mesh.dp=2 mesh.ep=2 schedule=zb_h1 model.router_loss=0",  # experts
    "deepseek_v3": "mesh.pp=2 mesh.dp=2 mesh.ep=2 schedule=zb_v",  # latent attention, routing bias
    "gemma3": "mesh.pp=2 schedule=1f1b",  # a wrapper with a vision tower
}
MULTIPLIERS = {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.5}


@pytest.mark.parametrize("kind", UNLIKE)
def test_import_training_and_export_equal_plain_training(train, published, tmp_path, kind):
    source = published(kind, **MULTIPLIERS if kind == "granite" else {})
    run = [f"model.pretrained={source}", *tiny.documents(tmp_path), *UNLIKE[kind].split()]
    losses = train(tmp_path / "run", *run, "model.dropout=0", "train.steps=2")
    reference = tiny.load(source)
    assert losses == pytest.approx(tiny.sgd(reference, tmp_path / "run", 2), abs=1e-5)
    export(tmp_path / "run", tmp_path / "out")
    assert_match(tiny.load(tmp_path / "out"), reference)
    assert tensors_in(tmp_path / "out").keys() == tensors_in(source).keys()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gemma3", "schedule=zb_v lora.also_train=[head]"),
        ("qwen3_5", "schedule=1f1b"),
        ("mamba", "schedule=1f1b memory=recompute"),
        ("deepseek_v3", "schedule=zb_h1 lora.targets=[o_proj,down_proj] lora.alpha=3"),
        ("gpt2", "schedule=zb_h1"),
    ],
)
def test_lora_equals_peft(train, published, tmp_path, kind, options):
    source = published(kind)
    run = [f"model.pretrained={source}", *tiny.documents(tmp_path), *options.split()]
    run += ["model.dropout=0", "model.router_loss=0", "lora.rank=4", "mesh.pp=2"]
    train(tmp_path / "start", *run, "train.steps=1", "optim.lr=0")
    export(tmp_path / "start", tmp_path / "first")
    reference = PeftModel.from_pretrained(tiny.load(source), tmp_path / "first", is_trainable=True)
    losses = train(tmp_path / "run", *run, "train.steps=2")
    assert losses == pytest.approx(tiny.sgd(reference.eval(), tmp_path / "run", 2), abs=1e-5)
    export(tmp_path / "run", tmp_path / "adapter")
    loader = AutoPeftModel if kind == "qwen3_5" else AutoPeftModelForCausalLM
    assert_match(loader.from_pretrained(tmp_path / "adapter"), reference)
    export(tmp_path / "run", tmp_path / "merged", merge=True)
    assert_match(tiny.load(tmp_path / "merged"), reference.merge_and_unload())


def _checks(world, overrides):
    from trainer.config.compose import compose
    from trainer.training.preflight import preflight
    from trainer.training.session import shared_plan
    from trainer.verify.run import compare

    config, model = preflight(compose(overrides), world.size)
    return compare(config, model, shared_plan(config, model, world).layout, world)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("opt", "model.dropout=0.2 memory=recompute schedule=zb_h1 train.micro_batch_size=2"),
        ("gemma", "train.precision=bf16 lora.rank=4 partition=analytic"),
        ("mamba", "train.precision=bf16 partition=analytic"),
    ],
)
def test_verify_matches(pool, published, tmp_path, kind, options):
    run = [f"model.pretrained={published(kind)}", *tiny.documents(tmp_path), "mesh.pp=2"]
    cases.assert_matches(pool(2), [*run, *options.split()], _checks)


def test_dropout_is_drawn_and_does_not_depend_on_the_layout(train, published, tmp_path):
    run = [f"model.pretrained={published('opt')}", *tiny.documents(tmp_path), "train.steps=2"]
    without = train(tmp_path / "without", *run, "mesh.pp=2", "model.dropout=0")
    staged = train(tmp_path / "staged", *run, "mesh.pp=2", "memory=recompute", ONE_BY_ONE)
    copied = train(tmp_path / "copied", *run, "mesh.pp=1", "mesh.dp=2", "train.micro_batch_size=2")
    assert staged == pytest.approx(copied, abs=1e-5) and abs(staged[1] - without[1]) > 1e-3


def test_a_run_resumes_on_another_mesh_and_keeps_its_backend(train, published, tmp_path):
    source = shutil.copytree(published("llama"), tmp_path / "source")
    *run, backend = [f"model.pretrained={source}", *tiny.documents(tmp_path)]
    run += ["optim=adamw", "optim.lr=1e-3", "data.eval_fraction=0.2"]
    whole = train(tmp_path / "whole", *run, backend, "mesh.pp=2", "train.steps=3")
    train(tmp_path / "run", *run, backend, "mesh.pp=2", "train.steps=1")
    resumed = train(tmp_path / "run", *run, "mesh.pp=1", "mesh.dp=2", "train.steps=3")
    assert resumed == pytest.approx(whole, abs=1e-5)
    with pytest.raises(AssertionError, match="backend was transformers and is now native"):
        train(tmp_path / "run", *run, "model.backend=native", "mesh.pp=2", "train.steps=4")
    settings = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(settings | {"hidden_act": "gelu"}))
    with pytest.raises(AssertionError, match='hidden_act was "silu" and is now "gelu"'):
        train(tmp_path / "run", *run, "mesh.pp=2", "train.steps=4")
    shutil.rmtree(source)
    export(tmp_path / "run", tmp_path / "out")  # all its weights are in the checkpoint
    assert tiny.load(tmp_path / "out").config.hidden_act == "silu"


def test_a_wrapper_is_exported_whole_with_its_types(train, tmp_path):
    source = tiny.save_tiny(tiny.small_settings("mistral3"), tmp_path / "source", torch.bfloat16)
    (source / "preprocessor_config.json").write_text('{"do_resize": true}')
    run = [f"model.pretrained={source}", *tiny.documents(tmp_path), "mesh.pp=2", "train.steps=1"]
    train(tmp_path / "run", *run, "optim.lr=0.01", "train.precision=bf16")
    export(tmp_path / "run", tmp_path / "out")
    ours, theirs = tensors_in(tmp_path / "out"), tensors_in(source)
    assert {name: t.dtype for name, t in ours.items()} == dict.fromkeys(theirs, torch.bfloat16)
    changed = {name for name, tensor in theirs.items() if not tensor.equal(ours[name])}
    assert changed and all("language_model" in name for name in changed)
    assert (tmp_path / "out/preprocessor_config.json").exists()
    shutil.rmtree(source)
    with pytest.raises(InputError, match="which is not trained.* Put the original model back"):
        export(tmp_path / "run", tmp_path / "again")
