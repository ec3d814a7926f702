"""A job under deepspeed, torchrun or srun.

Each process that they start becomes the node of one rank, and that of rank 0 supervises them all.
So a job stops, fails and restarts in the same way under every launcher.
"""

import argparse
import contextlib
import os
import resource
import signal
import threading
import time
from pathlib import Path

import psutil

from trainer import console
from trainer.config.schema import Config
from trainer.doctor.task import DoctorTask
from trainer.errors import InputError, StagewiseError
from trainer.launch import causes, rendezvous, signals
from trainer.launch.causes import Ending
from trainer.launch.job import run_job
from trainer.launch.node import Node
from trainer.launch.place import Place, detect
from trainer.launch.rank import arrival_timeout_s
from trainer.launch.supervisor import Peer
from trainer.training.evaluation.result import takes_steps
from trainer.training.preflight import preflight, ready

_POLL_S = 0.5


def run(config: Config, task: str = "train") -> int:
    """`config` has not been through preflight: rank 0 does that for all."""
    place = detect()
    assert place, "no outside launcher has started this process"
    return serve(config, task, place, config.launcher.max_restarts).status


def serve(config: Config, task: str, place: Place, restarts: int) -> Ending:
    launchers = _launchers()
    threading.Thread(target=_follow, args=(launchers, place), daemon=True).start()
    timeout_s = arrival_timeout_s(config, task)
    if place.rank:
        return _serve_rank(config, place, timeout_s)
    with contextlib.suppress(ValueError, OSError):  # a connection for each rank
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    peers: list[Peer] = []
    ending = Ending(1, "Rank 0 failed before the first step. Its host shows the cause.")
    try:
        with signals.raising():  # until `run_job` listens for them itself
            address = rendezvous.gather(config, place, peers, timeout_s)
            _check_hostfile(launchers)
            config = rendezvous.on_arrived_hosts(config, place, peers)
            if DoctorTask.parse(task):  # it needs no data or weights, and checks the devices itself
                config = preflight(config, place.size)[0]
            else:
                config = ready(config, place.size, trains=takes_steps(task))
            ending = run_job(config, task, [rendezvous.slot(place)], restarts, peers, address)
    except StagewiseError as error:
        ending = Ending(error.exit_status, console.safe(str(error)))
        causes.tell(ending.text)
    except signals.Stopped as stop:
        ending = causes.stopped(stop.args[0], training=False)
        causes.tell(ending.text)
    finally:
        # Last of all: once a process exits, its launcher may kill this one.
        for peer in peers:
            peer.channel.send("end", status=ending.status, cause=ending.cause)
    return ending


def _serve_rank(config: Config, place: Place, timeout_s: float) -> Ending:
    end = Node(rendezvous.join(config, place, timeout_s), config).serve()
    if end is None:
        ending = causes.lost(f"rank 0 on {place.address}")
        speaks = place.local_rank == 0 or place.rank == 1
    else:
        ending = Ending(end["status"], end["cause"])
        speaks = place.local_rank == 0 and place.launcher != "srun"  # srun has one output for all
    if speaks and ending.cause:
        causes.tell(ending.text)
    return ending


def _launchers() -> list[psutil.Process]:
    """Our parent, and its parent too where that is `deepspeed`, which dies without telling it."""
    found = []
    with contextlib.suppress(psutil.Error):
        found = psutil.Process().parents()[:1]
        if found and "deepspeed.launcher.launch" in found[0].cmdline():
            found += found[0].parents()[:1]
    return found


def _follow(launchers: list[psutil.Process], place: Place) -> None:
    """Our ranks die with us, and the other hosts then lose them."""
    with contextlib.suppress(psutil.NoSuchProcess):
        while all(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in launchers):
            time.sleep(_POLL_S)
    time.sleep(_POLL_S)  # for our own copy of a signal to arrive
    if signal.SIGHUP in signals.heard:  # a closed terminal kills `deepspeed`, while the job saves
        return
    if place.local_rank == 0:
        causes.tell(causes.LAUNCHER_DIED.text)
    os._exit(1)


def _check_hostfile(launchers: list[psutil.Process]) -> None:
    """`deepspeed` only warns of a missing hostfile, and then trains on one host."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-H", "--hostfile", nargs="?")
    for process in launchers[1:]:
        with contextlib.suppress(psutil.Error):
            hostfile = parser.parse_known_args(process.cmdline())[0].hostfile
            if hostfile and not Path(process.cwd(), hostfile).exists():
                raise InputError(
                    f"deepspeed --hostfile {hostfile} does not exist. "
                    "Correct the path, or leave the flag out to train on this host alone."
                )
