"""The real executor on a transport where every transfer blocks both ranks, as NCCL's may."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from trainer.backends.build import rank_context
from trainer.config.compose import compose
from trainer.config.mesh import Mesh
from trainer.data.sequences import Sequences
from trainer.engine.executor import Executor
from trainer.nn.batch import microbatches
from trainer.nn.chunk import Chunk
from trainer.nn.gradients import accumulator, attach_accumulator
from trainer.nn.unit import unit_class
from trainer.parallel.stopwatch import Stopwatch
from trainer.parallel.tensor import TensorParallel
from trainer.planning.plan import Layout
from trainer.schedule import registry, transfers
from trainer.schedule.actions import Action, ChunkCost, Receive, Send
from trainer.schedule.posting import posted_late
from trainer.schedule.simulator import peak_stash, simulate
from trainer.training.describe import describe

CPU = torch.device("cpu")


class StrictNetwork:
    """No tags and no buffers: a call returns only when the peer makes the opposite one."""

    def __init__(self, timeout_s):
        self.changed, self.offers, self.timeout_s = threading.Condition(), {}, timeout_s

    def _until(self, ready):
        if not self.changed.wait_for(ready, self.timeout_s):
            raise TimeoutError("deadlock")

    def end(self, own):
        network = self

        class End:
            def send(self, tensor, stage):
                with network.changed:
                    network.offers[own, stage] = tensor.clone()
                    network.changed.notify_all()
                    network._until(lambda: (own, stage) not in network.offers)
                return lambda: None

            def receive(self, stage, batch):
                with network.changed:
                    network._until(lambda: (stage, own) in network.offers)
                    tensor = network.offers.pop((stage, own))
                    network.changed.notify_all()
                return lambda: tensor

        return End()


def run(schedule, programs, timeout_s=30):
    """The gradients by name, and each stage's outcome."""
    config = compose(
        ["model.layers=8", "model.hidden=16", "data.seq_len=4", "train.precision=fp32"]
    )
    model, count = describe(config), len(schedule.placement)
    units = len(model.units)
    bounds = tuple(n * units // count for n in range(count + 1))
    parts = Mesh(schedule.stages), schedule, programs, bounds, ("none",) * units
    layout = Layout(*parts, 1, 0, global_batch_size=schedule.microbatches)
    tokens = np.random.default_rng(0).integers(256, size=(schedule.microbatches, 4))
    batches = microbatches(Sequences(tokens, tokens, tokens * 0 + np.arange(4)), 1, CPU)
    network, gradients = StrictNetwork(timeout_s), {}

    def stage(number):
        tp = TensorParallel(Stopwatch(CPU))
        context = rank_context(config, model, (), tp, CPU, number)
        chunks = {}
        for n in schedule.chunks_of(number):
            built = {
                u: unit_class(model.units[u])(model.units[u], context) for u in layout.units(n)
            }
            chunks[n] = Chunk(model, layout.recompute, built, layout.units(n), context.step)
        for name, param in context.parameters.items():
            attach_accumulator(param, torch.zeros_like(param))
            gradients[name] = accumulator(param)
        executor = Executor(layout, context, chunks, network.end(number), lambda what: None)
        return executor.run(programs[number], batches)

    with ThreadPoolExecutor(schedule.stages) as threads:
        return gradients, list(threads.map(stage, range(schedule.stages)))


@pytest.mark.parametrize(("stages", "count"), [(2, 1), (2, 4), (3, 2), (4, 5), (8, 9)])
@pytest.mark.parametrize("name", registry.NAMES)
def test_every_schedule_finishes_with_the_right_gradients_and_stash(name, stages, count):
    chunks = (3 if stages <= 4 else 2) if name == "interleaved" else None
    schedule = registry.build(name, stages, count, chunks)
    gradients, outcomes = run(schedule, transfers.programs(schedule))
    alone = registry.build("gpipe", 1, count)
    torch.testing.assert_close(gradients, run(alone, transfers.programs(alone))[0])
    assert [o.most_stashed / schedule.chunks for o in outcomes] == list(peak_stash(schedule))


@pytest.mark.parametrize("name", registry.NAMES)
def test_receives_that_are_posted_late_give_the_same_gradients(name):
    schedule = registry.build(name, 3, 5, 2 if name == "interleaved" else None)
    costs = [ChunkCost(1 + chunk / 10, 1, 1) for chunk in range(len(schedule.placement))]
    early = transfers.programs(schedule, costs, 0.01)
    late = posted_late(early, simulate(schedule, costs, 0.01))
    assert late != early
    torch.testing.assert_close(run(schedule, late)[0], run(schedule, early)[0], rtol=0, atol=0)


def test_the_transport_catches_sends_that_cross():
    schedule = registry.build("1f1b", 2, 4)
    naive = []
    for program in transfers.programs(schedule):
        sends = {order.transfer.producer: order for order in program if isinstance(order, Send)}
        receives = {o.transfer.consumer: o for o in program if isinstance(o, Receive)}
        actions = [order for order in program if isinstance(order, Action)]
        naive.append([o for a in actions for o in (receives.get(a), a, sends.get(a)) if o])
    with pytest.raises(TimeoutError):
        run(schedule, naive, timeout_s=0.5)
