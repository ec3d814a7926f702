"""What `stagewise prepare` shows, and what training says about its data."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import numpy as np

from trainer.config.batch import DEFAULT_GLOBAL_BATCH
from trainer.config.schema import Config
from trainer.data.corpus import Corpus
from trainer.data.documents import Document, Example
from trainer.data.limits import limit_name, way_to_keep
from trainer.data.packing import PackedChats
from trainer.data.records.demand import demand_of
from trainer.data.records.ledger import counted, sentences
from trainer.data.sampling import spread
from trainer.data.sources.folders import split_in_name
from trainer.data.sources.paths import Source
from trainer.data.store.trees import first_tree
from trainer.data.tokenizer import Bytes
from trainer.data.windows import Windows

_SAMPLE_TOKENS = 400
_SHOWN_DOCUMENTS = 3
_NAMED_FILES = 4
_CONTROLS = {
    code: f"\\x{code:02x}" for code in [*range(32), *range(127, 160)] if code not in (9, 10)
}


def notices(corpus: Corpus, config: Config) -> list[str]:
    """Describe everything in a source that is not trained on as it stands."""
    name = corpus.source.name
    lines = _file_notices(corpus.source)
    if facts := corpus.facts:
        lines += facts.notes
        files = [file.name for file in corpus.source.files]
        lines += [f"{name}: {sentence}" for sentence in sentences(facts.issues, files)]
        if empty := facts.empty_records:
            what = "answer" if facts.is_chat else "text"
            what = "token to train on" if facts.is_pretokenized else what
            lines.append(f"{name}: dropped {counted(empty, 'record')} with no {what}.")
    if lost := _lost(corpus, config):
        lines.append(f"{name}: {lost}")
    return [line.translate(_CONTROLS) for line in lines]


def _lost(corpus: Corpus, config: Config) -> str | None:
    """Say what the limit on a document's length takes away, and how to keep it."""
    halves = [rows for rows in (corpus.rows, corpus.held_out) if isinstance(rows, PackedChats)]
    packed = [rows.facts for rows in halves]
    truncated = sum(facts.truncated for facts in packed)
    dropped = sum(facts.dropped for facts in packed)
    if not (truncated or dropped):
        return None
    limit = limit_name(config)
    way = way_to_keep(config, max(facts.needed for facts in packed), halves[0].limit.can_cut)
    if halves[0].limit.truncates:
        return (
            f"{limit} truncated {counted(truncated, _unit(corpus))}, and dropped {dropped:,} "
            f"whose answer starts later. {way}"
        )
    total = counted(dropped + sum(facts.chats for facts in packed), _unit(corpus))
    return f"left out {dropped:,} of {total} for being longer than {limit}. {way}"


def _file_notices(source: Source) -> list[str]:
    left_out = source.left_out
    lines = []
    if skipped := left_out.unknown:
        lines.append(f"skipped {len(skipped):,} of no known kind, such as {skipped[0]}.")
    if left_out.splits:
        lines.append(
            f"only one split of the folder is read, which leaves out {names(left_out.splits)}. "
            "To read other files, name them or give a glob; held-out data goes in data.eval_path."
        )
    if left_out.repeats:
        lines.append(
            f"each file is read once, which leaves out the links {names(left_out.repeats)}."
        )
    if left_out.side_files:
        lines.append(f"skipped other tools' side files: {names(left_out.side_files)}.")
    for folder in left_out.folders:
        lines.append(f"read as a Megatron prefix. To read the folder instead, write {folder}/")
    if left_out.runs:
        lines.append(f"skipped {names(left_out.runs)}: what a run wrote is not data.")
    splits = {file: split_in_name(file) for file in source.files if file not in source.named}
    others = [file for file, split in splits.items() if split not in ("train", None)]
    if others and "train" in splits.values():
        lines.append(f"reads {names(others)} together with the training split. Check the files.")
    return [f"{source.name}: {line}" for line in lines]


