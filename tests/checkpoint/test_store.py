import errno
import json
import os
import resource
import shutil
import signal
import stat
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoint.stand_in import MODEL, changed, config_for, job, truth
from trainer.checkpoint import collective_io
from trainer.checkpoint.compatibility import check_resume
from trainer.checkpoint.holding import Holds
from trainer.checkpoint.loading import open_weights
from trainer.checkpoint.manifest import Damaged, Position, open_checkpoint, verify_files
from trainer.checkpoint.tensors import tensor_key
from trainer.config.mesh import Mesh
from trainer.errors import InputError
from trainer.export.command import export
from trainer.hub.tensor_files import write_tensors
from trainer.models.parameters import ParamSpec
from trainer.models.units import ModelSpec, UnitSpec
from trainer.nn.weights import random_weights
from trainer.training.describe import describe


def talking(world, function, *args):
    with mock.patch("trainer.console.say") as say:
        result = function(world, *args)
    return result | {"said": "\n".join(call.args[0] for call in say.call_args_list)}


@pytest.fixture
def run(pool):
    """Runs a job on two ranks, which must agree, and gives rank 0's outcome."""

    def start(*args, function=job):
        first, second = pool(2).run(talking, function, *args)
        assert (first.get("error"), first.get("step")) == (second.get("error"), second.get("step"))
        return first

    return start


def listing(folder):
    return sorted(os.listdir(folder / "checkpoints"))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


LAYOUTS = [
    (Mesh(tp=2, dp=2), True),
    (Mesh(pp=2, dp=2), False),
    (Mesh(tp=4), True),
    (Mesh(pp=2), True),
    (Mesh(dp=4), True),
    (Mesh(pp=2, tp=2), True),
]


def test_every_value_passes_from_layout_to_layout_and_is_stored_once(pool, tmp_path):
    config = config_for(tmp_path)
    for step, (mesh, zero) in enumerate([*LAYOUTS, LAYOUTS[0]]):
        outcomes = pool(mesh.size).run(job, config, [step + 1], mesh, zero)
        assert [outcome["step"] for outcome in outcomes] == [step] * mesh.size
        files = (tmp_path / f"checkpoints/step-{step + 1}").glob("*.safetensors")
        stored = sum(tensor.numel() for file in files for tensor in load_file(file).values())
        assert stored == 3 * sum(param.numel for param in describe(config).params.values())
    assert outcomes[0]["position"] == Position(6, 24, 192, {"n": 6})


def test_a_scalar_parameter_and_a_rank_with_nothing_to_save(run, tmp_path):
    scale, table = ParamSpec("0.scale", ()), ParamSpec("1.table", (2, 3), trainable=False)
    model = ModelSpec("custom", (UnitSpec("0", None, (scale, table)),), 3, None)
    config = config_for(tmp_path / "run")
    run(config, [1], Mesh(pp=2), True, {}, model)
    assert len(list(tmp_path.glob("run/checkpoints/step-1/*.safetensors"))) == 1
    assert run(config, [], Mesh(dp=2), True, {}, model)["step"] == 1
    export(tmp_path / "run", tmp_path / "out")
    assert load_file(tmp_path / "out/model.safetensors") == {"0.scale": truth(scale, "weight", 1)}


def test_the_last_few_and_the_milestones_are_kept(run, tmp_path):
    run(config_for(tmp_path, keep=2, keep_every=4), range(1, 12))
    assert listing(tmp_path) == ["step-10", "step-11", "step-4", "step-8"]


def flip(path, place=-1):
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "truncated": ("rank-00001.safetensors", lambda path: os.truncate(path, 100)),
    "flipped": ("rank-00001.safetensors", flip),
    "missing": ("rank-00000.safetensors", Path.unlink),
    "manifest truncated": ("manifest.json", lambda path: os.truncate(path, 100)),
    "manifest flipped": ("manifest.json", lambda p: flip(p, p.read_text().index('"step"') + 8)),
    "manifest missing": ("manifest.json", Path.unlink),
}


