"""Each stated limit lets through what users bring, and refuses what lies past it."""

import pytest

from trainer.cli import main
from trainer.config import stored
from trainer.config.batch import within_action_limit
from trainer.config.compose import compose
from trainer.config.presets import Presets
from trainer.config.request import Request
from trainer.config.sweeping import Grid
from trainer.errors import InputError

LONG = "hardware=h100 model.layers=512 mesh.dp=1"


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        (f"{LONG} mesh.pp=256 schedule.microbatches=2049 schedule=1f1b", "microbatches=2048 or"),
        (f"{LONG} mesh.pp=256 schedule.microbatches=700 schedule=zb_v", "microbatches=682 or"),
        (
            f"{LONG} mesh.pp=8 schedule=interleaved schedule.chunks=64 "
            "train.global_batch_size=4096 train.micro_batch_size=1",
            "4,194,304 actions",
        ),
        ("-m train.seed=range(0,10001)", "10,001 jobs"),
        ("-m train.seed=range(0,101) optim.lr=range(0,1,0.01)", "10,100 jobs"),
        ("-m train.seed=shuffle(range(0,20000))", "limit is 10,000"),
        ("-m optim.lr=range(0.0,1.0,0.0)", "limit is 10,000"),
        ("model.args=" + "[" * 33 + "]" * 33, "32 deep"),
        ("model.args" + ".a" * 33 + "=1", "32 deep"),
        ("model.hidden=1e12", "up to 1048576"),
        ("launcher.nodes=1e9", "up to 65536"),
        ("hardware=h100 mesh.pp=2 mesh.tp=16 mesh.dp=65536", "limit is 1,048,576"),
        ("launcher.nodes=65536 launcher.gpus_per_node=32", "limit is 1,048,576"),
    ],
    ids=lambda value: value[-40:],
)
def test_input_past_a_limit_is_refused(arguments, told, capsys):
    assert main(["plan", *arguments.split()]) == 2
    assert told in capsys.readouterr().err


def test_values_swept_in_a_file_count_too(tmp_path, capsys):
    (tmp_path / "wide.yaml").write_text(
        "defaults: [stagewise, _self_]\nhydra: {sweeper: {params: {train.seed: 'range(0,5001)'}}}"
    )
    assert main(["plan", "-m", "-cd", str(tmp_path), "-cn", "wide", "mesh=pp2,pp4"]) == 2
    assert "10,002 jobs" in capsys.readouterr().err


def test_the_largest_real_jobs_are_within_the_limits():
    four_chunks_on_64_stages = 2 * 4 * 64
    assert within_action_limit({1: 512}, 64, four_chunks_on_64_stages) == {1: 512}
    assert Grid.of(Request(("train.seed=range(0,100)", "data.seq_len=range(1,101)"))).varied


def test_an_open_microbatch_size_keeps_within_the_limit():
    assert within_action_limit({1: 2048, 2: 1024, 4: 512}, 512, 1024) == {2: 1024, 4: 512}


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("#" * (4 << 20), "4 MiB"),
        ("model: {args: {a: &a [1, 1], b: [*a, *a]}}", "alias"),
        ("model: {args: " + "{a: " * 40 + "}" * 41, "32 deep"),
        ("model: {args: " + "[" * 600 + "]" * 600 + "}", "not valid YAML"),
        ("data:\n path:\n" + " - a\n" * 50_001, "50,000 values"),
    ],
    ids=["bytes", "aliases", "depth", "recursion", "values"],
)
def test_a_stored_config_past_a_limit_is_refused(text, told, tmp_path):
    (tmp_path / "resolved.yaml").write_text(f"format: {stored.FORMAT}\n{text}")
    with pytest.raises(InputError, match=told):
        compose([], earlier=tmp_path)


def _repeated(opening, item, closing):
    """Twelve levels, each of which repeats the one before it nine times."""
    levels = (f"{opening}{', '.join([item.format(n)] * 9)}{closing}" for n in range(12))
    return "a0: &a0 {x: 1}\n" + "".join(f"a{n}: &a{n} {v}\n" for n, v in enumerate(levels, 1))


@pytest.mark.parametrize(
    "text",
    [_repeated("[", "*a{}", "]"), _repeated("{<<: [", "*a{}", "]}"), "a: &a [*a]"],
    ids=["lists", "merges", "cycle"],
)
@pytest.mark.parametrize(
    ("file", "arguments"),
    [
        ("model/big.yaml", "model=big"),
        ("experiment/big.yaml", "plan -m experiment=big"),
        ("big.yaml", "--config-name big --cfg hydra"),
    ],
)
def test_aliases_cannot_expand_a_preset_past_the_limit(text, file, arguments, tmp_path, capsys):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text(text)
    assert main(["--config-dir", str(tmp_path), *arguments.split()]) == 2
    assert "big.yaml holds more than 50,000 values" in capsys.readouterr().err


def test_a_preset_may_use_aliases(tmp_path):
    (tmp_path / "model").mkdir()
    text = "kind: custom\n_target_: mine.build\nargs: {a: &sizes [1, 2], b: *sizes}\n"
    (tmp_path / "model/mine.yaml").write_text(text)
    (tmp_path / "model/unused.yaml").write_text("a: &a [*a]")
    assert compose(["model=mine"], Presets(tmp_path)).model.args == {"a": [1, 2], "b": [1, 2]}
