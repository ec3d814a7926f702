import os
import shutil
import sys
from collections import Counter

import pytest

from tests.needs import NEEDS, require
from tests.pool import Ranks, start_forkserver

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", DS_ACCELERATOR="cpu")
# OpenMP's threads spin while they wait for each other, which is slow on cores that tests share.
os.environ.setdefault("OMP_NUM_THREADS", "1")
GPUS = os.environ.get("CUDA_VISIBLE_DEVICES")
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # so that a test means the same on every machine
for name in ("WANDB_API_KEY", "WANDB_BASE_URL"):
    os.environ.pop(name, None)
# peft imports bitsandbytes, which would fetch a kernel from the hub with this package and run it.
sys.modules["kernels"] = None

# The edit loop's subset: each package's core, with few fresh processes.
QUICK = (
    *("config/", "schedule/", "hub/", "planning/test_planner", "planning/test_partition"),
    *(
        "models/test_blocks",
        "engine/test_engine",
        "engine/test_executor",
        "transformers_backend/test_check",
    ),
    *(
        "data/chat/test_chat",
        "data/records/test_layouts",
        "data/test_stream",
        "checkpoint/test_format",
    ),
    *("checkpoint/test_export.", "training/test_train", "training/test_verify"),
    *("tracking/test_metrics", "report/test_command", "report/test_formats"),
)
# These have few tests and take long. Started late, one would leave the other worker idle.
LONG = (
    *("benchmarks/", "engine/test_compiling", "launch/test_hangup", "launch/test_two_hosts"),
    *("test_packaging", "test_walkthroughs", "transformers_backend/test_experts"),
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.removeprefix("tests/").startswith(QUICK):
            item.add_marker("quick")
    counts = Counter(item.path for item in items)

    def longest_first(item):
        return not item.nodeid.removeprefix("tests/").startswith(LONG), -counts[item.path]

    if "PYTEST_XDIST_WORKER" in os.environ:
        items.sort(key=longest_first)


def pytest_configure(config):
    config.addinivalue_line("markers", "quick: the subset for the edit loop")
    for marker in (*NEEDS, "cuda"):
        config.addinivalue_line("markers", f"{marker}: skipped where the machine lacks it")


def pytest_runtest_setup(item):
    for marker in NEEDS:
        if item.get_closest_marker(marker):
            require(marker)
    if item.get_closest_marker("cuda") and not shutil.which("nvidia-smi"):
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def _gpus_for_tests_that_ask(request, monkeypatch):
    if request.node.get_closest_marker("cuda"):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        if GPUS is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", GPUS)


@pytest.fixture(scope="session", autouse=True)
def _cache(tmp_path_factory):
    os.environ["STAGEWISE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def pool():
    """`pool(n).run(function, *args)` calls `function(world, *args)` on n ranks."""
    start_forkserver("tests.preloaded_for_tests")  # before a test has changed the environment
    pools = {}
    yield lambda size, device="cpu": pools.setdefault((size, device), Ranks(size, device))
    for ranks in pools.values():
        ranks.close()


NVIDIA_SMI = """#!/bin/sh
for n in {indices}; do
    echo "${{1#--query-gpu=}}" | sed "s/,/, /g; s/index/$n/; s/uuid/GPU-${{n}}abc/; s/name/{name}/
        s/memory.total/81920/; s/compute_cap/{capability}/; s/driver_version/{driver}/"
done
"""


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    """Puts an nvidia-smi on the path that lists so many GPUs."""
    from trainer.planning import hardware

    def install(count, name="NVIDIA H100 80GB HBM3", capability="9.0", driver="580.65.06"):
        indices = " ".join(map(str, range(count)))
        script = NVIDIA_SMI.format(indices=indices, name=name, capability=capability, driver=driver)
        (tmp_path / "nvidia-smi").write_text(script)
        (tmp_path / "nvidia-smi").chmod(0o755)
        forget()

    def forget():
        for value in vars(hardware).values():
            getattr(value, "cache_clear", bool)()

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    yield install
    forget()
