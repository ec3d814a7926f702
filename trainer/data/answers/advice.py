"""The ways out for a record that is not the pair or the rollout that the loss needs."""

import re
from typing import Any

from trainer.config.schema import DataConfig
from trainer.data.answers.assembly import unit_of
from trainer.data.answers.record import PROMPTS
from trainer.data.records import columns, flags
from trainer.data.records.fields import CHAT_FIELDS, BadRecord, plain
from trainer.data.records.layouts import ANSWERS, COMPLETIONS, pair_fields, read_record
from trainer.data.records.ledger import Ledger
from trainer.data.records.messages import filled_fields
from trainer.data.records.pretokenized import IDS, is_list

_FITS = {
    "pair": "It is a preference pair, for loss=dpo, loss=simpo or loss=reward.",
    "group": "It holds rollouts with rewards, for loss=grpo.",
    None: "As it stands, it is a text or a chat, for loss=cross_entropy.",
}
_NEEDS = {
    "pair": "A pair has 'chosen' and 'rejected', with a 'prompt' or each with its own copy of it.",
    "group": "A rollout has a 'reward', and a 'prompt' with a 'completion' or 'input_ids' with a "
    "'completion_mask'. Sample them with an inference server first.",
}
_LIKELY = {
    "rejected": re.compile("reject|(non|not|dis|un)_?prefer|los(er|ing)|bad|worse|negative"),
    "chosen": re.compile("chosen|prefer|accept|win|good|be(tter|st)|positive"),
    "reward": re.compile("reward|score|return|correct|grade"),
    "completion": re.compile(f"{columns.LIKELY_ANSWERS.pattern}|generation|rollout|sample"),
    "prompt": columns.LIKELY_QUESTIONS,
}
_ABOUT_AN_ANSWER = re.compile("score|rating|reward|model|(_|^)(ids?|mask)$")


def ways_out(record: dict[str, Any], data: DataConfig, wanted: str) -> list[str]:
    """`wanted` is the loss's kind of example."""
    fields = filled_fields(record)
    unit = unit_of(fields)
    if unit and wanted not in (unit, "any"):
        return [_FITS[unit]]
    unit = unit or ("pair" if wanted == "pair" else "group")
    ways = [_NEEDS[unit]]
    if entries := _guessed(record, fields, unit):
        override = columns.override((data.fields or {}) | entries, data)
        ways.append(f"If these are its columns, add: {override}")
    if unit == "pair" and pair_fields(fields):
        override = columns.override((data.fields or {}) | {"prompt": None}, data)
        ways.append(f"If both answers hold their prompt, or have none, add: {override}")
    elif _is_supervised(record, data):
        ways.append(_FITS[None])
    return ways


def _guessed(record: dict[str, Any], fields: dict[str, Any], unit: str) -> dict[str, str | None]:
    """Return a likely column for each role that the record lacks. A prompt may stay without."""
    usual = {
        "rejected": ("rejected", "non_preferred_output"),
        "chosen": ("chosen", "preferred_output"),
        "reward": flags.REWARDS,
        "completion": (COMPLETIONS, *ANSWERS, *CHAT_FIELDS, IDS),
        "prompt": (*PROMPTS, *CHAT_FIELDS, IDS),
    }
    roles = ("rejected", "chosen") if unit == "pair" else ("reward", "completion")
    known = {name for role in (*roles, "prompt") for name in usual[role]}
    free = [name for name in record if plain(name) not in known and columns.can_be_typed(name)]
    entries: dict[str, str | None] = {}
    for role in (*roles, "prompt"):
        if not fields.keys().isdisjoint(usual[role]):
            continue
        fitting = [n for n in free if role == "reward" or not _ABOUT_AN_ANSWER.search(plain(n))]
        likely = [name for name in fitting if _LIKELY[role].search(plain(name))]
        if role == "prompt":
            likely += [name for name in fitting if isinstance(record[name], str)]
        if likely:
            free.remove(likely[0])
            has_lists = role == "completion" and _has_list_of_rewards(record, entries)
            entries[COMPLETIONS if has_lists else role] = likely[0]
        elif role != "prompt":
            return {}
    return dict(reversed(entries.items()))


def _has_list_of_rewards(record: dict[str, Any], entries: dict[str, str | None]) -> bool:
    names = [n for n in record if n == entries.get("reward") or plain(n) in flags.REWARDS]
    return any(is_list(record[name]) for name in names)


def _is_supervised(record: dict[str, Any], data: DataConfig) -> bool:
    try:
        read_record(record, data, False, Ledger())
    except BadRecord:
        return False
    return True
