"""What a backend says that it supports is what a user may ask of it."""

import pytest

from tests.checkpoint.references import save_tiny
from trainer.config.compose import compose
from trainer.errors import InputError
from trainer.models.backends import BACKENDS, configured_backend
from trainer.training.preflight import preflight

MODELS = {
    "native": "model.layers=2 model.hidden=32",
    "transformers": "model.backend=transformers model.pretrained={}",
    "custom": "model._target_=tests.users_models.awkward",
    "emulated": "model=emulated model.layers=2",
}
FEATURES = {
    "supports_lora": "lora.rank=2",
    "supports_compile": "model.compile=true",
    "supports_cp": "mesh.cp=2",
}


@pytest.mark.parametrize("name", BACKENDS)
def test_a_feature_is_refused_unless_the_backend_supports_it(tmp_path, name):
    source = save_tiny("llama", tmp_path) if name == "transformers" else None
    job = f"{MODELS[name].format(source)} hardware=cpu mesh.pp=1 data.seq_len=16 run.dir={tmp_path}"
    config, model = preflight(compose(job.split()))
    assert model.backend == configured_backend(config.model) == BACKENDS[name]
    for field, override in FEATURES.items():
        if getattr(model.backend, field):
            preflight(compose([*job.split(), override]))
        else:
            with pytest.raises(InputError, match=override):
                preflight(compose([*job.split(), override]))
