"""What a rank does with its device before the first step."""

import os
import subprocess
import sys
from collections import Counter
from unittest.mock import patch

import pytest
import torch

from tests import cases

without_cuda = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch without a GPU")


@without_cuda
@pytest.mark.parametrize("command", ["train.steps=1", "plan"])
def test_a_torch_that_cannot_use_the_gpu_is_a_wrong_input(gpus, tmp_path, command):
    gpus(1, driver="535.104.05")
    arguments = [command, f"run.dir={tmp_path / 'run'}", "wandb.mode=disabled"]
    done = subprocess.run(
        [sys.executable, "-m", "trainer", *arguments], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 2 and "Traceback" not in done.stderr
    for words in ("driver 535.104.05", torch.__version__, "torch for CUDA 12", "hardware=cpu"):
        assert words in done.stderr


@pytest.mark.parametrize(
    ("driver", "build", "advice"),
    [
        ("535.104.05", "13.0", "Install a build of torch for CUDA 12"),
        ("580.65.06", None, "Install a build of torch for CUDA 13"),
        ("470.82.01", "13.0", "Install NVIDIA driver 580 or newer, or"),
        ("580.65.06", "13.0", "this build has kernels for it"),
    ],
)
def test_the_advice_suits_the_driver_and_the_build(gpus, monkeypatch, driver, build, advice):
    from trainer.engine.devices import usable_gpu
    from trainer.errors import InputError

    gpus(1, driver=driver)
    monkeypatch.setattr(torch.version, "cuda", build)
    with (
        patch.object(torch.cuda, "init", side_effect=RuntimeError("CUDA error\nand more")),
        pytest.raises(InputError, match=advice),
    ):
        usable_gpu(0)


def test_bf16_is_refused_on_a_gpu_without_it(monkeypatch):
    from trainer.engine.devices import require_precision
    from trainer.errors import InputError

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    require_precision(torch.device("cuda", 0), "fp32")
    with pytest.raises(InputError, match=r"has 7\.5\. Use train\.precision=fp32"):
        require_precision(torch.device("cuda", 0), "bf16")


@pytest.mark.parametrize(
    ("users", "setting"),
    [({}, "expandable_segments:True"), ({"PYTORCH_ALLOC_CONF": "backend:native"}, None)],
)
def test_the_allocators_segments_expand_unless_the_user_sets_it_up(users, setting):
    from trainer.launch import rank

    with patch.dict(os.environ, users), patch("trainer.engine.startup.preload"):
        rank.preload("cuda")
        assert os.environ.get("PYTORCH_CUDA_ALLOC_CONF") == setting


def test_a_rank_starts_without_loading_the_compiler_and_leaves_it_enabled():
    script = (
        "import os, sys; from trainer.launch import rank; rank.preload('cpu'); "
        "print('torch._inductor.lowering' in sys.modules, os.getenv('TORCHDYNAMO_DISABLE'))"
    )
    shown = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert shown.splitlines()[-1] == "False None"


def _reads(world, overrides):
    from trainer.training.session import Session

    config, model, plan = cases.planned(world, overrides)
    reads = Counter()

    def counting(source):
        return lambda param, shard: (reads.update([param.name]), source(param, shard))[1]

    Session(config, model, plan.layout, world, counting)
    return set(reads.values())


@pytest.mark.parametrize("options", ["mesh.pp=1 mesh.dp=2", "mesh.pp=2 lora.rank=2"])
def test_set_up_draws_each_parameter_once(pool, options):
    assert pool(2).run(_reads, f"train.precision=bf16 {options}") == [{1}, {1}]
