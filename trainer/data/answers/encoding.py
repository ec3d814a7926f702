"""Tokenizes the answers of pairs and groups, and checks what only their tokens show."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trainer.data.answers.answer import Unit
from trainer.data.answers.rendering import Draft
from trainer.data.chat.encoding import encode_chats, framed
from trainer.data.chat.text import RenderedChat, TextDocument
from trainer.data.documents import Document
from trainer.data.records.ledger import Issue, Ledger
from trainer.data.records.numbers import Values, check_counts
from trainer.data.records.pretokenized import Tokens
from trainer.data.tokenizer import Tokenizer
from trainer.losses.loss import SAMPLER_LOGPROBS

_NO_LABEL = 0  # stands where the scored token would have its label
_OF_IDS = {SAMPLER_LOGPROBS: "Write one for each of them, or one for each of the 'input_ids'."}
_OF_TEXT = {
    SAMPLER_LOGPROBS: "The stop token is one of them, unless the rollout's 'finish_reason' is "
    "'length'. A text may also give other tokens than were sampled: write those as 'input_ids' "
    "with a 'completion_mask'. To ignore the field, add the entry logprobs:null to data.fields."
}


class Drafts(NamedTuple):
    """A pair or a group that is ready to tokenize."""

    unit: Unit
    drafts: list[Draft]
    prompt_key: int

    @property
    def has_ids(self) -> bool:
        return isinstance(self.drafts[0].content, Tokens)

    @property
    def size(self) -> int:
        """The characters or ids of all its documents."""
        contents = (draft.content for draft in self.drafts)
        return sum(len(one.ids if isinstance(one, Tokens) else one.text) for one in contents)


def encode_answers(
    examples: Sequence[Drafts], tokenizer: Tokenizer, eos_id: int | None, is_scored: bool
) -> list[list[Document]]:
    """Return a document for each draft. An example's prompt is tokenized once."""
    chats = [
        RenderedChat([d.content for d in example.drafts if isinstance(d.content, TextDocument)])
        for example in examples
        if not example.has_ids
    ]
    encoded = (document for chat in encode_chats(chats, tokenizer, None) for document in chat)

    def document_of(draft: Draft) -> Document:
        if isinstance(draft.content, Tokens):
            assert draft.content.trained is not None
            return _up_to_last_target(Document(draft.content.ids, draft.content.trained))
        document = next(encoded)
        if draft.opens:
            document = framed(document, tokenizer.opening, eos_id if draft.closes else None)
        return _scored(document, tokenizer.pad_id) if is_scored else document

    return [[document_of(draft) for draft in example.drafts] for example in examples]


def usable(
    example: Drafts, documents: list[Document], ledger: Ledger
) -> list[tuple[Document, Values]]:
    """Return the documents that are trained on, and count the others in the ledger."""
    kept = []
    for draft, document in zip(example.drafts, documents, strict=True):
        answer = draft.answer
        if document.trained[1:].any():
            hints = _OF_IDS if example.has_ids else _OF_TEXT
            check_counts(answer.values, [document], answer.origin, hints)
            kept.append((document, answer.values))
        elif example.unit == "group":
            ledger.count(Issue.EMPTY_ROLLOUT, answer.origin[:2])
    if example.unit == "group":
        return kept
    if len(kept) == 2 and not np.array_equal(documents[0].tokens, documents[1].tokens):
        return kept
    issue = Issue.EQUAL_ANSWERS if len(kept) == 2 else Issue.HALF_PAIR
    ledger.count(issue, example.drafts[0].answer.origin[:2])
    return []


def _up_to_last_target(document: Document) -> Document:
    end = int(np.flatnonzero(document.trained).max(initial=0)) + 1
    return Document(document.tokens[:end], document.trained[:end])


def _scored(document: Document, pad_id: int | None) -> Document:
    """The one target is the node whose input is the last token that is not the pad token, which
    is where `transformers` reads a classifier's score."""
    tokens = document.tokens
    end = len(tokens) if pad_id is None else np.flatnonzero(tokens != pad_id).max(initial=-1) + 1
    trained = np.zeros(end + 1, bool)
    trained[end] = True
    return Document(np.append(tokens[:end], np.array(_NO_LABEL, tokens.dtype)), trained)
