import resource

import numpy as np
import pytest

from tests.data.samples import config_for, epoch, megatron, opened
from trainer.data.prepare import prepare
from trainer.data.sequences import IGNORED
from trainer.data.sources import token_files
from trainer.data.sources.paths import absolute
from trainer.errors import InputError

TOKENS = np.arange(100, 123)


def llmc(file, magic, version, dtype):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(TOKENS)
    file.write_bytes(header.tobytes() + TOKENS.astype(dtype).tobytes())


def shards(file):
    for n, part in enumerate(np.split(TOKENS, [7, 7, 9])):
        part.astype("<u2").tofile(file.with_name(f"a{n}.bin"))


def datatrove(file, documents, dtype="<u2"):
    np.concatenate(documents).astype(dtype).tofile(file)
    np.cumsum([len(tokens) for tokens in documents]).astype("<u8").tofile(f"{file}.index")
    file.with_name(f"{file.name}.metadata").write_text(f"mine|{np.dtype(dtype).itemsize}\n")


WRITERS = {
    "olmo1.npy": lambda file: TOKENS.astype("<u2").tofile(file),
    "olmo2.npy": lambda file: TOKENS.astype("<u4").tofile(file),
    "narrow.ds": lambda file: datatrove(file, [TOKENS]),
    "wide.ds": lambda file: datatrove(file, [TOKENS], "<u4"),
    "shuffled.ds": lambda file: TOKENS.astype("<u4").tofile(file),
    "nanogpt.bin": lambda file: TOKENS.astype("<u2").tofile(file),
    "gpt2.bin": lambda file: llmc(file, 20240520, 1, "<u2"),
    "llama.bin": lambda file: llmc(file, 20240801, 7, "<u4"),
    "a.npy": lambda file: np.save(file, TOKENS.astype(">i4")),
    "prefix.v1": lambda file: megatron(file, [[TOKENS]]),
    "wide": lambda file: megatron(file, [[TOKENS[:4], TOKENS[4:]]], "<i4"),
    "a*.bin": shards,
}


@pytest.mark.parametrize("name", WRITERS)
def test_sequence_i_is_tokens_i_t_to_i_t_plus_t(tmp_path, name):
    WRITERS[name](tmp_path / name)
    data = opened(tmp_path / name, vocab=123, seq_len=5)
    tokens, labels, positions = data.read(0, 9)
    assert data.epoch_length == 4
    assert tokens.tolist() == [TOKENS[i % 4 * 5 :][:5].tolist() for i in range(9)]
    assert np.array_equal(labels, tokens + 1) and (positions == np.arange(5)).all()


def test_boundaries_come_from_an_index_or_an_end_token(tmp_path):
    prefix = megatron(tmp_path / "a", [[[1, 2], [9]], [], [[4, 5, 6, 9]], [[7, 8]]])
    np.save(tmp_path / "b.npy", [1, 2, 9, 4, 5, 6, 9, 7, 8])
    for data in (
        opened(prefix, seq_len=4),
        opened(tmp_path / "a.*", seq_len=4),
        opened(tmp_path / "b.npy", seq_len=4, eos_id=9),
    ):
        assert epoch(data).positions.tolist() == [[0, 1, 2, 0], [0, 1, 2, 0]]
        assert epoch(data).labels.tolist() == [[2, 9, IGNORED, 5], [6, 9, IGNORED, 8]]


@pytest.mark.parametrize(
    ("name", "cut"),
    [
        *((name, "") for name in ("nanogpt.bin", "gpt2.bin", "a.npy", "olmo1.npy", "olmo2.npy")),
        *(("wide", ".bin"), ("wide", ".idx"), ("wide.ds", ".index")),
    ],
)
def test_a_cut_off_file_is_named(tmp_path, name, cut):
    WRITERS[name](tmp_path / name)
    file = tmp_path / (name + cut)
    file.write_bytes(file.read_bytes()[:-3])
    with pytest.raises(InputError, match=f"{file.name} is cut off"):
        opened(tmp_path / name)


