"""The packages that an image made for torch and `transformers` lacks, as a folder of wheels."""

import importlib.metadata
import subprocess
import sys
import zipfile
from pathlib import Path

from benchmarks.gpu_check.runner import ROOT

# Pure Python, though DeepSpeed and ANTLR are published only as source.
_PORTABLE = (
    *("deepspeed", "hydra-core", "omegaconf", "antlr4-python3-runtime", "hjson"),
    *("pydantic", "annotated-types", "typing-inspection", "typing-extensions"),
)
_COMPILED = ("pydantic-core",)
_PLATFORMS = ("manylinux2014_x86_64", "manylinux_2_28_x86_64")


def download(folder: Path, python_version: str) -> int:
    """Fetches the tested versions, for x86-64 Linux. Returns pip's exit status."""
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
    pinned = ["--no-deps", "--constraint", str(ROOT / "constraints.txt")]
    target = [f"--python-version={python_version}", *(f"--platform={name}" for name in _PLATFORMS)]
    build = [*pip, "wheel", *pinned, f"--wheel-dir={folder}", *_PORTABLE]
    fetch = [*pip, "download", *pinned, *target, f"--dest={folder}", *_COMPILED]
    return subprocess.call(build) or subprocess.call(fetch)


def unpack(folder: Path, site: Path) -> list[str]:
    """Unpacks into `site` what the environment lacks, and returns those wheels' names.

    The packages that `download` fetches depend on each other's versions, so they are also taken
    where the environment has another version.
    """
    from packaging.tags import sys_tags
    from packaging.utils import parse_wheel_filename

    supported, taken = set(sys_tags()), []
    for wheel in sorted(folder.glob("*.whl")):
        name, version, _, tags = parse_wheel_filename(wheel.name)
        installed = [found.version for found in importlib.metadata.distributions(name=name)][:1]
        lacking = installed != [str(version)] if name in _PORTABLE + _COMPILED else not installed
        if lacking and not supported.isdisjoint(tags):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
            taken.append(f"{name} {version}")
    return taken
