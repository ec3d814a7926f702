"""A reward model is the sequence classifier of `transformers`, on every mesh and once exported."""

import json
import re
import shlex

import pytest
import torch
import torch.nn.functional as F
import transformers

from tests.checkpoint import chats
from tests.checkpoint.chats import exported, fine_tune
from tests.checkpoint.references import tensors_in
from tests.data.samples import chat, jsonl
from tests.losses.trl_settings import clipped_sgd
from tests.transformers_backend import tiny
from trainer.config.compose import compose
from trainer.errors import InputError
from trainer.export.command import export
from trainer.hub.adapter import adapter_keys
from trainer.nn.quantized import bitsandbytes
from trainer.training.describe import describe
from trainer.training.preflight import ready
from trainer.training.session import shared_plan
from trainer.verify.run import compare

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' + m.content }}<|im_end|>{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)
PAIRS = [
    ("Wind?", "No", "It is very strong."),
    ("When does the ferry leave the north quay?", "At nine.", "Later"),
    ("Tide?", "It is low now.", "It is high."),
    ("Which quay?", "The north one.", "The north one, or not."),
]
LIBRARY = "model.backend=transformers"
LORA = "lora.rank=4"
NF4 = f"{LORA} lora.quantize=nf4"
LR = 0.05
CLIP = 0.5


def save_base(kind, folder, template=CHATML, pad=None, **settings):
    chats.save_base(kind, folder, **settings)
    (folder / "chat_template.jinja").write_text(template)
    options = json.loads((folder / "tokenizer_config.json").read_text())
    options |= {"eos_token": "<|im_end|>"} | ({"pad_token": pad} if pad else {})
    (folder / "tokenizer_config.json").write_text(json.dumps(options))
    return folder


def records():
    return [
        {"chosen": chat(question, good)["messages"], "rejected": chat(question, bad)["messages"]}
        for question, good, bad in PAIRS
    ]


def job(folder, source, overrides="", run="run"):
    data = jsonl(folder / "pairs.jsonl", records())
    usual = (
        f"loss=reward data.path={data} data.eval_path={data} data.shuffle=false "
        f"run.dir={folder / run} hardware=cpu partition=analytic wandb.mode=disabled mesh.pp=1 "
        f"train.global_batch_size=4 train.precision=fp32 train.steps=2 optim=sgd optim.lr={LR} "
        f"optim.clip={CLIP} optim.lr_decay=constant optim.warmup_fraction=0 checkpoint.every=1"
    )
    model = [f"model.pretrained={source}"] if source else []
    return ready(compose([*model, *usual.split(), *overrides.split()], adapter_keys=adapter_keys))


def column(run, name):
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [row[name] for row in rows if name in row]


@torch.no_grad()
def scores(model, tokenizer):
    """The chosen and the rejected chats' scores, from one padded batch."""
    conversations = [record[side] for side in ("chosen", "rejected") for record in records()]
    inputs = tokenizer.apply_chat_template(conversations, padding=True, return_tensors="pt")
    return model.eval()(**inputs).logits.view(2, -1)


def assert_export_scores_as_the_run(capsys, run, out, merge=False):
    """Step 2 has scored all the pairs with the weights of step 1. Return the model."""
    model, tokenizer, _ = exported(capsys, run / "checkpoints/step-1", out, merge)
    chosen, rejected = scores(model, tokenizer)
    found = {
        "loss": -F.logsigmoid(chosen - rejected),
        "chosen_reward": chosen,
        "rejected_reward": rejected,
    }
    for name, values in found.items():
        assert values.mean().item() == pytest.approx(column(run, f"train/{name}")[1], abs=2e-5)
    assert model.config.get_text_config().pad_token_id == tokenizer.pad_token_id
    return model


def _differing(world, config):
    model = describe(config)
    found = compare(config, model, shared_plan(config, model, world).layout, world)
    return len(found), [check for check in found if not check.matches]


