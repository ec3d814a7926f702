"""Whole steps of the real engine on fake CUDA tensors. docs/gpus.md says what that can show."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from tests.data.samples import jsonl
from tests.planning.plans import settled
from tests.rehearsal import plants, stand_ins
from tests.rehearsal.runner import Runner, build_shim
from tests.transformers_backend.tiny import default_settings
from trainer.data.prepare import open_data
from trainer.data.tree.step import lay_out
from trainer.losses.loss import REFERENCE, TEACHER_IDS, TEACHER_LOGPROBS
from trainer.models.blocks.block import Microbatch
from trainer.planning.hardware import GIB, with_rates
from trainer.planning.memory.budget import communicators, slow_neighbours
from trainer.planning.planner import make_plan
from trainer.schedule.registry import NAMES
from trainer.training.generation.decoder import Request
from trainer.training.reference.cost import fitting_plan
from trainer.training.reference.scorer import scorer_of

pytestmark = pytest.mark.compiler

# Fake tensors take no memory, so the layers have their real width.
SHORT = "model=llama3_8b model.layers=3 mesh.pp=3 mesh.dp=1 schedule.microbatches=4"
BY_SCHEDULE = {
    "gpipe": "memory=recompute model.tie_embeddings=true mesh.dp=2",
    "1f1b": "memory=none mesh.tp=2 mesh.dp=2 memory.zero=0",
    "interleaved": "memory=none schedule.chunks=2 lora.rank=16 data.document_mask=false",
    "zb_h1": "memory=selective mesh.tp=2 lora.rank=16 lora.also_train=[embedding,head]",
    "zb_v": "memory=recompute mesh.tp=16 model.tie_embeddings=true",
    "v_half": "memory=none mesh.cp=2 mesh.tp=8 memory.offload=optimizer",
}
TREE_LENGTHS = "data.seq_len=1024 data.max_len=2048"
DROPPING = "lora.rank=16 lora.dropout=0.1"
BALANCED = "mesh.dp=2 model.router_bias_rate=0.001"
EAGER = "model.compile=false"
OTHERS = [
    "schedule=zb_v memory=none mesh.tp=4 mesh.sequence_parallel=false model.family=qwen3",
    "schedule=1f1b memory=none train.precision=fp32",
    "schedule=zb_h1 model.family=mistral model.sliding_window=4096 data.document_mask=false",
    "schedule=1f1b memory=selective model.attention=unfused data.seq_len=2048",
    "schedule=zb_h1 model=gpt2 model.layers=3 mesh.tp=2 mesh.dp=2 train.micro_batch_size=8",
    "schedule=1f1b memory=none mesh.tp=2 mesh.dp=2 model.compile=false",
    "schedule=zb_h1 model=qwen3_30b_a3b model.layers=3 mesh.tp=2 mesh.dp=4 mesh.ep=4 memory=none",
    "schedule=1f1b model=mixtral_8x7b model.layers=3 mesh.ep=1 memory=selective lora.rank=16 "
    "lora.quantize=nf4",
    f"schedule=zb_h1 memory=none mesh.tp=2 {DROPPING}",
    # The keys of an imported adapter for one layer, which leaves the first stage nothing to train.
    "schedule=1f1b memory=none lora.rank=8 lora.targets=[model.layers.2.mlp.up_proj]",
    "schedule=1f1b model=mixtral_8x7b model.layers=3 mesh.cp=2 mesh.ep=2 memory=recompute",
]


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    runner = Runner(build_shim(tmp_path_factory.mktemp("shim")))
    yield runner
    runner.close()


def rehearse(runner, overrides, stages=None, plant=None):
    config, model = settled(f"hardware=h100 partition=analytic {overrides}")
    return rehearse_plan(runner, config, model, make_plan(config, model, {}), stages, plant)


def with_results(loss, example):
    """Zeros stand in for what the loss's reference or teacher would have stored."""
    if loss.kind == "dpo":
        return replace(example, columns={REFERENCE: np.zeros(2, np.float32)})
    if loss.kind == "distill":
        ids = np.zeros((example.trained_counts.sum(), loss.top_k), np.int32)
        columns = {TEACHER_IDS: ids, TEACHER_LOGPROBS: ids.astype(np.float32)}
        return replace(example, token_columns=columns)
    return example


