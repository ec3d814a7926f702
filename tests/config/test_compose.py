from dataclasses import replace

import pytest

from trainer.config import stored
from trainer.config.compose import compose
from trainer.config.schema import MeshConfig
from trainer.errors import InputError
from trainer.training.preflight import preflight


def batch(config):
    train = preflight(config)[0].train
    count = preflight(config)[0].schedule.microbatches
    return train.global_batch_size, train.micro_batch_size, count


def test_the_command_line_beats_an_experiment():
    config = compose(["mesh=pp2", "+experiment=mesh64", "schedule=gpipe", "model.hidden=32"])
    assert config.mesh == MeshConfig(pp=2)
    assert (config.schedule.kind, config.schedule.microbatches) == ("gpipe", 16)
    assert (config.model.layers, config.model.hidden) == (32, 32)


def test_a_model_on_the_command_line_keeps_nothing_of_the_experiments():
    assert compose(["experiment=mesh64", "model=gpt2"]).model == compose(["model=gpt2"]).model


def test_epochs_on_the_command_line_replace_an_experiments_steps():
    train = compose(["experiment=mesh64", "train.epochs=2"]).train
    assert (train.steps, train.epochs) == (None, 2)


@pytest.mark.parametrize(
    ("override", "kind"),
    [
        ("partition.cuts=[2]", "manual"),
        ("model.pretrained=org/name", "hf"),
        ("model._target_=mine.units", "custom"),
        ("launcher.hostfile=hosts", "hostfile"),
        ("launcher.nodes=2", "slurm"),
    ],
)
@pytest.mark.parametrize("below", [[], ["experiment=mesh64"]])
def test_a_key_implies_its_option(override, kind, below):
    assert getattr(compose([*below, override]), override.split(".")[0]).kind == kind


@pytest.mark.parametrize(
    ("overrides", "told"),
    [
        ("partition=uniform partition.cuts=[2]", "does not apply to partition=uniform"),
        ("model.pretrained=a model.layers=2", "model.layers=2 does not apply to model=hf"),
        ("model=tiny model.forward_ms=1", "use model=emulated"),
        ("model=emulated model.hidden=8", "use a built-in model"),
        ("optim=sgd optim.eps=0.1", "does not apply to optim=sgd"),
        ("launcher.hostfile=a launcher.nodes=2", "does not apply to launcher="),
        ("model=emulated lora.rank=4", "lora.rank=4 does not apply"),
        ("lora.alpha=32", "Add lora.rank"),
        ("model=hf", "give model.pretrained"),
        ("model=emulated model.layers=auto", "give model.layers"),
        ("partition=manual", "give partition.cuts"),
        ("train.steps=3 train.epochs=1", "Leave one out"),
    ],
)
def test_keys_that_do_not_go_together_are_refused(overrides, told):
    with pytest.raises(InputError, match=told):
        compose(overrides.split())


def test_sgd_is_plain():
    optim = compose(["optim=sgd"]).optim
    assert (optim.betas[0], optim.weight_decay) == (0, 0)


def test_the_model_suggests_what_nobody_set():
    assert compose(["model.pretrained=a"]).optim.lr == 2e-5
    assert compose(["model.pretrained=a", "lora.rank=8"]).optim.lr == pytest.approx(2e-4)
    assert compose(["model.pretrained=a", "lora.rank=8", "optim.lr=0.5"]).optim.lr == 0.5
    assert compose(["model=llama3_8b"]).data.seq_len == 8192
    assert compose(["optim=muon"]).optim.lr == 2e-2 != compose([]).optim.lr
    assert compose(["optim=muon", "model=llama3_8b"]).optim.lr == 3e-4
    own_data = compose(["data.path=a.txt"]).train
    assert (own_data.steps, own_data.epochs) == (None, 1)


def test_interpolation_sees_the_command_line_but_leaves_shell_lines_alone(monkeypatch):
    monkeypatch.setenv("SEED", "7")
    config = compose(
        ["run.name=pp${mesh.pp}", "mesh=pp4", "train.seed=${oc.env:SEED}"]
        + ["launcher.setup=[source ${HOME}/env]"]
    )
    assert (config.run.name, config.train.seed) == ("pp4", 7)
    assert config.launcher.setup == ["source ${HOME}/env"]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("", (16, 1, 16)),
        ("train.global_batch_size=32", (32, 1, 32)),
        ("schedule.microbatches=4", (4, 1, 4)),
        ("train.global_batch_size=32 schedule.microbatches=8", (32, 4, 8)),
        ("mesh.dp=2", (32, 1, 16)),
    ],
)
def test_an_experiments_batch_gives_way(overrides, expected):
    assert batch(compose(["experiment=pp4_32layers", *overrides.split()])) == expected


