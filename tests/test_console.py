"""No secret and no escape code reaches any output."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.launch.jobs import STAGEWISE, Job
from trainer import console
from trainer.cli import main
from trainer.config import stored
from trainer.config.compose import compose
from trainer.console import redaction
from trainer.errors import InputError

CARELESS = """
import sys, torch

class Table(torch.nn.Embedding):
    def forward(self, tokens, batch):
        return super().forward(tokens)

class Head(torch.nn.Linear):
    def forward(self, hidden, batch):
        self.calls = getattr(self, "calls", 0) + (not hidden.is_meta)
        if self.calls > 1:
            print("logging in with", self.password)
            print("refused", self.password, file=sys.stderr)
            raise PermissionError(f"the server refused {self.password} \\x1b[2J")
        return super().forward(hidden).square().sum()

def build(password, early=False, **others):
    if early:
        raise PermissionError(f"cannot log in with {password} or {list(others.values())}")
    head = Head(4, 4)
    head.password = password
    return [Table(300, 4), head]
"""


@pytest.fixture(autouse=True)
def _fresh(tmp_path, monkeypatch):
    monkeypatch.setattr(redaction, "_learned", set())
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "careless.py").write_text(CARELESS)


def files_that_hold(text, folder):
    files = [file for file in Path(folder).rglob("*") if file.is_file()]
    assert files
    return [file for file in files if text.encode() in file.read_bytes()]


@pytest.mark.parametrize(
    "text",
    [
        "export OPENAI_KEY={}",
        "export DB_PASS='{} and more'",
        "curl -H 'Authorization: Bearer {}' localhost",
        'curl -H "X-Api-Key: {}" localhost',
        "curl -H 'Authorization: Basic {}' -u me:{} localhost",
        "fetch --password {}",
        "model.args.token='{} a','{} b'",
        "model.args={{width:8,db_password:{}}}",
        "KeyError in {{'client_secret': '{}'}}",
        "postgres://me:{}@localhost/data?access_token={}&x=1",
    ],
)
def test_a_secret_is_recognised_by_its_name(text):
    cleaned = redaction.redacted(text.format("Xy7zzy", "Xy7zzy"))
    assert "Xy7zzy" not in cleaned
    assert redaction.REDACTED in cleaned
    assert redaction.redacted(cleaned) == cleaned


@pytest.mark.parametrize(
    "text",
    [
        'export HF_TOKEN=$(cat ~/.token) OPENAI_KEY="${KEY}"',
        "run.dir=out/token=5 eos_token=</s> image_token=32000 text_key=body tokens=12",
        "an unexpected token: comma, and the bearer of this",
    ],
)
def test_other_text_stays(text):
    assert redaction.redacted(text) == text


def test_numbers_and_nested_values_are_not_stored():
    args = "{password:4821,auth:{user:ann,pin:77},start_token:5,sort_key:length,use_auth:true}"
    kept = stored.to_dict(compose(["model._target_=a.b", f"model.args={args}"]))["model"]["args"]
    assert kept == {
        "password": "<redacted>",
        "auth": {"user": "ann", "pin": "<redacted>"},
        "start_token": 5,
        "sort_key": "length",
        "use_auth": True,
    }
    assert console.safe("4821 is wrong; loss 0.4821, step 48210") == (
        "<redacted> is wrong; loss 0.4821, step 48210"
    )


def test_numbers_and_names_that_only_resemble_secrets_are_stored():
    args = (
        "{skip_token:-100,drop_per_token:0.5,weights_key:a/layer_12/kernel,db_key:3f9a0c77e1b2d4a6}"
    )
    config = compose(["model._target_=a.b", f"model.args={args}"])
    assert stored.to_dict(config)["model"]["args"] == config.model.args | {"db_key": "<redacted>"}


def test_json_stays_valid_where_a_figure_equals_a_secret(monkeypatch, capsys):
    for name in ("stdout", "stderr", "excepthook"):  # so that they are restored
        monkeypatch.setattr(sys, name, getattr(sys, name))
    console.guard_streams()
    redaction.learn({"password": 4096, "secret": "tokens"})
    console.say_json({"tokens": [4096, -4096, 1.5], "cause": "4096 is the wrong password"})
    print("my model prints 4096")
    shown, end = json.JSONDecoder().raw_decode(out := capsys.readouterr().out)
    assert shown == {"tokens": [4096, -4096, 1.5], "cause": "<redacted> is the wrong password"}
    assert out[end:].strip() == "my model prints <redacted>"


def test_a_password_that_is_a_common_word_does_not_spoil_the_stored_paths():
    config = compose(["model._target_=a.b", "model.args.password=training", "data.path=training"])
    assert stored.loads(stored.dump(config)).data.path == "training"


def test_a_secret_is_removed_in_its_quoted_form_and_from_the_environment(monkeypatch):
    monkeypatch.setenv("MISTRAL_KEY", "from-the-environment")
    redaction.learn({"password": "back\\slash"})
    error = InputError(repr(ValueError("back\\slash, from-the-environment")))
    assert str(error) == "ValueError('<redacted>, <redacted>')"


def test_a_sweep_whose_builder_raises_keeps_no_secret(capfd):
    job = ["model._target_=careless.build", "model.args={early:true,OPENAI_KEY:Xy7zzy}"]
    assert main(["-m", *job, "model.args.password=73519046,73519047", "run.dir=sweep"]) == 2
    shown = "".join(capfd.readouterr())
    assert "cannot log in with <redacted>" in shown
    assert files_that_hold("cannot log in", "sweep")
    for secret in ("7351904", "Xy7zzy"):
        assert secret not in shown
        assert files_that_hold(secret, "sweep") == []


def test_a_rank_that_prints_and_raises_a_secret_leaves_it_nowhere(tmp_path):
    model = ["model._target_=careless.build", "model.args.password=73519046", "mesh=single"]
    small = ["hardware=cpu", "partition=analytic", "schedule.microbatches=1", "data.seq_len=8"]
    job = Job([*STAGEWISE, *model, *small, "wandb.mode=offline", "run.dir=r\x1b[31m"], tmp_path)
    try:
        shown = job.finish(1)
    finally:
        job.kill()
    assert "the server refused <redacted>" in shown
    assert "73519046" not in shown
    assert "\x1b" not in shown
    assert "logging in with <redacted>" in Path("r\x1b[31m/logs/rank-0.log").read_text()
    assert files_that_hold("73519046", "r\x1b[31m") == []


@pytest.mark.parametrize("code", ["\x1b]0;title\x07", "\x9b2J", "\r", "\u202e"])
def test_escape_codes_do_not_reach_the_terminal(code, capsys):
    console.say(f"été{code}")
    console.tell(f"été{code}")
    assert main(["report", f"été{code}"]) == 2
    shown = "".join(capsys.readouterr())
    assert shown.count("été?") == 3
    assert shown.replace("\n", "").isprintable()


def test_a_rank_goes_on_when_the_reader_of_its_terminal_has_gone(monkeypatch, capsys):
    reading, writing = os.pipe()
    os.close(reading)
    monkeypatch.setattr(console, "_terminal", None)  # restored after the test
    with open(writing, "w") as terminal:
        console.attach(terminal)
        console.say("step 1")
    assert capsys.readouterr().out == "step 1\n"