@pytest.mark.parametrize(("file", "damage"), DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_checkpoint_is_named_kept_and_passed_over(run, tmp_path, file, damage):
    config = config_for(tmp_path)
    run(config, [1, 2])
    damage(tmp_path / "checkpoints/step-2" / file)
    check_resume(config, describe(config))
    outcome = run(config, [2, 3])
    assert outcome["step"] == 1
    assert f"step-2 is damaged: {file}" in outcome["said"]
    assert listing(tmp_path) == ["damaged-step-2", "step-2", "step-3"]


def test_no_flipped_bit_in_a_manifest_goes_unnoticed(run, tmp_path):
    run(config_for(tmp_path), [1])
    folder = tmp_path / "checkpoints/step-1"
    sound = (folder / "manifest.json").read_bytes()
    for place in range(0, len(sound), 13):
        flipped = sound[place] ^ 1 << place % 8
        (folder / "manifest.json").write_bytes(
            sound[:place] + bytes([flipped]) + sound[place + 1 :]
        )
        with pytest.raises(Damaged):
            open_checkpoint(folder)


def test_an_older_damaged_checkpoint_is_not_counted_or_deleted(run, tmp_path):
    config = config_for(tmp_path, keep=3)
    run(config, [1, 2, 3])
    os.truncate(tmp_path / "checkpoints/step-2/rank-00000.safetensors", 9)
    run(config, [4])
    assert listing(tmp_path) == ["step-1", "step-2", "step-3", "step-4"]


def test_with_no_sound_checkpoint_the_run_is_refused_every_time(run, tmp_path):
    config = config_for(tmp_path)
    run(config, [1, 2])
    for file in tmp_path.glob("checkpoints/*/rank-00000.safetensors"):
        flip(file)
    before = contents(tmp_path)
    error = run(config, [1])["error"]
    assert "step-2 is damaged" in error and "step-1 is damaged" in error
    assert contents(tmp_path) == before


def with_a_stalled_server(world, config):
    stale = OSError(errno.ESTALE, os.strerror(errno.ESTALE))
    with mock.patch("trainer.checkpoint.manifest.open", side_effect=stale, create=True):
        return job(world, config)


def test_a_read_error_that_may_pass_does_not_rewind_the_run(run, tmp_path):
    run(config_for(tmp_path), [1, 2])
    error = run(config_for(tmp_path), function=with_a_stalled_server)["error"]
    assert error.startswith("RunError") and "Stale file handle" in error
    assert run(config_for(tmp_path))["step"] == 2


def test_a_newer_format_is_refused_not_passed_over(run, tmp_path):
    run(config_for(tmp_path), [1, 2])
    manifest = tmp_path / "checkpoints/step-2/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 2}))
    assert "has format 2" in run(config_for(tmp_path))["error"]


def with_a_full_disk(world, failing_rank, *args):
    if world.rank != failing_rank:
        return job(world, *args)

    def fsync(descriptor):
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with mock.patch("os.fsync", fsync):
        return job(world, *args)


def with_files_limited(world, size, *args):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.getsignal(signal.SIGXFSZ)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        return job(world, *args)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize(
    ("fault", "where", "named"),
    [
        (with_a_full_disk, 0, "The disk is full"),
        (with_a_full_disk, 1, "The disk is full"),
        (with_files_limited, 3000, "File too large"),
    ],
)
@pytest.mark.parametrize("background", [True, False])
def test_a_failed_save_fails_on_all_ranks_and_changes_nothing(
    run, tmp_path, fault, where, named, background
):
    config = config_for(tmp_path, keep=1, background=background)
    run(config, [1])
    before = contents(tmp_path)
    error = run(where, config, [2], function=fault)["error"]
    assert error.startswith("RunError: Saving") and named in error
    assert contents(tmp_path) == before and listing(tmp_path) == ["step-1"]
    assert run(config)["step"] == 1


def test_what_a_killed_save_leaves_is_cleared(run, tmp_path):
    run(config_for(tmp_path), [1, 2])
    (tmp_path / "checkpoints/step-2").rename(tmp_path / "checkpoints/.partial-step-2")
    assert run(config_for(tmp_path), [1])["step"] == 1
    assert listing(tmp_path) == ["step-1"]


@pytest.mark.parametrize(
    ("section", "keys", "named"),
    [
        ("model", {"layers": 3}, "model.layers was 2 and is now 3"),
        ("model", {"rope_theta": 5e5}, "model.rope_theta was 10000.0 and is now 500000.0"),
        ("lora", {"rank": 2}, "lora.rank was 0 and is now 2"),
        ("optim", {"kind": "sgd"}, "optim was adamw and is now sgd with momentum"),
        ("checkpoint", {"resume": "never"}, "holds checkpoints up to step-1"),
    ],
)
def test_another_run_is_refused_with_the_difference(run, tmp_path, section, keys, named):
    run(config_for(tmp_path), [1])
    before, other = contents(tmp_path), changed(config_for(tmp_path), section, **keys)
    with pytest.raises(InputError, match=named):
        check_resume(other, describe(other))
    assert named in run(other, [1, 2, 3])["error"]
    assert contents(tmp_path) == before


def test_milestones_outlive_the_key_that_made_them(run, tmp_path):
    run(config_for(tmp_path, keep=1, keep_every=3), range(1, 8))
    outcome = run(config_for(tmp_path, keep=1, keep_every=0), range(8, 11))
    assert "checkpoint.keep_every was 3 and is now 0" in outcome["said"]
    assert listing(tmp_path) == ["step-10", "step-3", "step-6"]
    run(config_for(tmp_path, keep=1, keep_every=4), range(11, 14))
    assert listing(tmp_path) == ["step-12", "step-13", "step-3", "step-6"]


def test_what_else_lora_trains_may_not_change(run, tmp_path):
    config = changed(config_for(tmp_path), "lora", rank=2)
    run(config, [1])
    error = run(changed(config, "lora", also_train=["head"]))["error"]
    assert "lora.also_train was [] and is now [head]" in error


def renamed_while_writing(world, config, new):
    def write_after_renaming(path, entries):
        if world.rank == 0 and not new.exists():
            Path(config.run.dir).rename(new)
        return write_tensors(path, entries)

    with (
        mock.patch("trainer.checkpoint.saving.write_tensors", write_after_renaming),
        mock.patch.object(collective_io, "PATIENCE_S", 0.1),
    ):
        return job(world, config, [1])


@pytest.mark.parametrize("background", [True, False])
def test_a_save_follows_a_folder_that_is_renamed_under_it(run, tmp_path, background):
    config = config_for(tmp_path / "old", background=background)
    run(config, tmp_path / "new", function=renamed_while_writing)
    assert os.listdir(tmp_path) == ["new"] and listing(tmp_path / "new") == ["step-1"]
    assert run(config_for(tmp_path / "new"))["step"] == 1


def test_the_plan_is_reused_while_what_decides_it_is_unchanged(run, tmp_path):
    config = config_for(tmp_path)
    run(config, [1])
    assert run(changed(changed(config, "optim", lr=1.0), "train", steps=9))["plan"] == {"at": 1}
    assert run(changed(config, "schedule", kind="gpipe"))["plan"] is None
    assert run(changed(config, "train", global_batch_size=64))["plan"] is None


def test_the_runs_own_checkpoints_come_before_any_path(run, tmp_path):
    run(config_for(tmp_path / "a"), [5, 6])
    config = config_for(tmp_path / "b", resume=str(tmp_path / "a/checkpoints/step-5"))
    assert run(config, [7])["step"] == 5
    shutil.rmtree(tmp_path / "a")
    assert run(config)["step"] == 7


@pytest.mark.parametrize("key", ["resume", "init_from"])
def test_a_wrong_path_is_refused_before_any_rank_starts(tmp_path, key):
    for path, problem in [(tmp_path / "absent", "does not exist"), (tmp_path, "holds no")]:
        config = config_for(tmp_path / "run", **{key: str(path)})
        with pytest.raises(InputError, match=f"checkpoint.{key}=.* {problem}"):
            check_resume(config, describe(config))


def test_init_from_takes_the_weights_that_fit_and_names_the_others(run, tmp_path):
    run(config_for(tmp_path / "a"), [3])
    config = changed(config_for(tmp_path / "b", init_from=str(tmp_path / "a")), "model", layers=3)
    outcome = run(config, [], None, True, {"data.path": "second"})
    assert outcome["step"] == 0 and "start anew:\n  layers.2." in outcome["said"]
    for name, param in describe(config).params.items():
        taken = outcome["built"][name] == truth(param, "weight", 3).tolist()
        assert taken != name.startswith("layers.2.")
    assert "model.heads was 2 and is now 4" in run(changed(config, "model", heads=4))["error"]


def test_a_lora_checkpoint_leaves_its_base_out_and_finds_it_again(run, tmp_path):
    run(config_for(tmp_path / "base"), [3])
    config = config_for(tmp_path / "lora", init_from=str(tmp_path / "base"))
    config = changed(config, "lora", rank=2, targets=["v_proj"])
    run(config, [1], Mesh(tp=2))
    files = tmp_path.glob("lora/checkpoints/step-1/*.safetensors")
    assert all(".lora_" in name for file in files for name in load_file(file))
    table = truth(describe(config).params["embedding.weight"], "weight", 3).tolist()
    forgetful = changed(config, "checkpoint", init_from=None)
    assert run(forgetful)["built"]["embedding.weight"] == table

    def lose_the_copy():
        shutil.rmtree(next(tmp_path.glob("lora/checkpoints/base-*")))

    lose_the_copy()
    (tmp_path / "base").rename(tmp_path / "moved")
    assert "checkpoint.init_from set to where it is now" in run(forgetful)["error"]
    moved = changed(config, "checkpoint", init_from=str(tmp_path / "moved"))
    assert run(moved)["built"]["embedding.weight"] == table

    lose_the_copy()
    run(config_for(tmp_path / "base"), [4])
    assert "are not those that the checkpoint was trained with" in run(config)["error"]


def test_a_base_from_the_seed_is_drawn_again_from_that_seed(run, tmp_path):
    config = changed(config_for(tmp_path), "lora", rank=2)
    first = run(config, [1])["built"]["head.weight"]
    assert run(changed(config, "train", seed=7))["built"]["head.weight"] == first


def test_init_from_a_lora_checkpoint_trains_the_adapters_on_or_merges_them(run, tmp_path):
    lora = changed(config_for(tmp_path / "a"), "lora", rank=2, alpha=3.0)
    base = run(lora, [1])["built"]
    full = changed(config_for(tmp_path / "b", init_from=str(tmp_path / "a")), "train", seed=7)
    name, params = "layers.1.mlp.down_proj", describe(lora).params
    a, b = (truth(params[f"{name}.lora_{x}"], "weight", 1) for x in "ab")
    merged = torch.tensor(base[f"{name}.weight"]) + 1.5 * b @ a
    half = torch.tensor(run(full, [], Mesh(tp=2))["built"][f"{name}.weight"])
    torch.testing.assert_close(half, merged[:, : MODEL.mlp // 2])

    again = changed(full, "lora", rank=2, alpha=3.0)
    built = run(again, [1])["built"]
    assert (built[f"{name}.lora_b"], built[f"{name}.weight"]) == (
        b.tolist(),
        base[f"{name}.weight"],
    )
    shutil.rmtree(tmp_path / "a")
    assert run(again)["built"][f"{name}.weight"] == base[f"{name}.weight"]


def weights_alone(world, config, path):
    """Gives each parameter's weights, and the names of the stored tensors that were read."""
    model = describe(config)
    try:
        loader, _ = open_weights(config, model, world, path, Holds())
    except InputError as error:
        return {"error": str(error)}
    with mock.patch("trainer.checkpoint.tensors.tensor_key", wraps=tensor_key) as keys:
        source = loader.weights(random_weights(model, 99))
        frozen = [replace(param, trainable=False) for param in model.params.values()]
        built = {param.name: source(param, param.shard()).tolist() for param in frozen}
    loader.check_frozen_weights()
    return {"built": built, "read": {call.args[1] for call in keys.call_args_list}}


def test_weights_are_opened_alone_with_their_base_and_nothing_is_written(run, tmp_path):
    config = changed(config_for(tmp_path), "lora", rank=2)
    base = run(config, [1, 2])["built"]
    flip(tmp_path / "checkpoints/step-2/rank-00000.safetensors")
    before, outcome = contents(tmp_path), run(config, tmp_path, function=weights_alone)
    assert outcome["read"] == {"weight"} and contents(tmp_path) == before
    for name, param in describe(config).params.items():
        if param.trainable:
            assert outcome["built"][name] == truth(param, "weight", 1).tolist()
        elif name in base:
            assert outcome["built"][name] == base[name]
    other = changed(config, "model", layers=3)
    assert "model.layers was 2" in run(other, tmp_path, function=weights_alone)["error"]


def pruned_while_checked(world, config, path):
    """The run publishes step 3 and deletes step 2 just as that is being checked."""

    def verify(stored, *args):
        if stored.folder.name == "step-2":
            world.barrier()
            if world.rank == 0:
                (path / "step-3").rename(path / "checkpoints/step-3")
                shutil.rmtree(stored.folder)
            world.barrier()
        verify_files(stored, *args)

    with mock.patch("trainer.checkpoint.collective_io.verify_files", verify):
        loader, notices = open_weights(config, describe(config), world, path, Holds())
    return {"chosen": loader.stored.folder.name, "notices": notices}


def test_weights_that_a_live_run_deletes_are_chosen_again(run, tmp_path):
    config = config_for(tmp_path, keep=3)
    run(config, [1, 2, 3])
    (tmp_path / "checkpoints/step-3").rename(tmp_path / "step-3")
    outcome = run(config, tmp_path, function=pruned_while_checked)
    assert (outcome["chosen"], outcome["notices"]) == ("step-3", [])
