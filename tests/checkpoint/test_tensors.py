import itertools
import math
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from trainer.checkpoint.base import shard_sum, whole_sums
from trainer.checkpoint.manifest import Checkpoint, Piece
from trainer.checkpoint.tensors import read_shard, tensor_key
from trainer.hub.tensor_files import DTYPES, LazyTensor, write_tensors
from trainer.models.parameters import ParamSpec, Shard


def test_the_safetensors_library_reads_what_is_written(tmp_path):
    values = torch.randn(3, 5)
    tensors = {"a": ("BF16", values.T), "b": ("F32", values[1, 2]), "c": ("F16", values[:0])}
    entries = {
        name: LazyTensor(dtype, (*t.shape,), t.clone) for name, (dtype, t) in tensors.items()
    }
    written = write_tensors(tmp_path / "file", entries)
    assert written["bytes"] == (tmp_path / "file").stat().st_size
    loaded = load_file(tmp_path / "file")
    for name, (dtype, tensor) in tensors.items():
        assert torch.equal(loaded[name], tensor.to(DTYPES[dtype]))


def runs(data, length):
    inner = data.draw(st.sets(st.integers(0, length), max_size=3))
    return list(itertools.pairwise(sorted({0, length, *inner})))


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.data())
def test_any_shard_is_read_out_of_any_division(shape, data):
    param, whole = ParamSpec("w", tuple(shape)), torch.arange(math.prod(shape)).float().view(shape)
    stored_dim, wanted_dim = (data.draw(st.integers(0, len(shape) - 1)) for _ in range(2))
    with tempfile.TemporaryDirectory() as folder:
        pieces = []
        for band in runs(data, shape[stored_dim]):
            shard = Shard(stored_dim, *band)
            flat = whole[shard.index(shape)].flatten()
            for start, stop in runs(data, len(flat)):
                pieces.append(Piece(str(len(pieces)), shard, start, stop - start))
                entry = LazyTensor("F32", (stop - start,), flat[start:stop].clone)
                write_tensors(Path(folder, pieces[-1].file), {tensor_key("w", "weight"): entry})
        stored = Checkpoint(Path(folder), SimpleNamespace(pieces={"w": pieces}))
        for band in runs(data, shape[wanted_dim]):
            wanted = Shard(wanted_dim, *band)
            assert torch.equal(read_shard(stored, param, wanted), whole[wanted.index(shape)])


def test_the_checksum_of_a_frozen_weight_ignores_the_mesh_and_nothing_else():
    param = ParamSpec("w", (6, 8), split_dim=1)

    def checksum(values, tp, ranks=None):
        shards = [param.shard(tp, rank) for rank in range(ranks or tp)]
        parts = [{("w", s): shard_sum(values[s.index(param.shape)], s)} for s in shards]
        return whole_sums(SimpleNamespace(params={"w": param}), parts)

    values = torch.randn(param.shape, generator=torch.Generator().manual_seed(0))
    nudged = values.clone()
    nudged[3, 5] = torch.nextafter(values[3, 5], torch.tensor(9.0))
    assert checksum(values, 1) == checksum(values, 3) == checksum(values, 16) != {}
    assert checksum(nudged, 2) != checksum(values, 2) != checksum(values.flip(1), 2)
    assert checksum(values, 2, ranks=1) == {}
