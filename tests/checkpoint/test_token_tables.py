"""LoRA with `lora.also_train`, and the tables that it takes by default."""

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from transformers import AutoModelForCausalLM

from tests import cases
from tests.checkpoint import chats, references
from tests.checkpoint.chats import IM_END, save_base
from tests.checkpoint.references import load, save_tiny, token_file
from tests.data.samples import SPECIALS, jsonl
from trainer.config.compose import compose
from trainer.config.stored import dump
from trainer.errors import InputError
from trainer.export.command import export
from trainer.planning.planner import DoesNotFit, make_plan
from trainer.training.describe import describe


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


def _zero_input(model):
    model.get_input_embeddings().weight[IM_END] = 0


def _twin_output(model):
    rows = model.lm_head.weight
    rows[IM_END] = rows[SPECIALS.index("<|eot|>")] + 1e-4


def _resized(model):
    rows = model.lm_head.weight.add_(0.1)
    rows[IM_END] = rows.mean(0)


def _unused(model):
    model.lm_head.weight[SPECIALS.index("<|head|>")] = 0


@pytest.mark.parametrize(
    ("edit", "tables"),
    [(_zero_input, ["embedding"]), (_twin_output, ["head"]), (_resized, ["head"]), (_unused, None)],
)
def test_a_table_is_trained_if_the_data_uses_an_untrained_row(tmp_path, capsys, edit, tables):
    source = save_base("llama", tmp_path / "source", edit=edit)
    assert chats.job(tmp_path, source, "lora.rank=2").lora.also_train == tables
    assert "Warning" not in capsys.readouterr().err
    assert chats.job(tmp_path, source).lora.also_train is None


def test_a_token_late_in_the_data_counts(tmp_path):
    source = save_base("llama", tmp_path / "source", edit=_unused)
    texts = [{"text": "The wind is in the west. " * 8}] * 200 + [{"text": "Then <|head|> came."}]
    data = f"data.path={jsonl(tmp_path / 'late.jsonl', texts)}"
    config = chats.job(tmp_path, source, "lora.rank=2", data, "data.shuffle=false")
    assert config.lora.also_train == ["head"]


@pytest.fixture
def unseen(tmp_path):
    return save_base("llama", tmp_path / "source", edit=chats.forget_chat_tokens)


def test_a_lora_run_with_tables_is_repeated_as_a_full_run(tmp_path, unseen):
    earlier = tmp_path / "resolved.yaml"
    earlier.write_text(dump(chats.job(tmp_path, unseen, "lora.rank=2")))
    assert compose(["lora.rank=4"], earlier=earlier).lora.also_train == ["embedding", "head"]
    model = describe(compose(["lora.rank=0"], earlier=earlier))
    assert all(param.trainable for param in model.params.values())


def test_the_tables_must_fit_in_memory(tmp_path):
    source = save_base("llama", tmp_path / "big", edit=chats.forget_chat_tokens, vocab_size=2**16)
    frozen = chats.job(tmp_path, source, "lora.rank=2", "lora.also_train=[]")
    (stage,) = make_plan(frozen, describe(frozen), {}).stages
    budget = f"memory.budget_gib={stage.memory_gib + 0.01}"
    chats.job(tmp_path, source, "lora.rank=2", "lora.also_train=[]", budget)
    with pytest.raises(DoesNotFit):
        chats.job(tmp_path, source, "lora.rank=2", budget)


@pytest.mark.parametrize(
    ("given", "tables"), [([], ["embedding", "head"]), (["lora.also_train=[]"], [])]
)
def test_a_run_keeps_its_tables(pool, tmp_path, capsys, unseen, given, tables):
    """Version 0.2.0 stored the empty list where the user gave none."""
    chats.fine_tune(pool, chats.job(tmp_path, unseen, "lora.rank=2", "train.steps=1", *given))
    assert ("Warning" in capsys.readouterr().err) == bool(given)
    resumed = chats.job(tmp_path, unseen, "lora.rank=2", "train.steps=2")
    assert resumed.lora.also_train == tables
    chats.fine_tune(pool, resumed)


@pytest.mark.parametrize("stored", [[], ["lora.also_train=[]"]])
def test_adapters_that_go_on_to_new_tokens_are_refused_with_a_way_out(
    pool, tmp_path, unseen, stored
):
    text = jsonl(tmp_path / "text.jsonl", [{"text": "The wind is in the west."}] * 8)
    short = ["lora.rank=2", "train.steps=1"]
    chats.fine_tune(pool, chats.job(tmp_path, unseen, *short, *stored, f"data.path={text}"))
    later = f"run.dir={tmp_path / 'later'}"
    for start in (["checkpoint.new_data=true"], [later, f"checkpoint.init_from={tmp_path}/run"]):
        with pytest.raises(InputError, match="cannot gain a token table.*export --merge"):
            chats.job(tmp_path, unseen, *short, *start)
        assert chats.job(tmp_path, unseen, *short, *start, "lora.also_train=[]")
    export(tmp_path / "run", tmp_path / "merged", merge=True)
    config = chats.job(tmp_path, tmp_path / "merged", *short, later)
    assert config.lora.also_train == ["embedding", "head"]


def test_tables_that_a_full_run_has_trained_stay_frozen(pool, tmp_path, unseen):
    chats.fine_tune(pool, chats.job(tmp_path, unseen, "train.steps=2"))
    start = [f"run.dir={tmp_path / 'later'}", f"checkpoint.init_from={tmp_path / 'run'}"]
    assert chats.job(tmp_path, unseen, "lora.rank=2", *start).lora.also_train is None


@pytest.mark.download
@pytest.mark.parametrize(("variant", "tables"), [("", ["embedding", "head"]), ("-Instruct", None)])
def test_a_real_base_model_is_told_from_its_chat_model(tmp_path, variant, tables):
    (tmp_path / "turns.jinja").write_text(chats.TEMPLATE)
    given = ["lora.rank=2", f"data.chat_template={tmp_path / 'turns.jinja'}"]
    config = chats.job(tmp_path, f"HuggingFaceTB/SmolLM2-135M{variant}", *given)
    assert config.lora.also_train == tables
