"""What a whole run takes: its days, its cost, and the hosts' memory for background saves.

None of this affects the layout, so a plan that is reused on resuming is billed again.
"""

from dataclasses import replace

from trainer.config.length import run_length
from trainer.config.schema import Config
from trainer.config.shipped import shipped_hardware
from trainer.console import wording
from trainer.models.units import ModelSpec
from trainer.planning.explain import count, size
from trainer.planning.hardware import GIB, host_memory_gib, resolve_hardware, with_rates
from trainer.planning.memory import moments
from trainer.planning.plan import Plan
from trainer.planning.ramp import with_microbatches
from trainer.planning.rates import value_bytes

_ASSUMED_STEPS = 1000
_NO_ROOM = "A host has no room for background saves"
_RATES = ("_tflops", "_node_gb_per_s", "memory_gb_per_s", "_efficiency", "_us")  # their keys' ends


def with_bill(config: Config, model: ModelSpec, plan: Plan) -> Plan:
    """Return the plan with the figures for the whole run, and the sentences that explain them."""
    train = replace(config.train, global_batch_size=plan.layout.global_batch_size)
    config = resolve_hardware(replace(config, train=train))
    plan = _with_length(config, model, plan)
    return _with_saves(config, replace(plan, bill=(*plan.bill, *_checked(config, plan))))


def _with_length(config: Config, model: ModelSpec, plan: Plan) -> Plan:
    train, layout, epoch_length = config.train, plan.layout, None
    if train.epochs is not None:
        from trainer.data.prepare import open_data, peek

        if peek(config, model.vocab, 1):
            # Only the training data is known to be at hand.
            data = replace(config.data, eval_path=None, eval_split=None)
            epoch_length = open_data(replace(config, data=data), model.vocab)[0].epoch_length
    known = run_length(config, epoch_length)
    length = known or run_length(replace(config, train=replace(train, steps=_ASSUMED_STEPS)))
    assert length
    each = layout.micro_batch_size * layout.mesh.dp
    total_s = sum(
        steps * with_microbatches(config, model, plan, batch // each).predicted.step_s
        for batch, steps in length.steps_by_size.items()
    )
    hours, price = total_s * layout.mesh.size / 3600, config.hardware.price_per_hour
    days, cost = total_s / 86_400, None if price is None else hours * price

    steps = f"{length.steps:,} step{'s' * (length.steps != 1)}"
    bill = [
        f"The run of {steps} and {count(length.tokens)} tokens takes {_duration(total_s)} "
        f"and {_amount(hours)} device-hours, without start-up, evaluations and saves."
    ]
    if sizes := [f"{batch:,} through step {last:,}" for last, batch in train.batch_ramp]:
        bill[0] += (
            f" Its global batch is {', '.join(sizes)}, and then {layout.global_batch_size:,}."
        )
    if cost is not None:
        bill.append(f"At {price:g} a device-hour, it costs {cost:,.2f}.")
    elif config.hardware.device == "cuda":
        bill.append("Set hardware.price_per_hour to see its cost.")
    if train.epochs is not None and epoch_length is None:
        bill.append(
            f"This assumes {steps}, because the length of train.epochs={train.epochs:g} is known "
            "only once the data is prepared. Run `stagewise prepare` with the same overrides."
        )
    predicted = replace(plan.predicted, device_hours=hours, days=days, cost=cost)
    if not known:
        predicted = replace(predicted, device_hours=None, days=None, cost=None)
    return replace(plan, predicted=predicted, bill=tuple(bill))


def _duration(total_s: float) -> str:
    for unit, unit_s in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if total_s >= unit_s:
            return f"{total_s / unit_s:,.1f} {unit}"
    return wording.seconds(total_s)


def _amount(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 1 else 3}f}"


def _checked(config: Config, plan: Plan) -> list[str]:
    """Say how far the rates behind the prediction have been held against measurements."""
    hardware, rates = config.hardware, with_rates(config)
    if plan.costs == "emulated":
        return []
    if plan.costs != "analytic":
        where = "on this machine" if plan.costs == "profiled" else "in an earlier run"
        links = " The links' rates come from the hardware file and were not measured for this plan."
        return [f"The units were timed {where}.{links * (plan.layout.mesh.size > 1)}"]
    if hardware.device == "cpu" and hardware.kind in ("auto", "cpu"):
        return ["A CPU's rates are rough guesses. partition=profile times the units instead."]
    a100 = shipped_hardware("a100_80g")
    if all(getattr(rates, key) == value for key, value in a100.items() if key.endswith(_RATES)):
        if not hardware.peak_tflops:
            return ["This GPU has no hardware file, so the rates are an A100's and may be far off."]
        if value_bytes(config) == 2:
            return [
                "The rates of a100_80g predict six published Megatron-LM steps (GPT, 22B to 1T, "
                "tp=8, dp=1) within 5%. Stagewise itself has not been timed on that hardware."
            ]
    return [
        f"The rates of hardware={hardware.kind} in {config.train.precision} have not been checked "
        "against measured training steps."
    ]


def _with_saves(config: Config, plan: Plan) -> Plan:
    """A background save keeps an fp32 copy of a rank's trainable weights and optimizer state."""
    layout, rates = plan.layout, with_rates(config)
    assert rates.devices_per_node and rates.host_gb_per_s
    copies = (1 + moments(config)) / (layout.mesh.dp if layout.zero else 1)
    if not (config.checkpoint.enabled and config.checkpoint.background):
        copies = 0
    # A stage's gradients are one fp32 value for each trainable one.
    stages = tuple(replace(s, host_memory_gib=copies * s.gradients_gib) for s in plan.stages)
    warnings = tuple(text for text in plan.warnings if not text.startswith(_NO_ROOM))
    plan = replace(plan, stages=stages, warnings=warnings)
    if not (largest_gib := max(stage.host_memory_gib for stage in stages)):
        return plan
    stall_s = largest_gib * GIB / (rates.host_gb_per_s * 1e9)
    save = (
        f"A save stops training for about {wording.seconds(stall_s)}, to copy up to "
        f"{size(largest_gib)} a rank to its host's memory."
    )
    needed_gib = _fullest_host_gib(plan, rates.devices_per_node, rates.device == "cpu")
    if (room_gib := host_memory_gib(config)) and needed_gib > room_gib:
        warning = (
            f"{_NO_ROOM}: its ranks would need {size(needed_gib)} of its {size(room_gib)}. "
            "Training will wait for each save, as under checkpoint.background=false."
        )
        return replace(plan, warnings=(*warnings, warning))
    return replace(plan, bill=(*plan.bill, save))


def _fullest_host_gib(plan: Plan, ranks_per_host: int, on_cpu: bool) -> float:
    mesh, hosts = plan.layout.mesh, [0.0] * (plan.layout.mesh.size // ranks_per_host + 1)
    for rank in range(mesh.size):
        place = mesh.place(rank)
        stage = plan.stages[place.stage]
        saves = plan.layout.zero or place.dp == 0  # without ZeRO, the first replica writes it all
        hosts[rank // ranks_per_host] += saves * stage.host_memory_gib + on_cpu * stage.memory_gib
    return max(hosts)
