"""What a checkpoint stores about the data that it was trained on."""

import json
from typing import Any

from trainer.config.schema import Config
from trainer.data.corpus import Corpus
from trainer.data.store import content_digest, digest_of
from trainer.data.tokenizer_files import chat_templates
from trainer.data.tokenizing import READER_VERSION
from trainer.data.windows import Windows

_LISTED_FILES = 256  # of a source; every manifest holds the list


def fingerprint(config: Config, corpora: list[Corpus], shuffle: bool) -> dict[str, str]:
    """What must stay the same for each position to hold the same sequence, by config key."""
    data, total = config.data, sum(corpus.source.weight for corpus in corpora)
    tokenizers = [corpus.tokenizer.digest for corpus in corpora if corpus.tokenizer]
    return {
        "data.path": digest_of([(c.digest, str(c.source.weight / total)) for c in corpora]),
        "data.tokenizer": tokenizers[0] if tokenizers else "none",
        "data.seq_len": str(data.seq_len),
        "data.shuffle": str(shuffle).lower(),
        "data.document_mask": str(data.document_mask).lower(),
        "data.eval_fraction": str(float(data.eval_fraction)),
        "train.seed": str(config.train.seed),
    }


def details(config: Config, corpora: list[Corpus]) -> dict[str, str]:
    """What it takes to say why the fingerprint has changed."""
    return {
        "reader": str(READER_VERSION),
        "templates": digest_of(templates(config, corpora)),
        "sources": json.dumps(sources(corpora)),
    }


def templates(config: Config, corpora: list[Corpus]) -> dict[str, str]:
    """The chat templates, if any source holds chats."""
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
