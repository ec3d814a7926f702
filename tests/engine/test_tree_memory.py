"""The plan bounds what ranks hold in any step of examples."""

import json

import numpy as np
import pytest

from trainer.config.compose import compose
from trainer.training.preflight import preflight

JOB = (
    "model.layers=4 model.hidden=64 data.seq_len=256 data.max_len=512 partition=analytic "
    "train.global_batch_size=40 train.micro_batch_tokens=512 schedule.microbatches=1"
)


@pytest.fixture(scope="module")
def worst_data(tmp_path_factory):
    """Every token is trained, and the documents fill each microbatch with long shared paths."""
    path = tmp_path_factory.mktemp("worst") / "documents.jsonl"
    rng = np.random.default_rng(0)
    with path.open("w") as file:
        for prompt in rng.integers(1, 200, (6, 449)).tolist():
            for first in range(1, 9):
                tokens = [*prompt, first, *rng.integers(1, 200, 7).tolist()]
                print(json.dumps({"input_ids": tokens, "labels": tokens}), file=file)
    return f"data.path={path} data.shuffle=false"


def planned_over_peak(world, overrides):
    from trainer.training.session import Session, shared_plan

    config, model = preflight(compose(overrides.split()), world.size)
    plan = shared_plan(config, model, world)
    session = Session(config, model, plan.layout, world)
    peak = session.step(1, 0.01).timings.totals.peak_bytes
    return plan.stages[session.engine.place.stage].memory_gib * 2**30 / peak


@pytest.mark.parametrize(
    "options",
    [
        "mesh.pp=2 schedule=zb_v model.vocab=4096",
        "mesh.pp=2 schedule=1f1b memory=recompute model.family=mistral model.sliding_window=64",
        # It is wider, or the bound on a whole step's inputs would outweigh these short slices.
        "mesh.pp=2 schedule=zb_h1 memory=recompute train.micro_batch_tokens=128 model.hidden=192",
    ],
)
def test_the_fullest_step_comes_close_to_the_plan_and_stays_below(pool, worst_data, options):
    job = f"{JOB} {worst_data} {options}"
    assert all(1 <= ratio < 1.5 for ratio in pool(2).run(planned_over_peak, job))
