"""Prepares chats with each published template in the installed `trl`, and judges every turn.

The judge knows nothing of how turns are found. It asks `transformers` for each generation prompt's
tokens, and reads what is trained after them. Each template gets a byte tokenizer with its special
tokens.

python -m benchmarks.data.templates [--growth] [--joined] [--show] [TEMPLATE ...]
"""

import argparse
import importlib.util
import json
import os
import re
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import datetime
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import tokenizers
from transformers import PreTrainedTokenizerFast

from trainer.config.schema import Config, DataConfig
from trainer.data.chat.encoding import encode_chats
from trainer.data.chat.form import ChatForm
from trainer.data.chat.targets import render_joined, render_turns
from trainer.data.chat.text import RenderedChat
from trainer.data.chat.turn_ends import stop_tokens
from trainer.data.documents import Document
from trainer.data.records.fields import BadRecord, Chat
from trainer.data.tokenizer import load_tokenizer

Message = dict[str, Any]

BAR = "|\N{FULLWIDTH VERTICAL LINE}"
SPECIAL = re.compile(
    rf"<[{BAR}][^<>\s'{{]+>|<[\w]+\|>|<(?:start|end)_of_\w+>|\[/?(?:INST|TOOL_\w+|THINK)\]"
)
THOUGHTS = {"<think>": "</think>", "<|channel>": "<channel|>", "[THINK]": "[/THINK]"}
PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "A port."}}}
TIDE = {"name": "tide", "description": "Its height.", "parameters": PORT | {"required": ["port"]}}
TOOLS = [{"type": "function", "function": TIDE}]
TODAY = datetime(2024, 7, 26)  # as the manual says
PLAIN = ("one turn", "several turns", "a system prompt")


def chat(rounds: int, reasons: bool = False, calls: int = 0) -> list[Message]:
    """Each text is unique in its chat. A round is a question, its tool calls and their answer."""
    messages: list[Message] = []
    for n in range(rounds):
        messages.append({"role": "user", "content": f"Question {n}?"})
        for k in range(n * calls, (n + 1) * calls):
            function = {"name": "tide", "arguments": {"port": f"Port{k}x"}}
            call = {"id": f"call{k:05}", "type": "function", "function": function}
            messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
            result = {"role": "tool", "name": "tide", "content": f"Result {k}."}
            messages.append(result | {"tool_call_id": call["id"]})
        messages.append({"role": "assistant", "content": f"Answer {n}."})
    return [
        m | {"reasoning_content": f"Thought {n}."} if reasons and m["role"] == "assistant" else m
        for n, m in enumerate(messages)
    ]


CHATS = {
    "one turn": chat(1),
    "several turns": chat(7),
    "a system prompt": [{"role": "system", "content": "Be brief."}, *chat(3)],
    "reasoning": chat(7, reasons=True),
    "a tool call": chat(1, calls=1),
    "tool calls": chat(2, calls=3),
    "tool calls with reasoning": chat(2, reasons=True, calls=3),
}


class Model:
    """A template with its tokenizer, as Stagewise reads them and as `transformers` does."""

    def __init__(self, source: str, folder: Path) -> None:
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        vocabulary = {byte: n for n, byte in enumerate(alphabet)}
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        roles = [f"<|{role}|>" for role in ("system", "user", "assistant")]
        backend.add_special_tokens(sorted({"<s>", "</s>", *roles, *SPECIAL.findall(source)}))
        self.library: Any = PreTrainedTokenizerFast(
            tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=source
        )
        self.library.save_pretrained(folder)
        self.tokenizer = load_tokenizer(Config(data=DataConfig(tokenizer=str(folder))))
        self.form = ChatForm(source, self.tokenizer)
        self.stops = [
            self.tokenizer.eos_id,
            *stop_tokens(self.tokenizer, {"default": source}, None),
        ]

    def documents(self, messages: list[Message], joined: bool) -> tuple[list[Document], list[str]]:
        render = render_joined if joined else render_turns
        texts, issues = render(self.form, Chat(messages, tools_of(messages)))
        documents = encode_chats([RenderedChat(texts)], self.tokenizer, None)[0] if texts else []
        return documents, sorted({issue.name.lower() for issue in issues})

    def prompts(self, messages: list[Message], turn: int, thinks: bool) -> Iterator[list[int]]:
        """Yield the generation prompt's tokens, for each form in which a server gives messages."""
        for form in product((False, True), repeat=3):
            try:
                yield self.library.apply_chat_template(
                    [as_served(message, *form) for message in messages[:turn]],
                    tools=tools_of(messages),
                    add_generation_prompt=True,
                    return_dict=False,
                    enable_thinking=thinks,
                    thinking=thinks,
                )
            except Exception:  # A template refuses a form in any way.
                continue


def tools_of(messages: list[Message]) -> Any:
    return TOOLS if any("tool_calls" in message for message in messages) else None


def as_served(message: Message, as_parts: bool, as_null: bool, as_json: bool) -> Message:
    served = dict(message)
    if "reasoning_content" in message:
        served |= dict.fromkeys(("reasoning", "thinking"), message["reasoning_content"])
    if as_parts:
        served["content"] = [{"type": "text", "text": message["content"]}]
    if as_null and "tool_calls" in message:
        served["content"] = None
    if as_json and "tool_calls" in message:
        (call,) = message["tool_calls"]
        function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}
        served["tool_calls"] = [call | {"function": function}]
    return served


def text_of(message: Message) -> str:
    calls = message.get("tool_calls")
    return str(calls[0]["function"]["arguments"]["port"] if calls else message["content"])


