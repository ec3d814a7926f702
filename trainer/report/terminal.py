"""A run's results on the terminal."""

import io
from collections.abc import Iterable, Sequence

from trainer import console
from trainer.console import wording
from trainer.report.exchanges import exchange_shares, idle_causes
from trainer.runs.files import Json
from trainer.runs.history import held_out_sets, parts_of
from trainer.runs.run import Run

_MOST_RECUTS = 5  # the report has them all
_COLUMNS = ("stage", "utilization", "predicted", "work", "wait", "rest", "memory", "predicted")


def show_run(run: Run) -> None:
    summary = run.summary
    label = " (emulated)" if summary["emulated"] else ""
    console.say(printable(f"\n{summary['name']}{label}: {wording.outcome(summary)}"))
    if run.plan:
        console.say(wording.layout(run.plan))
    if not run.stages:
        return
    console.say(printable(f"\n{_learned(summary)}"))
    for source in summary.get("data", ()):
        if lost := _lost(source):
            console.say(printable(lost))
    console.say(f"\n{_stage_table(run)}\n")
    console.say(
        f"Step {wording.seconds(summary['train/step_s'])} "
        f"(predicted {wording.seconds(summary['train/predicted_step_s'])}), "
        f"{wording.whole(summary['train/tokens_per_s'])} tokens/s.\n"
        f"Idle {wording.percent(summary['pipeline/idle_fraction'])} ({idle_causes(run)}), "
        f"imbalance {wording.percent(summary['pipeline/imbalance'])}."
    )
    for recut in summary.get("recuts", ())[-_MOST_RECUTS:]:
        console.say(wording.recut(recut))
    for finding in summary["findings"]:
        console.say(printable(f"\n{finding['message']}"))
    console.say("")


def table(header: Sequence[str], rows: Iterable[Sequence[str]], left: Sequence[str] = ()) -> str:
    """Plain text, never wrapped or cut, so that it reads the same in a log."""
    from rich.console import Console
    from rich.table import Table

    grid = Table(box=None, pad_edge=False)
    for title in header:
        grid.add_column(title, justify="left" if title in left else "right", no_wrap=True)
    for row in rows:
        grid.add_row(*map(printable, row))
    text = io.StringIO()
    Console(file=text, width=10_000, markup=False, emoji=False, color_system=None).print(grid)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def printable(text: str) -> str:
    """Replace control characters, so that users' text cannot steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else "?" for c in text)


def _learned(summary: Json) -> str:
    text = f"Loss {wording.loss(summary['train/loss'])}"
    if "eval/loss" in summary:
        text += f", held out {wording.loss(summary['eval/loss'])}"
        if summary.get("eval/sequences") != summary.get("eval/total_sequences"):
            text += f" {wording.coverage(summary)}"
    if sets := held_out_sets(summary):
        each = (f"{name} {wording.loss(summary[f'eval/{name}/loss'])}" for name in sets)
        text += f" ({', '.join(each)})"
    if skipped := summary.get("train/skipped_steps"):
        text += f", {skipped:,} step{'s' * (skipped > 1)} skipped"
    if "train/accuracy" in summary:
        text += f". Accuracy {wording.figure(summary['train/accuracy'])}"
        if "eval/accuracy" in summary:
            text += f", held out {wording.figure(summary['eval/accuracy'])}"
    if "trained_tokens" in summary:
        text += f". Trained tokens: {wording.whole(summary['trained_tokens'])}"
    return f"{text}."


def _lost(source: Json) -> str:
    names = {"truncated": "truncated", "dropped": "dropped for length", "left_out": "left out"}
    counts = [f"{source[key]:,} {name}" for key, name in names.items() if source[key]]
    if not counts:
        return ""
    if source["examples"] is not None:
        counts.insert(0, f"{source['examples']:,} kept")
    return f"{source['source']}{' (held out)' * source['held_out']}: {', '.join(counts)}."


def _stage_table(run: Run) -> str:
    """The plan counts exchanges as busy, so its figure stands beside one that does too."""
    header = list(_COLUMNS)
    rows = [[str(n), *_stage_cells(stage)] for n, stage in enumerate(run.stages)]
    if shares := exchange_shares(run):
        at = header.index("predicted")
        header.insert(at, "with exchanges")
        for row, stage, share in zip(rows, run.stages, shares, strict=True):
            row.insert(at, wording.percent(stage["utilization"] + share))
    return table(header, rows, left=("utilization",))


def _stage_cells(stage: Json) -> list[str]:
    work_s = stage["forward_s"] + stage["backward_s"] + stage["recompute_s"]
    rest_s = sum(stage[part] for part in parts_of(stage)) - work_s - stage["wait_s"]
    bar = wording.bar(stage["utilization"], 20, console.terminal().encoding)
    return [
        f"{bar} {wording.percent(stage['utilization']):>6}",
        wording.percent(stage["predicted_utilization"]),
        *map(wording.seconds, (work_s, stage["wait_s"], rest_s)),
        *map(wording.memory, (stage["peak_memory_gib"], stage["predicted_memory_gib"])),
    ]
