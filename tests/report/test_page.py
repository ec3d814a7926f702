import json
import os
import shlex
import shutil
from collections import Counter
from dataclasses import replace

import pytest

from tests.report.test_sweep import logged
from tests.tracking.runs import MIXTURE, SimulatedRun
from trainer.report.command import report
from trainer.report.sweep import Cell, write_sweep
from trainer.runs.recuts import Recut
from trainer.tracking.ending import mark_ended

pytestmark = pytest.mark.browser

MARKUP = "</script><script>document.title='ran'</script><img src=x>"
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        yield browser
        browser.close()


@pytest.fixture
def visit(browser):
    """Opens a folder's report. Any console message, script error or further request fails."""
    page, trouble, opened = browser.new_page(viewport={"width": 1280, "height": 900}), [], []
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(str(error)))
    page.on("request", lambda request: request.url in opened or trouble.append(request.url))

    def visit(folder):
        opened.append((folder / "report.html").as_uri())
        page.goto(opened[-1])
        return page

    yield visit
    page.close()
    assert trouble == []


def hover(page, target, x, y):
    target.hover(position={"x": x, "y": y})
    return page.locator("#tip").inner_text()


def test_the_loss_comes_first_then_the_findings_and_hover_gives_details(tmp_path, visit):
    run = SimulatedRun(tmp_path, "model.layers=16", slow_stage=2)
    run.train(1, 20)
    page = visit(tmp_path)
    [finding] = run.read("summary.json")["findings"]
    assert page.locator("#findings h3").inner_text().startswith("Slow device: rank 2")
    assert shlex.split(page.locator("#findings pre").inner_text()) == finding["overrides"]
    measured, predicted = page.locator("#timeline canvas").all()
    parts = [page.locator(name).first for name in ("#learned", "canvas.chart", "#findings")]
    tops = [part.bounding_box()["y"] for part in (*parts, measured, predicted)]
    assert tops == sorted(tops)
    for canvas in (measured, predicted):
        assert hover(page, canvas, 58, 10).startswith("forward, microbatch 0\nstage 0, chunk 0")
    assert hover(page, measured, 58, 100).startswith("stage 3 idle")
    assert "step 1: 6" in hover(page, page.locator("canvas.chart").first, 57, 20)
    assert hover(page, page.locator(".stack .forward_s").first, 2, 2).startswith("forward: 1.28 s")


def test_no_tile_is_left_alone_in_a_row(tmp_path, visit):
    SimulatedRun(tmp_path).train(1, 3)
    page = visit(tmp_path)
    for width in (1280, 900, 700, 600):
        page.set_viewport_size({"width": width, "height": 900})
        rows = Counter(tile.bounding_box()["y"] for tile in page.locator(".tile").all())
        assert list(rows.values()) == [2, 4]


def test_dragging_zooms_both_timelines(tmp_path, visit):
    SimulatedRun(tmp_path).train(1, 3)
    page = visit(tmp_path)
    measured, predicted = page.locator("#timeline canvas").all()
    start = hover(page, predicted, 58, 10)
    measured.drag_to(
        measured, source_position={"x": 600, "y": 10}, target_position={"x": 700, "y": 10}
    )
    assert hover(page, predicted, 58, 10) != start
    measured.dblclick()
    assert hover(page, predicted, 58, 10) == start


def test_markup_in_a_name_or_a_cause_stays_text(tmp_path, visit):
    run = SimulatedRun(tmp_path / "job", f"run.name={json.dumps(MARKUP)}")
    run.train(1, 3, "failed", MARKUP)
    page = visit(run.folder)
    assert page.locator("h1").inner_text() == page.locator("#cause pre").inner_text() == MARKUP
    assert page.title() == f"{MARKUP} · Stagewise"

    jobs = [Cell((MARKUP,), "completed", run.folder), Cell((MARKUP,), "skipped", reason=MARKUP)]
    write_sweep(tmp_path, jobs)
    page = visit(tmp_path)
    assert page.locator("table").inner_text().count(MARKUP) == 3
    assert hover(page, page.locator("canvas"), 100, 100).startswith(MARKUP)
    assert page.title() != "ran"


def legends(page):
    """The entries of each chart's legend, by the chart's title."""
    return {
        card.locator("h2").inner_text(): card.locator(".legend span").all_inner_texts()
        for card in page.locator(".card:has(canvas.chart)").all()
    }


