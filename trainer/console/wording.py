"""Formats numbers and layouts, in the same way for the terminal and for the page."""

import shlex
from collections.abc import Sequence
from typing import Any

MISSING = "-"


def percent(share: float | None) -> str:
    return MISSING if share is None else f"{share:.1%}"


def loss(value: float | None) -> str:
    return MISSING if value is None else f"{value:.4f}"


def coverage(results: dict[str, Any], prefix: str = "eval/") -> str:
    """Say how much of a held-out set was evaluated. Runs up to version 0.2.0 did not record it."""
    read = results.get(f"{prefix}sequences")
    total = results.get(f"{prefix}total_sequences")
    if read is None or total is None:
        return ""
    return f"on {read:,} of {total:,} sequence{'s' * (total != 1)}"


def figure(value: float | None) -> str:
    return MISSING if value is None else f"{value:.4g}"


def whole(value: float | None) -> str:
    return MISSING if value is None else f"{value:,.0f}"


def seconds(value: float | None) -> str:
    if value is None:
        return MISSING
    return f"{value:.2f} s" if value >= 1 else f"{value * 1e3:.{0 if value >= 0.1 else 1}f} ms"


def memory(gib: float | None) -> str:
    if gib is None:
        return MISSING
    if gib < 1 / 1024:
        return f"{gib * 1024**2:.1f} KiB"
    return f"{gib:.1f} GiB" if gib >= 1 else f"{gib * 1024:.1f} MiB"


def duration(total_s: float) -> str:
    minutes, rest = divmod(round(total_s), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours}h"
    return f"{hours}:{minutes:02}:{rest:02}" if hours else f"{minutes}:{rest:02}"


def bar(share: float, width: int, encoding: str | None) -> str:
    full, empty = "█░" if (encoding or "utf").lower().startswith("utf") else "#."
    filled = round(min(max(share, 0), 1) * width)
    return full * filled + empty * (width - filled)


def layout(plan: dict[str, Any]) -> str:
    mesh = " x ".join(f"{axis}{size}" for axis, size in plan["mesh"].items())
    chunks = f" with {plan['chunks']} chunks per stage" if plan["chunks"] > 1 else ""
    count = plan["microbatches"]
    limit = plan.get("micro_batch_tokens")
    each = f"up to {limit:,} tokens" if limit else plan["micro_batch_size"]
    batch = f"{count} microbatch{'es' * (count > 1)} of {each}"
    return f"{mesh}, {plan['schedule']}{chunks}, {batch}"


def outcome(summary: dict[str, Any]) -> str:
    """Say how the run ended, as in "failed after step 12 of 100"."""
    status = summary["status"]
    steps = summary["steps"]
    planned = summary.get("planned_steps")
    if status == "completed":
        return f"completed {steps:,} step{'' if steps == 1 else 's'}"
    ended = "not ended" if status == "running" else status
    if not steps:
        return f"{ended} before the first step"
    return f"{ended} after step {steps:,}" + (f" of {planned:,}" if planned else "")


def cuts(values: list[float]) -> str:
    return f"[{','.join(f'{cut:g}' for cut in values)}]"


def recut(made: dict[str, Any]) -> str:
    """Describe one of a summary's re-cuts."""
    text = (
        f"Cut again for step {made['step']:,}, from {cuts(made['old_cuts'])} to "
        f"{cuts(made['cuts'])}"
    )
    if made["stall_s"] is not None:
        text += f", in {seconds(made['stall_s'])}"
    text += f". That promised {made['promised_gain']:.0%} of the step"
    if (gain := made["measured_gain"]) is not None:
        text += f", and {'won' if gain >= 0 else 'lost'} {abs(gain):.0%}"
    return f"{text}."


def topic(finding: dict[str, Any]) -> str:
    """Findings with the same topic raise one warning. Each rank at fault is a topic of its own."""
    kind = finding["kind"].replace("_", " ").capitalize()
    return kind if finding["rank"] is None else f"{kind}: rank {finding['rank']}"


def remedy(finding: dict[str, Any]) -> str:
    return shlex.join(finding["overrides"])


def diagnosis(finding: dict[str, Any]) -> str:
    """The message without the overrides that it ends with."""
    return finding["message"].removesuffix(remedy(finding)).rstrip()


def abridged(items: Sequence[object], most: int = 8) -> str:
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more


def name_ranks(ranks: Sequence[int], hosts: Sequence[str]) -> str:
    """Such as "ranks 2, 3 on node7". `hosts` has an entry for every rank of the job."""
    where = list(dict.fromkeys(hosts[rank] for rank in ranks))
    return f"rank{'s' * (len(ranks) > 1)} {abridged(ranks)} on {abridged(where)}"
