"""Adapters that peft has written train on, and load in peft again."""

import json
import shlex
import shutil

import peft
import pytest
import torch
import transformers

from tests.checkpoint import references
from tests.checkpoint.references import load, loss_at, save_tiny, token_file
from tests.reference import jobs
from tests.training.runs import train_on_rank
from trainer.config.compose import compose
from trainer.config.mesh import Mesh
from trainer.data.tokenizer import tokenizer_source
from trainer.errors import InputError
from trainer.export.command import export
from trainer.hub.adapter import adapter_keys
from trainer.training.preflight import preflight, ready
from trainer.verify.models import first_masters, plain_model

LIBRARY = "model.backend=transformers"
QUICK = ["hardware=cpu", "partition=analytic", "wandb.mode=disabled"]


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(model, folder, **settings):
    """An adapter in which every matrix and table differs from a fresh one."""
    adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 2, "lora_alpha": 6} | settings))
    with torch.no_grad():
        for param in adapted.parameters():
            if param.requires_grad:
                param.add_(torch.randn_like(param) * 0.2)
    adapted.save_pretrained(folder)
    return adapted.eval()


def composed(*overrides, earlier=None):
    return compose([*QUICK, *overrides], earlier=earlier, adapter_keys=adapter_keys)


def losses(pool, config):
    config = ready(config)
    pool(Mesh.of(config.mesh).size).run(train_on_rank, config, None)
    with open(f"{config.run.dir}/metrics.jsonl") as rows:
        return {row["step"]: row["train/loss"] for row in map(json.loads, rows)}


def first_weights(*overrides):
    config, model = preflight(composed("mesh=single", "data.seq_len=16", *overrides))
    return first_masters(config, model, plain_model(config, model)[1], torch.device("cpu"))


ALL = {"target_modules": "all-linear"}
TIED = {"modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": True}
EXPERTS = {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]}


@pytest.mark.parametrize(
    ("family", "settings", "options"),
    [
        ("llama", ALL | {"modules_to_save": ["lm_head"], "lora_dropout": 0.1}, "mesh.tp=2"),
        ("llama", {"layers_to_transform": [1], "use_rslora": True}, f"{LIBRARY} mesh.pp=2"),
        ("qwen2", TIED | {"target_modules": r".*\.0\..*(q|down)_proj"}, "mesh.pp=2"),
        ("gpt2", ALL | {"fan_in_fan_out": True}, "mesh.tp=2"),
        ("gpt2", ALL | {"fan_in_fan_out": True}, f"{LIBRARY} mesh.dp=2"),
        ("mixtral", {"target_modules": ["v_proj", "w1", "w2", "w3"]}, "mesh.dp=2 mesh.ep=2"),
        ("qwen3_moe", EXPERTS, f"{LIBRARY} mesh.pp=2"),
    ],
)
def test_an_adapter_trains_on_as_it_does_in_peft(pool, tmp_path, family, settings, options):
    base = save_tiny(family, tmp_path / "base")
    adapted = saved(load(base), "adapter", **settings)
    tokens, job = token_file(tmp_path)
    job += ["model.router_loss=0"] * (family in references.MIXTURES)
    job += ["model.pretrained=adapter", "mesh.pp=1", *options.split(), "run.dir=run"]
    found = losses(pool, composed(*job, "train.steps=2"))
    assert abs(loss_at(load(base), tokens, 1).item() - found[1]) > 1e-3
    assert found == pytest.approx(references.sgd(adapted, tokens, [1, 2]), abs=1e-5)

    export(tmp_path / "run", tmp_path / "out")
    again = peft.PeftModel.from_pretrained(load(base), "out").eval()
    wanted = loss_at(adapted, tokens, 3).item()
    assert loss_at(again, tokens, 3).item() == pytest.approx(wanted, abs=1e-5)
    assert composed("model.pretrained=out").lora.rank == 2

    shutil.rmtree("adapter")
    resumed = composed("run.dir=run", "train.steps=3", earlier=tmp_path / "run")
    assert losses(pool, resumed)[3] == pytest.approx(wanted, abs=1e-5)


@pytest.fixture
def base(tmp_path):
    return jobs.save_model(tmp_path / "base", "llama")


