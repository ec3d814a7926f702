import json

from tests.data.samples import chat, jsonl
from tests.training.test_train import _train, rows


def test_a_pipeline_memorises_the_answers_of_a_chat_file(pool, tmp_path):
    """No model can tell which question comes, so the loss nears 0 only if they do not count."""
    file = jsonl(tmp_path / "a.jsonl", [chat(question, "yes") for question in "abcdefghijkl"])
    overrides = (
        f"mesh.pp=2 run.dir={tmp_path / 'run'} data.path={file} data.eval_path={file} "
        "data.seq_len=24 model.layers=2 train.steps=40 optim.lr=0.02 optim.warmup_steps=2"
    )
    assert pool(2).run(_train, overrides) == [0, 0]
    assert rows(tmp_path / "run")[0]["train/loss"] > 5
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert summary["eval/loss"] < 0.05  # with the questions, at least ln(12) / 22 = 0.11
