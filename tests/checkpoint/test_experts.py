"""Native mixtures of experts against `transformers` and `peft`, and their checkpoints."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel

from tests.checkpoint import references
from tests.checkpoint.references import MIXTURES, load, save_tiny, tensors_in, token_file
from tests.checkpoint.test_export import trained
from tests.checkpoint.test_pretrained import assert_same_bits
from trainer.config.compose import compose
from trainer.export.command import export
from trainer.hub import weights
from trainer.training.describe import describe

FIXTURE = Path(__file__).parents[1] / "fixtures/checkpoint-experts"
MESH = ["mesh.pp=2", "mesh.tp=1", "mesh.dp=2", "mesh.ep=2"]
NO_ROUTER_LOSS = "model.router_loss=0"  # that of transformers is another


@pytest.mark.parametrize(
    ("family", "mesh"),
    [("mixtral", MESH), ("qwen3_moe", ["mesh.pp=1", "mesh.tp=2", "mesh.dp=2", "mesh.ep=4"])],
)
def test_three_sgd_steps_match_transformers(train, tmp_path, family, mesh):
    source = save_tiny(family, tmp_path / "source", shard_size="20KB")
    tokens, run = token_file(tmp_path)
    run += [f"model.pretrained={source}", "model.backend=native", NO_ROUTER_LOSS, *mesh]
    losses, reference = train(tmp_path / "run", *run, "train.steps=3"), load(source)
    assert losses == pytest.approx(references.sgd(reference, tokens, [1, 2, 3]), abs=1e-5)
    export(tmp_path / "run", tmp_path / "out")
    references.assert_match(load(tmp_path / "out"), reference)
    assert tensors_in(tmp_path / "out").keys() == tensors_in(source).keys()


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("qwen3_moe", "schedule=zb_h1"),
        ("qwen3_moe", "lora.targets=[gate_proj,up_proj]"),  # the experts' have twice the rank
        ("mixtral", "lora.targets=[gate_up_proj]"),
    ],
)
def test_three_lora_steps_match_peft(train, tmp_path, family, lora):
    source = save_tiny(family, tmp_path / "source")
    tokens, run = token_file(tmp_path)
    run += [f"model.pretrained={source}", NO_ROUTER_LOSS, "lora.rank=3", lora, *MESH]
    train(tmp_path / "start", *run, "train.steps=1", "optim.lr=0")
    export(tmp_path / "start", tmp_path / "initial")
    reference = PeftModel.from_pretrained(load(source), tmp_path / "initial", is_trainable=True)
    losses = train(tmp_path / "run", *run, "train.steps=3")
    assert losses == pytest.approx(references.sgd(reference.eval(), tokens, [1, 2, 3]), abs=1e-5)
    export(tmp_path / "run", tmp_path / "adapter")
    adapted = PeftModel.from_pretrained(load(source), tmp_path / "adapter")
    references.assert_match(adapted, reference)
    export(tmp_path / "run", tmp_path / "merged", merge=True)
    references.assert_match(load(tmp_path / "merged"), reference.merge_and_unload())


def test_stacked_experts_are_exported_as_they_came(train, tmp_path):
    source = tmp_path / "stacked"
    model = load(save_tiny("mixtral", tmp_path / "source")).bfloat16()
    model.save_pretrained(source, save_original_format=False)
    assert "model.layers.0.mlp.experts.down_proj" in tensors_in(source)
    tokens, run = token_file(tmp_path)
    run += [f"model.pretrained={source}", "model.backend=native", *MESH]
    losses = train(tmp_path / "run", *run, "train.steps=1", "optim.lr=0")
    assert losses[1] == pytest.approx(references.loss_at(load(source), tokens, 1).item(), abs=1e-5)
    export(tmp_path / "run", tmp_path / "out")
    assert_same_bits(tensors_in(tmp_path / "out"), tensors_in(source))


@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_a_rank_reads_only_its_own_experts(tmp_path, monkeypatch, backend):
    from trainer.backends.backend import backend_of

    source, opened, mapped = save_tiny("mixtral", tmp_path), [], weights._mapped
    config = compose([f"model.pretrained={source}", f"model.backend={backend}", "data.seq_len=16"])
    model = describe(config)
    monkeypatch.setattr(weights, "_mapped", lambda *args: opened.append(args[1]) or mapped(*args))
    param = next(param for param in model.params.values() if param.is_expert)
    values = backend_of(model).pretrained(config.model)(param, param.shard(2, 1))
    assert torch.equal(values, load(source).model.layers[0].mlp.experts.gate_up_proj[2:])
    assert sorted(name.split("experts.")[1] for name in opened) == [
        f"{expert}.{part}.weight" for expert in (2, 3) for part in ("w1", "w3")
    ]


@pytest.mark.parametrize("family", MIXTURES)
def test_a_built_in_mixture_computes_the_same_in_transformers(train, tmp_path, family):
    shape = [f"model.family={family}", "model.experts=4", "model.expert_mlp=24"]
    shape += ["model.experts_per_token=2", *["lora.rank=2"] * (family == "mixtral")]
    checkpoint, check = trained(train, tmp_path, *shape)
    export(checkpoint, tmp_path / "out")
    loader = AutoPeftModelForCausalLM.from_pretrained if family == "mixtral" else load
    check(loader(tmp_path / "out"))


def small_run(folder):
    shape = "model=tiny_moe model.layers=2 model.hidden=32 model.vocab=259 model.expert_mlp=16"
    return [*token_file(folder)[1], *shape.split(), "optim=adamw", "optim.lr=0.01"]


def test_a_run_moves_among_meshes_and_goes_on_as_one(train, tmp_path):
    run = small_run(tmp_path)
    whole = train(tmp_path / "whole", *run, "mesh.pp=1", "train.steps=6")
    stretches = [
        "mesh.pp=1 mesh.dp=4 mesh.ep=4",
        "mesh.pp=2 mesh.tp=2 mesh.ep=1",
        "mesh.pp=1 mesh.tp=2 mesh.dp=2 mesh.ep=2 memory.offload=optimizer",
        "mesh.pp=1 mesh.cp=2 mesh.dp=2 mesh.ep=4",
        "mesh.pp=1 mesh.cp=4 mesh.ep=1 memory.offload=optimizer",
        "mesh.pp=2 mesh.cp=2 mesh.ep=2",
    ]
    for step, mesh in enumerate(stretches, 1):
        losses = train(tmp_path / "run", *run, *mesh.split(), f"train.steps={step}")
    assert losses == pytest.approx(whole, abs=1e-5)


def test_the_routers_weight_may_change_on_resuming_and_the_quantization_may_not(train, tmp_path):
    run = [*small_run(tmp_path), "mesh.pp=1", "lora.rank=2"]
    train(tmp_path / "run", *run, "train.steps=1")
    assert list(train(tmp_path / "run", *run, "train.steps=2", "model.router_loss=0.5")) == [1, 2]
    with pytest.raises(AssertionError, match="lora.quantize was none and is now nf4"):
        train(tmp_path / "run", *run, "train.steps=3", "lora.quantize=nf4")


def test_a_stored_checkpoint_of_a_mixture_resumes_and_exports(train, tmp_path, monkeypatch):
    """It was saved after step 2 on dp4 with ep2. Never write it again."""
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "copy"))
    run = json.loads(Path("run.json").read_text())
    expected = {int(step): loss for step, loss in run["later_losses"].items()}
    losses = train(tmp_path / "run", *run["overrides"], "mesh.pp=2", "checkpoint.resume=step-2")
    assert losses == pytest.approx(expected, abs=1e-5)
    export(Path("step-2"), tmp_path / "out")
    tokens, model = torch.from_numpy(np.load("tokens.npy")).long(), load(tmp_path / "out")
    assert references.loss_at(model, tokens, 3).item() == pytest.approx(expected[3], abs=1e-5)
