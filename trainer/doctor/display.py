"""The doctor's report for the terminal."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainer import console
from trainer.console.wording import abridged
from trainer.doctor.preset import how_to_use

_Json = dict[str, Any]

# These columns are shown only where something was measured for them.
_FURTHER_COLUMNS = {
    "transfer_gb_per_s": "GB/s as stages send",
    "product_slowdown": "product's time beside a receive",
    "all_to_all_gb_per_s": "all-to-all GB/s",
    "all_to_all_gib": "all-to-all GiB",
}


def show(report: _Json, as_json: bool) -> None:
    """`report` is what `Report.to_json` gives, which may have come through a file."""
    if as_json:
        console.say_json(report)
    else:
        console.say(render(report))


def render(report: _Json) -> str:
    sections = [
        _devices(report["ranks"]),
        _software(report["ranks"]),
        _connections("link", report["links"]),
        _connections("group", report["groups"]),
        *(
            f"{found['severity'].capitalize()}: {found['message']}\n  {found['remedy']}".rstrip()
            for found in report["findings"]
        ),
        _verdict(report),
    ]
    return "\n\n".join(filter(None, sections))


def _devices(devices: Sequence[_Json]) -> str:
    head = ["rank", "host", "device", "GiB", "bf16 TFLOP/s", "fp32 TFLOP/s", "memory GB/s"]
    keys = ("memory_gib", "bf16_tflops", "fp32_tflops", "memory_gb_per_s")
    rows = [
        [str(d["rank"]), d["host"], f"{d['device']} ({d['name']})" if d["device"] else "-"]
        + [_number(d[key]) for key in keys]
        for d in devices
    ]
    return _table(head, rows)


def _software(devices: Sequence[_Json]) -> str:
    """Hosts that have the same versions and attention kernel share one entry."""
    hosts: dict[str, dict[str, None]] = defaultdict(dict)
    for device in devices:
        if device["versions"]:
            text = ", ".join(f"{name} {version}" for name, version in device["versions"].items())
            if device["attention"]:
                text += f"\n  attention: {device['attention']}"
            text += "".join(f"\n  {sentence}" for sentence in device["passed_over"])
            hosts[text][device["host"]] = None
    return "\n".join(f"On {abridged([*names])}:\n  {text}" for text, names in hosts.items())


def _connections(title: str, connections: Sequence[_Json]) -> str:
    content = {True: "intact", False: "CORRUPTED", None: "not measured"}
    further = [key for key in _FURTHER_COLUMNS if any(c[key] is not None for c in connections)]
    rows = [
        [
            *(c["kind"], abridged(c["ranks"]), abridged([*dict.fromkeys(c["hosts"])])),
            *(_number(c["latency_us"]), _number(c["gb_per_s"]), content[c["intact"]]),
            *(_number(c[key]) for key in further),
        ]
        for c in connections
    ]
    head = [title, "ranks", "hosts", "latency µs", "GB/s", "content"]
    return _table(head + [_FURTHER_COLUMNS[key] for key in further], rows)


def _verdict(report: _Json) -> str:
    job = " × ".join(f"{axis}{size}" for axis, size in report["mesh"].items())
    job += f" in {report['precision']}" + (f" on {report['backend']}" if report["backend"] else "")
    if not report["ok"]:
        return f"{job}: training would not work."
    count = len(report["findings"])
    verdict = f"{job}: training would work"
    verdict += (
        f", with {count} warning{'s' * (count > 1)}." if count else ", and nothing stands out."
    )
    if saved := report["saved"]:
        verdict += f"\nSaved the hardware preset {saved}. {how_to_use(Path(saved))}"
    return verdict


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _table(head: list[str], rows: list[list[str]]) -> str:
    if not rows:
        return ""
    widths = [max(map(len, column)) for column in zip(head, *rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in (head, *rows))
