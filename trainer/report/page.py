"""Renders report.html, a single file that loads nothing else."""

from functools import cache
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from trainer.console import wording
from trainer.models.balancing import DEAD_SHARE
from trainer.report.exchanges import exchange_shares, idle_causes
from trainer.report.subject import has_fused_head, subject
from trainer.runs.files import CONFIG, TRACE, Json, read_json
from trainer.runs.history import Curve, History, at_start, held_out_sets, loss_metrics, parts_of
from trainer.runs.run import Run
from trainer.runs.samples import read_samples, sampled_steps
from trainer.runs.trace import from_trace
from trainer.schedule.timeline import Timeline

if TYPE_CHECKING:
    import jinja2

_KINDS = "FBIW"  # as timeline.js numbers them
_TICKS = 200_000  # per timeline: finer than any zoom that still shows two actions


def run_page(run: Run, only: str | None = None) -> str:
    """The report, or `only` its section "timeline" or "stages"."""
    stored = run.folder / CONFIG
    return render(
        "run.html",
        title=run.summary["name"],
        only=only,
        summary=run.summary,
        subject={} if only else subject(run),
        sets=held_out_sets(run.summary),
        first=_first_points(run.history),
        plan=run.plan,
        stages=run.stages,
        parts=parts_of(run.stages[0] if run.stages else ()),
        exchanges=exchange_shares(run),
        idle_causes=idle_causes(run) if run.stages else "",
        has_fused_head=has_fused_head(run),
        timelines=_timelines(run) if only != "stages" else [],
        charts=[] if only else _charts(run),
        samples={} if only else _samples(run),
        dead_share=DEAD_SHARE,
        dead_note=_dead_note(run.summary),
        config=stored.read_text("utf-8", "replace") if stored.exists() else None,
    )


def render(template: str, **values: object) -> str:
    """Raises KeyError where the records lack something that the page shows."""
    from jinja2 import UndefinedError

    try:
        return _templates().get_template(template).render(values)
    except UndefinedError as error:
        raise KeyError(error.message) from None


def points(curve: Curve | None, most: int = 500) -> list[list[float]]:
    """[step, mean, lowest, highest] of equal runs of steps, so that thinning hides no spike."""
    if curve is None:
        return []
    size = max(1, -(-len(curve.steps) // most))
    thinned = []
    for start in range(0, len(curve.steps), size):
        values = curve.values[start : start + size]
        spread = (fmean(values), min(values), max(values)) if size > 1 else values
        thinned.append([curve.steps[start + len(values) - 1], *(float(f"{x:.5g}") for x in spread)])
    return thinned


@cache
def _templates() -> "jinja2.Environment":
    import jinja2

    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals["put"] = wording
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return templates


def _first_points(history: History) -> dict[str, tuple[int, float]]:
    """Return each metric's first step and value."""
    curves = history.curves.items()
    return {name: (curve.steps[0], curve.values[0]) for name, curve in curves if curve.steps}


def _samples(run: Run) -> dict[int, list[Json]]:
    """The latest answers by their step, after the first ones if those had the same prompts."""
    steps = sampled_steps(run.folder)
    read = {step: read_samples(run.folder, step) for step in steps[:1] + steps[-1:]}
    found = {step: samples for step, samples in read.items() if samples}
    prompts = {step: [sample["prompt"] for sample in each] for step, each in found.items()}
    return {step: each for step, each in found.items() if prompts[step] == prompts[max(found)]}


def _dead_note(summary: Json) -> str:
    """The finding waits for enough steps and tokens, and version 0.2.0 had none."""
    shares = [share for layer in summary.get("expert_load", {}).values() for share in layer]
    if not (dead := sum(share < DEAD_SHARE for share in shares)):
        return ""
    return f"{dead:,} of {len(shares):,} experts got next to no tokens in the latest steps."


def _charts(run: Run) -> list[Json]:
    curves = run.history.curves

    def line(label: str, name: str, most: int = 500) -> Json:
        return {"label": label, "points": points(curves.get(name), most)}

    def held_out(label: str, name: str) -> Json:
        """The value before training, where it was measured, is drawn at step 0."""
        start = [[0, value] for _, value in points(curves.get(at_start(name)))[:1]]
        return {"label": label, "points": start + points(curves.get(name))}

    def both(name: str) -> list[Json]:
        return [line("training", f"train/{name}"), held_out("held out", f"eval/{name}")]

    most = min(500, 6000 // max(1, len(run.stages)))
    stages = [line(f"stage {n}", f"stage/{n}/utilization", most) for n in range(len(run.stages))]
    sizes = curves.get("train/global_batch_size", Curve()).values
    learned = {
        "Loss": both("loss"),
        "Loss of each held-out set": [held_out(n, f"eval/{n}/loss") for n in held_out_sets(curves)],
        **{own.replace("_", " ").capitalize(): both(own) for own in loss_metrics(curves, "train/")},
    }
    others = {
        "Router's loss": [line("load balancing", "train/router_loss")],
        "Learning rate": [line("learning rate", "train/lr")],
        "Global batch size": [line("sequences", "train/global_batch_size")] * (len(set(sizes)) > 1),
        "Tokens per second": [line("tokens/s", "train/tokens_per_s")],
        "Utilization": stages,
        "Gradient norm": [line("before clipping", "train/grad_norm")],
    }
    return [
        {
            "title": title,
            "lines": drawn,
            "is_loss": charts is learned,
            "share": lines is stages,
            "resumes": run.summary["starts"][1:],
            "recuts": [recut["step"] for recut in run.summary.get("recuts", ())],
        }
        for charts in (learned, others)
        for title, lines in charts.items()
        if (drawn := [line for line in lines if line["points"]])
    ]


def _timelines(run: Run) -> list[Json]:
    from trainer.planning.plan import Plan

    timelines = []
    if trace := read_json(run.folder / TRACE):
        step = trace["otherData"]["step"]
        timelines.append(_packed(f"Measured, step {step:,}", from_trace(trace)))
    if run.plan:
        planned = run.plan["global_batch_size"]
        ramping = run.summary.get("train/global_batch_size", planned) != planned
        title = f"Predicted, for the final batch of {planned:,}" if ramping else "Predicted"
        title += " (a typical step)" * ("computed_tokens" in run.plan)
        timelines.append(_packed(title, Plan.from_json(run.plan).timeline()))
    return timelines


def _packed(title: str, timeline: Timeline) -> Json:
    """Pack each action into three integers: the gap before it, its length, and which it is."""
    tick_s = timeline.span_s / _TICKS or 1.0
    chunks = 1 + max(event.action.chunk for events in timeline.stages for event in events)
    stages = []
    for events in timeline.stages:
        numbers = []
        clock = 0
        for (kind, chunk, microbatch), start_s, end_s in events:
            start = round(start_s / tick_s)
            end = round(end_s / tick_s)
            which = (microbatch * chunks + chunk) * len(_KINDS) + _KINDS.index(kind)
            numbers += [start - clock, end - start, which]
            clock = end
        stages.append(numbers)
    return {
        "title": title,
        "span_s": timeline.span_s,
        "idle": timeline.idle_fraction,
        "tick_s": tick_s,
        "chunks": chunks,
        "parents": timeline.parents if timeline.trunks else (),
        "stages": stages,
    }
