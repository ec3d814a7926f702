"""What a checkpoint stores about the data that it was trained on."""

import json
from typing import Any

from trainer.config.fields import Affects
from trainer.config.keys import affecting
from trainer.config.schema import Config
from trainer.data.corpus import Corpus
from trainer.data.store import content_digest
from trainer.data.stored import READER_VERSION, digest_of
from trainer.data.tokenizer import Tokenizer
from trainer.data.tokenizer_files import chat_templates
from trainer.data.windows import Windows

_LISTED_FILES = 256  # Every manifest holds this many names of each source at most.


def fingerprint(config: Config, corpora: list[Corpus], shuffle: bool) -> dict[str, str]:
    """Return, by config key, all that decides which sequence stands at which position."""
    data, total = config.data, sum(corpus.source.weight for corpus in corpora)
    tokenizer = tokenizer_of(corpora)
    order = affecting(config, Affects.DATA_ORDER)
    order |= {"data.shuffle": shuffle, "data.eval_fraction": float(data.eval_fraction)}
    return {
        "data.path": digest_of([(c.digest, str(c.source.weight / total)) for c in corpora]),
        "data.tokenizer": tokenizer.digest if tokenizer else "none",
        **{key: str(value).lower() for key, value in order.items()},
    }


def details(config: Config, corpora: list[Corpus]) -> dict[str, str]:
    """Return the facts with which `changes` explains a changed fingerprint."""
    return {
        "reader": str(READER_VERSION),
        "templates": digest_of(templates(config, corpora)),
        "sources": json.dumps(sources(corpora)),
    }


def tokenizer_of(corpora: list[Corpus]) -> Tokenizer | None:
    """Return None if all sources are token files."""
    return next((corpus.tokenizer for corpus in corpora if corpus.tokenizer), None)


def is_same_tokenizer(stored: dict[str, str], tokenizer: Tokenizer) -> bool:
    """Say whether it is the tokenizer of the run that stored this, if that run had one."""
    return stored.get("data.tokenizer", "none") in ("none", tokenizer.digest)


def templates(config: Config, corpora: list[Corpus]) -> dict[str, str]:
    """Return the chat templates, if any source holds chats."""
    for corpus in corpora:
        if corpus.is_chat and corpus.tokenizer:
            return chat_templates(config.data.chat_template, corpus.tokenizer.files)
    return {}


def sources(corpora: list[Corpus]) -> list[dict[str, Any]]:
    total = sum(corpus.source.weight for corpus in corpora)
    return [_source(corpus) | {"share": str(corpus.source.weight / total)} for corpus in corpora]


def _source(corpus: Corpus) -> dict[str, Any]:
    files = corpus.source.files
    if corpus.entry:
        content, tokens = content_digest(files), corpus.entry.arrays["tokens"].length
    else:
        assert isinstance(corpus.rows, Windows)
        content, tokens = corpus.content, corpus.rows.edges[-1]
    listed = files if len(files) <= _LISTED_FILES else ()
    return {
        "digest": corpus.digest,
        "content": content,
        "tokens": tokens,
        "count": len(files),
        "files": [[file.name, file.stat().st_size] for file in listed],
    }
