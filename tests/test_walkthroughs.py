"""Runs every command of docs/walkthroughs.md. Appended overrides shrink those that need a GPU."""

import csv
import json
import math
import re
import shlex
from pathlib import Path

import pytest

from tests.checkpoint.chats import save_base
from tests.checkpoint.references import save_tiny
from tests.data.samples import jsonl, write_tokenizer
from tests.launch.jobs import STAGEWISE, Job, steps
from tests.launch.network import linked_hosts, ssh_servers
from trainer.cli import main

PAGE = (Path(__file__).parents[1] / "docs/walkthroughs.md").read_text()
SECTIONS = {part.split("\n")[0]: part for part in PAGE.split("\n## ")[1:]}
ON_A_CPU = "hardware=cpu partition=analytic wandb.mode=disabled data.seq_len=32"
TINY = "model=tiny model.layers=2 model.hidden=32 model.vocab=400"


def commands_of(title):
    blocks = re.findall(r"```sh\n(.*?)```", SECTIONS[title], re.DOTALL)
    return "".join(blocks).replace("\\\n", " ").splitlines()


@pytest.fixture
def follow(tmp_path, monkeypatch, capfd):
    """Runs a section's commands, each with its own further words, and returns their outputs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "100")  # the width of the page's samples

    def follow(title, *appended):
        outputs = []
        for command, more in zip(commands_of(title), appended, strict=True):
            program, *words = shlex.split(f"{command} {more}")
            status, output = main(words), "".join(capfd.readouterr())
            assert (program, status) == ("stagewise", 0), f"{command}\n{output}"
            outputs.append(output)
        return outputs

    return follow


def test_each_section_has_a_test():
    for title in SECTIONS:
        assert "test_" + re.sub(r"\W+", "_", title.lower()) in globals()


def test_budget_a_job(follow):
    measured = "model=tiny hardware.devices=2 partition=analytic train.global_batch_size=16"
    bill, sizes, _, again = follow("Budget a job", "", "", "", measured)
    assert re.search(r"```\n(The run of .*?)```", PAGE, re.DOTALL)[1] in bill
    rows = re.findall(r"hardware.devices=(\d+) .* GiB +(\S+) +(\S+) +pp", sizes)
    (_, fewer_days, dearer), (devices, days, cost) = rows
    assert devices == "64" and f"it costs {cost}." in bill
    assert float(fewer_days) < float(days) and float(dearer.replace(",", "")) > float(
        cost.replace(",", "")
    )
    assert "it costs" in again and "The rates of hardware=mine" in again


def tickets(name, answer, count):
    with open(name, "w", encoding="utf-8-sig", newline="") as file:
        rows = [(f"{n:03}", f"Where is order {n}?", answer) for n in range(count)]
        csv.writer(file).writerows([("id", "question", "answer"), *rows])


def test_fine_tune_on_your_own_data(follow, tmp_path):
    write_tokenizer(save_tiny("llama", tmp_path / "tiny", vocab_size=400))
    tickets("tickets.csv", "It left today,\nby ferry.", 8)
    tickets("held_out.csv", "Nobody knows, sorry.", 3)
    tickets("next_month.csv", "It left today,\nby ferry.", 3)
    local = f"model.pretrained=tiny {ON_A_CPU}"
    overfitting = f"{local} train.global_batch_size=2 train.eval_every=2 optim.lr=0.03"
    sample, _, exported, evaluated = follow(
        "Fine-tune on your own data", local, overfitting, "", "--json partition=analytic"
    )
    assert "⟦" in sample and "by ferry." in sample

    rows = steps(tmp_path / "outputs/support")
    held_out = {row["step"]: row["eval/loss"] for row in rows if "eval/loss" in row}
    best = min(held_out, key=held_out.get)
    assert best < rows[-1]["step"] - 2 and "eval/start_loss" in rows[0]
    assert f"step-{best}" in exported and (tmp_path / "support-model/model.safetensors").exists()
    # The new tickets have the answer that was trained on, which the held-out ones lack.
    result, _ = json.JSONDecoder().raw_decode(evaluated)
    assert result["eval/loss"] < held_out[best]


def test_from_fine_tuning_to_preferences(follow, tmp_path):
    (tmp_path / "examples").symlink_to(Path(__file__).parents[1] / "examples")
    save_base("llama", tmp_path / "tiny")
    local = f"model.pretrained=tiny {ON_A_CPU} data.seq_len=128"
    training = f"{local} mesh=single optim.lr=3e-3"
    _, sample, _, _ = follow(
        "From fine-tuning to preferences", f"{training} train.steps=3", local, training, ""
    )
    assert "chosen" in sample.lower() and "⟦" in sample

    rows = steps(tmp_path / "outputs/preferred")
    assert rows[0]["train/loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert rows[-1]["eval/loss"] < 0.5 and rows[-1]["eval/accuracy"] == 1
    assert (tmp_path / "ferry-model/model.safetensors").exists()


@pytest.mark.root
def test_two_home_machines(tmp_path):
    write_tokenizer(save_tiny("llama", tmp_path / "tiny", vocab_size=400))
    chats = [{"prompt": f"Where is order {n}?", "completion": "It left today."} for n in range(8)]
    jsonl(tmp_path / "chats.jsonl", chats)
    (tmp_path / "hosts").write_text("desk slots=1\nattic slots=1\n")
    (tmp_path / "outputs").mkdir()
    local = "model.pretrained=tiny partition=analytic wandb.mode=disabled data.seq_len=32"
    appended = ["", local, f"{local} train.global_batch_size=2 train.steps=2", ""]
    outputs = []
    with linked_hosts("desk", "attic") as (desk, attic):
        attic.private = tmp_path / "outputs"
        with ssh_servers([desk, attic], tmp_path / "ssh") as ssh:
            for command, more in zip(commands_of("Two home machines"), appended, strict=True):
                _, *words = shlex.split(f"{command} {more}")
                outputs.append(Job(desk.command(*STAGEWISE, *words), tmp_path, ssh).finish(0))
    assert re.search(r"0 +desk .*\n +1 +1 +attic", outputs[1])
    assert "not shared with attic" in outputs[2]
    assert [row["pipeline/nodes"] for row in steps(tmp_path / "outputs/home")] == [2, 2]
    assert (tmp_path / "my-adapter/adapter_model.safetensors").exists()


def test_pre_train_for_weeks(follow, tmp_path):
    write_tokenizer(tmp_path / "tokenizer")
    for name in ("web/0", "code/0", "textbooks/0", "held_out/web", "held_out/code"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        jsonl(tmp_path / f"{name}.jsonl", [{"text": f"{name} number {n}"} for n in range(40)])
    # Batches of 2, 2, 4 and then 8 sequences: step 6 ends at 32 of them, and step 12 at 80.
    small = (
        f"{TINY} {ON_A_CPU} launcher=local ~launcher.hostfile train.global_batch_size=8 "
        "train.batch_ramp=[[2,2],[3,4]] train.eval_every=3 optim.warmup_steps=2 "
        f"optim.decay_fraction=0.3 checkpoint.keep_every=4 train.tokens={32 * 32}"
    )
    _, _, resumed, annealed, _ = follow(
        "Pre-train for weeks",
        small,
        "",
        f"train.tokens={80 * 32} mesh.pp=1 mesh.dp=2",
        "checkpoint.resume=outputs/base/checkpoints/step-8",
        "",
    )
    assert "step-6" in resumed and "step-8" in annealed
    base, branch = (steps(tmp_path / "outputs" / name) for name in ("base", "annealed"))
    assert [row["train/global_batch_size"] for row in base] == [2, 2, 4, *[8] * 9]
    assert base[-1]["eval/web/loss"] != base[-1]["eval/code/loss"]
    assert [row["step"] for row in branch] == [9, 10, 11, 12]
    rates = [row["train/lr"] for row in branch]
    assert rates == [row["train/lr"] for row in base[8:]] and rates[0] == rates[1] > rates[-1]
    assert branch[0]["train/loss"] != base[8]["train/loss"]
    assert (tmp_path / "my-model/tokenizer.json").exists()
