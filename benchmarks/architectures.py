"""Tries every causal architecture of the installed `transformers`, as a tiny random model.

Each is imported from its files, cut into two stages, and given packed documents and then a tree.
Its loss and every gradient are compared with the library's whole model on each document alone, and
its export with its files. The documents, weights and reference are others than the self-check's.
The random weights of `model.config` are compared with those of the library's own new model.

python -m benchmarks.architectures [MODEL_TYPE ...]
"""

import argparse
import json
import os
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.checkpoint.references import tensors_in
from tests.data.trees import random_sequences
from tests.transformers_backend import tiny
from trainer.backends.transformers.export import LibraryWriter
from trainer.backends.transformers.initial import InitialWeights, saved_tensors
from trainer.backends.transformers.skeleton import (
    config_of,
    full_settings,
    layers_of,
    model_class,
    skeleton,
    stored_tensors,
)
from trainer.backends.transformers.units import seed_document
from trainer.backends.transformers.weights import LibraryWeights
from trainer.backends.writer import StoredModel
from trainer.config.schema import Config, DataConfig, ModelConfig, TrainConfig
from trainer.data.sequences import Sequences
from trainer.data.tree.batching import Batching
from trainer.data.tree.step import lay_out
from trainer.errors import InputError
from trainer.models.parameters import ParamSpec
from trainer.models.units import ModelSpec
from trainer.nn.batch import Batch, microbatches, tree_batch
from trainer.nn.chunk import Chunk
from trainer.nn.gradients import accumulator, attach_accumulator
from trainer.nn.unit import lone_context, unit_class
from trainer.training.describe import describe

DOCUMENTS = [[9, 4, 7], [2, 18]]
TOLERANCE = 1e-4  # of a gradient's norm, plus a hundredth of that share of the whole gradient's


def as_a_whole(folder: Path, summed_loss: Callable, batch: Batch) -> tuple:
    """The library's loss and gradients in training mode, with the random numbers of our seeds."""
    whole, place = tiny.load(folder).train(), []
    units = {whole: "embedding"} | {m: f"layers.{n}" for n, m in enumerate(layers_of(whole))}
    for module in units:
        module.register_forward_pre_hook(lambda m, _: seed_document(batch, *place, units[m]))
    loss = summed_loss(model=whole, place=place)
    loss.backward()
    # Loading thaws the parameters that a model's class freezes, such as fixed sinusoids.
    built = skeleton(full_settings(whole), "eager")
    found = {
        name: whole.get_parameter(name).grad
        for name, p in built.named_parameters()
        if p.requires_grad
    }
    return loss.item(), {name: grad for name, grad in found.items() if grad is not None}


