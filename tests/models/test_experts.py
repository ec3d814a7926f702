"""What a mixture of experts logs and holds, and what cp and 4 bits save."""

import subprocess
import sys
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

from tests import cases
from tests.models.test_blocks import units
from tests.planning.plans import settled
from trainer.backends.custom.tracing import trace
from trainer.backends.tracing import Tracer
from trainer.data.sequences import IGNORED
from trainer.engine.memory import distinct_bytes
from trainer.errors import InputError
from trainer.models.blocks.block import Microbatch
from trainer.models.units import UnitSpec
from trainer.nn import quantized
from trainer.nn.gradients import lay_end_to_end

MOE = "model=tiny_moe model.layers=2 model.expert_mlp=24 mesh.pp=1"


@pytest.mark.parametrize(
    ("name", "total", "active"),
    [("mixtral_8x7b", 46.7, 12.9), ("qwen3_30b_a3b", 30.5, 3.35), ("qwen3_235b_a22b", 235.1, 22.2)],
)
def test_the_presets_have_their_published_sizes(name, total, active):
    from tests.planning.plans import composed
    from trainer.training.describe import describe

    model = describe(composed(f"model={name}"))
    assert sum(p.numel for p in model.params.values()) / 1e9 == pytest.approx(total, abs=0.05)
    assert model.active_params / 1e9 == pytest.approx(active, abs=0.05)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.experts=4", "does not apply to llama, which has no experts"),
        ("model.router_loss=0.1", "which has no experts"),
        ("model=tiny_moe model.experts_per_token=9", "is more than model.experts=8"),
        ("model=emulated model.compile=true", "does not apply to model=emulated"),
        ("lora.quantize=nf4", "add lora.rank=16"),
        ("model=emulated model.slow_steps=[5]", "not a first and a last step"),
    ],
)
def test_keys_that_do_not_go_together_are_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        settled(overrides)


def _one_step(world, overrides):
    from trainer.nn import grouped

    session = cases.session(world, overrides)
    with patch.object(grouped, "read_counts", wraps=grouped.read_counts) as reads:
        result = session.step(1, 0.0)
    weight = session.engine.store.weights["layers.0.mlp.down_proj.weight"]
    return result.router_loss, result.timings.totals.expert_rows, len(weight), reads.call_count


def test_a_rank_holds_its_own_experts_and_recomputing_counts_nothing_twice(pool):
    whole = pool(2).run(_one_step, f"{MOE} mesh.dp=2 mesh.ep=1")
    halves = pool(2).run(_one_step, f"{MOE} mesh.dp=2 mesh.ep=2 memory=recompute")
    assert [own[2] for own in (*whole, *halves)] == [8, 8, 4, 4]
    assert halves[0][0] == pytest.approx(whole[0][0], rel=1e-6) and 2 <= whole[0][0] < 8
    for layer in (0, 1):
        rows = halves[0][1][layer] + halves[1][1][layer]
        assert list(rows) == [a + b for a, b in zip(*(own[1][layer] for own in whole), strict=True)]
        assert sum(rows) == 2 * 12 * 16  # no token is dropped
    assert halves[0][3] == 2 * 3  # once for each layer and microbatch


def _layer_stash(world, overrides):
    from trainer.nn.chunk import Chunk

    session = cases.session(world, overrides)
    engine, saved = session.engine, []
    batch = session.batches(1, 0)[0].part(engine.layout.mesh.cp, engine.place.cp)
    modules, model = engine.module.chunks[0]._modules, engine._model
    layer = Chunk(model, engine.layout.recompute, modules, range(1, 3), engine.context.step)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda packed: packed):
        layer.forward(torch.randn(batch.tokens.numel(), model.hidden), batch)
    weights = list(engine.store.weights.values())
    size = Microbatch(2, 64, 4, cp=engine.layout.mesh.cp)
    stated = sum(unit.block.footprint(size, False).stash for unit in model.units[1:3])
    return distinct_bytes(saved + weights) - distinct_bytes(weights), stated


