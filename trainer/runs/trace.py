"""Writes and reads trace.json: a timeline in Chrome's trace format, which Perfetto opens."""

from trainer.runs.files import Json
from trainer.schedule.actions import Action
from trainer.schedule.timeline import Event, Timeline


def to_trace(timeline: Timeline, step: int, emulated: bool) -> Json:
    """A stage is a process. Transfers overlap each other, so they are asynchronous slices."""
    events: list[Json] = []
    for stage, actions in enumerate(timeline.stages):
        place = {"pid": stage, "tid": 0}
        name = f"stage {stage} (emulated)" if emulated else f"stage {stage}"
        events.append({"ph": "M", "name": "process_name", "args": {"name": name}, **place})
        for (kind, chunk, microbatch), start_s, end_s in actions:
            start = _us(start_s)
            end = _us(end_s)
            action = {"name": f"{kind}{microbatch}", "cat": "action", "ts": start}
            args = {"kind": kind, "chunk": chunk, "microbatch": microbatch}
            if timeline.trunks:
                args["reads_trunk"] = timeline.parents[microbatch]
            events.append({"ph": "X", **action, "dur": end - start, "args": args, **place})
    for n, ((producer, _, source, target), sent_s, arrived_s) in enumerate(timeline.transfers):
        name = f"{producer.kind}{producer.microbatch} to stage {target}"
        transfer = {"name": name, "cat": "transfer", "id": n, "pid": source, "tid": 0}
        events.append({"ph": "b", "ts": _us(sent_s), **transfer})
        events.append({"ph": "e", "ts": _us(max(sent_s, arrived_s)), **transfer})
    return {"otherData": {"step": step, "emulated": emulated}, "traceEvents": events}


def from_trace(trace: Json) -> Timeline:
    """Read the actions, and leave out the transfers."""
    stages: dict[int, list[Event]] = {}
    parents: dict[int, int] = {}
    for event in trace["traceEvents"]:
        actions = stages.setdefault(event["pid"], [])
        if event.get("cat") == "action":
            start = event["ts"]
            end = event["ts"] + event["dur"]
            args = event["args"]
            action = Action(kind=args["kind"], chunk=args["chunk"], microbatch=args["microbatch"])
            actions.append(Event(action, start / 1e6, end / 1e6))
            if "reads_trunk" in args:
                parents[action.microbatch] = args["reads_trunk"]
    rows = tuple(tuple(stages[n]) for n in sorted(stages))
    return Timeline(rows, parents=tuple(parents[n] for n in sorted(parents)))


def _us(seconds: float) -> int:
    return round(seconds * 1e6)
