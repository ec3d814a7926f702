import json
from types import SimpleNamespace

import pytest

from tests.data.hub import serving
from tests.data.samples import jsonl, parquet, table, write_tokenizer


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("STAGEWISE_CACHE", str(folder))
    return folder / "data"


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """A tokenizer of 400 tokens."""
    # Without torch in this process, each test's new cache would start another for the tokenizer.
    import torch  # noqa: F401

    folder = tmp_path_factory.mktemp("tokenizer")
    backend = write_tokenizer(folder)
    return SimpleNamespace(
        folder=folder,
        encode=lambda text: backend.encode(text).ids,
        decode=lambda ids: backend.decode(ids, skip_special_tokens=False),
    )


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    with serving(tmp_path_factory.mktemp("hub"), monkeypatch) as server:
        yield server


@pytest.fixture(params=["jsonl", "parquet", "csv", "arrow"])
def write(request, tmp_path):
    """Writes records into each kind of file."""

    def write(*records):
        file = tmp_path / f"a.{request.param}"
        if request.param == "arrow":
            import datasets

            datasets.Dataset.from_list(list(records)).save_to_disk(tmp_path)
            return next(tmp_path.glob("*.arrow"))
        if request.param == "csv":
            cells = [
                {name: v if isinstance(v, str) else json.dumps(v) for name, v in record.items()}
                for record in records
            ]
            return table(file, cells)
        return (jsonl if request.param == "jsonl" else parquet)(file, records)

    return write
