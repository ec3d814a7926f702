import shlex
from itertools import groupby
from types import SimpleNamespace

import pytest

from tests.data.samples import jsonl
from trainer.config.compose import compose
from trainer.data.prepare import open_data

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content | trim }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)
SHORT = {"<|im_start|>user:": "U:", "<|im_start|>assistant:": "A:", "<|im_start|>system:": "S:"}
SHORT |= {"<|im_end|>": "■", "\n": ""}


@pytest.fixture
def job(tmp_path, small):
    """Opens a file or a list of records, with further overrides as they are typed."""
    (tmp_path / "chatml.jinja").write_text(CHATML)

    def config(records, loss, typed=""):
        file = jsonl(tmp_path / "a.jsonl", records) if isinstance(records, list) else records
        tokenizer = f"data.tokenizer={small.folder} data.chat_template={tmp_path}/chatml.jinja"
        own = "loss._target_=mine.loss" if loss == "custom" else ""
        words = f"data.path={file} loss={loss} {own} data.shuffle=false {tokenizer} {typed}"
        return compose(shlex.split(words))

    def examples(*arguments):
        return examples_of(open_data(config(*arguments), None)[0])

    def marked(document):
        """The trained tokens stand in brackets."""
        text = ""
        for is_trained, run in groupby(zip(*document, strict=True), key=lambda token: token[1]):
            said = small.decode([int(token) for token, _ in run])
            text += f"[{said}]" if is_trained else said
        for long, short in SHORT.items():
            text = text.replace(long, short)
        return text

    def shown(*arguments):
        return [[*map(marked, example.documents())] for example in examples(*arguments)]

    return SimpleNamespace(config=config, examples=examples, shown=shown)


def examples_of(data):
    return [one for sequence in data.read_examples(0, data.epoch_length) for one in sequence]


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}
