"""A plan on the terminal."""

import shlex
import shutil
import textwrap
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TextIO

from rich.console import Console

from trainer.console import wording
from trainer.models.blocks.experts import routing_room
from trainer.models.units import ModelSpec
from trainer.planning.plan import Alternative, Plan
from trainer.planning.search.explain import count, crossing, size
from trainer.planning.steps.batching import Steps
from trainer.report.drawing import draw
from trainer.report.network import about_network
from trainer.report.terminal import printable, table

_SOURCES = {
    "profiled": "from times profiled on this machine",
    "measured": "from the times of an earlier run",
    "analytic": "from the hardware's rates",
    "emulated": "emulated",
}
_MOST_WIDTH = 100
_MOST_DRAWN_ACTIONS = 50_000
_HOSTS_NAMED = 2
_COMMON_KEYS = ("mesh.", "train.global_batch_size")  # with which all runners-up start
_WORTH_SAYING = 0.005  # of a step's tokens


def show_plan(
    plan: Plan,
    model: ModelSpec,
    stream: TextIO,
    hosts: Sequence[str] | None = None,
    brief: bool = False,
) -> None:
    """`hosts` names each rank's host. The brief form is for the start of a run."""
    width = min(_MOST_WIDTH, shutil.get_terminal_size((_MOST_WIDTH, 0)).columns)

    def say(*blocks: str) -> None:
        text = printable("\n".join(blocks))
        encoding = stream.encoding or "utf-8"
        encodable = text.encode(encoding, "replace").decode(encoding)
        print(encodable, end="\n\n", file=stream, flush=True)

    say(*(textwrap.fill(line, width) for line in _heading(plan, model)))
    say(_stages(plan, model, hosts))
    drawable = sum(map(len, plan.layout.schedule.actions)) <= _MOST_DRAWN_ACTIONS
    if not brief and drawable and (stream.encoding or "utf").lower().startswith("utf"):
        Console(file=stream, width=width).print(draw(plan.timeline(), width), end="\n\n")
    if examples := list(_examples(plan, brief)):
        say(*(textwrap.fill(line, width) for line in examples))
    lines = [
        *about_network(plan, hosts),
        *_prediction(plan, brief),
        *(f"Warning: {text}" for text in _warnings(plan, hosts)),
    ]
    say(*(textwrap.fill(line, width, break_on_hyphens=False) for line in lines))
    if brief:
        return
    say(*(textwrap.fill(line, width, break_on_hyphens=False) for line in plan.bill))
    if plan.meshes:
        say(_alternatives("mesh, by a rough search", plan.meshes))
    if plan.runners_up:
        common = [key for key in plan.runners_up[0].overrides if key.startswith(_COMMON_KEYS)]
        title = f"runner-up, with {' '.join(common)}" if common else "runner-up"
        say(_alternatives(title, plan.runners_up, len(common)))
    print(f"To pin this plan: {shlex.join(plan.pins)}", file=stream, flush=True)


def _heading(plan: Plan, model: ModelSpec) -> Iterator[str]:
    layout = plan.layout
    mesh = plan.layout.mesh
    schedule = plan.layout.schedule
    params = sum(param.numel for param in model.params.values())
    features = ["sequence parallel"] * mesh.sequence_parallel + ["ZeRO-1"] * layout.zero
    active = f" ({count(model.active_params)} active)" * (model.experts > 0)
    yield (
        f"{model.layers} {'emulated ' * (plan.costs == 'emulated')}layers, {count(params)} "
        f"parameters{active}, on {mesh}"
        f"{''.join(f', {feature}' for feature in features)}"
    )
    chunks = f" with {schedule.chunks} chunks per stage" * (schedule.chunks > 1)
    each = f"about {plan.steps.typical.tokens:,} tokens" if plan.steps else layout.micro_batch_size
    if slices := layout.slices:
        lengths = " to ".join(dict.fromkeys(f"{n:,}" for n in (slices[0], slices[-1])))
        each = f"{lengths} tokens ({len(slices)} slices a sequence)"
    yield (
        f"{schedule.name}{chunks}, {schedule.microbatches} microbatch"
        f"{'es' * (schedule.microbatches > 1)} of {each}, "
        f"global batch {layout.global_batch_size}"
    )


def _examples(plan: Plan, brief: bool) -> Iterator[str]:
    """What a step of examples holds, and what bounds its microbatches."""
    batching = plan.layout.batching
    if not (batching and batching.max_tokens and (steps := plan.steps)):
        return
    counts = (steps.document_tokens, steps.computed_tokens, steps.trained_tokens)
    yield "A step has about {} tokens in its documents, computes {} and trains on {}.".format(
        *map(wording.whole, counts)
    )
    saved = 1 - steps.computed_tokens / max(1, steps.document_tokens)
    possible = 1 - steps.distinct_tokens / max(1, steps.document_tokens)
    if batching.share_prefixes and saved > _WORTH_SAYING:
        yield (
            f"Sharing prefixes saves {wording.percent(saved)} of the tokens. One microbatch for "
            f"the whole step would save {wording.percent(possible)}."
        )
    elif possible > _WORTH_SAYING and not batching.share_prefixes:
        yield f"No prefix is shared, although {wording.percent(possible)} of the tokens repeat one."
    if trunks := batching.open_trunks:
        sliced = ", and may end inside a document" * batching.slices
        earlier = f"{trunks} earlier one{'s' * (trunks > 1)}"
        yield f"A microbatch reads the keys of up to {earlier}{sliced}."
    if brief:
        return
    limit = f"A microbatch holds at most {batching.max_tokens:,} tokens"
    bounds = Steps(batching, steps, plan.layout.mesh.dp)
    if (longest := bounds.indivisible) > batching.max_tokens:
        what = "example" if batching.whole_examples else "document"
        what += " has slices" if longest < steps.indivisible else " has one of its own,"
        limit += f", but a longer {what} of up to {longest:,}, and the memory is planned for that"
    may_grow = bounds.most_microbatches > batching.microbatches
    yield f"{limit}.{' A step that does not fit gets more microbatches.' * may_grow}"


