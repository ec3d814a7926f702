"""Saves that are written while training goes on. Where it matters, a gate holds the writer."""

import errno
import os
import shutil
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

from tests.checkpoint.stand_in import DATA, StandIn, changed, config_for, job
from tests.checkpoint.test_resume import RUN
from tests.checkpoint.test_store import listing, talking
from trainer.checkpoint import collective_io, saving, snapshot
from trainer.checkpoint.manifest import Position, open_checkpoint
from trainer.checkpoint.store import Checkpoints
from trainer.config.compose import compose
from trainer.config.mesh import Mesh
from trainer.errors import RunError
from trainer.hub.tensor_files import write_tensors
from trainer.nn.weights import random_weights
from trainer.training.describe import describe
from trainer.training.preflight import preflight


class Rank:
    """A rank whose state takes the known values of any step."""

    def __init__(self, world, config):
        model = describe(config)
        self.checkpoints = Checkpoints(config, model, world, DATA)
        self.state = StandIn(model, Mesh(dp=world.size), True, world.rank, random_weights(model, 0))

    def go_to(self, step):
        for live, value in self.state.pairs(step):
            live.copy_(value)
        self.state.updates = step - 1

    def save(self, step, sound_step=None):
        self.go_to(step)
        position = Position(step, 0, 0)
        self.checkpoints.save(self.state, position, None, sound_step=sound_step, background=True)


@contextmanager
def held_writer(write=write_tensors):
    """No file is written until the block ends, or until it sets the event."""
    gate = threading.Event()

    def held(path, entries):
        assert gate.wait(60)
        return write(path, entries)

    with mock.patch.object(saving, "write_tensors", held):
        try:
            yield gate
        finally:
            gate.set()


def whole(config):
    return [name for name in listing(Path(config.run.dir)) if name.startswith("step-")]


def training_on(world, config):
    rank = Rank(world, config)
    rank.save(1)
    rank.checkpoints.wait()
    with held_writer() as gate:
        rank.save(2)
        rank.go_to(3)
        rank.checkpoints.prune(2)
        rank.checkpoints.poll()
        meanwhile = whole(config)
        world.barrier()
        gate.set()
        rank.checkpoints.wait()
    return meanwhile


def test_a_checkpoint_has_its_own_step_and_counts_only_once_it_is_whole(pool, tmp_path):
    config = config_for(tmp_path, keep=1)
    assert pool(2).run(training_on, config) == [["step-1"]] * 2
    assert listing(tmp_path) == ["step-2"]
    assert pool(2).run(job, config)[0]["step"] == 2  # the job compares every value


def training_with_a_late_writer(world, config):
    """Each background file is written only after the update that follows its step."""
    from trainer.training.loop import train

    updated, real_poll, threads = threading.Event(), Checkpoints.poll, []

    def poll(self):
        if self.updates != self.store.updates:
            updated.set()
        real_poll(self)

    def save(self, state, *args, real=Checkpoints.save, **keys):
        self.wait()
        self.store, self.updates = state, state.updates
        updated.clear()
        real(self, state, *args, **keys)

    def write(path, entries):
        threads.append(threading.current_thread() is not threading.main_thread())
        assert not threads[-1] or updated.wait(60)
        return write_tensors(path, entries)

    unsaved = {"store": mock.Mock(updates=0), "updates": 0}
    with (
        mock.patch.multiple(Checkpoints, create=True, poll=poll, save=save, **unsaved),
        mock.patch.object(saving, "write_tensors", write),
    ):
        train(config, world, lambda: 0, lambda facts: None)
    return threads


def real_run(folder, *overrides):
    quick = ["hardware=cpu", "partition=analytic", "wandb.mode=disabled", f"run.dir={folder}"]
    return preflight(compose([*quick, *RUN, "train.steps=5", "checkpoint.every=2", *overrides]))[0]


