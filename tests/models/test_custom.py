import re
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch import nn

from tests import cases, users_models
from tests.checkpoint import references
from tests.checkpoint.conftest import train as train
from trainer.backends.custom.building import users_units
from trainer.backends.custom.describe import custom_spec
from trainer.backends.custom.units import Seeded
from trainer.config.schema import ModelConfig
from trainer.errors import InputError
from trainer.nn.batch import Batch


def _checks(world, overrides):
    with patch.object(cases, "SMALL", "model=custom data.seq_len=16"):
        return cases.checks(world, overrides)


@pytest.mark.parametrize(
    "options",
    [
        "mesh.pp=4 schedule=1f1b memory=none",
        "mesh.pp=2 schedule=gpipe memory=recompute memory.zero=0",
        "mesh.pp=2 schedule=zb_v memory=recompute memory.zero=1",
        "mesh.pp=2 schedule=interleaved memory=none train.precision=bf16",
        "mesh.pp=2 schedule=zb_h1 memory=selective model.args.copied=true",
        "mesh.pp=2",
    ],
)
def test_an_awkward_model_matches_one_process(pool, options):
    cases.assert_matches(pool(4), f"model._target_=tests.users_models.awkward {options}", _checks)


@pytest.mark.parametrize("autocast", ["false", "true"])
def test_position_tables_complex_buffers_and_autocast(pool, autocast):
    target = "tests.users_models.positioned"
    assert custom_spec(ModelConfig("custom", _target_=target), 8).vocab == 256
    overrides = f"mesh.pp=2 model._target_={target} model.args.autocast={autocast}"
    cases.assert_matches(pool(2), overrides, _checks)


def test_a_published_models_layers_train_as_in_transformers(train, tmp_path):
    source = references.save_tiny("qwen2", tmp_path / "model", torch.bfloat16, pad_token_id=None)
    tokens, run = references.token_file(tmp_path)
    run.remove("model.dropout=0")
    run += ["model._target_=tests.users_models.pretrained", "optim.weight_decay=0"]
    run += [f"model.args.folder={source}", "model.args.frozen=false"]
    losses = train(tmp_path / "run", *run, "mesh.pp=2", "train.steps=2")
    expected = references.sgd(references.load(source), tokens, [1, 2])
    assert losses == pytest.approx(expected, abs=1e-5)


def test_a_frozen_published_backbone_matches_one_process(pool, tmp_path):
    source = references.save_tiny("llama", tmp_path / "model")
    overrides = "mesh.pp=2 model._target_=tests.users_models.pretrained model.args.frozen=true"
    cases.assert_matches(pool(2), f"{overrides} model.args.folder={source}", _checks)


def test_a_unit_that_recomputes_its_own_dropout_is_refused():
    x, tokens = torch.ones(1, 4, 8, requires_grad=True), torch.zeros(1, 4)
    y = Seeded(users_models.Checkpointed(8), "1")(
        x, Batch(tokens, tokens, tokens, dropout_seed=(0, 1))
    )
    with pytest.raises(InputError, match="memory=recompute"):
        y.sum().backward()


def test_the_example_in_the_manual_works_from_the_working_folder(pool, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "custom-models.md").read_text()
    (tmp_path / "mixer.py").write_text(re.search(r"```python\n(.*?)```", page, re.S)[1])
    monkeypatch.chdir(tmp_path)
    overrides = re.search(r"stagewise verify (.*)", page)[1]
    cases.assert_matches(pool(2), overrides, _checks)


@pytest.mark.parametrize("copied", [False, True])
def test_a_rank_gets_the_values_of_one_process_without_holding_the_rest(copied):
    model = ModelConfig("custom", _target_="tests.users_models.wide", args={"copied": copied})
    torch.manual_seed(5)
    whole, built, wide = users_models.wide(copied), [], users_models.wide
    with patch.object(users_models, "wide", lambda **args: built.append(wide(**args)) or built[-1]):
        units, _ = users_units(model, 5, [2])
    assert torch.equal(units[2].weight, whole[2].weight)
    assert len({unit.weight.data_ptr() for unit in built[-1]}) == (4 if copied else 2)


