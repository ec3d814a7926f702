"""Under `model.compile`, fused kernels stand in for just those modules that compute the same."""

import json
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.data.tree_records import write_records
from tests.transformers_backend import tiny
from trainer.backends.transformers.fusion.find import fusion_of
from trainer.backends.transformers.fusion.kernels import kernel
from trainer.config.compose import compose
from trainer.errors import InputError
from trainer.models.blocks.block import Microbatch
from trainer.nn import fused
from trainer.training import compiling
from trainer.training.preflight import preflight
from trainer.training.session import shared_plan
from trainer.verify.run import compare


class Norm(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(16, dtype=torch.bfloat16))
        self.dropout = 0.5
        self.tiny = 1e-6
        self.formula = formula

    def forward(self, x):
        return self.formula(self, x)


def scale(norm, x):
    return (x.square().mean(-1, True) + norm.tiny).rsqrt()


NORMS = {
    "plain": (lambda m, x: x * scale(m, x) * m.weight, 0.0),
    "centred gain": (lambda m, x: x * scale(m, x) * (1 + m.weight), 1.0),
    "LayerNorm": (lambda m, x: F.layer_norm(x, (16,), m.weight, None, m.tiny), None),
    "eps outside": (lambda m, x: x / (x.square().mean(-1, True).sqrt() + m.tiny) * m.weight, None),
    "other gradient": (lambda m, x: x * scale(m, x).detach() * m.weight, None),
    "clamped": (lambda m, x: x.clamp(-1e3, 1e3) * scale(m, x) * m.weight, None),
    "dropout": (lambda m, x: F.dropout(x * scale(m, x) * m.weight, m.dropout, m.training), None),
    "result in fp32": (lambda m, x: (x * scale(m, x) * m.weight).float(), None),
}


@pytest.mark.parametrize("name", NORMS)
def test_only_an_rms_norm_gets_its_kernel(name):
    formula, offset = NORMS[name]
    found = fusion_of(Norm(formula), torch.bfloat16, True)
    assert (found and (found.eps, found.offset)) == (None if offset is None else (1e-6, offset))


class Gate(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(4, 8), nn.Linear(4, 8), nn.Linear(8, 4)
        self.formula = formula

    def forward(self, x):
        return self.c(self.formula(self, x))


GATES = {
    "silu": lambda m, x: m.a(x) * F.silu(m.b(x)),
    "gelu": lambda m, x: F.gelu(m.b(x)) * m.a(x),
    "gelu_tanh": lambda m, x: F.gelu(m.b(x), approximate="tanh") * m.a(x),
    "relu": lambda m, x: F.relu(m.b(x)) * m.a(x),
    "clamped": lambda m, x: F.silu(m.b(x).clamp(max=1e9)) * m.a(x),
    "added": lambda m, x: F.silu(m.b(x)) + m.a(x),
    "by mode": lambda m, x: (F.silu if m.training else F.gelu)(m.b(x)) * m.a(x),
    "by value": lambda m, x: F.silu(m.b(x)) * m.a(x) if x.sum() else x,
}


@pytest.mark.parametrize("name", GATES)
def test_only_a_plain_gate_gets_its_kernel(name):
    module = Gate(GATES[name])
    found = fusion_of(module, torch.float32, False)
    if name not in ("silu", "gelu", "gelu_tanh"):
        assert found is None
        return
    assert (found.function, found.maps) == (name, ("b", "a", "c"))
    x = torch.randn(5, 4, requires_grad=True)
    with patch.object(fused, "build", lambda function: function):
        results = module(x), module.c(kernel(found, module.b(x), module.a(x)))
        torch.testing.assert_close(*([y, *torch.autograd.grad(y.sum(), x)] for y in results))


def test_a_norms_result_lies_in_memory_as_the_librarys_does():
    module = Norm(NORMS["plain"][0]).float()
    x = torch.randn(2, 3, 5, 32)[..., :16].permute(1, 2, 0, 3)
    with patch.object(fused, "build", lambda function: function):
        y = kernel(fusion_of(module, torch.float32, True), x, module.weight)
    torch.testing.assert_close(y, module(x), check_stride=True)


def _job(source, folder, options):
    run = [f"model.pretrained={source}", *tiny.documents(folder), "partition=analytic"]
    return [*run, "mesh.pp=1", "model.compile=true", *options.split()]


def _differing(world, overrides):
    config, model = preflight(compose(overrides), world.size)
    checks = compare(config, model, shared_plan(config, model, world).layout, world)
    assert world.rank or len(checks) >= 12
    return [check for check in checks if not check.matches]


def _uncompiled(world, overrides):
    """The fused functions run as they are written. Also return those that the engine calls."""
    called = set()

    def build(function):
        called.add(function.__name__)
        return function

    with patch.object(fused, "build", build), patch.object(compiling, "_probes", lambda *_: ()):
        return _differing(world, overrides), called


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gemma3_text", "schedule=zb_v train.micro_batch_size=2"),
        ("qwen3_5_text", "schedule=zb_h1 memory=recompute train.precision=bf16 lora.rank=4"),
        ("deepseek_v3", "schedule=1f1b"),
    ],
)
def test_fused_layers_match_the_library(pool, published, tmp_path, kind, options):
    job = _job(published(kind), tmp_path, f"mesh.pp=2 {options}")
    differing, kernels = pool(2).run(_uncompiled, job)[0]
    assert not differing
    assert kernels == {"rms_norm", "rms_norm_backward", "gated", "gated_backward"}


