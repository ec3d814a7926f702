"""A stored run is told how its data differs, and resumes if only this version reads it otherwise.

Version 0.1.0 wrote `FIXTURE`: a run of two steps, and its prepared data. Version 0.2.0 wrote
`RENDERED`, a run of two steps on rendered chats, which it read as text. Never write them again.
"""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.data.samples import chat, config_for, epoch, jsonl, megatron, opened, trained_runs
from trainer.checkpoint.changes import stored_config
from trainer.cli import main
from trainer.config.compose import compose
from trainer.data.changes import data_changes
from trainer.data.provenance import is_same_tokenizer
from trainer.data.sources import paths as sources
from trainer.data.tokenizer import load_tokenizer
from trainer.errors import InputError
from trainer.export.command import export
from trainer.training.preflight import locate, ready

FIXTURE = Path(__file__).parents[1] / "fixtures" / "corrected-v1"
RENDERED = Path(__file__).parent / "rendered-0.2"
OVERRIDES = json.loads((FIXTURE / "overrides.json").read_text())
MANIFEST = json.loads((FIXTURE / "run/checkpoints/step-2/manifest.json").read_text())
STORED_KEYS = vars(stored_config(MANIFEST["config"]).data)


@pytest.fixture
def harbour(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "copy"))
    return Path("harbour")


def changes_since_the_fixture(*overrides):
    config = locate(compose([*OVERRIDES, *overrides]))
    keys = STORED_KEYS | {"path": config.data.path}
    return data_changes(config, 128, MANIFEST["data"], keys, MANIFEST["chat_template"])


def test_prepared_data_that_a_correction_touches_is_not_used(harbour, cache):
    shutil.copytree("cache", cache)
    files = [harbour / "test.jsonl", harbour / "train.jsonl"]  # as the stale entry has them
    data = opened(files, chat_template="calls.jinja")
    assert trained_runs(epoch(data)) == ["West.;", 'moor{"berth": 4};', "Nine feet.;"]


@pytest.mark.parametrize("has_cache", [False, True])
def test_a_run_that_recorded_no_files_resumes_with_the_same_keys(harbour, cache, has_cache):
    if has_cache:
        shutil.copytree("cache", cache)
    refusals, (notice,) = changes_since_the_fixture()
    assert not refusals and "could not be checked" in notice


@pytest.mark.parametrize("other", ["elsewhere", "v2/harbour"])
def test_a_run_that_recorded_no_files_is_refused_another_path(harbour, other):
    shutil.copytree(harbour, other)
    config = locate(compose([*OVERRIDES, f"data.path={other}"]))
    keys = STORED_KEYS | {"path": str(harbour.absolute())}
    found = data_changes(config, 128, MANIFEST["data"], keys, MANIFEST["chat_template"])
    (refusal,) = found.refusals
    assert refusal.startswith("data.path was") and "holds other data" in refusal


def test_a_changed_key_is_refused_beside_a_correction(harbour):
    assert changes_since_the_fixture("data.seq_len=64") == (
        ["data.seq_len was 48 and is now 64"],
        [],
    )
    Path("calls.jinja").write_text(Path("calls.jinja").read_text().replace(";", "."))
    (refusal,), _ = changes_since_the_fixture()
    assert refusal.startswith("data.chat_template gives another template")


def _resume(world, config):
    import io
    from contextlib import redirect_stdout

    from trainer.training.loop import train

    with redirect_stdout(io.StringIO()) as said:
        return train(config, world, lambda: 0, lambda facts: None), said.getvalue()


@pytest.fixture
def resume(pool):
    """Trains the run in this folder up to a step, and gives what it said."""

    def resume(steps):
        overrides = json.loads(Path("overrides.json").read_text())
        quick = ["hardware=cpu", "partition=analytic", "wandb.mode=disabled", "run.dir=run"]
        config = ready(compose([*overrides, *quick, f"train.steps={steps}"]))
        ((status, said),) = pool(1).run(_resume, config)
        assert status == 0 and "Training on data.path=" in said
        return said

    return resume


def logged_steps():
    return [json.loads(row)["step"] for row in Path("run/metrics.jsonl").read_text().splitlines()]


