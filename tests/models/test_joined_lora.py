"""Under LoRA and `model.compile`, the projections of one input share their products."""

from collections import Counter
from unittest.mock import patch

import pytest
import torch

from tests import cases
from trainer.models.blocks.block import Microbatch
from trainer.nn import fused
from trainer.nn.batch import Batch
from trainer.nn.linear import Linear
from trainer.training import compiling

JOB = "mesh.pp=1 model.layers=1 model.kv_heads=2 model.compile=true lora.rank=4"


def _products(world, overrides, trains):
    """How many matrices a layer's forward multiplies by in the engine, and in the plan."""
    from trainer.engine.engine import Engine

    calls = Counter()

    def counted(name):
        method = getattr(Linear, name)
        return patch.object(Linear, name, lambda *args: (calls.update([name]), method(*args))[1])

    with patch.object(fused, "build", lambda function: function):
        config, model, plan = cases.planned(world, overrides)
        engine = Engine(config, model, plan.layout, world, trains=trains)
        tokens = torch.arange(16)[None]
        with counted("forward"), counted("add_output"):
            for unit in engine.module.modules():
                if getattr(unit, "name", "").startswith("layers."):
                    unit(torch.ones(16, 32), Batch(tokens, tokens, tokens, dropout_seed=(0, 0)))
    size = Microbatch(1, 16, 4, compiled=True)
    kernels = [kernel for unit in model.units[1:3] for kernel in unit.block.kernels(size)]
    return calls.total(), sum(k.phase == "F" and k.flops > 0 and not k.flash for k in kernels)


@pytest.mark.parametrize(
    ("options", "bases", "firsts", "seconds"),
    [
        ("lora.targets=all-linear model.family=qwen2", 4, 4, 7),
        ("lora.targets=all-linear model.family=qwen3", 6, 4, 7),
        ("lora.targets=all-linear lora.dropout=0.1", 4, 7, 7),
        ("lora.targets=all-linear lora.quantize=nf4", 7, 4, 7),
        ("lora.targets=[q_proj,v_proj]", 4, 1, 2),
    ],
)
def test_a_layer_runs_the_few_products_that_the_plan_prices(pool, options, bases, firsts, seconds):
    expected = bases + firsts + seconds
    assert pool(1).run(_products, f"{JOB} {options}", True) == [(expected, expected)]


def test_a_pass_that_trains_nothing_joins_the_same_products(pool):
    """The reference pass must round as the steps do."""
    assert pool(1).run(_products, f"{JOB} lora.targets=all-linear", False) == [(15, 15)]


def test_a_large_alpha_does_not_fail_the_check_of_the_kernels():
    sizes = "model.hidden=256 data.seq_len=128 train.precision=bf16"
    job = cases.resolve(f"{JOB} {sizes} lora.alpha=64", 1)
    with patch.object(fused, "build", lambda function: function):
        assert compiling.settle(*job, torch.device("cpu")).model.compile
