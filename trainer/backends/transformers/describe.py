"""Describes a model that the library computes, from its config.json alone."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, replace
from typing import Any

import torch
import transformers

from trainer.backends.transformers.cache import cached, installed_kernels
from trainer.backends.transformers.classifier import classifier_of, language_model_settings
from trainer.backends.transformers.dequantize import check_quantization
from trainer.backends.transformers.fusion.find import with_fusions
from trainer.backends.transformers.probe import outline
from trainer.backends.transformers.routers import (
    balancing_notices,
    refuse_unbalanced,
    with_needed_loss,
)
from trainer.backends.transformers.selfcheck.check import Verdict, self_check
from trainer.backends.transformers.selfcheck.shrink import mapped
from trainer.backends.transformers.skeleton import (
    Json,
    Refused,
    class_names,
    cleaned,
    config_of,
    full_settings,
    is_same_class,
    model_class,
    respelled,
    skeleton,
)
from trainer.backends.transformers.structure import unit_specs
from trainer.backends.transformers.tracing import Trace, trace
from trainer.config.length import stated_length
from trainer.config.schema import Config, ModelConfig
from trainer.data.limits import document_limit
from trainer.errors import InputError
from trainer.hub.files import read_settings, shown_source, text_settings
from trainer.losses.registry import loss_of
from trainer.models.blocks.block import Footprint
from trainer.models.blocks.library import Attended, LibraryBlock, LibraryModel, Routed, Work
from trainer.models.blocks.recurrence import Recurrence
from trainer.models.blocks.residual import is_adapter
from trainer.models.native import lora_scale
from trainer.models.settings import DEFAULT_ROUTER_WEIGHT, ROUTER_SWITCH, ROUTER_WEIGHT
from trainer.models.units import ModelSpec, UnitSpec
from trainer.planning.costs.rates import value_bytes

_MOST = {"layers": 10_000, "experts": 100_000}


def library_spec(config: Config) -> ModelSpec:
    source = config.model
    given = read_settings(source)
    shown = shown_source(source)
    if config.memory.kind == "selective":
        raise InputError(
            f"memory=selective does not apply to {shown}, whose layers are those of transformers "
            "and are recomputed whole. Use memory=auto or memory=recompute."
        )
    check_quantization(given, shown)
    try:
        _refuse_remote_code(given)
        _check_limits(given)
        with _one_thread():
            return _spec(config, given)
    except InputError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        if not cause.startswith(("It ", "Its ")):
            cause = f"In transformers it fails with {type(error).__name__}: {cause}"
        raise InputError(
            f"{shown}, of model_type={json.dumps(given.get('model_type'))}, cannot be trained. "
            f"{cause}. Use another model, or write this one as model=custom."
        ) from None


@contextmanager
def _one_thread() -> Iterator[None]:
    """The self-check's tensors are tiny. On a busy host, threads would only wait."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _refuse_remote_code(settings: Json) -> None:
    """Many models still name their remote code after the library has taken it over."""
    model_class(cleaned(settings))
    remote = settings.get("auto_map")
    for key, path in remote.items() if isinstance(remote, dict) else ():
        names_the_model = re.fullmatch("AutoModel(ForCausalLM|ForImageTextToText)?", key)
        name = str(path).rpartition(".")[2]
        is_known = any(is_same_class(name, own) for own in class_names(respelled(settings)))
        if names_the_model and not is_known:
            raise Refused(f"Its auto_map asks for the remote code {path}, which never runs here.")


def _check_limits(settings: Json) -> None:
    for key, value in settings.items():
        if isinstance(value, dict):
            _check_limits(value)
        for what, most in _MOST.items():
            if re.search(f"{what}?$", key) and type(value) is int and value > most:
                raise Refused(f"It has {key}={value}, and the limit is {most:,} {what}.")


