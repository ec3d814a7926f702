"""Tokenizes a source into the cache, once."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np

from trainer import console
from trainer.config.schema import Config, DataConfig
from trainer.data import store, stored
from trainer.data.examples import Example, Reader, sample
from trainer.data.ledger import sentences
from trainer.data.sources import KINDS, Source, suffix
from trainer.data.tokenizer import Encoded, Tokenizer, vocabulary_advice
from trainer.data.tokenizer_files import chat_templates
from trainer.errors import InputError

BATCH_CHARACTERS = 1 << 21
_COST_OF_AN_EXAMPLE = 100  # in characters, so that a batch of tiny records is bounded too
_PLAIN_PROGRESS_S = 30


def _key(source: Source, data: DataConfig, tokenizer: Tokenizer) -> str:
    templates = chat_templates(data.chat_template, tokenizer.files)
    content = store.content_digest(source.files) if source.files else stored.digest_of(sample())
    kinds = [KINDS.get(suffix(file), suffix(file)) for file in source.files]
    kinds += [f"optional {n}" for n, file in enumerate(source.files) if file in source.optional]
    return stored.source_key(content, kinds, tokenizer.digest, data, templates)


def is_tokenized(source: Source, data: DataConfig, tokenizer: Tokenizer) -> bool:
    """Say whether the source is known to be in the cache, without reading its files."""
    if not store.is_digested(source.files):
        return False
    return store.existing(_key(source, data, tokenizer)) is not None


def tokenized(
    source: Source, config: Config, tokenizer: Tokenizer, vocab: int | None
) -> store.CacheEntry:
    """Return the source's cache entry, and build it if needed."""
    data = config.data
    templates = chat_templates(data.chat_template, tokenizer.files)
    stamps = store.stamps(source.files)

    def end_token() -> int | None:
        return tokenizer.eos_id if data.eos_id is None else data.eos_id

    def facts_of(reader: Reader) -> dict[str, Any]:
        facts = stored.SourceFacts(
            is_chat=bool(reader.is_chat),
            # One token for both start and end cannot tell where a document ends.
            eos_id=None if end_token() in tokenizer.opening else end_token(),
            empty_records=reader.empty,
            notes=reader.notes[:10],
            issues=reader.ledger.issues,
            documents_per_file=reader.documents,
            misfit=reader.misfit or "",
        )
        return stored.write_facts(facts)

    def check(largest: stored.LargestToken) -> None:
        if vocab is None or largest.id < vocab:
            return
        where = source.files[largest.file] if source.files else "The sample"
        raise InputError(
            f"{where}, {largest.place}: the tokenizer {tokenizer.name} gives the id "
            f"{largest.id}, beyond the model's vocabulary of {vocab}. "
            f"{vocabulary_advice(config.model, tokenizer, largest.id)}"
        )

    def build(writer: store.Writer) -> dict[str, Any]:
        reader = Reader(source, data, tokenizer, templates)
        output = _Output(writer, tokenizer, end_token())
        with _progress(source) as advance:
            for batch, encoded in _encoded(reader, tokenizer):
                output.write(batch, encoded)
                check(output.largest)
                advance(reader.bytes_read)
        if store.stamps(source.files) != stamps:
            raise InputError(
                f"{source.name} changed while it was read. Start again once it is whole."
            )
        if output.tokens <= output.documents:
            raise _nothing_to_train_on(source, reader)
        return facts_of(reader) | stored.write_largest(output.largest)

    entry = store.cached(_key(source, data, tokenizer), build)
    check(stored.read_largest(entry.facts))
    return entry


def _nothing_to_train_on(source: Source, reader: Reader) -> InputError:
    start = f"{source.name} has no token to train on:"
    if causes := sentences(reader.ledger.issues, [file.name for file in source.files]):
        return InputError("\n  ".join([start, *causes]))
    lacks = "no record has an assistant's turn or a completion"
    return InputError(
        f"{start} {lacks if reader.is_chat else 'it holds no text'}. "
        "Check the files, and data.fields."
    )


