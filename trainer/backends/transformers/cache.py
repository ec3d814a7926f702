"""Keeps what has been found out about a model. Reading it imports neither torch nor the library."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from trainer import __version__
from trainer.config.cache import cache_dir
from trainer.config.length import stated_length
from trainer.config.schema import Config
from trainer.data.limits import document_limit
from trainer.garbage import collection_paused
from trainer.hub.files import read_settings, shown_source
from trainer.losses.registry import loss_of
from trainer.models.blocks.library import LibraryBlock
from trainer.models.blocks.recurrence import DISTRIBUTIONS
from trainer.models.parameters import ParamSpec
from trainer.models.units import ModelSpec, UnitSpec
from trainer.planning.costs.rates import value_bytes
from trainer.runs.files import as_json, parse, write_text

_PACKAGE = Path(__file__).parents[2]
_DESCRIBING = ("backends", "models", "nn")  # the folders whose code decides what is found


@cache
def _code() -> list[object]:
    """The versions, and the files of an editable installation, which change without one."""
    files = sorted(file for name in _DESCRIBING for file in (_PACKAGE / name).rglob("*.py"))
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
    return [__version__, version("torch"), version("transformers"), digest]


def cached(folder: str, compute: Callable[[], Any], *inputs: object) -> Any:
    """Return `compute()` as a reader of its JSON gets it, from the cache if that has it."""
    key = hashlib.sha256(repr((_code(), inputs)).encode()).hexdigest()[:16]
    path = cache_dir() / folder / f"{key}.json"
    with suppress(OSError, ValueError):
        return json.loads(path.read_text())
    text = json.dumps(compute())
    with suppress(OSError):  # a cache that cannot be written only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, text)
    return json.loads(text)


def installed_kernels() -> list[str]:
    return [package for package in DISTRIBUTIONS if find_spec(package)]


@dataclass(frozen=True)
class _Stored:
    """A `ModelSpec` that lists each of its blocks once."""

    blocks: list[LibraryBlock]
    units: list[tuple[str, int, tuple[ParamSpec, ...]]]  # with the index of the block
    hidden: int
    vocab: int
    notices: tuple[str, ...]
    router_loss: float | None


@collection_paused()
def cached_spec(config: Config) -> ModelSpec:
    """Describe the model. The inputs below are all that `library_spec` reads of a config."""

    def described() -> Any:
        from trainer.backends.transformers.describe import library_spec

        spec = library_spec(config)
        numbers = {key: number for number, key in enumerate(spec.blocks)}
        units = [(unit.name, numbers[unit.cost_key], unit.params) for unit in spec.units]
        others = {name: getattr(spec, name) for name in _Stored.__annotations__}
        return as_json(others | {"blocks": list(spec.blocks.values()), "units": units})

    data = config.data
    inputs = (
        (read_settings(config.model), shown_source(config.model), config.model, config.lora),
        (data.seq_len, data.document_mask, stated_length(data), document_limit(config)),
        (loss_of(config.loss).head, value_bytes(config), installed_kernels()),
        (config.memory.kind == "selective", (config.mesh.ep or 1) > 1),
    )
    stored = parse(_Stored, cached("descriptions", described, *inputs))
    units = (UnitSpec(name, stored.blocks[number], params) for name, number, params in stored.units)
    return ModelSpec(
        "transformers",
        tuple(units),
        stored.hidden,
        stored.vocab,
        notices=stored.notices,
        library=stored.blocks[0].model,
        router_loss=stored.router_loss,
    )
