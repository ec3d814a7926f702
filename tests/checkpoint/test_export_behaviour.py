"""An export behaves in transformers as the model did in training."""

import json
import multiprocessing
import os
import shutil
import signal
from dataclasses import replace

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from tests.checkpoint import references
from tests.checkpoint.references import load, save_tiny, token_file
from tests.checkpoint.stand_in import changed, config_for, job
from tests.data.samples import SPECIALS, chat, jsonl, write_tokenizer
from trainer.checkpoint.manifest import open_checkpoint, write_manifest
from trainer.config.compose import compose
from trainer.config.schema import ModelConfig
from trainer.data.prepare import open_data
from trainer.data.tokenizer_files import chat_templates, find_files
from trainer.errors import InputError
from trainer.export.command import export
from trainer.export.draft import drafting
from trainer.hub.config import length_notice
from trainer.training.describe import describe

END, EOT, IM_END = (SPECIALS.index(token) for token in ("</s>", "<|eot|>", "<|im_end|>"))
PLAIN = (
    "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)
TEMPLATES = {"default": PLAIN, "tool_use": PLAIN.replace("im_end", "eot"), "rag": "{{ documents }}"}
QUICK = ["data.seq_len=32", "train.global_batch_size=2", "train.precision=fp32", "mesh.pp=2"]


@pytest.fixture
def source(tmp_path):
    """A base model, which stops only at the end of a document."""
    folder = save_tiny("llama", tmp_path / "source", vocab_size=400, eos_token_id=END)
    write_tokenizer(folder)
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    (folder / "chat_template.jinja").write_text(PLAIN)
    return folder


def stop_tokens(folder):
    names = ("config.json", "generation_config.json")
    return [json.loads((folder / name).read_text())["eos_token_id"] for name in names]


def test_a_base_model_that_learnt_to_chat_stops_after_its_answer(train, tmp_path, source):
    data = jsonl(tmp_path / "chats.jsonl", [chat("Wind?", "West.")] * 2)
    run = [f"model.pretrained={source}", f"data.path={data}", "optim.lr=0.02", "train.steps=25"]
    train(tmp_path / "run", *QUICK, *run)
    export(tmp_path / "run", tmp_path / "out")
    assert stop_tokens(tmp_path / "out") == [[END, IM_END]] * 2
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    prompt = tokenizer.apply_chat_template(
        chat("Wind?")["messages"], add_generation_prompt=True, return_tensors="pt"
    )
    tokens = load(tmp_path / "out").generate(**prompt, max_new_tokens=20)[0]
    assert tokenizer.decode(tokens[prompt["input_ids"].shape[1] :]) == "West.<|im_end|>"


@pytest.mark.parametrize(("eos_id", "expected"), [("null", END), (EOT, [END, EOT])])
def test_a_run_on_text_stops_where_its_documents_end(train, tmp_path, source, eos_id, expected):
    data = jsonl(tmp_path / "text.jsonl", [{"text": "The wind is in the west."}] * 8)
    run = [f"model.pretrained={source}", f"data.path={data}", f"data.eos_id={eos_id}"]
    train(tmp_path / "run", *QUICK, *run, "train.steps=1")
    export(tmp_path / "run", tmp_path / "out")
    assert stop_tokens(tmp_path / "out") == [expected] * 2


def test_an_adapter_brings_all_templates_and_their_stop_tokens(train, tmp_path, source):
    (source / "additional_chat_templates").mkdir()
    for name in ("tool_use", "rag"):
        (source / f"additional_chat_templates/{name}.jinja").write_text(TEMPLATES[name])
    data = jsonl(tmp_path / "chats.jsonl", [chat("Wind?", "West.")] * 2)
    run = [f"model.pretrained={source}", f"data.path={data}", "lora.rank=2", "train.steps=1"]
    train(tmp_path / "run", *QUICK, *run)
    shutil.rmtree(source / "additional_chat_templates")
    export(tmp_path / "run", tmp_path / "adapter")
    stops = [END, IM_END, EOT]
    assert stop_tokens(tmp_path / "adapter/base") == [stops] * 2
    assert GenerationConfig.from_pretrained(tmp_path / "adapter").eos_token_id == stops
    assert AutoTokenizer.from_pretrained(tmp_path / "adapter").chat_template == TEMPLATES
    export(tmp_path / "run", tmp_path / "merged", merge=True)
    assert load(tmp_path / "merged").generation_config.eos_token_id == stops


@pytest.mark.parametrize("form", ["files", "list", "mapping"])
def test_named_templates_are_read_as_transformers_reads_them(source, tmp_path, form):
    tokenizer, folder = AutoTokenizer.from_pretrained(source), tmp_path / "saved"
    tokenizer.chat_template = TEMPLATES
    tokenizer.save_pretrained(folder, save_jinja_files=form == "files")
    if form != "list":  # template files win over the config's
        file = folder / "tokenizer_config.json"
        inside = TEMPLATES if form == "mapping" else "{{ outdated }}"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"chat_template": inside}))
    assert AutoTokenizer.from_pretrained(folder).chat_template == TEMPLATES
    assert chat_templates(None, find_files("data.tokenizer", str(folder), None)) == TEMPLATES
    assert chat_templates(str(folder), {}) == TEMPLATES


