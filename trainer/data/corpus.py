"""Opens one source as rows for training, and rows that are held out."""

from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise

from trainer.config.schema import Config, DataConfig
from trainer.data.kinds import KINDS, suffix
from trainer.data.limits import limit_name, limit_of, way_to_keep
from trainer.data.packing import PackedChats, held_out_count, pack
from trainer.data.records.demand import demand_of
from trainer.data.sources import token_files
from trainer.data.sources.paths import Source
from trainer.data.store import cache, entries
from trainer.data.store.tokenizing import is_tokenized, starts_with_chat, tokenized
from trainer.data.tokenizer import Bytes, Tokenizer, load_tokenizer, tokenizer_source
from trainer.data.windows import TokenFile, Windows
from trainer.errors import InputError

_TOY_VOCAB = 4096
_QUICK_BYTES = 1 << 24


@dataclass(frozen=True)
class Corpus:
    source: Source
    digest: str
    rows: Windows | PackedChats
    held_out: Windows | PackedChats | None
    tokenizer: Tokenizer | None = None  # token files need none
    entry: cache.CacheEntry | None = None
    facts: entries.SourceFacts | None = None
    content: str = ""  # for token files, a digest that no setting changes

    @property
    def is_chat(self) -> bool:
        return isinstance(self.rows, PackedChats)

    def rows_by_file(self) -> list[range]:
        """Return the rows of each file. The corpus must be read whole and in order."""
        rows = self.rows
        edges = list(accumulate(self.facts.documents_per_file, initial=0)) if self.facts else []
        if isinstance(rows, PackedChats):
            return [
                range(rows.row_of(a), rows.row_of(b - 1) + 1) for a, b in pairwise(edges) if a < b
            ]
        if self.entry:
            starts = self.entry.arrays["starts"]
            edges = [starts[n] if n < starts.length else rows.end for n in edges]
        else:
            edges = [edge for edge in rows.edges if edge < rows.end] + [rows.end]
        # The last token of a file is only a label.
        extents = ((a // rows.seq_len, (b - 2) // rows.seq_len + 1) for a, b in pairwise(edges))
        return [range(first, min(end, len(rows))) for first, end in extents]


def open_corpus(
    source: Source, config: Config, vocab: int | None, fraction: float, in_order: bool
) -> Corpus:
    data = config.data
    has_tokens = _holds_tokens(source, data.format)
    demand = demand_of(config)
    if demand.needs_records and (has_tokens or not source.files):
        what = "token files" if has_tokens else "plain text"
        raise InputError(demand.refusal(f"{source.name} holds {what}"))
    if has_tokens:
        return _of_token_files(source, data, vocab, fraction)

    tokenizer = _tokenizer(config, vocab)
    entry, facts = tokenized(source, config, tokenizer, vocab)
    tokens = entry.arrays["tokens"]
    starts = entry.arrays["starts"]
    if not facts.is_chat:
        shards = [TokenFile(tokens, starts)]
        windows = Windows(shards, 0, tokens.length, data.seq_len, None, True)
        halves = _split(source, windows, fraction)
        return Corpus(source, entry.digest, *halves, tokenizer, entry, facts)

    held = held_out_count(entry, fraction)
    if held == starts.length:
        raise _too_small(source, fraction)
    limit = limit_of(config)
    if facts.unit or facts.columns:  # A preference or a score is about the whole answer.
        limit = limit._replace(truncates=False, can_cut=False)
    rows = pack(entry, data.seq_len, limit, in_order, (held, starts.length) if held else None)
    held_out = pack(entry, data.seq_len, limit, True, (0, held)) if held else None
    for packed, purpose in ((rows, "train"), (held_out, "evaluate")):
        if packed is not None and not len(packed):
            cause = _why_empty(config, packed, facts.unit)
            raise InputError(f"{source.name} has no token to {purpose} on: {cause}")
    return Corpus(source, entry.digest, rows, held_out, tokenizer, entry, facts)


def _why_empty(config: Config, packed: PackedChats, unit: str | None) -> str:
    if not packed.facts.dropped:
        return "no answer follows another token. Check the files."
    lack = "no answer starts" if packed.limit.truncates else f"no {unit or 'chat'} ends"
    way = way_to_keep(config, packed.facts.needed, packed.limit.can_cut)
    return f"{lack} within {limit_name(config)}. {way}"


def _of_token_files(source: Source, data: DataConfig, vocab: int | None, fraction: float) -> Corpus:
    shards = [token_files.open_shard(file) for file in source.files]
    content = token_files.scan(shards, vocab)
    length = sum(shard.tokens.length for shard in shards)
    digest = entries.digest_of(content, data.eos_id)
    if data.max_records and (kept := _length_of_records(shards, data, digest)) < length:
        length = kept
        digest = entries.digest_of(digest, kept)
    if length < 2:
        raise InputError(f"{source.name} has no token to train on. Check the files.")
    windows = Windows(shards, 0, length, data.seq_len, data.eos_id, False, vocab)
    return Corpus(source, digest, *_split(source, windows, fraction), content=content)


def _length_of_records(shards: list[TokenFile], data: DataConfig, digest: str) -> int:
    """A record of a token file is a document."""
    unmarked = [shard.tokens.path for shard in shards if not shard.documents]
    if unmarked and data.eos_id is None:
        raise InputError(
            f"data.max_records={data.max_records} counts documents, but {unmarked[0]} has no index "
            "of them. Give the token that ends a document as data.eos_id, or leave "
            "data.max_records out."
        )
    count = partial(token_files.length_of_documents, shards, data.max_records or 0, data.eos_id)
    return int(cache.remembered(entries.digest_of("documents", digest, data.max_records), count))


def opens_quickly(source: Source, config: Config) -> bool:
    """Say whether the source is small, prepared already, or needs no preparing."""
    return (
        sum(file.stat().st_size for file in source.files) <= _QUICK_BYTES
        or _holds_tokens(source, config.data.format)
        or is_tokenized(source, config, load_tokenizer(config))
    )


def holds_chats(source: Source, config: Config) -> bool:
    """Say whether the source is packed as chats. Of a slow one, only the first record is read."""
    if not source.files or _holds_tokens(source, config.data.format):
        return False
    tokenizer = load_tokenizer(config)
    if opens_quickly(source, config):
        return tokenized(source, config, tokenizer, None)[1].is_chat
    return starts_with_chat(source, config, tokenizer)


def _holds_tokens(source: Source, form: str) -> bool:
    tokens = [file for file in source.files if KINDS.get(suffix(file)) == "tokens"]
    known = [file for file in source.files if KINDS.get(suffix(file), "tokens") != "tokens"]
    if form == "tokens" and (known or not source.files):
        raise InputError(
            f"data.format=tokens, but {known[0] if known else 'the sample'} is not a token file. "
            "Use data.format=auto, or name only token files."
        )
    if form != "tokens" and tokens and len(tokens) < len(source.files):
        other = next(file for file in source.files if file not in tokens)
        raise InputError(
            f"{source.name} has both token files ({tokens[0]}) and others ({other}). Choose one "
            "kind with a glob, or mix them: [{path:a,weight:0.7},{path:b,weight:0.3}]."
        )
    return form == "tokens" or bool(tokens)


def _tokenizer(config: Config, vocab: int | None) -> Tokenizer:
    tokenizer = load_tokenizer(config)
    # Bytes are fine for a toy that came without a tokenizer, and would ruin a real model.
    is_missing = isinstance(tokenizer, Bytes) and tokenizer_source(config)
    if is_missing and config.model.pretrained and (vocab or 0) > _TOY_VOCAB:
        raise InputError(
            f"model.pretrained={config.model.pretrained} has no tokenizer. "
            "Name the one that it was trained with as data.tokenizer. For records that hold "
            "input_ids, use data.tokenizer=bytes."
        )
    return tokenizer


def _split(source: Source, windows: Windows, fraction: float) -> tuple[Windows, Windows | None]:
    if not fraction:
        return windows, None
    if halves := windows.split(fraction):
        return halves
    raise _too_small(source, fraction)


def _too_small(source: Source, fraction: float) -> InputError:
    return InputError(
        f"data.eval_fraction={fraction} leaves nothing of {source.name} to train on. "
        "Lower it, or give data.eval_path."
    )
