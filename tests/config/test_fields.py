import dataclasses

import pytest
import yaml

from trainer.config import stored
from trainer.config.compose import compose
from trainer.config.fields import Affects, spec_of
from trainer.config.keys import DEFAULTS, SPECS, affecting, affects, build
from trainer.config.schema import Config


def test_a_field_that_declares_nothing_affects_everything():
    @dataclasses.dataclass
    class Section:
        forgotten: int = 1

    (field,) = dataclasses.fields(Section)
    assert all(what in spec_of(field).affects for what in Affects)


def test_declarations_agree_with_the_rest_of_the_schema():
    assert build(DEFAULTS) == Config()
    for key, spec in SPECS.items():
        assert set(spec.chosen_for.split()) <= set(SPECS), key
        for option in spec.only.split():
            assert option in SPECS[f"{key.partition('.')[0]}.kind"].choices, key


@pytest.mark.parametrize(
    ("key", "value", "stale"),
    [
        ("optim.lr", 0.5, Affects.RESULT),
        ("train.seed", 3, Affects.RESULT | Affects.DATA_ORDER),
        ("data.fields", {"text": "body"}, Affects.RESULT | Affects.TOKENS),
        ("train.batch_ramp", [[5, 2]], Affects.RESULT | Affects.PLAN),
        ("train.precision", "bf16", Affects.RESULT | Affects.PLAN | Affects.COSTS),
        ("model.rope_theta", 5e5, Affects.RESULT | Affects.PLAN | Affects.MODEL),
        ("hardware.price_per_hour", 2, Affects.NOTHING),
    ],
)
def test_a_change_outdates_only_what_its_key_affects(key, value, stale):
    changed = build({key: value})
    for what in Affects:
        assert (affecting(changed, what) != affecting(Config(), what)) == (what in stale)


def test_a_stored_config_without_newer_keys_equals_the_same_command_today():
    config = compose(["hardware=h100"])
    tree = yaml.safe_load(stored.dump(config))
    for key in ("hardware.host_memory_gib", "hardware.host_gb_per_s", "checkpoint.background"):
        section, name = key.split(".")
        del tree[section][name]
        assert not affects(key, Affects.RESULT)  # so a stored sweep keeps its folders
    assert stored.loads(yaml.safe_dump(tree)) == config
