"""The planner against closed forms and published figures."""

import json

import pytest

from tests.planning.plans import planned, settled
from trainer.cli import main
from trainer.models.blocks.vocabulary import HeadBlock
from trainer.planning.costs import rates
from trainer.planning.hardware import GIB

# Qi et al., Zero Bubble Pipeline Parallelism (arXiv 2401.10241): stages, microbatches, chunks,
# the profiled F, I, W and transfer in ms, and the idle fractions. Those of 1f1b and zb_h1 are the
# paper's; the others come from an independent simulation of Megatron's and PyTorch's orders.
BUBBLES = [
    (8, 24, 3, (18.522, 18.086, 9.337), 0.601, (0.2431, 0.1585, 0.1090, None)),
    (8, 64, 3, (18.546, 18.097, 9.321), 0.762, (0.1240, 0.0674, 0.0461, None)),
    (8, 32, 4, (29.802, 29.428, 19.530), 0.577, (0.1898, 0.1045, 0.0644, None)),
    (16, 48, 3, (11.347, 11.248, 8.132), 0.377, (0.2552, 0.1397, 0.1136, None)),
    (16, 128, 3, (11.325, 11.308, 8.109), 0.378, (0.1251, 0.0576, 0.0459, None)),
    (32, 128, 2, (10.408, 10.204, 7.703), 0.408, (0.2168, 0.1106, 0.1192, None)),
    (16, 48, 2, (28.814, 28.760, 19.352), 1.610, (0.2668, 0.1536, None, 0.0829)),
    (24, 72, 2, (13.526, 13.938, 10.502), 0.755, (0.2699, 0.1439, None, 0.0824)),
]
# Korthikanti et al., Reducing Activation Recomputation in Large Transformer Models
# (arXiv 2205.05198): hidden, heads, layers, pp, chunks, global batch, microbatch size, and the
# measured seconds per step under full and under selective recomputation.
CLUSTERS = {
    "22B": (6144, 64, 48, 1, 1, 4, 4, 1.42, 1.10),
    "175B": (12288, 96, 96, 8, 3, 64, 1, 18.13, 13.75),
    "1T": (25600, 160, 128, 64, 1, 512, 1, 94.42, 71.49),
}
GPT = (
    "model=gpt3_175b model.vocab=51200 model.attention=unfused model.attention_dropout=0.1 "
    "hardware=a100_80g partition=uniform model.compile=false mesh.tp_overlap=false"
)


def emulated(name, stages, microbatches, chunks, stage_ms, transfer_ms=None):
    forward, input_grad, weight_grad = (ms / chunks for ms in stage_ms)
    times = {"forward_ms": forward, "input_grad_ms": input_grad, "weight_grad_ms": weight_grad}
    return planned(
        "model=emulated partition=uniform",
        model={"layers": stages * chunks, **times},
        mesh={"pp": stages},
        schedule={"kind": name, "chunks": chunks, "microbatches": microbatches},
        hardware={"p2p_latency_ms": transfer_ms},
    )


@pytest.mark.parametrize(("p", "m"), [(2, 2), (4, 4), (4, 16), (8, 32)])
def test_closed_forms(p, m):
    f, i, w = 30, 24, 18
    for name, v, times, idle_ms, stash in [
        ("gpipe", 1, (f, i, w), (p - 1) * (f + i + w), m),
        ("1f1b", 1, (f, i, w), (p - 1) * (f + i + w), p),
        ("interleaved", 3, (f, i, w), (p - 1) * (f + i + w) / 3, min(m, p + (p - 1) / 3)),
        ("zb_h1", 1, (f, i, w), (p - 1) * (f + i - w), p),
        ("zb_v", 2, (f, f, f), (p - 1) * f / 2, p),
    ]:
        if name == "zb_v" and m < 2 * p - 1:  # too few to fill the V
            continue
        plan, step_ms = emulated(name, p, m, v, times), m * sum(times) + idle_ms
        assert plan.predicted.step_s * 1e3 == pytest.approx(step_ms, rel=1e-9), name
        assert plan.predicted.idle_fraction == pytest.approx(idle_ms / step_ms, rel=1e-9), name
        assert plan.stages[0].peak_stash == pytest.approx(stash), name


@pytest.mark.parametrize(("p", "m", "v", "times", "transfer_ms", "idles"), BUBBLES)
def test_published_bubbles(p, m, v, times, transfer_ms, idles):
    schedules = [("1f1b", 1), ("zb_h1", 1), ("interleaved", v), ("zb_v", 2)]
    for (name, chunks), rate in zip(schedules, idles, strict=True):
        if rate is not None:
            idle = emulated(name, p, m, chunks, times, transfer_ms).predicted.idle_fraction
            assert idle <= rate + 0.002 if name == "zb_v" else abs(idle - rate) <= 0.0005, name


