import gzip
import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.samples import chat, config_for, documents, jsonl, opened, parquet
from trainer.config.schema import DataConfig
from trainer.data.prepare import prepare
from trainer.data.records import json_files
from trainer.data.records.files import count_records
from trainer.data.sources.paths import absolute, find_sources
from trainer.errors import InputError

TEXTS = ["The café\nopens.", "It closes."]
RECORDS = [{"id": n, "text": text} for n, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
FILES = {
    "a.jsonl": LINES.encode(),
    "windows.JSONL": ("\n" + LINES + "\n \n").replace("\n", "\r\n").encode("utf-8-sig"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "joined.jsonl": b"".join(line.encode("utf-8-sig") for line in LINES.splitlines(True)),
    "lines.json": LINES.replace('"text"', '"Text"').encode(),
    "array.json": json.dumps(RECORDS, indent=2).encode(),
    "strings.json": json.dumps(TEXTS).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}).encode(),
    "part-00000.gz": gzip.compress(LINES.encode()),
    "frames.jsonl.zst": b"".join(zstandard.compress(x.encode()) for x in LINES.splitlines(True)),
}


@pytest.mark.parametrize("name", FILES)
def test_every_form_of_json_gives_the_same_documents(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert documents(tmp_path / name) == TEXTS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("newline", "end"), [("\n", ""), ("\r\n", "\n"), ("\r", "\n\n  \n")])
def test_a_text_file_is_one_document_however_it_was_saved(tmp_path, encoding, newline, end):
    text = "a café\n\n  indented\n" * 5000 + "last"
    (tmp_path / "a.txt").write_text(text + end, encoding, newline=newline)
    assert documents(tmp_path / "a.txt") == [text + "\n"]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("x" * 65535 + "é is cut by the end of the first block", "utf-8"),
        ("x" * 32766 + "😀 is too", "utf-16"),
        ("wide", "utf-32"),
        ("Ã© ░▒▓ ¿¡§¶ \x1b[0m", "utf-8"),
    ],
    ids=["cut UTF-8", "cut UTF-16", "UTF-32", "unusual UTF-8"],
)
def test_the_listed_encodings_are_told_apart(tmp_path, text, encoding):
    (tmp_path / "a.txt").write_text(text, encoding)
    assert documents(tmp_path / "a.txt") == [text + "\n"]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Příliš žluťoučký kůň", "cp1250"),
        ("été à Noël, “déjà” pour 5 €", "cp1252"),
        ("渡し船は正午に出ます", "shift_jis"),
        ("the ferry leaves at noon", "utf-16-le"),
    ],
)
@pytest.mark.parametrize(
    ("name", "form"), [("a.txt", "{}"), ("a.csv", "text\n{}"), ("a.jsonl", '{{"text": "{}"}}')]
)
def test_no_encoding_is_guessed(tmp_path, text, encoding, name, form):
    (file := tmp_path / name).write_text(form.format(text), encoding)
    with pytest.raises(InputError, match="byte-order mark, or data.encoding names"):
        opened(file)
    assert [document.strip() for document in documents(file, encoding=encoding)] == [text]


def test_a_byte_order_mark_wins_over_the_key_and_the_key_over_the_cache(tmp_path):
    (tmp_path / "a.txt").write_text("kůň", "utf-8-sig")
    (tmp_path / "b.txt").write_text("kůň", "cp1250")
    assert documents(tmp_path, encoding="cp1250") == ["kůň\n", "kůň\n"]
    assert documents(tmp_path, encoding="cp1252") == ["kůň\n", "kùò\n"]


@pytest.mark.parametrize(
    ("encoding", "message"),
    [("ansi-x", "not the name"), ("base64", "not the name"), ("utf-16", "utf-16-le")],
)
def test_an_encoding_that_cannot_work_is_refused(tmp_path, encoding, message):
    (tmp_path / "a.txt").write_text("noon", "utf-16-le")
    with pytest.raises(InputError, match=message):
        opened(tmp_path / "a.txt", encoding=encoding)


def test_only_the_first_records_of_a_source_are_read(tmp_path):
    (tmp_path / "a.txt").write_text("one")
    (tmp_path / "b.json").write_text(json.dumps({"data": [{"text": "two"}, {"text": ""}]}))
    parquet(tmp_path / "c.parquet", [{"text": "four"}, {"text": "five"}])
    (tmp_path / "d.csv").write_text('text\nsix\n"never closed')
    (tmp_path / "e.jsonl").write_text("broken")
    texts = ["one\n", "two", "", "four", "five", "six"]
    for most in range(1, 7):
        assert documents(tmp_path, max_records=most) == list(filter(None, texts[:most]))
    with pytest.raises(InputError, match="never closed"):
        opened(tmp_path, max_records=7)
    files = sorted(tmp_path.iterdir())[:3]
    assert [count_records(file, DataConfig(), 9) for file in files] == [1, 2, 2]
    assert count_records(tmp_path / "d.csv", DataConfig(), 1) == 1


def test_zstd_with_a_long_window(tmp_path):
    parameters = zstandard.ZstdCompressionParameters(window_log=28)
    packer = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    (tmp_path / "a.jsonl.zst").write_bytes(packer.compress(LINES.encode()) + packer.flush())
    assert documents(tmp_path / "a.jsonl.zst") == TEXTS


QUESTION = "user: q\nassistant: a\n"


