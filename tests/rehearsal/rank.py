"""One rank of any job: the real engine on fake CUDA tensors, with peers that do nothing.

This module changes torch for good, so only the processes of `tests.rehearsal.runner` import it.
"""

import gc
import warnings
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.rehearsal import stand_ins
from tests.rehearsal.observer import Observer
from tests.rehearsal.runner import Rehearsed

stand_ins.install()
warnings.simplefilter("ignore")

from trainer.engine import startup  # noqa: E402

startup.preload()

import deepspeed  # noqa: E402

from trainer.data.sequences import Sequences  # noqa: E402
from trainer.engine.engine import Engine  # noqa: E402
from trainer.engine.executor import Executor  # noqa: E402
from trainer.nn.batch import microbatches  # noqa: E402
from trainer.parallel.world import World  # noqa: E402
from trainer.training.verify import plain_model  # noqa: E402


def _batches(config, count, size, documents):
    seq_len = config.data.seq_len
    tokens = np.zeros((count, seq_len), np.int64)
    positions = np.tile(np.arange(seq_len) % -(-seq_len // documents), (count, 1))
    return microbatches(Sequences(tokens, tokens, positions), size, stand_ins.DEVICE, (0, 1))


def _stay_put(module, device):
    """`Module.to` cannot swap fake tensors that are watched, and parameters are there already."""
    for layer in module.modules():
        layer._buffers.update({name: b.to(device) for name, b in layer.named_buffers("", False)})
    return module


def train(config, model, layout, rank, documents, plant):
    """Set up, take a step and evaluate."""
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
        if plant:
            stack.enter_context(plant())
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        stack.enter_context(observer)
        gc.disable()  # what a step frees must not wait for the collector
        engine = Engine(config, model, layout, world)
        observer.phase = "step"
        size = layout.micro_batch_size
        batches = _batches(config, size * layout.schedule.microbatches, size, documents)
        try:
            engine.train_batch(batches, 1e-3)
            if layout.schedule.microbatches <= 8:  # larger jobs would only take longer
                engine.eval_batch(batches)
        except RuntimeError as error:
            if "device" not in str(error).lower():
                raise
            observer.faults[f"wrong device: {error}"] += 1
    late = sum(phase != "set-up" for phase in observer.groups.values())
    return Rehearsed(list(observer.faults), observer.peak, len(observer.groups), late)


def plain_process(config, model):
    """The device's peak while `verify`'s plain process differentiates one sequence."""
    observer = Observer(str, None)
    with FakeTensorMode(allow_non_fake_inputs=True), observer:
        weights = {n: torch.empty(p.shape, requires_grad=True) for n, p in model.params.items()}
        (batch,) = _batches(config, 1, 1, documents=4)
        plain_model(config, model)[0].losses(weights, batch).sum().backward()
    return Rehearsed(list(observer.faults), observer.peak, 0, 0)
