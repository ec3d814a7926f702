"""Which functions `model._target_` may name: the user's own, and none of Python's or ours."""

import functools
import importlib.metadata
import importlib.util
import pkgutil
import re
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainer.errors import InputError

_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}


def check_name(target: str) -> None:
    """Refuse a target in a library. This imports nothing, as an import already runs code."""
    _refuse_library(target, target)


def resolve(target: str) -> Callable[..., Any]:
    """Import the target. A library's function is also refused where a user's module imports it."""
    check_name(target)
    function = inner = pkgutil.resolve_name(target)
    while isinstance(inner, functools.partial):
        inner = inner.func
    if callable(inner):
        _refuse_library(target, getattr(inner, "__module__", None) or "builtins")
    return function


def _refuse_library(target: str, module: str) -> None:
    if library := _library(re.split(r"[.:]", module)[0]):
        raise InputError(
            f"model._target_={target} is in {library}, and is not called, because a config could "
            "run any command that way. Name a function of your own that returns the model's units."
        )


def _library(package: str) -> str | None:
    if package == "trainer":
        return "Stagewise itself"
    if package == "__main__" or not package.isidentifier():
        return None
    try:
        spec = importlib.util.find_spec(package)
    except ValueError:  # a module that was made in memory
        return None
    if spec is None:
        return None
    place = Path(spec.origin or next(iter(spec.submodule_search_locations or ()), ""))
    if _PACKAGE_FOLDERS.isdisjoint(place.parts):
        built_in = spec.origin in ("built-in", "frozen") or package in sys.builtin_module_names
        in_python = built_in or place.is_relative_to(sysconfig.get_path("stdlib"))
        return "Python's standard library" if in_python else None
    return f"{package}, which Stagewise depends on" if package in _dependencies() else None


@functools.cache
def _dependencies() -> set[str]:
    """The top-level packages of all that installing Stagewise installs, and of the installer."""
    pending = ["stagewise", "pip", "setuptools"]
    seen = set()
    packages = set()
    while pending:
        if (name := pending.pop()) in seen:
            continue
        seen.add(name)
        try:
            distribution = importlib.metadata.distribution(name)
        except importlib.metadata.PackageNotFoundError:
            continue
        needs = [line for line in distribution.requires or () if not re.search(r"extra *==", line)]
        pending += [re.split(r"[^\w.-]", line)[0].lower() for line in needs]
        files = (distribution.read_text("RECORD") or "").splitlines()
        code = (file for file in files if re.search(r"\.(py|so),", file))
        packages |= {re.split(r"[/.]", file)[0] for file in code}
    return packages