def assert_exports(step, folder):
    export(Path("run"), Path(folder), merge=False)
    stored = load_file(f"run/checkpoints/step-{step}/rank-00000.safetensors")
    table = load_file(f"{folder}/model.safetensors")["model.embed_tokens.weight"]
    assert any(np.array_equal(table.ravel(), values.ravel()) for values in stored.values())


def assert_reports(steps, capsys):
    capsys.readouterr()
    assert main(["report", "run"]) == 0
    assert f"completed {steps} steps" in capsys.readouterr().out


def test_a_run_of_0_1_0_goes_on_with_data_that_is_now_read_differently(harbour, resume, capsys):
    assert_exports(2, "before")
    said = resume(3)
    assert "could not be checked" in said and "1 file: train.jsonl" in said
    assert "could not be checked" not in resume(4)
    assert logged_steps() == [3, 4]
    assert_reports(4, capsys)
    assert_exports(4, "after")
    jsonl(harbour / "train.jsonl", [chat("Tide?", "Low.")])
    with pytest.raises(InputError, match="holds other data: changed in size: train.jsonl"):
        resume(5)


def test_a_run_of_0_2_0_goes_on_with_data_that_is_now_read_differently(
    tmp_path, monkeypatch, resume, capsys
):
    monkeypatch.chdir(shutil.copytree(RENDERED, tmp_path / "copy"))
    assert_reports(2, capsys)
    assert_exports(2, "before")
    file = Path("rendered.jsonl")
    records = file.read_text()
    file.write_text(records.replace("High", "Neap"))
    with pytest.raises(InputError, match="holds other data"):
        resume(3)
    file.write_text(records)
    said = resume(3)
    assert "has not been edited, but this version reads it differently" in said
    assert "10 chats in" in said
    assert "reads it differently" not in resume(4)
    assert logged_steps() == [1, 2, 3, 4]
    manifest = json.loads(Path("run/checkpoints/step-4/manifest.json").read_text())
    assert manifest["position"]["sequences"] == 8  # It did not start the data anew.
    assert_reports(4, capsys)
    assert_exports(4, "after")


@pytest.fixture
def refusals(tmp_path):
    """For a run that started with the keys `then`, after `edit`, with the keys `now`."""
    for name in "ab":
        jsonl(tmp_path / f"{name}.jsonl", [chat("q", name) | {"text": f"{name} as text"}])

    def compare(then, now, edit=lambda: None):
        then, now = ({"path": tmp_path, **keys} for keys in (then, now))
        stored = opened(**then).provenance
        edit()
        found = data_changes(config_for(**now), None, stored, asdict(config_for(**then).data), None)
        assert not found.notices
        return found.refusals

    return compare


def test_a_change_is_reported_under_its_own_key(refusals, small):
    assert refusals({}, {}) == refusals({}, {"field": "messages"}) == []
    assert refusals({}, {"field": "text"}) == ["data.field was unset and is now text"]
    assert refusals({"format": "text"}, {"format": "text", "eos_id": 3}) == [
        "data.eos_id was unset and is now 3"
    ]
    (line,) = refusals({}, {"chat_template": "{% for m in messages %}{{ m.content }}{% endfor %}"})
    assert line.startswith("data.chat_template gives another template")
    (line,) = refusals({"format": "text"}, {"format": "text", "tokenizer": small.folder})
    assert line.startswith(f"data.tokenizer was the default and is now {small.folder}")


def test_changed_files_and_weights_are_named(refusals, tmp_path):
    def mixture(*weights):
        paths = sorted(tmp_path.glob("*.jsonl"))
        return {"path": [{"path": p, "weight": w} for p, w in zip(paths, weights, strict=True)]}

    (line,) = refusals(mixture(1, 1), mixture(3, 1))
    assert line.endswith("data.path were 1/2, 1/2 and are now 3/4, 1/4")
    assert refusals(mixture(1, 1), {}) == ["data.path had 2 sources and now has 1"]
    (line,) = refusals({}, {}, lambda: jsonl(tmp_path / "c.jsonl", [chat("q", "c")]))
    assert line.endswith("other data: new: c.jsonl. It had 42 tokens and now has 63")
    (line,) = refusals({}, {}, lambda: jsonl(tmp_path / "c.jsonl", [chat("q", "d")]))
    assert "the content or the order of its files has changed" in line
    (line,) = refusals({}, {"path": tmp_path / "a.jsonl"})
    assert line.startswith(f"data.path was {tmp_path} and") and "gone: b.jsonl, c.jsonl" in line


