import shutil
from types import SimpleNamespace

import pytest

from tests.reference.jobs import references_folder, save_model, settled, trained
from trainer.config.mesh import Mesh


@pytest.fixture(autouse=True)
def _empty_store(tmp_path, monkeypatch):
    """The rest of the cache stays, since describing a model of transformers takes seconds."""
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(references_folder(), ignore_errors=True)


@pytest.fixture
def run(pool):
    """Starts a run. Its result is the exit status, or the refusal that the ranks raise."""

    def start(overrides, mishap=None, *args):
        config = settled(overrides)
        return pool(Mesh.of(config.mesh).size).run(trained, config, mishap, *args)[0]

    return start


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """They read bytes. Gemma's logits are soft-capped, and the wide table is padded further."""
    folder = tmp_path_factory.mktemp("models")
    return SimpleNamespace(
        llama=save_model(folder / "llama", "llama", tie_word_embeddings=True),
        wide=save_model(
            folder / "wide", "qwen2", vocab_size=301, num_hidden_layers=4, hidden_size=64
        ),
        gemma=save_model(
            folder / "gemma", "gemma2", head_dim=8, final_logit_softcapping=2.0, sliding_window=8
        ),
    )