def rehearse_plan(runner, config, model, plan, stages=None, plant=None):
    """For the first, a middle and the last stage: the faults, and the plan over the peak."""
    mesh, documents = plan.layout.mesh, 4 if config.data.document_mask else 1
    reserved = communicators(mesh, bool(model.experts), config.optim.kind == "muon")
    reserved += slow_neighbours(with_rates(config), mesh)
    for stage in stages or sorted({0, mesh.pp // 2, mesh.pp - 1}):
        rank = mesh.stage_ranks(stage)[-1] if stage else 0
        if batching := plan.layout.batching:
            data = open_data(config, model.vocab)[0].annotated(partial(with_results, config.loss))
            step = data.read_examples(0, plan.layout.global_batch_size)
            documents = lay_out(step, batching, mesh.dp).microbatches(mesh.place(rank).dp)
        found = runner.run("train", config, model, plan.layout, rank, documents, plant)
        faults, ratio = found.faults, plan.stages[stage].memory_gib * GIB / found.peak_bytes
        faults += [f"above the plan: stage {stage} takes {1 / ratio:.4f} of it"] * (ratio < 1)
        faults += ["more groups than are reserved for"] * (found.groups > reserved)
        yield faults, ratio


@pytest.mark.parametrize("options", [f"schedule={n} {BY_SCHEDULE[n]}" for n in NAMES] + OTHERS)
def test_a_step_stays_on_the_device_never_waits_and_fits_its_plan(runner, options):
    """A middle stage runs the same layers, and differs only in the schedule's transfers."""
    stages = [0, 2] if options in OTHERS else [0, 1, 2]
    found = rehearse(runner, f"{SHORT} {options}", stages)
    assert [faults for faults, _ in found] == [[] for _ in stages]


def test_steps_over_slow_links_stay_on_the_device_and_fit_with_their_lead(runner):
    links = "hardware.devices_per_node=1 hardware.links=[[0,1,10,2],[1,2,10,0]]"
    job = f"hardware=h100 partition=analytic {SHORT} schedule=zb_h1 schedule.microbatches=8"
    config, model = settled(f"{job} {links}")
    plan = make_plan(config, model, {})
    assert [link.is_far for link in plan.layout.slow_links] == [True, False]
    assert sum(plan.layout.schedule.lead.links)
    found = rehearse_plan(runner, config, model, plan, [0, 1])
    assert [faults for faults, _ in found] == [[], []]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gemma3_text", "schedule=zb_v memory=none"),
        ("qwen3_moe", "schedule=zb_h1 memory=recompute mesh.dp=2"),
        # Its routers are in fp32, and have routing biases. The others have fused kernels.
        ("ernie4_5_moe", f"schedule=1f1b memory=none memory.offload=optimizer {BALANCED} {EAGER}"),
        ("bloom", f"schedule=1f1b memory=none {DROPPING} data.document_mask=false"),
    ],
)
def test_a_model_of_transformers_stays_on_the_device_and_fits(runner, tmp_path, kind, options):
    sizes = {"hidden_size": 1024, "n_head": 16} if kind == "bloom" else {"sliding_window": 512}
    settings = default_settings(kind, num_hidden_layers=4, vocab_size=32000, **sizes)
    (tmp_path / "config.json").write_text(json.dumps(settings))
    job = f"model.pretrained={tmp_path} data.seq_len=2048 mesh.pp=3 mesh.dp=1 {options}"
    found = list(rehearse(runner, f"{job} schedule.microbatches=3 train.micro_batch_size=1"))
    print(kind, "The plan over the peak:", *(f"{ratio:.3f}" for _, ratio in found))
    assert [faults for faults, _ in found] == [[], [], []]
    assert max(ratio for _, ratio in found) < 1.1


@pytest.fixture(scope="module")
def trees(tmp_path_factory):
    """Answers to one long prompt, which fill the microbatches and outgrow `data.seq_len`."""
    rng = np.random.default_rng(0)
    prompt = rng.integers(1, 1000, 1400).tolist()
    path = tmp_path_factory.mktemp("trees") / "answers.jsonl"
    records = []
    for _ in range(24):
        tokens = prompt + rng.integers(1, 1000, rng.integers(60, 80)).tolist()
        records.append({"input_ids": tokens, "labels": [-100, *tokens[1:]]})
    path.write_text("\n".join(map(json.dumps, records)))
    sizes = f"{TREE_LENGTHS} train.micro_batch_tokens=2048"
    return f"data.path={path} data.tokenizer=bytes {sizes} train.global_batch_size=24 mesh.dp=1"


# Attention's workspace is the largest in this model.
NARROW = "model=llama3_8b model.mlp=512 model.vocab=1024 lora.rank=8"


