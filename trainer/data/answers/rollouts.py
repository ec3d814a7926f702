"""Reads a record with one rollout, or with the lists of a whole group."""

from typing import Any

from trainer.data.answers.answer import Answer, Answers, Reply, essentials
from trainer.data.answers.record import (
    Record,
    Said,
    answer_start,
    as_turns,
    is_assistant,
    up_to_last_answer,
)
from trainer.data.records import flags, numbers, pretokenized
from trainer.data.records.demand import REWARD
from trainer.data.records.fields import (
    CHAT_FIELDS,
    BadRecord,
    Chat,
    Completion,
    Message,
    MissingField,
    brief,
    parsed,
    plain,
    with_plain_names,
)
from trainer.data.records.layouts import ANSWERS, COMPLETIONS, ROLLOUT_ROLES, may_hold_ids
from trainer.data.records.ledger import Issue, counted
from trainer.data.records.pretokenized import IDS, Tokens, is_list
from trainer.losses.loss import ADVANTAGE, SAMPLER_LOGPROBS

GROUP_LIMIT = 4096  # rollouts
_SCORES = {REWARD: ROLLOUT_ROLES["rewards"], ADVANTAGE: ROLLOUT_ROLES[ADVANTAGE]}
_OF_A_ROLLOUT = (*flags.REWARDS, SAMPLER_LOGPROBS, *ROLLOUT_ROLES["finish_reason"])
_CUT_OFF = ("length", "max_tokens", "max_output_tokens", "stop_sequence", "abort", "content_filter")


def holds_rollouts(fields: dict[str, Any], columns: tuple[str, ...] = ()) -> bool:
    """A reward that `columns` names is only a column of its record, unless that has a group."""
    if COMPLETIONS in fields:
        return True
    scores = fields.keys() & flags.REWARDS
    if not (scores and fields.keys() & {*ANSWERS, *CHAT_FIELDS, IDS}):
        return False
    is_grouped = fields.keys() & ROLLOUT_ROLES["group"] or ADVANTAGE in set(columns) - scores
    return bool(is_grouped) or scores.isdisjoint(map(plain, columns))


def check_group_size(size: int) -> None:
    if size > GROUP_LIMIT:
        raise BadRecord(
            f"the group has more than the limit of {GROUP_LIMIT:,} rollouts. Divide it with the "
            "field 'group'."
        )


def read_rollouts(record: Record, needs_rewards: bool) -> Answers | None:
    """Return None for a record that is marked as not to be learned."""
    given = record.given
    is_listed = COMPLETIONS in record.fields
    if needs_rewards and not is_listed and given.keys().isdisjoint(flags.REWARDS):
        raise MissingField("no field 'reward' or 'advantage', and no 'completions' with 'rewards'")
    # A `label` beside a rollout is the solution that its reward was checked against.
    if not record.is_learned(ignored=flags.VERDICTS):
        return None
    if is_listed:
        return Answers("group", _listed(record, needs_rewards))
    content, own = _single(record)
    rollout = _rollout(record, content, given | own, needs_rewards)
    names = (record.fields.get(name, "") for name in ROLLOUT_ROLES["group"])
    group = next((str(name).strip() for name in names if name != ""), None)
    return Answers("group", [rollout], False, group)


def _listed(record: Record, needs_rewards: bool) -> list[Answer]:
    completions = numbers.listed(record.fields[COMPLETIONS], COMPLETIONS)
    check_group_size(len(completions))
    question = _question(record)
    prompt = record.prompt(question)
    spread = {
        name: _spread(record.given[name], name, len(completions))
        for name in (*_OF_A_ROLLOUT, *record.columns, *map(plain, record.columns))
        if name in record.given
    }
    rollouts = []
    for n, completion in enumerate(completions):
        which = f"in completion {n + 1}, "
        try:
            said, own = _unwrapped(record, completion, COMPLETIONS, is_cell=False)
            own = record.given | {name: values[n] for name, values in spread.items()} | own
            rollout = _rollout(record, _after(record, question, prompt, said), own, needs_rewards)
        except MissingField:
            raise
        except BadRecord as error:
            raise BadRecord(f"{which}{error}") from None
        origin = record.origin._replace(lead=record.origin.lead + which)
        rollouts.append(rollout._replace(origin=origin))
    return rollouts


def _spread(value: Any, name: str, count: int) -> list[Any]:
    """Return a field's value for each completion. Only a reward cannot be one for them all."""
    if value in (None, "") or not (is_list(value) or name in flags.REWARDS):
        return [value] * count
    if len(values := numbers.listed(value, name)) != count:
        raise BadRecord(
            f"the field {name!r} has {counted(len(values), 'value')} for "
            f"{counted(count, 'completion')}. Write one for each."
        )
    return values


def _single(record: Record) -> tuple[Completion | Reply | Tokens, dict[str, Any]]:
    """Return the rollout of a record that has one, and the fields that came with its answer."""
    fields = record.fields
    has_ids = fields.get(IDS, "") != "" and may_hold_ids(record.data)
    if has_ids and pretokenized.has_targets(fields):
        return _tokens(fields), {}
    name = next((name for name in ANSWERS if name in fields), None)
    chat = record.conversation
    if chat and (name is None or is_assistant(chat[-1])):
        given = record.said(fields.get("prompt", ""), "prompt")
        return _within(record, chat, given), {}
    name = name or next((name for name in ANSWERS if name in record.given), None)
    if name is None and has_ids:
        raise BadRecord(
            f"the record does not say which of its {IDS!r} were sampled. Add a 'completion_mask', "
            "with 1 for each of those and 0 for the others."
        )
    if name is None:
        raise MissingField(f"no field 'completion', 'completions', 'messages' or {IDS!r}")
    said, own = _unwrapped(record, fields.get(name), name, is_cell=True)
    question = _question(record)
    return _after(record, question, record.prompt(question), said), own


