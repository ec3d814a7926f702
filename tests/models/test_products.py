"""Matrix products on either of torch's CPU back ends."""

from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from tests import cases
from tests.engine import test_memory
from trainer.nn import matmul
from trainer.nn.grouped import GroupedLinear, Groups
from trainer.parallel.stopwatch import Stopwatch

WIDE = "model.layers=1 model.hidden=256 model.vocab=1000 data.seq_len=128 schedule.microbatches=2"


@pytest.mark.parametrize(
    ("vendor", "family", "instructions", "small", "usual", "wide"),
    [
        ("AuthenticAMD", 26, "AVX512", "FIW", "FIW", "FIW"),
        ("AuthenticAMD", 25, "AVX512", "", "FI", "FI"),
        ("AuthenticAMD", 25, "AVX2", "", "", "F"),
        ("GenuineIntel", 6, "AVX512", "", "", ""),
    ],
)
def test_the_rule_reads_the_processor(vendor, family, instructions, small, usual, wide):
    info = f"vendor_id\t: {vendor}\ncpu family\t: {family}\nmodel\t\t: 17\n"
    with (
        patch.object(Path, "read_text", return_value=info),
        patch.object(torch.backends.cpu, "get_cpu_capability", return_value=instructions),
        patch.object(torch.backends.mkl, "is_available", return_value=True),
        patch.object(matmul, "amd_generation", matmul.amd_generation.__wrapped__),
    ):
        x = torch.empty(256, 256)
        for outputs, chosen in [(64, small), (704, usual), (16384, wide)]:
            assert "".join(p for p in "FIW" if matmul.uses_onednn(x, outputs, p)) == chosen


@pytest.mark.parametrize("generation", ["Zen 4", "Zen 5"])
def test_logits_are_laid_out_so_that_onednn_need_not_copy_their_gradient(generation, monkeypatch):
    monkeypatch.setattr(matmul, "amd_generation", lambda: generation)
    assert matmul.logits_product(torch.ones(64, 64), torch.ones(8192, 64)).is_contiguous()
    assert matmul.logits_product(torch.ones(64, 64), torch.ones(256, 64)).T.is_contiguous()


def test_small_thin_and_bf16_products_stay_with_the_default():
    with patch.object(matmul, "amd_generation", lambda: "Zen 5"):
        assert not matmul.uses_onednn(torch.empty(64, 64), 64, "F")
        assert not matmul.uses_onednn(torch.empty(4096, 4096), 16, "F")
        assert not matmul.uses_onednn(torch.empty(256, 256, dtype=torch.bfloat16), 704, "F")
        chosen = [matmul.uses_onednn(torch.empty(128, 128), 128, product) for product in "FIW"]
        assert chosen == [True, True, False]


@pytest.mark.parametrize(
    ("generation", "rows", "width", "calls"),
    [("Zen 5", 4, 512, 1), ("Zen 5", 0, 512, 0), ("Zen 5", 4, 256, 0), ("Zen 4", 4, 512, 0)],
)
def test_few_rows_read_a_large_matrix_through_onednn_on_zen_5(generation, rows, width, calls):
    x = torch.ones(rows, width)
    with (
        patch.object(matmul, "amd_generation", lambda: generation),
        patch.object(matmul, "_onednn", wraps=matmul._onednn) as onednn,
    ):
        assert torch.equal(matmul.forward_product(x, torch.ones(width, width)), x * width)
    assert onednn.call_count == calls


@pytest.mark.parametrize("onednn", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_experts_rows_are_padded_to_few_shapes_for_onednn_alone(dtype, onednn, monkeypatch):
    monkeypatch.setattr(matmul, "amd_generation", lambda: "Zen 5" if onednn else "older")
    monkeypatch.setattr(matmul, "bf16_uses_onednn", lambda: onednn)
    sizes, width = [0, *range(65, 129, 5)], 256
    generator = torch.Generator().manual_seed(0)
    # Small integers make every sum exact, in whichever order it is taken.
    weight, x, grad = (
        torch.randint(-1, 2, (*shape, width), generator=generator).to(dtype)
        for shape in [(len(sizes), width), [sum(sizes)], [sum(sizes)]]
    )
    linear = GroupedLinear(Groups(torch.tensor(sizes), Stopwatch(x.device)), weight)
    total = torch.zeros(weight.shape)
    with torch.profiler.profile(record_shapes=True) as profile:
        results = linear.forward(x), linear.input_gradient(grad, None)
        linear.add_product(total, grad, x)
    calls = [e for e in profile.events() if e.name in ("aten::mm", "mkldnn::_linear_pointwise")]
    edges = {edge for call in calls for edge in call.input_shapes[0]} - {width}
    assert edges == ({80, 96, 112, 128} if onednn else set(sizes[1:]))
    runs = (each.float().split(sizes) for each in (x, grad, *results))
    for matrix, own, rows, error, y, back in zip(weight.float(), total, *runs, strict=True):
        assert torch.equal(y, rows @ matrix.T) and torch.equal(back, error @ matrix)
        assert torch.equal(own, error.T @ rows)


def _on_onednn(world, function, overrides):
    onednn, calls = matmul._onednn, []
    with (
        patch.object(matmul, "amd_generation", lambda: "Zen 5"),
        patch.object(matmul, "_onednn", lambda *args: calls.append(1) or onednn(*args)),
    ):
        result = function(world, overrides)
    assert calls
    return result


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ("mesh.pp=2 schedule=zb_h1", 12),
        ("mesh.pp=1 mesh.tp=2 model.family=gpt2", 12),
        ("model=tiny_moe model.experts=4 model.expert_mlp=256 mesh.pp=1 mesh.dp=2 mesh.ep=2", 18),
    ],
)
def test_onednn_gives_the_mathematics_of_one_process(pool, options, count):
    checks = pool(2).run(_on_onednn, cases.checks, f"{WIDE} {options}")[0]
    assert len(checks) == count and all(check.matches for check in checks)


def _resumes_with_the_same_bits(world, overrides):
    def state(session):
        return [v for part in session.engine.store.fragments() for v in part.values.values()]

    first, second = cases.session(world, overrides), cases.session(world, overrides)
    first.step(1, 0.01)
    torch._foreach_copy_(state(second), state(first))
    second.engine.store.updates = first.engine.store.updates
    second.engine.store.refresh_weights()
    losses = {session.step(2, 0.01).loss for session in (first, second)}
    return len(losses) == 1 and all(map(torch.equal, state(first), state(second)))


def test_a_new_engine_goes_on_with_the_same_bits_on_onednn(pool):
    assert pool(2).run(_on_onednn, _resumes_with_the_same_bits, f"{WIDE} mesh.pp=2") == [True] * 2


@pytest.mark.parametrize(
    "case",
    ["schedule=zb_v model.mlp=512", "schedule=zb_v model.tie_embeddings=true", "schedule=1f1b"],
)
def test_the_plans_memory_holds_on_onednn(pool, case):
    options = f"{test_memory.SHAPE} mesh.pp=2 model.vocab=8192 {case}"
    ranks = pool(2).run(_on_onednn, test_memory._bytes, options)
    assert [rank["peak"] / rank["planned"] for rank in ranks] == pytest.approx([1, 1], abs=0.1)
