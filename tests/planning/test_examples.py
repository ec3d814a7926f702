"""Plans for examples, whose steps are trees of any size."""

import io
import json
import re
import shlex
from dataclasses import replace
from statistics import fmean

import pytest

from tests.planning.chats import write_chats
from tests.planning.plans import changed, planned, settled
from trainer.cli import main
from trainer.config import stored
from trainer.data.prepare import open_data
from trainer.data.tree.step import lay_out
from trainer.planning import planner
from trainer.planning.costs.measured import Measured
from trainer.planning.costs.workload import Workload
from trainer.planning.hardware import GIB
from trainer.planning.memory.peak import LiveActivations
from trainer.planning.plan import Plan
from trainer.planning.steps.batching import Steps
from trainer.report.plan import show_plan

SMALL = "model.layers=4 model.hidden=64 data.seq_len=256 data.max_len=8192 partition=analytic"
PLAIN = "schedule=1f1b memory=none"


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return f"{SMALL} {write_chats(tmp_path_factory.mktemp('chats'))} train.global_batch_size=7"


def epoch(config, model, plan):
    """Lay out every step of two epochs."""
    data = open_data(config, model.vocab)[0]
    layout = plan.layout
    size = layout.global_batch_size
    firsts = range(0, 2 * data.epoch_length, size)
    return [lay_out(data.read_examples(n, size), layout.batching, layout.mesh.dp) for n in firsts]


def shown(overrides):
    config, model = settled(overrides)
    stream = io.StringIO()
    show_plan(planner.make_plan(config, model, {}), model, stream)
    return " ".join(stream.getvalue().split())


@pytest.mark.parametrize(
    ("overrides", "count", "limit"),
    [
        ("mesh.dp=2", None, None),
        ("schedule.microbatches=3 mesh.dp=2", 3, None),
        ("train.micro_batch_size=2 schedule.share_prefixes=false", 4, None),
        ("train.micro_batch_tokens=200 mesh.tp=2 mesh.cp=2", None, 200),
        ("train.micro_batch_tokens=200 schedule.open_trunks=0", None, 200),
        ("train.micro_batch_tokens=64 mesh.dp=2 schedule.share_prefixes=false", None, 64),
        ("train.micro_batch_tokens=32 schedule.open_trunks=1 mesh.dp=3", None, None),
        ("schedule.microbatches=5 schedule.open_trunks=2", 5, None),
    ],
)
def test_no_step_exceeds_what_was_asked_or_planned(chats, overrides, count, limit):
    config, model = settled(f"{chats} {PLAIN} {overrides}")
    plan = planner.make_plan(config, model, {})
    mesh = plan.layout.mesh
    bounds = Steps(plan.layout.batching, plan.steps, mesh.dp)
    steps = epoch(config, model, plan)
    assert plan.layout.global_batch_size == 7
    for step in steps:
        assert step.count == count if count else step.count <= bounds.most_microbatches
        assert step.tokens.max() <= bounds.fullest.tokens
        assert step.tokens.sum(axis=1).max() <= bounds.most_replica_tokens
        assert not (step.tokens % (mesh.tp * mesh.cp)).any()
        is_bounded = (step.documents > 1) | plan.layout.batching.slices
        assert not limit or (step.tokens[is_bounded] <= limit).all()
        assert step.borrowed_tokens.max() <= bounds.fullest.past
    for name in ("document_tokens", "trained_tokens", "tokens"):
        mean = fmean(getattr(step, name).sum() for step in steps)
        planned_mean = getattr(plan.steps, name if name != "tokens" else "computed_tokens")
        assert planned_mean == pytest.approx(mean, rel=0.1)


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "interleaved", "zb_h1", "zb_v", "v_half"])
@pytest.mark.parametrize("trunks", [0, 4])
def test_the_memory_holds_a_step_of_any_number_of_microbatches(chats, schedule, trunks):
    asked = "mesh.pp=3 schedule.microbatches=2 train.micro_batch_tokens=384 memory=none"
    config, model = settled(f"{chats} {asked} schedule={schedule} schedule.open_trunks={trunks}")
    plan = planner.make_plan(config, model, {})
    work = Workload.of_plan(config, model, plan)
    assert work.steps.most_microbatches > 16
    for count in range(2, 17):
        layout = plan.layout.with_microbatches(count)
        for number, (stage, program) in enumerate(zip(plan.stages, layout.programs, strict=True)):
            chunks = layout.schedule.chunks_of(number)
            live = LiveActivations(chunks, work.buffer_bytes, work.input_bytes)
            live.walk(program)
            stashes = [work.stashes.chosen(layout.units(c), layout.recompute) for c in chunks]
            assert live.peak(stashes) <= stage.activations_gib * GIB * (1 + 1e-9), count


