import json

import numpy as np
import pytest
import torch

from trainer.config.compose import compose
from trainer.errors import RunError
from trainer.training import profiler
from trainer.training.describe import describe
from trainer.training.preflight import plan_ahead, ready

TINY = "hardware=cpu mesh.pp=2 model.layers=2 data.seq_len=16 train.global_batch_size=4"


@pytest.fixture
def rounds(monkeypatch, tmp_path):
    """The microbatch size of each round, on a machine that is slower in every round."""
    monkeypatch.setenv("STAGEWISE_CACHE", str(tmp_path))
    monkeypatch.setattr(profiler, "tune_process", lambda ranks: None)
    sizes = []

    def drifting(context, chunks, batch, ballast):
        sizes.append(len(batch.tokens))
        seconds = 1e-3 * sizes[-1] * (1 + len(sizes) / 100)
        return {(unit, use): seconds for unit in range(len(chunks)) for use in "FIW"}

    monkeypatch.setattr(profiler, "_round", drifting)
    return sizes


def job(overrides=""):
    config = ready(compose(f"{TINY} {overrides}".split()), None)
    return config, describe(config)


def test_drift_favours_no_microbatch_size(rounds):
    found = profiler.measure(*job(), [1, 2], np.arange(16), torch.device("cpu"))
    small, large = (next(iter(found[size].units.values())).forward_s for size in (1, 2))
    assert large / small == pytest.approx(2, rel=0.02)


def test_sizes_are_cached_and_measured_again_together(rounds, tmp_path):
    profiler.profiles(*job("train.micro_batch_size=1"))
    assert set(rounds) == {1}
    rounds.clear()
    first = profiler.profiles(*job())
    assert set(rounds) == set(first) == {1, 2, 4}
    rounds.clear()
    assert profiler.profiles(*job()) == first
    assert not rounds

    next((tmp_path / "profiles").iterdir()).write_text("[")
    assert set(profiler.profiles(*job())) == set(rounds) == {1, 2, 4}


@pytest.fixture
def timed_documents(monkeypatch, tmp_path):
    """The lengths of the documents in each microbatch of one sequence that is timed."""
    monkeypatch.setenv("STAGEWISE_CACHE", str(tmp_path))
    monkeypatch.setattr(profiler, "tune_process", lambda ranks: None)
    seen = []

    def noting(context, chunks, batch, ballast):
        seen.append(batch.documents and batch.documents.lengths)
        return {(unit, use): 1e-3 for unit in range(len(chunks)) for use in "FIW"}

    monkeypatch.setattr(profiler, "_round", noting)
    return seen


def test_attention_is_timed_on_the_documents_that_training_will_see(timed_documents, tmp_path):
    for letters, longest in ((3, 4), (7, 8)):  # the second must not be served from the cache
        path = tmp_path / f"{letters}.jsonl"
        path.write_text((json.dumps({"text": "x" * letters}) + "\n") * 200)
        timed_documents.clear()
        profiler.profiles(*job(f"data.path={path} data.eos_id=0 train.micro_batch_size=1"))
        assert {tuple(lengths or ()) for lengths in timed_documents} == {
            (longest,) * (16 // longest)
        }


def test_without_its_data_a_plan_still_times_the_packed_kernel(timed_documents, tmp_path):
    absent = f"{TINY} data.path={tmp_path}/later.jsonl train.micro_batch_size=1"
    plan_ahead(compose(absent.split()))
    assert timed_documents and all(timed_documents)
    timed_documents.clear()
    plan_ahead(compose(f"{absent} data.document_mask=false".split()))
    assert timed_documents and not any(timed_documents)


def test_running_out_of_memory_drops_sizes_and_at_last_names_a_way_out(rounds, monkeypatch):
    timed, most = profiler._round, [2]

    def tight(context, chunks, batch, ballast):
        if len(batch.tokens) > most[0]:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return timed(context, chunks, batch, ballast)

    monkeypatch.setattr(profiler, "_round", tight)
    assert set(profiler.profiles(*job())) == {1, 2}
    most[0] = 0
    with pytest.raises(RunError, match="Use partition=analytic"):
        plan_ahead(compose(f"{TINY} model.hidden=32".split()))
    assert plan_ahead(compose(f"{TINY} model.hidden=32 partition=analytic".split()))[0].fits