@pytest.mark.parametrize("wrong", [[{"name": "default"}], ["{{ 1 }}"], {"default": 3}, 7])
def test_malformed_named_templates_are_refused(tmp_path, wrong):
    (tmp_path / "named.json").write_text(json.dumps({"chat_template": wrong}))
    with pytest.raises(InputError, match="named.json must be a template"):
        chat_templates(str(tmp_path / "named.json"), {})


@pytest.mark.parametrize("rope", ["default", "llama3"])
def test_a_longer_run_exports_its_length_and_computes_the_same(train, tmp_path, rope):
    source = save_tiny("llama", tmp_path / "source")
    settings = json.loads((source / "config.json").read_text()) | {"max_position_embeddings": 8}
    settings["rope_parameters"]["rope_type"] = rope
    del settings["rope_parameters"]["original_max_position_embeddings"]
    (source / "config.json").write_text(json.dumps(settings))
    model = ModelConfig("hf", pretrained=str(source))
    assert "more than the max_position_embeddings=8" in length_notice(model, 9)
    assert length_notice(model, 8) is None

    tokens, run = token_file(tmp_path)
    run += [f"model.pretrained={source}", "mesh.pp=2", "train.steps=2", "checkpoint.every=1"]
    losses = train(tmp_path / "run", *run)
    export(tmp_path / "run/checkpoints/step-1", tmp_path / "out")
    exported = load(tmp_path / "out")
    assert exported.config.max_position_embeddings == references.SEQ_LEN
    assert references.loss_at(exported, tokens, 2).item() == pytest.approx(losses[2], abs=1e-5)


@pytest.fixture
def checkpoint(pool, tmp_path):
    write_tokenizer(tmp_path / "words")
    config = changed(config_for(tmp_path / "run"), "data", tokenizer=str(tmp_path / "words"))
    pool(2).run(job, changed(config, "model", family="llama"), [1])
    return tmp_path / "run/checkpoints/step-1"


def test_the_sources_tokenizer_files_come_along(checkpoint, tmp_path, capsys):
    words = tmp_path / "words"
    tokenizer = write_tokenizer(words)
    tokenizer.model.save(str(words))
    (words / "tokenizer.model").write_bytes(b"\n\x05\xff\x00pieces")
    (words / "tokenizer_config.json").write_text(json.dumps({"model_max_length": 4}))
    export(checkpoint, tmp_path / "out")
    assert f"Reading the tokenizer from {words}" in capsys.readouterr().out
    for name in ("tokenizer.model", "vocab.json", "merges.txt"):
        assert (tmp_path / "out" / name).read_bytes() == (words / name).read_bytes()
    exported = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert exported("the object").input_ids == tokenizer.encode("the object").ids
    assert exported.model_max_length == 8


@pytest.mark.parametrize("named", [False, True])
def test_a_stored_template_is_text_even_if_it_looks_like_a_path(checkpoint, tmp_path, named):
    private = tmp_path / "diary.txt"
    private.write_text("Dear diary")
    templates = {"default": str(private), "../../spill": "{{ 1 }}"} if named else None
    manifest = open_checkpoint(checkpoint).manifest
    write_manifest(
        checkpoint, replace(manifest, chat_template=str(private), chat_templates=templates)
    )
    export(checkpoint, tmp_path / "out")
    exported = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert exported.chat_template == (templates or str(private))
    assert not list(tmp_path.rglob("spill*"))


def test_the_advice_for_an_added_token_works(source, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.add_tokens(["<buoy>"])
    tokenizer.save_pretrained(source)
    data = jsonl(tmp_path / "text.jsonl", [{"text": "a <buoy>"}])

    def tokens(folder):
        config = compose([f"model.pretrained={folder}", f"data.path={data}", "data.seq_len=8"])
        return open_data(config, describe(config).vocab)[0].read(0, 1).tokens

    with pytest.raises(InputError, match=r"resize_token_embeddings\(401\)") as refusal:
        tokens(source)
    assert "model.vocab" not in str(refusal.value)
    model = AutoModelForCausalLM.from_pretrained(source)
    model.resize_token_embeddings(401)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "resized")
    assert 400 in tokens(tmp_path / "resized")


def _be_killed_while_writing(out, number):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    with drafting(out) as draft:
        (draft / "model.safetensors").write_text("half")
        signal.raise_signal(number)


def kill_an_export(out, number):
    process = multiprocessing.get_context("fork").Process(
        target=_be_killed_while_writing, args=(out, number)
    )
    process.start()
    process.join()
    return process.exitcode


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_an_export_that_is_told_to_stop_leaves_nothing(tmp_path, number):
    assert kill_an_export(tmp_path / "out", number) == 128 + number
    assert not os.listdir(tmp_path)


def test_the_next_export_clears_a_killed_one_and_nothing_else(checkpoint, tmp_path):
    exports = tmp_path / "exports"
    (exports / ".partial-notes").mkdir(parents=True)
    kill_an_export(exports / "killed", signal.SIGKILL)
    assert len(os.listdir(exports)) == 2
    with drafting(exports / "running") as draft:
        (draft / "kept").touch()
        export(checkpoint, exports / "out")
    assert sorted(os.listdir(exports)) == [".partial-notes", "out", "running"]
    assert os.listdir(exports / "running") == ["kept"]
