"""Named held-out sets, the evaluation at the start, and `stagewise eval`."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.checkpoint.test_store import flip
from tests.launch.jobs import STAGEWISE
from tests.training.runs import column, summary, write_sequences
from trainer.checkpoint.changes import stored_config
from trainer.checkpoint.manifest import open_checkpoint
from trainer.cli import jobs, main
from trainer.config.mesh import Mesh
from trainer.data.prepare import open_held_out
from trainer.errors import InputError, RunError
from trainer.runs.files import read_json
from trainer.training.evaluation.checks import check_held_out

SETS = "data.eval_path={web:web.npy,code:code.npy}"


@pytest.fixture(autouse=True)
def _sets(run):
    write_sequences("train.npy", 30, values=3)
    write_sequences("web.npy", 21, seed=1)
    write_sequences("code.npy", 7, seed=2, values=3)


def evaluate_on_rank(world, config):
    from trainer.training.evaluation.command import evaluate_checkpoint

    with patch("trainer.checkpoint.loading.CheckpointLoader.load", side_effect=AssertionError):
        return evaluate_checkpoint(config, world, True, lambda facts: None)


@pytest.fixture
def evaluate(pool):
    """Runs `stagewise eval` on the pool's ranks, and returns its JSON."""

    def command(words):
        def start(config, task):
            status = pool(Mesh.of(config.mesh).size).run(evaluate_on_rank, config)[0]
            results.append(read_json(Path(config.run.dir, "eval.json")))
            return status

        results = []
        with patch("trainer.launch.start.start", start):
            assert main(["eval", *words.split()]) == 0
        return results[0]

    return command


def losses(record):
    return {k: v for k, v in record.items() if k.startswith("eval/") and k.endswith("/loss")}


def state(folder="run"):
    paths = [Path(folder), *Path(folder).rglob("*")]
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths}


def test_each_named_set_has_its_loss_and_all_their_tokens_have_one(run):
    common = "data.path=train.npy train.steps=4 train.eval_every=3"
    run(f"{common} {SETS} mesh.dp=2")
    run(f"{common} data.eval_path=code.npy run.dir=alone")
    assert column("eval/code/loss") == pytest.approx(column("eval/loss", "alone"), abs=1e-5)
    web, code, whole = (summary()[f"eval/{name}loss"] for name in ("web/", "code/", ""))
    assert web > code + 0.1 and whole == pytest.approx((21 * web + 7 * code) / 28)


def counts(record, prefix="eval/"):
    return record[f"{prefix}sequences"], record[f"{prefix}total_sequences"]


def test_eval_reads_the_whole_set_and_every_evaluation_says_how_much_it_read(run, evaluate):
    write_sequences("large.npy", 150, seed=3)
    common = "data.path=train.npy train.steps=1 model.init_std=0.3"
    sets = "data.eval_path={large:large.npy,mixed:[web.npy,code.npy]}"
    assert "on 156 of 178 sequences" in run(f"{common} {sets} train.eval_at_start=true").said
    assert counts(summary(), "eval/large/") == (128, 150)
    assert "on 128 of 150 sequences" in Path("run/report.html").read_text()
    run(f"{common} {sets} train.eval_batches=40 run.dir=whole")
    found = evaluate("run mesh.pp=1")
    assert losses(found) == pytest.approx(losses(summary("whole")), abs=1e-5)
    assert abs(found["eval/large/loss"] - summary()["eval/large/loss"]) > 1e-3
    assert (counts(found), counts(found, "eval/mixed/")) == ((178, 178), (28, 28))
    assert counts(evaluate("run mesh.pp=1 train.eval_batches=2")) == (16, 178)


def test_the_runs_own_sample_size_holds_only_for_its_own_held_out_data(run, evaluate):
    run("data.path=train.npy train.steps=1 data.eval_path=code.npy train.eval_batches=1")
    assert counts(evaluate("run mesh.pp=1")) == counts(summary()) == (4, 7)
    assert counts(evaluate("run mesh.pp=1 train.eval_batches=auto")) == (7, 7)
    assert counts(evaluate("run mesh.pp=1 data.eval_path=web.npy")) == (21, 21)


