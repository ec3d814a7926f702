"""Experts, cp, 4 bits and offloading keep the mathematics of one process, alone and together."""

from unittest.mock import patch

import pytest

from tests import cases
from tests.cases import assert_matches
from trainer.schedule.registry import NAMES

PRECISIONS = ("fp32", "bf16")
MOE = "model=tiny_moe model.layers=2 model.expert_mlp=24 model.router_loss=0.5"
EIGHT = "mesh.pp=2 mesh.tp=2 mesh.dp=2 schedule.microbatches=2"
MEMORY = ("none", "selective", "recompute")


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    """Short documents of many lengths, several to a row."""
    path = tmp_path_factory.mktemp("texts") / "texts.jsonl"
    path.write_text("".join(f'{{"text": "{"a" * (n % 5 + 1)}{n**2}"}}\n' for n in range(200)))
    return f"data.path={path}"


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    """The same as chats, which leave padding in their rows."""
    path = tmp_path_factory.mktemp("chats") / "chats.jsonl"
    rows = (f'{{"prompt": "{"a" * (n % 5 + 1)}", "completion": "{n**2}"}}\n' for n in range(200))
    path.write_text("".join(rows))
    return f"data.path={path} data.document_mask=false"


@pytest.mark.parametrize("row", range(len(NAMES)))
def test_experts_under_every_schedule(pool, row):
    """`python -m benchmarks.experts verify` runs each schedule with every ep and precision."""
    ep = (1, 2, 4)[row % 3]
    options = f"memory={MEMORY[row // 2 % 3]} train.precision={PRECISIONS[row % 2]}"
    assert_matches(pool(8), f"{MOE} {EIGHT} mesh.ep={ep} schedule={NAMES[row]} {options}")


def one_sided(world, overrides):
    """Every token chooses experts 0 and 1, since a large first feature decides its scores."""
    from trainer.nn import weights

    unbiased = weights.random_weights

    def biased(model, seed):
        def draw(param, shard):
            values = unbiased(model, seed)(param, shard)
            if param.name == "embedding.weight":
                values[:, 0] = 1
            elif param.name.endswith("gate.weight"):
                values[:2, 0] = 1
            return values

        return draw

    with patch.object(weights, "random_weights", biased):
        rows = cases.session(world, overrides).step(1, 0.0).timings.totals.expert_rows
        assert rows and all(any(own) == (world.rank % 4 == 0) for own in rows.values())
        return cases.checks(world, overrides)


@pytest.mark.parametrize("options", ["schedule=zb_v", "memory=recompute train.precision=bf16"])
def test_ranks_that_get_no_token(pool, options):
    assert_matches(pool(8), f"{MOE} {EIGHT} mesh.ep=4 {options}", one_sided)


@pytest.mark.parametrize(
    "options",
    [
        "mesh.pp=1 mesh.dp=4 mesh.ep=2 memory.zero=0 model.family=mixtral model.sliding_window=3",
        "mesh.pp=2 mesh.dp=2 mesh.ep=2 lora.rank=2 schedule=zb_h1 model.dropout=0.1",
        "mesh.pp=1 mesh.tp=2 mesh.dp=2 mesh.ep=4 model.experts=4 deepspeed.reduce_bucket_size=1",
        "mesh.pp=1 mesh.tp=2 mesh.cp=2 mesh.ep=2 memory=recompute CHATS",
    ],
)
def test_experts_with_the_rest(pool, chats, options):
    assert_matches(pool(4), f"{MOE} {options.replace('CHATS', chats)}")


def _second_best(world, overrides):
    import torch

    topk = torch.Tensor.topk

    def wrong(scores, k):
        """One token of each microbatch gets its worst expert in place of its second best."""
        found = topk(scores, k)
        found.indices[0, -1] = scores[0].argmin()
        return found

    from trainer.engine.engine import Engine

    train_batch = Engine.train_batch

    def step(*args):
        with patch.object(torch.Tensor, "topk", wrong):
            return train_batch(*args)

    with patch.object(Engine, "train_batch", step):
        return cases.checks(world, overrides)


