"""Small inputs, and ways to look at what is read from them."""

import csv
import json
import struct
import subprocess

import numpy as np
import pyarrow
import pyarrow.parquet
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from trainer.config.compose import compose
from trainer.config.schema import Config, DataConfig, TrainConfig
from trainer.data.prepare import open_data
from trainer.data.records.examples import sample
from trainer.data.sequences import IGNORED

SPECIALS = ["<s>", "</s>", "<|eot|>", "<|head|>", "<|im_start|>", "<|im_end|>"]


def config_for(path, seed=0, **data):
    data = {"shuffle": False, "seq_len": 64, **data, "path": path}
    data = json.loads(json.dumps(data, default=str))
    return Config(data=DataConfig(**data), train=TrainConfig(seed=seed))


def opened(path, vocab=None, **data):
    return open_data(config_for(path, **data), vocab)[0]


def epoch(data):
    return data.read(0, data.epoch_length)


def documents(path, **data):
    """The texts of a file, as read with the bytes tokenizer into one long sequence."""
    tokens, _, positions = (a[0] for a in opened(path, seq_len=1 << 18, **data).read(0, 1))
    parts = np.split(tokens, np.flatnonzero(positions == 0)[1:])
    return [bytes(part.tolist()).rstrip(b"\0").decode() for part in parts]


def follow(advice, file, overrides=()):
    """Type the advice into a shell, and return what is then read."""
    shell = subprocess.run(f"printf '%s\\n' {advice}", shell=True, capture_output=True, text=True)
    data = compose([f"data.path={file}", *overrides, *shell.stdout.splitlines()]).data
    return documents(file, fields=data.fields, field=data.field, format=data.format)


def trained_runs(sequences, decode=lambda ids: bytes(ids).decode()):
    """Each unbroken run of labels, as text."""
    runs = []
    for labels in sequences.labels:
        for part in np.split(labels, np.flatnonzero(labels == IGNORED)):
            if ids := part[part != IGNORED].tolist():
                runs.append(decode(ids))
    return runs


def jsonl(file, records):
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


def chat(*turns, system=None):
    messages = [{"role": "system", "content": system}] if system else []
    roles = ("user", "assistant")
    return {
        "messages": messages + [{"role": roles[n % 2], "content": t} for n, t in enumerate(turns)]
    }


def megatron(prefix, docs, dtype="<u2"):
    """`docs` is a list of documents, each a list of sentences."""
    sentences = [sentence for doc in docs for sentence in doc]
    lengths = np.array([len(sentence) for sentence in sentences], "<i4")
    offsets = (np.cumsum(lengths) - lengths).astype("<i8") * np.dtype(dtype).itemsize
    index = np.cumsum([0, *map(len, docs)]).astype("<i8")
    header = struct.pack("<QBQQ", 1, {"<u2": 8, "<i4": 4}[dtype], len(lengths), len(index))
    tables = lengths.tobytes() + offsets.tobytes() + index.tobytes()
    prefix.with_name(prefix.name + ".idx").write_bytes(b"MMIDIDX\0\0" + header + tables)
    np.concatenate(sentences).astype(dtype).tofile(prefix.with_name(prefix.name + ".bin"))
    return prefix


def write_tokenizer(folder, size=400):
    """Byte-level, with a start token, and with the truncation that some published files have."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=SPECIALS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([sample()["assignment"]], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.enable_truncation(8)
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {"bos_token": "<s>", "eos_token": {"content": "</s>"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(names))
    tokenizer.no_truncation()
    return tokenizer


def call(name, arguments):
    """An assistant's turn that only calls a tool."""
    function = {"name": name, "arguments": arguments}
    calls = [{"type": "function", "function": function}]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def parquet(file, records):
    """As `datasets` writes it: each object has the fields of all the others."""
    table = pyarrow.Table.from_struct_array(pyarrow.array(records))
    pyarrow.parquet.write_table(table, file)
    return file


def table(file, records, encoding="utf-8", **dialect):
    with file.open("w", encoding=encoding, newline="") as stream:
        writer = csv.DictWriter(stream, list(records[0]), **dialect)
        writer.writeheader()
        writer.writerows(records)
    return file
