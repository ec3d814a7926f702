"""Prepares and opens the data that a config names."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trainer import console
from trainer.config.schema import Config
from trainer.data import preview, provenance
from trainer.data.corpus import Corpus, open_corpus
from trainer.data.limits import why_rows
from trainer.data.packing import prompt_keys
from trainer.data.records.columns import check_roles
from trainer.data.records.demand import demand_of, needs_examples
from trainer.data.sampling import quotas, sample_size
from trainer.data.sequences import Dataset
from trainer.data.sources.paths import Source, held_out_sources, training_sources
from trainer.data.stream import MixedSource, Stream
from trainer.data.tokenizer import Bytes
from trainer.errors import InputError


def prepare(config: Config, vocab: int | None, show: bool = False, trains: bool = True) -> None:
    """Download, tokenize and check the data, and say what of it is left out. Without `trains`,
    only the held-out data is prepared."""
    seq_len = config.data.seq_len
    train, sets = open_corpora(config, vocab, trains=trains)
    for corpora in (train, *sets.values()):
        total = sum(corpus.source.weight for corpus in corpora)
        for corpus in corpora:
            if show:
                lines = preview.summary(corpus, seq_len, float(corpus.source.weight / total))
                console.say("\n".join(lines + preview.marked_sample(corpus, config)))
            for notice in preview.notices(corpus, config):
                console.tell(notice)
    tokenizer = provenance.tokenizer_of([*train, *chain(*sets.values())])
    if config.model.config and not config.data.tokenizer and isinstance(tokenizer, Bytes):
        console.tell(
            f"model.config={config.model.config} has no tokenizer, so text is read as bytes. "
            "Name one as data.tokenizer."
        )
    key = "data.eval_split" if config.data.eval_split else "data.eval_path"
    for name, corpora in sets.items():
        metric = f"eval/{name}/loss" if name else "eval/loss"
        if both := _files(c.source for c in train) & _files(c.source for c in corpora):
            more = f" and {len(both) - 1:,} more" if len(both) > 1 else ""
            console.tell(
                f"{key}: {min(both)}{more} will be trained on too, so {metric} shows what the "
                "model memorises."
            )
        elif known := len(np.intersect1d(_prompts(train), _prompts(corpora))):
            console.tell(
                f"{key}: the training data has {known:,} of its prompts too, so {metric} partly "
                "shows what the model memorises."
            )


def _prompts(corpora: list[Corpus]) -> NDArray[np.int64]:
    """Return the digests of the prompts of all pairs and groups."""
    found = (prompt_keys(corpus.entry) for corpus in corpora if corpus.entry)
    return np.concatenate([np.zeros(0, np.int64), *(keys for keys in found if keys is not None)])


def open_data(config: Config, vocab: int | None) -> tuple[Dataset, dict[str, Dataset]]:
    """Open the training data and each held-out set. Prepare them if needed."""
    train, sets = open_corpora(config, vocab)
    parts = [MixedSource(corpus.rows, corpus.source.weight) for corpus in train]
    stream = _stream(config, train, parts, config.data.shuffle)
    held_out = _held_out(config, train, sets)
    return (
        replace(
            stream,
            provenance=stream.fingerprint | provenance.details(config, train),
            has_chats=any(corpus.facts and corpus.facts.has_chats for corpus in train),
            summary=[
                *(preview.usage(c, config.data.seq_len) for c in train),
                *(line for held in held_out.values() for line in held.summary),
            ],
        ),
        held_out,
    )


def open_held_out(
    config: Config, vocab: int | None, run_batch_size: int | None = None
) -> dict[str, Dataset]:
    """Open each held-out set, by its name or under "". Only `data.eval_fraction` needs the
    training data for that. `run_batch_size` is for a config that is not the run's own."""
    return _held_out(config, *open_corpora(config, vocab, trains=False), run_batch_size)


def open_corpora(
    config: Config, vocab: int | None, trains: bool = True
) -> tuple[list[Corpus], dict[str, list[Corpus]]]:
    """Open the sources of training and of each held-out set."""
    data = config.data
    fraction = config.data.eval_fraction
    _check(config, vocab)
    try:
        sources = training_sources(data) if trains or fraction else []
        held_out = held_out_sources(data)
        held = _files(chain(*held_out.values()))
        train = [
            open_corpus(_without(source, held), config, vocab, fraction, not data.shuffle)
            for source in sources
        ]
        sets = {
            name: [open_corpus(source, config, vocab, 0, True) for source in found]
            for name, found in held_out.items()
        }
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or 'the data'}: {error.strerror}.") from None
    # Sources may differ in their columns, but names that fit none of them are a mistake.
    misfits = [c.facts.misfit if c.facts else "" for c in chain(train, *sets.values())]
    if trains and all(misfits):
        raise InputError(misfits[0])
    return train, sets


def _held_out(
    config: Config,
    train: list[Corpus],
    sets: dict[str, list[Corpus]],
    run_batch_size: int | None = None,
) -> dict[str, Dataset]:
    size = sample_size(config.train.eval_batches, run_batch_size or config.train.global_batch_size)

    def opened(corpora: list[Corpus], parts: list[MixedSource]) -> Dataset:
        shares = quotas([(len(part.rows), part.weight) for part in parts], size)
        summary = [
            preview.evaluation(c, c.held_out or c.rows, config.data.seq_len, share)
            for c, share in zip(corpora, shares, strict=True)
        ]
        return replace(_stream(config, corpora, parts, False), summary=summary)

    held_out = {
        name: opened(
            corpora, [MixedSource(c.rows, c.source.weight, c.rows_by_file()) for c in corpora]
        )
        for name, corpora in sets.items()
    }
    if parts := [MixedSource(c.held_out, c.source.weight) for c in train if c.held_out is not None]:
        held_out[""] = opened(train, parts)
    return held_out


def _check(config: Config, vocab: int | None) -> None:
    data = config.data
    check_roles(data, demand_of(config))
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


def _stream(
    config: Config, corpora: list[Corpus], parts: list[MixedSource], shuffle: bool
) -> Stream:
    data = config.data
    fingerprint = provenance.fingerprint(config, corpora, shuffle)
    seed = config.train.seed if shuffle else None
    has_examples = needs_examples(config) or any(corpus.is_chat for corpus in corpora)
    has_examples = has_examples and not why_rows(config)
    return Stream(
        parts, data.seq_len, data.document_mask, seed, fingerprint, has_examples=has_examples
    )
