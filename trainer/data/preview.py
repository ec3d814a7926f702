"""What `stagewise prepare` shows, and what training says about its data."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from trainer.data.corpus import Corpus
from trainer.data.packing import PackedChats
from trainer.data.records.ledger import counted, sentences
from trainer.data.sequences import IGNORED, Dataset
from trainer.data.sources.folders import split_in_name
from trainer.data.sources.paths import Source
from trainer.data.tokenizer import Bytes
from trainer.data.windows import Windows

_SAMPLE_TOKENS = 400
_NAMED_FILES = 4
_CONTROLS = {
    code: f"\\x{code:02x}" for code in [*range(32), *range(127, 160)] if code not in (9, 10)
}


def notices(corpus: Corpus, seq_len: int) -> list[str]:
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
    packed = [r.packing.facts for r in (corpus.rows, corpus.held_out) if isinstance(r, PackedChats)]
    truncated, dropped = (sum(counts[key] for counts in packed) for key in ("truncated", "dropped"))
    if truncated or dropped:
        lines.append(
            f"{name}: data.seq_len={seq_len} truncated {counted(truncated, _unit(corpus))}, and "
            f"dropped {dropped:,} whose answer starts later. Raise it to keep them whole."
        )
    return [line.translate(_CONTROLS) for line in lines]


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
    if len(source.files) > len(source.named):
        lines.append(f"  from {names(source.files)}")
    if corpus.held_out is not None:
        lines.append(f"  held out: {_size(corpus, corpus.held_out, seq_len)}")
    if corpus.entry:
        lines.append(f"  cached in {corpus.entry.folder}")
    return lines


def marked_sample(corpus: Corpus, data: Dataset) -> list[str]:
    """Show the start of the first sequence, with the trained tokens in ⟦brackets⟧."""
    tokens, labels, _ = (array[0].tolist() for array in data.read(0, 1))
    pairs = [(tokens[0], False)]
    for token, label in zip([*tokens[1:], 0], labels, strict=True):
        pairs.append((token, False) if label == IGNORED else (label, True))
    trained_at = [n for n, (_, trained) in enumerate(pairs) if trained] or [0]
    first = max(0, trained_at[0] - _SAMPLE_TOKENS // 2)
    end = min(first + _SAMPLE_TOKENS, trained_at[-1] + 1)
    text = "…" if first else ""
    # Ids that were given need not be bytes, though that is the default tokenizer.
    are_given = corpus.facts and corpus.facts.is_pretokenized
    tokenizer = None if are_given and isinstance(corpus.tokenizer, Bytes) else corpus.tokenizer
    for trained, run in groupby(pairs[first:end], key=lambda pair: pair[1]):
        ids = [token for token, _ in run]
        words = tokenizer.decode(ids) if tokenizer else f" {' '.join(map(str, ids))} "
        text += f"⟦{words}⟧" if trained else words
    text += "…" if end <= trained_at[-1] else ""
    quoted = (f"  | {line}" for line in text.translate(_CONTROLS).split("\n"))
    return ["  A sample, with the trained tokens in ⟦brackets⟧:", *quoted]


def _unit(corpus: Corpus) -> str:
    return "document" if corpus.facts and corpus.facts.is_pretokenized else "chat"


def _size(corpus: Corpus, rows: Windows | PackedChats, seq_len: int) -> str:
    sequences = f"{counted(len(rows), 'sequence')} of {seq_len:,}"
    if isinstance(rows, Windows):
        return f"{rows.end - rows.first:,} tokens in {sequences}"
    facts = rows.packing.facts
    padding = 1 - facts["tokens"] / (len(rows) * (seq_len + 1))
    return (
        f"{counted(facts['chats'], _unit(corpus))} in {sequences}, {padding:.0%} padding; "
        f"{facts['trained']:,} of {facts['tokens']:,} tokens are trained; "
        f"{facts['truncated']:,} truncated, {facts['dropped']:,} dropped for their length"
    )
