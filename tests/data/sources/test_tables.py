"""CSV and TSV files as spreadsheets save them."""

import gzip
import json

import numpy as np
import pytest

from tests.data.samples import (
    chat,
    config_for,
    documents,
    epoch,
    jsonl,
    opened,
    table,
    trained_runs,
)
from trainer.data.prepare import prepare
from trainer.data.records import json_files
from trainer.errors import InputError

TEXTS = ["007", "NA", 'A "café", or; not\tso', "two\n\nlines", " 1e3 ", "a\x0cb"]
CLEAN = 'id,text\n1,007\n2,NA\n3,"A ""café"", or; not\tso"\n4,"two\n\nlines"\n5, 1e3 \n6,a\x0cb\n'


def separated(separator):
    return CLEAN.replace(",", separator).replace(f'"{separator} or', '", or')


FILES = {
    "clean.csv": CLEAN.encode(),
    "semicolon.csv": separated(";").encode("utf-8-sig"),
    "tab.tsv": separated("\t").encode(),
    "unicode text.csv": separated("\t").replace("\n", "\r\n").encode("utf-16"),
    "named separator.csv": f"sep=;\n{separated(';')}".encode(),
    "windows.CSV": CLEAN.replace("\n", "\r\n").encode(),
    "old mac.csv": CLEAN.replace("\n", "\r").encode(),
    "blank rows.csv": ("\n \n" + CLEAN.replace("\n2,", "\n\n,\n2,") + ",\n\n").encode(),
    "no last line end.csv": CLEAN[:-1].encode(),
    "header.csv": CLEAN.replace("id,text", '"Id, or; key"," Text "').encode("utf-8-sig"),
    "index.csv": CLEAN.replace("id,text", ",TEXT").encode(),
    "empty last cells.csv": CLEAN.replace("NA\n", "NA,,\n").encode(),
    "joined.csv": CLEAN.replace("\n2,", "\n\ufeffid,text\n2,").encode("utf-8-sig"),
    "packed.csv.gz": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("name", FILES)
def test_every_form_of_a_table_gives_the_same_documents(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert documents(tmp_path / name) == TEXTS


def test_one_column_needs_no_quotes(tmp_path):
    (file := tmp_path / "a.csv").write_text('text\na, b; c\n"d, ""e"""\ntext\n')
    assert documents(file) == ["a, b; c", 'd, "e"', "text"]


def test_a_cell_may_be_as_long_as_a_record(tmp_path, monkeypatch):
    texts = ["word " * 30_000, "line\n" * 20_000]
    assert documents(table(tmp_path / "a.csv", [{"text": text} for text in texts])) == texts
    monkeypatch.setattr(json_files, "RECORD_LIMIT", 70_000)
    for text in texts:
        with pytest.raises(InputError, match="line 3: the record is longer than the limit"):
            opened(table(tmp_path / "b.csv", [{"text": "short"}, {"text": text}]))


def test_cells_hold_chats_as_json_and_may_be_empty(tmp_path):
    turns = json.dumps(chat("q", "a")["messages"])
    cells = [(turns, "", "s"), ("", "", ""), (turns, "0", ""), (turns, "TRUE", "")]
    rows = [{"n": "1", "Messages": m, "weight": w, "system": s} for m, w, s in cells]
    expected = ["system: s\nuser: q\nassistant: a\n", "user: q\nassistant: a\n"]
    assert documents(table(tmp_path / "a.csv", rows)) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('\nid,text\n1,"a\nb"\n2,c,d\n', "line 5: the row has 3 cells, but the first row names 2"),
        ("id,text\n1,a\n2\n", "line 3: the row has 1 cell,"),
        ('id,text\n1,a\n2,"b\n3,c\n', "line 3: a quote in this row is never closed"),
        ('id\ttext\n1\t"So" it is\n', "line 2: a quote in this row is closed before the cell"),
        ("text,Text\na,b\n", "line 1: two columns are called 'text'"),
        ("Who?,Me.\nWhy?,So.\n", "line 2: .* The first row must name the columns"),
        ("Ferry log\n\nid;text\n1;ab\n", "line 3: the columns are named here. Remove the lines"),
        ("Ferry log,\nid,text\n1,ab\n", "line 2: the columns are named here"),
        ("id,text\n", "has no token to train on"),
        ("", "has no token to train on"),
    ],
)
def test_a_broken_table_is_named_with_its_line(tmp_path, content, message):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(InputError, match=f"a.csv,? {message}"):
        opened(tmp_path / "a.csv")