def _contents(model: ModelSpec, units: range) -> str:
    first = max(0, model.cut(units.start))
    last = min(model.layers, model.cut(units.stop))
    parts = ["embedding"] * (units.start == 0)
    parts += [f"{first:g}-{last:g}"] * (last > first)
    return "+".join(parts + ["head"] * (units.stop == len(model.units)))


def _recomputed(plan: Plan, model: ModelSpec, units: Sequence[int]) -> str:
    modes = [plan.layout.recompute[unit] for unit in units]
    counts = {mode: modes.count(mode) / model.units_per_layer for mode in ("full", "selective")}
    parts = [f"{mode} on {n:g} layer{'s' * (n != 1)}" for mode, n in counts.items() if n]
    return ", ".join(parts) or wording.MISSING


def _host_names(hosts: Sequence[str]) -> str:
    names = [name for name, _ in groupby(hosts)]
    if len(names) > _HOSTS_NAMED:
        return f"{names[0]} to {names[-1]} ({len(names)})"
    return ", ".join(names)


def _stages(plan: Plan, model: ModelSpec, hosts: Sequence[str] | None) -> str:
    layout = plan.layout
    rows = []
    unlike = len({stage.budget_gib for stage in plan.stages}) > 1
    offloaded = any(stage.host_memory_gib and not stage.optimizer_gib for stage in plan.stages)
    for number, stage in enumerate(plan.stages):
        ranks = layout.mesh.stage_ranks(number)
        chunks = [layout.units(chunk) for chunk in layout.schedule.chunks_of(number)]
        rows.append(
            {
                "stage": str(number),
                "ranks": f"{ranks[0]}-{ranks[-1]}" if len(ranks) > 1 else str(ranks[0]),
                "hosts": _host_names(hosts[ranks.start : ranks.stop]) if hosts else "",
                "layers": ", ".join(_contents(model, units) for units in chunks),
                "params": count(stage.params),
                "time": wording.seconds(stage.work_s),
                "busy": wording.percent(stage.utilization),
                "stash": f"{stage.peak_stash:.3g}",
                "recomputed": _recomputed(plan, model, [n for units in chunks for n in units]),
                "activations": size(stage.activations_gib),
                "memory": size(stage.memory_gib),
                "budget": size(stage.budget_gib) if unlike else "",
                "on the host": size(stage.host_memory_gib) if offloaded else "",
            }
        )
    header = [key for key in rows[0] if any(row[key] not in ("", wording.MISSING) for row in rows)]
    left = ("hosts", "layers", "recomputed")
    return table(header, [[row[key] for key in header] for row in rows], left)


def _prediction(plan: Plan, brief: bool) -> Iterator[str]:
    predicted = plan.predicted
    yield (
        f"Predicted ({_SOURCES[plan.costs]}): {wording.seconds(predicted.step_s)} a step, "
        f"{wording.percent(predicted.idle_fraction)} idle, "
        f"{wording.whole(predicted.tokens_per_s)} tokens/s."
    )
    if predicted.mfu is not None:
        rate = f"{predicted.tflops_per_device:.3g} TFLOP/s per device"
        yield f"{rate}, MFU {wording.percent(predicted.mfu)}."
    if brief:
        yield from plan.bill[:1] if predicted.days is not None else ()
    else:
        yield plan.limit
        stage = plan.stages[plan.fullest]
        yield (
            f"The fullest rank takes {size(stage.memory_gib)} of a budget of "
            f"{size(stage.budget_gib)}{', in the worst step' * bool(plan.steps)}."
        )
        if (ep := plan.layout.mesh.ep) > 1:
            yield (
                f"That leaves room for a rank's experts to get {routing_room(ep):g} times their "
                "even share of the tokens. The time assumes even routing."
            )


def _warnings(plan: Plan, hosts: Sequence[str] | None) -> Sequence[str]:
    """The hosts, once known, may show a fault that the hardware's description did not."""
    tp = plan.layout.mesh.tp
    hosts = hosts or ()
    known = any(text.startswith("mesh.tp=") for text in plan.warnings)
    if known or all(host == hosts[rank - rank % tp] for rank, host in enumerate(hosts)):
        return plan.warnings
    return [crossing(tp, hosts.count(hosts[0])), *plan.warnings]


def _alternatives(title: str, others: Sequence[Alternative], in_title: int = 0) -> str:
    rows = [
        (
            " ".join(other.overrides[in_title:]),
            wording.seconds(other.step_s),
            wording.MISSING if other.memory_gib is None else size(other.memory_gib),
            other.verdict,
        )
        for other in others
    ]
    return table((title, "step", "memory", "verdict"), rows, left=(title, "verdict"))
