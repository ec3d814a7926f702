"""Tokenizes a source into the cache, once."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer import console
from trainer.config.schema import Config
from trainer.data.answers.encoding import Drafts, encode_answers, usable
from trainer.data.chat.encoding import encode_chats
from trainer.data.chat.turn_ends import end_of_turn_tokens, writes_end_token
from trainer.data.documents import Document
from trainer.data.kinds import KINDS, suffix
from trainer.data.limits import with_turns
from trainer.data.records.demand import Demand, demand_of
from trainer.data.records.examples import Kind, Piece, Reader, sample
from trainer.data.records.ledger import Ledger, sentences
from trainer.data.records.numbers import check_counts
from trainer.data.sources.cards import NO_OPTIONS
from trainer.data.sources.paths import Source
from trainer.data.store import cache, entries
from trainer.data.store.columns import ColumnWriter
from trainer.data.store.trees import TreeWriter
from trainer.data.tokenizer import Encoded, Tokenizer, vocabulary_advice
from trainer.data.tokenizer_files import chat_templates
from trainer.errors import InputError
from trainer.garbage import collect_garbage, collection_paused

BATCH_CHARACTERS = 1 << 21
_COST_OF_A_PIECE = 2000  # in characters, so that a batch has at most about 1,000 records
_PLAIN_PROGRESS_S = 30


def _key(source: Source, config: Config, tokenizer: Tokenizer) -> str:
    data = with_turns(config)
    demand = demand_of(config)
    templates = chat_templates(data.chat_template, tokenizer.files)
    content = cache.content_digest(source.files) if source.files else entries.digest_of(sample())
    kinds = [KINDS.get(suffix(file), suffix(file)) for file in source.files]
    kinds += [f"optional {n}" for n, file in enumerate(source.files) if file in source.optional]
    if source.options != NO_OPTIONS:
        kinds.append(repr(source.options))
    of_loss = demand, tokenizer.pad_id if demand.is_scored else None
    return entries.source_key(content, kinds, tokenizer.pipeline_digest, data, templates, of_loss)


def is_tokenized(source: Source, config: Config, tokenizer: Tokenizer) -> bool:
    """Say whether the source is known to be in the cache, without reading its files."""
    if not cache.is_digested(source.files):
        return False
    return cache.existing(_key(source, config, tokenizer)) is not None


def starts_with_chat(source: Source, config: Config, tokenizer: Tokenizer) -> bool:
    """Say whether the source's first record is a chat, or has labels. No other is read, so this
    cannot tell rendered chats from text."""
    templates = chat_templates(config.data.chat_template, tokenizer.files)
    reader = Reader(source, with_turns(config), tokenizer, templates, demand_of(config))
    next(iter(reader), None)
    return bool(reader.kind and reader.kind.has_targets)


def tokenized(
    source: Source, config: Config, tokenizer: Tokenizer, vocab: int | None
) -> tuple[cache.CacheEntry, entries.SourceFacts]:
    """Return the source's cache entry with its facts, and build it if needed."""
    data = with_turns(config)
    templates = chat_templates(data.chat_template, tokenizer.files)
    demand = demand_of(config)
    stamps = cache.stamps(source.files)

    def check(largest: entries.LargestToken, is_pretokenized: bool) -> None:
        if vocab is None or largest.id < vocab:
            return
        where = source.files[largest.file] if source.files else "The sample"
        if is_pretokenized:
            raise InputError(
                f"{where}, {largest.place}: 'input_ids' holds the id {largest.id}, beyond the "
                f"model's vocabulary of {vocab}. Use a model with the tokenizer that wrote this "
                "file, or read the records' text with data.format=text or data.format=chat."
            )
        raise InputError(
            f"{where}, {largest.place}: the tokenizer {tokenizer.name} gives the id "
            f"{largest.id}, beyond the model's vocabulary of {vocab}. "
            f"{vocabulary_advice(config.model, tokenizer, largest.id)}"
        )

    def build(writer: cache.Writer) -> dict[str, Any]:
        reader = Reader(source, data, tokenizer, templates, demand)
        output = _Output(writer, tokenizer, templates, data.eos_id, demand, reader.ledger)
        batches = _encoded(reader, tokenizer, output.eos_id, demand.is_scored)
        with _progress(source) as advance, collection_paused():
            for number, (batch, encoded) in enumerate(batches, start=1):
                output.write(batch, encoded)
                check(output.largest, _has_ids(batch[0]))
                advance(reader.bytes_read)
                collect_garbage(number)
        output.trees.finish()
        output.columns.finish()
        if cache.stamps(source.files) != stamps:
            raise InputError(
                f"{source.name} changed while it was read. Start again once it is whole."
            )
        if output.tokens <= output.documents.total():
            raise _nothing_to_train_on(source, reader)
        kind = reader.kind or Kind.TEXT
        # Packed whole, no answer of a rendered chat is cut off from its question.
        is_rendered = kind is Kind.TEXT and reader.is_rendered
        if is_rendered:
            output.mark_all_trained()
        facts = entries.SourceFacts(
            is_chat=kind.has_targets or is_rendered or bool(demand.columns),
            is_pretokenized=kind.is_pretokenized,
            has_chats=reader.writes_turns or output.trains_end_of_turn,
            empty_records=reader.empty + output.untrained,
            notes=reader.notes[:10],
            issues=reader.ledger.issues,
            documents_per_file=[output.documents[file] for file in range(len(source.files))],
            largest=output.largest,
            misfit=reader.misfit or "",
            unit=kind.unit,
            columns=output.columns.names,
        )
        return entries.write_facts(facts)

    entry = cache.cached(_key(source, config, tokenizer), build)
    facts = entries.read_facts(entry.facts)
    check(facts.largest, facts.is_pretokenized)
    return entry, facts