@pytest.mark.parametrize(
    ("record", "field", "text"),
    [
        ({**chat("q", "a"), "data": [{"text": "a source"}]}, None, QUESTION),
        ({"data": chat("q", "a")["messages"]}, "data", QUESTION),
        ({"body": "kept", "data": [{"body": "a reply"}]}, "body", "kept"),
        ({"system": "s", "prompt": "q", "completion": "a"}, None, "system: s\n" + QUESTION),
        (
            {"conversations": [{"from": "user", "value": "q"}, {"from": "chatgpt", "value": "a"}]},
            None,
            QUESTION,
        ),
    ],
)
def test_a_record_gives_the_fields_that_it_is_meant_to(tmp_path, record, field, text):
    assert documents(jsonl(tmp_path / "a.jsonl", [record]), field=field) == [text]


def test_a_field_is_looked_for_in_records_saved_as_txt(tmp_path):
    assert documents(jsonl(tmp_path / "a.txt", RECORDS), field="text") == TEXTS


def test_parquet(tmp_path):
    file = tmp_path / "a.parquet"
    rows = [*RECORDS, {"id": 2, "text": None}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file, row_group_size=1)
    assert documents(file) == TEXTS
    with pytest.raises(
        InputError, match="a.parquet, row 1: .* 'body'. Its fields are: 'id', 'text'"
    ):
        opened(file, field="body")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([chat("q", "a")]), file)
    assert documents(file) == ["user: q\nassistant: a\n"]
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(InputError, match="a.parquet is cut off"):
        opened(file)


VALUES = st.recursive(
    st.none() | st.booleans() | st.floats(allow_nan=False) | st.text(max_size=30),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=4,
)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(st.fixed_dictionaries({"a": VALUES})), st.sampled_from([None, 1]), st.integers(1, 9)
)
def test_json_is_read_across_any_block_edge(values, indent, size):
    for text in (json.dumps(values, indent=indent), "\n".join(map(json.dumps, values))):
        blocks = (text[at : at + size] for at in range(0, len(text), size))
        assert [record for _, record in json_files.json_records(Path("a"), blocks)] == values


GOOD = '{"text": "é"}\n'.encode() * 9000
BAD = [
    ("a.jsonl", GOOD + b'{"text": "x"\n' + GOOD, "line 9001: .* not valid JSON"),
    ("a.jsonl", GOOD + b'{"text": "cut', "line 9001: .* not valid JSON"),
    ("a.jsonl", GOOD + b'\n{"body": "x", "id": 1}', "line 9002: .* fields are: 'body', 'id'"),
    ("a.jsonl", GOOD + b'{"text": 5}', "line 9001: .* holds 5, not a string"),
    ("a.jsonl", GOOD + b'{"text": "\xff"}', "line 9001: the byte 0xff"),
    ("a.jsonl", b'{"text": "\\ud83d"}', "line 1: .* half of a character"),
    ("a.jsonl", b'{"a":' * 100_000, "line 1: .* not valid JSON"),
    ("a.jsonl", GOOD + json.dumps(chat("q", "a")).encode(), "line 9001: chats and plain text"),
    ("a.jsonl", b'{"messages": [{"role": "bot", "content": ""}]}', "line 1: .* role 'bot'"),
    ("a.jsonl", json.dumps(chat("only a question")).encode(), "has no token to train on"),
    ("a.json", b'[\n{"text": "x"},\n', "line 3: .* cut off"),
    ("a.jsonl.gz", gzip.compress(GOOD)[:-9], "is cut off"),
    ("a.jsonl.zst", zstandard.compress(GOOD)[:-3], "is cut off"),
    ("a.txt", "привет, мир".encode("cp1251"), "line 1: .* not valid UTF-8"),
    ("a.txt", b"\n\n", "has no token to train on"),
    ("a.zip", b"PK\x03\x04" + bytes(99), "is not text"),
    ("a.csv", b"id,text\n1,x,y\n", "line 2: the row has 3 cells"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD, ids=[case[2] for case in BAD])
def test_bad_data_names_file_line_and_cause(tmp_path, cache, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name},? {message}"):
        opened(tmp_path / name)
    assert not [path for path in cache.iterdir() if path.is_dir()]


def test_a_record_past_the_limit_is_refused_before_it_is_all_read(monkeypatch):
    monkeypatch.setattr(json_files, "RECORD_LIMIT", 1000)
    blocks = iter(['{"text": "short"}\n{"text": "', *["x" * 100] * 1000])
    with pytest.raises(InputError, match="a, line 2: .* limit of 1,000"):
        list(json_files.json_records(Path("a"), blocks))
    assert len(list(blocks)) > 980


def test_folders_globs_and_lists(tmp_path, capsys):
    for name in ("b.txt", "sub/c.TXT", "a[1].txt", "README.md", ".git/d.txt", "e.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name[-5:])
    assert documents(tmp_path) == ["].txt\n", "b.txt\n", "c.TXT\n"]
    assert documents([tmp_path / "**/*.py", tmp_path / "a[1].txt"]) == ["e.py\n", "].txt\n"]
    prepare(config_for(tmp_path), None)
    assert "e.py" in capsys.readouterr().err


def test_paths_become_absolute_in_every_form(tmp_path, monkeypatch):
    folder = tmp_path / "run [1]"
    folder.mkdir()
    file = jsonl(folder / "a.jsonl", RECORDS)
    monkeypatch.chdir(folder)
    values = [absolute(v) for v in ("a.jsonl", ["*.jsonl"], [{"path": ".", "weight": 1}])]
    monkeypatch.chdir(tmp_path)
    for value in values:
        assert absolute(value) == value
        assert find_sources("data.path", value)[0].files == (file,)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("/nowhere/*.txt", "matches no file"),
        ([], "is not a file"),
        ([{"path": "a", "wieght": 1}], "a path and a weight"),
        ([{"path": "a", "weight": -1}], "0 or more"),
        ([{"path": "a", "weight": 0}], "Every weight"),
    ],
)
def test_a_wrong_path_is_refused(value, message):
    with pytest.raises(InputError, match=message):
        find_sources("data.path", value)