@pytest.mark.parametrize(
    "overrides",
    [
        "",
        "train.micro_batch_size=2",
        "train.micro_batch_tokens=300",
        "train.micro_batch_tokens=100",
        "schedule.microbatches=4 schedule.open_trunks=1",
    ],
)
def test_the_pins_and_the_stored_form_give_the_plan_again(chats, overrides):
    job = f"{chats} schedule=zb_h1 {overrides}"
    plan = planned(job)
    pinned = planned(f"{job} {' '.join(plan.pins)}")
    assert (pinned.layout, pinned.stages) == (plan.layout, plan.stages)
    assert Plan.from_json(json.loads(json.dumps(plan.to_json()))) == plan


def test_microbatches_leave_an_inherited_global_batch_of_chats_alone(chats, tmp_path, capsys):
    def global_batch(job, change):
        (tmp_path / "resolved.yaml").write_text(stored.dump(settled(f"{job} {PLAIN}")[0]))
        assert main(["plan", "--json", "--from", str(tmp_path), change]) == 0
        return json.loads(capsys.readouterr().out)["global_batch_size"]

    assert global_batch(chats, "schedule.microbatches=3") == 7
    assert global_batch(chats, "train.micro_batch_size=2") == 7
    assert global_batch(f"{SMALL} train.global_batch_size=7", "schedule.microbatches=3") == 3


def test_trunks_let_many_microbatches_share_and_fixed_ones_are_not_sliced(chats):
    job = f"{chats} {PLAIN} model.hidden=256 train.global_batch_size=16 schedule.microbatches=8"
    lending = planned(job)
    apart = planned(f"{job} schedule.open_trunks=0")
    assert lending.layout.schedule.lead.trunks == lending.layout.batching.open_trunks > 0
    assert not lending.layout.batching.slices
    distinct = lending.steps.distinct_tokens
    assert lending.steps.computed_tokens < 1.1 * distinct < 0.85 * apart.steps.computed_tokens
    assert lending.predicted.step_s < 0.85 * apart.predicted.step_s
    assert lending.timeline().trunks


def test_short_chats_that_share_nothing_get_no_trunks(tmp_path):
    data = write_chats(tmp_path, count=400, prompt=0, most_turns=1)
    assert not planned(f"{SMALL} {data} train.global_batch_size=32").layout.batching.open_trunks


def test_one_long_chat_a_step_is_sliced(tmp_path):
    data = write_chats(tmp_path, count=4, prompt=2000, most_turns=1)
    job = f"{SMALL} {PLAIN} {data} model.hidden=256 train.global_batch_size=1"
    sliced = planned(job)
    assert sliced.layout.batching.slices and sliced.layout.schedule.microbatches >= 4
    whole = planned(f"{job} schedule.microbatches=4")
    assert sliced.predicted.step_s < 0.75 * whole.predicted.step_s


def test_sharing_asks_for_few_microbatches_and_memory_for_many(chats):
    job = f"{chats} {PLAIN} train.global_batch_size=16 schedule.open_trunks=0"
    shared = planned(job)
    unshared = planned(f"{job} schedule.share_prefixes=false")
    assert shared.layout.schedule.microbatches < unshared.layout.schedule.microbatches
    assert shared.predicted.step_s < 0.7 * unshared.predicted.step_s
    assert shared.predicted.tokens_per_s * shared.predicted.step_s == pytest.approx(
        unshared.steps.document_tokens
    )
    tight = planned(job, memory={"budget_gib": 0.7 * shared.stages[0].memory_gib})
    assert tight.layout.schedule.microbatches > shared.layout.schedule.microbatches


def test_the_head_is_priced_on_the_trained_tokens(chats):
    plan = planned(f"{chats} {PLAIN} model.vocab=32768 schedule.microbatches=1")
    typical = plan.steps.typical
    rows = (
        f"{SMALL} {PLAIN} model.vocab=32768 schedule.microbatches=1 data.seq_len={typical.tokens}"
    )
    share = plan.unit_costs[-1].whole_s / planned(rows).unit_costs[-1].whole_s
    assert share == pytest.approx(typical.targets / typical.tokens, abs=0.1)
    assert share < 0.6


def test_a_microbatch_that_cannot_be_filled_is_priced(chats):
    """One chat has at most a document for each replica, so further microbatches stay empty."""
    job = f"{chats} {PLAIN} model.hidden=512 train.global_batch_size=1 mesh.dp=4"
    single, plan = (planned(job, schedule={"microbatches": count}) for count in (1, 4))
    assert plan.predicted.step_s >= single.predicted.step_s
    assert "to uneven microbatches" in plan.limit


def test_each_size_of_a_ramp_keeps_the_limit_and_is_billed_at_its_own_time(chats):
    job = f"{chats} {PLAIN} train.global_batch_size=16 schedule.microbatches=4 train.steps=10"
    config, model = settled(job, train={"batch_ramp": [[4, 5]]})
    plan = planner.make_plan(config, model, {})
    small = planner.with_batch(config, model, plan, 5)
    assert (small.layout.global_batch_size, small.layout.batching.microbatches) == (5, 2)
    assert small.layout.batching.max_tokens == plan.layout.batching.max_tokens
    assert all(a.memory_gib <= b.memory_gib for a, b in zip(small.stages, plan.stages, strict=True))
    cuts = {"kind": "manual", "cuts": list(plan.cuts)}
    direct = planned(f"{job} train.global_batch_size=5 schedule.microbatches=2", partition=cuts)
    assert small.predicted.step_s == pytest.approx(direct.predicted.step_s, rel=0.15)
    total_s = 4 * small.predicted.step_s + 6 * plan.predicted.step_s
    assert plan.predicted.days == pytest.approx(total_s / 86_400)


