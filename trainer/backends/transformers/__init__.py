"""Trains a model through the modules of `transformers`, where no native family computes it."""

import importlib.metadata

from packaging.version import Version

from trainer.errors import InputError

# Older ones compute experts past Stagewise's interface, and call GPU kernels on a CPU.
_OLDEST = "5.25"

# This comes before the package's imports, which an older library may not even offer.
if Version(_installed := importlib.metadata.version("transformers")) < Version(f"{_OLDEST}.dev0"):
    raise InputError(
        f"This model needs transformers {_OLDEST} or newer, and {_installed} is installed. Run "
        f"`pip install -U 'transformers>={_OLDEST}'` on every host."
    )
