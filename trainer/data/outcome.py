"""What became of each source of a run's data, as the run's summary holds it."""

from dataclasses import dataclass, replace

from trainer import console
from trainer.config.schema import Config
from trainer.data import preview
from trainer.data.corpus import Corpus
from trainer.data.packing import PackedChats
from trainer.data.prepare import open_corpora
from trainer.data.records.ledger import DROPPED
from trainer.data.windows import Windows


@dataclass(frozen=True)
class SourceOutcome:
    """The counts are those of one epoch. Text is never cut or dropped for its length."""

    source: str
    held_out: bool
    tokens: int
    trained_tokens: int | None = None  # this and the next are None for text
    examples: int | None = None  # those that are kept, cut or not
    truncated: int = 0
    dropped: int = 0  # for their length
    left_out: int = 0  # records that are empty, marked so or beyond the template, and equal pairs
    notices: tuple[str, ...] = ()


def outcomes(config: Config, vocab: int | None) -> list[SourceOutcome]:
    """Return the sources of training, and then all that is held out."""
    train, sets = open_corpora(config, vocab)
    found = [_of_source(corpus, config, held_out=False) for corpus in train]
    found += [_of_rows(c, c.held_out, held_out=True) for c in train if c.held_out is not None]
    for corpora in sets.values():
        found += [_of_source(corpus, config, held_out=True) for corpus in corpora]
    return found


def _of_source(corpus: Corpus, config: Config, held_out: bool) -> SourceOutcome:
    """Records are left out before `data.eval_fraction` splits a source, so they count here."""
    left_out = 0
    if facts := corpus.facts:
        causes = facts.issues.keys() & DROPPED
        left_out = facts.empty_records + sum(facts.issues[cause].records for cause in causes)
    notices = tuple(map(console.safe, preview.notices(corpus, config)))
    return replace(_of_rows(corpus, corpus.rows, held_out), left_out=left_out, notices=notices)


def _of_rows(corpus: Corpus, rows: Windows | PackedChats, held_out: bool) -> SourceOutcome:
    name = console.safe(corpus.source.name)
    if isinstance(rows, Windows):
        return SourceOutcome(name, held_out, tokens=rows.end - rows.first)
    facts = rows.facts
    return SourceOutcome(
        name,
        held_out,
        tokens=facts.document_tokens,
        trained_tokens=facts.trained,
        examples=facts.chats,
        truncated=facts.truncated,
        dropped=facts.dropped,
    )
