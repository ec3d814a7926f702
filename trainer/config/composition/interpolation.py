"""OmegaConf's `${…}` in values."""

import re
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer.config.keys import DEFAULTS, Values, flatten, nest
from trainer.errors import InputError


def interpolate(values: Values) -> Values:
    """Resolve `${…}`, except in shell lines, where it is the shell's."""
    if "${" not in repr(values):
        return values
    shell = {key: values[key] for key in ("launcher.setup",) if key in values}
    try:
        tree = OmegaConf.create(nest(DEFAULTS | values | dict.fromkeys(shell)))
        resolved: Any = OmegaConf.to_container(tree, resolve=True)
    except OmegaConfBaseException as error:
        raise InputError(
            f"{error.full_key} cannot be resolved: {str(error).splitlines()[0]}. "
            "Write \\${ for a literal ${."
        ) from None
    return flatten(resolved) | shell


def literal(key: str, text: str) -> str:
    return text if key == "launcher.setup" else re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
