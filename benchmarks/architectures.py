"""Tries every causal architecture of the installed `transformers`, as a tiny random model.

Each is imported from its files, cut into two stages, and given packed documents, then a tree, and
then that tree in microbatches that are shorter than its prompts.
Its loss and every gradient are compared with the library's whole model on each document alone, and
its export with its files. The documents, weights and reference are others than the self-check's.
The random weights of `model.config` are compared with those of the library's own new model.

python -m benchmarks.architectures [MODEL_TYPE ...] [--jobs N] [--results FILE]

A MODEL_TYPE may be a pattern, such as 'qwen3*'. Those that FILE already holds are not tried again.
"""

import argparse
import fnmatch
import gc
import json
import multiprocessing
import os
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection, wait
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
INSIDE = Batching(1, length_multiple=8, min_shared=2)
ACROSS = Batching(1, max_tokens=12, length_multiple=4, min_shared=2, open_trunks=6, slices=True)
_QUICK_VALUES = 5e6  # in the layers of a tiny model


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


def on_two_stages(
    model: ModelSpec, weights: LibraryWeights, *batches: Batch, recompute: str = "none"
) -> tuple:
    """The loss, and the gradients by name. The weight gradients are deferred."""
    count = len(model.units)
    states = [batch.tokens for batch in batches]
    stages = []
    for units in (range(count // 2), range(count // 2, count)):
        context = lone_context(torch.float32, tiny.SEQ_LEN)
        context.source = weights
        modules = {n: unit_class(model.units[n])(model.units[n], context) for n in units}
        trained = {name: p for name, p in context.parameters.items() if p.requires_grad}
        for param in trained.values():
            attach_accumulator(param, torch.zeros_like(param))
        chunk = Chunk(model, [recompute] * count, modules, units, context.step)
        states, stashes = zip(*map(chunk.forward, states, batches), strict=True)
        stages.append((context, chunk, stashes, trained))
    grads = [None] * len(batches)
    gradients = Counter()
    for context, chunk, stashes, trained in reversed(stages):
        with context.step.deferring() as jobs:
            for n in reversed(range(len(batches))):  # so a trunk follows its descendants
                grads[n] = chunk.backward(stashes[n], grads[n], batches[n])
        with torch.no_grad():
            for job in jobs:
                job()
        for name, param in trained.items():
            gradients[name] = gradients[name] + accumulator(param)
    return sum(states).item(), gradients


def worst_error(ours: tuple, theirs: tuple) -> tuple[str, float]:
    (loss, found), (wanted, gradients) = ours, theirs
    norm = torch.stack([grad.norm() for grad in gradients.values()]).norm()
    errors = {"the loss": 10 * abs(loss / wanted - 1)}
    for name in gradients.keys() | found.keys():
        grad = gradients.get(name, torch.zeros(()))
        errors[name] = ((found[name] - grad).norm() / (grad.norm() + norm / 100)).item()
    worst = max(errors, key=lambda name: np.nan_to_num(errors[name], nan=1))
    return worst, errors[worst]


def on_a_tree(
    folder: Path, model: ModelSpec, weights: LibraryWeights, seed: int = 1, **options: str
) -> str | None:
    """What differs for random examples, whose documents are longer than a row."""
    step = random_sequences(seed, 3, model.vocab, longest=2 * tiny.SEQ_LEN)
    wanted = None
    for batching in [INSIDE, ACROSS] if model.can_lend else [INSIDE]:
        trees = lay_out(step, replace(batching, share_prefixes=model.can_share), 1).microbatches(0)
        batches = [tree_batch(tree, torch.device("cpu"), dropout_seed=(0, 1)) for tree in trees]
        is_across = any(tree.past for tree in trees)
        assert is_across if batching is ACROSS else batches[0].shares == model.can_share
        wanted = wanted or as_a_whole(folder, partial(tiny.loss_of_examples, step), batches[0])
        worst, error = worst_error(on_two_stages(model, weights, *batches, **options), wanted)
        if not error <= TOLERANCE:
            return f"{worst} differs by {error:.1e}" + " across microbatches" * is_across
    return None


def sharing(model: ModelSpec) -> str:
    if model.can_share:
        return "shares across microbatches" if model.can_lend else "shares inside microbatches"
    return "slices only" if model.can_lend else "shares nothing"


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
    calls += f", {sharing(model)}"
    unchecked = ", not self-checked" * any("not be shrunk" in line for line in model.notices)
    calls += ", ep" * model.library.own_experts + ", router's loss" * model.library.router_loss
    calls += ", whole experts" * any("run whole" in line for line in model.notices)
    if "OTHER" in (drawn := from_its_config(folder, model) if thorough else ""):
        return "WRONG", drawn
    return "equal", f"{model.library.attention}, {calls}{unchecked}{drawn}, {error:.0e}"


def _save_tiny(kind: str, folder: Path) -> None:
    """A copy keeps the sizes of the default heads and their groups, unless that makes it slow."""
    for settings in tiny.default_settings, tiny.small_settings:
        with suppress(Exception):
            tiny.save_tiny(settings(kind), folder, most_values=_QUICK_VALUES)
            return
    tiny.save_tiny(tiny.default_settings(kind), folder)


def try_architecture(kind: str) -> tuple[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["STAGEWISE_CACHE"] = folder
        try:
            _save_tiny(kind, Path(folder))
        except Exception as error:
            return "no tiny model", f"{type(error).__name__}: {error}"
        try:
            return examine(Path(folder), thorough=True)
        except Exception as error:
            return "FAILED", f"{type(error).__name__}: {error}"


def _in_forks(kinds: Sequence[str], jobs: int) -> Iterator[dict]:
    """Each architecture gets a fork of this warm process, so that none leaves anything behind."""
    context = multiprocessing.get_context("fork")
    waiting = list(kinds)
    running = {}
    gc.freeze()
    while waiting or running:
        while waiting and len(running) < jobs:
            kind = waiting.pop(0)
            ours, theirs = context.Pipe(duplex=False)
            process = context.Process(target=_answer, args=(kind, theirs), daemon=True)
            process.start()
            theirs.close()
            running[ours] = kind, process, time.monotonic()
        for pipe in wait(running):
            kind, process, began = running.pop(pipe)
            try:
                outcome, how = pipe.recv()
            except EOFError:
                outcome, how = "FAILED", "its process ended early"
            process.join()
            seconds = round(time.monotonic() - began, 1)
            yield {"kind": kind, "outcome": outcome, "how": how, "seconds": seconds}


def _answer(kind: str, pipe: Connection) -> None:
    pipe.send(try_architecture(kind))


def _show(result: dict) -> None:
    how = " ".join(result["how"].split())[:170]
    print(f"{result['kind']:28}{result['seconds']:5.1f} s  {result['outcome']:15}{how}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=["*"])
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--results", type=Path, default=Path(os.devnull))
    args = parser.parse_args()
    known = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    kinds = {k: None for each in args.kinds for k in fnmatch.filter(known, each) or [each]}
    lines = args.results.read_text().splitlines() if args.results.exists() else []
    results = [result for result in map(json.loads, lines) if result["kind"] in kinds]
    for result in results:
        _show(result)
        kinds.pop(result["kind"], None)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # autograd's threads for GPUs do not survive a fork
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    if len(kinds) > args.jobs:
        try_architecture("llama")  # for the imports and caches that all need
    with args.results.open("a") as file:
        for result in _in_forks(list(kinds), args.jobs):
            print(json.dumps(result), file=file, flush=True)
            _show(result)
            results.append(result)
    counts = Counter(result["outcome"] for result in results)
    equal = Counter(each["how"].split(", ")[2] for each in results if each["outcome"] == "equal")
    print(f"transformers {transformers.__version__}: {dict(counts)}; of the equal, {dict(equal)}")
    raise SystemExit(bool(counts["WRONG"] or counts["FAILED"]))


if __name__ == "__main__":
    main()
