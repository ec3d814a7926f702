"""Under bf16, a model keeps in fp32 what `transformers` keeps so."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests import cases
from tests.checkpoint.references import tensors_in
from tests.transformers_backend import tiny
from tests.transformers_backend.test_training import _checks
from trainer.config.compose import compose
from trainer.config.mesh import Mesh
from trainer.export.command import export
from trainer.planning.memory.state import ModelState
from trainer.training.preflight import preflight

BF16 = ["train.precision=bf16", "partition=analytic", "hardware=cpu", "model.dropout=0"]
UNLIKE = {
    "glm4_moe": "",  # a router's weight, and its bias as a buffer
    "ernie4_5_moe": "lora.rank=2",  # the bias as a frozen parameter
    "afmoe": "",  # the bias alone
    "deepseek_v2": "",  # the router's weight alone
    "flint": "",  # attention's sinks
    "hunyuan_v1_moe": "",  # a router that its module creates in fp32
    "hy_v4": "lora.rank=2 lora.quantize=nf4",  # a linear map, several streams, and the head
    "ergo": "",  # the embedding, norms and the hidden state
    "mamba": "",  # the hidden state alone
    "gpt_oss": "",  # norms that would be in fp32 only beside fp16
    "apertus": "",  # stored buffers that are rounded
    "gemma3_text": "",  # two sets of RoPE's frequencies, and a scale that is rounded
}
# Its later layers would take their indexer's choice from earlier ones.
HY_V4 = dict.fromkeys(["indexer_types", "layer_types", "mlp_layer_types"])


def _job(source, folder, options=""):
    return [f"model.pretrained={source}", *tiny.documents(folder), *BF16, *options.split()]


def _in_bf16(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)


def _in_fp32(module):
    tensors = (*module.named_parameters(), *module.named_buffers())
    return {name: tensor for name, tensor in tensors if tensor.dtype == torch.float32}


def _session(world, overrides):
    from trainer.training.session import Session, shared_plan

    config, model = preflight(compose(overrides), world.size)
    return Session(config, model, shared_plan(config, model, world).layout, world), model


def _after_a_step(world, overrides):
    """What the modules hold in fp32, the layers' input types, and the bytes beyond the plan."""
    from trainer.engine.memory import distinct_bytes

    session, model = _session(world, overrides)
    engine = session.engine
    split = next(unit.split for unit in engine.module.modules() if hasattr(unit, "split"))
    inputs = {}
    run_layer = split.layer

    def layer(index, hidden, *others):
        inputs[index] = hidden.dtype
        return run_layer(index, hidden, *others)

    split.layer = layer
    assert not session.step(1, 0.0).skipped
    state = ModelState(session.config, model, Mesh.of(session.config.mesh))
    excess_bytes = distinct_bytes(engine.store.tensors()) - sum(state.device_bytes(state.whole))
    held = {name: tensor.tolist() for name, tensor in _in_fp32(split.module).items()}
    return held, list(inputs.values()), excess_bytes


@pytest.mark.parametrize("kind", UNLIKE)
def test_the_types_are_those_of_from_pretrained(pool, published, tmp_path, kind):
    source = published(kind, **HY_V4 | {"num_hidden_layers": 2} if kind == "hy_v4" else {})
    job = _job(source, tmp_path, f"mesh=single {UNLIKE[kind]}")
    ((held, inputs, excess_bytes),) = pool(1).run(_after_a_step, job)
    reference = _in_bf16(source)
    assert held == {name: tensor.tolist() for name, tensor in _in_fp32(reference).items()}
    wanted = []
    for layer in tiny.layers_of(reference):
        layer.register_forward_pre_hook(lambda layer, args: wanted.append(args[0].dtype))
    reference(torch.ones(1, 4, dtype=torch.long), use_cache=False)
    assert inputs == wanted
    assert abs(excess_bytes) <= 64 or "nf4" in UNLIKE[kind]  # a bucket is padded to an even length