@pytest.mark.parametrize(
    "options",
    [
        f"{NARROW} model.layers=2 mesh.pp=2 mesh.tp=2 schedule=zb_h1 loss.z_weight=1e-4",
        f"{NARROW} model.layers=1 mesh.pp=1 memory=selective train.precision=fp32",
        "model=mixtral_8x7b model.layers=1 model.sliding_window=1200 mesh.pp=1 mesh.cp=2 mesh.ep=2 "
        "memory=recompute",
        "model.pretrained={} model.backend=transformers mesh.pp=1 loss.z_weight=1e-4",
    ],
)
def test_a_step_of_trees_stays_on_the_device_never_waits_and_fits(runner, trees, tmp_path, options):
    settings = default_settings("qwen3", num_hidden_layers=2, vocab_size=32000)
    (tmp_path / "config.json").write_text(json.dumps(settings))
    config, model = settled(f"hardware=h100 partition=analytic {options.format(tmp_path)} {trees}")
    plan = make_plan(config, model, {})
    assert plan.layout.batching.share_prefixes, model.why_unshared
    for faults, ratio in rehearse_plan(runner, config, model, plan):
        print(f"The plan is {ratio:.3f} times the peak.")
        assert not faults


@pytest.fixture(scope="module")
def post_training(tmp_path_factory, trees):
    """Settles options that name {pairs}, {rollouts}, {trees}, {native} and {transformers}."""
    folder = tmp_path_factory.mktemp("post_training")
    rng = np.random.default_rng(0)

    def text(size):
        return rng.integers(97, 123, size, np.uint8).tobytes().decode()

    records = [{"prompt": text(700), "chosen": text(300), "rejected": text(200)} for _ in range(6)]
    path = jsonl(folder / "pairs.jsonl", records)
    sampled = {"logprobs": [-5.0] * 200, "finish_reason": "length", "trust": 1}
    rollouts = [
        {"prompt": each["prompt"], "completion": text(200), "reward": reward, **sampled}
        for each in records
        for reward in range(4)
    ]
    rollouts_path = jsonl(folder / "rollouts.jsonl", rollouts)
    for kind in ("qwen3", "gemma3_text"):
        settings = default_settings(kind, num_hidden_layers=2, vocab_size=32000)
        (folder / kind).mkdir()
        (folder / kind / "config.json").write_text(json.dumps(settings))
    sizes = "data.seq_len=2048 train.micro_batch_tokens=4096 train.global_batch_size=6 mesh.dp=1"
    names = {
        "pairs": f"data.path={path} data.tokenizer=bytes {sizes}",
        "rollouts": f"data.path={rollouts_path} data.tokenizer=bytes {sizes}",
        "trees": trees,
        "native": folder / "qwen3",
        "transformers": folder / "gemma3_text",
    }
    return lambda options: settled(f"hardware=h100 partition=analytic {options.format(**names)}")


@pytest.mark.parametrize(
    "options",
    [
        "model=llama3_8b model.layers=1 mesh.pp=2 mesh.tp=2 schedule=zb_h1 loss=reward {pairs}",
        "model.pretrained={transformers} mesh.pp=1 lora.rank=8 loss=reward {pairs}",
        "model=llama3_8b model.layers=1 mesh.pp=2 mesh.tp=2 loss.teacher={native} {trees}",
        "model.pretrained={transformers} mesh.pp=1 loss.teacher={native} {trees}",
        "model=llama3_8b model.layers=1 mesh.pp=2 mesh.cp=2 loss=dpo loss.sft_weight=1 {pairs}",
        "model.pretrained={transformers} mesh.pp=1 lora.rank=8 loss=simpo {pairs}",
        "model=llama3_8b model.layers=1 mesh.pp=1 mesh.tp=2 lora.rank=8 loss=grpo {rollouts}",
        "model=llama3_8b model.layers=1 mesh.pp=1 loss._target_=tests.losses.own.weighted "
        "loss.columns=[trust] {rollouts}",
    ],
)
def test_the_head_of_each_loss_stays_on_the_device_and_fits(runner, post_training, options):
    config, model = post_training(options)
    last = [config.mesh.pp - 1]
    ((faults, ratio),) = rehearse_plan(runner, config, model, make_plan(config, model, {}), last)
    print(f"The plan is {ratio:.3f} times the peak.")
    assert not faults


