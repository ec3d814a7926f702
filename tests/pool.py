"""Long-lived ranks that run many cases, since a fresh DeepSpeed process costs seconds."""

import gc
import multiprocessing
import os
import socket
import sys
import time
import traceback
from multiprocessing import forkserver
from multiprocessing.connection import wait

DEADLINE_S = 240


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start_forkserver(preloaded="tests.preloaded"):
    """The first call decides the imports and the environment of all later CPU ranks."""
    forkserver.set_forkserver_preload([preloaded])
    forkserver.ensure_running()


def _serve(rank, size, port, device, hosts, pipe):
    from trainer.engine.startup import join

    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ.update({name: str(value) for name, value in place.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    if hosts:
        hosts[rank].enter()
        os.environ.update(MASTER_ADDR=hosts[0].address, GLOO_SOCKET_IFNAME="cable")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    world = join(device, DEADLINE_S)
    modules = len(sys.modules)
    while True:
        try:
            function, args, environment, folder = pipe.recv()
        except EOFError:
            os._exit(0)
        try:
            os.environ.update(environment)
            os.chdir(folder)
            pipe.send((function(world, *args), None))
        except BaseException:
            pipe.send((None, traceback.format_exc()))
            continue
        world.barrier()
        gc.collect()
        if len(sys.modules) > modules:  # each later collection would go through all new imports
            modules = len(sys.modules)
            gc.freeze()


class Ranks:
    """With `hosts` from `tests.launch.network`, each rank runs on its own."""

    def __init__(self, size, device="cpu", hosts=()):
        self.hosts = hosts
        self.size, self.device, self.processes, self.pipes = size, device, [], []

    def _start(self):
        context = multiprocessing.get_context("forkserver" if self.device == "cpu" else "spawn")
        if self.device == "cpu":
            start_forkserver()
        port = free_port()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            args = rank, self.size, port, self.device, self.hosts, theirs
            self.processes.append(context.Process(target=_serve, args=args, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def run(self, function, *args, deadline_s=DEADLINE_S):
        """Each rank's result of `function(world, *args)`. After a failure the ranks are new."""
        if not self.processes:
            self._start()
        ours = {k: v for k, v in os.environ.items() if k.startswith(("STAGEWISE_", "WANDB_"))}
        for pipe in self.pipes:
            pipe.send((function, args, ours, os.getcwd()))
        results, due = {}, time.monotonic() + deadline_s
        try:
            while waiting := [pipe for pipe in self.pipes if pipe not in results]:
                ready = wait(waiting, due - time.monotonic())
                assert ready, f"{len(waiting)} ranks did not finish in {deadline_s} s"
                try:
                    results[ready[0]], error = ready[0].recv()
                except EOFError:
                    error = "Its process ended, perhaps killed for want of memory."
                assert error is None, f"rank {self.pipes.index(ready[0])}:\n{error}"
        except BaseException:
            self.close()
            raise
        return [results[pipe] for pipe in self.pipes]

    def close(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()
        self.processes, self.pipes = [], []
