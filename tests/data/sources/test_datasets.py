"""Data sets by name and by folder, and the same tokens wherever the records live."""

import json
import shutil
import sys
from dataclasses import asdict, replace
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import yaml
from huggingface_hub import constants

from tests.data.hub import NAME
from tests.data.samples import (
    call,
    chat,
    config_for,
    documents,
    epoch,
    jsonl,
    opened,
    parquet,
    table,
    trained_runs,
)
from trainer.checkpoint.resume import pin_revision
from trainer.config.compose import compose
from trainer.data.changes import data_changes
from trainer.data.peeking import peek_data
from trainer.data.prepare import open_data, open_held_out, prepare
from trainer.data.sources.paths import local_files, located
from trainer.data.sources.splits import pinned
from trainer.errors import InputError
from trainer.training.preflight import ready

RECORDS = [
    {"id": "1", "The question": "Which agent?", "answer": "007"},
    {"id": "2", "The question": 'Is "café", or; tea\tserved?', "answer": "NA"},
    {"id": "3", "The question": "Two lines:\nwhy?", "answer": "One,\n\nand two. 😀"},
    {"id": "4", "The question": " 1.50 ", "answer": "null"},
]
CARD = b"""---
configs:
- config_name: north
  data_files: [{split: train, path: north/a*}, {split: check, path: north/b.jsonl}]
- config_name: south
  data_files: south/*.jsonl
---
"""


