import errno
import os
from unittest import mock

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tests.checkpoint import references
from tests.checkpoint.references import load, tensors_in, token_file
from tests.checkpoint.stand_in import changed, config_for, job
from trainer.data.tokenizer import load_tokenizer
from trainer.errors import InputError, RunError
from trainer.export.command import export
from trainer.hub import writing

SHAPE = "model.layers=2 model.hidden=32 model.heads=4 model.mlp=40 model.vocab=259 mesh.pp=2"


def trained(train, folder, *overrides):
    """The checkpoint after two steps, and a check that a model has the third step's loss."""
    tokens, run = token_file(folder)
    run += [*SHAPE.split(), "model.init_std=0.2", "train.steps=3", "checkpoint.every=2"]
    losses = train(folder / "run", *run, *overrides)

    def check(model):
        assert references.loss_at(model, tokens, 3).item() == pytest.approx(losses[3], abs=1e-5)

    return folder / "run/checkpoints/step-2", check


@pytest.mark.parametrize(
    "model",
    [
        "model.family=llama model.kv_heads=2 model.rope_theta=50 model.norm_eps=0.01",
        "model.family=qwen2 model.kv_heads=4 model.tie_embeddings=true",
        "model.family=qwen3 model.kv_heads=1",
        "model.family=gpt2 model.kv_heads=4 model.tie_embeddings=false",
    ],
)
def test_a_built_in_model_computes_the_same_in_transformers(train, tmp_path, model, monkeypatch):
    checkpoint, check = trained(train, tmp_path, *model.split())
    monkeypatch.setattr(writing, "SHARD_BYTES", 40_000)
    export(checkpoint, tmp_path / "out")
    assert len(list(tmp_path.glob("out/model-*-of-*.safetensors"))) > 2
    check(load(tmp_path / "out"))


def test_an_adapter_on_a_base_that_is_no_hugging_face_model_brings_it_along(train, tmp_path):
    checkpoint, check = trained(train, tmp_path, "lora.rank=2")
    export(checkpoint, tmp_path / "adapter")
    check(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"))
    export(checkpoint, tmp_path / "merged", merge=True)
    check(load(tmp_path / "merged"))


@pytest.fixture
def run(pool, tmp_path):
    pool(2).run(job, config_for(tmp_path / "run"), [1, 2])
    return tmp_path / "run"


def test_the_tokenizer_and_chat_template_come_along(pool, tmp_path, capsys):
    words = Tokenizer(models.WordLevel({"?": 0, "tide": 1, "<end>": 2}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for m in messages %}{{ m.content }} <end>{% endfor %}"
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<end>", chat_template=template
    )
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    config = changed(config_for(tmp_path / "run"), "data", tokenizer=str(tmp_path / "tokenizer"))
    data = {"data.tokenizer": load_tokenizer(config).digest}
    pool(2).run(job, changed(config, "model", family="llama"), [1], None, True, data)
    (tmp_path / "tokenizer/chat_template.jinja").write_text("{{ 'edited since' }}")
    export(tmp_path / "run", tmp_path / "out")
    exported = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert exported.apply_chat_template([{"role": "user", "content": "tide"}])["input_ids"] == [
        1,
        2,
    ]
    assert load(tmp_path / "out").generation_config.eos_token_id == 2

    tokenizer.add_tokens(["ebb"])
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    export(tmp_path / "run", tmp_path / "later")
    assert "no longer holds the one that the run used" in capsys.readouterr().out
    assert sorted(os.listdir(tmp_path / "later")) == [
        "README.md",
        "config.json",
        "model.safetensors",
    ]


def test_nothing_is_overwritten(run, tmp_path):
    (tmp_path / "out").mkdir()
    export(run, tmp_path / "out")
    before = (tmp_path / "out/model.safetensors").read_bytes()
    for out in (tmp_path / "out", tmp_path / "out/model.safetensors"):
        with pytest.raises(InputError, match="never overwritten"):
            export(run / "checkpoints/step-1", out)
    assert (tmp_path / "out/model.safetensors").read_bytes() == before


@pytest.mark.parametrize(
    ("fault", "raised"), [(OSError(errno.ENOSPC, "No space"), RunError), (KeyboardInterrupt,) * 2]
)
def test_an_export_that_fails_leaves_nothing(run, tmp_path, fault, raised):
    with mock.patch("os.fsync", side_effect=fault), pytest.raises(raised):
        export(run, tmp_path / "out")
    assert os.listdir(tmp_path) == ["run"]


def test_a_damaged_checkpoint_is_never_exported(run, tmp_path, capsys):
    export(run / "checkpoints/step-1", tmp_path / "earlier")
    with open(run / "checkpoints/step-2/rank-00001.safetensors", "r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"oops")
    with pytest.raises(InputError, match="step-2 is damaged"):
        export(run / "checkpoints/step-2", tmp_path / "out")
    export(run, tmp_path / "out")
    assert "step-2 is damaged" in capsys.readouterr().out
    torch.testing.assert_close(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "earlier"))
