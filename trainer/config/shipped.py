"""The presets that ship with Stagewise, for readers that need not import Hydra."""

from pathlib import Path
from typing import Any

import yaml

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package in a wheel, and beside it in a checkout.
SHIPPED = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def shipped_hardware(name: str) -> dict[str, Any]:
    """The keys of a hardware preset, or none if no shipped preset has that name."""
    files = {file.stem: file for file in SHIPPED.glob("hardware/*.yaml")}
    return yaml.safe_load(files[name].read_text()) if name in files else {}