def test_a_folder_skips_the_tables_that_only_describe_its_data(tmp_path, capsys):
    table(tmp_path / "b.csv", [{"file": "a.jsonl", "licence": "free"}])
    with pytest.raises(InputError, match="b.csv, line 2: the record has no field"):
        opened(tmp_path)
    jsonl(tmp_path / "a.jsonl", [{"text": "first"}])
    table(tmp_path / "c.csv", [{"Text": "second"}])
    assert documents(tmp_path) == ["first", "second"]
    prepare(config_for(tmp_path), None)
    assert "skipped b.csv, which has no column of text" in capsys.readouterr().err
    (tmp_path / "a.jsonl").unlink()
    np.save(tmp_path / "a.npy", np.arange(9))
    assert opened(tmp_path, seq_len=4).epoch_length == 2


def test_a_table_with_no_text_column_can_be_read_as_it_stands(tmp_path):
    (file := tmp_path / "a.csv").write_text("a,b\n1,22\n")
    assert documents(file, format="text") == ["a,b\n1,22\n"]
    assert documents(file, format="text", field="b") == ["22"]


@pytest.mark.parametrize(
    ("columns", "keys"),
    [
        (("Prompt", "completion"), {}),
        (("q", "a"), {"fields": {"prompt": "q", "completion": "a"}}),
        (("dialog",), {"field": "dialog"}),
        (("dialog",), {"field": "dialog", "format": "chat"}),
    ],
)
def test_messages_in_any_cell_are_a_chat(tmp_path, columns, keys):
    turns = chat("q", "a")["messages"]
    cells = dict(zip(columns, [turns[:1], turns[1:]] if columns[1:] else [turns], strict=True))
    rows = [{"n": 1} | {name: json.dumps(cell) for name, cell in cells.items()}, {"n": 2}]
    file = table(tmp_path / "a.csv", rows)
    assert documents(file, **keys) == ["user: q\nassistant: a\n"]
    assert trained_runs(epoch(opened(file, **keys))) == ["a\n"]
    with pytest.raises(InputError, match="line 2: the field .* not JSON"):
        opened(table(file, [cells]), **keys)  # as pandas writes lists


def test_other_json_in_a_cell_stays_text(tmp_path):
    flights, turns = '[{"from": "Oban", "to": "Mull"}]', json.dumps(chat("q", "a")["messages"])
    file = table(tmp_path / "a.csv", [{"prompt": "q", "completion": flights, "log": turns}])
    assert documents(file) == [f"q{flights}"]
    assert documents(file, field="log", format="text") == [turns]


@pytest.mark.parametrize("pattern", ["set", "s*"])
@pytest.mark.parametrize(
    ("side", "refusal"),
    [
        ("id,prompt,score\n1,hi,3\n", None),
        ("instruction,grade\nhi,3\n", None),
        ("prompt,completion\nq,a\n", "chats and plain text meet"),
        ("id,text\n1,fine\n2,b,c\n", "ratings.csv, line 3: the row has 3 cells"),
    ],
)
def test_a_table_with_data_is_never_skipped(tmp_path, pattern, side, refusal):
    (folder := tmp_path / "set").mkdir()
    files = [folder / "ratings.csv", jsonl(folder / "train.jsonl", [{"text": "first"}])]
    files[0].write_text(side)
    if refusal:
        with pytest.raises(InputError, match=refusal):
            opened(tmp_path / pattern)
    else:
        assert documents(tmp_path / pattern) == ["first"]
    with pytest.raises(InputError):
        opened(files)  # A table that is named is never skipped.
