"""Distillation against its plain twin, and a teacher's stored results against `transformers`."""

import gc
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

from tests.data.samples import write_tokenizer
from tests.reference import jobs
from tests.reference.jobs import TINY
from tests.training.runs import column
from tests.training.test_evaluation import evaluate  # noqa: F401
from tests.transformers_backend.tiny import load
from trainer.cli import main
from trainer.config.compose import compose
from trainer.errors import InputError
from trainer.training.preflight import plan_ahead

TRUNKS = "schedule.open_trunks=2 train.micro_batch_tokens=32"


@pytest.mark.parametrize(
    ("data", "teacher", "options"),
    [
        (jobs.text, "wide", f"{TINY} mesh.pp=2 schedule=zb_v model.tie_embeddings=true"),
        (jobs.chats, "gemma", f"{TINY} mesh.tp=2 model.vocab=259 loss.top_k=200"),
        (jobs.chats, "wide", f"{TINY} mesh.cp=2 lora.rank=2 loss.top_k=1"),
        (jobs.tokens, "llama", f"{TINY} mesh.dp=2 train.precision=bf16"),
        (jobs.chats, "wide", "model.pretrained={} mesh.pp=2 schedule=zb_h1 loss.top_k=5"),
        (jobs.text, "llama", f"{TINY} mesh.pp=2 schedule=interleaved train.micro_batch_tokens=16"),
        (jobs.chats, "llama", f"{TINY} mesh.pp=2 schedule=1f1b {TRUNKS}"),
        (jobs.text, "llama", f"{TINY} model=tiny_moe mesh.dp=2 mesh.ep=2 optim=muon"),
    ],
)
def test_distill_matches_its_twin(pool, models, data, teacher, options):
    loss = f"loss=distill loss.teacher={getattr(models, teacher)}"
    config = jobs.settled(f"{loss} {data()} {options.format(models.gemma)}")
    checks = pool(2).run(jobs.verified, config)[0]
    assert [check.quantity for check in checks].count("teacher") == 3 and len(checks) >= 15
    assert not [check for check in checks if not check.matches]


def _with_second_best(world, config):
    """The stored tokens have their true log-probabilities, but the likeliest is missing."""
    topk = torch.Tensor.topk

    def without_first(values, k):
        return [part[:, 1:] for part in topk(values, k + 1)]

    with patch.object(torch.Tensor, "topk", without_first):
        jobs.stored_columns(world, config, 12)
    return jobs.verified(world, config)


def test_verify_notices_stored_tokens_that_are_not_the_top_k(pool, models):
    config = jobs.settled(f"{TINY} loss.teacher={models.llama} {jobs.chats()}")
    checks = pool(1).run(_with_second_best, config)[0]
    assert {check.quantity for check in checks if not check.matches} == {"teacher"}


def _stored_and_left(world, config):
    def groups():
        return len(torch.distributed.distributed_c10d._world.pg_map)

    def weights():
        return sum(type(each) is torch.nn.Parameter for each in gc.get_objects())

    jobs.stored_columns(world, config, 1)  # DeepSpeed keeps a group from its first engine
    before = groups(), weights()
    with patch("trainer.console.say") as say:
        columns = jobs.stored_columns(world, config)
    return columns, str(say.call_args_list), (groups(), weights()) == before


@pytest.mark.parametrize(
    ("teacher", "options", "mesh"),
    [
        ("wide", "mesh.tp=2 loss.top_k=160 train.micro_batch_tokens=16", "pp1 x tp2 x dp1"),
        ("gemma", "mesh.tp=2 train.micro_batch_tokens=96", "pp1 x tp1 x dp2"),
    ],
)
def test_a_teachers_results_are_those_of_transformers(pool, models, teacher, options, mesh):
    """Every chat is longer than 16 tokens, so the first teacher reads it in slices."""
    folder = getattr(models, teacher)
    job = f"{TINY} loss.teacher={folder} {jobs.chats()}"
    config = jobs.settled(f"{job} {options}")
    examples, said, is_freed = pool(2).run(_stored_and_left, config)[0]
    assert f"on {mesh}." in said and is_freed
    model = load(folder)
    for documents, columns in examples:
        whole = torch.cat([jobs.logprobs_in_transformers(model, each) for each in documents])
        stored = torch.tensor(columns["teacher_logprobs"])
        ids = torch.tensor(columns["teacher_ids"]).long()
        assert stored.dtype == torch.float32 and ids.max() < 256
        torch.testing.assert_close(stored, whole.gather(1, ids), atol=2e-5, rtol=0)
        best = whole[:, :256].topk(config.loss.top_k).values
        torch.testing.assert_close(stored, best, atol=2e-5, rtol=0)


