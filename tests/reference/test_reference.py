"""The reference of dpo: its values, who shares it, and what outlasts an interruption."""

import fcntl
import math
import os
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from tests.reference import jobs
from tests.training.runs import column
from tests.training.test_evaluation import evaluate  # noqa: F401
from tests.transformers_backend.tiny import load
from trainer.training.reference import forward, hosts

DPO = "loss=dpo data.path=pairs.jsonl data.seq_len=48 optim.lr=1e-2 optim.lr_decay=constant"
# A round of the pass then holds a few pairs.
JOB = f"{jobs.TINY} {DPO} data.eval_path=held_out.jsonl train.micro_batch_tokens=48 train.steps=4"


@pytest.fixture(autouse=True)
def _pairs(_empty_store):
    jobs.pairs()
    jobs.pairs("held_out.jsonl", 3)


def segments():
    return [path for path in jobs.references_folder().glob("*/*") if path.is_dir()]


def _with_private_caches(world, config):
    with patch.dict(os.environ, STAGEWISE_CACHE=f"host-{world.rank}"):
        found = jobs.stored_columns(world, config)
        world.barrier()
        if world.rank == 0:
            shutil.rmtree(jobs.references_folder())
        with patch.object(forward.ForwardPass, "run", side_effect=AssertionError):
            again = jobs.stored_columns(world, config)
    return found + again


def test_every_host_gets_the_sums_that_transformers_gives(pool, models):
    config = jobs.settled(f"{DPO} model.pretrained={models.wide} mesh.cp=2")
    model = load(models.wide)
    for examples in pool(2).run(_with_private_caches, config):
        assert len(examples) == 16
        for documents, columns in examples:
            for document, stored in zip(documents, columns["reference"], strict=True):
                labels = torch.tensor(document.tokens[document.trained]).long()[:, None]
                logprobs = jobs.logprobs_in_transformers(model, document).gather(1, labels)
                assert stored == pytest.approx(logprobs.sum().item(), rel=1e-6)


def _dying_in_the_pass(stack, world):
    run = forward.ForwardPass.run
    rounds = iter(range(100))

    def run_or_die(*args):
        if next(rounds) and world.rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        run(*args)

    stack.enter_context(patch.object(forward, "_SEGMENT_S", 0))
    stack.enter_context(patch.object(forward.ForwardPass, "run", run_or_die))


def _stopped_at_call(stack, world, number):
    calls = iter(range(1, 100))
    return lambda: signal.SIGTERM * (next(calls) == number and world.rank == world.size - 1)


def test_a_run_that_is_killed_anywhere_goes_on_with_the_same_losses(run):
    jobs.pairs(count=32)
    job = f"{JOB} train.steps=8"
    assert "Computing the reference for 35 examples" in run(f"{job} run.dir=whole").said
    assert column("train/loss", "whole")[0] == pytest.approx(math.log(2), abs=1e-5)
    shutil.rmtree(jobs.references_folder())

    with pytest.raises(AssertionError, match="Its process ended"):
        run(job, _dying_in_the_pass)
    assert len(segments()) == 1
    stopped = run(job, _stopped_at_call, 2)
    assert stopped.result == 128 + signal.SIGTERM and "To go on: stagewise --from" in stopped.said
    assert len(segments()) == 2
    assert "are there already" in run(f"{job} mesh.pp=2 train.steps=2").said
    assert "Computing the reference" in run(f"{job} mesh.tp=2").said  # for the further steps
    assert column("train/loss") == pytest.approx(column("train/loss", "whole"), abs=2e-5)
    assert column("eval/loss")[-1] == pytest.approx(column("eval/loss", "whole")[-1], abs=2e-5)


def test_jobs_with_the_same_first_weights_share_what_they_read(run, models):
    job = f"{DPO} model.pretrained={models.llama} train.steps=2"
    assert "for 8 examples" in run(job).said
    assert "Computing" not in run(f"{job} run.dir=b loss.beta=0.5 lora.rank=2").said
    assert "Computing" not in run(f"{job} run.dir=c model.dropout=0.2").said
    assert "for 8 examples" in run(f"{job} run.dir=d lora.rank=2 lora.quantize=nf4").said
    assert column("train/loss", "d")[0] == pytest.approx(math.log(2), abs=1e-5)


