"""What a checkpoint stores about the data that it was trained on."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainer.config.fields import Affects
from trainer.config.keys import affecting
from trainer.config.schema import Config
from trainer.data.corpus import Corpus
from trainer.data.packing import PackedChats
from trainer.data.records.demand import Demand, demand_of
from trainer.data.sources import token_files
from trainer.data.store.cache import content_digest
from trainer.data.store.entries import READER_VERSION, digest_of
from trainer.data.tokenizer import Tokenizer
from trainer.data.tokenizer_files import chat_templates
from trainer.data.windows import TokenFile, Windows

_LISTED_FILES = 256  # Every manifest holds this many names of each source at most.


def fingerprint(config: Config, corpora: list[Corpus], shuffle: bool) -> dict[str, str]:
    """Return, by config key, all that decides which sequence stands at which position."""
    data = config.data
    total = sum(corpus.source.weight for corpus in corpora)
    tokenizer = tokenizer_of(corpora)
    order = affecting(config, Affects.DATA_ORDER)
    if not any(rows.facts.uncut > rows.facts.longest for rows in packed(corpora)):
        del order["data.max_len"]  # a limit that nothing reaches decides nothing
    order |= {"data.shuffle": shuffle, "data.eval_fraction": float(data.eval_fraction)}
    return {
        "data.path": digest_of([(c.digest, str(c.source.weight / total)) for c in corpora]),
        "data.tokenizer": tokenizer.digest if tokenizer else "none",
        **{key: str(value).lower() for key, value in order.items()},
    }


def details(config: Config, corpora: list[Corpus]) -> dict[str, str]:
    """Return the facts with which `changes` explains a changed fingerprint."""
    facts = {
        "reader": str(READER_VERSION),
        "templates": digest_of(templates(config, corpora)),
        "sources": json.dumps(sources(corpora)),
    }
    if (demand := demand_of(config)) != Demand():
        facts["demand"] = str(demand)
    if chats := packed(corpora):  # an export's context must hold them
        facts["longest_document"] = str(max(rows.longest_document for rows in chats))
    tokenizer = tokenizer_of(corpora)
    if tokenizer and tokenizer.files:
        facts["tokenizer_files"] = tokenizer.files_digest
        facts["tokenizer_pipeline"] = tokenizer.pipeline_digest
    return facts


def packed(corpora: list[Corpus]) -> list[PackedChats]:
    """Return the chats that are trained on."""
    return [corpus.rows for corpus in corpora if isinstance(corpus.rows, PackedChats)]


def tokenizer_of(corpora: list[Corpus]) -> Tokenizer | None:
    """Return None if all sources are token files."""
    return next((corpus.tokenizer for corpus in corpora if corpus.tokenizer), None)


def is_same_tokenizer(stored: dict[str, str], tokenizer: Tokenizer) -> bool:
    """Say whether it is the tokenizer of the run that stored this, if that run had one."""
    if "tokenizer_files" in stored:
        # An upgrade of transformers may change the pipeline, and a harmless edit the files.
        return (
            stored["tokenizer_files"] == tokenizer.files_digest
            or stored["tokenizer_pipeline"] == tokenizer.pipeline_digest
        )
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


def earlier_content(files: Sequence[Path], are_tokens: bool) -> str:
    """Return the `content` of a source with these files, from a version that read no index but
    Megatron's."""
    if not are_tokens:
        return content_digest(files)
    shards = [token_files.open_shard(file) for file in files]
    return token_files.scan([s if s.offsets else TokenFile(s.tokens) for s in shards], None)


def _source(corpus: Corpus) -> dict[str, Any]:
    files = corpus.source.files
    if corpus.entry:
        content = content_digest(files)
        tokens = corpus.entry.arrays["tokens"].length
    else:
        last = corpus.held_out or corpus.rows
        assert isinstance(last, Windows)
        content = corpus.content
        tokens = last.end
    listed = files if len(files) <= _LISTED_FILES else ()
    return {
        "digest": corpus.digest,
        "content": content,
        "tokens": tokens,
        "count": len(files),
        "files": [[file.name, file.stat().st_size] for file in listed],
    }
