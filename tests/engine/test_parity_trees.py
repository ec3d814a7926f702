"""A step laid out as a tree gives the mathematics of its documents run one by one."""

from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
import transformers

from tests.data.tree_records import write_records
from trainer.config.compose import compose
from trainer.data.tree.microbatch import TokenTree
from trainer.hub.names import hub_tensors
from trainer.training.preflight import preflight
from trainer.training.session import Session, shared_plan
from trainer.verify.run import compare

JOB = "partition=analytic data.seq_len=64 data.shuffle=false train.global_batch_size=4"


def job_on_trees(models, folder, seed, kind, overrides):
    path = write_records(folder, seed)
    return f"{JOB} data.path={path} model.pretrained={models / kind} {overrides}"


def planned(world, overrides):
    config, model = preflight(compose(overrides.split()), world.size)
    return config, model, shared_plan(config, model, world).layout, world


def _differing(world, overrides, plant=None):
    """Return the quantities that differ, and whether any microbatch shared a prefix."""
    shared = []
    step = Session.step

    def watched(session, number, lr):
        size = session.layout.global_batch_size
        shared.extend(batch.shares for batch in session.batches(number, (number - 1) * size))
        return step(session, number, lr)

    plan = planned(world, overrides)  # or the self-check would see the fault, and not share
    with patch.object(Session, "step", watched), plant or nullcontext():
        found = compare(*plan)
    return {c.quantity for c in found if not c.matches}, any(world.all_gather(any(shared)))


LIBRARY = "model.backend=transformers"
FEW = "schedule.microbatches=2"
SMALL = "train.micro_batch_tokens=64"
ROUTED = "model.router_loss=0.5"
LAYOUTS = [
    (2, "llama", f"{LIBRARY} mesh.pp=2 schedule=1f1b {SMALL}"),
    (2, "mistral", f"{LIBRARY} mesh.pp=2 schedule=zb_h1 memory=recompute lora.rank=2 {FEW}"),
    (4, "qwen3_moe", f"{LIBRARY} {ROUTED} mesh.pp=2 mesh.dp=2 mesh.ep=2 schedule=gpipe {SMALL}"),
    (4, "llama", f"mesh.pp=2 mesh.tp=2 schedule=zb_v memory=selective {SMALL}"),
    (4, "mistral", f"mesh.pp=2 mesh.cp=2 schedule=interleaved schedule.chunks=2 {SMALL}"),
    (4, "qwen3_moe", f"{ROUTED} mesh.pp=1 mesh.tp=2 mesh.dp=2 mesh.ep=2 memory=recompute {SMALL}"),
    (4, "qwen3_moe", f"{ROUTED} mesh.pp=2 mesh.cp=2 schedule=v_half train.precision=bf16 {FEW}"),
    (2, "mistral", "mesh.pp=1 mesh.dp=2 model.attention=unfused lora.rank=2 lora.quantize=nf4"),
]


@pytest.mark.parametrize("seed", range(len(LAYOUTS)))
def test_random_trees_match_their_documents_run_alone(pool, models, tmp_path, seed):
    ranks, kind, overrides = LAYOUTS[seed]
    job = job_on_trees(models, tmp_path, seed, kind, overrides)
    assert pool(ranks).run(_differing, job)[0] == (set(), True)


@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_with_dropout_nothing_is_shared_and_the_masks_follow_the_documents(
    pool, models, tmp_path, backend
):
    overrides = f"mesh.pp=2 model.dropout=0.2 model.backend={backend}"
    job = job_on_trees(models, tmp_path, 0, "gpt2", overrides)
    assert pool(2).run(_differing, job)[0] == (set(), False)


def against_transformers(world, overrides, cut=lambda layout: layout):
    """Return the largest relative error of the loss and of a gradient."""
    config, model, layout, _ = planned(world, overrides)
    session = Session(config, model, cut(layout), world)
    loss = session.step(1, 0.0).loss
    judge = transformers.AutoModelForCausalLM.from_pretrained(config.model.pretrained)
    step = session.data.read_examples(0, layout.global_batch_size)
    examples = [example for some in step for example in some]
    documents = [each for example in examples for each in example.documents()]
    targets = sum(each.trained[1:].sum() for each in documents)
    wanted = 0.0
    for tokens, trained in documents:
        ids = torch.tensor(tokens[None]).long()
        labels = ids.where(torch.from_numpy(trained), -100)
        wanted = wanted + judge(ids, labels=labels, num_items_in_batch=int(targets)).loss
    wanted.backward()
    ours = {part.param.name: part.gradient for part in session.engine.store.fragments()}
    errors = [abs(loss / wanted.item() - 1)]
    for name, tensor in hub_tensors(model).items():
        grad = judge.get_parameter(name).grad.flatten()
        errors.append(((ours[tensor.params[0].name] - grad).norm() / grad.norm()).item())
    return max(errors)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_native_model_has_the_gradients_of_transformers(pool, models, tmp_path, kind):
    job = job_on_trees(models, tmp_path, 20, kind, "mesh.pp=1 optim=sgd optim.clip=0")
    assert pool(1).run(against_transformers, job)[0] < 1e-5


def _with_planted_fault(world, overrides, fault):
    paths = TokenTree.paths.func
    runs = TokenTree.trained_runs.func

    def leaking(tree):
        """A branch sees the end of its elder sibling in place of its own last ancestor."""
        found = paths(tree)
        for path in found:
            if len(path) > 1 and path[-2][1] < path[-1][0]:
                start, stop = path[-2]
                path[-2] = start + 1, stop + 1
        return found

    def counted_once(tree):
        return [(n, run) for n, run in runs(tree) if run[0] >= tree.edges[n]]

    name, planted = {"leak": ("paths", leaking), "once": ("trained_runs", counted_once)}[fault]
    return _differing(world, overrides, patch.object(TokenTree, name, property(planted)))[0]


@pytest.mark.parametrize(("fault", "backend"), [("leak", "native"), ("once", "transformers")])
def test_a_planted_fault_is_caught(pool, models, tmp_path, fault, backend):
    job = job_on_trees(models, tmp_path, 0, "llama", f"mesh.pp=1 model.backend={backend} {FEW}")
    assert {"loss", "gradients"} <= pool(1).run(_with_planted_fault, job, fault)[0]
