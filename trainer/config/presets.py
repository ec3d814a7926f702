"""The options of each group and whole experiments, found and composed by Hydra."""

import warnings
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml
from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer.config import yaml_limits
from trainer.config.keys import Values, either, flatten, suggest
from trainer.config.overrides import GROUPS, Choices
from trainer.config.shipped import SHIPPED
from trainer.errors import InputError

PRIMARY = "stagewise"
_HYDRA_ERRORS = (
    HydraException,
    OmegaConfBaseException,
    yaml.YAMLError,
    OSError,
    ValueError,
    RecursionError,
    AttributeError,  # from OmegaConf, for a mapping that is merged into a null
)


@dataclass(frozen=True)
class Presets:
    """The shipped presets, and the user's from --config-dir."""

    folder: Path | None = None
    primary: str = PRIMARY

    def search_path(self) -> ConfigSearchPath:
        version.setbase("1.3")
        setup_globals()
        yaml_limits.install()
        path = create_config_search_path(f"file://{SHIPPED}")
        if self.folder and self.folder.resolve() != SHIPPED:
            _check_folder(self.folder)
            _refuse_record(self.folder, self.primary)
            path.prepend("user", f"file://{self.folder.resolve()}", SearchPathQuery("schema"))
        return path

    def names(self, group: str) -> list[str]:
        folders = [root / group for root in (SHIPPED, self.folder) if root]
        found = (file.relative_to(folder) for folder in folders for file in folder.rglob("*.yaml"))
        return sorted({str(file.with_suffix("")) for file in found})

    def choose(self, group: str, option: str) -> str:
        """Return the option's name as its file spells it, or refuse an unknown one."""
        names = self.names(group)
        if group == "experiment" and option in ("none", "null"):
            return "null"
        for name in (option, option.lower()):
            if name in names:
                return name
        hint = suggest(option, names, f"{group}=")
        raise InputError(f"{group}={option} is not an option.{hint} Use {either(names)}.")

    def load(self, overrides: list[str], primary: str | None = None) -> DictConfig:
        """Hydra's own result, with its `hydra` node. It is cached, so do not change it."""
        return _load(self, primary or self.primary, tuple(overrides))

    def values(self, options: dict[str, str]) -> Values:
        """What the options set, with the default option of every other group."""
        chosen = [f"{group}={self.choose(group, name)}" for group, name in options.items()]
        values = _values(self.load(chosen, PRIMARY))
        return values | {"hardware.kind": self.choose("hardware", options.get("hardware", "auto"))}

    def experiment(self, name: str) -> Choices:
        """An experiment, on top of --config-name if there is one."""
        name = self.choose("experiment", name)
        if name == "null" and self.primary == PRIMARY:
            return Choices()
        composed = self.load([] if name == "null" else [choosing("experiment", name)])
        choices = composed.hydra.runtime.choices
        usual = default_choices()
        options = {
            group: str(choices[group])
            for group in GROUPS
            if group != "experiment" and choices.get(group) not in (None, usual[group])
        }
        plain = _values(self.load([f"{k}={v}" for k, v in options.items()], PRIMARY))
        inline = {k: v for k, v in _values(composed).items() if k not in plain or plain[k] != v}
        return Choices(options, inline)


def choosing(group: str, name: str) -> str:
    """The override by which Hydra chooses this option."""
    return f"{group}{'@_global_' * (group == 'experiment')}={name}"


def _check_folder(folder: Path) -> None:
    if not folder.is_dir():
        raise InputError(f"--config-dir {folder} is not a folder.")
    for shipped in SHIPPED.rglob("*.yaml"):
        if (own := folder / shipped.relative_to(SHIPPED)).exists():
            raise InputError(
                f"{own} has the name of a shipped preset, and Hydra would ignore it. "
                f"Rename it, for example to my_{own.name}."
            )


def _refuse_record(folder: Path, primary: str) -> None:
    """Hydra would call the callbacks and plugins that such a file names, without a word."""
    file = folder / f"{primary.removesuffix('.yaml')}.yaml"
    records = ("sweep.json", "summary.json", "plan.json")
    if file.stem in ("multirun", "resolved") and any(file.with_name(n).exists() for n in records):
        raise InputError(
            f"{file} is the record of an earlier job, and is not loaded as a preset, because it "
            "could name code to run. Use --from with the folder of one run."
        )


def _values(composed: DictConfig) -> Values:
    tree: Any = OmegaConf.to_container(composed)
    return flatten({name: section for name, section in tree.items() if name != "hydra"})


@lru_cache(maxsize=64)
def _load(presets: Presets, primary: str, overrides: tuple[str, ...]) -> DictConfig:
    """Hydra takes a tenth of a second, and a sweep asks for the same files again and again."""
    loader = ConfigLoaderImpl(presets.search_path())
    try:
        with warnings.catch_warnings(action="ignore"):  # about a missing `_self_`
            return loader.load_configuration(primary, list(overrides), RunMode.RUN)
    except _HYDRA_ERRORS as error:
        asked, cause = " ".join(overrides) or primary, str(error) or error.__cause__
        raise InputError(f"The config files for {asked} cannot be read: {cause}") from None


def default_choices() -> dict[str, str]:
    defaults = yaml.safe_load((SHIPPED / f"{PRIMARY}.yaml").read_text())["defaults"]
    return {k: v for entry in defaults if isinstance(entry, dict) for k, v in entry.items()}