def as_version_0_2_stored(provenance):
    """It had an earlier reader, and recorded a tokenizer only by its vocabulary."""
    return {k: v for k, v in provenance.items() if not k.startswith("tokenizer_")} | {"reader": "4"}


def changes(stored, path, then=None, **now):
    keys = asdict(config_for(path, **then or {}).data)
    return data_changes(config_for(path, **now), None, stored, keys, None)


@pytest.mark.parametrize("pattern", ["", "log*", "log"])
def test_a_run_that_read_side_files_resumes_without_them(tmp_path, monkeypatch, pattern):
    megatron(tmp_path / "log", [[np.arange(100)]])
    (tmp_path / "log").mkdir()
    cache = tmp_path / "log/log_train_indexmap_9ns_8sl_1s_shuffle_idx.npy"
    np.save(cache, np.arange(30))
    with monkeypatch.context() as earlier:
        earlier.setattr(sources, "is_side_file", lambda file: False)
        earlier.setattr(sources, "_is_prefix", lambda path: False)
        stored = as_version_0_2_stored(opened(tmp_path / pattern).provenance)
    refusals, (notice,) = changes(stored, tmp_path / pattern)
    assert not refusals and "30 tokens and now has 100" in notice
    if pattern == "log":  # The run never read the tokens, so it cannot know of an edit.
        return
    megatron(tmp_path / "log", [[np.arange(1, 101)]])
    assert "holds other data" in changes(stored, tmp_path / pattern).refusals[0]
    megatron(tmp_path / "log", [[np.arange(100)]])
    cache.unlink()
    assert not changes(stored, tmp_path / pattern).refusals
    np.save(tmp_path / "log2.npy", np.arange(9))
    assert "new: log2.npy" in changes(stored, tmp_path / pattern).refusals[0]


def test_a_key_may_change_where_the_runs_own_value_is_now_refused(tmp_path):
    (file := tmp_path / "a.txt").write_bytes("Zażółć gęślą jaźń\n".encode("cp1250"))
    guessed = opened(file, encoding="latin-1").provenance
    stored = as_version_0_2_stored(guessed)
    assert changes(stored, file, encoding="latin-1") == ([], [])
    refusals, (notice,) = changes(stored, file, encoding="cp1250")
    assert not refusals and "has not been edited" in notice
    refusals, _ = changes(stored, file, encoding="cp1250", eos_id=0)
    assert refusals == ["data.eos_id was unset and is now 0"]
    refusals, _ = changes(guessed, file, {"encoding": "latin-1"}, encoding="cp1250")
    assert refusals == ["data.encoding was latin-1 and is now cp1250"]
    file.write_bytes("Zażółć gęślą jaźń!\n".encode("cp1250"))
    assert "holds other data" in changes(stored, file, encoding="cp1250").refusals[0]


def test_a_tokenizer_that_is_read_anew_is_told_from_one_that_is_edited(tmp_path, small):
    def edit(**options):
        file = folder / "tokenizer_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | options))

    def found(stored):
        found = changes(stored, file, {"tokenizer": folder}, tokenizer=folder)
        tokenizer = load_tokenizer(config_for(None, tokenizer=folder))
        assert is_same_tokenizer(stored, tokenizer) != bool(found.refusals)
        return found

    folder = shutil.copytree(small.folder, tmp_path / "tokenizer")
    file = jsonl(tmp_path / "a.jsonl", [{"text": "a <call> to an object"}])
    stored = opened(file, tokenizer=folder).provenance
    edit(model_max_length=99)
    assert found(stored) == ([], [])
    edit(added_tokens_decoder={"400": {"content": "<call>"}})
    assert "that tokenizer's files have changed" in found(stored).refusals[0]
    # Version 0.2.0 ignored that setting, and so stored the same with it as without.
    assert "reads it differently" in found(as_version_0_2_stored(stored)).notices[0]
    # An upgrade of transformers builds another pipeline from the same files.
    files = opened(file, tokenizer=folder).provenance["tokenizer_files"]
    assert "reads it differently" in found(stored | {"tokenizer_files": files}).notices[0]