def test_a_student_nears_its_teacher_and_eval_agrees(run, models, evaluate):  # noqa: F811
    shutil.copytree(models.wide, "teacher")
    job = f"{TINY} loss.teacher=teacher {jobs.text()} data.eval_fraction=0.2 optim.lr=1e-2"
    assert run(f"{job} train.steps=6 train.eval_at_start=true partition=profile").result == 0
    last = column("eval/loss")[-1]
    assert last < column("eval/start_loss")[0]
    shutil.rmtree(jobs.references_folder())
    assert evaluate("run mesh.pp=2")["eval/loss"] == pytest.approx(last, rel=1e-5)

    jobs.save_model("teacher", "qwen2", seed=1, vocab_size=301, num_hidden_layers=4, hidden_size=64)
    assert "teacher no longer has the weights" in run(f"{job} train.steps=12").result


def test_a_teacher_that_cannot_be_used_is_refused(models):
    def refusal(overrides):
        with pytest.raises(InputError) as raised:
            jobs.settled(f"{TINY} {jobs.text()} {overrides}")
        return str(raised.value)

    for name, size in (("teacher", 300), ("other", 290)):
        shutil.copytree(models.llama, name)
        write_tokenizer(Path(name), size)
    assert "can take data.tokenizer=" in refusal("loss.teacher=teacher")
    assert jobs.settled(
        f"{TINY} {jobs.text()} loss.teacher=teacher data.tokenizer=other model.vocab=300"
    )
    assert "another tokenizer" in refusal(
        "loss.teacher=other data.tokenizer=teacher model.vocab=300"
    )
    assert "has no tokenizer" in refusal(
        f"loss.teacher={models.wide} data.tokenizer=other model.vocab=300"
    )
    assert "loss.teacher=./none is not a folder" in refusal("loss.teacher=./none")
    assert "Use data.max_len=128" in refusal(f"loss.teacher={models.llama} data.seq_len=200")
    Path("earlier/checkpoints").mkdir(parents=True)
    assert "stagewise export" in refusal("loss.teacher=earlier")


def test_plan_gives_the_cost_of_the_pass_and_refuses_a_teacher_that_cannot_fit(capsys):
    Path("teacher").mkdir()
    Path("teacher/config.json").write_text(
        '{"model_type": "llama", "hidden_size": 8192, "num_hidden_layers": 80, "vocab_size": 256, '
        '"num_attention_heads": 64, "num_key_value_heads": 8, "intermediate_size": 28672}'
    )
    job = f"{TINY} {jobs.COMMON} {jobs.text()} loss.teacher=teacher hardware=h100 mesh.pp=1"
    plan, _ = plan_ahead(compose(f"{job} hardware.devices=4 train.epochs=3".split()))
    (sentence,) = (line for line in plan.bill if "the teacher (68.5B parameters)" in line)
    assert "on pp2 x tp1 x dp2" in sentence
    trained = sum(
        len(line) - len('{"text": ""}') - 1 for line in Path("text.jsonl").read_text().split("\n")
    )
    stored_kb = float(sentence.partition("stores ")[2].partition(" kB")[0])
    np.testing.assert_allclose(1000 * stored_kb, 8 * 64 * trained, rtol=0.1)
    assert main(["plan", *job.split(), "hardware.devices=1"]) == 2
    assert "does not fit on the job's 1 device" in capsys.readouterr().err
