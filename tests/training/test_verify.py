"""`verify` must see planted faults, and nothing else."""

from contextlib import ExitStack
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers

from tests import cases
from trainer.config.compose import compose
from trainer.diagnosis.uneven import expert_load, expert_tokens
from trainer.nn import matmul
from trainer.training.preflight import preflight
from trainer.training.session import Session, shared_plan
from trainer.verify.run import compare

SIZES = {
    "vocab_size": 260,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.3,
}
LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LIBRARY = {
    "qwen3_5_text": LINEAR_ATTENTION,
    "qwen3_moe": EXPERTS,
    "qwen3_5_moe_text": LINEAR_ATTENTION | EXPERTS | {"shared_expert_intermediate_size": 16},
}
NATIVE = "model=tiny_moe model.layers=2 model.expert_mlp=24"
JOB = "mesh.pp=1 partition=analytic memory=none train.global_batch_size=2 train.micro_batch_size=1"


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    """`model_of(kind)` gives the overrides of a native family, or of a model of `transformers`."""
    root = tmp_path_factory.mktemp("models")

    def overrides(kind):
        if not kind.startswith("library/"):
            return f"{NATIVE} model.family={kind}"
        kind = kind.removeprefix("library/")
        if not (root / kind).exists():
            torch.manual_seed(0)
            config = transformers.AutoConfig.for_model(kind, **SIZES | LIBRARY[kind])
            transformers.AutoModelForCausalLM.from_config(config).save_pretrained(root / kind)
        return f"model.pretrained={root / kind} model.backend=transformers data.tokenizer=bytes"

    return overrides


def chats(folder, *answers):
    """Only in rows are chats padded."""
    path = folder / "chats.jsonl"
    path.write_text("".join(f'{{"prompt": "Why?", "completion": "{a}"}}\n' for a in answers))
    return f"data.path={path} data.document_mask=false model.router_loss=0.5"


def _planned(world, overrides):
    config, model = preflight(compose(f"{JOB} {overrides}".split()), world.size)
    return config, model, shared_plan(config, model, world).layout, world


def _differing(world, overrides, fault=None):
    """The quantities that differ in any step."""
    from trainer.engine.store import ParameterStore
    from trainer.nn.step import StepContext

    update = ParameterStore.step
    once = StepContext.cache_for_recompute

    def with_one_long_gradient(self, *args):
        self.fragments()[-1].gradient.mul_(1.001)
        update(self, *args)

    def with_one_wrong_expert(self, compute):
        result = once(self, compute)
        if isinstance(result, torch.Tensor) and result.dtype == torch.long:
            result[0, 1] = min({0, 1, 2} - set(result[0].tolist()))
        return result

    plants = {
        "long gradient": (ParameterStore, "step", with_one_long_gradient),
        "wrong expert": (StepContext, "cache_for_recompute", with_one_wrong_expert),
    }
    with ExitStack() as stack:
        if fault:
            stack.enter_context(patch.object(*plants[fault]))
        return {c.quantity for c in compare(*_planned(world, overrides)) if not c.matches}


def _faulty(world, fault, overrides):
    from trainer.engine import engine, store
    from trainer.engine import overrides as deepspeed

    train_batch, update = engine.Engine.train_batch, store.ParameterStore.step
    squared_norm = store.ParameterStore.squared_norm

    def without_a_microbatch(self, batches, *rest):
        dropped = replace(batches[-1], labels=batches[-1].labels * 0 - 100)
        return train_batch(self, [*batches[:-1], dropped], *rest)

    plants = {
        "dropped microbatch": (engine.Engine, "train_batch", without_a_microbatch),
        "no tied sum": (deepspeed.StagedModule, "get_tied_weights_and_groups", lambda self: []),
        "no tp sum": (store.ParameterStore, "_sum_copies", lambda self: None),
        "long norm": (store.ParameterStore, "squared_norm", lambda self: 1.2 * squared_norm(self)),
        "long update": (
            store.ParameterStore,
            "step",
            lambda s, lr, *a: update(s, lr * 1.1, *a),
        ),
    }
    with ExitStack() as stack:
        stack.enter_context(patch.object(*plants[fault]))
        return cases.checks(world, overrides)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("fault", "overrides", "quantity"),
    [
        ("dropped microbatch", "mesh.pp=2", "gradients"),
        ("no tied sum", "mesh.pp=2 model.tie_embeddings=true", "gradients"),
        ("no tp sum", "mesh.tp=2 mesh.pp=1", "gradients"),
        ("long norm", "mesh.pp=2", "grad_norm"),
        ("long update", "mesh.pp=2", "weights"),
    ],
)
def test_a_planted_fault_is_seen(pool, fault, overrides, quantity, precision):
    checks = pool(2).run(_faulty, fault, f"{overrides} train.precision={precision}")[0]
    assert [c.matches for c in checks if (c.step, c.quantity) == (1, quantity)] == [False]


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral", "library/qwen3_moe"])
def test_the_routing_of_tokens_is_judged_and_that_of_padding_is_not(pool, model_of, tmp_path, kind):
    run = f"{model_of(kind)} {chats(tmp_path, 'So.', 'The tide is out.')} data.seq_len=64"
    assert pool(1).run(_differing, run) == [set()]
    assert pool(1).run(_differing, run, "wrong expert") == [{"routing"}]


