"""Preparing chats, pairs and rollouts, beside `datasets.map` with `apply_chat_template`.

The contenders take turns in one process, each from the JSONL file to tokens on disk, with its
libraries imported and a file that is new to it. The peer finds no trained tokens.
"""

import argparse
import json
import os
import random
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import datasets
from transformers import AutoTokenizer

from benchmarks.turns import take_turns, time_ratios
from trainer.config.compose import compose
from trainer.data.prepare import prepare
from trainer.data.records.examples import sample

Record = dict[str, Any]

WORDS = " ".join(sample().values()).split()
CORES = os.cpu_count()


def text(rng: random.Random, mean_words: int) -> str:
    start = rng.randrange(len(WORDS) - 2 * mean_words)
    return " ".join(WORDS[start : start + rng.randrange(1, 2 * mean_words)])


def turns(question: str, answer: str) -> list[Record]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def short_chat(rng: random.Random) -> Record:
    return {"messages": turns(text(rng, 15), text(rng, 45))}


def long_chat(rng: random.Random) -> Record:
    rounds = [turns(text(rng, 50), text(rng, 200)) for _ in range(rng.randrange(2, 6))]
    return {"messages": sum(rounds, [])}


def pair(rng: random.Random) -> Record:
    return {"prompt": text(rng, 110), "chosen": text(rng, 180), "rejected": text(rng, 180)}


def group(rng: random.Random) -> Record:
    completions = [text(rng, 100) for _ in range(8)]
    rewards = [rng.random() for _ in completions]
    return {"prompt": text(rng, 110), "completions": completions, "rewards": rewards}


class Shape(NamedTuple):
    record: Callable[[random.Random], Record]
    loss: str


SHAPES = {
    "short": Shape(short_chat, "cross_entropy"),
    "long": Shape(long_chat, "cross_entropy"),
    "pairs": Shape(pair, "dpo"),
    "rollouts": Shape(group, "grpo"),
}


def chats_of(batch: dict[str, list[Any]]) -> list[list[Record]]:
    if "messages" in batch:
        return batch["messages"]
    answers = batch.get("completions") or zip(batch["chosen"], batch["rejected"], strict=True)
    return [turns(q, a) for q, own in zip(batch["prompt"], answers, strict=True) for a in own]


def with_datasets(processes: int | None, file: Path, folder: str, name: str, loss: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    records = datasets.Dataset.from_json(str(file), cache_dir=folder)
    records.map(
        lambda batch: {"ids": tokenizer.apply_chat_template(chats_of(batch), return_dict=False)},
        batched=True,
        num_proc=processes,
        remove_columns=records.column_names,
        new_fingerprint="tokens",  # Hashing the tokenizer would only slow the peer down.
    )


def with_stagewise(file: Path, folder: str, name: str, loss: str) -> None:
    os.environ["STAGEWISE_CACHE"] = folder
    prepare(compose([f"data.path={file}", f"data.tokenizer={name}", f"loss={loss}"]), None)


CONTENDERS: dict[str, Callable[[Path, str, str, str], None]] = {
    "Stagewise": with_stagewise,
    "map": partial(with_datasets, None),
    f"map in {CORES} processes": partial(with_datasets, CORES),
}


def contest(shape: Shape, records: int, tokenizer: str, rounds: int) -> str:
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        saved = f"{folder}/tokenizer"  # so that nobody waits for the hub
        AutoTokenizer.from_pretrained(tokenizer).save_pretrained(saved)
        files = [Path(folder, f"{number}.jsonl") for number in range(rounds + 1)]
        for file in files:
            count = 8 if file is files[0] else records  # The first round only warms up.
            file.write_text("".join(json.dumps(shape.record(rng)) + "\n" for _ in range(count)))

        def work(name: str, number: int) -> None:
            os.unsetenv("TOKENIZERS_PARALLELISM")  # `map` in processes leaves it switched off.
            CONTENDERS[name](files[number - 1], f"{folder}/{name}", saved, shape.loss)

        taken = take_turns(CONTENDERS, work, rounds)
        megabytes = files[-1].stat().st_size / 1e6
    medians = {name: statistics.median(own.seconds) for name, own in taken.items()}
    ours, *peers = CONTENDERS
    ratios = time_ratios(taken[min(peers, key=medians.__getitem__)], taken[ours])
    return (
        f"{megabytes:.1f} MB: {', '.join(f'{name} {s:.2f} s' for name, s in medians.items())}; "
        f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) times the "
        "best peer's speed"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "inputs", nargs="+", metavar="SHAPE:RECORDS", help=f"of the shapes {', '.join(SHAPES)}"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    datasets.disable_progress_bars()
    for given in args.inputs:
        shape, records = given.split(":")
        result = contest(SHAPES[shape], int(records), args.tokenizer, args.rounds)
        print(f"{given}, {result}", flush=True)


if __name__ == "__main__":
    main()