def _with_biases(source, folder, offset):
    """The biases are multiples of 1/256. With 7 added, fp32 holds them exactly and bf16 cannot."""
    shutil.copytree(source, folder)
    tensors = load_file(folder / "model.safetensors")
    generator = torch.Generator().manual_seed(0)
    biases = [tensor for name, tensor in tensors.items() if "e_score_correction_bias" in name]
    assert biases
    for bias in biases:
        bias.copy_(torch.randint(-8, 8, bias.shape, generator=generator) / 256 + offset)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("glm4_moe", ""),
        ("ernie4_5_moe", "lora.rank=2 lora.quantize=nf4"),
        ("minimax_m2", "memory=recompute"),  # whose biases the library itself would round
    ],
)
def test_adding_7_to_all_routing_biases_changes_no_loss(train, published, tmp_path, kind, options):
    rows = []
    for offset in (0, 7):
        source = _with_biases(published(kind), tmp_path / f"source{offset}", offset)
        job = _job(source, tmp_path, f"mesh=single data.eval_fraction=0.2 {options}")
        train(tmp_path / f"run{offset}", *job, "train.steps=2")
        lines = (tmp_path / f"run{offset}/metrics.jsonl").read_text().splitlines()
        logged = (item for line in lines for item in json.loads(line).items())
        rows.append([item for item in logged if item[0] in ("train/loss", "eval/loss")])
    assert rows[0] == rows[1] and "eval/loss" in dict(rows[0])


def test_weights_in_fp32_are_offloaded_resumed_and_exported_unrounded(train, tmp_path):
    source = tiny.save_tiny(tiny.small_settings("glm4_moe"), tmp_path / "source", torch.bfloat16)
    job = _job(source, tmp_path, "optim=adamw optim.lr=1e-3 train.micro_batch_size=1")
    whole = train(tmp_path / "whole", *job, "mesh.pp=2", "train.steps=3")
    train(tmp_path / "run", *job, "mesh.pp=2", "memory.offload=optimizer", "train.steps=2")
    resumed = train(tmp_path / "run", *job, "mesh.pp=1", "mesh.dp=2", "mesh.ep=1", "train.steps=3")
    assert resumed == pytest.approx(whole, abs=1e-5)
    export(tmp_path / "run", tmp_path / "out")
    tensors = tensors_in(tmp_path / "out")
    routers = {name: tensor for name, tensor in tensors.items() if name.endswith(".gate.weight")}
    assert routers and not any(t.equal(t.bfloat16().float()) for t in routers.values())
    assert {tensors[name].dtype for name in tensors.keys() - routers} == {torch.bfloat16}
    loaded = _in_fp32(_in_bf16(tmp_path / "out"))
    assert all(loaded[name].equal(tensor) for name, tensor in routers.items())


def test_verify_matches_across_stages(pool, published, tmp_path):
    job = _job(published("ergo"), tmp_path, "mesh.pp=2 schedule=zb_h1")
    cases.assert_matches(pool(2), job, _checks)


def _losses_around_a_recut(world, overrides):
    from trainer.engine.engine import Engine
    from trainer.engine.moving import Parked

    session, model = _session(world, [*overrides, "partition.cuts=[1]"])
    other, _ = _session(world, [*overrides, "partition.cuts=[2]"])
    session.step(1, 0.5)
    parked = Parked(session.engine, model, in_memory=True)
    other.engine = Engine(other.config, model, other.layout, world, None)
    parked.restore(other.engine)
    return session.step(2, 0.5).loss, other.step(2, 0.5).loss


def _profiled_units(world, overrides):
    import numpy as np

    from trainer.training.profiler import measure

    config, model = preflight(compose(overrides), world.size)
    profile = measure(config, model, [1], {1: np.arange(tiny.SEQ_LEN)}, world.device)[1]
    return profile.units.keys() == model.blocks.keys()


def test_a_model_with_a_hidden_state_in_fp32_is_profiled_and_cut_again(pool, published, tmp_path):
    job = _job(published("ergo"), tmp_path)
    assert pool(1).run(_profiled_units, [*job, "mesh=single"]) == [True]
    staged = [*job, "mesh.pp=2", "schedule=1f1b", "partition=manual", "train.micro_batch_size=1"]
    stayed, moved = pool(2).run(_losses_around_a_recut, staged)[0]
    assert stayed == moved