def _with_dropout(settings: Json, rate: float) -> Json:
    def change(key: str, value: Any) -> Any:
        is_rate = re.search("dropout|pdrop", key) and type(value) in (int, float)
        return rate if is_rate and value != rate else value

    return mapped(settings, change)


def published_router_weight(published: Json) -> float:
    """The coefficient in a config.json or in its class, whether or not the model uses it."""
    text = config_of(cleaned(published)).get_text_config(decoder=True)
    return float(getattr(text, ROUTER_WEIGHT, None) or 0)


def _router_weight(whole: Any, given: Json) -> float:
    # The skeleton never gets the switch, so it has its class's default.
    default = getattr(whole.config.get_text_config(decoder=True), ROUTER_SWITCH, False)
    is_on = text_settings(given).get(ROUTER_SWITCH, default)
    return published_router_weight(given) if is_on else DEFAULT_ROUTER_WEIGHT


def _spec(config: Config, given: Json) -> ModelSpec:
    settings = language_model_settings(cleaned(given))
    source = config.model
    lora = config.lora
    seq_len = config.data.seq_len
    whole = skeleton(settings, "eager", _dtype(config))
    if source.dropout is not None:  # the defaults, which config.json may leave out, count too
        settings = _with_dropout(full_settings(whole), source.dropout)
        whole = skeleton(settings, "eager", _dtype(config))
    notices = _length_notices(whole, source, *stated_length(config.data))
    text = json.dumps(settings)
    unfused = source.attention == "unfused"
    found = outline(LibraryModel(text))
    vocab = min(found.model.vocab, len(whole.get_input_embeddings().weight))
    checked = whole
    if loss_of(config.loss).head == "score":
        whole, found = classifier_of(whole, found, shown_source(source))
    asked = seq_len, document_limit(config), unfused
    verdict = Verdict(*cached("models", lambda: self_check(checked, *asked), text, *asked))
    model = replace(verdict.applied_to(found.model), lora_scale=lora_scale(lora))
    model = replace(model, lora_dropout=lora.dropout if lora.rank else 0.0)
    model = with_needed_loss(model, source)
    uncosted = unit_specs(whole, found._replace(model=model), lora)
    units = _with_costs(with_fusions(uncosted, whole), config)
    if _has_experts(units):
        refuse_unbalanced(model, source)
    notices = [*_notices(whole, source, verdict, units), *notices]
    if (config.mesh.ep or 1) > 1 and _has_experts(units) and not model.own_experts:
        raise InputError(
            f"mesh.ep={config.mesh.ep} cannot divide the experts of {shown_source(source)}, "
            "which only its own code in transformers computes correctly. Use "
            "mesh.ep=1, and more stages (mesh.pp) if it does not fit."
        )
    weight = _router_weight(whole, given) if model.router_loss else None
    hidden = math.prod(model.state)
    return ModelSpec("transformers", units, hidden, vocab, None, tuple(notices), model, weight)


def _dtype(config: Config) -> torch.dtype:
    return torch.bfloat16 if value_bytes(config) == 2 else torch.float32


def _has_experts(units: tuple[UnitSpec, ...]) -> bool:
    return any(re.search("expert|moe", param.name) for unit in units for param in unit.params)