def test_what_would_be_misread_is_refused(tmp_path):
    np.arange(1000, 2000, dtype="<u4").tofile(tmp_path / "wide.bin")
    np.save(tmp_path / "float.npy", np.ones(9))
    (tmp_path / "empty.bin").touch()
    for name, cause in [("wide", "wider than 16"), ("float*", "float64"), ("empty", "no token")]:
        with pytest.raises(InputError, match=cause):
            opened(tmp_path / name)


@pytest.mark.parametrize("token", [300, -100])
def test_a_token_beyond_the_vocabulary_is_named(tmp_path, token):
    np.save(tmp_path / "a.npy", [1, 2, token, 4])
    with pytest.raises(InputError, match=f"a.npy, token number 3: the id {token} .* of 256"):
        opened(tmp_path / "a.npy", vocab=256)


def test_a_huge_file_is_sampled_at_the_start_and_checked_as_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(token_files, "SCAN_TOKENS", 1 << 16)
    with open(tmp_path / "a.bin", "wb") as file:
        file.truncate(1 << 36)
        file.seek(2 * 64_000_000)
        file.write(np.uint16(999).tobytes())
    data = opened(tmp_path / "a.bin", vocab=256)
    assert data.epoch_length == (1 << 29) - 1
    with pytest.raises(InputError, match="token number 64,000,001: the id 999"):
        data.read(1_000_000, 1)


