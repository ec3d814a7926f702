"""Any layout gives the mathematics of one plain process."""

from itertools import product

import pytest

from benchmarks.soaks.false_alarms import layout
from tests.cases import assert_matches
from trainer.schedule.registry import NAMES

PRECISIONS = ("fp32", "bf16")
TIED = ("model.tie_embeddings=false", "model.tie_embeddings=true")
MEMORY = ("memory=none", "memory=recompute")
ZERO = ("memory.zero=0", "memory.zero=1")
MESHES = list(product((1, 2, 4), (1, 2)))


@pytest.mark.parametrize(
    ("pp", "dp", "row"),
    [(*mesh, row) for n, mesh in enumerate(MESHES) for row in range(4) if row != n % 4],
)
def test_pipeline_and_data_parallel(pool, pp, dp, row):
    """Every option meets every mesh, and pp4 has fewer microbatches than stages."""
    a, b = divmod(row, 2)
    options = f"schedule={('gpipe', '1f1b')[a]} {MEMORY[b]} {TIED[a ^ b]} {ZERO[(a + pp // 2) % 2]}"
    precision = PRECISIONS[(b + dp + pp // 2) % 2]
    assert_matches(
        pool(pp * dp), f"mesh.pp={pp} mesh.dp={dp} {options} train.precision={precision}"
    )


@pytest.mark.parametrize(("row", "side"), list(product(range(len(NAMES)), (0, 1))))
def test_every_schedule_under_zero(pool, row, side):
    """Each schedule meets both values of each option, in combinations that vary."""
    options = f"schedule={NAMES[row]} {MEMORY[side]} {TIED[(side + row) % 2]}"
    precision = PRECISIONS[(side + row // 2) % 2]
    assert_matches(
        pool(4), f"mesh.pp=2 mesh.dp=2 memory.zero=1 {options} train.precision={precision}"
    )


@pytest.mark.parametrize("row", range(len(NAMES)))
@pytest.mark.parametrize("eight_ranks", (False, True))
def test_tensor_parallel_with_everything_awkward(pool, eight_ranks, row):
    """Each schedule runs with sequence parallelism and without, and in both precisions."""
    pp, tp, dp = (2, 2, 2) if eight_ranks else (1, 2 if row % 3 else 4, 1)
    schedule, sequence_parallel = NAMES[row], (row + eight_ranks) % 2 == 0
    precision = PRECISIONS[(row // 2 + eight_ranks) % 2]
    assert_matches(
        pool(pp * tp * dp),
        f"mesh.pp={pp} mesh.tp={tp} mesh.dp={dp} mesh.sequence_parallel={sequence_parallel} "
        f"schedule={schedule} model.layers=2 model.tie_embeddings=true model.vocab=259 "
        f"model.kv_heads=1 model.dropout=0.1 memory=recompute memory.zero=1 "
        f"train.precision={precision}",
    )


@pytest.mark.parametrize(
    "options",
    [
        "mesh.tp=4 model.kv_heads=2 model.family=qwen3",
        "mesh.tp=4 model.kv_heads=2 model.family=qwen2 mesh.sequence_parallel=false",
        "mesh.tp=2 mesh.pp=2 model.family=mistral model.sliding_window=3 model.kv_heads=2",
        "mesh.tp=2 mesh.pp=2 model.family=mistral model.sliding_window=1 model.attention=unfused",
        "mesh.tp=4 model.mlp=50 memory=selective schedule=zb_h1",
        "mesh.tp=2 mesh.pp=2 model.family=gpt2 model.dropout=0.2 schedule=zb_v",
        "mesh.tp=2 mesh.pp=2 model.family=gpt2 mesh.sequence_parallel=false memory=selective",
        "mesh.tp=2 mesh.pp=2 model.kv_heads=2 model.attention=unfused",
        "mesh.tp=2 mesh.pp=2 model.attention=unfused memory=selective schedule=zb_v",
        "mesh.tp=2 mesh.pp=2 lora.rank=4 model.kv_heads=1 schedule=zb_v memory=selective",
        "mesh.tp=2 mesh.pp=2 lora.rank=4 model.family=gpt2 mesh.sequence_parallel=false",
        "mesh.pp=2 mesh.dp=2 lora.rank=2 lora.targets=[v_proj] partition=manual partition.cuts=[4]",
        "mesh.pp=4 lora.rank=2 partition=manual partition.cuts=[0,1.5,4] train.precision=bf16",
        "mesh.pp=2 mesh.dp=2 partition=manual partition.cuts=[0] memory.zero=1",
        "mesh.pp=4 schedule=interleaved schedule.chunks=2 schedule.microbatches=5",
        "mesh.pp=4 schedule=zb_v schedule.microbatches=1 model.tie_embeddings=true",
        "mesh.pp=2 mesh.dp=2 deepspeed.reduce_bucket_size=1000",
        "mesh.pp=2 mesh.dp=2 data.seq_len=512 model.layers=1 memory=selective schedule=zb_h1",
    ],
)
def test_families_adapters_and_odd_cuts(pool, options):
    assert_matches(pool(4), options)


@pytest.mark.parametrize("seed", [20, 44, 48])
def test_bf16_on_few_tokens_raises_no_false_alarm(pool, seed):
    """In these, the plain process's own rounding error happens to be unusually small."""
    assert_matches(pool(4), layout(seed))


@pytest.mark.parametrize("options", ["model.kv_heads=1", "model.family=gpt2 model.mlp=51"])
def test_copies_keep_the_same_bits_when_three_replicas_add_in_different_orders(pool, options):
    assert_matches(
        pool(6),
        "mesh.pp=1 mesh.tp=2 mesh.dp=3 model.layers=2 model.vocab=259 data.seq_len=32 "
        f"schedule.microbatches=1 deepspeed.reduce_bucket_size=1000 {options}",
    )


@pytest.mark.cuda
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("schedule", NAMES)
def test_on_gpus(pool, schedule, precision):
    assert_matches(
        pool(2, "cuda"),
        f"mesh.pp=2 hardware.devices=2 schedule={schedule} train.precision={precision} "
        "model.hidden=128 model.kv_heads=2 model.tie_embeddings=true data.seq_len=512",
    )


@pytest.mark.cuda
@pytest.mark.parametrize("precision", PRECISIONS)
def test_on_gpus_in_slices(pool, precision):
    assert_matches(
        pool(2, "cuda"),
        f"mesh.pp=2 hardware.devices=2 train.precision={precision} model.hidden=128 "
        "model.kv_heads=2 data.seq_len=512 train.micro_batch_size=1 train.micro_batch_tokens=128",
    )


@pytest.mark.cuda
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("mesh", ["mesh.tp=2 mesh.dp=1", "mesh.tp=1 mesh.dp=2"])
def test_on_gpus_within_a_stage(pool, mesh, precision):
    assert_matches(
        pool(2, "cuda"),
        f"mesh.pp=1 {mesh} hardware.devices=2 model.hidden=128 model.dropout=0.1 memory=recompute "
        f"train.precision={precision}",
    )
