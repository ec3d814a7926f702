import contextlib
import csv
import errno
import io
import json
import os
import shutil
import sys
import time
from pathlib import Path

import psutil
import pytest
import yaml

from trainer.cli import main
from trainer.config import stored
from trainer.config.compose import compose
from trainer.launch.sweeps import multirun
from trainer.planning import planner
from trainer.tracking.ending import mark_ended

ROOT = Path(__file__).parents[2]
SHARED = ["model=emulated", "model.layers=4", "hardware=cpu", "run.dir=sweep", "train.steps=3"]
SHARED += ["wandb.mode=disabled", "checkpoint.enabled=false"]
SHARED += [f"model.{action}_ms=3" for action in ("forward", "input_grad", "weight_grad")]
GRID = ["mesh=pp2,pp4", "-m", "schedule=gpipe,1f1b,zb_v", "schedule.microbatches=4,16"]
# Four layers are too few for two chunks on each of four stages.
IMPOSSIBLE = {f"mesh=pp4 schedule=zb_v schedule.microbatches={n}" for n in (4, 16)}
VICTIM = "mesh=pp2 schedule=1f1b schedule.microbatches=16"


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def started(monkeypatch):
    """The configs that jobs were started with."""
    configs, start = [], multirun.start
    monkeypatch.setattr(multirun, "start", lambda config: configs.append(config) or start(config))
    return configs


def table():
    with open("sweep/sweep.csv") as file:
        return list(csv.DictReader(file))


def jobs(status):
    return {row["job"] for row in table() if row["status"] == status}


def kill_a_rank_after_its_first_step(sweep):
    deadline, rank = time.monotonic() + 240, None
    pattern = VICTIM.replace(" ", "_") + "-*"
    while sweep.poll() is None and time.monotonic() < deadline:
        time.sleep(0.01)
        for log in [] if rank else Path("sweep").glob(f"{pattern}/logs/rank-1.log"):
            for child in sweep.children(recursive=True):
                with contextlib.suppress(OSError):  # a rank of the job before may just be going
                    rank = child if log.samefile(f"/proc/{child.pid}/fd/1") else rank
        if rank and any(f.stat().st_size for f in Path("sweep").glob(f"{pattern}/metrics.jsonl")):
            return rank.kill()
    pytest.fail("the job never trained")