def test_a_live_run_leaves_the_checkpoint_that_eval_is_about_to_read(run, evaluate):
    common = f"data.path=train.npy {SETS} checkpoint.every=1 checkpoint.keep=1"
    run(f"{common} train.steps=1")
    start = jobs.start

    def after_more_saves(*args):
        run(f"{common} train.steps=3")
        return start(*args)

    with patch.object(jobs, "start", after_more_saves):
        assert evaluate("run/checkpoints/step-1 mesh.pp=1")["step"] == 1


def test_the_start_loss_is_that_of_the_first_weights_and_outlasts_a_resume(run):
    common = f"data.path=train.npy {SETS} model.dropout=0.1"
    run(f"{common} train.steps=1 optim.lr=0 run.dir=still")
    for steps in (1, 3):
        run(f"{common} train.steps={steps} train.eval_at_start=true")
    for prefix in ("eval/", "eval/web/", "eval/code/"):
        wanted = summary("still")[f"{prefix}loss"]
        assert column(f"{prefix}start_loss") == [wanted, None, None]
        assert summary()[f"{prefix}start_loss"] == wanted != column(f"{prefix}loss")[0]
    assert column("train/loss")[0] == column("train/loss", "still")[0]


@pytest.mark.parametrize(
    ("trained", "meshes"),
    [
        (f"{SETS} mesh.dp=2 model.tie_embeddings=true", ["", "mesh.pp=2 mesh.tp=2 schedule=zb_v"]),
        (f"{SETS} train.eval_batches=2 train.batch_ramp=[[5,2]]", ["mesh.pp=1 mesh.dp=4"]),
        (
            "data.eval_fraction=0.2 lora.rank=2 model.dropout=0.1 optim.lr=0.05",
            ["mesh.pp=1 mesh.tp=2"],
        ),
        (f"{SETS} model._target_=tests.users_models.awkward", ["mesh.pp=2"]),
    ],
)
def test_eval_repeats_the_runs_figures_on_another_mesh_and_changes_nothing(
    run, evaluate, trained, meshes
):
    with patch("tests.training.conftest.TINY", "data.seq_len=16 partition=analytic mesh.pp=1"):
        shape = "" if "_target_" in trained else "model.layers=2 model.hidden=32"
        rest = "data.path=train.npy train.steps=3 train.global_batch_size=6 wandb.mode=disabled"
        run(f"{shape} {rest} {trained}")
    before = state()
    for mesh in meshes:
        found = evaluate(f"run {mesh}")
        assert losses(found) == pytest.approx(losses(summary()), abs=1e-5) and found["step"] == 3
    assert state() == before


def test_eval_takes_other_data_and_needs_none_of_the_runs(run, evaluate, capsys):
    common = "data.path=train.npy train.steps=2 checkpoint.every=1"
    run(f"{common} {SETS} train.eval_every=1 run.dir=both")
    run(f"{common} data.eval_fraction=0 run.dir=run")
    os.remove("train.npy")
    found = evaluate("run/checkpoints/step-1 data.eval_path={other:web.npy}")
    wanted = pytest.approx(column("eval/web/loss", "both")[0], abs=1e-5)
    assert losses(found) == {"eval/loss": wanted, "eval/other/loss": wanted}
    refusals = {
        "run": "Add data.eval_path=FILE",
        "both model.layers=3": "model.layers was 2",
        "both run.dir=both/logs": "does not change",
        "both data.path=web.npy": "use data.eval_path=FILE",
        "both data.dataset=folder": "use data.eval_path=FILE",
        "both checkpoint.keep=1": "saves nothing",
    }
    for words, told in refusals.items():
        assert main(["eval", *words.split()]) == 2 and told in capsys.readouterr().err


def test_eval_falls_back_from_a_damaged_checkpoint_and_says_so(run, evaluate):
    run(f"data.path=train.npy {SETS} train.steps=2 checkpoint.every=1")
    flip(Path("run/checkpoints/step-2/rank-00000.safetensors"))
    found = evaluate("run mesh.pp=1 data.eval_path=train.npy")
    damage, warning = found["notices"]
    assert found["step"] == 1 and "step-2 is damaged" in damage
    assert "was trained on train.npy" in warning