def lines(*texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


SUBSETS = {
    "README.md": CARD,
    "north/a 1.jsonl": lines("north 1"),
    "north/a 2.jsonl": lines("north 2"),
    "north/b.jsonl": lines("check"),
    "south/a.jsonl": lines("south"),
}


@pytest.mark.parametrize(
    ("fields", "trained"),
    [
        ({"prompt": "The question", "completion": "answer"}, "007</s>NA</s>One,\n\nand two. 😀"),
        ({"text": "answer"}, "007</s>NA</s>One,\n\nand two. 😀"),
    ],
    ids=["pairs", "text"],
)
def test_the_same_records_give_the_same_tokens_wherever_they_live(
    tmp_path, hub, small, fields, trained
):
    files = [
        jsonl(tmp_path / "a.jsonl", RECORDS),
        parquet(tmp_path / "a.parquet", RECORDS),
        table(tmp_path / "comma.csv", RECORDS),
        table(tmp_path / "semicolon.csv", RECORDS, "utf-8-sig", delimiter=";"),
        table(tmp_path / "tab.tsv", RECORDS, "utf-16", delimiter="\t"),
    ]
    saved = datasets.Dataset.from_list(RECORDS)
    saved.save_to_disk(tmp_path / "one", num_shards=2)
    datasets.DatasetDict(test=saved.take(1), train=saved).save_to_disk(tmp_path / "several")
    places = [{"path": file} for file in files]
    places += [{"dataset": tmp_path / name} for name in ("one", "several")]
    for file in (*files[:4], tmp_path / "several/train/data-00000-of-00001.arrow"):
        commit = hub.push({f"data/train-00000-of-00001{file.suffix}": file.read_bytes()})
        places.append({"dataset": f"{NAME}@{commit}"})

    keys = {"path": None, "fields": fields, "tokenizer": small.folder, "seq_len": 256}
    first, *others = (opened(**keys | place) for place in places)
    assert "".join(trained_runs(epoch(first), small.decode)).startswith(trained)
    for data, place in zip(others, places[1:], strict=True):
        assert np.array_equal(epoch(data), epoch(first)), place
        assert data.fingerprint == first.fingerprint, place


def test_a_saved_chat_keeps_the_fields_of_each_turn(tmp_path):
    turns = [[*chat("q")["messages"], call("moor", {name: 4})] for name in ("berth", "pier")]
    records = [{"messages": messages} for messages in turns]
    keys = {"chat_template": "{% for m in messages %}{{ m.tool_calls or m.content }};{% endfor %}"}
    expected = documents(jsonl(tmp_path / "a.jsonl", records), **keys)
    datasets.Dataset.from_list(records).save_to_disk(tmp_path / "padded")
    assert documents(None, dataset=tmp_path / "padded", **keys) == expected
    as_json = datasets.Features({"messages": datasets.List(datasets.Json())})
    datasets.Dataset.from_list(records, features=as_json).save_to_disk(tmp_path / "json")
    assert documents(None, dataset=tmp_path / "json", **keys) == expected


@pytest.mark.parametrize("is_cloned", [False, True])
def test_subsets_and_splits(hub, tmp_path, is_cloned):
    hub.push(SUBSETS)
    for path, content in SUBSETS.items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_bytes(content)
    dataset = tmp_path if is_cloned else NAME
    assert documents(None, dataset=dataset, subset="north") == ["north 1", "north 2"]
    assert not [path for path in hub.requests if path.endswith(("b.jsonl", "south/a.jsonl"))]
    assert documents(None, dataset=dataset, subset="south") == ["south"]
    assert documents(None, dataset=dataset, subset="north", split="check") == ["check"]
    config = config_for(None, dataset=dataset, subset="north", eval_split="check")
    assert trained_runs(epoch(open_held_out(config, None)[""])) == ["heck"]
    for keys, message in [
        ({}, "has several subsets. Use data.subset=north or south"),
        ({"subset": "west"}, "has no subset 'west'. Use data.subset=north or south"),
        ({"subset": "north", "split": "val"}, "no split 'val'. Use data.split=train or check"),
        ({"subset": "south", "eval_split": "test"}, "no split 'test'. Use data.eval_split=train"),
    ]:
        with pytest.raises(InputError, match=message):
            opened(None, dataset=dataset, **keys)


def test_a_name_is_pinned_and_then_needs_neither_the_hub_nor_the_library(hub, monkeypatch, capsys):
    old = hub.refs["v1"] = hub.push({"train.jsonl": lines("old")})
    asked = config_for(None, dataset=NAME)
    config = replace(asked, data=pinned(asked.data))
    assert config.data.dataset == f"{NAME}@{old}"
    new = hub.push({"train.jsonl": lines("new")})
    assert peek_data(config, None) is None and not local_files(config.data)
    assert len(hub.requests) == 1
    prepare(config, None)
    assert pinned(replace(asked.data, dataset=f"{NAME}@v1")) == config.data
    assert pinned(asked.data, "other/set@" + old).dataset == f"{NAME}@{new}"

    hub.requests.clear()
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert pinned(asked.data, earlier=config.data.dataset) == pinned(config.data) == config.data
    assert trained_runs(epoch(open_data(config, None)[0])) == ["ld"]
    assert trained_runs(peek_data(config, None).read(0, 1)) == ["ld"] and not hub.requests
    hub.failure = 503, None
    assert pinned(asked.data).dataset == f"{NAME}@{new}"
    assert f"the cached commit {new} is read" in capsys.readouterr().err


def test_a_resumed_run_reads_its_own_commit(hub, tmp_path, pool):
    overrides = [f"data.dataset={NAME}", f"run.dir={tmp_path}", "data.seq_len=8", "model.layers=1"]
    overrides += ["hardware=cpu", "partition=analytic", "wandb.mode=disabled", "mesh.pp=1"]
    old = hub.push({"train.jsonl": lines("the first version of the log")})
    config = ready(compose([*overrides, "train.steps=1"]))
    hub.requests.clear()
    assert pool(1).run(_train_with, config, constants.HF_HUB_CACHE) == [0] and not hub.requests
    new = hub.push({"train.jsonl": lines("the second version of the log")})
    assert ready(compose([*overrides, "train.steps=2"])).data.dataset == f"{NAME}@{old}"
    with pytest.raises(InputError, match=f"data.dataset was {NAME}@{old} and is now {NAME}@{new}"):
        ready(compose([*overrides, "train.steps=2", f"data.dataset={NAME}@{new}"]))
    for given, commit in {"": old, "@main": old, f"@{old}": old, f"@{new}": new}.items():
        restarted = pin_revision(compose([*overrides, f"data.dataset={NAME}{given}"]))
        assert restarted.data.dataset == f"{NAME}@{commit}"


def _train_with(world, config, hub_cache):
    from trainer.training.loop import train

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "HF_HUB_CACHE", hub_cache)
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        return train(config, world, lambda: 0, lambda facts: None)


def test_no_script_runs(hub, tmp_path):
    hub.push({"log.py": f"open({str(tmp_path / 'ran')!r}, 'w')".encode(), "a.jsonl": lines("a")})
    with pytest.raises(InputError, match="is made by a script, and Stagewise runs none"):
        opened(None, dataset=NAME)
    assert not (tmp_path / "ran").exists()


def test_a_card_cannot_name_files_outside_its_commit(hub, tmp_path):
    private = jsonl(tmp_path / "private.jsonl", [{"text": "private"}])
    card = f"---\nconfigs:\n- config_name: default\n  data_files: {private}\n---\n"
    hub.push({"README.md": card.encode(), "a.jsonl": lines("a")})
    with pytest.raises(InputError, match="from outside its commit|don.t belong to harbour/log"):
        opened(None, dataset=NAME)


