import shutil
from pathlib import Path

import pytest

from trainer.config.compose import compose
from trainer.config.schema import OptimConfig
from trainer.errors import InputError
from trainer.training.rate import learning_rate, rate_notices, warmup_steps, with_warmup


def rates(steps, batch=16, **options):
    optim = OptimConfig(lr=1.0, **options)
    return [learning_rate(optim, step, steps, batch) for step in range(1, steps + 1)]


@pytest.mark.parametrize(
    ("decay", "expected"),
    [
        ("constant", [1, 1, 1, 1]),
        ("linear", [1, 0.75, 0.5, 0.25]),
        ("cosine", [1, 0.853553, 0.5, 0.146447]),
    ],
)
def test_decay_follows_a_linear_warm_up(decay, expected):
    assert rates(6, warmup_steps=2, lr_decay=decay) == pytest.approx([0.5, 1, *expected], abs=1e-6)


def test_wsd_holds_the_rate_until_the_last_fifth():
    assert rates(20, lr_decay="wsd") == pytest.approx([1] * 17 + [0.75, 0.5, 0.25])


def test_wsd_decays_over_the_fraction_that_is_given():
    found = rates(10, lr_decay="wsd", decay_fraction=0.5, warmup_steps=2)
    assert found == pytest.approx([0.5] + [1] * 6 + [0.75, 0.5, 0.25])


def test_the_floor_holds_after_decay_steps():
    assert rates(4, lr_decay="linear", decay_steps=2, min_lr=0.2) == pytest.approx(
        [1, 0.6, 0.2, 0.2]
    )


@pytest.mark.parametrize(("scaling", "factor"), [("none", 1), ("sqrt", 2), ("linear", 4)])
def test_scaling_with_the_batch_is_warmed_up_too(scaling, factor):
    found = rates(2, 64, lr_scaling=scaling, reference_batch_size=16, warmup_steps=2)
    assert found == [factor / 2, factor]


@pytest.mark.parametrize(
    ("keys", "first", "told"),
    [
        ({"decay_steps": 6}, 1, "from step 7 to step 10"),
        ({"decay_steps": 6, "lr_decay": "wsd", "warmup_steps": 2}, 9, "from step 9 to step 10"),
        ({"lr": 0.0}, 1, "optim.lr is 0"),
        ({"decay_steps": 6, "min_lr": 1e-5}, 1, None),
        ({"decay_steps": 6, "lr_decay": "constant"}, 1, None),
        ({}, 1, None),
        ({"decay_steps": 6}, 11, None),
    ],
)
def test_steps_at_a_rate_of_zero_are_announced(keys, first, told):
    notices = rate_notices(OptimConfig(**keys), range(first, 11), 16)
    assert [told in notice for notice in notices] == ([True] if told else [])


def test_a_warmup_fraction_is_one_of_the_schedule():
    def rate_list(**keys):
        return [learning_rate(OptimConfig(**keys), step, 20, 16) for step in range(1, 21)]

    assert rate_list(warmup_fraction=0.25) == rate_list(warmup_steps=5)
    assert rate_list(warmup_fraction=0.25, decay_steps=8) == rate_list(
        warmup_steps=2, decay_steps=8
    )


@pytest.mark.parametrize(
    ("given", "steps"),
    [
        ("", 10),
        ("optim.warmup_steps=0", 0),
        ("optim.warmup_steps=3", 3),
        ("optim.warmup_fraction=0", 0),
        ("optim.warmup_fraction=0.1", 100),
    ],
)
def test_a_large_preset_warms_up_unless_told_otherwise(given, steps, tmp_path):
    config = compose(f"model=llama3_8b run.dir={tmp_path} {given}".split())
    assert warmup_steps(with_warmup(config).optim, 1000) == steps


def test_a_stored_run_keeps_its_lack_of_a_warmup(tmp_path):
    stored = Path(__file__).parents[1] / "fixtures/run-v1"
    run = shutil.copytree(stored, tmp_path / "run")
    other = f"run.dir={tmp_path / 'other'}"
    for start, steps in [
        (f"run.dir={run}", 0),
        (f"{other} checkpoint.resume={run}", 0),
        (f"{other} checkpoint.init_from={run}", 10),
    ]:
        config = compose(f"model=llama3_8b {start}".split())
        assert warmup_steps(with_warmup(config).optim, 1000) == steps


def test_two_lengths_of_the_warmup_are_refused():
    with pytest.raises(InputError, match="both set the warm-up"):
        compose(["optim.warmup_steps=3", "optim.warmup_fraction=0.1"])