def _compiled(world, rows, trees):
    built = torch._dynamo.utils.counters["stats"]
    torch._dynamo.reset()
    before = built["unique_graphs"]
    compiling.settle(*preflight(compose(rows), 1), world)
    probed = built["unique_graphs"]
    differing = _differing(world, rows) + _differing(world, trees)
    return differing, probed - before, built["unique_graphs"] - probed


@pytest.mark.compiler
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_probe_builds_all_that_any_length_needs(pool, published, tmp_path, device):
    rows = _job(published("gemma3_text"), tmp_path, "lora.rank=4")
    rows += ["train.precision=bf16"] * (device == "cuda")
    trees = [each for each in rows if not each.startswith("data.")]
    trees += [f"data.path={write_records(tmp_path)}", "data.seq_len=64"]
    ((differing, probed, later),) = pool(1, device).run(_compiled, rows, trees)
    assert not differing and probed == 4 and later == 0


def test_a_wrong_kernel_is_found_before_training(published, tmp_path):
    def build(function):
        return (lambda gate, up, _: gate * up) if function.__name__ == "gated" else function

    job = preflight(compose(_job(published("gemma3_text"), tmp_path, "")), 1)
    with patch.object(fused, "build", build), pytest.raises(InputError, match="mlp differs"):
        compiling.settle(*job, torch.device("cpu"))


def test_the_plan_knows_the_rows_of_each_kernel_and_what_they_spare(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(tiny.small_settings("gemma3_text")))
    job = _job(tmp_path, tmp_path, "train.precision=bf16")
    block = preflight(compose(job), 1)[1].units[1].block
    rows = {fusion.path: fusion.rows for fusion in block.fusions}
    assert len(rows) == 7 and (rows["mlp"], rows["self_attn.q_norm"]) == (1, 2)
    eager = Microbatch(1, tiny.SEQ_LEN, 2, cuda=True)
    sizes = eager, replace(eager, compiled=True)
    stashes = [block.footprint(size, False).stash for size in sizes]
    moved = [sum(k.moved_bytes * k.calls for k in block.kernels(size)) for size in sizes]
    assert 0 < stashes[1] < 0.7 * stashes[0] and 0 < moved[1] < 0.7 * moved[0]