class _Output:
    def __init__(self, writer: store.Writer, tokenizer: Tokenizer, eos_id: int | None) -> None:
        self._writer = writer
        size = max(tokenizer.size, (eos_id or 0) + 1)
        self._dtype = "u1" if size <= 1 << 8 else "<u2" if size <= 1 << 16 else "<u4"
        self._opening = np.array(tokenizer.opening, np.uint32)
        self._closing = np.array([] if eos_id is None else [eos_id], np.uint32)
        self._continues = False
        self.eos_id = eos_id
        self.tokens = self.documents = 0
        self.largest = stored.LargestToken(-1, 0, "")

    def write(self, batch: list[Example], encoded: Encoded) -> None:
        pieces, masks, starts, ends = [], [], [], []
        first, nothing = self.tokens, self._closing[:0]
        for example, (ids, offsets) in zip(batch, encoded, strict=True):
            if not self._continues:
                starts.append(self.tokens)
            self._continues = example.trained is None and not example.closes
            before, after = self._opening if example.opens else nothing, nothing
            if len(before) and np.array_equal(ids[: len(before)], before):
                before = nothing
            if example.closes and not (len(ids) and ids[-1] == self.eos_id):
                after = self._closing
            pieces += [before, ids, after]
            self.tokens += len(before) + len(ids) + len(after)
            ends.append(self.tokens - first)
            if example.trained is not None and offsets is not None:
                # A token is trained if more spans start before its end than end by its start.
                lows, highs = np.transpose(example.trained)
                begun = np.searchsorted(lows, offsets[:, 1])
                mask = begun > np.searchsorted(highs, offsets[:, 0], "right")
                masks += [np.zeros(len(before), bool), mask, np.ones(len(after), bool)]
        tokens = np.concatenate(pieces)
        self.documents += len(starts)
        self._writer.append("tokens", tokens, self._dtype)
        self._writer.append("starts", starts, "<i8")
        if masks:
            self._writer.append("trained", np.concatenate(masks), "?")
        if len(tokens) and int(tokens.max()) > self.largest.id:
            example = batch[np.searchsorted(ends, tokens.argmax(), "right")]
            self.largest = stored.LargestToken(int(tokens.max()), example.file, example.place)


def _batches(examples: Iterable[Example]) -> Iterator[list[Example]]:
    batch, size = [], 0
    for example in examples:
        batch.append(example)
        size += len(example.text) + _COST_OF_AN_EXAMPLE
        if size >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encoded(reader: Reader, tokenizer: Tokenizer) -> Iterator[tuple[list[Example], Encoded]]:
    """The tokenizer works on one batch while this thread stores the last and reads the next."""
    with ThreadPoolExecutor(1) as worker:
        waiting = []
        for batch in _batches(reader):
            texts = [example.text for example in batch]
            waiting.append((batch, worker.submit(tokenizer.encode, texts, bool(reader.is_chat))))
            if len(waiting) == 2:
                done, future = waiting.pop(0)
                yield done, future.result()
        yield from ((done, future.result()) for done, future in waiting)


@contextmanager
def _progress(source: Source) -> Iterator[Callable[[int], None]]:
    """Show a progress bar on a terminal, and elsewhere a line now and then."""
    total = sum(file.stat().st_size for file in source.files)
    if total and sys.stderr.isatty():
        from rich import progress as bars
        from rich.console import Console

        columns = (bars.BarColumn(), bars.DownloadColumn(), bars.TimeRemainingColumn())
        screen = Console(stderr=True)
        with bars.Progress("Tokenizing", *columns, console=screen, transient=True) as bar:
            task = bar.add_task("", total=total)
            yield lambda done: bar.update(task, completed=done)
        return
    said = time.monotonic()

    def advance(done: int) -> None:
        nonlocal said
        if total and time.monotonic() - said > _PLAIN_PROGRESS_S:
            console.tell(f"Tokenizing {source.name}: {done / total:.0%}")
            said = time.monotonic()

    yield advance
