"""The backend and the router's weight that a published model gets, and that its run keeps."""

import json
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests.checkpoint import references
from tests.transformers_backend import tiny
from trainer.checkpoint.folder import offered
from trainer.checkpoint.manifest import write_manifest
from trainer.cli import main
from trainer.config import stored
from trainer.config.compose import compose
from trainer.errors import InputError
from trainer.export.command import export
from trainer.training.describe import describe
from trainer.training.preflight import preflight

ONE_RANK = ["hardware=cpu", "mesh=single", "partition=analytic"]


def edited(source, folder, **settings):
    shutil.copytree(source, folder)
    given = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(given | settings))
    return folder


def job(source, tmp_path, backend="auto"):
    overrides = [each for each in tiny.documents(tmp_path) if "model.backend" not in each]
    return [f"model.pretrained={source}", f"model.backend={backend}", "mesh=single", *overrides]


def ranks_model(*overrides):
    """The model that the ranks describe, from the config that preflight gives them."""
    config, model = preflight(compose([*ONE_RANK, *overrides]))
    assert describe(stored.loads(stored.dump(config))) == model
    return model


def as_an_older_release_stored_it(run, architecture=(), **model_keys):
    checkpoint = offered(run)[0]
    manifest = checkpoint.manifest
    config = manifest.config | {"model": manifest.config["model"] | model_keys}
    shape = manifest.architecture and manifest.architecture | dict(architecture)
    write_manifest(checkpoint.folder, replace(manifest, config=config, architecture=shape))


@pytest.mark.parametrize("kind", ["gpt_oss", "mixtral", "qwen3_moe"])
@pytest.mark.parametrize(
    ("switch", "given", "weight"), [(False, None, 0.001), (True, None, 0.7), (False, 0.2, 0.2)]
)
def test_a_routers_coefficient_counts_only_where_it_is_switched_on(
    published, tmp_path, kind, switch, given, weight
):
    settings = {"router_aux_loss_coef": 0.7, "output_router_logits": switch}
    source = edited(published(kind), tmp_path / "source", **settings)
    model = ranks_model(*job(source, tmp_path), *[f"model.router_loss={given}"] * bool(given))
    assert model.router_loss == weight
    assert bool(model.library) == (kind == "gpt_oss")


@pytest.mark.parametrize("kind", ["gpt_oss", "mixtral"])
def test_a_stored_run_keeps_its_routers_weight(train, published, tmp_path, kind):
    source = edited(published(kind), tmp_path / "source", router_aux_loss_coef=0.7)
    run, folder = job(source, tmp_path), tmp_path / "run"
    train(folder, *run, "train.steps=1")
    assert ranks_model(*run, f"run.dir={folder}").router_loss == 0.001

    as_an_older_release_stored_it(folder, {"router_loss": 0.7}, router_loss=None)
    assert ranks_model(*run, f"checkpoint.resume={folder}").router_loss == 0.7
    assert ranks_model(*run, f"checkpoint.init_from={folder}").router_loss == 0.001
    assert ranks_model(*run, f"run.dir={folder}", "model.router_loss=0").router_loss == 0
    train(folder, *run, "train.steps=2")
    assert ranks_model(*run, f"run.dir={folder}").router_loss == 0.7


@pytest.mark.parametrize(
    ("family", "settings"), [("gpt2", {}), ("qwen2", {"attention_dropout": 0.3})]
)
def test_attention_dropout_is_applied_unless_the_user_asks_for_what_is_only_native(
    tmp_path, family, settings
):
    source = references.save_tiny(family, tmp_path / "source", **settings)
    run = [f"model.pretrained={source}", "data.seq_len=20"]
    library = describe(compose(run)).library
    rates = json.loads(library.settings)
    assert rates.get("attn_pdrop", rates.get("attention_dropout")) > 0 and not library.packs
    for native in ("mesh.tp=2", "mesh.cp=2", "model.dropout=0", "model.backend=native"):
        assert describe(compose([*run, native])).architecture.family == family


@pytest.mark.parametrize("key", ["mesh.tp=2", "mesh.cp=2", "memory=selective"])
def test_a_native_key_on_an_earlier_run_with_dropout_has_a_way_out(tmp_path, key):
    source = references.save_tiny("gpt2", tmp_path / "source")
    config, _ = preflight(compose([*ONE_RANK, f"model.pretrained={source}", "data.seq_len=20"]))
    earlier = tmp_path / "resolved.yaml"
    earlier.write_text(stored.dump(config))
    with pytest.raises(InputError, match=f"{key} needs a native family.*model.backend=native"):
        describe(compose([key], earlier=earlier))
    assert describe(compose([key, "model.backend=native"], earlier=earlier)).architecture