@pytest.mark.parametrize(
    ("ranks", "kind", "overrides"),
    [
        (4, "llama", "mesh.pp=2 mesh.tp=2 schedule=zb_v optim=muon"),
        (4, "gpt2", "mesh.tp=2 mesh.dp=2 mesh.sequence_parallel=false memory=recompute"),
        (4, "mixtral", f"mesh.pp=2 mesh.cp=2 mesh.ep=2 schedule=1f1b {NF4}"),
        (2, "gemma2", f"mesh.pp=2 schedule=zb_h1 train.precision=bf16 {LORA}"),
    ],
)
def test_a_mesh_matches_the_plain_twin(pool, tmp_path, ranks, kind, overrides):
    config = job(tmp_path, save_base(kind, tmp_path / "base"), overrides)
    count, differing = pool(ranks).run(_differing, config)[0]
    assert count >= 12
    assert not differing


@pytest.mark.parametrize("backend", ["native", "transformers"])
@pytest.mark.parametrize("tied", [False, True])
def test_the_score_takes_the_place_of_the_table(tmp_path, backend, tied):
    base = save_base("llama", tmp_path, tie_word_embeddings=tied)
    keys = f"model.pretrained={base} model.backend={backend} loss=reward {LORA}"
    model = describe(compose(keys.split()))
    assert {p.shape: p.trainable for p in model.units[-1].params} == {(64,): False, (1, 64): True}
    assert model.tables == model.units[0].params


def _without_prefix(folder):
    """As GPT-2 is published."""
    from safetensors.torch import save_file

    tensors = {name.removeprefix("transformer."): t for name, t in tensors_in(folder).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("kind", "settings", "overrides", "has_own_base"),
    [
        ("llama", {"tie_word_embeddings": True}, "mesh.pp=2", None),
        ("gpt2", {}, "", None),
        ("gpt2", {}, LIBRARY, None),
        ("mixtral", {"pad": "</s>"}, f"{LORA} {LIBRARY}", False),
        ("llama", {"pad": "</s>"}, NF4, False),
        # Here the score is read before the stop token, which pads too.
        ("gemma2", {"template": chats.TEMPLATE, "dtype": torch.bfloat16}, LORA, True),
    ],
)
def test_an_export_gives_the_runs_scores(
    pool, tmp_path, capsys, monkeypatch, kind, settings, overrides, has_own_base
):
    monkeypatch.setattr(bitsandbytes().nn.modules, "has_avx512bf16", lambda: False)
    base = save_base(kind, tmp_path / "base", **settings)
    if kind == "gpt2":
        _without_prefix(base)
    run = tmp_path / "run"
    fine_tune(pool, job(tmp_path, base, overrides))
    assert_export_scores_as_the_run(capsys, run, tmp_path / "whole", merge=True)
    tiny.load(tmp_path / "whole")  # which finds no tensor missing or left over
    if has_own_base is not None:
        assert_export_scores_as_the_run(capsys, run, tmp_path / "adapter")
        assert (tmp_path / "adapter/base").exists() == has_own_base


def test_an_export_keeps_the_vision_tower_and_pads_its_text(pool, tmp_path, capsys):
    base = tiny.save_tiny(tiny.small_settings("gemma3"), tmp_path / "base")
    model = tiny.load(base)
    model.resize_token_embeddings(400, mean_resizing=False)
    model.save_pretrained(base)
    tokenizer = save_base("llama", tmp_path / "tokenizer")
    fine_tune(pool, job(tmp_path, base, f"data.tokenizer={tokenizer}"))
    classifier = assert_export_scores_as_the_run(capsys, tmp_path / "run", tmp_path / "out")
    towers = (each.model.vision_tower.state_dict() for each in (classifier, model))
    torch.testing.assert_close(*towers, rtol=0, atol=0)


@pytest.mark.parametrize("overrides", ["", LIBRARY])
def test_a_classifier_trains_on_as_in_trl_and_resumes_on_another_mesh(pool, tmp_path, overrides):
    import trl
    from datasets import Dataset

    base = save_base("llama", tmp_path / "base")
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
    theirs.save_pretrained(base)
    fine_tune(pool, job(tmp_path, base, f"{overrides} train.steps=1 mesh.pp=2"))
    fine_tune(pool, job(tmp_path, base, f"{overrides} train.steps=3 mesh.dp=2"))
    export(tmp_path / "run", tmp_path / "out")

    settings = trl.RewardConfig(
        tmp_path / "trl",
        **clipped_sgd(len(PAIRS), 3, LR, CLIP),
    )
    first = {name: tensor.clone() for name, tensor in theirs.state_dict().items()}
    trainer = trl.RewardTrainer(
        theirs,
        settings,
        train_dataset=Dataset.from_list(records()),
        processing_class=transformers.AutoTokenizer.from_pretrained(base),
    )
    trainer.train()
    steps = [row for row in trainer.state.log_history if "loss" in row]
    assert all(step["grad_norm"] > CLIP for step in steps)
    losses = [step["loss"] for step in steps]
    assert column(tmp_path / "run", "train/loss") == pytest.approx(losses, rel=1e-5)
    ours = tiny.load(tmp_path / "out").state_dict()
    for name, tensor in theirs.state_dict().items():
        assert (ours[name] - tensor).norm() <= 1e-3 * (tensor - first[name]).norm(), name