def deleted_while_read(world, config):
    from trainer.engine.engine import Engine

    def engine(*args, **options):
        shutil.rmtree(Path(config.checkpoint.init_from, "checkpoints/step-1"))
        return Engine(*args, **options)

    with patch("trainer.training.evaluation.command.Engine", engine):
        with pytest.raises(RunError, match=r"step-1 was deleted while it was being read"):
            evaluate_on_rank(world, config)
        return 0


def test_eval_says_when_the_weights_vanish_as_they_are_read(run, pool):
    run(f"data.path=train.npy {SETS} train.steps=1")
    with patch("trainer.launch.start.start", lambda c, _: pool(1).run(deleted_while_read, c)[0]):
        assert main(["eval", "run", "mesh.pp=1"]) == 0


def notices(manifest, **data):
    config = stored_config(manifest.config)
    config = replace(config, data=replace(config.data, **data))
    return " ".join(check_held_out(config, manifest, open_held_out(config, 512)))


def test_eval_warns_of_trained_data_and_refuses_another_tokenizer(run):
    Path("texts").mkdir()
    for name in "ab":
        Path(f"texts/{name}.txt").write_text(f"port {name} starboard " * 60)
    run("data.path=texts/a.txt data.eval_fraction=0.1 train.steps=1")
    share = open_checkpoint(Path("run/checkpoints/step-1")).manifest
    assert notices(share) == notices(share, eval_fraction=0.05) == ""
    assert "the run held out 10%" in notices(share, eval_fraction=0.2)
    assert "other data than the run's" in notices(share, path="texts/b.txt")
    run("data.path=texts data.eval_path=texts/b.txt train.steps=1 run.dir=folder")
    step = open_checkpoint(Path("folder/checkpoints/step-1")).manifest
    assert notices(step) == "" and "trained on a.txt," in notices(step, eval_path="texts")
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "port": 1}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save("other.json")
    with pytest.raises(InputError, match=r"Leave data\.tokenizer out"):
        notices(step, tokenizer="other.json", eos_id=0)


def test_eval_plans_no_room_for_the_optimizer(run, evaluate):
    run(f"data.path=train.npy {SETS} train.steps=1 model.hidden=256")
    stage = read_json(Path("run/plan.json"))["stages"][0]
    assert "eval/loss" in evaluate(f"run mesh.pp=1 memory.budget_gib={2 * stage['weights_gib']}")


def test_eval_prints_only_json_under_torchrun(run):
    run(f"data.path=train.npy {SETS} train.steps=2")
    before = state()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*torchrun, *STAGEWISE[1:], "eval", "--json", "run", "mesh.pp=2"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=150)
    assert result.returncode == 0, result.stderr
    assert losses(json.loads(result.stdout)) == pytest.approx(losses(summary()), abs=1e-5)
    assert state() == before


def test_eval_waits_for_its_slurm_job_and_shows_the_result(run, tmp_path, monkeypatch, capfd):
    run(f"data.path=train.npy {SETS} train.steps=2")
    step = {"JOB_ID": os.getpid(), "STEP_ID": 0, "STEP_NUM_TASKS": 1, "STEP_TASKS_PER_NODE": 1}
    step |= {"STEP_NODELIST": "localhost", "PROCID": 0, "LOCALID": 0, "NODEID": 0}
    variables = " ".join(f"SLURM_{name}={value}" for name, value in step.items())
    for name, body in {
        "sbatch": "cat >job.sh; bash job.sh >slurm-42.out 2>&1; echo 42",
        "srun": f'while [ "${{1#--}}" != "$1" ]; do shift; done; exec env {variables} "$@"',
        "squeue": "",
    }.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    before = state()
    assert main(["eval", "run", "launcher.gpus_per_node=0"]) == 0, Path("slurm-42.out").read_text()
    assert f"eval/code/loss  {summary()['eval/code/loss']:.4f}" in capfd.readouterr().out
    assert state() == before
