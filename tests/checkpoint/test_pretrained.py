"""Imported models against `transformers` and `peft`."""

import json
import os
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import huggingface_hub
import pytest
import torch
from peft import PeftModel
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.checkpoint import references
from tests.checkpoint.references import FAMILIES, load, save_tiny, tensors_in, token_file
from tests.checkpoint.stand_in import config_for, job
from trainer.backends.native.weights import PretrainedWeights
from trainer.checkpoint.compatibility import check_resume
from trainer.checkpoint.resume import pin_revision
from trainer.config.schema import Config, DataConfig, ModelConfig
from trainer.errors import InputError
from trainer.export.command import export
from trainer.training.describe import describe

MESH = ["mesh.pp=2", "mesh.tp=2"]


@pytest.mark.parametrize("family", FAMILIES)
def test_three_sgd_steps_match_transformers(train, tmp_path, family):
    source = save_tiny(family, tmp_path / "source", shard_size="20KB")
    tokens, run = token_file(tmp_path)
    losses = train(tmp_path / "run", f"model.pretrained={source}", *run, *MESH, "train.steps=3")
    reference = load(source)
    assert losses == pytest.approx(references.sgd(reference, tokens, [1, 2, 3]), abs=1e-5)
    export(tmp_path / "run", tmp_path / "out")
    references.assert_match(load(tmp_path / "out"), reference)


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("llama", []),
        ("qwen2", ["lora.targets=[v_proj,down_proj]", "lora.alpha=3"]),
        ("qwen3", ["schedule=zb_h1"]),
        ("gpt2", []),
    ],
)
def test_three_lora_steps_match_peft(train, tmp_path, family, lora):
    source = save_tiny(family, tmp_path / "source")
    tokens, run = token_file(tmp_path)
    run += [f"model.pretrained={source}", "lora.rank=4", *lora, *MESH]
    train(tmp_path / "start", *run, "train.steps=1", "optim.lr=0")
    export(tmp_path / "start", tmp_path / "initial")
    reference = PeftModel.from_pretrained(load(source), tmp_path / "initial", is_trainable=True)

    losses = train(tmp_path / "run", *run, "train.steps=3")
    assert losses == pytest.approx(references.sgd(reference.eval(), tokens, [1, 2, 3]), abs=1e-5)
    export(tmp_path / "run", tmp_path / "adapter")
    references.assert_match(
        PeftModel.from_pretrained(load(source), tmp_path / "adapter"), reference
    )
    export(tmp_path / "run", tmp_path / "merged", merge=True)
    references.assert_match(load(tmp_path / "merged"), reference.merge_and_unload())


def assert_same_bits(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert (ours[name].dtype, ours[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(ours[name].view(torch.uint8), tensor.view(torch.uint8)), name


def rewrite(folder, change):
    save_file(change(tensors_in(folder)), folder / "model.safetensors", {"format": "pt"})


def without_prefix(tensors):
    return {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}


def with_tied_copy(tensors):
    return tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}


@pytest.mark.parametrize(
    ("family", "dtype", "change", "precision"),
    [
        ("llama", torch.bfloat16, dict, "fp32"),
        ("qwen2", torch.float16, with_tied_copy, "bf16"),
        ("qwen3", torch.float32, dict, "bf16"),
        ("gpt2", torch.float32, without_prefix, "fp32"),
    ],
)
def test_import_then_export_gives_the_same_bits(train, tmp_path, family, dtype, change, precision):
    source = save_tiny(family, tmp_path / "source", dtype)
    rewrite(source, change)
    run = [f"model.pretrained={source}", *token_file(tmp_path)[1], f"train.precision={precision}"]
    train(tmp_path / "run", *run, *MESH, "train.steps=1", "optim.lr=0")
    moved = source.rename(tmp_path / "moved")
    export(tmp_path / "run", tmp_path / "out")
    assert_same_bits(tensors_in(tmp_path / "out"), tensors_in(moved))
    for name in ("config.json", "generation_config.json"):
        ours, theirs = (json.loads((f / name).read_text()) for f in (tmp_path / "out", moved))
        assert ours == theirs


@pytest.mark.download
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2"])
def test_a_real_model_has_the_loss_of_transformers_and_exports_unchanged(train, tmp_path, name):
    tokenizer, text = AutoTokenizer.from_pretrained(name), "The tide comes in twice a day. " * 20
    tokens, run = token_file(tmp_path, tokenizer(text).input_ids)
    run += [f"model.pretrained={name}", "mesh.pp=2", "train.steps=1", "optim.lr=0"]
    losses = train(tmp_path / "run", *run)
    reference = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    with torch.no_grad():
        assert losses[1] == pytest.approx(references.loss_at(reference, tokens, 1).item(), abs=1e-4)
    export(tmp_path / "run", tmp_path / "out")
    source = tensors_in(Path(huggingface_hub.hf_hub_download(name, "model.safetensors")).parent)
    weights = {key: value for key, value in source.items() if not key.endswith(".attn.bias")}
    assert_same_bits(tensors_in(tmp_path / "out"), weights)
    exported = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert exported(text).input_ids == tokens.tolist()
    assert exported.eos_token_id == tokenizer.eos_token_id
    shutil.rmtree(tmp_path)


def read_everything(source):
    config = Config(ModelConfig("hf", pretrained=str(source)), data=DataConfig(seq_len=8))
    model = describe(config)
    weights = PretrainedWeights(config.model, model)
    return [weights(param, param.shard()) for param in model.params.values()]


NORM = "model.norm.weight"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda t: {k: v for k, v in t.items() if k != NORM}, f"has no tensor {NORM}"),
        (lambda t: t | {NORM: torch.ones(7)}, rf"{NORM} of shape \[7\], .* implies \[32\]"),
        (lambda t: t | {NORM: t[NORM].to(torch.int8)}, f"{NORM} of type I8"),
        (lambda t: t | {"lm_head.weight": t["model.embed_tokens.weight"] + 1}, "tie_word_embed"),
    ],
)
def test_weights_that_disagree_with_the_config_are_refused(tmp_path, change, named):
    rewrite(save_tiny("qwen2", tmp_path), change)
    with pytest.raises(InputError, match=named):
        read_everything(tmp_path)


