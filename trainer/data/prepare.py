"""Prepares and opens the data that a config names."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

from trainer import console
from trainer.config.schema import Config, DataConfig
from trainer.data import preview, provenance
from trainer.data.corpus import Corpus, open_corpus, opens_quickly
from trainer.data.sequences import Dataset, Sequences
from trainer.data.sources import Source, find_sources
from trainer.data.stream import Part, Stream
from trainer.errors import InputError


def prepare(config: Config, vocab: int | None, show: bool = False) -> None:
    """Tokenize and check the data, and say what of it is left out."""
    seq_len, mask = config.data.seq_len, config.data.document_mask
    train, held_out = open_corpora(config, vocab)
    for corpora in (train, held_out):
        total = sum(corpus.source.weight for corpus in corpora)
        for corpus in corpora:
            if show:
                alone = Stream([Part(corpus.rows, Fraction(1))], seq_len, mask, None, {})
                lines = preview.summary(corpus, seq_len, float(corpus.source.weight / total))
                console.say("\n".join(lines + preview.marked_sample(corpus, alone)))
            for notice in preview.notices(corpus, seq_len):
                console.tell(notice)
    if both := _files(c.source for c in train) & _files(c.source for c in held_out):
        console.tell(
            f"data.eval_path: {min(both)}{f' and {len(both) - 1:,} more' if len(both) > 1 else ''} "
            "will be trained on too, so eval/loss shows what the model memorises."
        )


def open_data(config: Config, vocab: int | None) -> tuple[Dataset, Dataset | None]:
    """Open the training data, and the held-out data if there is any. Prepare them if needed."""
    train, held_out = open_corpora(config, vocab)
    parts = [Part(corpus.rows, corpus.source.weight) for corpus in train]
    held = [Part(c.rows, c.source.weight, c.rows_by_file()) for c in held_out]
    held += [Part(c.held_out, c.source.weight) for c in train if c.held_out is not None]
    stream = _stream(config, train, parts, config.data.shuffle)
    return (
        replace(
            stream,
            provenance=stream.fingerprint | provenance.details(config, train),
            has_chats=any(corpus.is_chat for corpus in train),
            summary=preview.usage(train, held_out, config.data.seq_len),
        ),
        _stream(config, held_out or train, held, False) if held else None,
    )


def peek(config: Config, vocab: int | None, count: int) -> Sequences | None:
    """Return the first training sequences, if they can be had at once. Planning needs no
    data, so data that is large and not yet prepared, missing or wrong gives None."""
    with suppress(InputError, OSError):
        data = replace(config.data, eval_path=None)
        if all(opens_quickly(source, config) for source in find_sources("data.path", data.path)):
            return open_data(replace(config, data=data), vocab)[0].read(0, count)
    return None


def open_corpora(
    config: Config, vocab: int | None, corrected: bool = True
) -> tuple[list[Corpus], list[Corpus]]:
    """Open the sources of data.path and of data.eval_path. See `Reader` for `corrected`."""
    data = config.data
    _check(data, vocab)
    try:
        train, held_out = find_sources("data.path", data.path, corrected), []
        if data.eval_path is not None:
            held_out = find_sources("data.eval_path", data.eval_path, corrected)
        held, fraction = _files(held_out), data.eval_fraction
        train = [_without(source, held) for source in train]
        return (
            [open_corpus(s, config, vocab, fraction, not data.shuffle, corrected) for s in train],
            [open_corpus(s, config, vocab, 0, True, corrected) for s in held_out],
        )
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or 'the data'}: {error.strerror}.") from None


def _check(data: DataConfig, vocab: int | None) -> None:
    if data.eval_fraction and data.eval_path is not None:
        raise InputError(
            f"data.eval_fraction={data.eval_fraction} and data.eval_path both give the held-out "
            "data. Set only one."
        )
    if data.eos_id is not None and not 0 <= data.eos_id < (vocab or 1 << 32):
        raise InputError(
            f"data.eos_id={data.eos_id} is beyond the model's vocabulary of {vocab}. "
            "Give the id of the token that ends a document."
        )


def _files(sources: Iterable[Source]) -> set[Path]:
    return {file.resolve() for source in sources for file in source.files}


def _without(source: Source, held: set[Path]) -> Source:
    """Leave out the held-out files that a folder or glob takes in. Named files always stay."""
    if not held:
        return source
    files = tuple(f for f in source.files if f in source.named or f.resolve() not in held)
    splits = [file for file in source.left_out.splits if file.resolve() not in held]
    left_out = replace(source.left_out, splits=splits)
    return replace(source, files=files or source.files, left_out=left_out)


def _stream(config: Config, corpora: list[Corpus], parts: list[Part], shuffle: bool) -> Stream:
    data, fingerprint = config.data, provenance.fingerprint(config, corpora, shuffle)
    seed = config.train.seed if shuffle else None
    return Stream(parts, data.seq_len, data.document_mask, seed, fingerprint)
