"""Turns the answers of a source's records into pairs and groups that are ready to tokenize."""

from collections.abc import Iterator
from typing import Any

from trainer.data.answers.answer import Answer, Answers, Unit
from trainer.data.answers.encoding import Drafts
from trainer.data.answers.groups import NamedGroups, Neighbours, with_advantages
from trainer.data.answers.record import PROMPTS
from trainer.data.answers.rendering import Renderer
from trainer.data.answers.rollouts import holds_rollouts
from trainer.data.chat.text import CHARACTER_LIMIT
from trainer.data.records.demand import Demand
from trainer.data.records.fields import plain
from trainer.data.records.layouts import ROLLOUT_ROLES, pair_fields
from trainer.data.records.ledger import LEFT_OUT, Issue, Ledger
from trainer.errors import InputError
from trainer.losses.loss import ADVANTAGE

_OF_ROLLOUTS = [name for names in ROLLOUT_ROLES.values() for name in names]


def unit_of(fields: dict[str, Any], columns: tuple[str, ...] = ()) -> Unit | None:
    """Say what a record's filled fields hold. None stands for a text or a chat."""
    if pair_fields(fields):
        return "pair"
    return "group" if holds_rollouts(fields, columns) else None


def further_fields(demand: Demand) -> frozenset[str]:
    """Return the fields that are read beside those of texts and chats."""
    if demand.example == "documents":
        return frozenset()
    return frozenset((*PROMPTS, *_OF_ROLLOUTS, *map(plain, demand.columns)))


class Assembly:
    def __init__(self, renderer: Renderer, demand: Demand, ledger: Ledger) -> None:
        self._renderer = renderer
        self._needs_advantages = demand.example == "group"
        self._ledger = ledger
        self._neighbours = Neighbours()
        self._named = NamedGroups(ledger)
        self._strays = 0  # rollouts with only a reward, and no neighbour with their prompt
        self.examples = 0  # with those that were left out
        self.progress = 1.0  # the share of the groups that has left `finish`

    def add(self, record: Answers) -> Iterator[Drafts]:
        """Yield the examples that are complete with this record."""
        if record.is_whole:
            yield from self._of_neighbours(self._neighbours.close())
            yield from self._example(record.unit, record.answers)
        elif record.group is None:
            yield from self._of_neighbours(self._neighbours.add(record.answers[0]))
        else:
            self._named.add(record.answers[0], record.group)

    def finish(self, source: str) -> Iterator[Drafts]:
        yield from self._of_neighbours(self._neighbours.close())
        for done, group in enumerate(self._named, 1):
            self.progress = done / len(self._named)
            yield from self._example("group", group)
        if self._needs_advantages and self._strays == self.examples > 1:
            raise InputError(
                f"{source}: none of its {self._strays:,} rollouts has the same prompt as a "
                "neighbour, so each is a group of one, with an advantage of 0. Sort the records by "
                "their prompts, or give each a 'group' or an 'advantage'."
            )

    def _of_neighbours(self, group: list[Answer]) -> Iterator[Drafts]:
        if group:
            self._strays += len(group) == 1 and ADVANTAGE not in group[0].values
            yield from self._example("group", group)

    def _example(self, unit: Unit, answers: list[Answer]) -> Iterator[Drafts]:
        self.examples += 1
        if not answers:
            self._ledger.count(Issue.HALF_PAIR if unit == "pair" else Issue.EMPTY_GROUP)
            return
        origin = answers[0].origin
        if unit == "group":
            answers = with_advantages(answers)
        drafts, issues = self._renderer.render(answers, are_sampled=unit == "group")
        example = Drafts(unit, drafts, answers[0].prompt_key())
        if example.size > CHARACTER_LIMIT:
            raise origin.error(
                f"the group's rollouts, each with its prompt, pass the limit of "
                f"{CHARACTER_LIMIT:,} characters. Divide it with the field 'group'."
            )
        cause = next((issue for issue in LEFT_OUT if issue in issues), None)
        if not cause and unit == "pair" and len(drafts) < 2:
            cause = Issue.HALF_PAIR
        if cause:
            self._ledger.count(cause, origin[:2])
            return
        if self._needs_advantages and not any(answer.values[ADVANTAGE] for answer in answers):
            issues.add(Issue.LONE_ROLLOUT if len(answers) == 1 else Issue.EQUAL_REWARDS)
        for issue in [*issues, *[Issue.EMPTY_ROLLOUT] * (len(answers) - len(drafts))]:
            self._ledger.count(issue, origin[:2])
        if drafts:
            yield example