@pytest.mark.parametrize(
    ("dataset", "failure", "message"),
    [
        ("harbour/lgo", None, "is neither a folder nor a data set on the hub"),
        ("not a name", None, "is neither a folder nor a data set on the hub"),
        (f"{NAME}@v9", None, "names no branch, tag or commit"),
        (f"{NAME}@{'0' * 40}", None, "names no branch, tag or commit"),
        (NAME, (403, "GatedRepo"), "is gated"),
        (NAME, (500, None), r"could not be fetched from the hub \(HTTP status 500\)"),
        (NAME, "offline", "nor in the cache, and HF_HUB_OFFLINE is set"),
        (NAME, None, "cannot be read as a data set"),
        ("./missing", None, "is not a folder"),
    ],
)
def test_a_data_set_that_cannot_be_had_is_explained(hub, monkeypatch, dataset, failure, message):
    hub.push({"README.md": b"Nothing yet."})
    if failure == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    else:
        hub.failure = failure
    config = config_for(None, dataset=dataset)
    config = replace(config, data=pinned(config.data))
    assert peek_data(config, None) is None
    with pytest.raises(InputError, match=message):
        prepare(config, None)


def test_a_saved_folder_that_is_misnamed_or_damaged(tmp_path, monkeypatch):
    saved = datasets.Dataset.from_dict({"text": [f"record {n}" for n in range(1500)]})
    datasets.DatasetDict(a=saved, b=saved.take(1)).save_to_disk(tmp_path / "set")
    monkeypatch.chdir(tmp_path)
    assert located(config_for(None, dataset="set").data).dataset == str(tmp_path / "set")
    assert documents(None, dataset="set/b") == documents("set/b/**/data-*.arrow") == ["record 0"]
    for keys, message in [
        ({"path": None, "dataset": "set"}, "has no split 'train'. Use data.split=a or b"),
        ({"path": None, "dataset": "set", "subset": "a"}, "writes a single subset"),
        ({"path": "set"}, "Give it as data.dataset"),
    ]:
        with pytest.raises(InputError, match=message):
            opened(**keys)
    (file,) = (tmp_path / "set/a").glob("*.arrow")
    for cut in (8, 100):  # between two batches, and within one
        file.write_bytes(file.read_bytes()[:-cut])
        with pytest.raises(InputError, match="is cut off or is not Arrow"):
            opened(None, dataset="set", split="a")
    (tmp_path / "set/a/state.json").unlink()
    with pytest.raises(InputError, match="is not whole"):
        opened(None, dataset="set", split="a")


def test_a_run_resumes_on_the_same_records_in_another_place(tmp_path):
    records = [{"text": "first"}, {"text": "second"}]
    saved = datasets.Dataset.from_list(records)
    datasets.DatasetDict(train=saved, test=saved.take(1)).save_to_disk(tmp_path / "set")
    then = config_for(jsonl(tmp_path / "a.jsonl", records))
    stored = open_data(then, None)[0].provenance

    def refusals(**keys):
        now = config_for(None, dataset=tmp_path / "set", **keys)
        return data_changes(now, None, stored, asdict(then.data), None).refusals

    assert not refusals()
    assert "data.split=test, which holds other data" in refusals(split="test")[0]


SHARDS = {f"data/train-{n}.jsonl": lines(*(f"shard {n}, {c}" for c in "abc")) for n in range(5)}


def fetched(hub):
    return sorted({path.rpartition("/")[2] for path in hub.requests if path.endswith(".jsonl")})


@pytest.mark.parametrize(("records", "shards"), [(1, 1), (3, 1), (7, 3), (99, 5)])
def test_max_records_fetches_only_the_shards_that_it_reads(hub, records, shards):
    dataset = f"{NAME}@{hub.push(SHARDS)}"
    config = config_for(None, dataset=dataset, max_records=records)
    assert peek_data(config, None) is None
    texts = [f"shard {n}, {c}" for n in range(5) for c in "abc"]
    assert documents(None, dataset=dataset, max_records=records) == texts[:records]
    assert fetched(hub) == [f"train-{n}.jsonl" for n in range(shards)]
    hub.requests.clear()
    assert peek_data(config, None) is not None and not hub.requests
    assert documents(None, dataset=dataset) == texts


