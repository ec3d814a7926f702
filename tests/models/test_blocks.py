"""What each block states, against what its module does."""

import pytest
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from tests.planning.plans import settled
from trainer.backends.build import rank_context
from trainer.engine.memory import distinct_bytes
from trainer.models.blocks.block import Microbatch
from trainer.models.family import family_names
from trainer.nn import matmul
from trainer.nn.batch import Batch
from trainer.nn.gradients import attach_accumulator
from trainer.nn.unit import unit_class
from trainer.parallel.stopwatch import Stopwatch
from trainer.parallel.tensor import TensorParallel

CPU = torch.device("cpu")
SIZE = Microbatch(sequences=2, seq_len=32, value_bytes=4)
MODELS = [
    *(f"model.family={name}" for name in family_names()),
    "model.kv_heads=2 model.dropout=0.1",
    "lora.rank=4",
    "lora.rank=4 lora.targets=[v_proj,down_proj] lora.also_train=[head]",
    "lora.rank=4 model.family=gpt2",
]


def units(overrides, selective=False):
    """Each unit after the embedding, with its module, an input and a batch."""
    config, model = settled(f"model.layers=1 model.hidden=64 data.seq_len=32 {overrides}")
    context = rank_context(config, model, (), TensorParallel(Stopwatch(CPU)), CPU)
    modules = [unit_class(spec)(spec, context, selective) for spec in model.units]
    for param in context.parameters.values():
        if param.requires_grad:
            attach_accumulator(param, torch.zeros_like(param))
    tokens = torch.arange(32).repeat(2, 1)
    for spec, module in zip(model.units[1:], modules[1:], strict=True):
        x = torch.randn(SIZE.tokens, 64, requires_grad=True)
        yield spec.block, module, x, Batch(tokens, tokens, tokens, dropout_seed=(0, 0))


@pytest.mark.parametrize("overrides", MODELS)
def test_the_flops_of_each_pass_are_those_stated(overrides, monkeypatch):
    monkeypatch.setattr(matmul, "amd_generation", lambda: None)  # oneDNN is not counted

    def addmm_(total, a, b, **kwargs):
        return 2 * a[0] * a[1] * b[1]

    for block, module, x, batch in units(f"{overrides} model.attention=unfused"):
        step, counted = module.context.step, {}
        counter = FlopCounterMode(display=False, custom_mapping={torch.ops.aten.addmm_: addmm_})
        with counter:
            y = module(x, batch)
        counted["F"], y = counter.get_total_flops(), next(iter(step.collect().losses), y)
        with counter, step.deferring() as jobs:
            y.backward(torch.ones_like(y))
        counted["I"] = counter.get_total_flops()
        with counter, torch.no_grad():
            for job in jobs:
                job()
        counted["W"] = counter.get_total_flops()
        in_forward = block.kind == "head"
        kernels = [k._replace(phase="F") if in_forward else k for k in block.kernels(SIZE)]
        assert counted == {
            p: sum(k.flops * k.calls for k in kernels if k.phase == p) for p in "FIW"
        }
        if not block.stream.frozen and block.kind != "head":
            assert counted["F"] == block.flops(SIZE.seq_len) * SIZE.tokens


@pytest.mark.parametrize("selective", [False, True])
@pytest.mark.parametrize("overrides", MODELS)
def test_the_stash_is_the_one_stated(overrides, selective):
    for block, module, x, batch in units(overrides, selective):
        saved, weights = [x], list(module.parameters())
        module.context.step.router_scale = 1.0
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda packed: packed):
            module(x, batch)
        routing = tree_leaves(module.context.step.collect().kept)
        saved += [each for each in routing if torch.is_tensor(each) and each.dtype == torch.int64]
        stated = block.footprint(SIZE, selective).stash
        # The statement allows every norm the two statistics of a LayerNorm.
        spare = stated - (distinct_bytes(saved + weights) - distinct_bytes(weights))
        assert 0 <= spare <= 4 * SIZE.tokens, block.kind


def test_blocks_that_cost_differently_have_different_keys():
    def keys(overrides):
        return [unit.cost_key for unit in settled(f"model.layers=2 {overrides}")[1].units]

    full, windowed = (
        keys("model.family=mistral"),
        keys("model.family=mistral model.sliding_window=8"),
    )
    assert full[1:3] == full[3:5]
    assert [a == b for a, b in zip(full, windowed, strict=True)] == [
        True,
        False,
        True,
        False,
        True,
        True,
    ]