def runs_of(documents: list[Document]) -> list[tuple[list[int], list[int]]]:
    """Return each unbroken run of trained tokens, after the tokens before it."""
    runs = []
    for tokens, trained in documents:
        edges = np.flatnonzero(np.diff(trained, prepend=False, append=False))
        runs += [(tokens[:a].tolist(), tokens[a:b].tolist()) for a, b in edges.reshape(-1, 2)]
    return runs


def faults(
    model: Model, messages: list[Message], documents: list[Document], reasons: bool
) -> Iterator[str]:
    decode = model.library.decode
    turns = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
    runs = runs_of(documents)
    if len(runs) != len(turns):
        yield f"{len(runs)} trained runs for {len(turns)} turns"
        return
    for turn, (before, run) in zip(turns, runs, strict=True):
        said = decode(run)
        thought = messages[turn].get("reasoning_content", "") if reasons else ""
        if before not in model.prompts(messages, turn, bool(thought)):
            yield "a turn does not follow its generation prompt"
        if not all(text_of(m) in decode(before) for m in messages[:turn] if m["role"] != "system"):
            yield "a prompt lacks an earlier message"
        if [n for n, m in enumerate(messages) if text_of(m) in said] != [turn]:
            yield "a turn lacks its text, or holds another's"
        if thought and (
            said.count(thought) != 1 or text_of(messages[turn]) in said.split(thought)[0]
        ):
            yield "a turn does not start with its reasoning"
        if [token in model.stops for token in run] != [False] * (len(run) - 1) + [True]:
            yield "a turn does not end at its first stop token"
        own = decode(before).rpartition(text_of(messages[turn - 1]))[2] + said
        for opener, closer in THOUGHTS.items():
            head = own.partition(text_of(messages[turn]))[0]
            is_left_open = opener in head and closer not in head.partition(opener)[2]
            if is_left_open or own.count(opener) > 1 or own.count(closer) > 1:
                yield "a thought is not closed once before the answer"


def verdict(model: Model, messages: list[Message], joined: bool, show: bool) -> str:
    try:
        documents, issues = model.documents(messages, joined)
    except BadRecord as error:
        return f"refused: {str(error).partition('. ')[0]}"
    for before, run in runs_of(documents) if show else ():
        print(f"  {model.library.decode(before)[-70:]!r} ⟦{model.library.decode(run)!r}⟧")
    if not documents:
        return f"refused: the template leaves out {', '.join(issues)}"
    if joined:
        ends = [run[-1] in model.stops for _, run in runs_of(documents)]
        return "right" if ends[-1] else "WRONG: the last turn has no stop token"
    if wrong := sorted(set(faults(model, messages, documents, "reasoning" not in issues))):
        return f"WRONG: {'; '.join(wrong)}"
    return f"right, with a notice of lost {', '.join(issues)}" if issues else "right"


def growth(model: Model) -> str:
    """Return the processor time of a chat of 100 turns, and its ratio to that of 10."""

    def seconds(messages: list[Message]) -> float:
        start = time.process_time()
        model.documents(messages, joined=False)
        return time.process_time() - start

    shapes = {
        "plain": [chat(turns) for turns in (10, 100)],
        "reasoning": [chat(turns, reasons=True) for turns in (10, 100)],
        "agent": [chat(1, reasons=True, calls=turns - 1) for turns in (10, 100)],
    }
    results = []
    for name, sizes in shapes.items():
        try:
            few, many = (min(seconds(messages) for _ in range(3)) for messages in sizes)
        except BadRecord:
            continue
        results.append(f"{name} {1e3 * many:.0f} ms, {many / few:.1f} times")
    return "; ".join(results)


def published() -> dict[str, str]:
    package = importlib.util.find_spec("trl")
    assert package and package.origin, "Install trl."
    files = sorted(Path(package.origin).with_name("chat_templates").glob("*.jinja"))
    return {file.stem: file.read_text() for file in files if not file.stem.endswith("_training")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("templates", nargs="*", help="names of some of them")
    parser.add_argument("--growth", action="store_true", help="time chats of 10 and 100 turns")
    parser.add_argument("--joined", action="store_true", help="only try data.turns=joined")
    parser.add_argument("--show", action="store_true", help="print each trained turn")
    args = parser.parse_args()
    sources = published()
    names = args.templates or list(sources)
    found: dict[str, dict[str, list[str]]] = {kind: defaultdict(list) for kind in CHATS}
    clock = patch("transformers.utils.chat_template_utils.datetime", now=lambda: TODAY)
    # The library drops a content of None, by which some templates know a tool call.
    nulls = patch("transformers.tokenization_utils_base._normalize_chat_messages", list)
    with tempfile.TemporaryDirectory() as folder, clock, nulls:
        os.environ["STAGEWISE_CACHE"] = folder
        for name in names:
            model = Model(sources[name], Path(folder, name))
            if args.growth:
                print(f"{name}: {growth(model)}", flush=True)
                continue
            for kind, messages in CHATS.items():
                found[kind][verdict(model, messages, args.joined, args.show)].append(name)
    if args.growth:
        return
    trains: Counter[str] = Counter()
    for kind, verdicts in found.items():
        print(f"{kind}:")
        for said, own in sorted(verdicts.items(), key=lambda pair: -len(pair[1])):
            print(f"  {len(own):3} {said}" + (f": {' '.join(own)}" if said != "right" else ""))
            trains.update(own if kind in PLAIN and said.startswith("right") else ())
    print(f"{[*trains.values()].count(len(PLAIN))} of {len(names)} train all plain chats.")
    if any(said.startswith("WRONG") for verdicts in found.values() for said in verdicts):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
