"""A base in 4 bits under the library's modules."""

import pytest
import torch

from tests import cases
from tests.transformers_backend import tiny
from tests.transformers_backend.test_experts import described
from tests.transformers_backend.test_training import _checks
from trainer.nn import quantized
from trainer.nn.batch import Batch
from trainer.nn.unit import lone_context, unit_class

NF4 = ["lora.rank=2", "lora.quantize=nf4"]


def test_verify_matches_where_a_weight_is_used_outside_a_linear_map(pool, published, tmp_path):
    run = [f"model.pretrained={published('gpt2')}", *tiny.documents(tmp_path), "mesh.pp=2", *NF4]
    cases.assert_matches(pool(2), [*run, "partition=analytic"], _checks)


def test_linear_maps_and_experts_are_quantized_and_planned_without_bitsandbytes(
    published, monkeypatch, tmp_path
):
    monkeypatch.setenv("STAGEWISE_CACHE", str(tmp_path))
    monkeypatch.setattr(quantized, "bitsandbytes", None)
    model = described(published("mixtral"), *NF4)
    names = {p.name.removeprefix("model.layers.0.") for p in model.units[1].params if p.quantized}
    attention = {f"self_attn.{letter}_proj.weight" for letter in "qkvo"}
    assert names == attention | {"mlp.experts.gate_up_proj", "mlp.experts.down_proj"}
    assert not any(table.quantized for table in model.tables)
    assert model.units[1].block.work == described(published("mixtral"), NF4[0]).units[1].block.work


@pytest.mark.parametrize("kind", ["gpt2", "mixtral"])
def test_no_dequantized_weight_outlives_its_product(published, monkeypatch, kind):
    from torch.multiprocessing.reductions import StorageWeakRef

    from trainer.backends.transformers import quantized as library
    from trainer.nn import linear

    written = []

    def dense(weight):
        values = quantized.dense(weight)
        written.extend([StorageWeakRef(values.untyped_storage())] * (values is not weight))
        return values

    for module in (library, linear):
        monkeypatch.setattr(module, "dense", dense)
    model, tokens = described(published(kind), *NF4), torch.arange(20)[None]
    spec, x = model.units[1], torch.randn(20, model.hidden, requires_grad=True)
    unit = unit_class(spec)(spec, lone_context(torch.float32, 20))
    y = unit(x, Batch(tokens, tokens, tokens, dropout_seed=(0, 0)))
    assert y.requires_grad and y.isfinite().all()
    assert len(written) == sum(p.quantized for p in spec.params) > 0
    assert all(storage.expired() for storage in written)