def _nothing_to_train_on(source: Source, reader: Reader) -> InputError:
    causes = sentences(reader.ledger.issues, [file.name for file in source.files])
    lacks = {
        Kind.CHATS: "no record has an assistant's turn or a completion",
        Kind.LABELLED_IDS: "no record's labels and masks mark a token after its first",
    }.get(reader.kind or Kind.TEXT, "it holds no text")
    lacks += ". Check the files, and data.fields."
    if causes and reader.empty:
        causes.append(f"Apart from that, {lacks}")
    said = "".join(f"\n  {cause}" for cause in causes) or f" {lacks}"
    return InputError(f"{source.name} has no token to train on:{said}")


class _Output:
    """Writes the tokens, where each document starts, and which tokens are trained on."""

    def __init__(
        self,
        writer: cache.Writer,
        tokenizer: Tokenizer,
        templates: dict[str, str],
        given_eos_id: int | None,
        demand: Demand,
        ledger: Ledger,
    ) -> None:
        self._writer = writer
        self._ledger = ledger
        self.eos_id = tokenizer.eos_id if given_eos_id is None else given_eos_id
        size = max(tokenizer.size, (self.eos_id or 0) + 1)
        self._dtype = "u1" if size <= 1 << 8 else "<u2" if size <= 1 << 16 else "<u4"
        self._opening = tokenizer.opening
        self._ends_of_turn = end_of_turn_tokens(tokenizer, templates)
        self._splits_ids = given_eos_id is not None
        # A token that also starts a document, or ends a turn, cannot tell where a document ends.
        self._splits_files = self.eos_id not in (None, *tokenizer.opening) and (
            given_eos_id is not None or not writes_end_token(tokenizer, templates)
        )
        self._continues = False
        self.trees = TreeWriter(writer)
        self.columns = ColumnWriter(writer, demand.stored_columns)
        self._prompts: list[int] = []  # of the pairs or groups that are not written yet
        self.tokens = 0
        self.untrained = 0  # chats whose only target is their first token, which nothing predicts
        self.documents: Counter[int] = Counter()  # by the number of their file
        self.trains_end_of_turn = False
        self.largest = entries.LargestToken(-1, 0, "")

    def write(self, batch: list[Piece], encoded: Encoded | list[list[Document]]) -> None:
        parts = []
        masks = []
        starts: list[int] = []
        ends = []
        first = self.tokens
        for piece, result in zip(batch, encoded, strict=True):
            ids, mask = self._stored(piece, result)
            own_starts = self._starts(piece, ids)
            starts += own_starts
            self.documents[piece.file] += len(own_starts)
            self.tokens += len(ids)
            ends.append(self.tokens - first)
            parts.append(ids)
            if mask is not None:
                masks.append(mask)
        tokens = np.concatenate(parts)
        # Given ids may lie beyond those of the tokenizer, which for a new model is `bytes`.
        self._writer.append("tokens", tokens, "<u4" if _has_ids(batch[0]) else self._dtype)
        self._writer.append("starts", starts, "<i8")
        self.trees.flush()
        self.columns.flush()
        if self._prompts:
            self._writer.append("prompts", self._prompts, "<i8")
            self._prompts = []
        targets = tokens
        if masks:
            trained = np.concatenate(masks)
            self._writer.append("trained", trained, "?")
            targets = tokens[trained]
        self.trains_end_of_turn |= any(token in targets for token in self._ends_of_turn)
        if len(tokens) and int(tokens.max()) > self.largest.id:
            piece = batch[np.searchsorted(ends, tokens.argmax(), "right")]
            self.largest = entries.LargestToken(int(tokens.max()), piece.file, piece.place)

    def mark_all_trained(self) -> None:
        for first in range(0, self.tokens, BATCH_CHARACTERS):
            self._writer.append("trained", np.ones(min(BATCH_CHARACTERS, self.tokens - first)), "?")

    def _stored(self, piece: Piece, encoded: Any) -> tuple[NDArray[Any], NDArray[np.bool_] | None]:
        """Return a piece's tokens, and their mask unless all are trained on."""
        if piece.answers:
            return self._of_answers(piece.answers, encoded)
        if piece.tokens:
            if piece.tokens.trained is not None:
                self._add_columns(piece, [Document(piece.tokens.ids, piece.tokens.trained)])
            return piece.tokens.ids, piece.tokens.trained
        if piece.chat:
            self.untrained += not any(document.trained[1:].any() for document in encoded)
            self._add_columns(piece, encoded)
            return self.trees.add(encoded)
        return self._framed(piece, encoded[0]), None

    def _add_columns(self, piece: Piece, documents: list[Document]) -> None:
        if piece.columns:
            values, origin = piece.columns
            check_counts(values, documents, origin, {})
            self.columns.add([(values, len(documents))])

    def _of_answers(self, example: Drafts, encoded: list[Document]) -> Document:
        kept = usable(example, encoded, self._ledger)
        if not kept:
            return Document(np.zeros(0, np.uint32), np.zeros(0, bool))
        documents = [document for document, _ in kept]
        self.columns.add([(values, 1) for _, values in kept])
        self._prompts.append(example.prompt_key)
        self.trains_end_of_turn |= any(one.tokens[-1] in self._ends_of_turn for one in documents)
        return self.trees.add(documents)

    def _framed(self, piece: Piece, ids: NDArray[Any]) -> NDArray[Any]:
        """Add the start and end tokens that a text lacks."""
        before: list[int] = []
        after: list[int] = []
        if piece.opens and ids[: len(self._opening)].tolist() != self._opening:
            before = self._opening
        if piece.closes and self.eos_id is not None and ids[-1:].tolist() != [self.eos_id]:
            after = [self.eos_id]
        if not (before or after):
            return ids
        return np.concatenate([np.array(before, np.uint32), ids, np.array(after, np.uint32)])

    def _starts(self, piece: Piece, ids: NDArray[Any]) -> list[int]:
        """Return the documents that start in a piece, and note whether its last one goes on."""
        if not len(ids):
            self._continues &= not piece.closes
            return []
        starts = [] if self._continues else [self.tokens]
        self._continues = not (piece.closes or piece.chat or piece.tokens or piece.answers)
        if piece.tokens:
            splits = self._splits_ids and piece.tokens.trained is None
        else:
            splits = self._splits_files and piece.is_of_text_file
        if splits:
            starts += (np.flatnonzero(ids[:-1] == self.eos_id) + self.tokens + 1).tolist()
            self._continues &= bool(ids[-1] != self.eos_id)
        return starts


