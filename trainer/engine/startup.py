"""Making this process a rank."""

import contextlib
import ctypes
import gc
import importlib
import logging
import os
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist

from trainer.engine.devices import usable_gpu
from trainer.garbage import collection_paused
from trainer.parallel.listening import listener
from trainer.parallel.world import World

# DeepSpeed and torch import these while the first engine is built, which takes seconds per rank.
_LATE_IMPORTS = (
    "torch._dynamo",
    "deepspeed.runtime.pipe.engine",
    "deepspeed.module_inject.auto_ep_layer",
    "trainer.engine.engine",
)
_NO_COMPILER = "TORCHDYNAMO_DISABLE"
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


@collection_paused()
def preload() -> None:
    """Import what a rank needs. On the CPU it is safe to fork afterwards."""
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    logging.disable(logging.WARNING)
    try:
        for name in _LATE_IMPORTS:
            importlib.import_module(name)
        _import_muon()
    finally:
        logging.disable(logging.NOTSET)
        gc.freeze()  # imports make a million objects and no garbage


def _import_muon() -> None:
    """Every engine imports this optimizer, which no job uses. Its decorators would load the whole
    compiler, which takes a fifth of a rank's start."""
    before = os.environ.get(_NO_COMPILER)
    os.environ[_NO_COMPILER] = "1"
    try:
        importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")
    finally:
        del os.environ[_NO_COMPILER]
        if before is not None:
            os.environ[_NO_COMPILER] = before


def tune_process(local_ranks: int) -> None:
    """Share the cores out, and keep freed tensors' memory so that no step faults it in again."""
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    share = max(1, len(os.sched_getaffinity(0)) // local_ranks)
    torch.set_num_threads(int(chosen) if chosen.isdigit() and int(chosen) else share)
    with contextlib.suppress(AttributeError):  # not glibc
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)


def join(device: str, timeout_s: float) -> World:
    """Meet the other ranks, as RANK, WORLD_SIZE, LOCAL_RANK and MASTER_ADDR/PORT say."""
    os.environ["DS_ACCELERATOR"] = device
    preload()
    tune_process(int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    warnings.filterwarnings("ignore", message=".*(all_gather_into|reduce_scatter)_tensor.*")
    warnings.filterwarnings("ignore", message=".*_timeout was specified.*")  # for the links' groups
    timeout = timedelta(seconds=timeout_s)
    # DeepSpeed's subgroups would get 30 minutes whatever it is told.
    vars(dist.distributed_c10d).update(default_pg_timeout=timeout, default_pg_nccl_timeout=timeout)
    rank = int(os.environ["RANK"])
    size = int(os.environ["WORLD_SIZE"])
    store = _open_store(rank, size, timeout)
    place = torch.device("cpu")
    backend = "gloo"
    if device == "cuda":
        place = usable_gpu(int(os.environ["LOCAL_RANK"]))
        os.environ["LOCAL_RANK"] = str(place.index)  # DeepSpeed takes it for the device's index
        backend = "gloo" if _devices_are_shared(store, rank, size, place) else "nccl"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    importlib.import_module("deepspeed").init_distributed(backend, timeout=timeout)
    # Ranks wait here for a peer that works at length. The supervisor tells that from a hang.
    return World(place, dist.new_group(backend="gloo", timeout=timedelta(days=1)))


def _open_store(rank: int, size: int, timeout: timedelta) -> dist.Store:
    if rank:
        return next(dist.rendezvous("env://", timeout=timeout))[0]
    address = os.environ["MASTER_ADDR"]
    port = int(os.environ["MASTER_PORT"])
    server = listener(address, port).detach()
    return dist.TCPStore(address, port, size, True, timeout, master_listen_fd=server)


def _devices_are_shared(store: dist.Store, rank: int, size: int, device: torch.device) -> bool:
    """NCCL refuses two ranks on one GPU."""
    store.set(f"device/{rank}", str(torch.cuda.get_device_properties(device).uuid))
    return len(set(store.multi_get([f"device/{peer}" for peer in range(size)]))) < size
