"""A command line's overrides and sources, and Hydra's application object for them."""

import copy
import shlex
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra.types import RunMode
from omegaconf import DictConfig

from trainer.config.compose import compose
from trainer.config.composition.adapter import AdapterKeys
from trainer.config.overrides import GROUPS, is_for_hydra, is_sweep, key_of, normalize
from trainer.config.presets import Presets, choosing
from trainer.config.schema import Config


@dataclass(frozen=True)
class Request:
    overrides: tuple[str, ...]
    presets: Presets = Presets()
    earlier: Path | None = None
    multirun: bool = False
    has_examples: Callable[[Config], bool] | None = None  # this package cannot look at the data
    adapter_keys: AdapterKeys | None = None  # nor at a model's files

    def compose(self, more: Sequence[str] = ()) -> Config:
        overrides = [*self.overrides, *more]
        return compose(overrides, self.presets, self.earlier, self.has_examples, self.adapter_keys)

    def typed(self) -> str:
        return shlex.join(self.overrides)

    def normalized(self) -> list[str]:
        """The overrides in Hydra's grammar, with only the last one of each key."""
        return list({key_of(override): normalize(override) for override in self.overrides}.values())

    def is_sweep(self) -> bool:
        if self.multirun or not (self.presets.folder or any(map(is_for_hydra, self.overrides))):
            return self.multirun
        return self.hydra_settings().mode == RunMode.MULTIRUN

    def hydra_settings(self) -> DictConfig:
        return self.presets.load(_for_hydra(self.presets, self.normalized())).hydra

    def application(self) -> Hydra:
        return Hydra("stagewise", _PassThroughLoader(self.presets))


def _for_hydra(presets: Presets, overrides: Sequence[str]) -> list[str]:
    """Keep Hydra's own settings, and the options of groups, whose files may hold more of them."""
    passed = []
    for override in overrides:
        key = key_of(override)
        option = override.partition("=")[2].strip("'\"")
        if is_for_hydra(override):
            passed.append(override)
        elif key in GROUPS and option and not is_sweep(override):
            name = presets.choose(key, option)
            passed += [] if name == "null" else [choosing(key, name)]
    return passed


class _PassThroughLoader(ConfigLoaderImpl):
    """Carries overrides of keys through sweepers and launchers untouched, for `compose`."""

    def __init__(self, presets: Presets) -> None:
        super().__init__(presets.search_path())
        self._presets = presets
        self._loaded: dict[tuple[str | None, ...], DictConfig] = {}

    def load_configuration(  # type: ignore[override]
        self, config_name: str | None, overrides: list[str], **options: Any
    ) -> DictConfig:
        passed = _for_hydra(self._presets, overrides)
        key = (config_name, *passed)
        if key not in self._loaded:
            with warnings.catch_warnings(action="ignore"):  # about a missing `_self_`
                self._loaded[key] = super().load_configuration(config_name, passed, **options)
        loaded = copy.deepcopy(self._loaded[key])
        loaded.hydra.overrides.task = [normalize(o) for o in overrides if not is_for_hydra(o)]
        return loaded
