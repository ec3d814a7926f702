import json
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import transformers
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel

from tests.engine.conftest import models  # noqa: F401
from tests.training.conftest import run  # noqa: F401
from trainer.cli import main
from trainer.config.mesh import Mesh
from trainer.errors import InputError
from trainer.runs.files import read_json
from trainer.training.generation.task import GenerateTask

SPECIALS = ["<eos>", "<user>", "<bot>", "<end>"]
TEMPLATE = (
    "{% for m in messages %}{{ '<user>' if m.role == 'user' else '<bot>' }}{{ m.content }}<end>"
    "{% endfor %}{% if add_generation_prompt %}<bot>{% endif %}"
)


def words(count, seed):
    return " ".join(f"w{n}" for n in np.random.default_rng(seed).integers(60, size=count))


def write_chats(path, pairs):
    turns = (
        [{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in pairs
    )
    Path(path).write_text("".join(json.dumps({"messages": each}) + "\n" for each in turns))


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    """The overrides for a tokenizer of 64 words, with chats to train on and to hold out."""
    folder = tmp_path_factory.mktemp("chats")
    vocabulary = {text: n for n, text in enumerate([*(f"w{n}" for n in range(60)), *SPECIALS])}
    backend = Tokenizer(WordLevel(vocabulary, "w0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(SPECIALS)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eos>", chat_template=TEMPLATE
    ).save_pretrained(folder / "tokenizer")
    write_chats(folder / "train.jsonl", [(words(5, n), words(9, 50 + n)) for n in range(16)])
    write_chats(folder / "held.jsonl", [(words(3 + n, 100 + n), words(4, n)) for n in range(5)])
    return (
        f"data.tokenizer={folder / 'tokenizer'} data.path={folder / 'train.jsonl'} "
        f"data.eval_path={folder / 'held.jsonl'} data.seq_len=32"
    )


def generate_on_rank(world, config, task):
    from trainer.training.generation.command import generate_from_checkpoint

    try:
        return generate_from_checkpoint(config, world, GenerateTask.parse(task), lambda facts: None)
    except InputError as error:
        return error


@pytest.fixture
def generate(pool):
    """Runs `stagewise generate` on the pool's ranks, and returns its JSON."""

    def command(words, prompts=()):
        def start(config, task):
            status = pool(Mesh.of(config.mesh).size).run(generate_on_rank, config, task)[0]
            if isinstance(status, InputError):
                raise status
            results.append(read_json(Path(config.run.dir, "generate.json")))
            return status

        results = []
        with patch("trainer.launch.start.start", start):
            assert main(["generate", *words.split(), *(f"--prompt={p}" for p in prompts)]) == 0
        return results[0]

    return command
