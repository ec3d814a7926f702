"""Checks that a checkpoint fits the run that starts from it, without torch."""

from collections.abc import Collection, Mapping
from typing import Any

from trainer.backends.backend import backend_of
from trainer.checkpoint.architecture import read_architecture, write_architecture
from trainer.checkpoint.changes import change_notice, last_start, stored_config
from trainer.checkpoint.folder import checkpoints_folder, first_sound
from trainer.checkpoint.manifest import Checkpoint, Manifest
from trainer.checkpoint.resume import find_origin, resume_command
from trainer.config.fields import Affects
from trainer.config.keys import affects, show
from trainer.config.schema import Config, LoraConfig
from trainer.errors import InputError
from trainer.hub.files import read_settings, source_name
from trainer.models.backends import TRANSFORMERS, configured_backend
from trainer.models.balancing import routing_biases
from trainer.models.blocks.residual import is_adapter
from trainer.models.blocks.score import is_score
from trainer.models.native import lora_scale
from trainer.models.units import ModelSpec
from trainer.optimizers import optimizer_of

_MUST_MATCH_FOR_INIT = ("family", "hidden", "heads", "kv_heads", "head_dim")
_SHOWN = 6


def check_resume(config: Config, model: ModelSpec) -> None:
    """Refuse a start that cannot work. It reads neither checksums nor data."""
    if origin := find_origin(config):
        stored, _ = first_sound(origin.folders)
        if origin.weights_only:
            check_init(config, model, stored)
        else:
            check_same_run(config, model, stored)


def check_resumed_data(config: Config, model: ModelSpec) -> None:
    """Refuse to resume on other data, before any rank starts."""
    if (origin := find_origin(config)) and not origin.weights_only:
        check_same_data(config, model, first_sound(origin.folders)[0])


def architecture_json(model: ModelSpec) -> dict[str, Any] | None:
    return write_architecture(model.architecture) if model.architecture else None


def stored_lora(manifest: Manifest) -> LoraConfig:
    return stored_config(manifest.config).lora


def _differences(then: Mapping[str, Any], now: Mapping[str, Any], prefix: str = "") -> list[str]:
    return [
        f"{prefix}{key} was {then.get(key, 'absent')} and is now {now.get(key, 'absent')}"
        for key in {**then, **now}
        if then.get(key) != now.get(key)
    ]


def _listed(lines: list[str]) -> str:
    more = [f"and {len(lines) - _SHOWN} more"] if len(lines) > _SHOWN else []
    return "".join(f"\n  {line}" for line in lines[:_SHOWN] + more)


def _source_changes(manifest: Manifest, config: Config, model: ModelSpec) -> list[str]:
    """How the config.json of an imported model has been edited."""
    backend = backend_of(model)
    then = backend.fixed_settings((manifest.source or {}).get("config", {}))
    now = backend.fixed_settings(read_settings(config.model))
    return _differences(then, now, "config.json's ")


def _architecture_changes(manifest: Manifest, model: ModelSpec, keys: tuple[str, ...]) -> list[str]:
    earlier = configured_backend(stored_config(manifest.config).model)
    if earlier != model.backend and TRANSFORMERS in (earlier, model.backend):
        return [f"model.backend was {earlier.name} and is now {model.backend.name}"]
    then = manifest.architecture
    now = architecture_json(model)
    if not (then and now):
        return []
    then = write_architecture(read_architecture(then))
    return _differences({k: then[k] for k in keys}, {k: now[k] for k in keys}, "model.")


def _lora_changes(manifest: Manifest, config: Config, model: ModelSpec) -> list[str]:
    def summary(lora: LoraConfig, names: Mapping[str, Any]) -> dict[str, Any]:
        adapted = sorted({name.split(".")[-2] for name in names if name.endswith(".lora_b")})
        alpha = lora_scale(lora) * lora.rank
        return {
            "rank": lora.rank,
            "alpha": alpha,
            "targets": show(adapted),
            "also_train": show(sorted(set(lora.also_train or ()))),
        }

    then = summary(stored_lora(manifest), manifest.shapes)
    changes = _differences(then, summary(config.lora, model.params), "lora.")
    return changes[:1] if then["rank"] != config.lora.rank else changes


def _param_changes(
    manifest: Manifest, model: ModelSpec, ignored: Collection[str] = ()
) -> list[str]:
    def summary(shape: list[int], trainable: bool) -> str:
        return f"{shape}{'' if trainable else ', frozen'}"

    trained = manifest.pieces.keys() - routing_biases(model).keys()
    then = {name: summary(shape, name in trained) for name, shape in manifest.shapes.items()}
    now = {name: summary(list(p.shape), p.trainable) for name, p in model.params.items()}
    for name in ignored:
        then.pop(name, None)
        now.pop(name, None)
    return _differences(then, now)


