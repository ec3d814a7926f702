"""Mixtures of experts that the library computes, with their experts divided among ranks."""

import json

import pytest
from peft import PeftModel

from benchmarks.architectures import examine
from tests import cases
from tests.checkpoint.references import assert_match, tensors_in
from tests.transformers_backend import tiny
from tests.transformers_backend.test_training import _checks
from trainer.backends.transformers import experts
from trainer.config.compose import compose
from trainer.errors import InputError
from trainer.export.command import export
from trainer.models.blocks.block import Microbatch
from trainer.training.describe import describe

EP = ["mesh.dp=2", "mesh.ep=2", "model.dropout=0"]


def run_of(source, folder, options=""):
    return [f"model.pretrained={source}", *tiny.documents(folder), *EP, *options.split()]


def described(source, *overrides):
    run = [f"model.pretrained={source}", "model.backend=transformers", "data.seq_len=20"]
    return describe(compose([*run, *overrides]))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt_oss", "mesh.pp=1 mesh.dp=4 mesh.ep=4"),  # transposed experts with biases
        ("glm4_moe", "mesh.pp=2 schedule=zb_h1 memory=recompute"),  # shared experts
    ],
)
def test_training_equals_plain_training(train, published, tmp_path, kind, options):
    """`test_training.py` does the same for Mixtral and DeepSeek-V3."""
    source = published(kind)
    run = run_of(source, tmp_path, f"{options} model.router_loss=0 train.steps=2")
    losses, reference = train(tmp_path / "run", *run), tiny.load(source)
    assert losses == pytest.approx(tiny.sgd(reference, tmp_path / "run", 2), abs=1e-5)
    export(tmp_path / "run", tmp_path / "out")
    assert_match(tiny.load(tmp_path / "out"), reference)
    assert tensors_in(tmp_path / "out").keys() == tensors_in(source).keys()


def test_lora_on_transposed_experts_equals_peft(train, published, tmp_path):
    source = published("gpt_oss")
    run = run_of(source, tmp_path, "mesh.pp=1 model.router_loss=0 lora.rank=3")
    train(tmp_path / "start", *run, "train.steps=1", "optim.lr=0")
    export(tmp_path / "start", tmp_path / "first")
    settings = json.loads((tmp_path / "first/adapter_config.json").read_text())
    assert "model.layers.2.mlp.experts.down_proj" in settings["target_parameters"]
    reference = PeftModel.from_pretrained(tiny.load(source), tmp_path / "first", is_trainable=True)
    losses = train(tmp_path / "run", *run, "train.steps=2")
    assert losses == pytest.approx(tiny.sgd(reference.eval(), tmp_path / "run", 2), abs=1e-5)
    export(tmp_path / "run", tmp_path / "adapter")
    assert_match(PeftModel.from_pretrained(tiny.load(source), tmp_path / "adapter"), reference)
    export(tmp_path / "run", tmp_path / "merged", merge=True)
    assert_match(tiny.load(tmp_path / "merged"), reference.merge_and_unload())


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("qwen3_next", "model.router_loss=0.5 memory=recompute"),
        ("jamba", "model.router_loss=0.5 memory=recompute"),  # a call for each document
        ("gpt_oss", "train.precision=bf16 lora.rank=3 lora.quantize=nf4"),
        ("deepseek_v3", "train.precision=bf16"),
    ],
)
def test_verify_matches(pool, published, tmp_path, kind, options):
    run = run_of(published(kind), tmp_path, f"mesh.pp=1 partition=analytic {options}")
    cases.assert_matches(pool(2), run, _checks)


def test_the_routers_loss_needs_a_softmax_router(published):
    assert described(published("gpt_oss")).router_loss == 0.001
    assert "The router's loss is off" in " ".join(described(published("deepseek_v3")).notices)
    with pytest.raises(InputError, match="routers that allow no such loss"):
        described(published("minimax_m2"), "model.router_loss=0.1")  # it has the key, and a sigmoid


def test_experts_that_our_function_would_get_wrong_run_whole(published, tmp_path, monkeypatch):
    source, compute = published("mixtral"), experts.SparseLayer.compute
    monkeypatch.setenv("STAGEWISE_CACHE", str(tmp_path))
    monkeypatch.setattr(experts.SparseLayer, "compute", lambda *args: 1.01 * compute(*args))
    model = described(source)
    assert not model.experts and "run whole" in " ".join(model.notices)
    assert examine(source)[0] == "equal"
    with pytest.raises(InputError, match="mesh.ep=2 cannot divide .* Use mesh.ep=1"):
        described(source, *EP)


def test_the_planner_knows_the_active_work_and_the_exchanges(published):
    source = published("mixtral")
    ours, native = described(source), described(source, "model.backend=native")
    assert ours.active_params == native.active_params < sum(p.numel for p in ours.params.values())
    (layer, sparse), batch = (
        (ours.units[1].block, native.units[2].block),
        Microbatch(2, 20, 4, ep=2),
    )
    assert layer.exchanges(batch) == sparse.exchanges(batch) != []
    assert layer.replayed_bytes(batch) == sparse.replayed_bytes(batch)
    whole = native.units[1].block.flops(20) + sparse.flops(20)
    assert layer.flops(20) == pytest.approx(whole, rel=0.1)
    assert layer.footprint(batch, False).stash > layer.footprint(Microbatch(2, 20, 4), False).stash
