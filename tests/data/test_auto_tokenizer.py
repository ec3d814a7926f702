"""The ids are those of `AutoTokenizer`, in training and in an export."""

import base64
import io
import json
import shutil
import subprocess
import sys

import pytest
import sentencepiece
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer

from tests.data.samples import config_for, epoch, jsonl, opened
from trainer.data.records import examples
from trainer.data.tokenizer import load_tokenizer, save_tokenizer
from trainer.errors import InputError
from trainer.hub.client import Repository

TEXT = "The object's <call> isn't 12345 </s>cafe\u0301 camelCase  target\n"
GENERIC_REGEX = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+|\s+"


def update(file, **values):
    earlier = json.loads(file.read_text()) if file.exists() else {}
    file.write_text(json.dumps(earlier | values))


def ids_of(folder):
    tokenizer = load_tokenizer(config_for(None, tokenizer=folder))
    ((ids, _),) = tokenizer.encode([TEXT], offsets=False)
    return tokenizer.opening + ids.tolist()


def with_added_tokens_decoder(folder):
    added = {"400": {"content": "<call>", "special": False}}
    update(folder / "tokenizer_config.json", added_tokens_decoder=added)


def with_added_tokens_json(folder):
    update(folder / "added_tokens.json", **{"<call>": 400})


def with_a_special_tokens_map(folder):
    update(folder / "special_tokens_map.json", extra_special_tokens=["<call>"])


def with_split_specials(folder):
    update(folder / "tokenizer_config.json", split_special_tokens=True)


def with_a_class_that_rebuilds(folder):
    update(folder / "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer")


def with_the_class_of_its_model(folder):
    update(folder / "config.json", model_type="qwen2")


def of_sentencepiece(folder):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(examples.sample()["assignment"].splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        minloglevel=2,
    )
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    update(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", add_bos_token=True)


def of_tekken(folder):
    pieces = [bytes([byte]) for byte in range(256)] + [b"he", b"The", b" t", b"12"]
    tekken = {
        "config": {"pattern": GENERIC_REGEX, "default_num_special_tokens": 5},
        "vocab": [{"token_bytes": base64.b64encode(piece).decode()} for piece in pieces],
        "special_tokens": [
            {"rank": rank, "token_str": text} for rank, text in enumerate(["<unk>", "<s>", "</s>"])
        ],
    }
    (folder / "tokenizer.json").unlink()
    update(folder / "tekken.json", **tekken)
    update(folder / "config.json", model_type="mistral")


@pytest.fixture
def folder(tmp_path, small):
    folder = shutil.copytree(small.folder, tmp_path / "model")
    update(folder / "tokenizer_config.json", eos_token="</s>")
    return folder


@pytest.mark.parametrize(
    "edit",
    [
        with_added_tokens_decoder,
        with_added_tokens_json,
        with_a_special_tokens_map,
        with_split_specials,
        with_a_class_that_rebuilds,
        with_the_class_of_its_model,
        of_sentencepiece,
        of_tekken,
    ],
)
def test_training_and_the_export_have_the_ids_of_auto_tokenizer(tmp_path, folder, edit):
    def trained():
        data = opened(file, tokenizer=folder, seq_len=1, document_mask=False)
        return [epoch(data).tokens[0, 0], *epoch(data).labels[:, 0]]

    file = jsonl(tmp_path / "a.jsonl", [{"text": TEXT}])
    before = trained()  # which also fills the cache
    edit(folder)
    reference = AutoTokenizer.from_pretrained(folder)
    expected = reference(TEXT).input_ids
    assert before != trained() == [*expected, reference.eos_token_id]
    save_tokenizer(config_for(None, tokenizer=folder), tmp_path / "export")
    assert AutoTokenizer.from_pretrained(tmp_path / "export")(TEXT).input_ids == expected


@pytest.mark.parametrize(("end", "is_mistrals"), [("</s>", True), ("<|end_of_text|>", False)])
def test_mistrals_regex_is_corrected_for_its_own_vocabulary(tmp_path, end, is_mistrals):
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "12", "lC"]
    pieces += [f"<{n}>" for n in range(100_000)]  # the library suspects only large ones
    vocab = {piece: n for n, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocab, [("1", "2"), ("l", "C")]))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(GENERIC_REGEX), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([end])
    backend.save(str(tmp_path / "tokenizer.json"))
    update(tmp_path / "config.json", model_type="mistral", transformers_version="4.50.0")
    reference = AutoTokenizer.from_pretrained(tmp_path, fix_mistral_regex=is_mistrals)
    assert ids_of(tmp_path) == reference(TEXT).input_ids
    assert (vocab["12"] in reference(TEXT).input_ids) != is_mistrals


def test_a_class_that_the_library_corrects_by_the_models_name(folder, small, monkeypatch):
    with_a_class_that_rebuilds(folder)
    monkeypatch.setattr(Repository, "file", lambda _, name: folder / name)
    monkeypatch.setattr(Repository, "names_in", lambda *_: [])
    assert ids_of("harbour/model") == ids_of(folder) != small.encode(TEXT)
    assert ids_of("allenai/dolma2-tokenizer") == small.encode(TEXT)


def test_the_models_own_code_never_runs(tmp_path, folder, small):
    (folder / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    update(folder / "config.json", model_type="mine", auto_map={"AutoConfig": "mine.Config"})
    classes = {"AutoTokenizer": ["mine.Mine", None]}
    update(folder / "tokenizer_config.json", tokenizer_class="Mine", auto_map=classes)
    assert ids_of(folder) == small.encode(TEXT)
    (folder / "tokenizer.json").rename(folder / "tokenizer.model")
    with pytest.raises(InputError, match="needs the model's own code"):
        ids_of(folder)
    assert not (tmp_path / "ran").exists()


def test_a_tokenizer_that_exists_only_as_python_is_refused(tmp_path):
    update(tmp_path / "vocab.json", **{"<unk>": 0, "a": 1})
    (tmp_path / "merges.txt").write_text("#version: 0.2\n")
    update(tmp_path / "tokenizer_config.json", tokenizer_class="CTRLTokenizer")
    with pytest.raises(InputError, match="CTRLTokenizer has no form .* tokenize the data yourself"):
        ids_of(tmp_path)


def test_loading_imports_neither_torch_nor_transformers(folder):
    with_added_tokens_decoder(folder)
    program = (
        "import sys\n"
        "from trainer.config.schema import Config, DataConfig\n"
        "from trainer.data.tokenizer import load_tokenizer\n"
        "tokenizer = load_tokenizer(Config(data=DataConfig(tokenizer=sys.argv[1])))\n"
        "print(tokenizer.added_tokens[400], {'torch', 'transformers'} & set(sys.modules))"
    )
    said = subprocess.check_output([sys.executable, "-c", program, folder], text=True)
    assert said == "<call> set()\n"


def test_the_pipeline_is_built_once(folder, monkeypatch):
    expected = ids_of(folder)
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", None)
    update(folder / "tokenizer_config.json", chat_template="{{ messages }}")
    assert ids_of(folder) == expected
