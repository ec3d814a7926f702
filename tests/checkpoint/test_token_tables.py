"""LoRA with `lora.also_train`, and the warning that asks for it."""

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from transformers import AutoModelForCausalLM

from tests import cases
from tests.checkpoint import references
from tests.checkpoint.references import load, save_tiny, token_file
from tests.checkpoint.test_pretrained import rewrite
from tests.data.samples import SPECIALS, chat, jsonl, write_tokenizer
from trainer.checkpoint.export import export
from trainer.checkpoint.resume import pin_revision
from trainer.config.compose import compose
from trainer.data.prepare import open_data
from trainer.errors import InputError
from trainer.training.describe import describe
from trainer.training.notices import model_notices

TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"


@pytest.mark.parametrize(
    "options",
    [
        "mesh.pp=2 mesh.tp=2 model.tie_embeddings=true lora.also_train=[head]",
        "mesh.pp=2 schedule=zb_v model.tie_embeddings=false lora.also_train=[embedding,head]",
    ],
)
def test_tables_beside_adapters_match_one_process(pool, options):
    cases.assert_matches(pool(4), f"lora.rank=2 {options}")


@pytest.mark.parametrize(
    ("family", "tables"),
    [
        ("llama", "[embedding,head]"),
        ("qwen3", "[head]"),
        ("qwen2", "[head]"),
        ("gpt2", "[embedding]"),
    ],
)
def test_trained_tables_resume_and_load_in_peft_and_transformers(train, tmp_path, family, tables):
    source = save_tiny(family, tmp_path / "source")
    tokens, run = token_file(tmp_path)
    run += [f"model.pretrained={source}", "lora.rank=2", f"lora.also_train={tables}", "mesh.pp=2"]
    train(tmp_path / "run", *run, "train.steps=1")
    export(tmp_path / "run", tmp_path / "first")
    losses = train(tmp_path / "run", *run, "train.steps=3", "checkpoint.every=1")

    # Only if peft also ties the tables as we do does it take the same step from there.
    reference = PeftModel.from_pretrained(load(source), tmp_path / "first", is_trainable=True)
    expected = references.sgd(reference.eval(), tokens, [2, 3])
    assert {step: losses[step] for step in expected} == pytest.approx(expected, abs=1e-5)

    export(tmp_path / "run", tmp_path / "adapter")
    export(tmp_path / "run", tmp_path / "merged", merge=True)
    merged, prompt = load(tmp_path / "merged"), tokens[None, :16]
    assert not torch.equal(merged.lm_head.weight, load(source).lm_head.weight)
    for model in (
        AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"),
        AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter").merge_and_unload(),
        AutoModelForCausalLM.from_pretrained(tmp_path / "adapter"),
        merged,
    ):
        torch.testing.assert_close(model.eval()(prompt).logits, reference(prompt).logits)


def test_tables_without_lora_are_refused():
    with pytest.raises(InputError, match=r"lora.also_train=\[head\].*lora.rank"):
        compose(["lora.also_train=[head]"])


def notices(tmp_path, source, *overrides):
    (tmp_path / "turns.jinja").write_text(TURNS)
    data = jsonl(tmp_path / "chats.jsonl", [chat("Which quay?", "The north one.")])
    given = [f"data.path={data}", f"data.chat_template={tmp_path}/turns.jinja", "data.seq_len=64"]
    config = pin_revision(compose([f"model.pretrained={source}", *given, *overrides]))
    model = describe(config)
    backend, *others = model_notices(config, model, open_data(config, model.vocab)[0])
    assert backend.startswith("model.backend=")
    return "\n".join(others)


@pytest.mark.parametrize(
    ("tensor", "untrained", "table"),
    [
        ("model.embed_tokens.weight", lambda rows: 0, "embedding"),
        ("lm_head.weight", lambda rows: rows[SPECIALS.index("<|eot|>")] + 1e-4, "head"),
    ],
)
def test_untrained_rows_are_found_in_the_weights(tmp_path, tensor, untrained, table):
    source = save_tiny("llama", tmp_path / "source", vocab_size=400)
    write_tokenizer(source)

    def spoil(tensors, token):
        tensors[tensor][SPECIALS.index(token)] = untrained(tensors[tensor])
        return tensors

    rewrite(source, lambda tensors: spoil(tensors, "<|head|>"))
    assert not notices(tmp_path, source, "lora.rank=2")
    rewrite(source, lambda tensors: spoil(tensors, "<|im_end|>"))
    warning = notices(tmp_path, source, "lora.rank=2")
    assert "uses <|im_end|>, which" in warning and f"lora.also_train=[{table}]" in warning
    assert notices(tmp_path, source, "lora.rank=2", "model.backend=transformers") == warning
    assert not notices(tmp_path, source, "lora.rank=2", f"lora.also_train=[{table}]")
    assert not notices(tmp_path, source)


@pytest.mark.download
def test_a_real_base_model_is_told_from_its_chat_model(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M"
    assert "uses <|im_start|>, <|im_end|>, which" in notices(tmp_path, name, "lora.rank=2")
    assert not notices(tmp_path, f"{name}-Instruct", "lora.rank=2")