def test_a_real_run_stores_the_same_bits_in_the_background(pool, tmp_path):
    layout = ["mesh.pp=1", "mesh.dp=2", "memory.zero=1", "train.precision=bf16"]
    files = []
    for background in (True, False):
        folder = tmp_path / str(background)
        keys = ["checkpoint.keep=3", f"checkpoint.background={background}"]
        threads = pool(2).run(training_with_a_late_writer, real_run(folder, *layout, *keys))
        assert threads == [[background, background, False]] * 2
        steps = (open_checkpoint(folder / f"checkpoints/step-{step}") for step in (2, 4, 5))
        files.append([stored.manifest.files for stored in steps])
    assert files[0] == files[1] and files[0][0] != files[0][1]


def failing_during_a_save(world, config):
    from trainer.engine.engine import Engine
    from trainer.training.loop import train

    def train_batch(self, *args, real=Engine.train_batch, **keys):
        if self.store.updates == 2:
            threading.Timer(0.3, gate.set).start()
            raise RunError("The step has failed.")
        return real(self, *args, **keys)

    with (
        held_writer() as gate,
        mock.patch.object(Engine, "train_batch", train_batch),
        pytest.raises(RunError, match="The step has failed"),
    ):
        try:
            train(config, world, lambda: 0, lambda facts: None)
        finally:
            found = whole(config)
    return found


def test_a_job_that_fails_finishes_its_save_first(pool, tmp_path):
    assert pool(2).run(failing_during_a_save, real_run(tmp_path, "mesh.pp=2")) == [["step-2"]] * 2


def with_one_rank_in_a_collective(world, config):
    rank = Rank(world, config)
    with held_writer() as gate:
        rank.save(1)
        if world.rank == 0:
            pending = dist.barrier(world.control, async_op=True)
        gate.set()
        rank.checkpoints.wait()
    found = whole(config)
    if world.rank == 0:
        pending.wait()
    else:
        world.barrier()
    return found


def test_the_writer_does_not_need_the_training_groups(pool, tmp_path):
    assert pool(2).run(with_one_rank_in_a_collective, config_for(tmp_path)) == [["step-1"]] * 2


def polling_a_failed_save(world, config):
    def write(path, entries):
        if world.rank == 1:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write_tensors(path, entries)

    rank = Rank(world, config)
    with held_writer(write) as gate:
        rank.save(2)
        gate.set()
        for polls in range(6000):
            try:
                rank.checkpoints.poll()
            except RunError as error:
                rank.checkpoints.wait()
                return polls, str(error)
            time.sleep(0.01)
    return None


def test_all_ranks_hear_of_a_failed_save_in_the_same_step(pool, tmp_path):
    config = config_for(tmp_path, keep=1)
    pool(2).run(job, config, [1])
    first, second = pool(2).run(polling_a_failed_save, config)
    assert first == second and "step-2 failed" in first[1] and "The disk is full" in first[1]
    assert listing(tmp_path) == ["step-1"]


def watching_the_activity(world, config):
    """Returns what the watchdog sees while the rank trains, and while it waits for the writer."""
    wrote, seen = threading.Event(), threading.Event()

    def write(path, entries):
        written = write_tensors(path, entries)
        wrote.set()
        while "writing" not in str(world.activity[1]) and not seen.is_set():
            time.sleep(0.01)
        activities.append(str(world.activity[1]))
        return written

    rank, activities = Rank(world, config), []
    timer = threading.Timer(30, seen.set)
    timer.start()
    with mock.patch.object(saving, "write_tensors", write):
        rank.save(1)
        assert wrote.wait(60)
        activities.append(str(world.activity[1]))
        rank.checkpoints.wait()
    timer.cancel()
    return activities


def test_the_watchdog_sees_the_writer_only_while_training_waits_for_it(pool, tmp_path):
    for training, waiting in pool(2).run(watching_the_activity, config_for(tmp_path)):
        assert training.startswith("copying") and waiting.startswith("writing")