def _model_changes(manifest: Manifest, config: Config, model: ModelSpec) -> list[str]:
    names = [name for name in architecture_json(model) or () if name != "padding_token"]
    keys = tuple(name for name in names if affects(f"model.{name}", Affects.MODEL))
    changes = _architecture_changes(manifest, model, keys) + _lora_changes(manifest, config, model)
    if config.lora.rank and not changes:
        then = stored_lora(manifest).quantize
        now = config.lora.quantize
        changes = _differences({"quantize": then}, {"quantize": now}, "lora.")
    if source_name(config.model) and not changes:
        changes = _source_changes(manifest, config, model)
    changes = changes or _param_changes(manifest, model)
    if config.model.revision and manifest.config["model"]["revision"]:  # a folder may just move
        hub = {"pretrained": config.model.pretrained, "revision": config.model.revision}
        changes += _differences({key: manifest.config["model"][key] for key in hub}, hub, "model.")
    return changes


def check_same_model(config: Config, model: ModelSpec, stored: Checkpoint) -> None:
    """Refuse to evaluate a checkpoint as another model than the one it holds."""
    if changes := _model_changes(stored.manifest, config, model):
        raise InputError(
            f"{stored.folder} holds another model than these overrides describe:"
            f"{_listed(changes)}\nLeave out the overrides that change the model."
        )


def check_same_run(config: Config, model: ModelSpec, stored: Checkpoint) -> None:
    """Refuse another model or optimizer than the checkpoint's."""
    then = optimizer_of(stored_config(stored.manifest.config).optim).name
    now = optimizer_of(config.optim).name
    changes = _model_changes(stored.manifest, config, model)
    changes += _differences({"optim": then}, {"optim": now})
    if changes:
        raise _refusal(config, stored, changes)


def check_same_data(config: Config, model: ModelSpec, stored: Checkpoint) -> tuple[list[str], bool]:
    """Refuse data that the user has changed, unless `checkpoint.new_data` allows it.

    Return the notices about the data, and whether it is new. The next checkpoint records the new
    data, so that a later start finds no change and does not read it from the start again.
    """
    from trainer.data.changes import data_changes

    manifest = stored.manifest
    keys = vars(stored_config(manifest.config).data)
    found = data_changes(config, model.vocab, manifest.data, keys, manifest.chat_template)
    if not found.refusals:
        return found.notices, False
    if any(change.startswith("data.tokenizer") for change in found.refusals):
        advice = "checkpoint.new_data=true allows other data, but not another tokenizer."
    elif not config.checkpoint.new_data:
        advice = (
            "To go on with the new data from its start, and keep the step and the optimizer's "
            "state, add checkpoint.new_data=true."
        )
    else:
        news = "As checkpoint.new_data=true, the run reads its new data from the start:"
        return [news + _listed(found.refusals)], True
    last = last_start(config) or stored_config(manifest.config)
    same_keys = (last.data, last.train.seed) == (config.data, config.train.seed)
    raise _refusal(config, stored, found.refusals, f"\n{advice}", own_settings_help=not same_keys)


def _refusal(
    config: Config,
    stored: Checkpoint,
    changes: list[str],
    advice: str = "",
    own_settings_help: bool = True,
) -> InputError:
    message = (
        f"This run cannot resume {stored.folder}:{_listed(changes)}\n"
        "Undo the change, or use another run.dir. There, "
        f"checkpoint.init_from={stored.folder} starts a new run from these weights.{advice}"
    )
    own = stored.folder.parent == checkpoints_folder(config)
    if own and own_settings_help and change_notice(stored.manifest.config, config, own):
        message += f"\nTo go on with the run's own settings: {resume_command(config)}"
    return InputError(message)


def check_init(config: Config, model: ModelSpec, stored: Checkpoint) -> list[str]:
    """Refuse weights that mean nothing in this model, and say where the two models differ."""
    manifest = stored.manifest
    shown = f"checkpoint.init_from={config.checkpoint.init_from}"
    shapes = {name: tuple(s) for name, s in manifest.shapes.items() if not is_adapter(name)}
    params = [param for param in model.params.values() if not is_adapter(param.name)]
    fresh = [param.name for param in params if shapes.get(param.name) != param.shape]
    changes = _architecture_changes(manifest, model, _MUST_MATCH_FOR_INIT)
    if changes or len(fresh) == len(params):
        changes = changes or _param_changes(manifest, model)
        raise InputError(
            f"{shown} holds weights that do not fit this model:{_listed(changes)}\n"
            "Use the checkpoint's model settings, or leave checkpoint.init_from out."
        )
    unused = [name for name in shapes if name not in model.params]
    if model.backend.supports_losses and any(map(is_score, unused)):
        raise InputError(
            f"{shown} holds a reward model, which has no head that predicts tokens. Train it on "
            "with loss=reward, or start from the weights that it was made from."
        )
    if stored_lora(manifest).rank and config.lora.rank:
        heads = [*fresh, *unused] if any(map(is_score, fresh)) else []
        changes = _lora_changes(manifest, config, model)
        if changes := changes or _param_changes(manifest, model, ignored=heads):
            raise InputError(
                f"{shown} holds other adapters than this run has:{_listed(changes)}\n"
                "Undo the change, or run `stagewise export --merge` on the checkpoint and give "
                "the result as model.pretrained."
            )
    notes = [("These are not in it, or have another shape, and start anew", fresh)]
    notes += [("These are in it and are not used", unused)]
    return [f"{what}:{_listed(names)}" for what, names in notes if names]
