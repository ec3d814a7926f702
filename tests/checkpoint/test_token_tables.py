"""LoRA with `lora.also_train`, and the warning that asks for it."""

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from transformers import AutoModelForCausalLM

from tests import cases
from tests.checkpoint import references
from tests.checkpoint.references import load, save_tiny, token_file
from trainer.checkpoint.export import export
from trainer.config.compose import compose
from trainer.errors import InputError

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
