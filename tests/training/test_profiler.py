import io
import json
import os
import threading
from dataclasses import astuple, replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch

from trainer import console
from trainer.config.compose import compose
from trainer.errors import RunError
from trainer.nn.attention import flash, kernels
from trainer.planning.costs.table import Profile, UnitCost
from trainer.planning.planner import make_plan
from trainer.training import profiler, profiles
from trainer.training.describe import describe
from trainer.training.preflight import plan_ahead, ready

TINY = "hardware=cpu mesh.pp=2 model.layers=2 data.seq_len=16 train.global_batch_size=4"


@pytest.fixture
def rounds(monkeypatch, tmp_path):
    """The microbatch size of each round, on a machine that is slower in every round."""
    monkeypatch.setenv("STAGEWISE_CACHE", str(tmp_path))
    monkeypatch.setattr(profiles, "tune_process", lambda ranks: None)
    sizes = []

    def drifting(context, chunks, batch, ballast):
        sizes.append(len(batch.tokens))
        seconds = 1e-3 * sizes[-1] * (1 + len(sizes) / 100)
        return {(unit, use): seconds for unit in range(len(chunks)) for use in "FIW"}

    monkeypatch.setattr(profiler, "_round", drifting)
    return sizes


def job(overrides=""):
    config = ready(compose(f"{TINY} {overrides}".split()), None)
    return config, describe(config)


def test_drift_favours_no_microbatch_size(rounds):
    found = profiler.measure(
        *job(), [1, 2], dict.fromkeys([1, 2], np.arange(16)), torch.device("cpu")
    )
    small, large = (next(iter(found[size].units.values())).forward_s for size in (1, 2))
    assert large / small == pytest.approx(2, rel=0.02)


def test_sizes_are_cached_and_measured_again_together(rounds, tmp_path):
    profiles.local_profiles(*job("train.micro_batch_size=1"))
    assert set(rounds) == {1}
    rounds.clear()
    first = profiles.local_profiles(*job())
    assert set(rounds) == set(first) == {1, 2, 4}
    rounds.clear()
    assert profiles.local_profiles(*job()) == first
    assert not rounds

    next((tmp_path / "profiles").iterdir()).write_text("[")
    assert set(profiles.local_profiles(*job())) == set(rounds) == {1, 2, 4}


@pytest.mark.parametrize(
    ("module", "distribution"),
    [("fla", "fla_core"), ("mamba_ssm", "mamba_ssm"), ("transformers", "transformers")],
)
def test_another_version_of_a_kernels_package_is_profiled_again(
    rounds, monkeypatch, tmp_path, module, distribution
):
    one = job("train.micro_batch_size=1")
    profiles.local_profiles(*one)
    for version in ("98.0", "99.0"):
        info = tmp_path / version / f"{distribution}-{version}.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: {distribution}\nVersion: {version}\n")
        (tmp_path / version / f"{module}.py").touch()
        monkeypatch.syspath_prepend(tmp_path / version)
        rounds.clear()
        profiles.local_profiles(*one)
        assert rounds


def test_another_attention_kernel_is_profiled_again(rounds, monkeypatch):
    for name, is_new in (("one", True), ("another", True), ("one", False)):
        chosen = flash.Choice(name, None, ())
        monkeypatch.setattr(kernels, "choice", lambda *_, chosen=chosen: chosen)
        rounds.clear()
        profiles.local_profiles(*job("train.micro_batch_size=1"))
        assert bool(rounds) == is_new


@pytest.fixture
def timed_documents(monkeypatch, tmp_path):
    """The lengths of the documents in each microbatch of one sequence that is timed."""
    monkeypatch.setenv("STAGEWISE_CACHE", str(tmp_path))
    monkeypatch.setattr(profiles, "tune_process", lambda ranks: None)
    seen = []

    def noting(context, chunks, batch, ballast):
        seen.append(batch.documents and batch.documents.lengths)
        return {(unit, use): 1e-3 for unit in range(len(chunks)) for use in "FIW"}

    monkeypatch.setattr(profiler, "_round", noting)
    return seen


