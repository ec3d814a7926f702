import json
import random
import shutil
from dataclasses import replace

import pytest
from tokenizers import Tokenizer, models, normalizers, trainers

from tests.data.samples import chat, config_for, epoch, jsonl, opened, trained_runs
from trainer.config.schema import ModelConfig
from trainer.data.prepare import open_data
from trainer.data.records import examples
from trainer.data.store import tokenizing
from trainer.data.tokenizer import load_tokenizer, save_tokenizer
from trainer.errors import InputError

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = examples.sample()["assignment"].strip() + "\n"


def all_tokens(path, **data):
    sequences = epoch(opened(path, seq_len=1, document_mask=False, **data))
    return [sequences.tokens[0, 0], *sequences.labels[:, 0]]


def with_model(config, folder):
    return replace(config, model=ModelConfig(kind="hf", pretrained=str(folder)))


def test_a_document_gets_one_start_and_one_end_token(tmp_path, small):
    file = jsonl(tmp_path / "a.jsonl", [{"text": "an object"}, {"text": "<s>a target</s>"}])
    assert (
        small.decode(all_tokens(file, tokenizer=small.folder)) == "<s>an object</s><s>a target</s>"
    )
    bare = shutil.copy(small.folder / "tokenizer.json", tmp_path / "mine.json")
    assert all_tokens(file, tokenizer=bare) == all_tokens(file, tokenizer=small.folder)
    assert bytes(all_tokens(file, eos_id=10)) == b"an object\n<s>a target</s>\n"


def test_an_end_token_within_a_text_ends_a_document(tmp_path, small):
    (tmp_path / "a.txt").write_text("a</s>b")
    positions = opened(tmp_path / "a.txt", tokenizer=small.folder).read(0, 1).positions
    assert positions[0, :5].tolist() == [0, 1, 2, 0, 1]


def test_a_long_text_is_tokenized_in_pieces_as_it_would_be_whole(tmp_path, small, monkeypatch):
    monkeypatch.setattr(examples, "BLOCK", 500)
    monkeypatch.setattr(tokenizing, "BATCH_CHARACTERS", 2000)
    file = tmp_path / "a.txt"
    file.write_text(TEXT)
    assert all_tokens(file, tokenizer=small.folder) == [*small.encode(TEXT), 1]
    assert (epoch(opened(file, tokenizer=small.folder, seq_len=9999)).positions == 0).sum() == 1

    llama2 = Tokenizer(models.BPE())
    llama2.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    words = TEXT.split(" ")
    llama2.train_from_iterator(words, trainers.BpeTrainer(vocab_size=200, show_progress=False))
    llama2.save(str(tmp_path / "llama2.json"))
    assert all_tokens(file, tokenizer=tmp_path / "llama2.json") == llama2.encode(TEXT).ids


def test_a_token_beyond_the_vocabulary_is_named_also_from_the_cache(tmp_path, small):
    file = jsonl(tmp_path / "a.jsonl", [{"text": "!"}, {"text": " the object"}])
    for _ in ("fresh", "cached"):
        with pytest.raises(InputError, match=r"a.jsonl, line 2: .* of 256. Set model.vocab=400"):
            opened(file, vocab=256, tokenizer=small.folder)
        opened(file, vocab=400, tokenizer=small.folder)


def test_the_tokenizer_is_the_given_one_or_the_models_or_bytes(tmp_path, small):
    assert load_tokenizer(with_model(config_for(None), small.folder)).size == 400
    assert load_tokenizer(with_model(config_for(None, tokenizer="bytes"), small.folder)).size == 256
    without = with_model(config_for(None), tmp_path)
    assert open_data(without, 256)[0].fingerprint["data.tokenizer"] == "bytes"
    with pytest.raises(InputError, match="has no tokenizer"):
        open_data(without, 32000)
    with pytest.raises(InputError, match="holds no tokenizer"):
        opened(None, tokenizer=tmp_path)
    with pytest.raises(InputError, match="cannot be loaded"):
        opened(None, tokenizer=small.folder / "tokenizer_config.json")


def test_a_saved_tokenizer_loads_in_transformers_with_the_runs_template(tmp_path, small):
    from transformers import AutoTokenizer

    save_tokenizer(config_for(None), tmp_path)
    assert not list(tmp_path.iterdir())
    template = "{{ bos_token }}{{ messages[0].content }}"
    save_tokenizer(config_for(None, tokenizer=small.folder, chat_template=template), tmp_path)
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    assert loaded(TEXT).input_ids == small.encode(TEXT) and loaded.eos_token == "</s>"
    assert loaded.apply_chat_template(chat("q")["messages"], tokenize=False) == "<s>q"


@pytest.mark.download
def test_a_stock_chat_template_gives_the_tokens_of_transformers(tmp_path):
    from transformers import AutoTokenizer

    reference = AutoTokenizer.from_pretrained(SMOL)
    record = chat("What is 12 + 30?", "It is 42.", "Sure?", "Oui, sûr.")
    rows = epoch(opened(jsonl(tmp_path / "a.jsonl", [record]), tokenizer=SMOL, seq_len=99))
    expected = reference.apply_chat_template(record["messages"])["input_ids"]
    assert rows.tokens[0, : len(expected)].tolist() == expected
    assert trained_runs(rows, reference.decode) == ["It is 42.<|im_end|>", "Oui, sûr.<|im_end|>"]


@pytest.mark.download
def test_gpt2_with_and_without_tokenizer_json(tmp_path):
    from huggingface_hub import hf_hub_download
    from transformers import AutoTokenizer

    name, file = "distilbert/distilgpt2", tmp_path / "a.txt"
    file.write_text(TEXT)
    for part in ("config.json", "vocab.json", "merges.txt"):
        shutil.copy(hf_hub_download(name, part), tmp_path)
    expected = [*AutoTokenizer.from_pretrained(name)(TEXT).input_ids, 50256]
    assert all_tokens(file, tokenizer=name) == all_tokens(file, tokenizer=tmp_path) == expected


@pytest.mark.parametrize("change", ["none", "NFC", "lowercase", "prefix", "strips", "lacks a byte"])
def test_offsets_are_those_of_the_library(tmp_path, small, change):
    definition = json.loads((small.folder / "tokenizer.json").read_text())
    definition["normalizer"] = {"NFC": {"type": "NFC"}, "lowercase": {"type": "Lowercase"}}.get(
        change
    )
    definition["pre_tokenizer"]["add_prefix_space"] = change == "prefix"
    definition["added_tokens"][1]["rstrip"] = change == "strips"
    if change == "lacks a byte":
        definition["model"]["vocab"]["unused"] = definition["model"]["vocab"].pop("~")
    definition |= {"truncation": None, "post_processor": None}
    (tmp_path / "mine.json").write_text(json.dumps(definition))
    pieces = [
        "the ",
        " ",
        "\n",
        "</s>",
        "~",
        "é",
        "e\u0301",
        "\u0958",
        "İ",
        "¡",
        "漢",
        "🙂",
        "\xa0",
    ]
    rng = random.Random(0)
    texts = ["".join(rng.choices(pieces, k=rng.randrange(8))) for _ in range(300)]
    ours = load_tokenizer(config_for(None, tokenizer=tmp_path / "mine.json"))
    found = [(ids.tolist(), [*map(tuple, at.tolist())]) for ids, at in ours.encode(texts, True)]
    expected = Tokenizer.from_str(json.dumps(definition)).encode_batch(texts)
    assert found == [(one.ids, one.offsets) for one in expected]