def test_a_cut_off_weights_file_is_named(tmp_path):
    os.truncate(save_tiny("qwen2", tmp_path) / "model.safetensors", 9000)
    with pytest.raises(InputError, match="model.safetensors is not a whole safetensors file"):
        read_everything(tmp_path)


def test_a_base_that_changed_is_noticed_and_one_that_moved_is_not(train, tmp_path, capsys):
    source = save_tiny("llama", tmp_path / "source")
    run = [*token_file(tmp_path)[1], "lora.rank=2", "mesh.pp=2"]
    train(tmp_path / "run", *run, f"model.pretrained={source}", "train.steps=1")
    moved = save_tiny("llama", tmp_path / "moved", shard_size="20KB")
    rewrite(source, lambda tensors: tensors | {NORM: tensors[NORM] + torch.eye(32)[9] / 1000})

    with pytest.raises(InputError, match="head.norm.weight has changed"):
        export(tmp_path / "run", tmp_path / "out", merge=True)
    export(tmp_path / "run", tmp_path / "out")
    assert "Warning: this adapter's base is not as it was" in capsys.readouterr().out
    assert list(train(tmp_path / "run", *run, f"model.pretrained={moved}", "train.steps=2")) == [
        1,
        2,
    ]
    with pytest.raises(AssertionError, match="InputError: .*head.norm.weight has changed"):
        train(tmp_path / "run", *run, f"model.pretrained={source}", "train.steps=3")


def cache_only(cache):
    return partial(huggingface_hub.hf_hub_download, cache_dir=cache, local_files_only=True)


def job_with_cache(world, cache, *args):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(huggingface_hub, "hf_hub_download", cache_only(cache))
        return job(world, *args)


def test_a_hub_branch_that_moves_does_not_change_a_run(pool, tmp_path, monkeypatch):
    cache, old, new = tmp_path / "hub", "a" * 40, "b" * 40
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", cache_only(cache))
    repository = cache / "models--some--model"
    save_tiny("llama", repository / "snapshots" / old)
    save_tiny("qwen3", repository / "snapshots" / new)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(old)
    model = ModelConfig("hf", pretrained="some/model")
    config = replace(config_for(tmp_path / "run"), model=model)
    assert pool(2).run(job_with_cache, cache, pin_revision(config), [1])[0]["step"] == 0

    (repository / "refs/main").write_text(new)
    assert describe(pin_revision(config)).architecture.family == "llama"
    assert pin_revision(replace(config_for(tmp_path / "new"), model=model)).model.revision == new

    save_tiny("llama", repository / "snapshots" / new)
    sibling = pin_revision(replace(config, model=replace(model, revision="main")))
    with pytest.raises(InputError, match=f"model.revision was {old} and is now {new}"):
        check_resume(sibling, describe(sibling))