def test_a_layers_stash_falls_with_cp(pool):
    job = "mesh.pp=1 model.layers=1 model.hidden=128 model.heads=8 model.kv_heads=4 data.seq_len=64"
    found = {cp: pool(4).run(_layer_stash, f"{job} mesh.cp={cp}")[0] for cp in (1, 2, 4)}
    for cp, (measured, stated) in found.items():
        print(f"At cp {cp} the stash is {measured * cp / found[1][0]:.3f} times 1/cp.")
        assert measured * cp <= 1.15 * found[1][0] and 0.99 * stated <= measured <= stated


@pytest.mark.parametrize("shape", [(6, 128), (3, 5, 7)])
def test_four_bits_are_those_of_bitsandbytes_in_pieces_of_any_size(shape, monkeypatch):
    monkeypatch.setattr(quantized, "_QUANTIZED_BLOCKS", 1)
    monkeypatch.setattr(quantized, "_DEQUANTIZED_BLOCKS", 5)
    values, library = torch.randn(shape), quantized.bitsandbytes().functional
    weight = quantized.quantized_parameter(shape, (), values.device, values.dtype)
    quantized.assign(weight, values)
    padded = F.pad(values.flatten(), (0, -values.numel() % 64))
    whole = library.dequantize_4bit(*library.quantize_4bit(padded, blocksize=64, quant_type="nf4"))
    assert quantized.dense(weight).flatten().equal(whole.flatten()[: values.numel()])


def test_importing_bitsandbytes_cannot_reach_the_hubs_kernels(tmp_path):
    (tmp_path / "bitsandbytes.py").write_text("from kernels import get_kernel")
    script = (
        f"import sys; sys.path.insert(0, {str(tmp_path)!r})\n"
        "from trainer.nn.quantized import bitsandbytes\n"
        "try: bitsandbytes()\n"
        "except Exception as error: print(error, 'kernels' in sys.modules)"
    )
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert "import of kernels halted" in said and said.endswith("lora.quantize=none. False\n")


def test_a_custom_models_grouped_products_count_as_work():
    class Grouped(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.empty(4, 16, 32))

        def forward(self, x, batch):
            ends = torch.arange(2, 10, 2, dtype=torch.int32, device=x.device)
            return F.grouped_mm(x[0], self.weight, offs=ends)[None]

    with torch.device("meta"):
        assert trace(1, Grouped(), torch.empty(1, 8, 16), None).flops == 2 * 8 * 16 * 32


def test_padding_is_spread_over_the_experts():
    _, module, x, batch = list(units("model=tiny_moe"))[1]
    tokens = batch.tokens * (batch.positions < 4)
    padded = replace(batch, tokens=tokens, labels=tokens.where(batch.positions < 4, IGNORED))
    module(x[:1].expand_as(x), padded)  # all tokens are alike, and choose the same two experts
    rows, padding = dict(module.context.step.collect().sums)[module.name].tolist()
    assert sorted(rows) == [14] * 6 + [14 + 8] * 2
    assert padding == [14] * 8


@pytest.mark.parametrize("ep", [1, 2])
def test_the_plan_counts_the_operations_that_a_mixture_runs(ep):
    """On a GPU, these many small ones take as long as one of the experts' products."""
    calls = []

    def count(operation):
        func = operation.func
        calls.append(not (func.is_view or "empty" in func.__name__))

    _, (block, module, x, batch), _ = units("model=tiny_moe model.experts=2 mesh.pp=1")
    context = module.context
    context.step.router_scale = 1.0
    if ep > 1:  # without a group, a rank gets back what it sends
        context.ep.size = ep
        context.parameters.clear()
        module = type(module)(UnitSpec.of(module.name, block), context)
        lay_end_to_end(list(module.parameters()))
    with Tracer(count):
        y = module(x, batch)
        (y.sum() + context.step.collect().losses[0]).backward()
    stated = sum(kernel.calls for kernel in block.kernels(Microbatch(2, 32, 4, ep=ep)))
    # The plan takes the norm and SwiGLU as fused, which saves about 17 operations.
    assert stated == pytest.approx(sum(calls) - 17, abs=4)