@pytest.mark.parametrize(
    ("target", "args", "message"),
    [
        ("tests.users_models.absent", {}, "cannot be imported"),
        ("tests.users_models.awkward", {"depth": 1}, "unexpected keyword argument 'depth'"),
        ("tests.users_models.headless", {}, "Unit 1 .* the summed loss"),
        ("tests.users_models.peeking", {}, "Unit 1 .* must not read tensors' values"),
        ("tests.users_models.empty", {}, "two or more nn.Modules"),
    ],
)
def test_a_broken_contract_is_named(target, args, message):
    with pytest.raises(InputError, match=message):
        custom_spec(ModelConfig("custom", _target_=target, args=args), 8)


def spec(target, **args):
    return custom_spec(ModelConfig("custom", _target_=f"tests.users_models.{target}", args=args), 8)


def test_modules_that_print_a_functions_address_cost_the_same_every_time():
    printed = iter([lambda x: x for _ in range(100)])
    with patch.object(nn.Linear, "extra_repr", lambda _: f"activation={next(printed)}"):
        assert spec("awkward").blocks == spec("awkward").blocks


def rebind(unit, y):
    unit.level = 0.9 * unit.level + 0.1 * y.detach().mean((0, 1))


@pytest.mark.parametrize(
    ("args", "name"),
    [
        ({"layer": lambda: nn.BatchNorm1d(8)}, "layer.running_mean"),
        ({"layer": lambda: nn.InstanceNorm1d(8, track_running_stats=True)}, "layer.running_mean"),
        ({"after": lambda unit, y: unit.level.data.add_(1)}, "level"),
        ({"after": lambda unit, y: unit.level[:2].zero_()}, "level"),
        ({"after": rebind}, "level"),
    ],
)
def test_a_buffer_that_changes_is_refused(args, name):
    with pytest.raises(InputError, match=f"Unit 1 .* changes {name} as it runs"):
        spec("wrapped", **args)


def test_a_cache_that_is_filled_once_is_a_constant():
    def fill(unit, y):
        if len(unit.level) < 20:
            unit.level = torch.arange(20, device=y.device)

    assert spec("wrapped", after=fill).layers == 1


def test_what_the_function_put_in_eval_mode_stays_there():
    _, frozen, live, _ = users_models.partly_frozen()
    x, tokens = torch.randn(2, 4, 8), torch.zeros(2, 4)
    training, evaluating = (
        Batch(tokens, tokens, tokens, dropout_seed=draw) for draw in ((0, 1), None)
    )
    expected = frozen(x, None)
    for _ in range(2):
        assert torch.equal(Seeded(frozen, "1").train()(x, training), expected)
        without_dropout = Seeded(live, "2")(x, evaluating)
        assert not torch.equal(Seeded(live, "2")(x, training), without_dropout)


def test_a_partly_frozen_model_matches_one_process(pool):
    overrides = "mesh.pp=2 model._target_=tests.users_models.partly_frozen"
    cases.assert_matches(pool(2), overrides, _checks)


@pytest.mark.parametrize("where", ["layer", "after"])
def test_an_error_names_the_users_line_and_blames_nothing_else(where):
    def broken(*args):
        return nn.Linear(3, 3)(torch.ones(5, device="meta"))

    line = broken.__code__.co_firstlineno + 1
    with pytest.raises(InputError, match=rf"RuntimeError at {__file__}, line {line}: ") as caught:
        spec("wrapped", **{where: broken})
    assert "tensors' values" not in str(caught.value)


def test_a_failing_function_shows_the_names_of_its_arguments_and_not_their_values():
    with pytest.raises(InputError, match=r"model.args \[login,pin\]") as caught:
        spec("awkward", login="skipper-9000", pin=73519)
    assert "skipper" not in str(caught.value) and "73519" not in str(caught.value)