def _behind_another_job(stack, world, folder):
    """That job holds the lock, and its results appear while this one waits."""
    (lock,) = jobs.references_folder().glob("*/????????????????????????????????.lock")
    file = stack.enter_context(lock.open("ab"))
    fcntl.flock(file, fcntl.LOCK_EX)

    def finish(seconds):
        shutil.copytree(folder, jobs.references_folder(), dirs_exist_ok=True)
        file.close()

    stack.enter_context(patch.object(hosts, "time", SimpleNamespace(sleep=finish)))


def _with_a_full_disk(stack, world):
    stack.enter_context(patch("shutil.disk_usage", lambda path: SimpleNamespace(free=100)))


def test_a_job_waits_for_another_and_checks_the_disk_and_the_checksums(run):
    assert "need 456 bytes in" in run(JOB, _with_a_full_disk).result
    run(JOB)
    shutil.copytree(jobs.references_folder(), "results")
    (segment,) = segments()
    shutil.rmtree(segment)
    segment.with_suffix(".lock").unlink()
    said = run(f"{JOB} run.dir=waiting", _behind_another_job, "results").said
    assert "Another job is computing" in said and "Computing" not in said
    (segment / "reference.bin").write_bytes(bytes((segment / "reference.bin").stat().st_size))
    assert "Computing" in run(f"{JOB} run.dir=mended").said
    assert column("train/loss", "waiting") == column("train/loss", "mended") == column("train/loss")


@pytest.mark.parametrize(
    ("first", "then"),
    [("", ""), ("", "lora.rank=2"), ("lora.rank=2", "lora.rank=2"), ("lora.rank=2", "")],
)
def test_a_lost_store_is_rebuilt_from_the_first_checkpoint(run, first, then):
    run(f"{JOB} {first} train.steps=2 run.dir=first")
    job = f"{JOB} {then} checkpoint.init_from=first"
    run(f"{job} run.dir=whole")
    assert column("train/loss", "whole")[0] == pytest.approx(math.log(2), abs=1e-5)
    run(f"{job} train.steps=2")
    shutil.rmtree(jobs.references_folder())
    Path("first").rename("moved")
    if then and not first:  # the run keeps its base
        assert run(job).result == 0
    else:
        assert "checkpoint.init_from set to where it is now" in run(job).result
        assert "no longer has them" in run(f"{job} checkpoint.init_from=whole").result
        assert run(f"{job} checkpoint.init_from=moved").result == 0
    assert column("train/loss") == pytest.approx(column("train/loss", "whole"), abs=1e-5)


def test_changed_first_weights_are_never_taken_for_the_reference(run, models, evaluate):  # noqa: F811
    shutil.copytree(models.llama, "llama")
    job = f"{DPO} model.pretrained=llama data.eval_path=held_out.jsonl"
    run(f"{job} train.steps=2")
    shutil.rmtree(jobs.references_folder())
    assert evaluate("run")["eval/loss"] == pytest.approx(column("eval/loss")[-1], abs=1e-5)
    jobs.save_model("llama", "llama", seed=1, tie_word_embeddings=True)
    assert "llama no longer has them" in run(f"{job} train.steps=3").result


def test_a_run_without_a_reference_cannot_gain_one(run):
    run(f"{JOB} loss=simpo train.steps=1")
    assert "checkpoint.init_from=" in run(JOB).result


@pytest.mark.parametrize(
    "options",
    ["mesh.pp=2 schedule=zb_v model.dropout=0.1", "model=tiny_moe mesh.dp=2 mesh.ep=2"],
)
def test_verify_computes_the_reference_too(pool, options):
    checks = pool(2).run(jobs.verified, jobs.settled(f"{JOB} {options}"))[0]
    assert [check.quantity for check in checks].count("reference") == 3
    assert not [check for check in checks if not check.matches]
