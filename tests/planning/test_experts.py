"""Plans of mixtures of experts, and of sequences that several ranks share."""

import io
import json
from dataclasses import replace

import pytest

from tests.planning.plans import composed, planned, settled
from trainer.config.mesh import Mesh
from trainer.errors import InputError
from trainer.planning import planner
from trainer.planning.costs.rates import Rates
from trainer.planning.costs.workload import Workload
from trainer.planning.hardware import GIB
from trainer.planning.memory.budget import communicators
from trainer.planning.plan import Plan
from trainer.planning.search import lower_bounds
from trainer.planning.search.meshes import possible_meshes
from trainer.planning.search.options import Option
from trainer.report.plan import show_plan
from trainer.training.preflight import plan_ahead

MIXTRAL = "model=mixtral_8x7b model.layers=2 hardware=h100 data.seq_len=4096"
ONE_STAGE = f"{MIXTRAL} mesh.pp=1 train.micro_batch_size=1 memory=none"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("mesh.ep=2 mesh.dp=2", "this model has none"),
        ("model=tiny_moe mesh.dp=6 mesh.ep=3", "model's 8 experts. Use mesh.ep=1 or 2"),
        ("model=tiny_moe mesh.dp=2 mesh.ep=4", "gives 2. Use mesh.ep=1 or 2, or mesh.dp=4"),
        ("model=tiny_moe mesh.tp=2 mesh.sequence_parallel=false", "routes its own tokens"),
        ("mesh.cp=3", "model.heads=4. Use mesh.cp=1, 2 or 4"),
        ("mesh.cp=4 mesh.tp=2", "each of mesh.tp=2 has 2. Use mesh.cp=1 or 2"),
        ("model=emulated mesh.cp=2", "native families"),
        ("mesh.cp=2 data.seq_len=33", r"Use data.seq_len=34\."),
        ("mesh.cp=2 mesh.tp=2 data.seq_len=34", "seq_len=36 or mesh.sequence_parallel=false"),
        ("mesh.cp=2 hardware.devices=3", "pp × tp × cp × dp must equal it"),
    ],
)
def test_a_mesh_that_cannot_work_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        settled(overrides)


@pytest.mark.parametrize(
    ("overrides", "axes", "further"),
    [
        ("mesh.cp=1 mesh.ep=1", (None, None), {}),
        ("model=tiny_moe mesh.dp=2", (None, 1), {}),
        ("model=tiny_moe mesh.cp=2 mesh.dp=2 mesh.ep=4", (2, 4), {"cp": 2, "ep": 4}),
    ],
)
def test_cp_and_ep_are_named_only_where_they_apply(overrides, axes, further):
    mesh, plan = settled(overrides)[0].mesh, planned(f"{overrides} model.compile=true")
    assert (mesh.cp, mesh.ep) == axes
    stored = json.loads(json.dumps(plan.to_json()))
    assert stored["mesh"] == {"pp": 2, "tp": 1, "dp": mesh.dp} | further
    assert Plan.from_json(stored) == plan and plan.layout.compiled
    assert (f"mesh.ep={mesh.ep}" in plan.pins) == ("moe" in overrides)


@pytest.mark.parametrize("ep", [1, 2, 8])
def test_a_rank_holds_its_own_experts_and_shares_their_state_with_their_replicas(ep):
    config, model = settled(f"{ONE_STAGE} mesh.cp=2 mesh.dp=4 mesh.ep={ep}")
    (stage,) = planner.make_plan(config, model, {}).stages
    experts = sum(param.numel for param in model.params.values() if param.is_expert)
    own = stage.params - experts + experts / ep
    assert (stage.weights_gib * GIB, stage.gradients_gib * GIB) == (2 * own, 4 * own)
    assert stage.optimizer_gib * GIB == 12 * stage.params / 8


def test_exchanges_take_the_links_that_their_ranks_span():
    rates = Rates.of(settled(f"{ONE_STAGE} mesh.dp=8 mesh.ep=8")[0])
    within, between = 0.8 * 450e9, 0.8 * 50e9
    assert rates.all_to_all(8e9, 8) == pytest.approx(20e-6 + 7e9 / within)
    assert rates.all_to_all(32e9, 32) == pytest.approx(20e-6 + 24e9 / between)
    assert rates.all_to_all(4e9, 4, stride=8) == pytest.approx(20e-6 + 3e9 / between)


