"""A timeline as text: one row per stage, with time running to the right."""

from collections.abc import Sequence
from statistics import median

from rich.text import Text

from trainer.schedule.timeline import Event, Timeline

_STYLES = {
    "F": "black on bright_blue",
    "B": "black on green",
    "I": "black on green",
    "W": "black on yellow",
}
_NAMES = {"F": "forward", "B": "backward", "I": "input gradient", "W": "weight gradient"}
_IDLE = "·"
_TRUNK = "═"
_SHADES = _IDLE + "░▒▓█"
_MOST_ROWS = 16
_MARGINS = len("stage ") + len("  100%")


def draw(timeline: Timeline, width: int = 100) -> Text:
    """Each action by name where there is room for it, and otherwise how busy each stage is."""
    digits = len(str(len(timeline.stages) - 1))
    cells = max(10, width - _MARGINS - digits)
    cell_s = (timeline.span_s or 1.0) / cells
    rows = {stage: timeline.stages[stage] for stage in _shown(timeline)}
    events = [event for row in rows.values() for event in row if event.end_s > event.start_s]
    named = not events or median(end - start for _, start, end in events) >= cell_s

    lines = []
    for stage, row in rows.items():
        if named:
            picture = _actions(row, cells, cell_s, timeline.trunks)
        else:
            picture = _load(row, cells, cell_s)
        busy = timeline.utilization[stage]
        lines.append(Text.assemble(f"stage {stage:>{digits}} ", picture, f" {busy:4.0%}"))
    end = f"{timeline.span_s:.3g} s" if timeline.span_s < 100 else f"{timeline.span_s:.0f} s"
    lines.append(Text(f"{'0':>{len('stage ') + digits + 2}}{end:>{cells - 1}} busy", "dim"))

    if named:
        kinds = {event.action.kind for event in events}
        notes = [f"{kind} {name}" for kind, name in _NAMES.items() if kind in kinds]
        notes += [f"{_IDLE} idle", "numbers: microbatches"]
        if any(len({event.action.chunk for event in row}) > 1 for row in rows.values()):
            notes.append("lower case: every second chunk of a stage")
        if timeline.trunks:
            notes.append(f"{_TRUNK} a trunk, which later microbatches read")
    else:
        notes = [f"{_SHADES[-1]} busy", f"{_SHADES[1:-1]} partly busy", f"{_IDLE} idle"]
    if len(rows) < len(timeline.stages):
        notes.append(f"{len(rows)} of {len(timeline.stages)} stages, the busiest among them")
    legend = [notes[0]]
    for note in notes[1:]:
        if len(legend[-1]) + len(note) + 3 <= width:
            legend[-1] += f"   {note}"
        else:
            legend.append(note)
    return Text("\n").join([*lines, *(Text(line, "dim") for line in legend)])


def _shown(timeline: Timeline) -> list[int]:
    stages = len(timeline.stages)
    if stages <= _MOST_ROWS:
        return list(range(stages))
    spread = {round(row * (stages - 1) / (_MOST_ROWS - 2)) for row in range(_MOST_ROWS - 1)}
    return sorted(spread | {max(range(stages), key=timeline.utilization.__getitem__)})


def _actions(events: Sequence[Event], cells: int, cell_s: float, trunks: frozenset[int]) -> Text:
    second = sorted({event.action.chunk for event in events})[1::2]
    row = Text()
    for (kind, chunk, microbatch), start_s, end_s in events:
        # The offset keeps two ends that differ only by rounding on the same side of a half.
        start, stop = (min(cells, int(time / cell_s + 0.501)) for time in (start_s, end_s))
        row.append(_IDLE * (start - len(row)))
        if (room := stop - len(row)) > 0:
            letter = kind.lower() if chunk in second else kind
            label = f"{letter}{microbatch}"
            line = _TRUNK if microbatch in trunks else "─"
            row.append((label if len(label) <= room else letter).ljust(room, line), _STYLES[kind])
    return row.append(_IDLE * (cells - len(row)))


def _load(events: Sequence[Event], cells: int, cell_s: float) -> Text:
    busy = [0.0] * cells
    for _, start_s, end_s in events:
        start = start_s / cell_s
        stop = end_s / cell_s
        for cell in range(int(start), min(cells, int(stop) + 1)):
            busy[cell] += min(stop, cell + 1) - max(start, cell)
    # Only a cell that is all but full or empty looks so: a stage that idles 10% must show.
    levels = (0 if share < 0.03 else 4 if share > 0.97 else 1 + int(share * 3) for share in busy)
    return Text("".join(_SHADES[level] for level in levels), "green")
