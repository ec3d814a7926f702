"""Over a far link a step has one exchange, and the ranks still agree on when to stop and save."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from unittest.mock import patch

import pytest

from tests.training.runs import column, saved
from tests.training.test_rough_handling import delete, unreadable_data
from trainer.launch.causes import _ECHO
from trainer.parallel.star import Star

FAR = "mesh.pp=2 train.micro_batch_size=1 hardware.p2p_latency_ms=5"


def before_step(stack, step, action):
    """Return a list that holds the action's result from then on."""
    from trainer.training.stepping import Stepper

    take = Stepper.take
    results = []

    def acting(self, number):
        if number == step:
            results.append(action())
        return take(self, number)

    stack.enter_context(patch.object(Stepper, "take", acting))
    return results


def terminated(stack, world, rank):
    signals = before_step(stack, 3, lambda: signal.SIGTERM * (world.rank == rank))
    return lambda: sum(signals)


@pytest.mark.parametrize("rank", [0, 1])
def test_one_ranks_signal_stops_all_after_that_step_and_changes_no_loss(run, rank):
    assert run(f"{FAR} train.steps=5", terminated, rank).result == 143
    assert saved() == ["step-3"]
    assert run(f"{FAR} train.steps=5").result == 0
    run("mesh.pp=2 train.micro_batch_size=1 train.steps=5 run.dir=near")
    assert column("train/loss") == pytest.approx(column("train/loss", "near"), rel=1e-6)


def deleted(stack, world):
    before_step(stack, 3, lambda: world.rank or delete())


def overdue_on_rank_1(stack, world):
    from trainer.training.saving import Saver

    def overdue(saver):
        return world.rank == 1 and len(begun) > len(ended)

    begun = before_step(stack, 3, lambda: None)
    ended = before_step(stack, 4, lambda: None)
    stack.enter_context(patch.object(Saver, "overdue", property(overdue)))


@pytest.mark.parametrize(
    ("mishap", "ending", "steps"),
    [
        (deleted, "Step 3 was saved", [3]),
        (unreadable_data, "cut short. Step 2 was saved", [2]),
        (overdue_on_rank_1, "0", [3, 5]),
    ],
)
def test_what_one_rank_knows_makes_all_save(run, mishap, ending, steps):
    assert ending in str(run(f"{FAR} train.steps=5", mishap).result)
    assert saved() == [f"step-{step}" for step in steps]


def watching_a_step(stack, world):
    """From the start of step 2 to that of step 3, rank 1 may wait for rank 0 only once."""
    import torch.distributed as dist

    from trainer.training.run import TrainingRun

    def spy(owner, name):
        real = getattr(owner, name)
        return stack.enter_context(patch.object(owner, name, autospec=True, side_effect=real))

    def check():
        first, second = (call.args[1].ranks for call in log.call_args_list)
        assert [spy.call_count for spy in on_gloo] == counts[0][1:]
        assert world.rank == 0 or receive.call_count == counts[0][0] + 1
        for before, after in zip(first[1:], second[1:], strict=True):
            assert after.optimizer_s == before.optimizer_s > 0 < after.peak_bytes
            assert after.step_s == second[0].step_s >= after.busy_s + after.wait_s

    log = spy(TrainingRun, "log")
    receive = spy(Star, "receive")
    names = "all_reduce", "barrier", "gather_object", "broadcast_object_list", "all_gather_object"
    on_gloo = [spy(dist, name) for name in names]
    counts = before_step(stack, 2, lambda: [spy.call_count for spy in (receive, *on_gloo)])
    before_step(stack, 3, check)


def test_a_quiet_step_has_one_exchange_and_every_ranks_measurements(run):
    assert run(f"{FAR} train.steps=3 model.tie_embeddings=false", watching_a_step).result == 0


def _values_through_rank_0(world):
    world.expect_delays(True)
    large = world.broadcast(bytes([world.rank + 7]) * 2**24)
    gathered = world.gather(bytes(world.rank * 2**22))
    agreed = world.totals([world.rank, 0.5]), world.largest(-world.rank - 1)
    world.expect_delays(False)
    return large.count(7), [len(each) // 2**22 for each in gathered], agreed


def test_far_ranks_agree_on_values_of_any_size(pool):
    first, *others = pool(4).run(_values_through_rank_0)
    assert first == (2**24, [0, 1, 2, 3], ([6, 2.0], -1))
    assert others == [(2**24, [], ([6, 2.0], -1))] * 3


def test_only_ranks_are_admitted_and_a_lost_one_is_not_blamed_on_the_others(monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    invitations = SimpleQueue()

    def invite(invitation):
        with socket.create_connection(("127.0.0.1", invitation[0])) as stranger:
            stranger.sendall(bytes(19) + b"\1")
        invitations.put(invitation)
        return invitation

    with ThreadPoolExecutor(1) as thread:
        joining = thread.submit(Star, 1, 2, lambda _: invitations.get(timeout=30))
        first = Star(0, 2, invite)
    joining.result().send("hello")
    assert first.receive() == ["hello"]
    del joining
    with pytest.raises(RuntimeError, match="by rank 1") as lost:
        first.receive()
    assert _ECHO.search(str(lost.value))