def _unsummed_experts(world, overrides):
    from trainer.engine.store import ParameterStore, Reduction

    def dense_only(store):
        flats = [flat for flat in store._flats if flat.bucket.axis == "replicas"]
        return Reduction(flats, store._replicas, store._sum_dtype)

    with patch.object(ParameterStore, "reduction", dense_only):
        return cases.checks(world, overrides)


def _doubled_router_loss(world, overrides):
    from trainer.backends.native import experts

    add = experts.add_router_loss
    with patch.object(experts, "add_router_loss", lambda *args: (add(*args), add(*args))):
        return cases.checks(world, overrides)


@pytest.mark.parametrize(
    ("fault", "quantity"),
    [
        (_second_best, "routing"),
        (_unsummed_experts, "gradients"),
        (_doubled_router_loss, "router_loss"),
    ],
)
def test_a_planted_fault_is_caught_in_bf16(pool, fault, quantity):
    found = pool(4).run(fault, f"{MOE} mesh.pp=1 mesh.dp=4 mesh.ep=2 train.precision=bf16")[0]
    assert quantity in {check.quantity for check in found if not check.matches}


@pytest.mark.parametrize("row", range(len(NAMES)))
def test_cp_under_every_schedule(pool, texts, row):
    options = f"memory={MEMORY[row % 3]} train.precision={PRECISIONS[row % 2]} {texts * (row > 2)}"
    assert_matches(pool(4), f"mesh.pp=2 mesh.cp=2 model.layers=2 schedule={NAMES[row]} {options}")


@pytest.mark.parametrize(
    "options",
    [
        "mesh.cp=4 model.kv_heads=2 model.family=qwen3 model.dropout=0.1",
        "mesh.cp=2 mesh.tp=2 model.kv_heads=1 model.family=mistral model.sliding_window=5 TEXTS",
        "mesh.cp=2 mesh.tp=2 mesh.sequence_parallel=false model.family=gpt2 model.dropout=0.1",
        "mesh.cp=2 mesh.dp=2 model.attention=unfused memory=selective lora.rank=2 TEXTS",
    ],
)
def test_cp_with_the_rest(pool, texts, options):
    assert_matches(pool(4), f"mesh.pp=1 model.layers=2 {options.replace('TEXTS', texts)}")


def in_small_pieces(world, overrides):
    with patch("trainer.engine.offload.PIECE_VALUES", 1000):
        return cases.checks(world, overrides)


NF4, OFFLOAD = "lora.rank=2 lora.quantize=nf4", "memory.offload=optimizer"


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    "options",
    [
        f"{NF4} mesh.pp=2 mesh.tp=2 model.hidden=128 model.mlp=100",  # cuts in and between blocks
        f"{OFFLOAD} mesh.pp=2 mesh.dp=2 model.tie_embeddings=true",
        f"{NF4} {OFFLOAD} mesh.pp=2 mesh.cp=2 schedule=v_half lora.also_train=[head]",
        f"{NF4} {OFFLOAD} {MOE} mesh.pp=2 mesh.cp=2 mesh.ep=2 schedule=v_half",
    ],
)
def test_four_bits_and_offloading(pool, options, precision):
    options = f"model.layers=2 {options} train.precision={precision}"
    assert_matches(pool(4), options, in_small_pieces)


def _order_of_sums(world, overrides):
    """What the rank does in a step, with each run of equal events as one."""
    from itertools import groupby

    from trainer.engine.executor import Executor
    from trainer.engine.reduction import Reduction
    from trainer.engine.transport import Links

    session, events = cases.session(world, overrides), []

    def noting(owner, name, event):
        original = getattr(owner, name)

        def noted(*args):
            result = original(*args)
            events.append(event)
            return result

        return patch.object(owner, name, noted)

    with (
        noting(Reduction, "_start", "sum"),
        noting(Executor, "_act", "action"),
        noting(Links, "send", "transfer"),
        noting(Executor, "_await", "transfer"),
    ):
        session.step(1, 0.0)
    return [event for event, _ in groupby(events)]


def test_sums_start_under_the_last_action_but_after_the_last_transfer(pool):
    first, _, last, _ = pool(4).run(_order_of_sums, "mesh.pp=2 deepspeed.reduce_bucket_size=1")
    assert first[-4:] == ["transfer", "sum", "action", "sum"] and first.count("sum") == 2
    assert last[-3:] == ["action", "transfer", "sum"] and last.count("sum") == 1
