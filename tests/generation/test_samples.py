"""`train.samples`, and which prompts and runs `stagewise generate` takes."""

import json
import shlex
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.generation.conftest import write_chats
from tests.training.runs import column, write_sequences
from tests.training.test_evaluation import state
from trainer.cli import main
from trainer.config.compose import compose
from trainer.errors import InputError
from trainer.launch.cluster import sbatch
from trainer.report.page import run_page
from trainer.runs.run import read_run
from trainer.runs.samples import read_samples, sampled_steps
from trainer.training.generation.task import GenerateTask, show_samples

MARKUP = "</pre><script>alert(1)</script>"
CONTROL = "\x1b]0;title\x07\r\x1b[2J\u202e"


def checksums(folder):
    manifest = json.loads(Path(folder, "checkpoints/step-3/manifest.json").read_text())
    return manifest["files"]


def test_a_run_with_samples_has_the_bits_of_one_without(run, chats, generate):
    job = f"{chats} mesh.pp=2 schedule=zb_v train.steps=3 train.eval_every=2 model.dropout=0.1"
    job += " train.eval_at_start=true model.init_std=0.3 partition=analytic"
    run(f"{job} train.samples=3")
    run(f"{job} run.dir=plain")
    for name in "train/loss", "train/grad_norm", "eval/loss":
        assert column(name) == column(name, "plain")
    assert checksums("run") == checksums("plain")
    assert sampled_steps(Path("run")) == [0, 2, 3] and not Path("plain/samples").exists()
    samples = read_samples(Path("run"), 3)
    assert len(samples) == 3 and samples != read_samples(Path("run"), 0)
    before = state()
    assert generate("run mesh.pp=1")["samples"] == samples
    assert state() == before


def test_markup_stays_text_and_a_resume_forgets_the_steps_that_it_takes_again(run, capsys):
    write_chats("held.jsonl", [(f"a{MARKUP}{CONTROL}", f"b{MARKUP}{CONTROL}")])
    job = "data.path=held.jsonl data.eval_path=held.jsonl data.seq_len=128 train.samples=2"
    run(f"{job} train.steps=1")
    (sample,) = read_samples(Path("run"), 1)
    assert sample["prompt"] == f"user: a{MARKUP}{CONTROL}\nassistant: "
    assert sample["expected"] == f"b{MARKUP}{CONTROL}\n"
    stored = {"format": 1, "step": 1, "samples": [sample | {"text": f"c{MARKUP}{CONTROL}"}]}
    for step in 1, 5:
        Path(f"run/samples/step-{step}.json").write_text(json.dumps(stored))
    run(f"{job} train.steps=2")
    assert sampled_steps(Path("run")) == [1, 2]
    Path("run/samples/step-0.json").touch()  # as a crash may leave it
    assert "answer after step 2" in run_page(read_run(Path("run")))
    page = Path("run/report.html").read_text()
    assert MARKUP not in page
    assert all(f"{letter}&lt;/pre&gt;&lt;script&gt;" in page for letter in "abc")

    from trainer.tracking.wandb_panels import panels

    with patch("wandb.Html"):
        table = panels(read_run(Path("run")))["overview/samples"]
    assert [row[0] for row in table.data] == [2, 1]
    assert table.data[1][1:] == [sample["prompt"], f"c{MARKUP}{CONTROL}", sample["expected"]]

    capsys.readouterr()
    for as_json in False, True:
        show_samples(stored | {"checkpoint": "step-1"}, as_json)
        shown = capsys.readouterr().out
        assert shown.count(MARKUP) == 3 and not set(shown) & set("\x1b\x07\r\u202e")


def test_text_is_continued_up_to_the_last_learned_position(run, generate, capsys):
    Path("text.txt").write_text("The ferry leaves at nine. " * 20)
    job = "model.family=gpt2 data.path=text.txt data.eval_path=text.txt train.steps=1"
    run(job)
    (sample, *_) = generate("run mesh.pp=1 --max-tokens 3")["samples"]
    assert len(sample["prompt"]) == 8 and len(sample["tokens"]) == 3
    assert sample["prompt"] + sample["expected"] in Path("text.txt").read_text()
    Path("text.txt").unlink()  # with a prompt, no data is read
    (sample,) = generate("run mesh.pp=1 --max-tokens 5000", ["a" * 1020])["samples"]
    assert (len(sample["tokens"]), sample["finish_reason"]) == (5, "length")
    for prompt, told in ("a" * 1025, "a context of 1,024"), ("", "has no token"):
        assert told in refusal(generate, capsys, "run mesh.pp=1", [prompt])