@pytest.mark.parametrize("p", [2, 3, 4, 5, 8, 16])
def test_v_half_stashes_half_and_idles_less_than_1f1b(p):
    half, plain = (
        emulated(name, p, 2 * p, v, (30, 30, 30)) for name, v in (("v_half", 2), ("1f1b", 1))
    )
    assert max(stage.peak_stash for stage in half.stages) <= (p + 2) // 2
    assert half.predicted.idle_fraction < plain.predicted.idle_fraction


def test_the_command_gives_a_published_bubble(capsys):
    overrides = (
        "model=emulated partition=uniform mesh.pp=8 schedule=zb_h1 schedule.microbatches=24 "
        "model.forward_ms=18.522 model.input_grad_ms=18.086 model.weight_grad_ms=9.337 "
        "hardware=cpu hardware.p2p_latency_ms=0.601"
    )
    assert main(["plan", "--json", *overrides.split()]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["predicted"]["idle_fraction"] == pytest.approx(0.1585, abs=0.0005)
    assert (plan["costs"], plan["cuts"]) == ("emulated", [1, 2, 3, 4, 5, 6, 7])


def cluster_error(name, memory):
    hidden, heads, layers, pp, chunks, batch, size, full_s, selective_s = CLUSTERS[name]
    plan = planned(
        GPT,
        model={"hidden": hidden, "heads": heads, "layers": layers},
        mesh={"pp": pp, "tp": 8, "dp": 1, "sequence_parallel": memory == "selective"},
        schedule={"kind": "interleaved" if chunks > 1 else "1f1b", "chunks": chunks},
        train={"global_batch_size": batch, "micro_batch_size": size},
        memory={"kind": memory},
    )
    return abs(plan.predicted.step_s / (full_s if memory == "recompute" else selective_s) - 1)


@pytest.mark.parametrize("memory", ["recompute", "selective"])
@pytest.mark.parametrize("name", CLUSTERS)
def test_published_cluster_steps(name, memory, monkeypatch):
    assert cluster_error(name, memory) <= 0.06  # as the bill says
    # Megatron-LM's head takes all tokens at once. Ours takes two pieces, which the plan pays for.
    monkeypatch.setattr(HeadBlock, "piece", lambda self, tokens, tp, cuda: tokens)
    assert cluster_error(name, memory) <= 0.05


S, B, H, A = 2048, 2, 6144, 64


@pytest.mark.parametrize(
    ("tp", "sequence_parallel", "memory", "layer_bytes"),
    [
        (1, False, "none", S * B * H * (34 + 5 * A * S / H)),
        (8, False, "none", S * B * H * (10 + 24 / 8 + 5 * A * S / (H * 8))),
        (8, True, "selective", 34 * S * B * H / 8),
        (8, False, "recompute", 2 * S * B * H),
    ],
)
def test_published_activation_bytes(tp, sequence_parallel, memory, layer_bytes):
    def activations(layers):
        plan = planned(
            GPT,
            model={"hidden": H, "heads": A, "layers": layers},
            mesh={"pp": 1, "tp": tp, "dp": 1, "sequence_parallel": sequence_parallel},
            train={"global_batch_size": B, "micro_batch_size": B},
            memory={"kind": memory, "budget_gib": 1000},
        )
        return plan.stages[0].activations_gib * GIB

    assert activations(9) - activations(8) == pytest.approx(layer_bytes, rel=1e-9)


def test_attention_dropout_is_charged_only_where_it_is_asked_for():
    def layer_bytes_and_s(rate):
        one, two = (
            planned(
                GPT,
                model={"hidden": H, "heads": A, "layers": n, "dropout": 0.1, **rate},
                mesh={"pp": 1, "tp": 8, "dp": 1},
                train={"global_batch_size": B, "micro_batch_size": B},
                memory={"kind": "none"},
            ).stages[0]
            for n in (1, 2)
        )
        return (two.activations_gib - one.activations_gib) * GIB, two.work_s - one.work_s

    (ours, our_s), (theirs, their_s) = map(layer_bytes_and_s, ({"attention_dropout": 0.0}, {}))
    assert ours == pytest.approx(S * B * H * (34 + 2 * A * S / H) / 8)
    assert theirs - ours == pytest.approx(3 * A * S * S * B / 8)  # a mask and a dropped copy
    assert our_s < their_s


# Seconds per step that NeMo measures on H100s (NVIDIA/dgxc-benchmarking, commit 85380ff), with the
# overrides of each layout. It trains on whole sequences.
NEMO = [
    (1.32, "model=llama3_8b mesh.dp=8 data.seq_len=4096"),
    (12.33, "model=llama3_8b mesh.cp=2 mesh.dp=32 data.seq_len=8192 train.global_batch_size=1024"),
    (3.36, "model=llama3_70b mesh.tp=4 mesh.pp=4 mesh.dp=2 schedule.chunks=5"),
    (9.118, "model=llama3_70b mesh.tp=2 mesh.pp=4 mesh.dp=1 schedule.chunks=20 lora.rank=32"),
]
H100 = (
    "hardware=h100 mesh.pp=1 mesh.tp=1 data.seq_len=4096 train.global_batch_size=32 "
    "train.micro_batch_size=1"
)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("measured_s", "layout"), NEMO)
def test_published_h100_steps(measured_s, layout, packed):
    plan = planned(f"{H100} {layout}", data={"document_mask": packed})
    assert 0.97 <= plan.predicted.step_s / measured_s <= 1.2