def test_attention_is_timed_on_the_documents_that_training_will_see(timed_documents, tmp_path):
    for letters, longest in ((3, 4), (7, 8)):  # the second must not be served from the cache
        path = tmp_path / f"{letters}.jsonl"
        path.write_text((json.dumps({"text": "x" * letters}) + "\n") * 200)
        timed_documents.clear()
        profiles.local_profiles(*job(f"data.path={path} data.eos_id=0 train.micro_batch_size=1"))
        assert {tuple(lengths or ()) for lengths in timed_documents} == {
            (longest,) * (16 // longest)
        }


def test_without_its_data_a_plan_still_times_the_packed_kernel(timed_documents, tmp_path):
    absent = f"{TINY} data.path={tmp_path}/later.jsonl train.micro_batch_size=1"
    plan_ahead(compose(absent.split()))
    assert timed_documents and all(timed_documents)
    timed_documents.clear()
    plan_ahead(compose(f"{absent} data.document_mask=false".split()))
    assert timed_documents and not any(timed_documents)


def test_running_out_of_memory_drops_sizes_and_at_last_names_a_way_out(rounds, monkeypatch):
    timed, most = profiler._round, [2]

    def tight(context, chunks, batch, ballast):
        if len(batch.tokens) > most[0]:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return timed(context, chunks, batch, ballast)

    monkeypatch.setattr(profiler, "_round", tight)
    assert set(profiles.local_profiles(*job())) == {1, 2}
    most[0] = 0
    with pytest.raises(RunError, match="Use partition=analytic"):
        plan_ahead(compose(f"{TINY} model.hidden=32".split()))
    assert plan_ahead(compose(f"{TINY} model.hidden=32 partition=analytic".split()))[0].fits


def even_profile(model, seconds):
    return Profile(dict.fromkeys(model.blocks, UnitCost(seconds, seconds, seconds)), seconds / 1e6)


def test_a_plan_is_profiled_beside_the_other_ranks_load_and_cached_by_it(rounds, monkeypatch):
    timed, loads = profiler._round, set()

    def counting(*args):
        loads.add(sum(thread.name == "load" for thread in threading.enumerate()))
        return timed(*args)

    monkeypatch.setattr(profiler, "_round", counting)
    monkeypatch.setattr(profiles.os, "sched_getaffinity", lambda _: range(3))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    for stages, others in ((1, 0), (2, 1), (4, 2)):
        loads.clear()
        profiles.local_profiles(*job(f"mesh.pp={stages} train.micro_batch_size=1"))
        assert loads == {others}
    assert not any(thread.name == "load" for thread in threading.enumerate())


def test_the_slower_of_two_ranks_counts_but_not_one_faulty_device_among_many():
    model = job()[1]
    for ranks, expected in (((1, 2), 2), ((1, 1, 1, 9), 1)):
        found = profiles.joined(model, [{1: even_profile(model, seconds)} for seconds in ranks])
        assert [cost.forward_s for cost in found[1].units.values()] == pytest.approx([expected] * 4)


def on_unlike_hosts(world, overrides, failing=None):
    """Rank 1 stands for a host of another kind, which takes twice as long."""
    from trainer.training.session import shared_plan

    config, model = job(overrides)
    measured = []

    def measure(config, model, sizes, positions, device):
        measured.append(sizes)
        if world.rank == failing:
            raise RunError("The device ran out of memory.")
        return {size: even_profile(model, 1e-3 * size * (1 + world.rank)) for size in sizes}

    with pytest.MonkeyPatch.context() as patch:
        device = profiles.Device(f"kind {world.rank}", f"host {world.rank}")
        patch.setattr(profiles, "describe_device", lambda *_: device)
        patch.setattr(profiler, "measure_those_that_fit", measure)
        try:
            return shared_plan(config, model, world), len(measured)
        except RunError as error:
            return str(error)


def test_each_kind_of_device_is_profiled_once_on_a_rank_of_its_own(pool, monkeypatch, tmp_path):
    monkeypatch.setenv("STAGEWISE_CACHE", str(tmp_path))
    given = "model.layers=8 schedule=1f1b train.global_batch_size=16"
    assert pool(2).run(on_unlike_hosts, given, 1) == ["The device ran out of memory."] * 2
    for times in (1, 0):  # the second plan comes from the cache
        (plan, first), (same, second) = pool(2).run(on_unlike_hosts, given)
        assert (first, second) == (times, times)
        assert plan == same and plan.rated == pytest.approx((1, 2)) and plan.cuts[0] > 5


def plan_of_modules_that_print_their_process(world):
    from trainer.training.session import shared_plan

    with patch.object(torch.nn.Linear, "extra_repr", lambda _: f"in process {os.getpid()}"):
        target = "model=custom model._target_=tests.users_models.awkward"
        config = ready(compose(f"{target} mesh.pp=2 data.seq_len=16".split()), world.size)
        model = describe(config)
    with patch.object(profiles, "describe_device", lambda *_: profiles.Device("a", "b", busy=2)):
        return set(model.blocks), shared_plan(config, model, world)


def test_ranks_join_their_profiles_although_their_cost_keys_differ(pool):
    (keys, plan), (other_keys, same) = pool(2).run(plan_of_modules_that_print_their_process)
    assert keys != other_keys
    assert plan == same and plan.costs == "profiled"


def test_under_hardware_auto_each_gpu_has_its_own_times_and_memory(monkeypatch, tmp_path):
    cards = [
        SimpleNamespace(name=name, uuid=name, total_memory=gib * 2**30)
        for name, gib in (("slow and small", 24), ("fast and large", 40))
    ]
    config, model = job("model.layers=8 schedule=1f1b train.global_batch_size=16")
    hardware = replace(config.hardware, kind="auto", device="cuda", memory_gib=24)
    config = replace(config, hardware=hardware)

    def measure(config, model, sizes, positions, device):
        return {size: even_profile(model, 1e-3 * size * (2 - device.index)) for size in sizes}

    monkeypatch.setenv("STAGEWISE_CACHE", str(tmp_path))
    monkeypatch.setattr(profiles, "tune_process", lambda ranks: None)
    monkeypatch.setattr(profiles, "usable_gpu", lambda index: torch.device("cuda", index))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda place: cards[place.index])
    monkeypatch.setattr(profiler, "measure_those_that_fit", measure)
    plan = make_plan(config, model, profiles.local_profiles(config, model))
    assert plan.rated == pytest.approx((2, 1)) and plan.cuts[0] < 3
    small, large = (stage.budget_gib for stage in plan.stages)
    assert 18 < small < 24 < large < 40


