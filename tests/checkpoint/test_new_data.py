"""`checkpoint.new_data`, on the real engine."""

import shutil

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.checkpoint.references import load
from tests.checkpoint.test_background import real_run
from tests.checkpoint.test_resume import RUN
from trainer.checkpoint.compatibility import check_resumed_data
from trainer.checkpoint.manifest import open_checkpoint
from trainer.errors import InputError
from trainer.export.command import export
from trainer.training.describe import describe

PLAIN = [*RUN, "model.dropout=0", "data.shuffle=false", "train.precision=fp32"]


def tokens_at(path, seed):
    np.save(path, np.random.default_rng(seed).integers(0, 200, 4096).astype(np.uint16))
    return f"data.path={path}"


def manifest_of(run, step):
    return open_checkpoint(run / f"checkpoints/step-{step}").manifest


def check_data(run, *overrides):
    config = real_run(run, *overrides)
    check_resumed_data(config, describe(config))


def test_new_data_is_read_from_its_start_and_only_once(train, tmp_path):
    old, new = tokens_at(tmp_path / "old.npy", 0), tokens_at(tmp_path / "new.npy", 1)
    run, requeued = tmp_path / "run", tmp_path / "requeued"
    train(run, *PLAIN, old, "train.steps=2")
    shutil.copytree(run, requeued)
    export(run, tmp_path / "out")
    with pytest.raises(InputError, match=r"(?s)holds other data.*add checkpoint\.new_data=true"):
        check_data(run, *PLAIN, new)

    keys = [*PLAIN, new, "checkpoint.new_data=true"]
    losses = train(run, *keys, "train.steps=6")
    rows = torch.from_numpy(np.load(tmp_path / "new.npy").astype(np.int64))
    first_batch = rows[: 8 * 16 + 1].unfold(0, 17, 16)
    logits = load(tmp_path / "out")(first_batch[:, :-1]).logits
    expected = torch.nn.functional.cross_entropy(logits.flatten(0, 1), first_batch[:, 1:].flatten())
    assert losses[3] == pytest.approx(expected.item(), abs=1e-5)
    end = manifest_of(run, 6)
    assert (end.updates, end.position.sequences, end.position.tokens) == (6, 4 * 8, 6 * 8 * 16)

    train(requeued, *keys, "train.steps=4")
    assert train(requeued, *keys, "train.steps=6") == losses
    assert manifest_of(requeued, 6).files == end.files


def test_the_optimizer_goes_on_as_if_the_data_had_been_one(train, tmp_path):
    """The new file holds what the old one has after the first two batches."""
    old = tokens_at(tmp_path / "old.npy", 0)
    np.save(tmp_path / "rest.npy", np.load(tmp_path / "old.npy")[2 * 8 * 16 :])
    straight = train(tmp_path / "straight", *PLAIN, old, "train.steps=5")
    train(tmp_path / "first", *PLAIN, old, "train.steps=2")
    keys = [f"data.path={tmp_path}/rest.npy", f"checkpoint.resume={tmp_path}/first"]
    losses = train(tmp_path / "second", *PLAIN, *keys, "checkpoint.new_data=true", "train.steps=5")
    assert losses == {step: straight[step] for step in (3, 4, 5)}
    assert manifest_of(tmp_path / "second", 5).files == manifest_of(tmp_path / "straight", 5).files


def test_another_tokenizer_is_refused_all_the_same(train, tmp_path):
    (tmp_path / "text.txt").write_text("port starboard " * 400)
    for name, words in (("a", ["?", "port", "starboard"]), ("b", ["?", "starboard", "port"])):
        tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "?"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        tokenizer.save(str(tmp_path / f"{name}.json"))
    keys = [*PLAIN, f"data.path={tmp_path}/text.txt", "data.eos_id=0", "checkpoint.new_data=true"]
    train(tmp_path / "run", *keys, f"data.tokenizer={tmp_path}/a.json", "train.steps=1")
    with pytest.raises(InputError, match="allows other data, but not another tokenizer"):
        check_data(tmp_path / "run", *keys, f"data.tokenizer={tmp_path}/b.json")
