"""Runs functions of `tests.rehearsal.rank`, each in a fork of one process that has imported it."""

import ctypes
import importlib
import importlib.util
import multiprocessing
import os
import subprocess
import traceback
from pathlib import Path
from typing import NamedTuple

import psutil

DEADLINE_S = 600


class Rehearsed(NamedTuple):
    faults: list[str]
    peak_bytes: int
    groups: int  # those that were used on the device


def build_shim(folder):
    """The path of the library that a CPU build of torch needs, or None for a CUDA build."""
    torch = Path(importlib.util.find_spec("torch").origin).parent
    if (torch / "lib" / "libtorch_cuda.so").exists():
        return None
    source, library = Path(__file__).with_name("cuda_shim.cpp"), folder / "cuda_shim.so"
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{torch}/include", f"-L{torch}/lib"]
    links = ["-lc10", "-ltorch_cpu", f"-Wl,-rpath,{torch}/lib"]
    subprocess.run(["g++", *flags, source, *links, "-o", library], check=True)
    return str(library)


def _serve(shim, pipe):
    os.environ.update(DS_ACCELERATOR="cuda", LOCAL_RANK="0")
    if shim:
        ctypes.CDLL(shim)
    rank = importlib.import_module("tests.rehearsal.rank")
    importlib.import_module("trainer.backends.transformers.backend")  # or many forks would
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    while True:
        name, args = pipe.recv()
        if child := os.fork():
            if status := os.waitpid(child, 0)[1]:
                pipe.send((None, f"The rehearsal's process ended with wait status {status}."))
            continue
        try:
            pipe.send((getattr(rank, name)(*args), None))
        except BaseException:
            pipe.send((None, traceback.format_exc()))
        os._exit(0)


class Runner:
    def __init__(self, shim):
        self._shim, self._process = shim, None

    def run(self, name, *args):
        if self._process is None:
            self._pipe, theirs = multiprocessing.Pipe()
            context = multiprocessing.get_context("spawn")
            self._process = context.Process(target=_serve, args=(self._shim, theirs), daemon=True)
            self._process.start()
            theirs.close()
        try:
            self._pipe.send((name, args))
            assert self._pipe.poll(DEADLINE_S), f"The rehearsal took over {DEADLINE_S} s."
            result, error = self._pipe.recv()
        except BaseException:
            self.close()
            raise
        assert error is None, error
        return result

    def close(self):
        if self._process is not None:
            for child in psutil.Process(self._process.pid).children():
                child.kill()
            self._process.kill()
            self._process.join()
            self._process = None