def test_a_native_run_stays_native(train, tmp_path):
    source = references.save_tiny("gpt2", tmp_path / "source")
    folder = tmp_path / "run"
    train(folder, *job(source, tmp_path, "native"), "train.steps=1")
    as_an_older_release_stored_it(folder, backend="auto")
    run = job(source, tmp_path)
    assert ranks_model(*run).library
    assert ranks_model(*run, f"checkpoint.init_from={folder}").architecture
    assert list(train(folder, *run, "train.steps=2")) == [1, 2]
    export(folder, tmp_path / "out")
    assert references.load(tmp_path / "out").config.attn_pdrop == 0.1


def test_a_mistral_with_kinds_of_layers_is_the_model_that_automodel_loads(train, tmp_path):
    plain = references.save_tiny("mistral", tmp_path / "plain", sliding_window=3)
    kinds = ["full_attention", "sliding_attention"]
    source = edited(plain, tmp_path / "source", layer_types=kinds)
    losses = train(tmp_path / "run", *job(source, tmp_path), "train.steps=1")
    wanted = tiny.sgd(references.load(source), tmp_path / "run", 1)
    assert losses == pytest.approx(wanted, abs=1e-5)


@pytest.mark.parametrize("beside_its_base", [True, False])
def test_an_adapter_is_refused_with_a_merge_that_gives_what_from_pretrained_loads(
    tmp_path, monkeypatch, beside_its_base
):
    base = references.save_tiny("llama", tmp_path / "base")
    source = tmp_path / "pilot's model"
    if beside_its_base:
        shutil.copytree(base, source)
    lora = peft.LoraConfig(r=2, init_lora_weights=False, modules_to_save=["lm_head"])
    adapted = peft.get_peft_model(references.load(base), lora)
    with torch.no_grad():
        adapted.base_model.model.lm_head.modules_to_save.default.weight.mul_(2)
    adapted.save_pretrained(source)
    config = compose([*ONE_RANK, "model.pretrained=x", "data.seq_len=20"])
    with pytest.raises(InputError, match="holds a PEFT adapter") as refusal:
        preflight(replace(config, model=replace(config.model, pretrained=str(source))))
    monkeypatch.chdir(tmp_path)
    exec(shlex.split(str(refusal.value).splitlines()[-1])[-1], {})

    tokens = torch.arange(9)[None]
    wanted = transformers.AutoModelForCausalLM.from_pretrained(source)(tokens).logits
    assert not torch.allclose(wanted, references.load(base)(tokens).logits, atol=0.01)
    merged = references.load(tmp_path / "merged")
    torch.testing.assert_close(merged(tokens).logits, wanted, atol=1e-4, rtol=0)
    assert ranks_model("model.pretrained=merged", "data.seq_len=20").architecture


def test_a_run_that_began_on_the_bare_base_resumes_on_it(train, tmp_path):
    source = references.save_tiny("llama", tmp_path / "source")
    run = job(source, tmp_path)
    quick = ["hardware=cpu", "partition=analytic", "wandb.mode=disabled"]
    assert main([*run, *quick, "train.steps=1", f"run.dir={tmp_path / 'run'}"]) == 0
    (source / "adapter_config.json").write_text("{}")
    assert list(train(tmp_path / "run", *run, "train.steps=2")) == [1, 2]


@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_the_weights_are_those_that_config_json_names(train, published, tmp_path, backend):
    source = edited(published("llama"), tmp_path / "source", transformers_weights="b.safetensors")
    doubled = {name: 2 * tensor for name, tensor in references.tensors_in(source).items()}
    save_file(doubled, source / "b.safetensors", {"format": "pt"})
    train(tmp_path / "run", *job(source, tmp_path, backend), "train.steps=1", "optim.lr=0")
    export(tmp_path / "run", tmp_path / "out")
    references.assert_match(tiny.load(tmp_path / "out"), tiny.load(source))


def test_an_older_transformers_is_refused_only_where_it_would_compute(tmp_path):
    def plan(kind, version):
        metadata = tmp_path / "transformers-0.dist-info" / "METADATA"
        metadata.parent.mkdir(exist_ok=True)
        metadata.write_text(f"Name: transformers\nVersion: {version}\n")
        (tmp_path / "config.json").write_text(json.dumps({"model_type": kind}))
        words = f"plan model.pretrained={tmp_path} hardware=h100 hardware.devices=8 mesh.pp=8"
        command = [sys.executable, "-m", "trainer", *words.split()]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    for kind, version in (("gpt_oss", "5.17.0"), ("qwen3_next", "5.24.3")):
        refusal = plan(kind, version)
        assert refusal.returncode == 2
        assert f"needs transformers 5.25 or newer, and {version} is installed" in refusal.stderr
    assert plan("llama", "5.17.0").returncode == 0
