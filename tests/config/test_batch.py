import pytest

from trainer.config.batch import resolve_batch
from trainer.config.schema import Config, ScheduleConfig, TrainConfig
from trainer.errors import InputError


def resolved(total, size, count, dp):
    config = Config(
        train=TrainConfig(global_batch_size=total, micro_batch_size=size),
        schedule=ScheduleConfig(microbatches=count),
    )
    config = resolve_batch(config, dp)
    assert resolve_batch(config, dp) == config
    train = config.train
    return train.global_batch_size, train.micro_batch_size, config.schedule.microbatches


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ((24, 3, 4), (24, 3, 4)),
        ((None, 3, 4), (24, 3, 4)),
        ((24, None, 4), (24, 3, 4)),
        ((24, 3, None), (24, 3, 4)),
        ((None, None, 4), (8, 1, 4)),
        ((None, 2, None), (16, 2, 4)),
        ((24, None, None), (24, None, None)),
        ((None, None, None), (16, None, None)),
    ],
)
def test_any_two_give_the_third(given, expected):
    assert resolved(*given, dp=2) == expected


@pytest.mark.parametrize(
    ("given", "told"),
    [
        ((16, 3, 4), "micro_batch_size=3 × schedule.microbatches=4 × mesh.dp=2 = 24"),
        ((48, 3, 4), "Use train.global_batch_size=24"),
        ((None, 3, None), "Use train.global_batch_size=18"),
        ((7, None, None), "not a multiple of mesh.dp=2"),
        ((2**20, 1, None), "the limit is 65536"),
    ],
)
def test_numbers_that_disagree_are_refused(given, told):
    with pytest.raises(InputError, match=told):
        resolved(*given, dp=2)


@pytest.mark.parametrize(("count", "left"), [(None, 16), (4, 8)])
def test_a_ramp_above_a_global_batch_that_was_left_open_is_refused(count, left):
    def resolve(total):
        train = TrainConfig(global_batch_size=total, batch_ramp=[[100, 32], [300, 64]])
        return resolve_batch(Config(train=train, schedule=ScheduleConfig(microbatches=count)), 2)

    with pytest.raises(InputError, match=rf"step 300 .* be {left},.*global_batch_size=64 or more"):
        resolve(None)
    assert resolve(16).train.global_batch_size == 16
