"""One rank of any job: the real engine on fake CUDA tensors, with peers that do nothing.

This module changes torch for good, so only the processes of `tests.rehearsal.runner` import it.
"""

import gc
import warnings
from collections import Counter, deque
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.rehearsal import stand_ins
from tests.rehearsal.observer import Observer, moved_bytes
from tests.rehearsal.runner import Rehearsed

stand_ins.install()
warnings.simplefilter("ignore")

from trainer.engine import startup  # noqa: E402

startup.preload()

import deepspeed  # noqa: E402

from trainer.backends.build import rank_context  # noqa: E402
from trainer.data.sequences import Sequences  # noqa: E402
from trainer.data.tree.rows import row_slices  # noqa: E402
from trainer.engine.engine import Engine  # noqa: E402
from trainer.engine.executor import Executor  # noqa: E402
from trainer.models.blocks.experts import routing_room  # noqa: E402
from trainer.nn import fused, grouped, quantized  # noqa: E402
from trainer.nn.attention import flash  # noqa: E402
from trainer.nn.batch import microbatches, tree_batch  # noqa: E402
from trainer.nn.chunk import Chunk  # noqa: E402
from trainer.nn.gradients import lay_end_to_end  # noqa: E402
from trainer.nn.scoring import Scoring  # noqa: E402
from trainer.nn.unit import unit_class  # noqa: E402
from trainer.parallel.stopwatch import Stopwatch  # noqa: E402
from trainer.parallel.tensor import TensorParallel  # noqa: E402
from trainer.parallel.world import World  # noqa: E402
from trainer.training.generation.decoder import Decoder  # noqa: E402
from trainer.verify.models import plain_model  # noqa: E402


