"""Checkpoints of ranks that do not see the first host's folder."""

import os
import shutil
from collections import Counter
from contextlib import ExitStack, chdir
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.checkpoint.stand_in import changed, config_for, job
from tests.checkpoint.test_store import (
    contents,
    flip,
    listing,
    talking,
    with_a_full_disk,
    with_files_limited,
)
from trainer.checkpoint import collective_io
from trainer.checkpoint.remote import sending, serving
from trainer.config.mesh import Mesh


def on_disks(world, disks, function, *args):
    """The same relative path names another folder on each host. Tensors take several blocks."""
    with ExitStack() as stack:
        stack.enter_context(chdir(disks[world.rank]))
        stack.enter_context(mock.patch.object(world, "host", disks[world.rank].name))
        stack.enter_context(mock.patch.object(collective_io, "_GLANCE_S", 0.01))
        for module in (sending, serving):
            stack.enter_context(mock.patch.object(module, "BLOCK_BYTES", 8192))
        return talking(world, function, *args)


@pytest.fixture
def disks(tmp_path):
    for name in ("alpha", "beta", "gamma"):
        (tmp_path / name).mkdir()
    return [tmp_path / name for name in ("alpha", "beta", "gamma")]


@pytest.fixture
def run(pool):
    """Runs a job with a rank for each disk in `hosts`, and gives the outcome that all agree on."""

    def start(hosts, *args, function=job):
        first, *others = pool(len(hosts)).run(on_disks, hosts, function, *args)
        for other in others:
            assert (other.get("error"), other.get("step")) == (
                first.get("error"),
                first.get("step"),
            )
        return first

    return start


@pytest.mark.parametrize("background", [True, False])
def test_files_travel_to_the_first_host_and_values_back_to_any_mesh(run, disks, background):
    alpha, beta, gamma = disks
    config = config_for("run", background=background)
    mesh = Mesh(pp=2, dp=2)
    said = run([alpha, alpha, beta, gamma], config, [1], mesh)["said"]
    assert "is not shared with beta, gamma, so checkpoints travel to alpha" in said
    assert not contents(beta) and not contents(gamma)
    sent = contents(alpha)
    shutil.rmtree(alpha / "run")
    run([alpha] * 4, config, [1], mesh)
    tensors = {path: data for path, data in sent.items() if path.suffix == ".safetensors"}
    assert len(tensors) == 4 and tensors.items() <= contents(alpha).items()

    assert run([alpha, beta, beta, gamma], config, [2], Mesh(tp=2, dp=2))["step"] == 1
    assert run([alpha, beta], config, [3], Mesh(pp=2))["step"] == 2
    assert run([alpha, alpha], config)["step"] == 3


@pytest.mark.parametrize(("fault", "where"), [(with_a_full_disk, 0), (with_files_limited, 3000)])
def test_a_failure_on_the_first_host_reaches_all_and_loses_nothing(run, disks, fault, where):
    hosts = [*disks, disks[2]]
    config = config_for("run", keep=1)
    run(hosts, config, [1])
    before = contents(disks[0])
    error = run(hosts, where, config, [2], function=fault)["error"]
    assert error.startswith("RunError: Saving") and "Earlier checkpoints are whole" in error
    assert contents(disks[0]) == before and listing(disks[0] / "run") == ["step-1"]
    assert run(hosts, config, [2])["step"] == 1


def with_the_disk_filling(world, *args):
    def write_one_block(path, blocks):
        next(blocks)
        raise OSError(28, os.strerror(28))

    with mock.patch.object(sending, "write_blocks", write_one_block):
        return job(world, *args)


def with_a_flipped_bit(world, *args):
    def flipping(block, dtype):
        values = torch.tensor(list(block[:1]), dtype=dtype) ^ 1
        return torch.cat([values, from_buffer(block, dtype=dtype)[1:]])

    from_buffer = torch.frombuffer
    with mock.patch.object(torch, "frombuffer", flipping):
        return job(world, *args)


@pytest.mark.parametrize(
    ("fault", "named"),
    [(with_the_disk_filling, "The disk is full"), (with_a_flipped_bit, "on the way from rank 1")],
)
def test_a_transfer_that_fails_leaves_no_checkpoint_and_no_rank_waiting(run, disks, fault, named):
    hosts = [*disks, disks[2]]
    assert named in run(hosts, config_for("run"), [1], function=fault)["error"]
    assert listing(disks[0] / "run") == []


def test_a_damaged_checkpoint_is_passed_over_though_its_writer_cannot_see_it(run, disks):
    config = config_for("run")
    run(disks[:2], config, [1, 2])
    flip(disks[0] / "run/checkpoints/step-2/rank-00001.safetensors")
    assert run(disks[:2], config)["step"] == 1


def test_another_runs_checkpoint_at_the_same_path_is_not_read(run, disks):
    alpha, beta, _ = disks
    config = config_for("run")
    run([alpha, beta], config, [5])
    run([beta, beta], config, [3])
    (beta / "run/checkpoints/step-3").rename(beta / "run/checkpoints/step-5")
    assert run([alpha, beta], config)["step"] == 5


def test_a_run_does_not_start_over_when_its_checkpoints_are_on_another_host(run, disks):
    alpha, beta, _ = disks
    run([alpha, beta], config_for("run"), [5])
    error = run([beta, alpha], config_for("run"), [1])["error"]
    assert "alpha has checkpoints there up to step-5" in error and "make alpha the first" in error


def test_a_nodes_own_disk_is_refused_under_slurm(run, disks):
    assert "SLURM may wipe" in run(disks[:2], config_for("run"), function=in_a_slurm_job)["error"]
    assert run(disks[:2], config_for("run", enabled=False), function=in_a_slurm_job)["step"] == 0


def test_a_shared_disk_that_lags_is_not_refused_under_slurm(run, disks):
    outcome = run(disks[:1] * 2, config_for("run"), function=lagging_in_a_slurm_job)
    assert "error" not in outcome and outcome["step"] == 0


def in_a_slurm_job(world, *args):
    with (
        mock.patch.dict(os.environ, SLURM_JOB_ID="7", SLURM_STEP_ID="0"),
        mock.patch.object(collective_io, "PATIENCE_S", 1.0),
    ):
        return job(world, *args)


def lagging_in_a_slurm_job(world, *args):
    """A new folder shows only at the third look, which is later than a glance."""
    looks = Counter()
    appears = collective_io.appears

    def late(path, *patience_s):
        def exists():
            looks[path] += 1
            return looks[path] > 2 and path.exists()

        return appears(SimpleNamespace(exists=exists, parents=path.parents), *patience_s)

    with mock.patch.object(collective_io, "appears", late):
        return in_a_slurm_job(world, *args)


def test_frozen_weights_on_the_first_host_are_sent_and_kept(run, disks):
    alpha, beta, _ = disks
    run([alpha, alpha], config_for("base"), [3])
    config = changed(config_for("lora", init_from="base"), "lora", rank=2)
    run([alpha, beta], config, [1], Mesh(pp=2))
    shutil.rmtree(alpha / "base")
    forgetful = changed(config, "checkpoint", init_from=None)
    outcome = run([alpha, beta], forgetful, [], Mesh(tp=2))  # which checks the frozen weights' sums
    assert outcome["step"] == 1 and not contents(beta)
