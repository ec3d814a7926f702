"""Which functions a `_target_` key may name: the user's own, and none of Python's or ours."""

import functools
import importlib.metadata
import importlib.util
import os
import pkgutil
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainer.errors import InputError

_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
RETURNS = {"model._target_": "the model's units", "loss._target_": "an example's loss"}  # by key


def check_name(target: str, key: str) -> None:
    """Refuse a target in a library. This imports nothing, as an import already runs code."""
    _refuse_library(target, key, target)


def resolve(target: str, key: str) -> Callable[..., Any]:
    """Import the target. A library's function is also refused where a user's module imports it."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # last, so that a user's trainer.py shadows nothing
    try:
        check_name(target, key)
        function = inner = pkgutil.resolve_name(target)
    except InputError:
        raise
    except Exception as error:  # importing runs the user's module
        raise InputError(
            f"{key}={target} cannot be imported. {describe_error(error)} Name a function as "
            "module.function, with the module installed or in the working folder."
        ) from None
    while isinstance(inner, functools.partial):
        inner = inner.func
    if callable(inner):
        _refuse_library(target, key, getattr(inner, "__module__", None) or "builtins")
    return function


def describe_error(error: Exception) -> str:
    """The error, with the innermost line of the user's own code that led to it."""
    loaded = (sys.modules.get(name) for name in ("trainer", "torch"))
    ours = [Path(str(package.__file__)).parent for package in loaded if package]
    libraries = [sysconfig.get_path(name) for name in ("stdlib", "purelib")]
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not (
            frame.filename.startswith("<") or any(map(Path(frame.filename).is_relative_to, ours))
        )
    ]
    # The user's code may itself be an installed package.
    own = [f for f in frames if not any(map(Path(f.filename).is_relative_to, libraries))]
    frames = own or [f for f in frames if Path(f.filename).is_relative_to(libraries[1])]
    place = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__}{place}: {str(error).strip().rstrip('.')}."


def _refuse_library(target: str, key: str, module: str) -> None:
    if library := _library(re.split(r"[.:]", module)[0]):
        raise InputError(
            f"{key}={target} is in {library}, and is not called, because a config could run any "
            f"command that way. Name a function of your own that returns {RETURNS[key]}."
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
