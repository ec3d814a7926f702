import dataclasses

import pytest

from trainer.config.compose import compose
from trainer.config.keys import TYPES, build, values_of
from trainer.errors import InputError

NUMBERS = [key for key, kind in TYPES.items() if kind in (int, float, int | None, float | None)]


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -1, True, "many", [1], 1e300])
def test_every_number_is_checked(bad):
    for key in NUMBERS:
        with pytest.raises(InputError, match=f"^{key}="):
            build({key: bad})


@pytest.mark.parametrize(
    "override",
    [
        "train.steps=2.5",
        "train.steps=0",
        "mesh.pp=0",
        "model.layers=1e9",
        "model.dropout=1",
        "optim.betas=[0.9,1.5]",
        "optim.betas=[0.9]",
        "optim.clip=null",
        "optim.min_lr=1",
        "optim.lr_scaling=sqrt",
        "memory.zero=2",
        "memory.zero=true",
        "train.precision=fp16",
        "data.shuffle=maybe",
        "partition.cuts=[a]",
        "run.dir=",
        "run.name=../elsewhere",
        "run.objective=loss",
        "wandb.project=team/models",
        f"wandb.tags=[{'x' * 65}]",
    ],
)
def test_a_wrong_value_is_refused_by_its_key(override):
    with pytest.raises(InputError, match=override.partition("=")[0]):
        compose([override])


def test_values_are_taken_as_people_write_them():
    config = compose(
        ["train.steps=1e5", "mesh.pp=auto", "data.tokenizer=auto", "train.precision=BF16"]
        + ["memory.zero=1", "wandb.tags=one", "schedule=1F1B", "run.name=auto", "optim.clip=0"]
    )
    assert repr(config.train.steps) == "100000"
    assert config.mesh.pp is config.data.tokenizer is None
    assert (config.train.precision, config.memory.zero, config.optim.clip) == ("bf16", 1, 0)
    assert (config.wandb.tags, config.schedule.kind, config.run.name) == (["one"], "1f1b", "auto")


def test_the_config_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        compose([]).train.steps = 1


@pytest.mark.parametrize(
    ("key", "keys"),
    [
        ("data.seq_len", ["model=llama3_8b"]),
        ("data.seq_len", ["model.pretrained=a"]),
        ("optim.lr", ["model.pretrained=a", "lora.rank=4"]),
    ],
)
def test_a_refusal_names_the_default_that_this_model_has(key, keys):
    default = values_of(compose(keys))[key]
    with pytest.raises(InputError, match=f"The default is {default:g}\\.$"):
        compose([*keys, f"{key}=auto"])