def _tokens(fields: dict[str, Any]) -> Tokens:
    documents = pretokenized.documents(fields)
    if len(documents) != 1:
        raise BadRecord(
            f"the record's {IDS!r} hold {counted(len(documents), 'document')}, but a rollout is "
            "one. Write a record for each."
        )
    return documents[0]


def _question(record: Record) -> Said:
    if (question := record.question()) is None and not record.has_no_prompt:
        raise MissingField("no field 'prompt'")
    return question or ""


def _unwrapped(record: Record, value: Any, name: str, is_cell: bool) -> tuple[Said, dict[str, Any]]:
    """An answer may come as a server's choice, which has its own `finish_reason` and the like."""
    if value is None or (isinstance(value, str) and not is_cell):
        return value or "", {}
    if not isinstance(value, dict):
        return record.said(value, name), {}
    fields = with_plain_names(value)
    own = {key: fields.pop(key) for key in _OF_A_ROLLOUT if fields.get(key) is not None}
    if fields.keys().isdisjoint(("message", "role", "from")) and "text" in fields:
        return record.said(fields["text"] or "", name), own
    message = fields.get("message") or ({} if "from" in fields else {"role": "assistant"}) | fields
    return record.said([message], name), own


def _after(record: Record, question: Said, prompt: str | Chat, said: Said) -> Completion | Reply:
    if isinstance(prompt, str) and isinstance(said, str):
        return Completion(prompt, said)
    turns = as_turns(said or "", "assistant")
    asked = as_turns(question, "user")
    if not is_assistant(turns[0]):
        return _within(record, record.whole_chat(asked, turns), question)
    return Reply(
        record.chat(asked) if isinstance(prompt, str) else prompt, up_to_last_answer(turns)
    )


def _within(record: Record, chat: list[Message], prompt: Said) -> Reply:
    """The answer follows the record's prompt if the chat has that, and else its last question."""
    messages = up_to_last_answer(chat)
    if not messages:
        raise BadRecord("the rollout has no turn of the assistant. Mend or remove the record.")
    asked = essentials(as_turns(prompt, "user"))
    own = essentials(messages)
    for end in range(len(asked), len(own)) if prompt else ():
        if is_assistant(messages[end]) and own[end - len(asked) : end] == asked:
            return record.reply(messages, end)
    start = answer_start(messages)
    if any(is_assistant(m) and flags.is_wanted(m) is None for m in messages[:start]):
        record.ledger.count(Issue.EARLIER_TURNS)
    return record.reply(messages, start)


def _rollout(
    record: Record, content: Completion | Reply | Tokens, own: dict[str, Any], needs_rewards: bool
) -> Answer:
    if isinstance(content, Reply):
        last = content.turns[-1]
        own = own | {name: last[name] for name in last.keys() & _OF_A_ROLLOUT}
    tokens = content if isinstance(content, Tokens) else None
    values: numbers.Values = {}
    for column, names in _SCORES.items():
        if name := next((name for name in names if own.get(name) not in (None, "")), None):
            values[column] = numbers.number(own[name], name)
    if not values and (name := next((name for name in flags.REWARDS if name in own), None)):
        raise BadRecord(f"the field {name!r} is empty. Write a number, or remove the record.")
    if not values and needs_rewards:
        raise MissingField("no field 'rewards' or 'advantages'")
    if own.get(SAMPLER_LOGPROBS) not in (None, ""):
        values[SAMPLER_LOGPROBS] = _logprobs(own[SAMPLER_LOGPROBS], tokens)
    known = {*values, ADVANTAGE} if values.keys() & _SCORES else set(values)
    values |= numbers.values_of(own, [name for name in record.columns if name not in known], tokens)
    return Answer(content, values, record.origin, _is_truncated(own))


def _logprobs(value: Any, tokens: Tokens | None) -> list[float]:
    """Read a list of numbers, or what OpenAI's chat or completion endpoint returns."""
    value = parsed(value, SAMPLER_LOGPROBS)
    if isinstance(value, dict):
        value = value.get("content") or value.get("token_logprobs") or []
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = [entry.get("logprob") if isinstance(entry, dict) else entry for entry in value]
    logprobs = numbers.token_values(value, SAMPLER_LOGPROBS, tokens)
    if max(logprobs, default=0) > 1e-3:  # Rounding may leave a certain token just above 0.
        raise BadRecord(
            f"the field {SAMPLER_LOGPROBS!r} holds {brief(max(logprobs))}, but no log-probability "
            "is above 0. Write each token's natural logarithm of its probability."
        )
    return logprobs


def _is_truncated(own: dict[str, Any]) -> bool:
    for name in own.keys() & ROLLOUT_ROLES["finish_reason"]:
        reason = own[name].get("type") if isinstance(own[name], dict) else own[name]  # SGLang's
        may_be_an_id = name.startswith("stop_reason")  # of the stop token, as in vLLM
        if plain(str(reason)) in _CUT_OFF or (flags.truth(reason) and not may_be_an_id):
            return True
    return False
