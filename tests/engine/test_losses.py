"""A loss that is defined here alone matches plain PyTorch on any layout and backend."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from tests import cases
from tests.data.tree_records import write_records
from tests.transformers_backend import tiny
from trainer.config.compose import compose
from trainer.config.schema import LossConfig
from trainer.errors import InputError
from trainer.losses.cross_entropy import CrossEntropy
from trainer.losses.loss import Loss
from trainer.losses.registry import LOSSES
from trainer.nn.batch import microbatches
from trainer.training.describe import describe
from trainer.training.preflight import preflight
from trainer.training.session import Session, shared_plan
from trainer.verify.losses import PLAIN_LOSSES, PlainLoss
from trainer.verify.run import compare, plain_model


class Damped(Loss):
    """The mean over documents of log(1 - their summed log-probability)."""

    weight_depends_on = "example"
    metric_names = ("logprob",)

    def sum(self, logprobs, targets):
        return (-targets.document_sums(logprobs)).log1p().sum()

    def divisor(self, targets):
        return targets.document_sums(targets.supervised.long()).count_nonzero()

    def metrics(self, logprobs, targets):
        return {"logprob": logprobs.sum()}


def documents(values, batch):
    starts = (batch.positions.flatten() == 0).nonzero().flatten().tolist()
    return values.flatten().tensor_split(starts[1:])


def plain_damped(logprobs, batch):
    return torch.stack([torch.log(1 - each.sum()) for each in documents(logprobs, batch)])


def trained_documents(batch):
    return sum(bool((labels >= 0).any()) for labels in documents(batch.labels, batch))


class Squared(CrossEntropy):
    weight_depends_on = "token"

    def sum(self, logprobs, targets):
        return logprobs.square().sum()


PLAIN = {
    "damped": PlainLoss(plain_damped, trained_documents),
    "squared": PLAIN_LOSSES["cross_entropy"]._replace(terms=lambda logprobs, _: logprobs**2),
}
registered = patch.dict(LOSSES, damped=Damped, squared=Squared)
registered_twins = patch.dict(PLAIN_LOSSES, PLAIN)


def _planned(world, overrides):
    loss, *overrides = overrides
    config = compose(overrides)
    config, model = preflight(replace(config, loss=replace(config.loss, kind=loss)), world.size)
    return config, model, shared_plan(config, model, world).layout, world


@registered
@registered_twins
def _checks(world, overrides):
    return compare(*_planned(world, overrides))


def native(loss, folder, options):
    *packed, _backend = tiny.documents(folder)
    return [loss, *cases.SMALL.split(), *packed, "model.layers=2", *options.split()]


@pytest.mark.parametrize(
    "options",
    [
        "mesh.sequence_parallel=true schedule=zb_v model.tie_embeddings=true model.vocab=259",
        "mesh.sequence_parallel=false train.micro_batch_size=2 train.precision=bf16",
    ],
)
def test_a_weight_for_each_document_on_pp_tp_dp(pool, tmp_path, options):
    mesh = "mesh.pp=2 mesh.tp=2 mesh.dp=2"
    cases.assert_matches(pool(8), native("damped", tmp_path, f"{mesh} {options}"), _checks)


@pytest.mark.parametrize(
    ("loss", "options"),
    [
        ("damped", "mesh.cp=2 train.micro_batch_size=2"),
        ("damped", "mesh.tp=2 mesh.sequence_parallel=true lora.rank=2"),
        ("damped", "mesh.dp=2 model=tiny_moe model.router_loss=0.5"),
        ("squared", "mesh.tp=2"),
    ],
)
def test_other_axes_frozen_tables_routers_and_token_weights(pool, tmp_path, loss, options):
    cases.assert_matches(pool(2), native(loss, tmp_path, f"mesh.pp=1 {options}"), _checks)


@pytest.mark.parametrize(
    ("loss", "options"),
    [
        ("damped", "mesh.cp=2"),
        ("damped", "mesh.tp=2 lora.rank=2"),
        ("squared", "mesh.cp=2"),
    ],
)
def test_a_shared_token_counts_in_each_document_that_trains_it(pool, tmp_path, loss, options):
    data = f"data.path={write_records(tmp_path)} data.max_len=48 schedule.microbatches=2"
    job = f"{cases.SMALL} model.layers=1 mesh.pp=1 {data} train.global_batch_size=12 {options}"
    cases.assert_matches(pool(2), [loss, *job.split()], _checks)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    settings = tiny.small_settings("gemma", num_hidden_layers=2)
    return tiny.save_tiny(settings, tmp_path_factory.mktemp("gemma"))


@pytest.mark.parametrize(("loss", "rank"), [("damped", 0), ("damped", 2), ("squared", 0)])
def test_through_transformers(pool, gemma, tmp_path, loss, rank):
    model = [f"model.pretrained={gemma}", f"lora.rank={rank}", *tiny.documents(tmp_path)]
    layout = "mesh.pp=2 schedule=zb_h1 partition=analytic train.micro_batch_size=2"
    cases.assert_matches(pool(2), [loss, *model, *layout.split()], _checks)


@pytest.mark.parametrize(
    "options",
    ["mesh.tp=2 model.vocab=259", "mesh.cp=2 train.precision=bf16 lora.rank=2", "library"],
)
def test_the_z_loss_joins_the_gradient_and_is_reported_apart(pool, gemma, tmp_path, options):
    job = native("cross_entropy", tmp_path, f"mesh.pp=1 {options}")
    if options == "library":
        job = [job[0], f"model.pretrained={gemma}", "partition=analytic", *tiny.documents(tmp_path)]
    found = pool(2).run(_checks, [*job, "loss.z_weight=0.3"])[0]
    assert "z_loss" in {check.quantity for check in found}
    assert not [check for check in found if not check.matches]


@registered
@registered_twins
def _evaluated(world, overrides):
    config, model, layout, _ = _planned(world, overrides)
    session = Session(config, model, layout, world)
    oracle, fresh = plain_model(config, model)
    weights = {name: fresh(spec, spec.shard()) for name, spec in model.params.items()}
    (batch,) = microbatches(session.data.read(0, tiny.BATCH), tiny.BATCH, world.device)
    count = trained_documents(batch)
    loss, divisor = session.engine.eval_batch(session.batches(1, 0))
    assert divisor == count > 2 * tiny.BATCH
    assert loss == pytest.approx(oracle.losses(weights, batch).sum().item())
    logprob = oracle.forward(weights, batch)[::2].sum().item() / count
    assert session.step(1, 0.0).metrics == pytest.approx({"logprob": logprob})


@pytest.mark.parametrize("axis", ["pp", "tp", "cp"])
def test_evaluation_and_metrics_count_each_document_once(pool, tmp_path, axis):
    pool(2).run(_evaluated, native("damped", tmp_path, f"mesh.pp=1 mesh.{axis}=2"))


@pytest.mark.parametrize("model", ["model=emulated", "model._target_=tests.users_models.awkward"])
def test_a_model_with_its_own_loss_refuses_another(model):
    with pytest.raises(InputError, match="loss=damped does not apply .* computes its own loss"):
        describe(replace(compose([model]), loss=LossConfig("damped")))