@pytest.mark.parametrize(("earlier", "later"), [("", LORA), (f"{LORA} {LIBRARY}",) * 2])
def test_a_fine_tuned_run_becomes_a_reward_model_but_not_the_reverse(
    pool, tmp_path, capsys, earlier, later
):
    base = save_base("llama", tmp_path / "base")
    fine_tune(pool, chats.job(tmp_path, base, "train.steps=2", *earlier.split()))
    export(tmp_path / "run", tmp_path / "tuned", merge=True)
    start = f"{later} train.eval_at_start=true"
    fine_tune(pool, job(tmp_path, base, f"{start} checkpoint.init_from={tmp_path}/run", "reward"))
    fine_tune(pool, job(tmp_path, tmp_path / "tuned", start, "imported"))
    first, imported = (
        column(tmp_path / run, "eval/start_loss")[0] for run in ("reward", "imported")
    )
    assert first == pytest.approx(imported, abs=1e-5)
    assert_export_scores_as_the_run(capsys, tmp_path / "reward", tmp_path / "adapter")

    back = f"run.dir={tmp_path}/back checkpoint.init_from={tmp_path}/reward {later}"
    with pytest.raises(InputError, match="holds a reward model.*loss=reward"):
        chats.job(tmp_path, base, *back.split())


@pytest.mark.parametrize("source", ["model.layers=2 model.hidden=32", "model.config={}"])
def test_random_weights_export_as_a_classifier(pool, tmp_path, capsys, source):
    base = save_base("gemma2", tmp_path / "base")
    vocab = "" if "config" in source else "model.vocab=400"
    fine_tune(pool, job(tmp_path, None, f"{source.format(base)} {vocab} data.tokenizer={base}"))
    assert_export_scores_as_the_run(capsys, tmp_path / "run", tmp_path / "out")


CLASSIFIER = {"architectures": ["LlamaForSequenceClassification"]}


@pytest.mark.parametrize(
    ("kind", "settings", "loss", "told"),
    [
        ("llama", CLASSIFIER, "dpo", "predicts no tokens. Train it on with loss=reward"),
        ("llama", CLASSIFIER, "reward", "a classifier with 2 labels"),
        ("granite", {}, "reward", 'no sequence classifier for model_type="granite"'),
        ("ctrl", {}, "reward", "CTRLForSequenceClassification is not the body"),
    ],
)
def test_a_head_that_cannot_serve_is_refused_before_training(tmp_path, kind, settings, loss, told):
    (tmp_path / "config.json").write_text(json.dumps(tiny.small_settings(kind) | settings))
    with pytest.raises(InputError, match=re.escape(told)):
        describe(compose([f"model.pretrained={tmp_path}", f"loss={loss}", "data.seq_len=32"]))


def test_an_adapter_trains_on_as_it_is_or_merged_as_a_refusal_says(pool, tmp_path, monkeypatch):
    fine_tune(pool, job(tmp_path, save_base("llama", tmp_path / "base", pad="</s>"), LORA))
    export(tmp_path / "run", tmp_path / "adapter")
    with pytest.raises(InputError, match="Use the adapter's value") as refusal:
        job(tmp_path, tmp_path / "adapter", "lora.rank=8", "wider")
    monkeypatch.chdir(tmp_path)
    exec(shlex.split(str(refusal.value).splitlines()[-1])[-1], {})
    trained = column(tmp_path / "run", "eval/loss")
    for source in ("adapter", "merged"):
        run = f"from-{source}"
        fine_tune(pool, job(tmp_path, tmp_path / source, "train.eval_at_start=true", run))
        assert column(tmp_path / run, "eval/start_loss") == pytest.approx(trained, abs=1e-5)
