"""Muon finds each map of a model of `transformers`, however the library stores it."""

import pytest
import torch

from tests.transformers_backend import tiny
from trainer.backends.transformers.matrices import matrices_in
from trainer.backends.transformers.skeleton import config_of, layers_of, model_class
from trainer.config.compose import compose
from trainer.training.preflight import preflight

HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "v_head_dim": 4, "first_k_dense_replace": 1}
FALCON = {"new_decoder_architecture": True, "num_attention_heads": 4, "num_kv_heads": 2}
ATTENTION = "self_attention.query_key_value", "self_attention.dense"


@pytest.mark.parametrize(
    ("kind", "settings", "fused", "after"),
    [
        ("gpt2", {}, "attn.c_attn", "attn.c_proj"),
        ("gpt_bigcode", {}, "attn.c_attn", "attn.c_proj"),
        ("gpt_neox", {}, "attention.query_key_value", "attention.dense"),
        ("bloom", {}, *ATTENTION),
        ("falcon", {"num_kv_heads": 2}, *ATTENTION),
        ("falcon", FALCON, *ATTENTION),
        ("phi3", HEADS | {"pad_token_id": 0}, "self_attn.qkv_proj", "self_attn.o_proj"),
        ("deepseek_v3", LATENT, "self_attn.kv_b_proj", "self_attn.o_proj"),
    ],
)
def test_the_last_fused_map_is_exactly_the_values(kind, settings, fused, after):
    config = config_of(tiny.small_settings(kind, vocab_size=16, **settings))
    config.num_hidden_layers = 1
    model = model_class({"model_type": kind})._from_config(config, attn_implementation="eager")
    layers = layers_of(model)
    found = matrices_in(layers, f"0.{fused}.weight")
    assert len(found.sizes) == (2 if kind == "deepseek_v3" else 3)
    weight = layers.get_parameter(f"0.{fused}.weight")
    layers.get_submodule(f"0.{after}").register_forward_pre_hook(lambda _, x: attended.append(*x))
    outputs = torch.arange(weight.shape[found.dim])
    is_value = outputs % sum(found.sizes) >= sum(found.sizes[:-1])
    attended = []
    with torch.no_grad():
        for filled in (is_value, ~is_value):
            weight.zero_().index_fill_(found.dim, outputs[filled], 1.0).mul_(
                torch.rand_like(weight)
            )
            model.eval()(torch.arange(1, 5)[None], use_cache=False)
    assert attended[0].all() and not attended[1].any()


def _checks(world, overrides):
    from trainer.training.session import shared_plan
    from trainer.verify.run import compare

    config, model = preflight(compose(overrides), world.size)
    return model.params, compare(config, model, shared_plan(config, model, world).layout, world)


def test_transposed_and_interleaved_experts_under_ep(pool, published, tmp_path):
    data = [each for each in tiny.documents(tmp_path) if each.startswith("data.")]
    job = "optim=muon mesh.pp=1 mesh.dp=2 mesh.ep=2 partition=analytic train.global_batch_size=2"
    overrides = [f"model.pretrained={published('gpt_oss')}", *job.split(), *data]
    params, checks = pool(2).run(_checks, overrides)[0]
    assert checks[-1].quantity == "muon" and all(check.matches for check in checks)
    maps = {name.split(".", 3)[-1]: p.matrices for name, p in params.items() if p.matrices}
    attention = {f"self_attn.{name}_proj.weight" for name in "qkvo"}
    assert maps.keys() == attention | {"mlp.experts.gate_up_proj", "mlp.experts.down_proj"}
    gate_up = maps["mlp.experts.gate_up_proj"]
    assert (gate_up.sizes, gate_up.dim) == ((1, 1), -1)
