"""What follows from the choice of a loss before any rank starts."""

import math
from pathlib import Path

import pytest

from tests.losses import jobs
from tests.losses.jobs import OWN, TINY
from trainer.config import stored
from trainer.config.compose import compose
from trainer.data.prepare import open_data
from trainer.data.tree.step import lay_out
from trainer.errors import InputError
from trainer.launch.sweeps.input_files import InputFiles
from trainer.losses.registry import loss_of
from trainer.planning.costs.workload import Workload
from trainer.training.health import Health
from trainer.training.preflight import plan_ahead

TRAINED = "model.pretrained=a/b"


def composed(overrides, earlier=None):
    if earlier:
        Path("resolved.yaml").write_text(stored.dump(composed(earlier)))
    return compose(overrides.split(), earlier=earlier and Path("resolved.yaml"))


@pytest.mark.parametrize(
    ("overrides", "earlier", "lr", "decay", "dropout"),
    [
        (f"{TRAINED} loss=dpo", None, 1e-6, "cosine", 0),
        (f"{TRAINED} loss=simpo lora.rank=8", None, 1e-5, "cosine", 0),
        (f"{TRAINED} loss=reward model.dropout=0.1", None, 1e-5, "cosine", 0.1),
        (f"{TRAINED} loss=grpo", None, 1e-6, "constant", 0),
        (f"{TRAINED} loss=grpo optim.lr=0.1 optim.min_lr=0.01", None, 0.1, "cosine", 0),
        (f"{TRAINED} loss.teacher=c/d", None, 2e-5, "cosine", None),
        ("model=llama3_8b checkpoint.init_from=a loss=dpo", None, 1e-6, "cosine", 0),
        ("model=tiny loss=dpo", None, 1e-6, "cosine", 0),  # it may resume trained weights
        ("loss=grpo", f"{TRAINED} optim.lr=1e-4", 1e-6, "constant", 0),
        ("loss=grpo", f"{TRAINED} optim.min_lr=2e-6", 1e-6, "constant", 0),
        ("loss=dpo checkpoint.init_from=a", "model=tiny model.dropout=0.1", 1e-6, "cosine", 0),
        ("loss=dpo optim.lr=0.1", TRAINED, 0.1, "cosine", 0),
        ("loss=cross_entropy", f"{TRAINED} loss=grpo", 2e-5, "cosine", None),
        ("loss.beta=0.3", f"{TRAINED} loss=dpo optim.lr=0.1", 0.1, "cosine", 0),
    ],
)
def test_the_defaults_suit_the_loss(overrides, earlier, lr, decay, dropout):
    config = composed(overrides, earlier)
    assert (config.optim.lr, config.optim.lr_decay, config.model.dropout) == (lr, decay, dropout)


def test_adapters_keep_the_dropout_of_fine_tuning_only_if_it_is_given_again():
    tuned = f"{TRAINED} lora.rank=8 lora.dropout=0.05"
    assert composed("loss=dpo", tuned).lora.dropout == 0
    assert composed("loss=dpo lora.dropout=0.05", tuned).lora.dropout == 0.05
    assert composed("loss.teacher=c/d", tuned).lora.dropout == 0.05


@pytest.mark.parametrize(
    ("earlier", "setting"),
    [
        ("loss=dpo", "loss.margin=1"),
        ("loss=simpo", "loss.sft_weight=1"),
        ("loss=reward", "loss.beta=0.2"),
        ("loss.teacher=c/d", "loss.z_weight=0.1"),
    ],
)
def test_a_setting_of_another_loss_does_not_replace_an_inherited_one(earlier, setting):
    with pytest.raises(InputError, match=f"{setting} does not apply to loss="):
        composed(setting, earlier)
    assert composed("loss._target_=my.loss", earlier).loss.kind == "custom"


