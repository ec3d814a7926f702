"""The process around one rank: its log, its signals, and its reports to the node."""

import contextlib
import faulthandler
import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import NoReturn

from trainer import console
from trainer.config import stored
from trainer.errors import StagewiseError
from trainer.launch import processes
from trainer.launch.rank import Rank
from trainer.launch.signals import Stop
from trainer.launch.wire import BEAT_S, Channel, Message
from trainer.runs import rundir

DUMP_STACKS = signal.SIGUSR2


def main() -> NoReturn:
    serve(processes.parent_channel())


def serve(node: Channel) -> NoReturn:
    """Run the rank that the node orders, report how it ended, and wait to be killed.

    A rank that left by itself would make its peers fail with "Connection closed".
    """
    try:
        processes.die_with_parent()
        with Stop().listening() as stop:
            if order := node.receive(None):
                node.send("ended", **_run(order, node, stop))
                while True:
                    signal.pause()
    finally:
        os._exit(1)


def _run(order: Message, node: Channel, stop: Stop) -> Message:
    console.guard_streams()
    rank = Rank(stored.loads(order["config"]), order["task"], lambda: stop.number)
    try:
        _take_place(order)
        threading.Thread(target=_beat, args=(rank, node, stop), daemon=True).start()
        for terminal in node.take_descriptors():
            os.set_inheritable(terminal, False)
            console.attach(open(terminal, "w", buffering=1, errors="replace"))  # noqa: SIM115
        rundir.redirect_output(rundir.log_path(Path(order["folder"]), order["rank"]))
        faulthandler.enable()
        faulthandler.register(DUMP_STACKS)
        print(f"--- rank {order['rank']}, process {os.getpid()}, {time.ctime()}")
        ending: Message = {"status": rank.run(node, lambda: _report(rank, node, stop))}
    except BaseException as error:
        with contextlib.suppress(OSError):  # the disk may be full
            traceback.print_exc()
        if isinstance(error, StagewiseError):
            ending = {"status": error.exit_status, "error": console.safe(str(error))}
        else:
            summary = "".join(traceback.format_exception_only(error)).strip()
            details = console.safe(traceback.format_exc())
            ending = {"status": 1, "error": console.safe(summary), "traceback": details}
    for stream in (console.terminal(), sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    return ending


def _take_place(order: Message) -> None:
    for name, value in order["environment"].items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    os.chdir(order.get("cwd", "."))
    # Last on the path: users' modules are found there, and shadow nothing.
    sys.path += [entry for entry in (*order.get("path", ()), os.getcwd()) if entry not in sys.path]


def _beat(rank: Rank, node: Channel, stop: Stop) -> None:
    while not node.closed:
        _report(rank, node, stop)
        message = node.receive(BEAT_S)
        if message and message["kind"] == "call":
            rank.calls.put(message)
        elif message and message["kind"] == "stop":
            stop.merge(message["signal"])
    os._exit(1)


def _report(rank: Rank, node: Channel, stop: Stop) -> None:
    since, what = rank.activity
    node.send("beat", since=since, doing=str(what), training=rank.training, signal=stop.number)