def _has_ids(piece: Piece) -> bool:
    return piece.answers.has_ids if piece.answers else piece.tokens is not None


def _length(piece: Piece) -> int:
    if piece.answers:
        return piece.answers.size
    if piece.chat:
        return piece.chat.characters
    return len(piece.tokens.ids if piece.tokens else piece.text)


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """The first batches are small, so that the tokenizer starts early."""
    batch = []
    size = 0
    wanted = BATCH_CHARACTERS // 32
    for piece in pieces:
        batch.append(piece)
        size += _length(piece) + _COST_OF_A_PIECE
        if size >= wanted:
            yield batch
            batch = []
            size = 0
            wanted = min(2 * wanted, BATCH_CHARACTERS)
    if batch:
        yield batch


def _encoded(
    reader: Reader, tokenizer: Tokenizer, eos_id: int | None, is_scored: bool
) -> Iterator[tuple[list[Piece], Encoded | list[list[Document]]]]:
    """The tokenizer works on one batch while this thread stores the last and reads the next."""

    def encode(batch: list[Piece]) -> Encoded | list[list[Document]]:
        if answers := [piece.answers for piece in batch if piece.answers]:
            return encode_answers(answers, tokenizer, eos_id, is_scored)
        if chats := [piece.chat for piece in batch if piece.chat]:
            return encode_chats(chats, tokenizer, eos_id)
        return tokenizer.encode([piece.text for piece in batch], offsets=False)

    with ThreadPoolExecutor(1) as worker:
        waiting = []
        for batch in _batches(reader):
            waiting.append((batch, worker.submit(encode, batch)))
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