@pytest.mark.parametrize(
    ("overrides", "told"),
    [
        ("loss=custom", "give loss._target_=MODULE.FUNCTION"),
        ("loss._target_=os.system", "loss._target_=os.system is in Python's standard library"),
        (f"{OWN}.absent", "own.absent cannot be imported"),
        (f"{OWN}.simpo loss.args={{beta:1}}", r"with the loss.args \[beta\]: .*'margin'"),
        ("loss=grpo loss.clip=[0.1,0.2,0.3]", r"Use 'loss.clip=\[0.2,0.2\]'"),
    ],
)
def test_a_loss_that_cannot_work_is_refused(overrides, told):
    with pytest.raises(InputError, match=told):
        jobs.settled(f"{TINY} {overrides}")


@pytest.mark.parametrize("loss", ["loss=dpo", "loss.teacher=c/d"])
def test_rows_without_a_document_mask_are_refused_also_by_plan(loss):
    with pytest.raises(InputError, match="with data.document_mask=false documents lie in rows"):
        plan_ahead(composed(f"{TINY} {loss} data.document_mask=false"))


def test_pairs_that_cannot_share_get_no_advice_on_turns():
    job = f"{TINY} {jobs.COMMON} loss=simpo data.path={jobs.pairs()} model.dropout=0.1"
    (warning,) = plan_ahead(composed(job))[0].warnings
    assert "cannot share prefixes" in warning and "data.turns" not in warning


def test_a_stored_custom_loss_is_announced_or_refused_before_it_is_imported(capsys):
    composed("", "loss._target_=not_there.loss")
    assert "imports and calls loss._target_=not_there.loss" in capsys.readouterr().err
    with pytest.raises(InputError, match="loss._target_=os.system .* is not called"):
        composed("", "loss._target_=os.system")


def test_a_sweep_notices_an_edited_loss():
    def mark(source):
        Path("my_loss.py").write_text(source)
        return InputFiles.of(composed("loss._target_=my_loss.f"), Path("sweep")).mark()

    assert mark("f = 1") != mark("f = 22")


@pytest.mark.parametrize(
    ("loss", "values", "diverged"),
    [
        ("loss=reward", [0.69, 3.0], False),  # a hard batch
        ("loss=reward", [0.69, 9.0], True),
        (f"{OWN}.mean_loss", [0.0, 1e6], False),
        (f"{OWN}.mean_loss", [0.0, math.inf], True),
    ],
)
def test_divergence_follows_the_loss(loss, values, diverged):
    health = Health(vocab=256, sound_step=-1, loss=loss_of(composed(loss).loss))
    for step, value in enumerate(values, 1):
        health.observe(step, value, 1.0)
    assert health.diverged == diverged


def planned(overrides):
    config = composed(f"{jobs.COMMON} {TINY} hardware=cpu mesh.pp=1 {overrides}")
    return config, *plan_ahead(config)


@pytest.mark.parametrize("sharing", ["true", "false"])
def test_the_plan_has_room_for_a_whole_pair(sharing):
    answers = {"chosen": "a" * 40, "rejected": "b" * 40}
    jobs.write("pairs.jsonl", ({"prompt": f"{n}" * 20, **answers} for n in range(8)))
    job = f"data.max_len=99 train.micro_batch_tokens=32 schedule.share_prefixes={sharing}"
    config, plan, model = planned(f"loss=simpo data.path=pairs.jsonl {job}")
    step = lay_out(open_data(config, 256)[0].read_examples(0, 4), plan.layout.batching, 1)
    assert 80 <= step.tokens.max() <= Workload.of_plan(config, model, plan).fullest.tokens


@pytest.mark.parametrize(("lora", "is_dearer"), [(0, True), (2, False)])
def test_the_plan_prices_the_second_pass_of_a_trained_head(lora, is_dearer):
    def head_s(loss):
        plan = planned(f"{loss} lora.rank={lora} schedule.microbatches=1")[1]
        return plan.unit_costs[-1].whole_s

    data = f"data.path={jobs.rollouts(count=4, rewards=[[0, 1]])}"
    assert (head_s(f"{OWN}.mean_loss {data}") > head_s(f"loss=grpo {data}")) == is_dearer


@pytest.mark.parametrize("loss", ["dpo", "reward", "grpo"])
def test_a_loss_is_planned_before_there_is_data(loss):
    assert planned(f"loss={loss}")[1].layout.batching
