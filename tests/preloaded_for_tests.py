"""What the suite's fork server imports once, which would take each of its ranks seconds."""

import gc
import importlib
import sys

from trainer.garbage import collection_paused

sys.modules["kernels"] = None  # as in conftest.py

with collection_paused():
    for name in (
        "tests.preloaded",
        "pytest",
        "transformers.models.auto.modeling_auto",
        "transformers.models.llama.modeling_llama",
        "trainer.backends.transformers.backend",
        "trainer.training.loop",
        "trainer.verify.run",
    ):
        importlib.import_module(name)
    gc.freeze()  # or every collection would go through them