@pytest.mark.parametrize(
    ("cards", "shares_gib"), [("aa", [12, 12]), ("aaab", [8, 8]), ("aabc", [12, 24])]
)
def test_ranks_that_share_a_gpu_are_planned_for_their_share(monkeypatch, cards, shares_gib):
    config, model = job(f"mesh.dp={len(cards) // 2} partition=analytic")
    config = replace(config, hardware=replace(config.hardware, kind="auto", device="cuda"))
    devices = [profiles.Device("a kind", name, 24.0) for name in cards]
    world = SimpleNamespace(
        device=torch.device("cuda"), on_nccl=False, all_gather=lambda _: devices
    )
    monkeypatch.setattr(profiles, "describe_device", lambda *_: devices[0])
    plan = make_plan(profiles.with_shared_budgets(config, world), model, {})
    reserve_gib = 1.5 + 0.5 * (3 + (len(cards) > 2))
    wanted = [0.95 * share - reserve_gib for share in shares_gib]
    assert [stage.budget_gib for stage in plan.stages] == pytest.approx(wanted)
    given = replace(config, memory=replace(config.memory, budget_gib=20))
    assert profiles.with_shared_budgets(given, world) == given


@pytest.mark.parametrize(
    "overrides",
    ["mesh.cp=2", "model=tiny_moe mesh.dp=2 mesh.ep=2", "lora.rank=4 lora.quantize=nf4"],
)
def test_one_rank_times_its_part_of_any_mesh_and_of_4_bit_weights(overrides, monkeypatch):
    monkeypatch.setattr(profiler, "_MOST_ROUNDS", 2)
    config, model = job(overrides)
    (found,) = profiler.measure(
        config, model, [1], {1: np.arange(16)}, torch.device("cpu")
    ).values()
    layers = [found.units[unit.cost_key] for unit in model.units[1:-1]]
    assert all(min(astuple(cost)) > 0 for cost in layers)


def resumed_plans(world):
    from trainer.training import compiling
    from trainer.training.session import shared_plan

    config, model = job("partition=analytic")
    checks = []

    def plan(builds, stored=None):
        def settle(config, model, world):
            checks.append(builds)
            return replace(config, model=replace(config.model, compile=builds))

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(compiling, "settle", settle)
            return shared_plan(config, model, world, stored and stored.to_json())

    eager, fused = plan(False), replace(plan(True), limit="as stored")
    again = plan(True, fused), plan(False, fused), plan(True, eager)
    return [(each.layout.compiled, each.limit == "as stored") for each in again], checks


def test_a_stored_plan_is_made_again_only_if_its_kernels_no_longer_build(pool):
    for plans, checks in pool(2).run(resumed_plans):
        assert plans == [(True, True), (False, False), (False, False)]
        assert checks == [False, True, True, False]


def _verified_after_a_slow_profile(world, cache, as_json):
    from trainer.verify.run import verify

    measure, shown = profiler.measure_those_that_fit, io.StringIO()

    def slowly(*args):
        for timer in threading.enumerate():
            if isinstance(timer, threading.Timer):
                timer.join()
        return measure(*args)

    with (
        patch.dict(os.environ, STAGEWISE_CACHE=cache),
        patch.object(profiles, "_PATIENCE_S", 0),
        patch.object(profiler, "measure_those_that_fit", slowly),
        patch.object(console, "_terminal", shown),
    ):
        verify(job()[0], world, as_json, lambda values: None)
    return shown.getvalue()


def test_a_slow_profile_is_announced_but_not_within_json(pool, tmp_path):
    text, as_json = (
        pool(2).run(_verified_after_a_slow_profile, str(tmp_path / str(wanted)), wanted)[0]
        for wanted in (False, True)
    )
    assert "still being timed" in text
    assert json.loads(as_json)["matches"]