def test_planning_again_on_measured_times_needs_no_data_and_keeps_the_batching(chats):
    config, model = settled(f"{chats} {PLAIN} train.micro_batch_tokens=400")
    plan = planner.make_plan(config, model, {})
    gone = changed(config, data={"path": "/nowhere.jsonl"})
    slower = planner.replan(gone, model, plan, slowness=(1, 3))
    assert slower.layout.batching == plan.layout.batching and slower.cuts > plan.cuts


def test_a_runs_times_give_its_step_again_where_the_limit_adds_microbatches(chats, tmp_path):
    job = f"{chats} {PLAIN} schedule.microbatches=2 train.micro_batch_tokens=300"
    config, model = settled(job)
    plan = planner.make_plan(config, model, {})
    layout = plan.layout
    assert layout.schedule.microbatches > 2 * layout.batching.microbatches
    measured = Measured(plan.unit_costs, (1.0, 1.0), layout.micro_batch_size, 1)
    summary = {"format": 1, "measured": measured.to_json(config, model, layout)}
    (tmp_path / "summary.json").write_text(json.dumps(summary))
    again = planned(f"{job} partition=profile partition.from_run={tmp_path}")
    assert again.predicted.step_s == pytest.approx(plan.predicted.step_s, rel=1e-3)


def test_a_stored_plan_is_not_used_for_rows_or_for_longer_documents(chats, tmp_path):
    config, model = settled(f"{chats} {PLAIN}")
    plan = planner.make_plan(config, model, {})
    assert planner.suits_data(config, model, plan)
    assert not planner.suits_data(config, model, planned(f"{SMALL} {PLAIN}"))
    assert not planner.suits_data(*settled(f"{SMALL} {PLAIN}"), plan)
    shorter = replace(plan.steps, longest_document=plan.steps.longest_document - 1)
    assert not planner.suits_data(config, model, replace(plan, steps=shorter))


def test_the_plan_says_what_is_shared_and_what_cannot_be(chats):
    text = shown(f"{chats} {PLAIN} train.micro_batch_tokens=256")
    counts = re.search(
        r"about (\S+) tokens in its documents, computes (\S+) and trains on (\S+)\.", text
    )
    document, computed, trained = (int(count.replace(",", "")) for count in counts.groups())
    assert document > computed > trained > 0
    assert f"Sharing prefixes saves {1 - computed / document:.0%}"[:-2] in text
    assert re.search(r"reads the keys of up to \d earlier ones?, and may end inside a doc", text)
    assert "a longer document" not in text
    text = shown(f"{chats} {PLAIN} train.micro_batch_tokens=256 schedule.open_trunks=0")
    assert "a longer document has one of its own" in text
    text = shown(f"{chats} {PLAIN} model.dropout=0.1")
    assert re.search(r"cannot share prefixes, because its dropout .* data\.turns=joined", text)
    assert "turns=joined" not in shown(f"{chats} {PLAIN} model.dropout=0.1 data.turns=joined")


def test_a_document_that_fits_nowhere_is_answered_with_a_limit_that_works(tmp_path):
    data = write_chats(tmp_path, count=8, prompt=0, most_turns=1, longest_answer=6000)
    job = f"{SMALL} {data} schedule.microbatches=2 train.global_batch_size=4"
    job += " hardware.memory_gib=0.03 schedule=1f1b"
    with pytest.raises(planner.DoesNotFit) as refusal:
        settled(job)
    way_out = re.search(r"cutting longer chats short.*tokens/s: (.*)", str(refusal.value))[1]
    assert "data.max_len=" in way_out
    assert planned(f"{job} {' '.join(shlex.split(way_out))}").fits


def test_data_that_is_not_prepared_is_planned_on_a_stated_assumption(tmp_path, monkeypatch):
    monkeypatch.setattr("trainer.data.corpus._QUICK_BYTES", 0)
    plan = planned(f"{SMALL} {PLAIN} {write_chats(tmp_path, count=4)} train.global_batch_size=7")
    assert plan.steps.document_tokens == 7 * 256
    assert "stagewise prepare" in plan.warnings[0]


def test_a_limit_on_tokens_bounds_a_microbatch_of_rows():
    job = f"{SMALL} {PLAIN} mesh=single"
    assert planned(job).layout.micro_batch_size > 2
    assert planned(f"{job} train.micro_batch_tokens=700").layout.micro_batch_size == 2
    assert len(planned(f"{job} train.micro_batch_tokens=255").layout.slices) == 2
