import json
from dataclasses import replace

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from tests.checkpoint.conftest import train  # noqa: F401
from tests.checkpoint.references import save_tiny, token_file
from trainer.checkpoint.changes import stored_config
from trainer.checkpoint.manifest import open_checkpoint
from trainer.export.card import write_card
from trainer.export.command import export
from trainer.hub.usage import CAUSAL_LM, Usage

COMMIT = "c" * 40


@pytest.fixture(scope="module")
def run(train, tmp_path_factory):  # noqa: F811
    folder = tmp_path_factory.mktemp("private")
    job = token_file(folder)[1] + [f"data.eval_path={folder}/tokens.npy", "train.eval_every=1"]
    job += [f"model.pretrained={save_tiny('llama', folder / 'base')}", "mesh.pp=2", "lora.rank=2"]
    train(folder / "run", *job, "train.steps=2", "checkpoint.every=1", "lora.dropout=0.25")
    return folder / "run"


@pytest.mark.parametrize("merge", [False, True])
def test_it_has_the_settings_and_its_own_steps_figures_and_no_path(run, tmp_path, merge):
    export(run / "checkpoints/step-1", tmp_path / "out", merge)
    card = ModelCard.load(tmp_path / "out/README.md")
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    loss = next(row["eval/loss"] for row in rows if row["step"] == 1)
    assert f"| `eval/loss` | {loss:.5g} | 1 |" in card.text
    assert "| `lora.dropout` | `0.25` |" in card.text
    assert "| loss | `cross_entropy` |" in card.text
    assert "loss.margin" not in card.text
    assert card.data.library_name == ("transformers" if merge else "peft")
    assert card.data.base_model is None
    assert "private" not in card.content
    assert str(tmp_path.parent) not in card.content
    if not merge:
        assert (
            json.loads((tmp_path / "out/adapter_config.json").read_text())["lora_dropout"] == 0.25
        )


def test_it_names_what_is_on_the_hub_and_keeps_text_as_text(run, tmp_path, monkeypatch):
    stored = open_checkpoint(run / "checkpoints/step-2")
    monkeypatch.setenv("HARBOUR_API_KEY", "open-sesame-42")
    markup = "`|\n\n# <img src=x> [a](b) \\| open-sesame-42"
    manifest = replace(stored.manifest, source={"config": {"model_type": markup}})
    config = stored_config(manifest.config)
    config = replace(
        config,
        model=replace(config.model, pretrained="harbour/base", revision=COMMIT),
        data=replace(config.data, dataset=f"harbour/tides@{COMMIT}"),
        loss=replace(config.loss, teacher="private/teacher", args={"password": "private"}),
    )
    usage = Usage("/private", CAUSAL_LM, "fp32", True, "harbour/base", COMMIT)
    write_card(tmp_path, replace(stored, manifest=manifest), config, usage)
    card = ModelCard.load(tmp_path / "README.md")
    assert (card.data.base_model, card.data.datasets) == ("harbour/base", ["harbour/tides"])
    assert "private" not in card.content
    assert "sesame" not in card.content
    page = MarkdownIt().enable("table").render(card.text)
    assert "&lt;img src=x&gt; [a](b)" in page
    with pytest.raises(FileExistsError):
        write_card(tmp_path, stored, config, usage)
