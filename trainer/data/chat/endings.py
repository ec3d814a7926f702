"""Finds the tokens with which a model ends its turn under a chat template."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from trainer.data.chat.template import (
    BLANK_ANSWER,
    BLANK_QUESTION,
    HOLE,
    QUESTION,
    ChatTemplate,
    made_up_calls,
)
from trainer.data.chat.text import common_prefix
from trainer.data.tokenizer import Tokenizer


class Ending(NamedTuple):
    written: str  # what the template writes at the end of a chat's last turn
    generated: str  # what the model writes there instead, up to and including the stop token
    stop: str  # empty if the tokenizer has no token for it


class Endings:
    """How an answer and a tool call end.

    The stop token is the one that closes the turn. If the template writes none, it is the one
    that opens the next message, and otherwise the tokenizer's end token.
    """

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self._template = template
        self._end_token = tokenizer.named_tokens.get("eos_token", "")
        self._added = _any_of(tokenizer.added_tokens.values())
        self.special = _any_of(tokenizer.specials)
        self.leading_special = re.compile(rf"\s*({self.special.pattern})")
        _, is_probed, last = template.probe(QUESTION, BLANK_ANSWER).partition(HOLE)
        own = self._own_ending(last)
        written = own or self._next_role(last, self._before_question())
        self.answer = written or Ending(last, last + self._end_token, self._end_token)
        self.call = self._call_ending(last, has_own_stop=own is not None) or self.answer
        self.stops = [stop for stop in dict.fromkeys((self.answer.stop, self.call.stop)) if stop]
        self.written_stops = self.stops if written else self.stops[1:]
        # Of a template that refuses every made-up chat, nothing is known.
        self._closers = tuple(self.stops if is_probed else tokenizer.specials)
        self._is_probed = bool(is_probed)

    def closed(self, said: str, has_calls: bool) -> str:
        """Return what the model generates for a turn that the template writes as `said`."""
        endings = (self.call, self.answer) if has_calls else (self.answer,)
        for written, generated, _ in endings if self._is_probed else ():
            if said.endswith(written):
                return said.removesuffix(written) + generated
        return said.rstrip() if said.rstrip().endswith(self._closers) else said + self.answer.stop

    def _before_question(self) -> str:
        """Return what stands between an answer and the next question."""
        pieces = self._template.probe(QUESTION, BLANK_ANSWER, BLANK_QUESTION, prompt=True)
        return "".join(pieces.split(HOLE)[1:2])

    def _own_ending(self, last: str) -> Ending | None:
        tokens = [*self.special.finditer(last)] or [*self._added.finditer(last)]
        if not tokens:
            return None
        # What only the last turn has after its first token closes the chat, and not the turn.
        stop = tokens[-1] if self._before_question().startswith(last) else tokens[0]
        stop = next(token for token in tokens if token is stop or token[0] == self._end_token)
        return Ending(last, last[: stop.end()], stop[0])

    def _next_role(self, last: str, following: str) -> Ending | None:
        stop = self.leading_special.match(following, common_prefix(last, following))
        return Ending(last, following[: stop.end()], stop[1]) if stop else None

    def _call_ending(self, last: str, has_own_stop: bool) -> Ending | None:
        probe = self._template.probe
        # A token that closes each of two calls does not end the turn.
        calls = made_up_calls(2) if probe(QUESTION, made_up_calls(2)) else made_up_calls(1)
        text = probe(QUESTION, calls)
        if not text or (has_own_stop and text.endswith(last)):
            return None
        said = text[common_prefix(text, self._template.prompt_before(calls, {})) :]
        tokens = self.special.findall(said)
        if tokens and said.rstrip().endswith(tokens[-1]) and tokens.count(tokens[-1]) == 1:
            return Ending(said[said.rindex(tokens[-1]) :], tokens[-1], tokens[-1])
        results = [
            {"role": "tool", "name": "f", "tool_call_id": call["id"], "content": "?"}
            for call in calls["tool_calls"]
        ]
        answered = probe(QUESTION, calls, *results, prompt=True)
        body = text.removesuffix(last)
        if has_own_stop or not answered.startswith(body):
            return None
        return self._next_role(last, answered[len(body) :])


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(filter(str.strip, tokens), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
