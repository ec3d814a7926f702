"""The figures of a run's report agree with each other, and with the summary."""

import math
import re
from dataclasses import replace

import pytest

from tests.tracking.runs import MIXTURE, SimulatedRun
from trainer.schedule.records import ReplicaLoad


def text_of(run):
    page = (run.folder / "report.html").read_text()
    shown = page[page.index("<main>") : page.index("</main>")].partition("<details")[0]
    return " ".join(re.sub("<[^>]*>", " ", shown).split())


def test_idle_time_in_exchanges_is_named_and_no_other_figure_is_called_idle(tmp_path, capsys):
    job = "model=tiny mesh.pp=1 mesh.tp=2 schedule.microbatches=1"
    run = SimulatedRun(tmp_path, *job.split())
    run.ranks = tuple(
        replace(rank, forward_s=0.55 * rank.span_s, backward_s=0.0, tp_s=0.45 * rank.span_s)
        for rank in run.ranks
    )
    run.train(1, 3)
    text = text_of(run)
    assert re.findall(r"(?i)idle [\d.]+%", text) == ["Idle 45.0%"]
    assert "Idle 45.0% 45.0% in exchanges, ideal 0.0%" in text and "0.0% of it in gaps" in text
    assert "utilization with exchanges predicted" in text and "55.0% 100.0% 100.0%" in text
    assert "1 microbatch of 1" in text
    shown = capsys.readouterr().out
    assert "Idle 45.0% (45.0% in exchanges, ideal 0.0%)" in shown
    assert shown.index("Loss 2.0000") < shown.index("with exchanges")


@pytest.mark.parametrize(("model", "is_told"), [("tiny", True), ("emulated", False)])
def test_the_heads_missing_backward_is_explained(model, is_told, tmp_path):
    run = SimulatedRun(tmp_path, f"model={model}")
    run.train(1, 1)
    assert ("its backward counts as forward" in text_of(run)) == is_told


def trained_mixture(folder, loads):
    """Each of `loads` has a step's rows for the first expert of each layer."""
    run = SimulatedRun(folder, *MIXTURE)
    tracker = run.tracker(1, len(loads))
    for step, load in enumerate(loads, 1):
        rows = [(load, 1000), (1000, 1000)] * 2
        ranks = tuple(replace(r, expert_rows={r.stage: rows[r.rank]}) for r in run.ranks)
        tracker.log(run.record(step, ranks=ranks))
    tracker.close("completed")
    return run


@pytest.mark.parametrize(
    ("loads", "said"),
    [
        ([6] * 20, "2 of 8 experts got under 1%"),  # 0.008 of the mean, which rounds to 0.01
        ([0] * 6, "2 of 8 experts got next to no tokens"),  # too early for the finding
        ([1000] * 15 + [0] * 5, None),
    ],
)
def test_the_map_and_the_text_have_the_same_dead_experts(loads, said, tmp_path):
    run = trained_mixture(tmp_path, loads)
    shares = [layer[0] for layer in run.read("summary.json")["expert_load"].values()]
    text = text_of(run)
    if said:
        assert shares == [0, 0] and text.index(said) < text.index("Tokens per second")
        assert not re.search("No findings(?! about speed)", text)
    else:
        assert min(shares) > 0.5 and "experts got" not in text


def test_trained_tokens_add_up_over_resumes_without_skipped_or_repeated_steps(tmp_path):
    run = SimulatedRun(tmp_path)
    for first, last in ((1, 4), (3, 6)):
        tracker = run.tracker(first, 6)
        for step in range(first, last + 1):
            load = ReplicaLoad(trained_tokens=10**step)
            ranks = (replace(run.ranks[0], load=load), *run.ranks[1:])
            skipped = {"grad_norm": math.inf, "skipped": True} if step == 5 else {}
            tracker.log(run.record(step, ranks=ranks, **skipped))
        tracker.close("stopped")
    assert run.read("summary.json")["trained_tokens"] == 1_011_110
    assert "Trained tokens 1,011,110" in text_of(run)