def names(files: Sequence[Path]) -> str:
    more = f" and {len(files) - _NAMED_FILES:,} more" if len(files) > _NAMED_FILES else ""
    return (", ".join(file.name for file in files[:_NAMED_FILES]) + more).translate(_CONTROLS)


def usage(corpus: Corpus, seq_len: int) -> str:
    """Say which files and how many tokens a run trains on."""
    return f"Training on {_origin(corpus.source)}: {_size(corpus, corpus.rows, seq_len)}."


def evaluation(corpus: Corpus, rows: Windows | PackedChats, seq_len: int, sampled: int) -> str:
    """Say how many of a source's held-out rows the sample takes."""
    advice = " To evaluate more, raise train.eval_batches." if sampled < len(rows) else ""
    return (
        f"Evaluating on {sampled:,} of {counted(len(rows), 'sequence')} "
        f"{'held out of' if rows is corpus.held_out else 'from'} {_origin(corpus.source)}. "
        f"In all: {_size(corpus, rows, seq_len)}.{advice}"
    )


def _origin(source: Source) -> str:
    files = source.files
    which = f"{counted(len(files), 'file')}: {names(files)}" if files else "built in"
    return f"{source.name} ({which})".translate(_CONTROLS)


def summary(corpus: Corpus, seq_len: int, share: float) -> list[str]:
    source = corpus.source
    facts = [counted(len(source.files), "file")] if source.files else []
    if corpus.tokenizer:
        facts.append(f"tokenizer {corpus.tokenizer.name}")
    if share < 1:
        facts.append(f"{share:.1%} of the sequences")
    lines = [f"{source.name} ({', '.join(facts)})", f"  {_size(corpus, corpus.rows, seq_len)}"]
    if isinstance(corpus.rows, PackedChats) and not corpus.rows.limit.in_rows:
        lines.append(f"  {_sharing(corpus.rows)}")
    if len(source.files) > len(source.named):
        lines.append(f"  from {names(source.files)}")
    if corpus.held_out is not None:
        lines.append(f"  held out: {_size(corpus, corpus.held_out, seq_len)}")
    if corpus.entry:
        lines.append(f"  cached in {corpus.entry.folder}")
    return lines


def _sharing(rows: PackedChats) -> str:
    """Chats also share with each other, as far as they meet in a step."""
    chosen = spread(len(rows), min(len(rows), DEFAULT_GLOBAL_BATCH), ())
    examples = (example for index in chosen for example in rows.examples(index))
    documents = [document for example in examples for document in example.documents()]
    total = sum(len(document.tokens) for document in documents)
    distinct = Example.of(documents).size
    return (
        f"a step of {counted(len(chosen), 'sequence')} has about {total:,} tokens in its "
        f"documents and {distinct:,} distinct ones: {1 - distinct / total:.0%} are shared"
    )


def marked_sample(corpus: Corpus, config: Config) -> list[str]:
    """Show the start of the first sequence, with the trained tokens in ⟦brackets⟧. Of a source
    whose chats have several documents, show those of the first such chat."""
    rows = corpus.rows
    if corpus.facts and (corpus.facts.unit or corpus.facts.columns):
        return _marked_tree(corpus, rows.examples(0)[0], demand_of(config).is_scored)
    if isinstance(rows, PackedChats) and (tree := first_tree(rows.chats)):
        return _marked_tree(corpus, tree, False)
    tokens, trained, starts = rows.row(0)
    trained = trained & ~(starts & config.data.document_mask)
    trained[0] = False
    quoted = _marked(corpus, Document(tokens, trained))
    return ["  A sample, with the trained tokens in ⟦brackets⟧:", *quoted]


