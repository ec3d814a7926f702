"""Plans from overrides, with analytic or emulated times."""

from dataclasses import replace
from functools import cache

from trainer.config.compose import compose
from trainer.planning.planner import make_plan
from trainer.training.preflight import preflight


@cache
def composed(overrides):
    return compose(["hardware=cpu", *overrides.split()])


def settled(overrides="", **sections):
    """Config and model. `sections` sets keys without the cost of composing again."""
    return preflight(changed(composed(overrides), **sections))


def changed(config, **sections):
    return replace(
        config, **{name: replace(getattr(config, name), **keys) for name, keys in sections.items()}
    )


def planned(overrides="", **sections):
    return make_plan(*settled(overrides, **sections), {})