def test_a_mixture_pays_four_exchanges_a_layer_and_no_tp_collectives():
    config, model = settled(f"{ONE_STAGE} mesh.tp=2 mesh.dp=4 mesh.ep=8")
    work = Workload(config, model, Mesh.of(config.mesh), 1)
    attention, experts = work.collectives[1:3]
    rows_bytes = 2 * (4096 // 2) * 4096 * 2  # two experts for each of a rank's tokens
    added = sum(experts.added_to(work.units[2], split=True)) - work.units[2].whole_s
    counts_s = 3 * work.rates.message_s  # an exchange over ep, and a sum over tp
    assert added == pytest.approx(4 * work.rates.all_to_all(rows_bytes, 8) + counts_s)
    assert attention.ep_s == 0 < sum(attention.tp)


def test_the_search_divides_experts_and_says_what_that_costs():
    plan, model = plan_ahead(composed(f"{MIXTRAL} mesh.pp=1 mesh.dp=8 train.micro_batch_size=1"))
    assert plan.layout.mesh.ep > 1
    whole = planned(f"{ONE_STAGE} mesh.dp=8 mesh.ep=1")
    assert plan.predicted.step_s < whole.predicted.step_s
    show_plan(plan, model, out := io.StringIO())
    shown = " ".join(out.getvalue().split())
    assert "3.16B parameters (1.05B active)" in shown
    assert "1.5 times their even share" in shown
    assert "to the experts' exchanges" in shown


def test_estimates_count_every_kind_of_layer():
    config, model = settled("model=tiny_moe model.layers=4")
    dense = settled("model.layers=4")[1].units[2]
    mixed = replace(model, units=(*model.units[:2], dense, *model.units[3:]))
    work = Workload(config, mixed, Mesh(2), 1)
    whole = work.stashes.choices(1, 9, ("none",))[0]
    assert work.stashes.all_layers(work.modes)[0].kept == pytest.approx(whole.kept)
    assert lower_bounds.recompute_s(work, Option("1f1b", 1, 4, 1)) == 0


def test_cp_is_searched_only_for_long_sequences_and_chosen_where_it_is_faster():
    job = "model=llama3_8b model.layers=4 hardware=h100 train.global_batch_size=1 data.seq_len="

    def sizes(seq_len):
        return {mesh.cp for mesh in possible_meshes(composed(f"{job}{seq_len}"), model)}

    config, model = settled(f"{job}131072 mesh.tp=2")
    assert (sizes(4096), sizes(16384)) == ({1}, {1, 2, 4})
    plan, without = (
        planner.make_plan(config, model, {}),
        planned(f"{job}131072 mesh.tp=2 mesh.cp=1"),
    )
    assert plan.layout.mesh.cp == 4
    assert plan.predicted.step_s < without.predicted.step_s
    assert "context-parallel exchanges" in plan.limit


@pytest.mark.parametrize(
    ("mesh", "experts", "count"),
    [
        (Mesh(cp=2), False, 2),
        (Mesh(cp=2, dp=2), False, 3),
        (Mesh(dp=8, ep=8), True, 2),
        (Mesh(tp=2, dp=4), True, 4),
        (Mesh(tp=2, dp=4, ep=2), True, 3),
        (Mesh(tp=2, cp=2, dp=2, ep=4), True, 6),
    ],
)
def test_axes_that_join_the_same_ranks_count_as_one_group(mesh, experts, count):
    assert communicators(mesh, experts) == count


def test_without_the_grouped_kernel_each_expert_is_a_launch_and_the_host_waits():
    def costs(name):
        job = "model=qwen3_30b_a3b model.layers=1 hardware=h100 mesh=single data.seq_len=256"
        config, model = settled(job, hardware={"gpu_name": name})
        return Workload(config, model, Mesh(), 1).units[2]

    grouped = costs("H100")
    looped = costs("A100")
    launches_s = looped.input_grad_s - grouped.input_grad_s
    assert launches_s >= 2 * 128 * 5e-6
    assert looped.forward_s - grouped.forward_s > launches_s


def test_an_experts_few_rows_cost_a_whole_tile():
    def input_grad_s(tokens):
        job = f"model=qwen3_30b_a3b model.layers=1 hardware=h100 mesh=single data.seq_len={tokens}"
        fast = {"memory_gb_per_s": 1e9, "fp32_tflops": 1e9, "kernel_us": 0}
        return Workload(*settled(job, hardware=fast), Mesh(), 1).units[2].input_grad_s

    assert input_grad_s(256) == pytest.approx(input_grad_s(1024), rel=0.03)  # 16 and 64 rows
    assert input_grad_s(16384) > 8 * input_grad_s(1024)
