"""Small layouts, and what the pool's ranks do with them."""

from trainer.config.compose import compose
from trainer.training.preflight import preflight

SMALL = (
    "model.layers=4 model.hidden=32 data.seq_len=16 partition=analytic memory=none schedule=1f1b"
)
BATCH = "schedule.microbatches=3 train.micro_batch_size=2"


def resolve(overrides, size):
    return preflight(compose(f"{SMALL} {BATCH} {overrides}".split()), size)


def planned(world, overrides):
    from trainer.training.session import shared_plan

    config, model = resolve(overrides, world.size)
    return config, model, shared_plan(config, model, world)


def session(world, overrides):
    from trainer.training.session import Session

    config, model, plan = planned(world, overrides)
    return Session(config, model, plan.layout, world)


def checks(world, overrides):
    from trainer.verify.run import compare

    config, model, plan = planned(world, overrides)
    return compare(config, model, plan.layout, world)


def assert_matches(ranks, overrides, function=checks):
    found = ranks.run(function, overrides)[0]
    assert len(found) in (12, 15, 18, 21)  # routing, a router's loss and a reference add 3 each
    assert not (wrong := [check for check in found if not check.matches]), wrong