@pytest.fixture
def earlier(tmp_path):
    overrides = ["run.name=first", "schedule=interleaved", "schedule.chunks=2", "optim.lr=0.5"]
    overrides += ["schedule.microbatches=4", "train.micro_batch_size=4", "partition.cuts=[1,2,3]"]
    config, _ = preflight(compose([*overrides, r"wandb.tags=['\${x}']"]))
    (tmp_path / "resolved.yaml").write_text(stored.dump(config))
    return tmp_path


def test_an_earlier_run_is_repeated_in_a_new_folder(earlier):
    first = stored.load(earlier / "resolved.yaml")
    second, _ = preflight(compose([], earlier=earlier))
    assert second.run.dir != first.run.dir
    assert replace(second, run=first.run) == first
    assert second.wandb.tags == ["${x}"]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("schedule.microbatches=8", (16, 2, 8)),
        ("train.micro_batch_size=8", (16, 8, 2)),
        ("train.global_batch_size=32", (32, 4, 8)),
        ("schedule.microbatches=32", (128, 4, 32)),
        ("train.micro_batch_size=auto", (16, None, None)),
        ("mesh.dp=2", (16, 4, 2)),
        ("mesh.dp=8", (16, None, None)),
        ("mesh=single", (16, 4, 4)),
    ],
)
def test_an_earlier_runs_global_batch_stays_where_it_can(earlier, overrides, expected):
    assert batch(compose(overrides.split(), earlier=earlier)) == expected


@pytest.mark.parametrize("override", ["mesh=single", "model=emulated"])
def test_what_an_earlier_run_chose_for_another_layout_is_dropped(earlier, override):
    config, _ = preflight(compose([override], earlier=earlier))
    assert (config.partition.kind, config.partition.cuts) == ("profile", None)
    assert config.optim.lr == 0.5


def test_another_schedule_brings_its_own_chunks(earlier):
    assert compose(["schedule=1f1b"], earlier=earlier).schedule.chunks is None


def test_tp_on_an_earlier_run_brings_sequence_parallelism(earlier):
    assert preflight(compose(["mesh.tp=2"], earlier=earlier))[0].mesh.sequence_parallel


def test_new_weights_drop_what_was_chosen_for_the_old(earlier, tmp_path):
    assert compose(["model.pretrained=a"], earlier=earlier).optim.lr == 2e-5
    first = compose(["model.pretrained=a", "model.revision=abc", "checkpoint.resume=old"])
    (tmp_path / "resolved.yaml").write_text(stored.dump(first))
    second = compose(["model.pretrained=b", "checkpoint.init_from=new"], earlier=tmp_path)
    assert (second.model.revision, second.checkpoint.resume) == (None, "auto")


def test_ordinary_arguments_of_a_users_model_are_taken_over(tmp_path):
    args = "model.args={ignore_token:-100,weights_key:encoder}"
    (tmp_path / "resolved.yaml").write_text(stored.dump(compose(["model._target_=a.b", args])))
    taken = compose([], earlier=tmp_path).model.args
    assert taken == {"ignore_token": -100, "weights_key": "encoder"}


def test_another_commit_of_a_data_set_keeps_its_subset(tmp_path):
    config = compose(["data.dataset=owner/books@1a2b", "data.subset=en"])
    (tmp_path / "resolved.yaml").write_text(stored.dump(config))
    assert compose(["data.dataset=owner/books@main"], earlier=tmp_path).data.subset == "en"
    assert compose(["data.dataset=owner/news"], earlier=tmp_path).data.subset is None


def test_a_secret_that_was_not_stored_is_asked_for(tmp_path):
    config = compose(["model._target_=a.b", "model.args.api_key=hunter2"])
    (tmp_path / "resolved.yaml").write_text(stored.dump(config))
    with pytest.raises(InputError, match=r"model\.args\.\w+ held a secret"):
        compose([], earlier=tmp_path)
    assert compose(["model.args.api_key=hunter2"], earlier=tmp_path).model == config.model
