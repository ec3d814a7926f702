"""Preparing data: speed against the tokenizer alone, peak memory, and starting far into a run.

Preparation runs in a fresh process, imports included. Every few seconds it is paused and the
tokenizer has the machine to itself, on the same texts already in memory, so drift hits both alike.
"""

import argparse
import csv
import json
import multiprocessing
import os
import random
import signal
import statistics
import sysconfig
import tempfile
import time
import timeit
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from multiprocessing.connection import Connection
from pathlib import Path

from tokenizers import Tokenizer

from tests.resident import status_bytes
from trainer.config.schema import Config, DataConfig
from trainer.data.prepare import open_data, prepare
from trainer.data.records.examples import sample
from trainer.data.tokenizer import load_tokenizer
from trainer.data.tokenizer_files import FAST

TURN_S = 4
BATCH = 1000  # texts per call of the tokenizer alone
SEQUENCES = 512  # per step


def texts() -> Iterator[str]:
    """Cuts of Python's reference and library, 200 to 8,000 characters long."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    pools = ["".join(sample().values()), "".join(f.read_text("utf-8") for f in files)]
    rng = random.Random(0)
    for pool in cycle(pools):
        start = rng.randrange(len(pool) - 8000)
        yield pool[start : start + rng.randrange(200, 8000)]


def write(file: Path, megabytes: float) -> int:
    """Returns the number of characters of text."""
    characters = 0
    with file.open("wb") as out:
        for number, text in enumerate(texts()):
            if out.tell() >= megabytes * 1e6:
                break
            out.write(json.dumps({"id": number, "text": text}).encode() + b"\n")
            characters += len(text)
    return characters


def prepare_and_report(config: Config, pipe: Connection) -> None:
    prepare(config, None)
    pipe.send(status_bytes("VmHWM"))


def race(config: Config, characters: int) -> str:
    tokenizer = Tokenizer.from_file(str(load_tokenizer(config).files[FAST]))
    supply = texts()
    tokenizer.encode_batch_fast(list(islice(supply, BATCH)))  # warms its cache of words
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("spawn").Process(
        target=prepare_and_report, args=(config, theirs), daemon=True
    )
    ours_s = alone_characters = 0.0
    child.start()
    assert child.pid
    while child.exitcode is None:
        start = time.perf_counter()
        os.kill(child.pid, signal.SIGCONT)
        child.join(TURN_S)
        if child.exitcode is None:
            os.kill(child.pid, signal.SIGSTOP)
        turn_s = time.perf_counter() - start
        batch = list(islice(supply, BATCH))
        start = time.perf_counter()
        tokenizer.encode_batch_fast(batch)
        alone_characters += turn_s * sum(map(len, batch)) / (time.perf_counter() - start)
        ours_s += turn_s
    if child.exitcode:
        raise SystemExit("Preparation failed.")
    return (
        f"{ours_s:.0f} s, {characters / ours_s / 1e6:.2f} M characters/s, "
        f"{characters / alone_characters:.0%} of encode_batch_fast alone; "
        f"peak memory {ours.recv() / 1e6:.0f} MB"
    )


def write_csv(file: Path, megabytes: float) -> DataConfig:
    with file.open("w", encoding="utf-8", newline="") as out:
        writer = csv.writer(out)
        writer.writerow(["id", "text"])
        for number, text in enumerate(texts()):
            if out.buffer.tell() >= megabytes * 1e6:
                break
            writer.writerow([number, text])
    return DataConfig(path=str(file))


def places(folder: Path, megabytes: float) -> Iterator[tuple[str, DataConfig]]:
    """Yield the same records as CSV, as a saved data set, and laid out as on the hub."""
    import datasets

    datasets.disable_progress_bars()
    yield "CSV", write_csv(folder / "corpus.csv", megabytes)
    records = datasets.Dataset.from_csv(str(folder / "corpus.csv"), cache_dir=str(folder))
    records.save_to_disk(folder / "saved")
    yield "save_to_disk", DataConfig(dataset=str(folder / "saved"))
    records.to_parquet(folder / "repository" / "data" / "train-00000-of-00001.parquet")
    yield "Parquet data set", DataConfig(dataset=str(folder / "repository"))


def memory(megabytes: float, tokenizer: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["STAGEWISE_CACHE"] = folder
        for name, data in places(Path(folder), megabytes):
            config = Config(data=replace(data, tokenizer=tokenizer, seq_len=2048))
            ours, theirs = multiprocessing.Pipe()
            child = multiprocessing.get_context("spawn").Process(
                target=prepare_and_report, args=(config, theirs)
            )
            child.start()
            child.join()
            if child.exitcode:
                raise SystemExit("Preparation failed.")
            print(f"{megabytes:g} MB, {name}: peak memory {ours.recv() / 1e6:.0f} MB", flush=True)


def start_s(config: Config, step: int) -> float:
    start = time.perf_counter()
    open_data(config, None)[0].read((step - 1) * SEQUENCES, SEQUENCES)
    return time.perf_counter() - start


TRIMMING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>{% endfor %}"
)
UNTHINKING = TRIMMING.replace(" | trim", ".split('</think>')[-1]")
LAST_THOUGHT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def chats(records: int, turns: int) -> str:
    answer = {"role": "assistant", "content": "<think>The timetable says so.</think> At noon. "}
    messages = [{"role": "user", "content": "When does the ferry leave?"}, answer] * turns
    return (json.dumps({"messages": messages}) + "\n") * records


def processor_s(content: str, template: str, tokenizer: str) -> float:
    """The least of three preparations, less the loading of the tokenizer, which would flatter."""

    def once(text: str) -> float:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["STAGEWISE_CACHE"] = folder
            (file := Path(folder, "chats.jsonl")).write_text(text)
            data = DataConfig(
                path=str(file), tokenizer=tokenizer, chat_template=template, turns="joined"
            )
            start = time.process_time()
            open_data(Config(data=data), None)
            return time.process_time() - start

    return min(once(content) for _ in range(3)) - min(once(chats(1, 1)) for _ in range(3))


def growth(tokenizer: str) -> None:
    cases = [
        ("3,000 and 30,000 turns, trimmed", TRIMMING, (1, 3000), (1, 30_000)),
        ("1,000 and 10,000 turns, reasoning dropped", UNTHINKING, (1, 1000), (1, 10_000)),
        ("2,000 and 20,000 records", TRIMMING, (2000, 1), (20_000, 1)),
    ]
    for name, template, *sizes in cases:
        few, many = (processor_s(chats(*size), template, tokenizer) for size in sizes)
        print(f"{name}: {few:.2f} s and {many:.2f} s, {many / few:.1f} times", flush=True)


def reading() -> None:
    """Every rank reads the whole step: here 512 chats of 8,000 distinct tokens, in bytes."""
    thinking = "<think>" + "So it is. " * 40 + "</think>"
    turn = [
        {"role": "user", "content": "When does the ferry leave? " * 8},
        {"role": "assistant", "content": thinking + "At noon. " * 8},
    ]
    cases = [("one document", TRIMMING, None), ("a document a turn", LAST_THOUGHT, None)]
    cases += [("a document a turn, truncated", LAST_THOUGHT, 2048)]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["STAGEWISE_CACHE"] = folder
        file = Path(folder, "chats.jsonl")
        file.write_text((json.dumps({"messages": turn * 10}) + "\n") * SEQUENCES)
        for name, template, max_len in cases:
            data = DataConfig(path=str(file), chat_template=template, max_len=max_len)
            opened = open_data(Config(data=data), None)[0]
            read = partial(opened.read_examples, 0, SEQUENCES)
            least_s = min(timeit.repeat(read, timer=time.process_time, repeat=7, number=1))
            chat = read()[0][0]
            shape = f"{chat.size:,} distinct tokens of {chat.lengths.sum():,}"
            print(f"{SEQUENCES} chats, {name} ({shape}): {least_s * 1e3:.0f} ms", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("megabytes", type=float, nargs="*", help="sizes of the data")
    parser.add_argument("--memory", action="store_true", help="only memory, of CSV and data sets")
    parser.add_argument("--growth", action="store_true", help="time ten times the turns or records")
    parser.add_argument("--read", action="store_true", help="time reading a step of long chats")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    if args.read:
        reading()
    if args.growth:
        growth(args.tokenizer)
    for megabytes in args.megabytes:
        if args.memory:
            memory(megabytes, args.tokenizer)
            continue
        with tempfile.TemporaryDirectory() as folder:
            os.environ["STAGEWISE_CACHE"] = folder
            file = Path(folder, "corpus.jsonl")
            config = Config(data=DataConfig(path=str(file), tokenizer=args.tokenizer, seq_len=2048))
            print(f"{megabytes:g} MB: {race(config, write(file, megabytes))}", flush=True)
            rounds = [(start_s(config, 1), start_s(config, 1_000_000)) for _ in range(21)]
            first, far = (1e3 * statistics.median(times) for times in zip(*rounds, strict=True))
            print(
                f"  opening it and reading {SEQUENCES} sequences of 2,048: {first:.0f} ms at "
                f"step 1, {far:.0f} ms at step 1,000,000"
            )


if __name__ == "__main__":
    main()