def test_under_dpo_the_adapter_is_the_reference(pool, base):
    """The second adapter must not be served the first one's results from the cache."""
    job = [*jobs.COMMON.split(), "loss=dpo", f"data.path={jobs.pairs()}", "mesh.pp=2"]
    job += ["model.pretrained=adapter", "run.dir=run"]
    for _ in range(2):
        adapted = saved(load(base), "adapter", **ALL)
        config = ready(composed(*job))
        for documents, columns in pool(2).run(jobs.stored_columns, config)[0]:
            wanted = [_logprob(adapted, document) for document in documents]
            assert list(columns["reference"]) == pytest.approx(wanted, abs=1e-3)
    checks = pool(2).run(jobs.verified, ready(composed(*job, "lora.dropout=0.2")))[0]
    assert [check for check in checks if not check.matches] == []


def _logprob(model, document):
    labels = torch.tensor(document.tokens[document.trained]).long()
    return jobs.logprobs_in_transformers(model, document).gather(1, labels[:, None]).sum().item()


def test_a_reward_models_adapter_brings_its_score_head(base):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
    adapted = saved(model, "adapter", task_type="SEQ_CLS")
    weights = first_weights("model.pretrained=adapter", "loss=reward", f"data.path={jobs.pairs()}")
    assert weights["head.score.weight"].equal(adapted.score.modules_to_save.default.weight)
    with pytest.raises(InputError, match="Train it on with loss=reward"):
        first_weights("model.pretrained=adapter")


def test_it_brings_its_keys_its_tokenizer_and_the_rate_of_lora(base, tmp_path):
    saved(load(base), "adapter", target_modules=["v_proj", "q_proj", "absent"])
    config = composed("model.pretrained=adapter", "lora.dropout=0.1")
    assert (config.model.pretrained, config.model.adapter) == (str(base), f"{tmp_path}/adapter")
    assert (config.lora.rank, config.lora.alpha) == (2, 6)
    assert config.lora.targets == ["q_proj", "v_proj"]
    assert config.optim.lr == composed(f"model.pretrained={base}", "lora.rank=2").optim.lr
    assert tokenizer_source(config) == str(base)
    (tmp_path / "adapter/tokenizer_config.json").write_text("{}")
    assert tokenizer_source(config) == config.model.adapter


def test_a_base_that_has_moved_can_be_named(base):
    saved(load(base), "adapter")
    wanted = first_weights("model.pretrained=adapter")
    base.rename("moved")
    with pytest.raises(InputError, match="model.pretrained=BASE model.adapter=adapter"):
        composed("model.pretrained=adapter")
    found = first_weights("model.pretrained=moved", "model.adapter=adapter")
    assert all(found[name].equal(wanted[name]) for name in wanted)


@pytest.mark.parametrize(
    ("settings", "override", "reason"),
    [
        ({"use_dora": True}, "", "use_dora=true"),
        ({"bias": "all"}, "", "bias=all"),
        ({"init_lora_weights": "olora"}, "", "init_lora_weights=olora"),
        ({"rank_pattern": {"q_proj": 4}}, "", "rank_pattern"),
        ({"alpha_pattern": {"q_proj": 12}}, "", "_pattern"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "", "lora_embedding"),
        ({"modules_to_save": ["norm"]}, "", "norm.weight"),
        ({"modules_to_save": ["lm_head"]}, "", "untied"),
        ({}, "lora.rank=0", "trains a whole model"),
        ({}, "lora.rank=4", "has lora.rank=2"),
        ({}, "lora.alpha=4", "has lora.alpha=6"),
        ({}, "lora.targets=all-linear", "lacks .*k_proj"),
        ({}, "lora.targets=q_proj", "v_proj.* beyond"),
    ],
)
def test_what_would_compute_something_else_is_refused(tmp_path, settings, override, reason):
    saved(load(save_tiny("qwen2", tmp_path / "base")), "adapter", **settings)
    with pytest.raises(InputError, match=reason):
        first_weights("model.pretrained=adapter", *override.split())


def test_the_advised_merge_gives_the_adapted_model(base):
    adapted = saved(load(base), "pilot's adapter", use_dora=True)
    with pytest.raises(InputError, match="model.pretrained=merged") as refusal:
        composed('model.pretrained="pilot\'s adapter"')
    exec(shlex.split(str(refusal.value).splitlines()[-1])[-1], {})
    tokens = torch.arange(9)[None]
    wanted = adapted(tokens).logits
    torch.testing.assert_close(load("merged")(tokens).logits, wanted, atol=1e-4, rtol=0)
