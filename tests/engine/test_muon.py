"""Muon works on whole matrices, whatever the mesh."""

import math
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import cases
from tests.planning.plans import planned, settled
from tests.training.runs import TINY, column, train_on_rank
from trainer.config.compose import compose
from trainer.config.schema import OptimConfig
from trainer.errors import InputError
from trainer.models.parameters import Matrices, ParamSpec
from trainer.models.units import UnitSpec
from trainer.optimizers import optimizer_of
from trainer.optimizers.owners import Run, matrix_values, plan_rounds
from trainer.training.preflight import ready

MUON = "optim=muon optim.lr=3e-3 model.layers=2"
MIXTURE = "model=tiny_moe model.hidden=32 model.expert_mlp=24"
RULE = optimizer_of(OptimConfig("muon")).matrix_rule


def _as_plain_parameters(name, tensor):
    """Views of the matrices in a native parameter, or else of the parameter."""
    if name.endswith("gate_up_proj.weight"):
        return [half for expert in tensor for half in expert.chunk(2)]
    return list(tensor) if tensor.dim() == 3 else [tensor]


def _against_torch(world, rounds):
    """The largest error of a parameter's change in three steps, relative to that change."""
    store = cases.session(world, f"mesh=single {MIXTURE} {MUON}").engine.store
    first = {name: weight.detach().clone() for name, weight in store.weights.items()}
    theirs = {name: weight.clone() for name, weight in first.items()}
    views = {name: _as_plain_parameters(name, weight) for name, weight in theirs.items()}
    matrices = [view for name in views if "_proj" in name for view in views[name]]
    others = [views[name][0] for name in views if "_proj" not in name]
    groups = [{"params": [other], "weight_decay": 0.1 * (other.dim() > 1)} for other in others]
    optimizers = (
        torch.optim.Muon(matrices, 0.02, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(groups, 0.02, betas=(0.9, 0.95)),
    )
    generator = torch.Generator().manual_seed(0)
    for divisor in (1.0, 5.0, 2.0):
        for fragment in store.fragments():
            name = fragment.param.name
            gradient = fragment.gradient.normal_(generator=generator).view(fragment.param.shape)
            for view, own in zip(views[name], _as_plain_parameters(name, gradient), strict=True):
                view.grad = own / divisor
        store.step(0.02, divisor)
        with patch.object(
            torch.Tensor, "bfloat16", torch.Tensor.bfloat16 if rounds else torch.Tensor.clone
        ):
            for optimizer in optimizers:
                optimizer.step()
    return max(
        float((store.weights[name].detach() - weight).norm() / (weight - first[name]).norm())
        for name, weight in theirs.items()
    )


def test_the_update_is_that_of_torch_but_for_its_rounding(pool):
    assert pool(1).run(_against_torch, False)[0] < 2e-5
    assert pool(1).run(_against_torch, True)[0] < 0.08


def _shard_by_shard(self):
    for fragment in self._own.values():
        shard = fragment.gradient.view(1, *fragment.shard.shape(fragment.param.shape))
        shard.copy_(RULE.transform(shard))


def _with_a_shared_matrix(model):
    """The second layer's attention takes the first one's output projection."""
    first, second = (unit for unit in model.units if unit.kind == "attention")
    tied = UnitSpec.of(
        second.name, second.block, **{"o_proj.weight": f"{first.name}.o_proj.weight"}
    )
    return replace(model, units=tuple(tied if unit is second else unit for unit in model.units))


def _shared_between_stages(world):
    from trainer.engine.engine import Engine

    job = f"{MUON} mesh.pp=2 mesh.dp=2 partition=manual partition.cuts=[1]"
    config, model, plan = cases.planned(world, job)
    store = Engine(config, _with_a_shared_matrix(model), plan.layout, world).store
    (name,) = (name for name in store.weights if name.endswith("o_proj.weight"))
    for fragment in store.fragments():
        if fragment.param.name == name:
            fragment.gradient.copy_(torch.arange(len(fragment.gradient)).add(fragment.offset).sin())
    before = store.weights[name].detach().clone()
    with patch.object(type(RULE), "transform", side_effect=RULE.transform) as transform:
        store.step(1.0, 1.0)
    iterated = sum(len(call.args[0]) for call in transform.call_args_list)
    return (store.weights[name] - 0.9 * before).detach().numpy(), iterated


def test_a_matrix_that_two_stages_share_is_iterated_once(pool):
    changes, iterated = zip(*pool(4).run(_shared_between_stages), strict=True)
    assert all((change == changes[0]).all() for change in changes) and abs(changes[0]).max() > 0.01
    assert sum(iterated) == 2 * 7 - 1


def _verified(world, overrides, planted=False):
    """verify's check, and the shapes of the matrices that this rank has iterated on."""
    from trainer.engine.matrices import WholeMatrices
    from trainer.verify.run import compare

    config, model, plan = cases.planned(world, f"{overrides} {MUON}")
    shapes = Counter()
    transform = type(RULE).transform

    def counting(self, directions):
        shapes[tuple(directions.shape[1:])] += len(directions)
        return transform(self, directions)

    with ExitStack() as stack:
        stack.enter_context(patch.object(type(RULE), "transform", counting))
        # Even a tiny model then takes several rounds, exchanges and offloaded pieces.
        stack.enter_context(patch("trainer.optimizers.owners._ROUND_VALUES", 1))
        stack.enter_context(patch("trainer.engine.offload.PIECE_VALUES", 3000))
        stack.enter_context(patch("trainer.verify.run.STEPS", 1))
        if planted:
            stack.enter_context(patch.object(WholeMatrices, "transform", _shard_by_shard))
        checks = compare(config, model, plan.layout, world)
    wanted = Counter()
    for param in model.params.values():
        for shape in param.map_shapes:
            wanted[shape] += 2 * param.numel // matrix_values(param)  # in two steps
    return checks, shapes, wanted


@pytest.mark.parametrize(
    "layout",
    [
        "mesh.pp=1 mesh.tp=2 mesh.dp=2 model.mlp=37 model.kv_heads=1 "
        "deepspeed.reduce_bucket_size=1",
        "mesh.pp=1 mesh.tp=2 mesh.dp=2 memory.zero=0 train.precision=bf16",
        "mesh.pp=2 mesh.cp=2 mesh.dp=1 model.tie_embeddings=true memory.offload=optimizer",
        f"{MIXTURE} model.experts=6 mesh.pp=1 mesh.tp=2 mesh.dp=2 mesh.ep=2",
    ],
    ids=["uneven tp and ZeRO-1", "ZeRO-0 in bf16", "cp, tied and offloaded", "experts"],
)
def test_every_mesh_gives_the_plain_update_and_iterates_each_matrix_once(pool, layout):
    checks, shapes, wanted = zip(*pool(4).run(_verified, layout), strict=True)
    assert checks[0][-1].quantity == "muon"
    assert [check for check in checks[0] if not check.matches] == []
    assert sum(shapes, Counter()) == wanted[0]
    assert all(shapes), "a rank owns nothing"


def test_verify_catches_an_update_that_works_shard_by_shard(pool):
    layout = "mesh.pp=2 mesh.tp=2 mesh.dp=1 train.precision=bf16"
    checks, _, _ = pool(4).run(_verified, layout, True)[0]
    assert [check.quantity for check in checks if not check.matches] == ["muon"]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.integers(1, 4), st.integers(2, 9), st.integers(2, 9)), min_size=1),
    st.integers(1, 7),
    st.integers(1, 2),
)
def test_owners_are_balanced_and_their_rounds_are_bounded(shapes, parts, copies):
    held = {}
    for number, shape in enumerate(shapes):
        param = ParamSpec(str(number), shape, matrices=Matrices())
        edges = [part * param.numel // parts for part in range(parts + 1)]
        runs = (Run(r, edges[r % parts], edges[r % parts + 1]) for r in range(parts * copies))
        held[param] = [run for run in runs if run.start < run.stop]
    with patch("trainer.optimizers.owners._ROUND_VALUES", 100):
        rounds = plan_rounds(RULE, held, parts * copies)
    loads = Counter()
    for tasks in rounds:
        owned = Counter()
        for task in tasks:
            places = [place for run in task.sources() for place in range(run.start, run.stop)]
            assert places == list(range(task.start, task.start + matrix_values(task.param)))
            owned[task.owner] += len(places)
            loads[task.owner] += RULE.flops(*task.param.shape[1:])
        assert max(owned.values()) <= 100
    assert loads.total() == sum(count * RULE.flops(*shape) for count, *shape in shapes)
    dearest = max(RULE.flops(*shape) for _, *shape in shapes)
    assert max(loads.values()) <= loads.total() / (parts * copies) + dearest


def test_experts_that_are_whole_on_a_rank_stay_there():
    param = ParamSpec("experts", (8, 4, 4), matrices=Matrices())
    runs = [Run(rank, 32 * rank, 32 * rank + 32) for rank in range(4)]
    (tasks,) = plan_rounds(RULE, {param: runs}, 4)
    assert [task.owner for task in tasks] == [0, 0, 1, 1, 2, 2, 3, 3]


@pytest.fixture
def train(pool, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def start(folder, overrides, *mishap):
        job = f"{TINY} {MUON} optim.decay_steps=5 train.micro_batch_size=1 run.dir={folder}"
        config = ready(compose(f"{job} {overrides}".split()))
        assert pool(4).run(train_on_rank, config, *mishap or [None])[0].result == 0
        return column("train/loss", folder)

    return start


def _saved_bytes(folder):
    files = sorted(Path(folder, "checkpoints/step-5").glob("rank-*"))
    return [file.read_bytes() for file in files]


def test_a_run_resumes_with_the_same_bits_and_on_another_mesh(train):
    mesh = "mesh.pp=1 mesh.tp=2 mesh.dp=2"
    whole = train("whole", f"{mesh} train.steps=5 checkpoint.every=2 checkpoint.keep=3")
    resume = "train.steps=5 checkpoint.resume=whole/checkpoints/step-2"
    assert train("same", f"{mesh} {resume}") == whole[2:]
    assert _saved_bytes("same") == _saved_bytes("whole") != []
    other = train("other", f"mesh.pp=2 mesh.dp=2 memory.zero=0 memory.offload=optimizer {resume}")
    assert other == pytest.approx(whole[2:], rel=1e-5)
    with pytest.raises(InputError, match=r"(?s)optim was muon and is now adamw.*init_from="):
        ready(compose(f"{TINY} {mesh} run.dir=whole train.steps=6".split()))


def test_a_recut_moves_the_momentum_and_finds_new_owners(train):
    from tests.training.test_rebalance import checked_recuts

    job = "mesh.pp=2 mesh.dp=2 partition=manual partition.cuts=[1] train.steps=5"
    moved = train("moved", f"{job} partition.rebalance=true", checked_recuts, {2: [0.5]})
    assert column("pipeline/recuts", "moved")[-1] == 1
    assert moved == pytest.approx(train("stayed", job), rel=1e-5)


@pytest.mark.parametrize("other", ["lora.rank=4", "model=custom model._target_=a.b"])
def test_what_has_no_trained_matrices_is_refused(other):
    with pytest.raises(InputError, match=r"optim=muon does not .* Use optim=adamw"):
        compose(f"optim=muon {other}".split())
    compose(f"optim=adamw {other}".split())


def test_the_plan_knows_the_smaller_state_and_the_dearer_update():
    job = "model=llama3_8b hardware=h100 partition=analytic mesh.pp=1 mesh.tp=2 schedule=1f1b"
    adamw, muon, wider = (
        planned(f"{job} optim={kind} mesh.dp={dp}").stages[0]
        for kind, dp in [("adamw", 2), ("muon", 2), ("muon", 4)]
    )
    matrices = [p for name, p in settled(job)[1].params.items() if "_proj" in name]
    saved_gib = 4 * sum(param.numel for param in matrices) / 4 / 2**30
    assert adamw.optimizer_gib - muon.optimizer_gib == pytest.approx(saved_gib)
    flops = sum(20 * math.prod(p.shape) * min(p.shape) + 10 * min(p.shape) ** 3 for p in matrices)
    at_the_peak_s = flops / 4 / 989e12
    assert at_the_peak_s < muon.optimizer_s - adamw.optimizer_s < 3 * at_the_peak_s
    assert wider.optimizer_s < 0.6 * muon.optimizer_s
