"""The rules between the keys for data sets, held-out data and the shape of a run."""

from pathlib import Path

import pytest

from trainer.config import stored
from trainer.config.compose import compose
from trainer.config.of_checkpoint import compose_evaluation
from trainer.config.presets import Presets
from trainer.errors import InputError

SETS = "data.eval_path={web:a.txt,code:b.txt}"


@pytest.mark.parametrize(
    ("overrides", "told"),
    [
        ("train.tokens=1e6 train.steps=5", "both set the run's length"),
        ("data.path=a data.dataset=b", "both name the training data"),
        ("data.dataset=b data.eval_split=test data.eval_fraction=0.1", "both choose"),
        ("data.split=train", "give data.dataset="),
        ("data.eval_path={a/b:c}", "names a set a/b"),
        ("data.fields={prompt:[a]}", "data.fields="),
        ("train.batch_ramp=[100,4]", "pairs"),
        ("train.batch_ramp=[[100,0]]", "above 0"),
        ("train.batch_ramp=[[300,4],[100,8]]", "step 100 after step 300"),
        ("train.eval_at_start=true", "needs held-out data"),
        ("checkpoint.keep_best=true", "needs held-out data"),
        (f"checkpoint.keep_best=true checkpoint.enabled=false {SETS}", "nothing to keep"),
        ("optim.decay_fraction=0.5", "optim.lr_decay=wsd"),
        ("optim.decay_fraction=1.5 optim.lr_decay=wsd", "up to 1"),
        (f"run.objective=eval/math/loss {SETS}", "eval/web/loss, eval/code/loss or eval/loss"),
    ],
)
def test_keys_that_do_not_go_together_are_refused(overrides, told):
    with pytest.raises(InputError, match=told):
        compose(overrides.split())


def test_columns_and_named_sets_stay_text():
    data = compose(["data.fields={prompt:007}", "data.eval_path={y2024:2024}"]).data
    assert (data.fields, data.eval_path) == ({"prompt": "007"}, {"y2024": "2024"})


def test_a_mapping_of_columns_replaces_an_earlier_one_and_an_entry_joins_it():
    overrides = ["data.fields={text:a}", "data.fields={prompt:b}", "data.fields.completion=c"]
    assert compose(overrides).data.fields == {"prompt": "b", "completion": "c"}


def test_new_choices_displace_inherited_ones(tmp_path):
    first = compose(["data.path=a", SETS, "train.steps=5", "checkpoint.new_data=true"])
    (tmp_path / "resolved.yaml").write_text(stored.dump(first))
    config = compose(["data.dataset=b", "data.eval_path={c:d}", "train.tokens=99"], None, tmp_path)
    assert (config.data.path, config.data.eval_path) == (None, {"c": "d"})
    assert (config.train.steps, config.train.tokens) == (None, 99)
    assert not config.checkpoint.new_data


def test_an_evaluation_takes_the_model_and_data_but_not_the_layout():
    trained = compose(
        [
            "model=gpt2",
            "mesh=pp4_tp2_dp8",
            "hardware=h100",
            "launcher.nodes=8",
            "schedule=zb_v",
            "run.dir=run",
            "data.path=a",
            "data.eval_fraction=0.1",
            "checkpoint.keep_best=true",
            "train.seed=4",
        ]
    )
    config, usual = compose_evaluation([SETS], Presets(), trained, Path("/step-5")), compose([])
    assert (config.model, config.data.path, config.train.seed) == (trained.model, "a", 4)
    assert (config.data.eval_fraction, list(config.data.eval_path)) == (0, ["web", "code"])
    assert (config.checkpoint.init_from, config.checkpoint.enabled) == ("/step-5", False)
    assert (config.schedule.kind, config.train.global_batch_size) == ("auto", None)
    for section in ("mesh", "hardware", "launcher", "run"):
        assert getattr(config, section) == getattr(usual, section)