def _with_costs(units: list[UnitSpec], config: Config) -> tuple[UnitSpec, ...]:
    """Trace one unit of each kind. What gets no gradient is frozen, and gets no adapter."""
    inputs = (_dtype(config), config.data.seq_len, config.data.document_mask)
    installed = installed_kernels()
    traces = {}

    def traced(unit: UnitSpec) -> list[Any]:
        found = trace(unit, *inputs)
        around = trace(unit, *inputs, hollow=True) if found.recurrences else Trace((), found.held)
        works = ([astuple(work) for work in each.work] for each in (found, around))
        return [*works, around.held, *found[1:]]

    def costed(unit: UnitSpec) -> UnitSpec:
        assert isinstance(unit.block, LibraryBlock)
        plain = _unquantized(unit)
        if (key := plain.cost_key) not in traces:
            traces[key] = cached("models", lambda: traced(plain), key, *inputs)
        work, work_around, held_around, held, unreached, routed, scores, *mixing = traces[key]
        attended, mixed, recurrences, fused_rows = mixing
        pairs = [
            [
                replace(p, trainable=p.trainable and local.name not in unreached)
                for p in (local, own)
            ]
            for local, own in zip(unit.block.params, unit.params, strict=True)
            if not (is_adapter(local.name) and local.name in unreached)
        ]
        costs = {"work": tuple(Work(*each) for each in work), "held": Footprint(*held)}
        costs["scores"] = Footprint(*scores)
        costs["attended"] = tuple(Attended(*each) for each in attended)
        costs["routed"] = tuple(Routed(*each) for each in routed)
        costs["mixed"] = tuple(mixed)
        costs["recurrences"] = tuple(Recurrence(*each) for each in recurrences)
        costs["fusions"] = tuple(
            each._replace(rows=dict(fused_rows).get(each.path, 0.0)) for each in unit.block.fusions
        )
        costs["work_around"] = tuple(Work(*each) for each in work_around)
        costs["held_around"] = Footprint(*held_around)
        block = replace(unit.block, own_params=tuple(p for p, _ in pairs), **costs)  # type: ignore[arg-type]
        return UnitSpec(unit.name, block.with_kernels(installed), tuple(p for _, p in pairs))

    return tuple(map(costed, units))


def _unquantized(unit: UnitSpec) -> UnitSpec:
    """A unit is traced with plain weights, so that planning does not need bitsandbytes."""
    assert isinstance(unit.block, LibraryBlock)
    local, own = (
        tuple(replace(p, quantized=False) for p in params)
        for params in (unit.block.params, unit.params)
    )
    return UnitSpec(unit.name, replace(unit.block, own_params=local), own)


def _length_notices(whole: Any, source: ModelConfig, asking: str, seq_len: int) -> list[str]:
    text = whole.config.get_text_config(decoder=True)
    keys = "max_position_embeddings", "max_seq_len", "max_target_positions"
    for key, length in ((key, getattr(text, key, None)) for key in keys):
        if type(length) is int and 0 < length < seq_len:
            said = f"{asking}={seq_len} is more than the {key}={length} of {shown_source(source)}."
            if not (rope := getattr(text, "rope_parameters", None)):
                raise InputError(f"{said} Use {asking}={length} or less.")
            if "dynamic" in str(rope):  # it is made for that, and follows each document's length
                return []
            return [f"{said} RoPE is not rescaled, so the loss at later positions may start high."]
    return []


def _notices(
    whole: Any, source: ModelConfig, verdict: Verdict, units: tuple[UnitSpec, ...]
) -> list[str]:
    names = {param.name for unit in units for param in unit.params}
    calls = "one call for each microbatch" if verdict.packs else "one call for each document"
    notices = [
        f"model.backend=transformers: the model is {type(whole).__name__} of transformers "
        f"{transformers.__version__}, with {verdict.attention} attention and {calls}."
    ]
    if verdict.unchecked:
        notices.append(
            f"Warning: this model could not be shrunk for the self-check ({verdict.unchecked}), so "
            "nothing has shown yet that it can be split exactly. Run `stagewise verify` with the "
            "same overrides first."
        )
    if verdict.own_experts and not verdict.router_loss:
        notices += balancing_notices(verdict.routing_biases, source)
    elif _has_experts(units) and not verdict.own_experts:
        notices.append("Its experts run whole on their stage, and the router's loss is off.")
    if unused := sum(p.numel() for name, p in whole.named_parameters() if name not in names):
        fate = "not loaded, and an export holds them unchanged"
        if source.config:
            fate = "not trained, and an export holds random values for them"
        notices.append(
            f"Text does not use {unused:,} of its parameters, such as a vision tower's. They are "
            f"{fate}."
        )
    return notices