def with_room(world, config, hosts, free_bytes):
    threads = []

    def write(path, entries):
        threads.append(threading.current_thread() is not threading.main_thread())
        return write_tensors(path, entries)

    usage = mock.Mock(ru_maxrss=1024, rss=1024 * 1024)
    with (
        mock.patch.object(saving, "write_tensors", write),
        mock.patch.object(world, "host", hosts[world.rank]),
        mock.patch.object(snapshot, "free_host_bytes", lambda: free_bytes[world.rank]),
        mock.patch("resource.getrusage", lambda who: usage),
        mock.patch("psutil.Process.memory_info", lambda process: usage),
    ):
        return job(world, config, [1, 2]) | {"in_background": threads}


@pytest.mark.parametrize(
    ("hosts", "free", "limit_gib", "lacking"),
    [
        ("ab", (0.7, 0.7), None, None),
        ("aa", (0.7, 0.7), None, "a"),
        ("ab", (9, 0.4), None, "b"),
        ("ab", (9, 9), 2**-10, "a"),
    ],
)
def test_all_ranks_save_in_the_foreground_if_one_host_lacks_room(
    pool, tmp_path, hosts, free, limit_gib, lacking
):
    """`free` is in units of the whole state, of which each rank writes half."""
    config = changed(config_for(tmp_path), "hardware", host_memory_gib=limit_gib)
    state_bytes = 12 * sum(param.numel for param in describe(config).params.values())
    outcomes = pool(2).run(talking, with_room, config, hosts, [f * state_bytes for f in free])
    assert [outcome["in_background"] for outcome in outcomes] == [[not lacking] * 2] * 2
    assert outcomes[0]["said"].count(f"in the foreground, because {lacking} has") == bool(lacking)
    assert listing(tmp_path) == ["step-1", "step-2"]


@pytest.mark.parametrize(
    ("line", "limit", "used"),
    [
        ("0::/job/step", "memory.max", "anon"),
        ("4:memory:/job/step", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_the_limit_of_an_enclosing_cgroup_counts(tmp_path, monkeypatch, line, limit, used):
    for group, value in (("job", "5000"), ("job/step", "max")):
        (tmp_path / group).mkdir()
        (tmp_path / group / limit).write_text(f"{value}\n")
        (tmp_path / group / "memory.stat").write_text(f"file 3000\n{used} 1200\n")
    (tmp_path / "cgroup").write_text(f"2:cpu:/\n{line}\n")
    mounts = {name: (str(tmp_path), *files[1:]) for name, files in snapshot._CGROUPS.items()}
    monkeypatch.setattr(snapshot, "_CGROUPS", mounts)
    monkeypatch.setattr(snapshot, "_OWN_CGROUPS", tmp_path / "cgroup")
    assert snapshot.free_host_bytes() == 3800


def diverging_during_a_save(world, config):
    rank = Rank(world, config)
    rank.save(1)
    with held_writer() as gate:
        threading.Timer(0.1, gate.set).start()
        rank.save(2, sound_step=1)
        rank.checkpoints.mark_diverged(1)


def test_a_save_in_flight_is_marked_when_the_run_diverges(pool, tmp_path):
    pool(2).run(diverging_during_a_save, config_for(tmp_path, keep=1))
    assert listing(tmp_path) == ["step-1", "step-2"]
    assert [mark.parent.name for mark in tmp_path.rglob("diverged")] == ["step-2"]


def deleted_while_writing(world, config):
    deleted = []

    def write(path, entries):
        if not deleted:
            deleted.append(shutil.rmtree(config.run.dir))
        return write_tensors(path, entries)

    with (
        mock.patch.object(saving, "write_tensors", write),
        mock.patch.object(collective_io, "PATIENCE_S", 0.1),
    ):
        return job(world, config, [1])


def test_a_save_is_written_again_if_its_folder_is_deleted_under_it(pool, tmp_path):
    config = config_for(tmp_path / "run")
    assert "error" not in pool(1).run(deleted_while_writing, config)[0]
    assert pool(1).run(job, config)[0]["step"] == 1
