"""A wrapper may keep its chat template only in its processor's chat_template.json."""

import json
import shutil

import pytest

from tests.data.samples import config_for, epoch, jsonl, opened, trained_runs
from trainer.data.changes import data_changes
from trainer.data.tokenizer_files import chat_templates, find_files
from trainer.hub.client import Repository

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|eot|>{% endfor %}"


@pytest.fixture
def folder(tmp_path, small):
    folder = shutil.copytree(small.folder, tmp_path / "model")
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    return folder


@pytest.mark.parametrize(
    ("is_wrapper", "own", "expected"),
    [(True, None, TEMPLATE), (True, "{{ 1 }}", "{{ 1 }}"), (False, None, None)],
)
def test_the_hub_is_asked_only_as_a_last_resort(folder, monkeypatch, is_wrapper, own, expected):
    (folder / "config.json").write_text(json.dumps({"text_config": {}} if is_wrapper else {}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": own}))
    asked = []
    monkeypatch.setattr(Repository, "file", lambda _, name: asked.append(name) or folder / name)
    monkeypatch.setattr(Repository, "names_in", lambda *_: [])
    files = find_files("data.tokenizer", "harbour/model", None)
    assert chat_templates(None, files).get("default") == expected
    assert ("chat_template.json" in asked) == (expected == TEMPLATE)


def test_a_run_from_before_the_file_was_read_resumes(tmp_path, folder, small):
    config = config_for(
        jsonl(tmp_path / "a.jsonl", [{"prompt": "q", "completion": "a"}]), tokenizer=folder
    )
    then = opened(tmp_path / "a.jsonl", tokenizer=small.folder).fingerprint  # with no template
    refusals, (notice,) = data_changes(config, None, then, vars(config.data), None)
    assert not refusals and "could not be checked" in notice
    for keys in ({"tokenizer": folder}, {"tokenizer": small.folder, "chat_template": folder}):
        (answer,) = trained_runs(epoch(opened(tmp_path / "a.jsonl", **keys)), small.decode)
        assert answer.strip() == "a<|eot|>"