def test_the_page_names_model_and_data_and_draws_the_rate_and_each_held_out_set(tmp_path, visit):
    data = tmp_path / "<b>&amp;.jsonl"
    data.write_text('{"text": "a"}')
    sets = f"data.eval_path={{web:'{data}',code:'{data}'}}"
    run = SimulatedRun(tmp_path / "run", "model=tiny", f"data.path={data}", sets)
    run.train(1, 4)
    with_more = []
    for step, row in enumerate(run.rows(), 1):
        more = {"train/lr": 1e-5 * step, "train/global_batch_size": 8 if step < 3 else 16}
        more |= {"eval/loss": 5 / step, "eval/web/loss": 4 / step, "eval/code/loss": 8 / step}
        more |= {"eval/start_loss": 7} if step == 1 else {}
        with_more.append(json.dumps(more | row | more) + "\n")  # the stages' metrics stay last
    (run.folder / "metrics.jsonl").write_text("".join(with_more))
    report([run.folder], as_json=False)

    page = visit(run.folder)
    assert page.locator("#subject dd").all_inner_texts() == [
        "llama, 4 layers, 492K parameters",
        f"{data}, in sequences of 128 tokens",
        f"web: {data}; code: {data}",
    ]
    assert "reached a batch of 16" in page.locator("header").inner_text()
    assert "for the final batch of 32" in page.locator("#timeline").inner_text()
    assert page.locator("#learned b").all_inner_texts()[:2] == ["1.5000", "1.2500"]
    assert page.locator("#held-out b").all_inner_texts() == ["1.0000", "2.0000"]
    assert legends(page) == {
        "Loss": ["training", "held out"],
        "Loss of each held-out set": ["web", "code"],
        "Learning rate": ["learning rate"],
        "Global batch size": ["sequences"],
        "Tokens per second": ["tokens/s"],
        "Utilization": ["stage 0", "stage 1", "stage 2", "stage 3"],
        "Gradient norm": ["before clipping"],
    }
    loss, by_set, rate = page.locator("canvas.chart").all()[:3]
    assert hover(page, loss, 57, 15) == "held out\nstep 0: 7"
    assert hover(page, by_set, 57, 15) == "code\nstep 1: 8"
    assert hover(page, rate, 57, 170) == "learning rate\nstep 1: 1e-5"


def test_a_sweep_marks_a_diverged_job_and_keeps_the_others_in_view(tmp_path, visit):
    curves = {"sound": [5, 4, 3], "exploded": [5, 1e4, 1e9]}
    write_sweep(tmp_path, [logged(tmp_path / name, "", losses) for name, losses in curves.items()])
    page = visit(tmp_path)
    assert "diverged" in page.locator("tr", has_text="exploded").inner_text()
    assert list(legends(page).values()) == [["sound", "exploded (diverged)"]]
    chart = page.locator("canvas.chart")
    assert hover(page, chart, chart.bounding_box()["width"] - 24, 10) == "sound\nstep 3: 3"


def test_a_run_that_failed_before_its_plan_has_a_page(tmp_path, visit):
    mark_ended(tmp_path, "failed", "rank 1 ran out of memory")
    assert "rank 1 ran out of memory" in visit(tmp_path).locator("#cause").inner_text()


def test_a_large_long_run_stays_small(tmp_path, visit):
    run = SimulatedRun(tmp_path, "mesh.pp=64", "model.layers=64", "schedule.microbatches=512")
    run.train(1, 1, status=None)._journal.close()
    [row] = run.rows()
    head = {name: value for name, value in row.items() if name in ("step", "train/loss")}
    with (tmp_path / "metrics.jsonl").open("w") as file:
        for step in range(1, 100_001):  # whole rows would be gigabytes
            values = row if step % 1024 == 3 else head
            loss = 99 if step == 54_321 else 2
            print(json.dumps({**values, "step": step, "train/loss": loss}), file=file)
    report([tmp_path], as_json=False)
    assert os.path.getsize(tmp_path / "report.html") < 2.5e6
    page = visit(tmp_path)
    measured = page.locator("#timeline canvas").first
    assert measured.bounding_box()["height"] < 400
    assert "stage 63" in hover(page, measured, 600, 63 * 5 + 2)
    assert page.locator("#stages .stack").count() == 64
    chart = page.locator("canvas.chart").first
    assert "to 99" in hover(page, chart, 56 + 0.543 * (chart.bounding_box()["width"] - 80), 100)


def test_recuts_and_the_experts_load_are_shown(tmp_path, visit):
    run = SimulatedRun(tmp_path, *MIXTURE)
    rows = [(6, 2), (0, 0)] * 2
    ranks = [replace(r, ep_s=1e-4, expert_rows={r.stage: rows[r.rank]}) for r in run.ranks]
    run.ranks, tracker = tuple(ranks), run.tracker(1, 4)
    tracker.note(recuts=[Recut(3, (2,), (1.5,), 0.2, 0.18, 1.5).to_json()])
    for step in range(1, 5):
        tracker.log(run.record(step))
    tracker.close("completed")
    page = visit(tmp_path)
    cells = page.locator("#recuts td").all_inner_texts()
    assert cells == ["3", "[2]", "[1.5]", "20.0%", "18.0%", "1.50 s"]
    assert "cut again" in page.locator(".charts .legend").first.inner_text()
    assert page.locator("#stages .stack .ep_s").count() == 2
    assert hover(page, page.locator("#experts canvas"), 70, 30) == "layer 1, expert 0\n3 × the mean"
