"""What became of the data stands in a run's summary and its report."""

import json
from pathlib import Path

from tests.training.runs import column, summary
from trainer.config.compose import compose
from trainer.data.outcome import outcomes
from trainer.report.command import report

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }};{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def chat(question, answer, **fields):
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return json.dumps({"messages": turns, **fields}) + "\n"


def test_a_run_keeps_what_was_cut_dropped_and_left_out(run):
    Path("chat.jinja").write_text(TEMPLATE)
    whole = [chat(f"Tide {n}?", "Out.") for n in range(5)]
    cut = [chat("Tide?", "Out. " * 40)] * 3
    dropped = [chat("Tide? " * 40, "Out.")] * 2
    left_out = [chat("Tide?", "In.", label=False), chat("Tide?", "")]
    Path("<b>.jsonl").write_text("".join(whole + cut + dropped + left_out))
    Path("held.jsonl").write_text(whole[0] + cut[0])
    files = "data.path='<b>.jsonl' data.eval_path=held.jsonl data.chat_template=chat.jinja"
    said = run(f"{files} data.seq_len=64 data.max_len=64 train.epochs=2").said

    trained, held_out = summary()["data"]
    counts = ("held_out", "examples", "truncated", "dropped", "left_out")
    assert [trained[name] for name in counts] == [False, 8, 3, 2, 2]
    assert [held_out[name] for name in counts] == [True, 2, 1, 0, 0]
    total = summary()["trained_tokens"]
    assert total == sum(column("train/trained_tokens")) == 2 * trained["trained_tokens"]
    assert "8 kept, 3 truncated, 2 dropped for length, 2 left out." in said

    report(["run"], as_json=False)  # from the folder alone
    page = Path("run/report.html").read_text()
    assert f"Trained tokens</span><b>{total:,}" in page and page.count('class="lost"') == 4
    assert "truncated 3 chats, and dropped 2" in page and "<b>.jsonl" not in page


def test_a_share_that_is_held_out_of_text_counts_nothing_twice(tmp_path):
    texts = [json.dumps({"text": text}) + "\n" for text in ["The tide is out. " * 20] * 4 + [""]]
    (tmp_path / "notes.jsonl").write_text("".join(texts))
    job = [f"data.path={tmp_path / 'notes.jsonl'}", "data.seq_len=16"]
    (whole,) = outcomes(compose(job), 512)
    trained, held_out = outcomes(compose([*job, "data.eval_fraction=0.25"]), 512)
    assert (whole.left_out, trained.left_out, held_out.left_out) == (1, 1, 0)
    assert held_out.held_out and trained.tokens + held_out.tokens == whole.tokens