def test_a_sweep_survives_bad_jobs_and_a_second_call_mends_it(started, capfd, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    grid = [word.replace("gpipe,", "") for word in GRID]
    sweep = psutil.Popen([sys.executable, "-m", "trainer", *SHARED, *grid])
    try:
        kill_a_rank_after_its_first_step(sweep)
        assert sweep.wait(240) == 1
    finally:
        if sweep.poll() is None:
            sweep.kill()
    assert (jobs("skipped"), jobs("failed"), len(jobs("completed"))) == (IMPOSSIBLE, {VICTIM}, 5)
    assert all(row["reason"] for row in table() if row["status"] != "completed")
    assert "global batches differ" in capfd.readouterr().out

    assert main([*SHARED, *grid]) == 0
    assert [config.run.name for config in started] == [VICTIM]
    assert (jobs("skipped"), len(jobs("completed"))) == (IMPOSSIBLE, 6)
    folders = [Path("sweep", row["folder"]) for row in table()[:6]]
    speeds = [json.loads((f / "summary.json").read_text())["train/tokens_per_s"] for f in folders]
    assert speeds == sorted(speeds, reverse=True)
    assert speeds == [float(row["train/tokens_per_s"]) for row in table()[:6]]
    assert {stored.load(f / "resolved.yaml").wandb.group for f in folders} == {"sweep"}

    # A key that was swept is now fixed, and another grows: only the new cell is missing.
    assert main(["-m", *SHARED, "schedule.microbatches=2,4", "mesh.pp=2", "schedule=1f1b"]) == 0
    assert [config.run.name for config in started[1:]] == ["schedule.microbatches=2"]


def test_a_stopped_job_ends_the_sweep(monkeypatch):
    def stopped(config):
        Path(config.run.dir).mkdir()
        Path(config.run.dir, "resolved.yaml").write_text(stored.dump(config))
        mark_ended(Path(config.run.dir), "stopped")
        return 143

    monkeypatch.setattr(multirun, "start", stopped)
    assert main(["-m", *SHARED, "train.seed=1,2"]) == 143
    assert [(row["job"], row["status"]) for row in table()] == [("train.seed=1", "stopped")]


@pytest.fixture
def listen(tmp_path, monkeypatch):
    """An override under which Hydra writes what each job returns to the file `returned`."""
    (tmp_path / "listener.py").write_text(
        "from hydra.experimental.callback import Callback\n"
        "class Listener(Callback):\n"
        "    def on_job_end(self, config, job_return, **_):\n"
        "        print(job_return.return_value, file=open('returned', 'a'))\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    return "+hydra.callbacks.listener._target_=listener.Listener"


@pytest.mark.parametrize("objective", [None, "train/loss"])
def test_a_job_returns_its_objective_to_hydra(objective, listen):
    grid = ["mesh.pp=2,64", "schedule.microbatches=2", f"run.objective={objective}"]
    assert main(["-m", *SHARED, *grid, listen]) == 0
    summary = json.loads(Path("sweep", table()[0]["folder"], "summary.json").read_text())
    expected = summary[objective] if objective else 1 / summary["train/tokens_per_s"]
    assert Path("returned").read_text().split() == [str(expected), "None"]


@pytest.mark.parametrize(
    ("grid", "returned", "best"),
    [
        ("optim.lr=0.1,0.2", [3, 2], 1),
        ("optim.lr=0.1,0.2 data.eval_fraction=0.1", [4, 5], 0),
        ("optim.lr=0.1,0.2 run.objective=train/tokens_per_s", [8, 4], 0),
        ("mesh=pp2,pp4 optim.lr=0.1", [1 / 8, 1 / 4], 0),
        ("--config-dir . --config-name listed", [1 / 8, 1 / 4], 0),
    ],
)
def test_the_sweeper_and_the_table_go_by_one_metric(grid, returned, best, listen, monkeypatch):
    results = iter([(3, 4, 8), (2, 5, 4)])
    names = []

    def complete(config):
        loss, held_out, speed = next(results)
        row = {"step": 1, "train/loss": loss, "train/tokens_per_s": speed}
        row |= {"eval/loss": held_out} if config.data.eval_fraction else {}
        names.append(config.run.name)
        folder = Path(config.run.dir)
        folder.mkdir()
        (folder / "resolved.yaml").write_text(stored.dump(config))
        (folder / "metrics.jsonl").write_text(json.dumps(row) + "\n")
        mark_ended(folder, "completed")
        return 0

    sweeper = {"params": {"mesh.pp": "2,4", "optim.lr": 0.1}}
    listed = {"defaults": ["stagewise", "_self_"], "hydra": {"sweeper": sweeper}}
    Path("listed.yaml").write_text(yaml.safe_dump(listed))
    monkeypatch.setattr(multirun, "launchable", lambda config, devices: config)
    monkeypatch.setattr(multirun, "start", complete)
    assert main(["-m", *grid.split(), "run.dir=sweep", listen]) == 0
    assert list(map(float, Path("returned").read_text().split())) == returned
    assert table()[0]["job"] == names[best]


@pytest.mark.parametrize(
    ("grid", "told"),
    [
        ("schedule=1f1b,zbv", "Did you mean schedule=zb_v"),
        ("train.stpes=1,2", "Did you mean train.steps"),
        ("mesh.pp=32,64", "No job"),
        ("run.dir=a,b", "cannot be swept"),
        ("optim.lr=interval(0,1)", "does not support"),
    ],
)
def test_a_wrong_sweep_starts_nothing(grid, told, started, capsys):
    assert main(["-m", *SHARED, grid]) == 2
    assert told in capsys.readouterr().err
    assert started == []


def test_a_sweep_under_an_outside_launcher_is_refused(monkeypatch, capsys):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        monkeypatch.setenv(name, "0")
    assert main(["--local_rank=0", "-m", "mesh=pp2,pp4"]) == 2
    assert "stagewise -m mesh=pp2,pp4" in capsys.readouterr().err


def test_slurm_gets_all_jobs_at_once(monkeypatch):
    calls = []
    monkeypatch.setattr(multirun.slurm, "submit", lambda config: calls.append(config) or "7")
    monkeypatch.setattr(multirun.slurm, "wait", calls.append)
    secret = "launcher.setup=[export HF_TOKEN=s3cret]"
    assert main(["-m", *SHARED, "launcher.nodes=2,4", secret]) == 1  # neither left a summary
    first, second, waited_for = calls
    assert (first.launcher.nodes, second.launcher.nodes, waited_for) == (2, 4, ["7", "7"])
    assert first.run.dir != second.run.dir
    assert not any("s3cret" in f.read_text() for f in Path("sweep").rglob("*") if f.is_file())


def test_a_cell_that_is_still_queued_is_waited_for_and_not_submitted_again(monkeypatch):
    calls = []
    monkeypatch.setattr(multirun.slurm, "queued_job", lambda folder: "7")
    monkeypatch.setattr(multirun.slurm, "submit", calls.append)
    monkeypatch.setattr(multirun.slurm, "wait", calls.append)
    main(["-m", *SHARED, "launcher.nodes=2,4"])
    assert calls == [["7", "7"]]


def test_plan_ranks_the_grid_and_writes_nothing(capsys, tmp_path):
    assert main(["plan", "--json", *SHARED, *GRID]) == 0
    ranked = json.loads(capsys.readouterr().out)["jobs"]
    assert [job["rank"] for job in ranked] == [*range(1, 11), None, None]
    assert {job["job"] for job in ranked[10:]} == IMPOSSIBLE
    speeds = [job["plan"]["predicted"]["tokens_per_s"] for job in ranked[:10]]
    assert speeds == sorted(speeds, reverse=True)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", sorted({f.stem for f in ROOT.glob("sweeps/*.yaml")} - {"wandb"}))
def test_a_ready_sweep_compares_layouts_at_one_batch(name, capsys, monkeypatch):
    monkeypatch.setattr(planner, "needs_profile", lambda config: False)
    ready = ["--config-dir", str(ROOT / "sweeps"), "--config-name", name]
    assert main(["plan", "--json", *ready, "hardware=cpu"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert sum(job["status"] == "planned" for job in result["jobs"]) >= 3
    assert result["warnings"] == []


def test_the_wandb_sweeps_arguments_compose():
    sweep = yaml.safe_load((ROOT / "sweeps/wandb.yaml").read_text())
    program, *fixed, swept = sweep["command"]
    assert (program, swept) == ("stagewise", "${args_no_hyphens}")
    for key, parameter in sweep["parameters"].items():
        configs = {repr(compose([*fixed, f"{key}={value}"])) for value in parameter["values"]}
        assert len(configs) == len(parameter["values"])


@pytest.fixture
def pretended(monkeypatch):
    """The folders of the jobs that were started. Each completes at once, without a rank."""
    folders = []

    def complete(config):
        folders.append(Path(config.run.dir))
        folders[-1].mkdir()
        (folders[-1] / "resolved.yaml").write_text(stored.dump(config))
        mark_ended(folders[-1], "completed")
        return 0

    monkeypatch.setattr(multirun, "launchable", lambda config, devices: config)
    monkeypatch.setattr(multirun, "start", complete)
    return folders


@pytest.mark.parametrize(
    ("override", "file"),
    [
        ("data.path=inputs", "a.txt"),
        ("data.eval_path=inputs/a.txt", "a.txt"),
        ("data.chat_template=inputs/chat.jinja", "chat.jinja"),
        ("model.pretrained=inputs", "model.safetensors"),
        ("checkpoint.init_from=inputs", "manifest.json"),
        ("model._target_=inputs.mine.build", "mine.py"),
    ],
)
def test_a_job_runs_again_once_an_input_was_edited(override, file, pretended, capsys):
    Path("inputs").mkdir()
    for text, jobs_so_far in [("old", 1), ("old", 1), ("new", 2), ("old", 2)]:
        Path("inputs", file).write_text(text)
        assert main(["-m", "run.dir=sweep", override]) == 0
        assert len(pretended) == jobs_so_far
        assert table()[0]["folder"] == pretended[text == "new"].name
    assert capsys.readouterr().out.count("input files have changed") == 1


@pytest.mark.parametrize("key", ["checkpoint.init_from", "checkpoint.resume"])
def test_a_job_outlives_its_starting_checkpoint_but_not_a_newer_one(key, pretended):
    def save(step):
        Path(f"base/checkpoints/step-{step}").mkdir(parents=True)
        Path(f"base/checkpoints/step-{step}/manifest.json").write_text(str(step))

    def jobs_so_far():
        assert main(["-m", "run.dir=sweep", "data.path=a.txt", f"{key}=base"]) == 0
        assert table()[0]["folder"] == pretended[-1].name
        return len(pretended)

    Path("a.txt").write_text("old")
    save(1)
    save(2)
    assert jobs_so_far() == 1
    shutil.rmtree("base/checkpoints/step-1")
    assert jobs_so_far() == 1
    save(3)
    assert jobs_so_far() == 2
    os.utime(pretended[0], (0, 0))
    shutil.rmtree("base")
    assert jobs_so_far() == 2
    Path("a.txt").write_text("new")
    assert jobs_so_far() == 3


@pytest.mark.parametrize(
    ("job", "released", "other"),
    [
        ("data.seq_len=64", "job-d98379416a", "data.max_len=32"),
        ("model=llama3_8b", "job-4f25dfb126", "optim.warmup_fraction=0.01"),
    ],
)
def test_a_job_keeps_the_folder_that_a_release_gave_it(job, released, other, pretended):
    command = ["-m", "run.dir=sweep", job]
    main(command)
    folder = pretended[0].rename(f"sweep/{released}")
    config = yaml.safe_load((folder / "resolved.yaml").read_text())
    del config["data"]["max_len"], config["optim"]["warmup_fraction"]
    (folder / "resolved.yaml").write_text(yaml.safe_dump(config))
    main(command)
    assert len(pretended) == 1 and table()[0]["folder"] == released
    main([*command, other])
    assert len(pretended) == 2


@pytest.mark.parametrize(
    "grid", ["data.seq_len=64 data.max_len=auto,64", "model=llama3_8b optim.warmup_fraction=0,auto"]
)
def test_jobs_that_differ_only_in_a_newer_key_get_two_folders(grid, pretended):
    for _ in range(2):
        main(["-m", "run.dir=sweep", *grid.split()])
    assert len(pretended) == 2


def test_a_job_named_by_its_config_alone_holds_until_its_data_is_newer(pretended):
    Path("a.txt").write_text("old")
    command = ["-m", "run.dir=sweep", "data.path=a.txt"]
    main(command)
    earlier = pretended[0].rename(str(pretended[0])[:-8])
    main(command)
    assert len(pretended) == 1
    os.utime(earlier / "resolved.yaml", (0, 0))
    main(command)
    assert len(pretended) == 2


@pytest.mark.parametrize("full_at", ["multirun.yaml", "0.json", "sweep.csv"])
def test_a_full_disk_ends_the_sweep_with_a_message(full_at, pretended, monkeypatch, capsys):
    def filling(file, mode="r", *arguments, **options):
        if "w" in mode and full_at in os.path.basename(str(file)):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return open(file, mode, *arguments, **options)

    monkeypatch.setattr(io, "open", filling)
    assert main(["-m", *SHARED, "train.seed=1,2"]) == 1
    assert "No space left on device. Make room" in capsys.readouterr().err
    assert len(pretended) == ["multirun.yaml", "0.json", "sweep.csv"].index(full_at)


def test_a_read_only_folder_is_refused(pretended, monkeypatch, capsys):
    def read_only(**options):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(multirun.tempfile, "TemporaryFile", read_only)
    assert main(["-m", *SHARED, "train.seed=1,2"]) == 2
    assert "Read-only file system. Choose another run.dir" in capsys.readouterr().err
