"""`lora.targets` against what `peft` adapts for the same list."""

import json
import re
from dataclasses import replace

import pytest
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer

from tests.checkpoint import references
from tests.transformers_backend import tiny
from trainer.backends.transformers.probe import outline
from trainer.backends.transformers.skeleton import cleaned, skeleton
from trainer.backends.transformers.structure import unit_specs
from trainer.checkpoint.manifest import open_checkpoint, write_manifest
from trainer.config.compose import compose
from trainer.errors import InputError
from trainer.export.command import export
from trainer.models.blocks.library import LibraryModel
from trainer.models.family import family_of
from trainer.models.targets import hub_path
from trainer.training.describe import describe

RANK = 3
MLP = "gate_proj,up_proj,down_proj"


@pytest.fixture
def source(published, tmp_path):
    def folder(kind):
        if kind.startswith("native "):
            return references.save_tiny(kind.removeprefix("native "), tmp_path / "source")
        return published(kind)

    return folder


def _ours(kind, folder, targets):
    """The rank of each adapter, by its path in `transformers`."""
    overrides = [f"model.pretrained={folder}", f"lora.rank={RANK}", f"lora.targets=[{targets}]"]
    config = compose([*overrides, "data.seq_len=16", "model.backend=native"])
    if kind.startswith("native "):
        units = describe(config).units
    else:  # without the self-check and the traces, which take seconds
        settings = cleaned(json.loads((folder / "config.json").read_text()))
        found = outline(LibraryModel(json.dumps(settings), own_experts=True))
        units = unit_specs(skeleton(settings, "eager"), found, config.lora)
    ranks = {}
    for param in (p for unit in units for p in unit.params if p.name.endswith(".lora_b")):
        path = param.name.removesuffix(".lora_b")
        if kind.startswith("native "):
            path = hub_path(family_of(kind.removeprefix("native ")), path, param.is_expert)
        ranks[path] = param.shape[-1]
    return ranks


def _adapted(model):
    ranks = {}
    for path, layer in model.base_model.model.named_modules():
        if isinstance(layer, LoraLayer):
            assert layer.scaling["default"] == 2
            parts = path.replace(".base_layer", ""), getattr(layer, "parameter_name", "")
            ranks[".".join(filter(None, parts))] = layer.r["default"]
    return ranks


def _pefts(folder, modules, parameters=None):
    config = LoraConfig(
        r=RANK, lora_alpha=2 * RANK, target_modules=modules.split(","), target_parameters=parameters
    )
    return _adapted(get_peft_model(tiny.load(folder), config))


@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        ("deepseek_v3", MLP),
        ("deepseek_v3", "o_proj,down_proj"),
        ("deepseek_v3", "shared_experts.gate_proj,layers.0.self_attn.o_proj"),
        ("glm4_moe", f"q_proj,{MLP}"),
        ("ernie4_5_moe", "experts.gate_proj,experts.up_proj"),
        ("minimax_m2", "v_proj,w1,w2,w3"),
        ("hunyuan_v1_moe", MLP),
        ("hy_v3", MLP),  # peft knows no other names for its experts
        ("mamba", "in_proj"),
        ("native qwen3_moe", MLP),
        ("native qwen3_moe", "k_proj,mlp.gate_proj,layers.2.mlp.experts.down_proj"),
        ("native mixtral", "q_proj,w1,w3"),
        ("native gpt2", "c_attn,mlp.c_proj"),
    ],
)
def test_a_list_adapts_what_peft_adapts(source, kind, targets):
    folder = source(kind)
    assert _ours(kind, folder, targets) == _pefts(folder, targets)


@pytest.mark.parametrize("kind", ["gpt_oss", "native mixtral"])
def test_a_name_that_no_module_has_is_read_as_a_parameters(source, kind):
    folder = source(kind)
    wanted = _pefts(folder, "q_proj", ["gate_up_proj", "down_proj"])
    assert _ours(kind, folder, "q_proj,gate_up_proj,down_proj") == wanted


@pytest.mark.parametrize(
    ("kind", "targets", "reason"),
    [
        ("deepseek_v3", "gate_proj", "without up_proj"),
        ("native qwen3_moe", "up_proj", "without gate_proj"),
        ("native mixtral", MLP, "does not name projections"),
        ("mamba", "in_proj,x_proj", "x_proj, which Stagewise cannot adapt"),
        ("glm4_moe", "q_proj,lm_head", "lm_head, which Stagewise cannot adapt"),
    ],
)
def test_any_other_list_is_refused_with_one_that_works(source, kind, targets, reason):
    folder = source(kind)
    with pytest.raises(InputError, match=reason) as refusal:
        _ours(kind, folder, targets)
    assert _ours(kind, folder, re.findall(r"\[(.*?)\]", str(refusal.value))[-1])


def _job(kind, folder, tmp_path):
    backend = "native" if kind.startswith("native ") else "transformers"
    options = f"model.backend={backend} mesh=single model.router_loss=0 lora.rank={RANK}"
    return [f"model.pretrained={folder}", *tiny.documents(tmp_path), *options.split()]


def test_experts_with_twice_the_rank_train_and_export_as_in_peft(train, published, tmp_path):
    folder = published("deepseek_v3")
    job = [*_job("deepseek_v3", folder, tmp_path), f"lora.targets=[{MLP}]"]
    train(tmp_path / "start", *job, "train.steps=1", "optim.lr=0")
    export(tmp_path / "start", tmp_path / "first")
    reference = PeftModel.from_pretrained(tiny.load(folder), tmp_path / "first", is_trainable=True)
    assert _adapted(reference) == _pefts(folder, MLP)
    train(tmp_path / "run", *job, "train.steps=1")
    losses = train(tmp_path / "run", *job, "train.steps=3")
    assert losses == pytest.approx(tiny.sgd(reference.eval(), tmp_path / "run", 3), abs=1e-5)


@pytest.mark.parametrize(
    ("kind", "listed", "meant"),
    [
        ("deepseek_v3", "gate_proj", "mlp.gate_proj,shared_experts.gate_proj"),
        ("native qwen3_moe", MLP, "mlp.gate_proj,mlp.up_proj,down_proj"),
    ],
)
def test_a_stored_run_keeps_the_adapters_that_its_list_gave_it(
    train, source, tmp_path, kind, listed, meant
):
    """Up to 0.2.0, a name meant just the weights that have it."""
    folder = source(kind)
    job = _job(kind, folder, tmp_path)
    whole = train(tmp_path / "whole", *job, f"lora.targets=[{meant}]", "train.steps=3")
    train(tmp_path / "run", *job, f"lora.targets=[{meant}]", "train.steps=1")
    step = tmp_path / "run/checkpoints/step-1"
    manifest = open_checkpoint(step).manifest
    lora = manifest.config["lora"] | {"targets": listed.split(",")}
    write_manifest(step, replace(manifest, config=manifest.config | {"lora": lora}))
    export(tmp_path / "run", tmp_path / "adapter")
    exported = PeftModel.from_pretrained(tiny.load(folder), tmp_path / "adapter")
    assert _adapted(exported) == _pefts(folder, meant)
    for steps in (2, 3):
        resumed = train(tmp_path / "run", *job, f"lora.targets=[{listed}]", f"train.steps={steps}")
    assert resumed == whole
    with pytest.raises(AssertionError, match="lora.targets was"):
        train(tmp_path / "run", *job, "lora.targets=[o_proj]", "train.steps=4")
