"""A stored run keeps the adapters that it has, even if its `lora.targets` now names others."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from trainer.checkpoint.compatibility import stored_lora
from trainer.checkpoint.manifest import Manifest
from trainer.config.schema import Config, LoraConfig
from trainer.errors import InputError
from trainer.models.blocks.residual import is_adapter
from trainer.models.family import family_of
from trainer.models.targets import hub_path, short_name
from trainer.models.units import ModelSpec


def with_stored_targets(lora: LoraConfig, manifest: Manifest) -> LoraConfig:
    """Spell out the checkpoint's adapters, if `lora.targets` has the bare names of just those."""
    adapted = _adapted(manifest)
    names = _last_parts(adapted)
    given = set(lora.targets or ())
    if not (adapted and names <= given == _last_parts(stored_lora(manifest).targets or [])):
        return lora
    # The others name modules that get no gradient, and so have no adapter.
    return replace(lora, targets=[*adapted, *sorted(given - names)])


def described_as_stored(
    config: Config, manifest: Manifest | None, describe: Callable[[Config], ModelSpec]
) -> tuple[Config, ModelSpec]:
    """The model, and a config that names the adapters of the checkpoint that it starts from."""
    if not (manifest and config.lora.targets):
        return config, describe(config)
    stored = {name: shape for name, shape in manifest.shapes.items() if is_adapter(name)}
    with suppress(InputError):  # the list may be refused now
        model = describe(config)
        if stored == {name: [*p.shape] for name, p in model.params.items() if is_adapter(name)}:
            return config, model
    config = replace(config, lora=with_stored_targets(config.lora, manifest))
    return config, describe(config)


def _adapted(manifest: Manifest) -> list[str]:
    """The short names, in `transformers`, of what has adapters."""
    paths = [name.removesuffix(".lora_b") for name in manifest.shapes if name.endswith(".lora_b")]
    if manifest.architecture:
        family = family_of(manifest.architecture["family"])
        paths = [hub_path(family, p, len(manifest.shapes[f"{p}.lora_b"]) == 3) for p in paths]
    return list(dict.fromkeys(map(short_name, paths)))


def _last_parts(names: list[str]) -> set[str]:
    return {name.rpartition(".")[2] for name in names}