def on_two_stages(model: ModelSpec, weights: LibraryWeights, batch: Batch) -> tuple:
    """The loss, and the gradients by name. The weight gradients are deferred."""
    count, x, stages, gradients = len(model.units), batch.tokens, [], Counter()
    for units in (range(count // 2), range(count // 2, count)):
        context = lone_context(torch.float32, tiny.SEQ_LEN)
        context.source = weights
        modules = {n: unit_class(model.units[n])(model.units[n], context) for n in units}
        trained = {name: p for name, p in context.parameters.items() if p.requires_grad}
        for param in trained.values():
            attach_accumulator(param, torch.zeros_like(param))
        chunk = Chunk(model, ["none"] * count, modules, units, context.step)
        x, stash = chunk.forward(x, batch)
        stages.append((context, chunk, stash, trained))
    grad = None
    for context, chunk, stash, trained in reversed(stages):
        with context.step.deferring() as jobs:
            grad = chunk.backward(stash, grad, batch)
        with torch.no_grad():
            for job in jobs:
                job()
        for name, param in trained.items():
            gradients[name] = gradients[name] + accumulator(param)
    return x.item(), gradients


def worst_error(ours: tuple, theirs: tuple) -> tuple[str, float]:
    (loss, found), (wanted, gradients) = ours, theirs
    norm = torch.stack([grad.norm() for grad in gradients.values()]).norm()
    errors = {"the loss": 10 * abs(loss / wanted - 1)}
    for name in gradients.keys() | found.keys():
        grad = gradients.get(name, torch.zeros(()))
        errors[name] = ((found[name] - grad).norm() / (grad.norm() + norm / 100)).item()
    worst = max(errors, key=lambda name: np.nan_to_num(errors[name], nan=1))
    return worst, errors[worst]


def on_a_tree(folder: Path, model: ModelSpec, weights: LibraryWeights) -> str | None:
    """What differs for random examples, whose documents are longer than a row."""
    step = random_sequences(1, 3, model.vocab, longest=2 * tiny.SEQ_LEN)
    batching = Batching(1, length_multiple=8, share_prefixes=model.can_share, min_shared=2)
    (tree,) = lay_out(step, batching, 1).microbatches(0)
    batch = tree_batch(tree, torch.device("cpu"), dropout_seed=(0, 1))
    assert batch.shares == model.can_share
    ours = on_two_stages(model, weights, batch)
    worst, error = worst_error(
        ours, as_a_whole(folder, partial(tiny.loss_of_examples, step), batch)
    )
    return None if error <= TOLERANCE else f"{worst} differs by {error:.1e}"


def from_its_config(folder: Path, model: ModelSpec) -> str:
    """How the weights and the exported names of `model.config` differ from the library's."""
    settings = json.loads(model.library.settings)
    torch.manual_seed(0)
    theirs = model_class(settings)._from_config(config_of(settings), dtype=torch.float32)
    draw = InitialWeights(model.library.settings, seed=0)
    try:
        for _, name, tensor in stored_tensors(theirs):
            param = ParamSpec(name, tuple(tensor.shape))
            if not tiny.have_same_statistics(draw(param, param.shard()), tensor.detach()):
                return f", OTHER INITIAL {name}"
    except InputError:
        return f", no initializer for {name}"
    is_same = (
        saved_tensors(model.library.settings, torch.float32).keys() == tensors_in(folder).keys()
    )
    return "" if is_same else ", other names from a config"


def examine(folder: Path, thorough: bool = False) -> tuple[str, str]:
    source = ModelConfig("hf", pretrained=str(folder), backend="transformers")
    train, data = TrainConfig(precision="fp32"), DataConfig(seq_len=tiny.SEQ_LEN)
    config = Config(source, data=data, train=train)
    try:
        model = describe(config)
        record = (weights := LibraryWeights(source, model)).record()
    except InputError as error:
        return "refused", str(error).split("cannot be trained. ")[-1].split(" Use another")[0]
    tokens, labels = np.random.default_rng(1).integers(model.vocab, size=(2, 2, tiny.SEQ_LEN))
    positions = np.array([np.concatenate([*map(np.arange, lengths)]) for lengths in DOCUMENTS])
    sequences = Sequences(tokens, labels, positions)
    (batch,) = microbatches(sequences, len(DOCUMENTS), torch.device("cpu"), dropout_seed=(0, 1))
    wanted = as_a_whole(folder, partial(tiny.summed_loss, sequences=sequences), batch)
    worst, error = worst_error(on_two_stages(model, weights, batch), wanted)
    if not error <= TOLERANCE:
        return "WRONG", f"{worst} differs by {error:.1e}"
    if thorough and (difference := on_a_tree(folder, model, weights)):
        return "WRONG", f"on a tree, {difference}"
    shapes = {name: list(param.shape) for name, param in model.params.items()}
    with tempfile.TemporaryDirectory() as out:
        writer = LibraryWriter(StoredModel(config, record, shapes, shapes))
        writer.write_model(Path(out), record, weights)
        ours, theirs = tensors_in(Path(out)), tensors_in(folder)
    if ours.keys() != theirs.keys() or not all(ours[n].equal(t) for n, t in theirs.items()):
        return "WRONG", "its export differs"
    calls = "packed" if model.library.packs else "by document"
    calls += ", shares" if model.can_share else ", packed trees" * model.library.packs_trees
    unchecked = ", not self-checked" * any("not be shrunk" in line for line in model.notices)
    calls += ", ep" * model.library.own_experts + ", router's loss" * model.library.router_loss
    calls += ", whole experts" * any("run whole" in line for line in model.notices)
    if "OTHER" in (drawn := from_its_config(folder, model) if thorough else ""):
        return "WRONG", drawn
    return "equal", f"{model.library.attention}, {calls}{unchecked}{drawn}, {error:.0e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    counts = Counter()
    for kind in parser.parse_args().kinds:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["STAGEWISE_CACHE"] = folder
            try:
                tiny.save_tiny(tiny.default_settings(kind), Path(folder))
            except Exception as error:
                outcome = "no tiny model", f"{type(error).__name__}: {error}"
            else:
                try:
                    outcome = examine(Path(folder), thorough=True)
                except Exception as error:
                    outcome = "FAILED", f"{type(error).__name__}: {error}"
        counts[outcome[0]] += 1
        print(f"{kind:28}{outcome[0]:15}{' '.join(outcome[1].split())[:170]}", flush=True)
    print(f"transformers {transformers.__version__}: {dict(counts)}")
    raise SystemExit(bool(counts["WRONG"] or counts["FAILED"]))


if __name__ == "__main__":
    main()
