"""From a config to the data that training reads."""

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
    train, apart = open_corpora(config, vocab)
    for corpora in (train, apart):
        total = sum(corpus.source.weight for corpus in corpora)
        for corpus in corpora:
            if show:
                alone = Stream([Part(corpus.rows, Fraction(1))], seq_len, mask, None, {})
                lines = preview.summary(corpus, seq_len, float(corpus.source.weight / total))
                console.say("\n".join(lines + preview.marked_sample(corpus, alone)))
            for notice in preview.notices(corpus, seq_len):
                console.tell(notice)
    if both := _files(c.source for c in train) & _files(c.source for c in apart):
        console.tell(
            f"data.eval_path: {min(both)}{f' and {len(both) - 1:,} more' if len(both) > 1 else ''} "
            "will be trained on too, so eval/loss shows what the model memorises."
        )


def open_data(config: Config, vocab: int | None) -> tuple[Dataset, Dataset | None]:
    """The training data, and the held-out data if there is any. Prepares them if needed."""
    train, apart = open_corpora(config, vocab)
    parts = [Part(corpus.rows, corpus.source.weight) for corpus in train]
    held = [Part(c.rows, c.source.weight, c.rows_by_file()) for c in apart]
    held += [Part(c.held_out, c.source.weight) for c in train if c.held_out is not None]
    stream = _stream(config, train, parts, config.data.shuffle)
    return (
        replace(
            stream,
            provenance=stream.fingerprint | provenance.details(config, train),
            has_chats=any(corpus.is_chat for corpus in train),
            summary=preview.usage(train, apart, config.data.seq_len),
        ),
        _stream(config, apart or train, held, False) if held else None,
    )


def peek(config: Config, vocab: int | None, count: int) -> Sequences | None:
    """The first sequences of the training data, if they can be had at once. Planning needs no
    data, so data that is large and not yet prepared, missing or wrong gives None."""
    with suppress(InputError, OSError):
        data = replace(config.data, eval_path=None)
        if all(opens_quickly(source, config) for source in find_sources("data.path", data.path)):
            return open_data(replace(config, data=data), vocab)[0].read(0, count)
    return None


def open_corpora(
    config: Config, vocab: int | None, corrected: bool = True
) -> tuple[list[Corpus], list[Corpus]]:
    """The sources of data.path and of data.eval_path. See `Reader` for `corrected`."""
    data = config.data
    _check(data, vocab)
    try:
        train, apart = find_sources("data.path", data.path, corrected), []
        if data.eval_path is not None:
            apart = find_sources("data.eval_path", data.eval_path, corrected)
        held, fraction = _files(apart), data.eval_fraction
        train = [_without(source, held) for source in train]
        return (
            [open_corpus(s, config, vocab, fraction, not data.shuffle, corrected) for s in train],
            [open_corpus(s, config, vocab, 0, True, corrected) for s in apart],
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
    """A folder or glob often takes in the held-out file too. Any other overlap is meant."""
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
