"""The names in a run folder's files. Scripts and old folders rely on every one of them."""

import json
from pathlib import Path

import pytest

from tests.planning.plans import planned
from tests.tracking.runs import SimulatedRun
from trainer.config.compose import compose
from trainer.planning.plan import Plan
from trainer.report.page import run_page
from trainer.runs.ownership import is_foreign
from trainer.runs.recuts import read_recuts, write_recuts
from trainer.runs.run import read_run
from trainer.runs.trace import from_trace, to_trace
from trainer.training.preflight import plan_ahead

FIXTURES = Path(__file__).parents[1] / "fixtures"

ALTERNATIVE = "overrides step_s memory_gib verdict"
PLAN = {
    "": """format mesh sequence_parallel schedule chunks microbatches micro_batch_size
        global_batch_size cuts zero fits budget_gib costs stages predicted limit warnings
        overrides runners_up meshes detail""",
    "mesh": "pp tp dp",
    "stages": """params memory_gib weights_gib gradients_gib optimizer_gib activations_gib
        peak_stash utilization work_s recompute_s reduce_s optimizer_s budget_gib
        host_memory_gib""",
    "predicted": """step_s span_s idle_fraction tokens_per_s tflops_per_device mfu device_hours
        days cost""",
    "runners_up": ALTERNATIVE,
    "meshes": ALTERNATIVE,
    "detail": "bounds recompute order unit_costs_s chunk_costs_s transfer_s bill compiled rated",
}
SUMMARY = {
    "": """format name status cause emulated steps planned_steps starts findings measured
        trained_tokens""",
    "findings": "kind stage rank message cost overrides gain",
    "measured": "workload mesh micro_batch_size slowness units_s",
    "mesh": "pp tp dp",
}
WORKLOAD = {
    *("model.layers", "model.hidden", "model.vocab", "model.family", "model.heads"),
    *("model.kv_heads", "model.head_dim", "model.mlp", "model.attention", "model.sliding_window"),
    *("data.seq_len", "lora.rank", "lora.quantize", "hardware.device", "train.precision"),
    *("the number of units", "the number of parameters"),
}
TRACE = {
    "": "format otherData traceEvents",
    "otherData": "step emulated",
    "traceEvents": "ph name cat id ts dur args pid tid",
    "args": "name kind chunk microbatch",
}


def names(value, parent="", found=None):
    """The keys of every object in a JSON value, by the key that holds it. Metrics are left out."""
    found = {} if found is None else found
    for item in value if isinstance(value, list) else [value]:
        for key, inner in item.items() if isinstance(item, dict) else ():
            if "/" not in key:
                found.setdefault(parent, set()).add(key)
                names(inner, key, found)
    return found


def pinned(table):
    return {parent: set(keys.split()) for parent, keys in table.items()}


def released(folder, name):
    return json.loads((FIXTURES / folder / name).read_text())


def test_the_names_in_a_plan():
    plan, _ = plan_ahead(compose(["model=gpt2", "hardware=h100", "hardware.devices=2"]), None)
    assert names(plan.to_json()) == pinned(PLAN)


def test_the_names_in_a_summary_and_a_trace(tmp_path):
    run = SimulatedRun(tmp_path, "model.layers=16", slow_stage=2)
    run.train(1, 8)
    assert names(run.read("summary.json")) == pinned(SUMMARY) | {"workload": WORKLOAD}
    assert names(run.read("trace.json")) == pinned(TRACE)


@pytest.mark.parametrize("folder", ["run", "run-v1"])
def test_a_released_plan_is_written_back_with_every_value_in_its_place(folder):
    stored = released(folder, "plan.json")
    plan = Plan.from_json(stored)
    assert plan.to_json() == stored | {
        "stages": [
            stage | {"budget_gib": stored["budget_gib"], "host_memory_gib": 0}
            for stage in stored["stages"]
        ],
        "predicted": stored["predicted"] | {"days": None, "cost": None},
        "detail": stored["detail"]
        | {"bill": [], "compiled": False, "rated": [1] * len(plan.stages)},
    }
    unit, chunk = plan.unit_costs[1], plan.chunk_costs[0]
    times = [unit.forward_s, unit.input_grad_s, unit.weight_grad_s, unit.selective_s]
    assert stored["detail"]["unit_costs_s"][1] == times
    assert stored["detail"]["chunk_costs_s"][0][1:] == [chunk.input_grad_s, chunk.weight_grad_s]


def test_the_actions_of_a_released_trace_are_written_back():
    stored = released("run", "trace.json")
    actions = [event for event in stored["traceEvents"] if event.get("cat") != "transfer"]
    assert to_trace(from_trace(stored), 3, False)["traceEvents"] == actions


def test_the_times_that_a_released_run_measured_can_be_planned_with():
    model = "model.layers=4 model.hidden=96 model.heads=4 model.mlp=256 data.seq_len=128"
    plan = planned(f"{model} train.micro_batch_size=1 partition.from_run={FIXTURES / 'run'}")
    measured = released("run", "summary.json")["measured"]
    assert plan.to_json()["detail"]["unit_costs_s"] == measured["units_s"]


def test_stored_recuts_are_read_and_written_back(tmp_path, monkeypatch):
    stored = released("recuts-v1", "recuts.json")
    monkeypatch.setattr("trainer.runs.recuts.__version__", stored["version"])
    recuts, plan = read_recuts(FIXTURES / "recuts-v1", stored["plan_inputs"])
    assert Plan.from_json(plan).cuts == recuts[-1].cuts != recuts[-1].old_cuts
    write_recuts(tmp_path, recuts, plan, stored["plan_inputs"])
    assert json.loads((tmp_path / "recuts.json").read_text()) == stored
    assert not is_foreign(tmp_path / "recuts.json")
    assert read_recuts(tmp_path, {"mesh.pp": 8}) == (recuts, None)
    (tmp_path / "recuts.json").write_bytes(bytes(100))
    assert read_recuts(tmp_path, stored["plan_inputs"]) == ((), None)


def test_a_stored_summary_with_recuts_and_experts_gives_a_report():
    run, stored = read_run(FIXTURES / "recuts-v1"), released("recuts-v1", "summary.json")
    assert run.summary.items() >= stored.items()
    assert stored["recuts"] == released("recuts-v1", "recuts.json")["recuts"]
    assert [len(stored["expert_load"][layer]) for layer in ("0", "1")] == [4, 4]
    assert {"ep_s", "expert_imbalance"} <= run.stages[0].keys()
    assert list(run.history.curves["pipeline/recuts"].values) == [0, 0, 0, 0, 1, 1, 1]
    page = run_page(run)
    assert 'id="recuts"' in page and 'id="experts"' in page