# Megatron-LM on eight B200s with no overlap (MooreThreads/SimuMax, commit 4dcaae5): tp, pp, dp,
# microbatches and the measured seconds per step.
B200 = [
    (1, 2, 4, 4, 0.843),
    (2, 1, 4, 4, 0.7255),
    (4, 1, 2, 4, 0.4098),
    (1, 2, 4, 32, 5.4365),
    (2, 1, 4, 32, 5.3765),
    (8, 1, 1, 32, 2.0737),
]


@pytest.mark.parametrize(("tp", "pp", "dp", "microbatches", "measured_s"), B200)
def test_published_b200_steps(tp, pp, dp, microbatches, measured_s):
    plan = planned(
        "model=llama3_70b model.layers=12 hardware=b200 data.seq_len=4096 data.document_mask=false "
        "schedule=1f1b partition=uniform memory=none memory.zero=1 mesh.tp_overlap=false",
        mesh={"pp": pp, "tp": tp, "dp": dp},
        train={"global_batch_size": microbatches * dp, "micro_batch_size": 1},
    )
    assert plan.predicted.step_s == pytest.approx(measured_s, rel=0.07)  # as the bill says
    assert "within 7%" in " ".join(plan.bill)


def test_only_an_undivided_backward_hides_tp_collectives():
    def costs(schedule, overlap):
        job = f"{H100} model=llama3_8b mesh.pp=2 mesh.tp=4 mesh.dp=1 partition=uniform"
        return planned(f"{job} schedule={schedule} mesh.tp_overlap={overlap}").chunk_costs[1]

    assert costs("zb_h1", "true") == costs("zb_h1", "false") == costs("1f1b", "false")
    (f, i, w), (plain_f, plain_i, plain_w) = costs("1f1b", "true"), costs("1f1b", "false")
    assert f == plain_f
    gathers_s = 32 * (20e-6 + 4096 * 4096 * 2 * 3 / 4 / (0.8 * 450e9))
    # The MLP's products outlast a gather, and attention's do not.
    assert gathers_s / 2 < plain_i - i < gathers_s
    assert plain_w - w == pytest.approx(plain_i - i)


def test_gradient_sums_are_scattered_under_zero_and_overlap_the_last_backward():
    def stages(overrides):
        job = f"{H100} model=llama3_8b mesh.pp=2 mesh.dp=4 schedule=1f1b partition=uniform"
        return planned(f"{job} memory.budget_gib=200 {overrides}").stages

    (first, last), (_, whole) = stages(""), stages("memory.zero=0")
    assert last.reduce_s == pytest.approx(20e-6 + 4 * last.params * 3 / 4 / (0.8 * 450e9))
    assert whole.reduce_s == pytest.approx(2 * last.reduce_s)
    # Only the first stage ends with no send, so only its last bucket is left to wait for.
    assert first.reduce_s == pytest.approx(last.reduce_s / 33, rel=1e-3)


def test_each_attention_kernel_has_its_own_rate(monkeypatch):
    def gains(overrides):
        own = rates.Rates.of(settled(f"mesh=single {overrides}")[0])
        return own.attention_flops / (0.35 * 989e12), own.window_flops / (0.35 * 989e12)

    assert gains("hardware=h100") == pytest.approx((1, 1))
    assert gains("hardware=h100 data.document_mask=false") == pytest.approx((1.62, 1))
    assert gains("hardware=a100_80g data.document_mask=false") == gains("hardware=a100_80g")
    monkeypatch.setattr(rates, "_has_flash_3", lambda: True)
    assert gains("hardware=h100") == pytest.approx((1.77, 1.77))


def test_analytic_times_follow_the_documents(tmp_path):
    path = tmp_path / "short.jsonl"
    path.write_text(f"{json.dumps({'text': 'x' * 31})}\n" * 640)
    job = "partition=analytic mesh=single data.seq_len=1024 train.micro_batch_size=1"
    whole, packed = (planned(f"{job} {data}").unit_costs for data in ("", f"data.path={path}"))
    assert packed[1].whole_s < 0.5 * whole[1].whole_s
    assert packed[2] == whole[2]
