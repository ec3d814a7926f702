"""The flags of `stagewise generate` as the one word that launchers hand on, and its result."""

import json
from dataclasses import asdict, dataclass, field

from trainer import console
from trainer.runs.files import Json

RESULT_FILE = "generate.json"  # among the command's logs, and never in the run
DEFAULT_MAX_TOKENS = 256
DEFAULT_SAMPLES = 8
_PREFIX = "generate:"


@dataclass(frozen=True)
class GenerateTask:
    prompts: list[str] = field(default_factory=list)  # without any, held-out ones are taken
    max_tokens: int | None = None
    temperature: float = 0.0
    as_json: bool = False

    def __str__(self) -> str:
        return _PREFIX + json.dumps(asdict(self))

    @classmethod
    def parse(cls, task: str) -> "GenerateTask | None":
        """Returns None for the task of another command."""
        return cls(**json.loads(task.removeprefix(_PREFIX))) if task.startswith(_PREFIX) else None


def show_samples(result: Json, as_json: bool) -> None:
    if as_json:
        console.say_json(result)
        return
    for notice in result.get("notices", ()):
        console.say(notice)
    console.say(f"The answers of {result['checkpoint']}:")
    for sample in result["samples"]:
        is_cut = sample["finish_reason"] == "length"
        answer = f"answer (cut off after {len(sample['tokens']):,} tokens)" if is_cut else "answer"
        parts = {"prompt": sample["prompt"], answer: sample["text"]}
        if "expected" in sample:
            parts["expected"] = sample["expected"]
        console.say("")
        for title, text in parts.items():  # indented, so that no text can pass for a title
            console.say("\n    ".join([f"{title}:", *text.replace("\r\n", "\n").split("\n")]))