def _batches(config, count, size, documents, slices=()):
    seq_len = config.data.seq_len
    tokens = np.zeros((count, seq_len), np.int64)
    positions = np.tile(np.arange(seq_len) % -(-seq_len // documents), (count, 1))
    rows = Sequences(tokens, tokens, positions)
    if slices:
        return _tree_batches(row_slices(rows, slices, range(count)))
    return microbatches(rows, size, stand_ins.DEVICE, (0, 1))


def _tree_batches(trees):
    return [tree_batch(tree, stand_ins.DEVICE, (0, 1)) for tree in trees]


def _stay_put(module, device):
    """`Module.to` cannot swap fake tensors that are watched, and parameters are there already."""
    for layer in module.modules():
        layer._buffers.update({name: b.to(device) for name, b in layer.named_buffers("", False)})
    return module


def as_one_kernel(observer, calls):
    """A compiled function allocates its results and nothing else. `calls` gets its arguments."""

    def build(function):
        def run(*args):
            calls.append((function, args))
            with observer.one_kernel():
                result = function(*args)
            observer.hold(result)
            observer.moved["fused"] += moved_bytes(args, result)
            return result

        return run

    return patch.object(fused, "build", build)


def _passing_probes():
    """A kernel's probe runs, and so makes the host wait, but fake numbers cannot fail it."""
    mismatch = flash.mismatch
    return patch.object(flash, "mismatch", lambda *args: mismatch(*args) and None)


def _busiest_experts(model, layout, batches, observer):
    """The counts of a rank that gets all the rows that the plan leaves room for.

    A layer may read them once in a forward, and not again when it is recomputed.
    """
    mesh, reads = layout.mesh, Counter()

    def shares(total, parts):
        return [(n + 1) * total // parts - n * total // parts for n in range(parts)]

    def read(counts):
        block = next(block for block in model.blocks.values() if block.expert_count)
        microbatch = batches[observer.doing().action.microbatch]
        tokens = microbatch.tokens.numel() // (mesh.tp * mesh.cp)
        own, sent = (
            block.expert_count // mesh.ep,
            round(tokens * block.active_share * block.expert_count),
        )
        reads[str(doing := observer.doing())] += 1
        units = layout.units(doing.action.chunk)
        sparse = sum(bool(model.units[unit].block.expert_count) for unit in units)
        if torch.is_grad_enabled() and reads[str(doing)] > sparse * (doing.action.kind == "F"):
            observer.faults[f"host sync: it reads counts too often while {doing}"] += 1
        rows = int(sent * routing_room(mesh.ep))
        between = shares(sent, mesh.ep) + shares(rows, mesh.ep) if mesh.ep > 1 else []
        return between + shares(rows, own)

    return patch.object(grouped, "read_counts", read)


def train(config, model, layout, rank, documents, plant, scorer=None, requests=None):
    """Set up, take a step and evaluate. `documents` is a list of trees, or the number in a row.

    With a `scorer`, run one round of its forward-only pass instead. With `requests`, sample
    answers to those.
    """
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=layout.mesh.size)
    deepspeed.init_distributed("fake")
    world = World(stand_ins.DEVICE, dist.new_group())
    observer, run = Observer(lambda: world.activity[1], world.control), Executor.run

    def watched_run(*args):
        observer.phase = "actions"
        outcome = run(*args)
        observer.phase = "step"
        return outcome

    with ExitStack() as stack:
        stack.enter_context(patch.object(Executor, "run", watched_run))
        stack.enter_context(patch.object(torch.nn.Module, "to", _stay_put))
        stack.enter_context(patch.object(World, "all_gather", lambda world, value: [value]))
        stack.enter_context(patch.object(World, "gather", lambda world, value: [value]))
        stack.enter_context(patch.object(World, "broadcast", lambda world, value: value))
        stack.enter_context(patch.object(World, "expect_delays", lambda world, is_far: None))
        stack.enter_context(as_one_kernel(observer, deque(maxlen=0)))
        stack.enter_context(_passing_probes())
        if config.lora.quantize != "none":
            quantized.bitsandbytes()
        if plant:
            stack.enter_context(plant())
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        stack.enter_context(observer)
        gc.disable()  # what a step frees must not wait for the collector
        engine = Engine(config, model, layout, world, trains=not scorer)
        observer.phase = "step"
        if requests:
            stack.enter_context(patch.object(World, "largest", lambda world, value: value))
            Decoder(config, model, engine, requests, [], temperature=1.0).answers()
            return Rehearsed(list(observer.faults), observer.peak, len(observer.groups))
        size = layout.micro_batch_size
        if layout.batching:
            batches = _tree_batches(documents)
        else:
            rows = size * layout.whole_microbatches
            batches = _batches(config, rows, size, documents, layout.slices)
        stack.enter_context(_busiest_experts(model, layout, batches, observer))
        try:
            if scorer:
                engine.context.scoring = Scoring(scorer.top, engine.context.tp)
            else:
                engine.train_batch(batches, 1e-3)
            if scorer or layout.schedule.microbatches <= 8:  # larger jobs would only take longer
                engine.eval_batch(batches)
        except RuntimeError as error:
            if "device" not in str(error).lower():
                raise
            observer.faults[f"wrong device: {error}"] += 1
    return Rehearsed(list(observer.faults), observer.peak, len(observer.groups))


def plain_process(config, model):
    """The device's peak while `verify`'s plain process differentiates one sequence."""
    observer = Observer(str, None)
    with FakeTensorMode(allow_non_fake_inputs=True), observer:
        weights = {n: torch.empty(p.shape, requires_grad=True) for n, p in model.params.items()}
        (batch,) = _batches(config, 1, 1, documents=4)
        plain_model(config, model)[0].forward(weights, batch)[..., 0].sum().backward()
    return Rehearsed(list(observer.faults), observer.peak, 0)


def traffic(config, model, unit):
    """The bytes that each operation of one fused unit moves in F and B, and the fused calls."""
    observer, calls = Observer(str, None), []
    with FakeTensorMode(allow_non_fake_inputs=True), as_one_kernel(observer, calls):
        tp = TensorParallel(Stopwatch(stand_ins.DEVICE))
        context = rank_context(config, model, [unit], tp, stand_ins.DEVICE, compiled=True)
        context.source, spec = None, model.units[unit]
        module = unit_class(spec)(spec, context)
        lay_end_to_end(list(module.parameters()))
        own, modes = range(unit, unit + 1), ["none"] * len(model.units)
        chunk = Chunk(model, modes, {unit: module}, own, context.step)
        (batch,) = _batches(config, 1, 1, documents=4)
        size, like = (batch.tokens.numel(), model.hidden), next(module.parameters())
        x, grad = like.new_empty(size), like.new_empty(size)
        with observer:
            chunk.backward(chunk.forward(x, batch)[1], None if spec.kind == "head" else grad, batch)
    return observer.moved, calls


def counted_traffic(config, model, unit):
    """The same, where a fused function reads its arguments once and writes its results once."""
    return traffic(config, model, unit)[0]
