"""Each loss matches its plain twin on any layout and backend."""

import pytest

from tests import cases
from tests.transformers_backend import tiny
from trainer.config.compose import compose
from trainer.errors import InputError
from trainer.training.describe import describe
from trainer.training.preflight import preflight
from trainer.training.session import shared_plan
from trainer.verify.run import compare


def _checks(world, overrides):
    config, model = preflight(compose(overrides), world.size)
    return compare(config, model, shared_plan(config, model, world).layout, world)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    settings = tiny.small_settings("gemma", num_hidden_layers=2)
    return tiny.save_tiny(settings, tmp_path_factory.mktemp("gemma"))


@pytest.mark.parametrize(
    "options",
    ["mesh.tp=2 model.vocab=259", "mesh.cp=2 train.precision=bf16 lora.rank=2", "library"],
)
def test_the_z_loss_joins_the_gradient_and_is_reported_apart(pool, gemma, tmp_path, options):
    *packed, backend = tiny.documents(tmp_path)
    job = [*cases.SMALL.split(), *packed, "model.layers=2", "mesh.pp=1", *options.split()]
    if options == "library":
        job = [f"model.pretrained={gemma}", "partition=analytic", *packed, backend]
    found = pool(2).run(_checks, [*job, "loss.z_weight=0.3"])[0]
    assert "z_loss" in {check.quantity for check in found}
    assert not [check for check in found if not check.matches]


@pytest.mark.parametrize("model", ["model=emulated", "model._target_=tests.users_models.awkward"])
def test_a_model_with_its_own_loss_refuses_another(model):
    with pytest.raises(InputError, match="loss=dpo does not apply .* computes its own loss"):
        describe(compose([model, "loss=dpo"]))
