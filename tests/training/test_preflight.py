import shutil
from pathlib import Path

import pytest

from trainer.config.compose import compose
from trainer.config.schema import MeshConfig
from trainer.errors import InputError
from trainer.planning import hardware
from trainer.runs.files import write_json
from trainer.training.preflight import launchable, preflight, ready


@pytest.fixture(autouse=True)
def _a_cpu_host(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    monkeypatch.delenv("SLURM_RESTART_COUNT", raising=False)


@pytest.fixture
def four_gpus(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    gpus = {(str(n), f"GPU-{n}"): hardware.Gpu("NVIDIA H100", 80) for n in range(4)}
    monkeypatch.setattr(hardware, "_installed_gpus", lambda: gpus)


def settled(overrides, world_size=None):
    config, _ = preflight(compose(overrides.split()), world_size)
    assert preflight(config, world_size)[0] == config
    return config


@pytest.mark.parametrize(
    ("overrides", "world_size", "mesh"),
    [
        ("", None, (2, 1, 1, False)),
        ("mesh.pp=4", None, (4, 1, 1, False)),
        ("mesh=single", None, (1, 1, 1, False)),
        ("mesh.tp=2", None, (2, 2, 1, True)),
        ("mesh.tp=2 mesh.sequence_parallel=false", None, (2, 2, 1, False)),
        ("mesh.pp=2", 8, (2, 1, 4, False)),
        ("", 1, (1, 1, 1, False)),
        ("mesh.pp=2 mesh.tp=2 hardware.devices=8", None, (2, 2, 2, True)),
    ],
)
def test_the_mesh_on_a_cpu(overrides, world_size, mesh):
    config = settled(overrides, world_size)
    assert config.mesh == MeshConfig(*mesh)
    assert (config.hardware.device, config.train.precision) == ("cpu", "fp32")


def test_every_gpu_is_used(four_gpus):
    config = settled("mesh.pp=2")
    assert (config.mesh.dp, config.hardware.device, config.train.precision) == (2, "cuda", "bf16")
    assert settled("").hardware.devices == 4
    with pytest.raises(InputError, match="4 visible GPUs"):
        settled("mesh.pp=8")


@pytest.mark.parametrize(
    ("overrides", "world_size", "told"),
    [
        ("mesh.pp=3", 4, "world size of 4"),
        ("mesh=single", 2, "world size of 2"),
        ("hardware.devices=2", 4, "world size of 4"),
        ("mesh.pp=16", None, "units"),
        ("mesh.dp=3", None, "not a multiple of mesh.dp=3"),
        ("mesh.tp=3", None, "mesh.tp=3 does not divide model.heads=4"),
        ("mesh.tp=2 data.seq_len=63", None, "mesh.sequence_parallel=false"),
        ("schedule=1f1b schedule.chunks=2", None, "schedule.chunks"),
        ("partition.cuts=[1,2,3] schedule=1f1b", None, "partition.cuts"),
        ("model=emulated model.slow_ranks=[2]", None, "ranks from 0 to 1"),
        ("hardware=h100", None, "none is visible"),
        ("mesh.dp=200 schedule.microbatches=1", None, "at most 256"),
        ("data.path=nowhere.txt", None, "nowhere.txt"),
    ],
)
def test_what_cannot_work_is_refused(overrides, world_size, told, tmp_path):
    with pytest.raises(InputError, match=told):
        ready(compose(overrides.split()), world_size)
    assert list(tmp_path.iterdir()) == []


def test_named_hardware_needs_neither_devices_nor_data():
    config = settled("model=llama3_8b hardware=h100 mesh.pp=4 mesh.tp=2 mesh.dp=2 data.path=none")
    assert (config.hardware.devices, config.train.precision) == (16, "bf16")


def test_the_run_folder_is_named(tmp_path, monkeypatch):
    assert settled("run.dir=a run.name=b").run.dir == str(tmp_path / "a")
    assert settled("").run.dir != settled("").run.dir
    monkeypatch.setenv("SLURM_JOB_ID", "17")
    assert settled("").run.dir == str(tmp_path / "outputs/slurm-17")
    assert settled("run.name=b").run.dir == str(tmp_path / "outputs/b")


def test_paths_become_absolute_and_hub_names_stay(tmp_path):
    (tmp_path / "chat.jinja").touch()
    data = settled("data.path=a data.tokenizer=org/name data.chat_template=chat.jinja").data
    assert (data.path, data.tokenizer) == (str(tmp_path / "a"), "org/name")
    assert data.chat_template == str(tmp_path / "chat.jinja")


def test_a_login_host_checks_a_cluster_job_and_leaves_the_devices_open():
    job = ["launcher.nodes=8", "launcher.gpus_per_node=8", "model=llama3_70b"]
    config = launchable(compose(job), 64)
    assert config.run.dir is config.mesh.pp is config.hardware.device is None
    for fault, told in [("mesh.pp=5", "world size of 64"), ("data.path=nowhere", "nowhere")]:
        with pytest.raises(InputError, match=told):
            launchable(compose([*job, fault]), 64)


def started(overrides=""):
    """The folder that a run gets, once it has passed all checks."""
    return Path(ready(compose(f"model=emulated {overrides}".split())).run.dir)


def complete(folder):
    write_json(folder / "summary.json", {"status": "completed", "emulated": True})


def test_unnamed_runs_of_one_slurm_job_have_their_own_folders_also_after_a_requeue(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "17")
    script, folders = ["optim.lr=0.1", "optim.lr=0.1", "train.seed=1"], []
    for overrides in script:
        folders.append(started(overrides))
        if len(folders) < 3:
            complete(folders[-1])
    assert [folder.name for folder in folders] == ["slurm-17", "slurm-17-2", "slurm-17-3"]
    assert started("train.seed=1") == folders[2]  # it was stopped, and is typed again
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert [started(overrides) for overrides in script] == folders
    monkeypatch.setenv("SLURM_RESTART_COUNT", "2")
    assert started("train.seed=1") == folders[2]
    assert started("train.seed=2").name == "slurm-17-4"


def test_a_job_that_began_under_the_first_release_finds_its_folder(tmp_path, monkeypatch):
    folder = shutil.copytree(
        Path(__file__).parents[1] / "fixtures/run", tmp_path / "outputs/slurm-17"
    )
    monkeypatch.setenv("SLURM_JOB_ID", "17")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert started() == folder


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metrics.jsonl", '{"step": 1, "train/loss": 2.0}\n'),
        ("summary.json", '{"format": 1, "status": "completed"}'),
        ("report.html", "<title>Results</title>"),
        ("resolved.yaml", "model: mine\n"),
        ("plan.json", "{}"),
        (".lock", "held"),
    ],
)
def test_a_users_file_is_never_replaced(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"holds {name}, which Stagewise did not write"):
        started(f"run.dir={tmp_path}")
    assert [path.read_text() for path in tmp_path.iterdir()] == [text]


def test_a_folder_with_other_files_or_with_our_records_is_used(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures/run", tmp_path / "run")
    (folder / "notes.txt").write_text("mine")
    (folder / "running.json").write_bytes(b"\0" * 50)
    assert started(f"run.dir={folder}") == folder


def test_attention_dropout_is_only_planned():
    with pytest.raises(InputError, match="can be planned but not trained"):
        ready(compose(["model.attention_dropout=0.1"]))