def refusal(generate, capsys, words, prompts=()):
    with pytest.raises(AssertionError):
        generate(words, prompts)
    return capsys.readouterr().err


def test_of_a_pair_the_chosen_answer_is_expected_and_of_a_group_the_best(run, generate, capsys):
    pair = {"prompt": "q", "chosen": "yes", "rejected": "no"}
    group = {"prompt": "q", "completions": ["no", "yes", "maybe"], "rewards": [0, 2, 1]}
    for loss, record in ("simpo", pair), ("grpo", group):
        Path("data.jsonl").write_text(json.dumps(record))
        data = "data.path=data.jsonl data.eval_path=data.jsonl train.steps=1"
        run(f"loss={loss} {data} run.dir={loss}")
        (sample,) = generate(f"{loss} mesh.pp=1 --max-tokens 1")["samples"]
        assert sample["expected"].strip() == "yes"
    Path("data.jsonl").write_text(json.dumps(pair).replace("chosen", "good"))
    data += " data.fields={chosen:good}"
    run(f"loss=simpo {data} run.dir=named")
    assert generate("named mesh.pp=1 --max-tokens 1", ["q"])["samples"]
    run(f"loss=reward {data}")
    assert "gives scores, and no tokens" in refusal(generate, capsys, "run", ["q"])


def test_a_prompt_is_a_turn_only_where_training_wrote_turns(run, generate):
    write_chats("chats.jsonl", [("why", "so")])
    Path("bare.jsonl").write_text(json.dumps({"prompt": "why", "completion": "so"}))
    for name, written in ("chats", "user: why\nassistant: "), ("bare", "why"):
        data = f"data.path={name}.jsonl data.eval_path={name}.jsonl data.seq_len=32"
        run(f"{data} train.steps=1 model.init_std=0.3 run.dir={name}")
        command = f"{name} mesh.pp=1 --max-tokens 8"
        (held_out,) = generate(command)["samples"]
        assert held_out["prompt"] == written
        assert generate(command, ["why"])["samples"][0]["tokens"] == held_out["tokens"]


def test_a_cpu_generates_in_one_process_unless_a_mesh_is_asked_for(run):
    run("train.steps=1")
    for asked, stages in ("", 1), ("mesh=pp2", 2), ("mesh.tp=2", 2):
        with patch("trainer.launch.start.start", return_value=0) as start:
            assert main(["generate", "--prompt=a", "run", *asked.split()]) == 0
        assert start.call_args.args[0].mesh.pp == stages


def test_a_run_on_token_ids_needs_a_tokenizer_or_held_out_data(run, generate, capsys, chats):
    write_sequences("ids.npy", 8, values=64)
    run("data.path=ids.npy train.steps=1")
    assert "Give --prompt TEXT, or add data.eval_path" in refusal(generate, capsys, "run")
    assert "Add data.tokenizer=" in refusal(generate, capsys, "run mesh.pp=1", ["w1"])
    short = "run mesh.pp=1 --max-tokens 2"
    assert generate(f"{short} {chats.split()[0]}", ["w1"])["samples"][0]["tokens"]
    samples = generate(f"{short} data.eval_path=ids.npy train.samples=2")["samples"]
    assert [each["text"].split() for each in samples] == [
        list(map(str, each["tokens"])) for each in samples
    ]
    assert len(samples) == 2


@pytest.mark.parametrize(
    ("overrides", "told"),
    [
        ("", "train.samples=2 needs held-out data"),
        ("data.eval_fraction=0.1 loss=reward", "gives scores"),
        ("data.eval_fraction=0.1 model=emulated", "model=emulated gives a loss"),
        ("data.eval_fraction=0.1 model=custom model._target_=a.b", "model=custom gives a loss"),
    ],
)
def test_samples_are_refused_where_there_can_be_none(overrides, told):
    with pytest.raises(InputError, match=told):
        compose(["train.samples=2", *overrides.split()])


def test_a_prompt_stays_text_in_a_job_script():
    task = GenerateTask(["it's\n#SBATCH --x $(touch a) `b` é"], 3, 0.5)
    lines = sbatch.script(compose(["launcher=slurm"]), str(task)).splitlines()
    (line,) = (line for line in lines if line.startswith("srun "))
    assert GenerateTask.parse(shlex.split(line)[-1]) == task


def test_the_command_prints_json_and_nothing_else(run, chats, capfd):
    run(f"{chats} train.steps=1")
    capfd.readouterr()
    assert (
        main(["generate", "--json", "--prompt", "w1", "--max-tokens", "2", "run", "mesh.pp=1"]) == 0
    )
    (sample,) = json.loads(capfd.readouterr().out)["samples"]
    assert sample["prompt"] == "w1" and "text" in sample