@pytest.mark.parametrize(
    "options",
    [
        "model=llama3_8b model.layers=2 mesh.pp=2 loss=dpo {pairs}",
        "model=llama3_8b model.layers=1 mesh.pp=1 mesh.tp=2 loss.teacher={native} {trees}",
        "model=llama3_8b model.layers=1 mesh.pp=1 loss.teacher={transformers} {trees}",
    ],
)
def test_a_forward_only_pass_stays_on_the_device_and_fits(runner, post_training, options):
    config, model = post_training(options)
    scorer = scorer_of(config, model)
    data = open_data(config, model.vocab)[0]
    plan = fitting_plan(scorer, data.longest_document)
    step = data.read_examples(0, config.train.global_batch_size)
    trees = lay_out(step, plan.layout.batching, 1).microbatches(0)
    for stage, planned_bytes in enumerate(plan.peaks_bytes):
        rank = plan.layout.mesh.stage_ranks(stage)[0]
        job = scorer.config, scorer.model, plan.layout
        found = runner.run("train", *job, rank, trees, None, scorer)
        print(f"The plan is {planned_bytes / found.peak_bytes:.3f} times the peak.")
        assert not found.faults and found.peak_bytes <= planned_bytes


MIXING = {
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], "hidden_size": 2048},
    "gpt_oss": {"layer_types": ["sliding_attention", "full_attention"], "num_local_experts": 4},
}


@pytest.mark.parametrize(
    ("kind", "data", "packages"),
    [
        ("qwen3_5_text", "trees", None),
        ("qwen3_5_text", "trees", stand_ins.with_fla),
        ("qwen3_5_text", "rows", stand_ins.with_fla),
        ("gpt_oss", "trees", None),
        ("gpt_oss", "rows", None),
    ],
)
def test_recurrences_and_sinks_never_wait_and_fit(runner, trees, tmp_path, kind, data, packages):
    """A plan for trees has room for the worst one, so only that for rows must be close."""
    settings = default_settings(kind, num_hidden_layers=2, vocab_size=1024, **MIXING[kind])
    (tmp_path / "config.json").write_text(json.dumps(settings))
    jobs = {
        "trees": f"{trees} schedule.open_trunks=1",
        "rows": f"{TREE_LENGTHS} mesh.dp=1 train.global_batch_size=1",
    }
    job = f"model.pretrained={tmp_path} mesh.pp=1 lora.rank=8 {jobs[data]}"
    config, model = settled(f"hardware=h100 partition=analytic {job}")
    model = model.with_kernels() if packages else model
    assert model.can_share and model.can_lend
    plan = make_plan(config, model, {})
    ((faults, ratio),) = rehearse_plan(runner, config, model, plan, plant=packages)
    print(f"The plan is {ratio:.3f} times the peak.")
    assert not faults and (data == "trees" or ratio < 1.1)


SLICED_ROWS = "data.seq_len=4096 train.micro_batch_tokens=1024 train.global_batch_size=1 mesh.dp=1"


@pytest.mark.parametrize(
    ("data", "options"),
    [
        ("trees", f"{NARROW} model.layers=2 mesh.pp=2 mesh.tp=2 schedule=zb_h1 memory=none"),
        ("trees", "model=mixtral_8x7b model.layers=1 model.sliding_window=1200 memory=recompute"),
        ("rows", f"{NARROW} model.layers=2 mesh.pp=2 schedule=zb_v data.document_mask=false"),
        ("rows", f"{NARROW} model.layers=1 train.precision=fp32 model.dropout=0.1"),
        ("rows", "model=mixtral_8x7b model.layers=1 mesh.cp=2 mesh.ep=2 memory=recompute"),
        ("rows", "model.pretrained={} model.backend=transformers"),
    ],
)
def test_trunks_and_slices_stay_on_the_device_never_wait_and_fit(
    runner, trees, tmp_path, data, options
):
    settings = default_settings("qwen3", num_hidden_layers=2, vocab_size=32000)
    (tmp_path / "config.json").write_text(json.dumps(settings))
    shorter_than_the_prompt = f"{trees} train.micro_batch_tokens=1024"
    job = shorter_than_the_prompt if data == "trees" else SLICED_ROWS
    config, model = settled(
        f"hardware=h100 partition=analytic mesh.pp=1 {options.format(tmp_path)} {job}"
    )
    plan = make_plan(config, model, {})
    assert plan.layout.schedule.lead.trunks
    for faults, ratio in rehearse_plan(runner, config, model, plan):
        print(f"The plan is {ratio:.3f} times the peak.")
        assert not faults