def test_the_size_is_told_and_checked_before_the_download(hub, monkeypatch, capsys):
    hub.push(SHARDS)
    size = sum(map(len, SHARDS.values()))
    disk = SimpleNamespace(free=size - 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: disk)
    with pytest.raises(InputError, match=f"5 files of {size} bytes, but .* data.max_records"):
        opened(None, dataset=NAME)
    assert not fetched(hub)
    assert len(documents(None, dataset=NAME, max_records=2)) == 2
    capsys.readouterr()
    assert len(documents(None, dataset=NAME)) == 15
    assert f"downloading 4 files of {size * 4 // 5} bytes" in capsys.readouterr().err


def test_a_format_that_cannot_be_read_is_refused_before_the_download(hub):
    hub.push({"train.xml": b"<log/>"})
    with pytest.raises(InputError, match="holds train.xml, which is not Parquet"):
        opened(None, dataset=NAME)
    assert not [path for path in hub.requests if path.endswith(".xml")]


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("failing", [None, "revision", "tree", "resolve"])
def test_a_busy_hub_is_asked_again(hub, failing, status):
    hub.push({"train.jsonl": lines("at last")})
    failures = [(status, None)] * 2
    hub.failure_of = lambda action, _: failures.pop() if failures and action == failing else None
    assert documents(None, dataset=NAME) == ["at last"] and not failures


@pytest.mark.parametrize("is_card_open", [False, True])
@pytest.mark.parametrize("status", [401, 403])
def test_a_gate_on_the_files_alone_names_the_token(hub, status, is_card_open):
    def gate(action, path):
        is_shut = action == "resolve" and not (is_card_open and path == "README.md")
        return (status, "GatedRepo") if is_shut else None

    hub.push({"README.md": b"Ask first.", "train.jsonl": lines("secret")})
    hub.failure_of = gate
    with pytest.raises(InputError, match="is gated.*HF_TOKEN"):
        opened(None, dataset=NAME)


def with_card(folder, name, content, options):
    card = {"configs": [{"config_name": "default", "data_files": name, **options}]}
    (folder / "README.md").write_text(f"---\n{yaml.safe_dump(card)}---\n")
    (folder / name).write_bytes(content)
    return {file.name: file.read_bytes() for file in (folder / "README.md", folder / name)}


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", b"one; or|two\ntext\n", {"column_names": ["text"]}),
        ("a.csv", b"1|a, b, c\n2|d\n", {"names": ["n", "text"], "sep": "|"}),
        ("a.csv", b"x,y\n1,one\n", {"column_names": ["n", "text"], "header": 0}),
        ("a.csv", b"A title\n\nn,text\n1,one\n", {"header": 1}),
        ("a.csv", b"A title\ntext\nn,text\n1,one\n", {"skiprows": 2}),
        ("a.tsv", b'n\ttext\n1\t"one" said\n2\t"two\n', {"quoting": 3}),
        ("a.csv", b"n,text\n1,'a, b'\n", {"quotechar": "'"}),
        ("a.csv", b"text,label\none,FALSE\n", {"usecols": ["text"]}),
        ("a.csv", "text\nżółć\n".encode("cp1250"), {"encoding": "cp1250"}),
        ("a.json", b'{"data": [{"text": "no"}], "rows": [{"text": "yes"}]}', {"field": "rows"}),
        ("a.txt", b"One.\nTwo.\n\nThree.", {}),
        ("a.txt", b"One.\nTwo.\n", {"keep_linebreaks": True}),
        ("a.txt", b"One.\nTwo.\n\nThree.", {"sample_by": "paragraph"}),
        ("a.txt", b"One.\nTwo.\n\nThree.\n", {"sample_by": "document"}),
    ],
)
def test_a_cards_options_give_the_records_of_the_library(tmp_path, name, content, options):
    (folder := tmp_path / "set").mkdir()
    with_card(folder, name, content, options)
    loaded = datasets.load_dataset(str(folder), cache_dir=tmp_path / "library")["train"]
    assert documents(None, dataset=folder) == [text for text in loaded["text"] if text]


def test_a_card_on_the_hub_is_applied_or_refused(hub, tmp_path):
    def read(**options):
        commit = hub.push(with_card(tmp_path, "a.csv", b"text\nsecond\n", options))
        return documents(None, dataset=f"{NAME}@{commit}")

    assert read() == ["second"]
    assert read(column_names=["text"]) == ["text", "second"]
    for name, value in {"comment": "#", "nrows": 1, "sep": "::", "header": None}.items():
        with pytest.raises(InputError, match=f"reader option {name}: .* call save_to_disk"):
            read(**{name: value})
