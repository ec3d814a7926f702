"""The parent of some of a host's ranks: starts and kills them as the supervisor says.

It runs none of their code, so it still answers when they are stuck, and outlives them to say how
they died.
"""

import os
import signal
import socket
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from trainer.config.schema import Config
from trainer.launch import causes, handover, harness, processes, rank, signals
from trainer.launch.wire import LOOPBACK, Channel, Message, readable
from trainer.runs import rundir

_TICK_S = 0.1
_ORPHANS_S = 3.0  # for what a killed rank leaves to end in order, such as the W&B run
_GIVE_UP_S = 8.0  # a process inside a GPU driver can take its time over SIGKILL


@dataclass
class _Child:
    pid: int
    channel: Channel
    handle: subprocess.Popen[bytes] | None = None  # dropped too early, it would reap the process


class Node:
    def __init__(self, supervisor: Channel, own_config: Config | None = None) -> None:
        """A node of an outside launcher has its `own_config`, whose secrets its orders lack.

        Without one the node is local: a fresh process that serves one job after another.
        """
        self._supervisor = supervisor
        self._own_config = own_config
        self._local = own_config is None
        self._children: dict[int, _Child] = {}
        self._lock: list[int] = []
        self._order: Message = {}
        self._training = False

    def serve(self) -> Message | None:
        """Returns the job's end as the supervisor tells it, or None if the supervisor is lost."""
        processes.adopt_orphans()
        with signals.Stop().listening() as stop:
            try:
                return self._loop(stop)
            finally:
                abandoned = 0 in self._children and self._order["task"] == "train"
                self._kill_all()
                if abandoned:
                    causes.record(Path(self._order["folder"]), causes.LAUNCHER_DIED, self._training)

    def _loop(self, stop: signals.Stop) -> Message | None:
        told = (0, False)
        while not self._supervisor.closed:
            readable(self._channels(), _TICK_S)
            if told != (stop.number, stop.urgent):
                told = (stop.number, stop.urgent)
                self._supervisor.send("signal", signal=stop.number, urgent=stop.urgent)
            self._relay()
            while message := self._supervisor.receive():
                if message["kind"] == "end":
                    return message
                self._obey(message)
            if stop.number and not self._children and (self._local or not self._order):
                ending = causes.stopped(stop.number, training=False)
                return {"status": ending.status, "cause": ending.cause}
        return None

    def _channels(self) -> list[Channel]:
        return [self._supervisor, *(child.channel for child in self._children.values())]

    def _obey(self, message: Message) -> None:
        if message["kind"] == "start":
            self._start(message)
        elif message["kind"] == "preload":
            _preload(Path(os.devnull))
        elif message["kind"] == "call" and message["rank"] in self._children:
            self._children[message["rank"]].channel.send(**message)
        elif message["kind"] == "stop":
            for child in self._children.values():
                child.channel.send("stop", signal=message["signal"])
        elif message["kind"] == "signal":
            for number, child in self._children.items():
                if number not in message["spare"]:
                    os.kill(child.pid, message["signal"])
        elif message["kind"] == "clear":
            self._kill_all()
            while self._lock:
                os.close(self._lock.pop())
            self._supervisor.send("cleared")

    def _start(self, order: Message) -> None:
        if self._own_config:
            order["config"] = handover.completed(order["config"], self._own_config, order["folder"])
        self._order = order
        self._training = False
        descriptors = self._supervisor.take_descriptors()
        terminal = descriptors[:1]
        self._lock = descriptors[1:]
        log = rundir.log_path(Path(order["folder"]), 0)
        # A fork after CUDA's driver is initialised cannot use it, and importing DeepSpeed does so.
        fork = self._local and order["device"] == "cpu" and _preload(log)
        for number, local_rank, local_size in order["slots"]:
            child = self._children[number] = self._fork() if fork else self._spawn()
            environment = {
                **_interfaces(order["address"]),
                **order["environment"],
                "RANK": str(number),
                "LOCAL_RANK": str(local_rank),
                "LOCAL_WORLD_SIZE": str(local_size),
            }
            own = {**order, "kind": "rank", "rank": number, "environment": environment}
            child.channel.send(descriptors=terminal if number == 0 else (), **own)
        for descriptor in terminal:
            os.close(descriptor)

    def _fork(self) -> _Child:
        ours, theirs = socket.socketpair()
        with theirs, signals.deferred():
            if (pid := os.fork()) == 0:
                ours.close()
                for channel in self._channels():
                    channel.close()
                harness.serve(Channel(theirs))
        return _Child(pid, Channel(ours))

    def _spawn(self) -> _Child:
        process, channel = processes.spawn(harness.__name__)
        return _Child(process.pid, channel, process)

    def _relay(self) -> None:
        for number, child in list(self._children.items()):
            gone, status = os.waitpid(child.pid, os.WNOHANG)
            while message := child.channel.receive():
                self._training |= message.get("training", False)
                self._supervisor.send(**message, rank=number)
            if gone:
                self._supervisor.send("died", rank=number, code=os.waitstatus_to_exitcode(status))
                self._children.pop(number).channel.close()

    def _kill_all(self) -> None:
        for child in self._children.values():
            os.kill(child.pid, signal.SIGKILL)
        began = time.monotonic()
        while _reap() and (waited_s := time.monotonic() - began) < _GIVE_UP_S:
            if waited_s > _ORPHANS_S:
                processes.kill_descendants()
            time.sleep(0.02)
        while self._children:
            self._children.popitem()[1].channel.close()


def _reap() -> bool:
    """Whether any child is left."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _preload(log: Path) -> bool:
    """Where this fails, ranks started afresh meet the same error, and report it."""
    processes.die_with_parent()  # nobody reads the channel during these seconds
    try:
        rundir.redirect_output(log)
        rank.preload("cpu")
    except Exception:
        return False
    finally:
        processes.die_with_parent(False)
    return True


def _interfaces(address: str) -> dict[str, str]:
    """The variables that make the ranks listen at `address`, unless the user has set them.

    Left alone, gloo takes what the host's name resolves to, and NCCL avoids loopback. On several
    hosts NCCL chooses for itself, as it knows the fastest network.
    """
    backends = ("GLOO", "NCCL") if address == LOOPBACK else ("GLOO",)
    variables = {f"{backend}_SOCKET_IFNAME" for backend in backends} - set(os.environ)
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return dict.fromkeys(variables, name)
    return {}


def main() -> None:
    Node(processes.parent_channel()).serve()
    os._exit(0)  # unloading torch takes seconds
