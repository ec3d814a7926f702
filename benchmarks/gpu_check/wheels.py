"""The packages that an image made for torch lacks, or has too old, as a folder of wheels."""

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
# These are fetched with all that they need, some of which is compiled.
_WITH_DEPENDENCIES = ("pydantic-core", "transformers")
_PLATFORMS = ("manylinux2014_x86_64", "manylinux_2_28_x86_64")


def download(folder: Path, python_version: str) -> int:
    """Fetches the tested versions, for x86-64 Linux. Returns pip's exit status."""
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
    pinned = ["--constraint", str(ROOT / "constraints.txt")]
    target = [f"--python-version={python_version}", *(f"--platform={name}" for name in _PLATFORMS)]
    build = [*pip, "wheel", "--no-deps", *pinned, f"--wheel-dir={folder}", *_PORTABLE]
    fetch = [*pip, "download", "--only-binary=:all:", *pinned, *target, f"--dest={folder}"]
    status = subprocess.call(build) or subprocess.call([*fetch, *_WITH_DEPENDENCIES])
    for wheel in folder.glob("numpy-*.whl"):  # a third of the size, and torch's images have it
        wheel.unlink()
    return status


def unpack(folder: Path, site: Path) -> list[str]:
    """Unpacks into `site` what the environment lacks, and returns those wheels' names.

    The packages that `download` names are also taken where the environment has another version.
    Any other is taken where the environment's version does not suit a wheel that was taken.
    """
    from packaging.requirements import Requirement
    from packaging.tags import sys_tags
    from packaging.utils import canonicalize_name, parse_wheel_filename

    supported = set(sys_tags())
    offered = {}
    wanted = []
    for wheel in sorted(folder.glob("*.whl")):
        name, version, _, tags = parse_wheel_filename(wheel.name)
        if not supported.isdisjoint(tags):
            offered[name] = wheel, version
            is_pinned = name in _PORTABLE + _WITH_DEPENDENCIES
            wanted.append(Requirement(f"{name}=={version}" if is_pinned else name))
    taken = []
    while wanted:
        requirement = wanted.pop(0)
        name = canonicalize_name(requirement.name)
        applies = not requirement.marker or requirement.marker.evaluate({"extra": ""})
        installed = [found.version for found in importlib.metadata.distributions(name=name)][:1]
        suits = installed and requirement.specifier.contains(installed[0], prereleases=True)
        if applies and not suits and name in offered:
            wheel, version = offered.pop(name)
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
            taken.append(f"{name} {version}")
            for unpacked in importlib.metadata.distributions(name=name, path=[str(wheel)]):
                wanted += map(Requirement, unpacked.requires or ())
    return taken
