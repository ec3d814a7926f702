"""`lora.dropout` against both oracles, and `lora.targets=all-linear`."""

import pytest
import torch

from tests import cases
from tests.reference import jobs
from trainer.config.compose import compose
from trainer.errors import InputError
from trainer.nn.batch import Batch
from trainer.nn.unit import lone_context, unit_class
from trainer.training.describe import describe

LORA = "lora.rank=2 lora.dropout=0.3"
LIBRARY = "model.backend=transformers"


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (4, "mesh.pp=2 mesh.tp=2 schedule=zb_h1 memory=selective"),
        (2, "mesh.pp=1 mesh.tp=2 mesh.sequence_parallel=false model.family=gpt2"),
        (2, "mesh.pp=1 mesh.cp=2 memory=recompute lora.targets=[k_proj,o_proj,down_proj]"),
    ],
)
def test_rows_get_the_oracles_masks_on_any_mesh(pool, ranks, options):
    cases.assert_matches(pool(ranks), f"{LORA} {options}")


@pytest.mark.parametrize(
    ("kind", "data", "options"),
    [
        ("llama", jobs.chats, "mesh.tp=2 train.micro_batch_tokens=16"),
        ("llama", jobs.chats, f"{LIBRARY} mesh.pp=2 memory=recompute train.micro_batch_tokens=16"),
        ("gpt2", jobs.text, f"{LIBRARY} mesh.dp=2"),  # it is called for each document
    ],
)
def test_documents_get_them_too(pool, tmp_path, monkeypatch, kind, data, options):
    monkeypatch.chdir(tmp_path)
    source = jobs.save_model(tmp_path / "model", kind)
    config = jobs.settled(f"model.pretrained={source} {data()} {LORA} {options}")
    assert not describe(config).can_share
    checks = pool(2).run(jobs.verified, config)[0]
    assert [check for check in checks if not check.matches] == []


def test_only_the_adapters_input_is_dropped_and_only_in_training():
    def outputs(rate, second, seeds):
        model = describe(compose(["lora.rank=2", f"lora.dropout={rate}", "model.layers=1"]))
        context = lone_context(torch.float32, 8)
        torch.manual_seed(0)
        context.source = lambda p, _: torch.randn(p.shape) * (second if "_b" in p.name else 0.1)
        unit = unit_class(model.units[2])(model.units[2], context)
        x = torch.randn(8, model.hidden)
        tokens = torch.arange(8)[None]
        return [unit(x, Batch(tokens, tokens, tokens, dropout_seed=seed)) for seed in seeds]

    evaluated, first, second = outputs(0.3, 0.1, [None, (0, 1), (0, 2)])
    assert evaluated.equal(*outputs(0, 0.1, [(0, 1)]))
    assert not first.allclose(evaluated)
    assert not first.allclose(second)
    torch.testing.assert_close(*outputs(0.3, 0.0, [None, (0, 1)]))


def test_all_linear_is_every_projection():
    job = ["model=mixtral_8x7b", "lora.rank=2"]
    assert describe(compose([*job, "lora.targets=all-linear"])) == describe(compose(job))


def test_dropout_on_experts_is_refused_with_targets_that_work():
    job = ["model=mixtral_8x7b", *LORA.split()]
    with pytest.raises(InputError, match="adapters of experts") as refusal:
        describe(compose(job))
    assert describe(compose([*job, str(refusal.value).split()[-1][:-1]])).has_lora_dropout