@pytest.mark.parametrize(
    "options",
    [
        "mesh.tp=2 mesh.dp=2",
        "model=qwen3_30b_a3b model.layers=3 model.experts=10 mesh.dp=4 mesh.ep=2 "
        "memory.offload=optimizer",
    ],
    ids=["tp and ZeRO-1", "offloaded experts"],
)
def test_muon_stays_on_the_device_and_its_workspace_fits(runner, options):
    """The sequences are so short that the update makes the peak."""
    job = f"{SHORT} schedule=1f1b schedule.microbatches=1 memory=none data.seq_len=128 optim=muon"
    ((faults, ratio),) = rehearse(runner, f"{job} {options}", [1])
    print(f"The plan is {ratio:.4f} times the peak.")
    assert not faults


def test_at_a_real_size_the_plan_is_at_most_3_percent_above_the_peak(runner):
    """Larger jobs take minutes each, and are in `benchmarks.gpu.rehearsals`."""
    job = "model=llama3_8b hardware.devices=8 mesh.pp=2 train.global_batch_size=16"
    for faults, ratio in rehearse(runner, job):
        print(f"The plan is {ratio:.4f} times the peak.")
        assert not faults and ratio <= 1.03


@pytest.mark.parametrize(
    ("plant", "fault"),
    [
        (plants.table_on_the_cpu, "wrong device"),
        (plants.reading_a_value, "host sync: it reads a value while running F"),
        (plants.blocking_copy, "host sync: it copies"),
        (plants.leaking_an_activation, "above the plan"),
    ],
)
def test_a_planted_fault_is_caught(runner, plant, fault):
    job = f"{SHORT} schedule=1f1b schedule.microbatches=8 memory=none"
    ((faults, _),) = rehearse(runner, job, [1], plant)
    assert faults and all(found.startswith(fault) for found in faults), faults


@pytest.mark.parametrize(("axis", "collective"), [("cp", "alltoall"), ("tp", "reduce_scatter")])
def test_a_collective_that_set_up_has_not_run_is_caught(runner, axis, collective):
    job = f"{SHORT} schedule=1f1b schedule.microbatches=1 memory=none mesh.{axis}=2"
    ((faults, _),) = rehearse(runner, job, [1], plants.connecting_by_one_sum)
    assert any(fault.startswith("not connected") and collective in fault for fault in faults)


def test_verify_holds_one_unit_on_the_device_and_never_all_scores(runner):
    config, model = settled("hardware=h100 model=llama3_70b model.layers=3 mesh.pp=4 mesh.tp=8")
    found = runner.run("plain_process", config, model)
    # These layers' scores alone would take 48 GiB, and the weights with their gradients 35.
    assert not found.faults and found.peak_bytes < 20 * GIB


def test_the_fused_layer_moves_no_more_than_the_plan_charges(runner):
    config, model = settled("hardware=h100 model=llama3_8b model.layers=1 mesh=single")
    size, layer = Microbatch(1, 8192, 2, cuda=True, compiled=True), 0
    for unit in (1, 2):
        moved = runner.run("counted_traffic", config, model, unit)
        between = moved.total() - moved["mm"] - moved["addmm"]
        kernels = model.units[unit].block.kernels(size)
        assert between <= sum(k.moved_bytes * k.calls for k in kernels if not k.flops)
        layer += between
    assert layer <= 3400 * 2**20


@pytest.mark.parametrize(
    ("kind", "options", "packages"),
    [
        ("mistral", "mesh.tp=2 mesh.cp=2 lora.rank=8", None),
        ("qwen3_5_text", "", stand_ins.with_fla),
        ("gpt_oss", "", None),
    ],
)
def test_generation_stays_on_the_device_and_waits_only_for_its_tokens(
    runner, tmp_path, kind, options, packages
):
    settings = default_settings(kind, num_hidden_layers=2, vocab_size=32001, **MIXING.get(kind, {}))
    (tmp_path / "config.json").write_text(json.dumps(settings))
    job = f"model.pretrained={tmp_path} mesh.pp=2 mesh.dp=1 data.seq_len=512 schedule=1f1b"
    config, model = settled(f"hardware=h100 partition=analytic {job} {options}")
    plan = make_plan(config, model, {})
    requests = [Request([1] * length, 2) for length in (3, 40, 300)]
    for stage, planned in enumerate(plan.stages):
        rank = plan.layout.mesh.stage_ranks(stage)[0]
        found = runner.run("train", config, model, plan.layout, rank, 1, packages, None, requests)
        assert not found.faults and found.peak_bytes <= planned.memory_gib * GIB
