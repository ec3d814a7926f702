"""Chats, pairs and rollouts of random words, under a template that drops earlier reasoning."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers

_SPECIAL = ["<|end|>", "<|system|>", "<|user|>", "<|assistant|>", "<think>", "</think>"]
_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>"
    "{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_CHATS = 512


class ChatShape(NamedTuple):
    """In tokens, with the template's own. Each part of a turn strays by up to a half."""

    system: int = 384
    turns: int = 5
    question: int = 24
    reasoning: int = 48
    answer: int = 16


class AnswersShape(NamedTuple):
    """Answers to one prompt, in tokens. The prompt and each answer stray by up to a half."""

    prompt: int
    answer: int
    answers: int = 2


class Words:
    """As in text, some words are frequent. The loss then falls fast, and shows a wrong update."""

    def __init__(self, vocab: int) -> None:
        self.all = np.array([f"w{n}" for n in range(vocab - len(_SPECIAL))])
        self._rng = np.random.default_rng(0)
        weights = 1 / np.arange(1, len(self.all) + 1)
        self._shares = np.cumsum(weights / weights.sum())[:-1]

    def exactly(self, tokens: int) -> str:
        """Two of the tokens are left to the template."""
        draws = self._rng.random(max(1, tokens - 2))
        return " ".join(self.all[self._shares.searchsorted(draws)])

    def about(self, tokens: int) -> str:
        return self.exactly(self._rng.integers(tokens // 2, tokens * 3 // 2 + 1))


def write_tokenizer(folder: Path, words: Words) -> None:
    ids = {token: n for n, token in enumerate([*_SPECIAL, *words.all.tolist()])}
    tokenizer = Tokenizer(models.WordLevel(ids, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(_SPECIAL)
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _SPECIAL[0]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(_TEMPLATE)


def write_chats(path: Path, words: Words, shape: ChatShape) -> None:
    system = [{"role": "system", "content": words.exactly(shape.system)}] if shape.system else []
    with path.open("w") as file:
        for _ in range(_CHATS):
            messages = list(system)
            for _ in range(shape.turns):
                messages.append({"role": "user", "content": words.about(shape.question)})
                messages.append({"role": "assistant", "content": words.about(shape.answer)})
                if shape.reasoning:
                    messages[-1]["reasoning_content"] = words.about(shape.reasoning)
            print(json.dumps({"messages": messages}), file=file)


def write_answers(path: Path, words: Words, shape: AnswersShape, count: int, pairs: bool) -> None:
    """Each record has a prompt of its own. Preferences and rewards are random."""
    rng = np.random.default_rng(0)
    with path.open("w") as file:
        for _ in range(count):
            prompt = [{"role": "user", "content": words.about(shape.prompt)}]
            texts = [words.about(shape.answer) for _ in range(shape.answers)]
            answers = [[{"role": "assistant", "content": text}] for text in texts]
            if pairs:
                fields = {"chosen": answers[0], "rejected": answers[1]}
            else:
                fields = {"completions": answers, "rewards": rng.random(len(answers)).tolist()}
            print(json.dumps({"prompt": prompt, **fields}), file=file)
