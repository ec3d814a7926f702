"""What a whole run takes: its days, its cost, and its hosts' memory.

None of this affects the layout, so a plan that is reused on resuming is billed again.
"""

from dataclasses import replace

from trainer.config.length import RunLength, run_length, steps_by_size
from trainer.config.schema import Config
from trainer.config.shipped import shipped_hardware
from trainer.models.units import ModelSpec
from trainer.planning.costs.rates import value_bytes
from trainer.planning.hardware import resolve_hardware, with_rates
from trainer.planning.memory.hosts import with_host_memory
from trainer.planning.plan import Plan
from trainer.planning.ramp import with_batch
from trainer.planning.search.explain import count, duration

_ASSUMED_STEPS = 1000
_MIXTURES = (
    "The experts' times assume even routing, and may be low: with ep inside a node, they give 0.8 "
    "to 0.9 of two steps that were published for Megatron-LM."
)
_UNKNOWN_GPU = "This GPU has no hardware file, so the rates are an A100's and may be far off."
_PUBLISHED = {
    "a100_80g": "(GPT, 22B to 1T, tp=8, dp=1) within 6%",
    "b200": "(12 layers of Llama 3 70B, on one node) within 7%",
}
_RATES = ("_tflops", "_node_gb_per_s", "memory_gb_per_s", "_efficiency", "_us")  # their keys' ends


def with_bill(
    config: Config, model: ModelSpec, plan: Plan, resumed: RunLength | None = None
) -> Plan:
    """Return the plan with the figures for the whole run, and the sentences that explain them.

    `resumed` is the length of a run that has begun, which other data or batches may have changed.
    """
    train = replace(config.train, global_batch_size=plan.layout.global_batch_size)
    config = resolve_hardware(replace(config, train=train))
    plan = _with_length(config, model, plan, resumed)
    plan = replace(plan, bill=(*plan.bill, *_checked(config, plan)))
    if model.experts and plan.costs == "analytic" and config.hardware.device == "cuda":
        plan = replace(plan, bill=(*plan.bill, _MIXTURES))
    return with_host_memory(config, model, plan)


def _with_length(config: Config, model: ModelSpec, plan: Plan, resumed: RunLength | None) -> Plan:
    train = config.train
    layout = plan.layout
    epoch_length = None
    counted = None
    if (train.epochs is not None or plan.steps) and not resumed:
        from trainer.data.peeking import peek_data

        if data := peek_data(config, model.vocab):
            epoch_length = data.epoch_length
            counted = data.counted_tokens
    known = resumed or run_length(config, epoch_length, counted=counted)
    length = known or run_length(replace(config, train=replace(train, steps=_ASSUMED_STEPS)))
    assert length
    total_s = sum(
        steps * with_batch(config, model, plan, batch).predicted.step_s
        for batch, steps in steps_by_size(train, 0, length.steps).items()
    )
    hours = total_s * layout.mesh.size / 3600
    price = config.hardware.price_per_hour
    days = total_s / 86_400
    cost = None if price is None else hours * price

    steps = f"{length.steps:,} step{'s' * (length.steps != 1)}"
    bill = [
        f"The run of {steps} and {count(length.tokens)} tokens takes {duration(total_s)} "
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
    if train.epochs is not None and epoch_length is None and not resumed:
        bill.append(
            f"This assumes {steps}, because the length of train.epochs={train.epochs:g} is known "
            "only once the data is prepared. Run `stagewise prepare` with the same overrides."
        )
    predicted = replace(plan.predicted, device_hours=hours, days=days, cost=cost)
    if not known:
        predicted = replace(predicted, device_hours=None, days=None, cost=None)
    return replace(plan, predicted=predicted, bill=tuple(bill))


def _amount(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 1 else 3}f}"


def _checked(config: Config, plan: Plan) -> list[str]:
    """Say how far the rates behind the prediction have been held against measurements."""
    hardware = config.hardware
    rates = with_rates(config)
    if plan.costs == "emulated":
        return []
    if plan.costs != "analytic":
        where = "on this machine" if plan.costs == "profiled" else "in an earlier run"
        links = " The links' rates come from the hardware file."
        is_described = plan.layout.mesh.size > 1 and not (plan.network and plan.network.listed)
        return [f"The units were timed {where}.{links * is_described}"]
    if hardware.device == "cpu" and hardware.kind in ("auto", "cpu"):
        return ["A CPU's rates are rough guesses. partition=profile times the units instead."]
    if hardware.stages:
        return ["The rates of hardware.stages have not been checked against measured steps."]
    for name, steps in _PUBLISHED.items():
        shipped = shipped_hardware(name).items()
        if all(getattr(rates, key) == value for key, value in shipped if key.endswith(_RATES)):
            if not hardware.peak_tflops:
                return [_UNKNOWN_GPU]
            if value_bytes(config) == 2:
                return [
                    f"The rates of {name} predict six published Megatron-LM steps {steps}. "
                    "Stagewise itself has not been timed on that hardware."
                ]
    return [
        f"The rates of hardware={hardware.kind} in {config.train.precision} have not been checked "
        "against measured training steps."
    ]
