"""What evens out the load of a mixture's experts: the router's loss, or routing biases.

A routing bias is added to an expert's score where experts are chosen. No gradient trains it.
"""

from dataclasses import replace

from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.models.units import ModelSpec

DEFAULT_BIAS_RATE = 0.001  # DeepSeek-V3's
# The least for untrained routers. What a config.json gives suits a model that is balanced already.
_PRETRAINING_ROUTER_WEIGHT = 0.01
DEAD_SHARE = 0.01  # an expert with less of its layer's mean load counts as dead


def routing_biases(model: ModelSpec) -> dict[str, str]:
    """The global name of each routing bias, with the name of its unit."""
    paths = model.library.routing_biases if model.library else ()
    return {
        param.name: unit.name
        for unit in (model.units if paths else ())
        for local, param in zip(unit.block.params, unit.params, strict=True)
        if local.name in paths
    }


def bias_rate(config: Config, model: ModelSpec) -> float:
    """By how much a step moves each routing bias."""
    if config.lora.rank or not (model.library and model.library.routing_biases):
        return 0.0
    if config.model.router_bias_rate is not None:
        return config.model.router_bias_rate
    return DEFAULT_BIAS_RATE if config.model.config else 0.0


def with_balancing(config: Config, model: ModelSpec) -> ModelSpec:
    """Give the model the weight of its router's loss, and refuse keys that cannot apply to it."""
    given = config.model
    if given.router_loss and model.router_loss is None:
        lack = "routers that allow no such loss" if model.experts else "no experts"
        advice = "Use model.router_bias_rate." if routing_biases(model) else "Leave it out."
        raise InputError(
            f"model.router_loss={given.router_loss:g} does not apply to this model, which has "
            f"{lack}. {advice}"
        )
    if given.router_bias_rate and not bias_rate(config, model):
        raise InputError(
            f"model.router_bias_rate={given.router_bias_rate:g} {_why_no_rate(config, model)}"
        )
    if model.router_loss is not None and given.router_loss is not None:
        model = replace(model, router_loss=given.router_loss)
    if not (given.config and model.experts) or config.lora.rank or bias_rate(config, model):
        return model
    if model.router_loss is not None and given.router_loss is None:
        return replace(model, router_loss=max(model.router_loss, _PRETRAINING_ROUTER_WEIGHT))
    if model.router_loss:
        return model
    warning = "Warning: nothing evens out the experts' load, and an untrained router may collapse."
    return replace(model, notices=(*model.notices, warning))


def _why_no_rate(config: Config, model: ModelSpec) -> str:
    if routing_biases(model):
        return (
            f"does not go with lora.rank={config.lora.rank}, since an adapter cannot hold routing "
            "biases. Leave it out, or train all weights with lora.rank=0."
        )
    advice = "Leave it out." if model.router_loss is None else "Use model.router_loss."
    return f"does not apply to this model, which stores no routing biases. {advice}"