def _marked_tree(corpus: Corpus, example: Example, is_scored: bool) -> list[str]:
    documents = example.documents()
    if is_scored:  # The last token only stands in for a label of the one before it.
        documents = [Document(tokens[:-1], trained[1:]) for tokens, trained in documents]
    unit = _unit(corpus)
    member = "rollout" if unit == "group" else "document"
    what = "pair" if unit == "pair" else f"{unit} of {counted(len(documents), member)}"
    marked = "scored" if is_scored else "trained"
    lines = [f"  A {what}, with the {marked} tokens in ⟦brackets⟧:"]
    for number, document in enumerate(documents[:_SHOWN_DOCUMENTS]):
        added = Example.of(documents[: number + 1]).size - Example.of(documents[:number]).size
        shared = len(document.tokens) - added
        sharing = f", of which an earlier one has the first {shared:,}" if shared else ""
        name = (
            ("Chosen", "Rejected")[number] if unit == "pair" else f"{member.title()} {number + 1}"
        )
        columns = [f"{column} {values[number]:.4g}" for column, values in example.columns.items()]
        columns += [f"{column} for each trained token" for column in example.token_columns]
        size = f"{len(document.tokens):,} tokens{sharing}"
        lines.append(f"  {name}: {'; '.join([size, *columns])}".translate(_CONTROLS))
        lines += _marked(corpus, document)
    if len(documents) > _SHOWN_DOCUMENTS:
        lines.append(f"  and {len(documents) - _SHOWN_DOCUMENTS:,} more")
    return lines


def _marked(corpus: Corpus, document: Document) -> list[str]:
    first = max(0, int(document.trained.argmax()) - _SAMPLE_TOKENS // 2)
    pairs = list(zip(document.tokens.tolist(), document.trained.tolist(), strict=True))
    last = int(np.flatnonzero(document.trained).max(initial=0))
    end = min(first + _SAMPLE_TOKENS, last + 1)
    text = "…" if first else ""
    # Ids that were given need not be bytes, though that is the default tokenizer.
    are_given = corpus.facts and corpus.facts.is_pretokenized
    tokenizer = None if are_given and isinstance(corpus.tokenizer, Bytes) else corpus.tokenizer
    for trained, run in groupby(pairs[first:end], key=lambda pair: pair[1]):
        ids = [token for token, _ in run]
        words = tokenizer.decode(ids) if tokenizer else f" {' '.join(map(str, ids))} "
        text += f"⟦{words}⟧" if trained else words
    text += "…" if end <= last else ""
    return [f"  | {line}" for line in text.translate(_CONTROLS).split("\n")]


def _unit(corpus: Corpus) -> str:
    if corpus.facts and corpus.facts.unit:
        return corpus.facts.unit
    return "document" if corpus.facts and corpus.facts.is_pretokenized else "chat"


def _size(corpus: Corpus, rows: Windows | PackedChats, seq_len: int) -> str:
    sequences = f"{counted(len(rows), 'sequence')} of {seq_len:,}"
    if isinstance(rows, Windows):
        return f"{rows.end - rows.first:,} tokens in {sequences}"
    facts = rows.facts
    unit = _unit(corpus)
    size = counted(facts.chats, unit)
    size += ", each a sequence" if unit in ("pair", "group") else f" in {sequences}"
    if rows.limit.in_rows:
        size += f", {1 - facts.tokens / (len(rows) * (seq_len + 1)):.0%} padding"
    parts = [size, f"{facts.trained:,} of {facts.document_tokens:,} tokens are trained"]
    longest = f"the longest has {facts.longest:,} tokens"
    if facts.documents > facts.chats:
        members = {"pair": "answers", "group": "rollouts"}.get(unit, "documents")
        longest = f"{facts.documents:,} {members}, of which {longest}"
    parts.append(longest)
    if shared := facts.document_tokens - facts.tokens:
        share = shared / facts.document_tokens
        parts.append(f"{share:.0%} of the tokens are shared within a {unit}")
    parts.append(f"{facts.truncated:,} truncated, {facts.dropped:,} dropped for their length")
    return "; ".join(parts)
