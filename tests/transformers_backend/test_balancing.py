"""Routing biases move once a step, by the load of the global batch's real tokens."""

import json
import math
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers

from benchmarks.learning.balancing import MODELS
from tests.checkpoint.references import tensors_in
from tests.data.trees import random_sequences
from tests.transformers_backend import tiny
from tests.transformers_backend.test_experts import described
from tests.transformers_backend.test_training import _checks
from trainer.backends.backend import backend_of
from trainer.backends.transformers.routers import find_biases
from trainer.backends.transformers.skeleton import skeleton
from trainer.checkpoint.changes import stored_config
from trainer.checkpoint.folder import offered
from trainer.config.compose import compose
from trainer.data.prepare import open_data
from trainer.engine.engine import Engine
from trainer.engine.moving import Parked
from trainer.errors import InputError
from trainer.export.command import export
from trainer.models.balancing import bias_rate, routing_biases
from trainer.nn import routing
from trainer.training.describe import describe
from trainer.training.preflight import preflight
from trainer.training.session import Session, shared_plan

RATE = 0.03  # large enough to change the next step's choices
BIAS = "e_score_correction_bias"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A DeepSeek-V3 in bf16, whose tokens choose 2 of 8 experts, within the better of 2 groups."""
    settings = MODELS["deepseek"] | {"n_group": 2, "vocab_size": 100, "eos_token_id": 3}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**settings, initializer_range=0.08)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for bias in _biases(model.state_dict()).values():
        bias.normal_(0, 0.05)
    model.bfloat16().save_pretrained(folder := tmp_path_factory.mktemp("deepseek"))
    return folder


def _job(source, folder, options=""):
    job = [f"model.pretrained={source}", *tiny.documents(folder), "partition=analytic"]
    return [*job, f"model.router_bias_rate={RATE}", *options.split()]


def _biases(tensors):
    return {name: tensor for name, tensor in tensors.items() if name.endswith(BIAS)}


def _balanced_by_transformers(source, run, steps):
    """The weights stay as they are, as under optim.lr=0."""
    model = tiny.load(source)
    data = open_data(stored_config(offered(run)[0].manifest.config), 2**16)[0]
    routers = [module for module in model.modules() if hasattr(module, BIAS)]
    choices = {router: [] for router in routers}
    for router in routers:
        router.register_forward_hook(lambda own, _, result: choices[own].append(result[-1]))
    for step in steps:
        with torch.no_grad():
            tiny.summed_loss(model, data.read(step * tiny.BATCH, tiny.BATCH))
        for router, made in choices.items():
            bias = getattr(router, BIAS)
            load = torch.cat(made).flatten().bincount(minlength=len(bias)).float()
            bias += RATE * torch.sign(load.mean() - load)
            made.clear()
    return _biases(model.state_dict())


def test_biases_follow_the_load_through_resumes_on_other_meshes(train, source, tmp_path):
    run = tmp_path / "run"
    job = _job(source, tmp_path, "optim.lr=0 mesh.pp=1")
    train(run, *job, "model.router_bias_rate=0", "train.steps=1")
    assert not _biases(offered(run)[0].manifest.pieces)
    others = "train.noise_scale_every=1 train.micro_batch_size=1 memory=recompute"
    others += f" data.eval_path={tmp_path / 'tokens.npy'} train.eval_every=1 train.eval_batches=1"
    mesh = "mesh.dp=2 mesh.ep=2"
    train(run, *job, *f"{others} {mesh} train.steps=2".split())
    train(run, *job, "mesh.pp=2", "train.steps=3")
    train(run, *job, "model.router_bias_rate=0", "train.steps=4")
    later = tmp_path / "later"
    train(later, *job, "model.router_bias_rate=0", "train.steps=1", f"checkpoint.init_from={run}")
    export(later, tmp_path / "out")
    found = _biases(tiny.load(tmp_path / "out").state_dict())
    wanted = _balanced_by_transformers(source, run, steps=(1, 2))
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-7)
    assert not any(
        map(torch.equal, found.values(), _biases(tiny.load(source).state_dict()).values())
    )


def test_in_bf16_the_export_keeps_steps_that_bf16_would_round_away(train, source, tmp_path):
    options = "mesh.pp=1 train.precision=bf16 model.router_bias_rate=1e-5 train.steps=1"
    train(tmp_path / "run", *_job(source, tmp_path, options))
    export(tmp_path / "run", tmp_path / "out")
    found = _biases(tensors_in(tmp_path / "out"))
    moves = [found[name] - bias.float() for name, bias in _biases(tensors_in(source)).items()]
    assert torch.cat(moves).abs().max() == pytest.approx(1e-5, rel=0.01)


def _after_skipping_and_cutting_again(world, overrides):
    config, model = preflight(compose(overrides), world.size)
    layout = shared_plan(config, model, world).layout
    session = Session(config, model, layout, world)

    def biases():
        own = _biases(session.engine.store.weights)
        return {
            name: bias.tolist() for each in world.all_gather(own) for name, bias in each.items()
        }

    states = [biases()]
    with patch.object(session.engine.store, "squared_norm", return_value=math.inf):
        assert session.step(1, 0.0).skipped
    states.append(biases())
    session.step(2, 0.0)
    states.append(biases())
    parked = Parked(session.engine, model, in_memory=True)
    moved = replace(layout, bounds=(0, len(model.units) - 1, len(model.units)))
    assert moved != layout
    session.engine = Engine(config, model, moved, world, weights=None)
    parked.restore(session.engine)
    states.append(biases())
    session.step(3, 0.0)
    return [*states, biases()]


def test_a_skipped_step_and_a_recut_leave_the_biases_as_they_are(pool, source, tmp_path):
    job = _job(source, tmp_path, "mesh.pp=2 schedule=1f1b partition=uniform")
    first, skipped, stepped, cut, last = pool(2).run(_after_skipping_and_cutting_again, job)[0]
    assert first == skipped != stepped == cut != last


def _differing(world, overrides, fault):
    """The planted fault counts every token once, be it shared or only rounding."""

    def once(context, batch):
        return torch.zeros_like(batch.tokens[0]), torch.ones_like(batch.tokens[0])

    with patch.object(routing, "_own_ranges", once if fault else routing._own_ranges):
        found = _checks(world, overrides)
    return {c.quantity for c in found}, {c.quantity for c in found if not c.matches}


@pytest.mark.parametrize(
    ("ranks", "options", "fault"),
    [(2, "mesh.dp=2 mesh.ep=2 train.micro_batch_tokens=64", False), (1, "", True)],
)
def test_verify_counts_a_shared_token_in_each_of_its_documents(
    pool, source, tmp_path, ranks, options, fault
):
    path = tmp_path / "trees.jsonl"
    examples = (example for some in random_sequences(0, 6) for example in some)
    with path.open("w") as file:
        for tokens, trained in (each for example in examples for each in example.documents()):
            labels = np.where(trained, tokens, -100)
            print(json.dumps({"input_ids": tokens.tolist(), "labels": labels.tolist()}), file=file)
    job = (
        f"model.pretrained={source} model.router_bias_rate={RATE} mesh.pp=1 "
        f"data.path={path} data.seq_len=64 data.shuffle=false train.global_batch_size=2 "
        f"partition=analytic train.precision=fp32 {options}"
    )
    checked, differing = pool(ranks).run(_differing, job.split(), fault)[0]
    assert "biases" in checked and differing == ({"biases"} if fault else set())


def test_a_bias_is_found_by_what_it_does_and_not_by_its_name(source):
    settings = json.loads((source / "config.json").read_text())
    router = type(skeleton(settings, "eager").model.layers[-1].mlp.gate)
    build = router.__init__

    def with_decoys(self, config):
        build(self, config)
        for name in ("offsets", "gains", "expert_bias"):
            self.register_buffer(name, torch.ones(len(self.weight)))

    def route(self, x):
        logits = x.flatten(0, -2) @ self.weight.T
        choices = (logits.sigmoid() * self.gains + self.offsets).topk(2).indices
        return logits, logits.gather(1, choices) + self.expert_bias[choices], choices

    with patch.multiple(router, __init__=with_decoys, forward=route):
        assert find_biases(skeleton(settings, "eager")) == ("mlp.gate.offsets",)


def _from_config(source, *overrides):
    config = compose([f"model.config={source}", "data.seq_len=20", *overrides])
    model = describe(config)
    return model, bias_rate(config, model)


def test_a_mixture_from_a_config_is_balanced_or_refused(source, published, tmp_path):
    model, rate = _from_config(source)
    assert routing_biases(model) and rate == 0.001 and model.router_loss is None
    model, _ = _from_config(source, "model.router_bias_rate=0")
    assert "nothing evens out" in model.notices[-1]
    assert _from_config(published("deepseek_v2"))[0].router_loss == 0.01
    assert described(published("deepseek_v2")).router_loss is None
    assert described(published("deepseek_v2"), "model.router_loss=0.1").router_loss == 0.1

    settings = json.loads((published("mixtral") / "config.json").read_text())
    settings |= {"output_router_logits": True, "router_aux_loss_coef": 0.0}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    assert _from_config(tmp_path)[0].router_loss == 0.01
    config = compose([f"model.config={tmp_path}", "model.router_loss=0"])
    model = describe(config)
    assert model.architecture and "nothing evens out" in backend_of(model).notices(config)[-1]

    with pytest.raises(InputError, match="cannot even out.*model.router_loss=0"):
        _from_config(published("llama4_text"))
    assert _from_config(published("llama4_text"), "model.router_loss=0")[0].router_loss is None


def test_a_rate_that_cannot_apply_is_refused(source, published):
    with pytest.raises(InputError, match="an adapter cannot hold routing biases"):
        described(source, "model.router_bias_rate=0.01", "lora.rank=2")
    with pytest.raises(InputError, match="stores no routing biases. Use model.router_loss"):
        described(published("mixtral"), "model.router_bias_rate=0.01", "model.backend=native")