def test_more_files_than_a_process_may_open(tmp_path):
    for n in range(700):
        np.full(2, n, "<u2").tofile(tmp_path / f"{n:03}.bin")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (600, limits[1]))
    try:
        assert epoch(opened(tmp_path, seq_len=2)).tokens[:, 0].tolist() == [*range(699)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def stream_of(path, **keys):
    sequences = epoch(opened(path, seq_len=1, document_mask=False, **keys))
    return [int(sequences.tokens[0, 0]), *sequences.labels[:, 0].tolist()]


@pytest.mark.parametrize(
    ("dtype", "vocab"),
    [("<u2", 50_280), ("<u2", 6), ("<u4", 100_352), ("<u4", 262_208), ("<u4", 6), ("<u8", 300)],
)
def test_the_width_of_bare_tokens_follows_from_their_values(tmp_path, dtype, vocab):
    tokens = np.random.default_rng(0).integers(0, vocab, 200)
    tokens[:100] = 0  # padding, which looks the same in every width
    tokens.astype(dtype).tofile(tmp_path / "part-0.npy")
    (tmp_path / "part-0.csv.gz").write_bytes(b"")
    assert stream_of(tmp_path / "*", vocab=vocab) == tokens.tolist()


@pytest.mark.parametrize("pattern", ["", "*", "*.ds"])
def test_a_folder_of_datatrove_gives_its_documents(tmp_path, pattern):
    datatrove(tmp_path / "0.ds", [[1, 2, 3], [4, 5]])
    datatrove(tmp_path / "1.ds", [[70_000, 7], [8, 9]], "<u4")
    np.ones(4, bool).tofile(tmp_path / "1.ds.loss")
    tokens, _, positions = epoch(opened(tmp_path / pattern, seq_len=8))
    assert tokens.tolist() == [[1, 2, 3, 4, 5, 70_000, 7, 8]]
    assert positions.tolist() == [[0, 1, 2, 0, 1, 0, 1, 0]]
    (tmp_path / "0.ds").write_bytes(bytes(8))
    with pytest.raises(InputError, match="0.ds has 8 bytes, which are not the 5 tokens"):
        opened(tmp_path / pattern)


def test_a_mask_is_neither_read_as_tokens_nor_ignored(tmp_path):
    datatrove(tmp_path / "a.ds", [TOKENS])
    (TOKENS > 105).tofile(tmp_path / "a.ds.loss")
    with pytest.raises(InputError, match="a.ds.loss takes tokens out of the loss"):
        opened(tmp_path / "a.ds")
    (folder := tmp_path / "tulu").mkdir()
    TOKENS.astype("<u2").tofile(folder / "input_ids.npy")
    np.ones(2 * len(TOKENS), bool).tofile(folder / "label_mask.npy")
    with pytest.raises(InputError, match="label_mask.npy, which by its name holds a mask"):
        opened(folder)
    assert stream_of([folder / "input_ids.npy"]) == TOKENS.tolist()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.npy", b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"a" * 64, "LFS"),
        ("training_args.bin", b"PK\x03\x04" + bytes(60), "zip archive"),
        ("chunk-0-0.bin", TOKENS.astype("<u2").tobytes(), "litdata"),
    ],
)
def test_another_format_is_not_read_as_bare_tokens(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    (tmp_path / "index.json").write_text("{}")
    with pytest.raises(InputError, match=cause):
        opened(tmp_path / name, vocab=100_000)


HASH = "5e" * 16
SIDE_FILES = [
    "log_train_indexmap_80ns_16sl_7s_doc_idx.npy",
    "log_valid_indexmap_8ns_16sl_7s_sample_idx.npy",
    f"index-cache/{HASH}_shuffle_idx.npy",
    f"index-cache/{HASH}_sample_index.npy",
    f"log/cache/GPTDataset_indices/{HASH}-GPTDataset-valid-document_index.npy",
    f"log/cache/GPTDataset_indices/{HASH}-GPTDataset-train-description.txt",
    f"{HASH}-BlendedDataset-train-dataset_sample_index.npy",
    "log.jsonl.idx.npy",
    "tokenizer.json",
    "vocab.json",
    "merges.txt",
]


@pytest.fixture
def littered(tmp_path):
    megatron(tmp_path / "log", [[TOKENS]])
    for name in SIDE_FILES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        with open(tmp_path / name, "wb") as file:
            np.save(file, np.arange(50))
    return tmp_path


@pytest.mark.parametrize("pattern", ["", "*", "log*", "**/*", "log"])
def test_side_files_are_never_data(littered, pattern):
    assert stream_of(littered / pattern) == TOKENS.tolist()
    prepare(config_for(littered / "log.bin", eval_path=littered / pattern), None)


@pytest.mark.parametrize("name", ["index-cache", SIDE_FILES[0], "log/"])
def test_side_files_alone_are_refused(littered, name):
    with pytest.raises(InputError, match="gives only other tools' side files"):
        opened(absolute(f"{littered}/{name}"))


def test_a_prefix_wins_over_a_folder_unless_a_slash_names_that(littered):
    np.save(littered / "log/own.npy", [7, 8, 9])
    assert stream_of(absolute(f"{littered}/log")) == TOKENS.tolist()
    assert stream_of(absolute(f"{littered}/log/")) == [7, 8, 9]


@pytest.mark.parametrize("block", [2, 3, 1 << 14])
@pytest.mark.parametrize(("count", "length"), [(1, 3), (2, 5), (3, 7), (4, 10), (5, 10)])
def test_max_records_counts_documents(tmp_path, monkeypatch, block, count, length):
    monkeypatch.setattr(token_files, "_BLOCK", block)
    files = [[[1, 2, 9], [3, 9]], [[4, 9], [5, 6, 9]]]
    for n, documents in enumerate(files):
        megatron(tmp_path / f"m{n}", [[tokens] for tokens in documents])
        datatrove(tmp_path / f"{n}.ds", documents)
        np.save(tmp_path / f"{n}.npy", np.concatenate(documents))
    expected = [1, 2, 9, 3, 9, 4, 9, 5, 6, 9][:length]
    for pattern, eos_id in [("*.bin", None), ("*.bin", 9), ("*.ds", None), ("*.npy", 9)]:
        assert stream_of(tmp_path / pattern, max_records=count, eos_id=eos_id) == expected
    with pytest.raises(InputError, match="counts documents, but .*0.npy has no index"):
        opened(tmp_path / "*.npy", max_records=count)
