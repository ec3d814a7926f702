import pytest

from trainer.config.compose import compose
from trainer.config.overrides import GROUPS
from trainer.config.presets import Presets
from trainer.errors import InputError
from trainer.schedule import registry
from trainer.training.describe import describe
from trainer.training.preflight import preflight

NEEDS = {
    "loss=custom": "loss._target_=mine.loss",
    "loss=distill": "loss.teacher=org/model",
    "model=hf": "model.pretrained=a",
    "model=custom": "model._target_=a.b",
    "partition=manual": "partition.cuts=[1]",
    "launcher=hostfile": "launcher.hostfile=a",
}


@pytest.mark.parametrize("group", GROUPS)
def test_every_option_composes(group):
    configs = []
    for name in Presets().names(group):
        option = f"{group}={name}"
        configs.append(repr(compose([option, NEEDS.get(option, "train.seed=0")])))
    assert len(set(configs)) == len(configs) > 0


def test_every_schedule_has_an_option():
    assert set(Presets().names("schedule")) == {"auto", *registry.NAMES}


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("gpt2", 124_439_808),
        ("llama2_7b", 6_738_415_616),
        ("llama3_8b", 8_030_261_248),
        ("llama3_70b", 70_553_706_496),
        ("gpt3_175b", 174_604_259_328),
    ],
)
def test_a_preset_has_its_models_parameter_count(name, parameters):
    model = describe(compose([f"model={name}"]))
    assert sum(param.numel for param in model.params.values()) == parameters


@pytest.mark.parametrize(("name", "ranks"), [("pp4_32layers", 4), ("mesh64", 64)])
def test_an_experiment_passes_preflight(name, ranks):
    config, model = preflight(compose([f"experiment={name}", "hardware=cpu"]))
    assert (config.hardware.devices, config.mesh.pp, model.layers) == (ranks, 4, 32)


@pytest.fixture
def own(tmp_path):
    def write(name, text):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
        return Presets(tmp_path)

    return write


def test_a_users_presets_build_on_shipped_ones(own):
    own("model/mine.yaml", "\ufeffdefaults:\r\n  - gpt2\r\n\r\nlayers: 2\r\n")
    own("data/books.yaml", "path: books\nseq_len: 64\n")
    presets = own("hardware/lab.yaml", "defaults: [h100]\nmemory_gib: 40\n")
    config = compose(["model=mine", "data=books", "hardware=lab"], presets)
    assert (config.model.family, config.model.layers, config.optim.lr) == ("gpt2", 2, 6e-4)
    assert (config.data.path, config.data.seq_len) == ("books", 64)
    assert (config.hardware.kind, config.hardware.memory_gib) == ("lab", 40)


@pytest.mark.parametrize("header", ["# @package _global_\n", "---\nmodel:\n"])
def test_a_users_experiment(own, header):
    text = "defaults:\n  - override /optim: sgd\noptim: {lr: 1e-2}\npartition: {cuts: [1]}\n"
    presets = own("experiment/mine.yaml", header + text)
    config = compose(["experiment=mine"], presets)
    assert (config.optim.kind, config.optim.lr, config.partition.kind) == ("sgd", 0.01, "manual")
    config = compose(["experiment=mine", "partition=uniform", "optim=adamw"], presets)
    assert (config.optim.weight_decay, config.optim.lr, config.partition.cuts) == (0.1, 0.01, None)


@pytest.mark.parametrize(
    ("name", "text", "told"),
    [
        ("model/tiny.yaml", "layers: 2", "has the name of a shipped preset"),
        ("model/mine.yaml", "layres: 2", "Did you mean model.layers"),
        ("model/mine.yaml", "layers: [2", "cannot be read"),
        ("model/mine.yaml", "- 2", "not a set of keys"),
        ("launcher/mine.yaml", "kind: slurm\ntime: 12:00:00", "in quotes"),
        ("experiment/mine.yaml", "# @package _global_\nmesh: pp2", "override /mesh"),
        ("experiment/mine.yaml", "# @package _global_\ntrian: {steps: 1}", "Did you mean train"),
    ],
)
def test_a_faulty_preset_is_refused(own, name, text, told):
    with pytest.raises(InputError, match=told):
        compose([name.removesuffix(".yaml").replace("/", "=")], own(name, text))