def _first_step(world, overrides):
    config, model, layout, _ = planned = _planned(world, overrides)
    step = Session(*planned).step(1, 0.0)
    ranks = world.all_gather(step.timings.totals)
    rows = np.sum([rank.expert_rows[1] for rank in ranks])
    busiest = max(max(rank.expert_rows[1]) for rank in ranks) / rows * model.experts
    load = expert_load(expert_tokens(ranks, layout.mesh))
    return (step.loss, step.router_loss, step.grad_norm), load, busiest


@pytest.mark.parametrize("kind", ["qwen3_moe", "library/qwen3_moe", "library/qwen3_5_moe_text"])
def test_padding_changes_no_loss_and_no_load_and_crowds_no_expert(pool, model_of, tmp_path, kind):
    run = f"{model_of(kind)} {chats(tmp_path, 'So.')} mesh.dp=2 mesh.ep=2"
    figures, load, _ = pool(2).run(_first_step, f"{run} data.seq_len=32")[0]
    padded_figures, padded_load, busiest = pool(2).run(_first_step, f"{run} data.seq_len=256")[0]
    assert padded_figures == pytest.approx(figures, rel=1e-4)
    assert padded_load == load
    assert busiest < 1.3


@pytest.mark.parametrize("options", ["", "lora.rank=2"])
def test_a_model_that_magnifies_rounding_matches_unless_it_is_wrong(pool, model_of, options):
    """A norm follows linear attention, whose output can be near zero."""
    run = f"{model_of('library/qwen3_5_text')} data.seq_len=64 {options}"
    assert pool(1).run(_differing, run) == [set()]
    assert "gradients" in pool(1).run(_differing, run, "long gradient")[0]


@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_a_large_vocabulary_with_one_likely_token_matches(pool, tmp_path, backend):
    """As in a trained model, the other tokens' probabilities are each below fp32's last bit."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("llama", **SIZES | {"vocab_size": 50_000})
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 1000
        model.lm_head.weight.mul_(0.1)
        model.lm_head.weight[0, 0] = 3.1
    model.save_pretrained(tmp_path)
    run = f"model.pretrained={tmp_path} model.backend={backend} data.tokenizer=bytes"
    assert pool(1).run(_differing, f"{run} data.seq_len=16") == [set()]


def _differing_on_onednn(world, overrides, wrong_by):
    def product(*args):
        return onednn(*args) * (1 + wrong_by)

    onednn = matmul._onednn
    with (
        patch.object(matmul, "amd_generation", lambda: "Zen 5"),
        patch.object(matmul, "_onednn", product),
    ):
        return _differing(world, overrides)


def test_huge_activations_match_on_onednn_and_a_wrong_product_does_not(pool, tmp_path):
    """After the first neuron's term, a running sum loses those of all the others."""
    torch.manual_seed(0)
    sizes = {"intermediate_size": 1024, "num_hidden_layers": 1, "initializer_range": 0.1}
    config = transformers.AutoConfig.for_model("llama", **SIZES | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    mlp = model.model.layers[0].mlp
    with torch.no_grad():
        mlp.gate_proj.weight[1:] = mlp.gate_proj.weight[0].mul_(10)
        mlp.up_proj.weight[1:] = mlp.up_proj.weight[0].mul_(10)
        mlp.down_proj.weight[:, 1:] = 2.9e-8 * mlp.down_proj.weight[:, :1].abs()
        model.lm_head.weight.normal_()
    model.save_pretrained(tmp_path)
    run = f"model.pretrained={tmp_path} data.tokenizer=bytes data.seq_len=128"
    assert pool(1).run(_differing_on_onednn, run, 0) == [set()]
    assert pool(1).run(_differing_on_onednn, run, 1e-3) != [set()]


def _squared_norm(world, values):
    store = Session(*_planned(world, "model.layers=1 model.hidden=128 data.seq_len=8")).engine.store
    gradients = [part.gradient for part in store.fragments()]
    for gradient in gradients:
        gradient.fill_(values[1])
        gradient[:64] = values[0]
    return store.squared_norm().item(), torch.cat(gradients).double().square().sum().item()


def test_the_gradients_norm_counts_small_values_beside_large_ones(pool):
    found, wanted = pool(1).run(_squared_norm, (1.0, 2e-4))[0]
    assert found == pytest.approx(wanted, rel=2e-6)
