"""The ssh connections to the hosts' agents."""

import json
import shlex
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import AbstractContextManager

from trainer import console
from trainer.config.schema import Config
from trainer.launch import processes
from trainer.launch.causes import Ending
from trainer.launch.cluster import agent
from trainer.launch.rendezvous import link_timeout_s
from trainer.launch.wire import Channel, Message, readable

CONNECT_S = 30
HANG_UP_S = 10.0  # for an agent to end its job
_SSH_FAILED = 255


class Connection:
    """Its last lines are kept for a failure, or printed once it is `shown`."""

    def __init__(self, host: str, config: Config, printer: Executor) -> None:
        self.host = host
        self.shown = False
        self.hello: Message = {}
        self.progress: Message = {}
        self.opened_at = time.monotonic()
        self._printer = printer
        self._tail: deque[str] = deque(maxlen=20)
        options = {
            "BatchMode": "yes",
            "ConnectTimeout": CONNECT_S,
            "ServerAliveInterval": max(1, link_timeout_s(config) // 4),
            "ServerAliveCountMax": 3,
        }
        remote = [*processes.python_command(agent.__name__), str(config.run.dir)]
        command = ["ssh", "-T", *(f"-o{name}={value}" for name, value in options.items())]
        command += ["--", host, "exec " + shlex.join(remote)]
        pipe = subprocess.PIPE
        # In its own session: Ctrl-C must reach the ranks through the connection, not cut it.
        self.process = subprocess.Popen(
            command, bufsize=0, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
        )
        assert self.process.stdout and self.process.stderr
        self.channel = Channel(self.process.stdout, self.process.stdin)
        self.targets = {
            Channel(self.process.stderr): sys.stderr,
            self.channel: console.unfiltered(sys.stdout),  # filtered by the ranks, and may be JSON
        }

    @property
    def ended(self) -> bool:
        return self.process.poll() is not None

    @property
    def is_ready(self) -> bool:
        return bool(self.hello) and not self.ended

    @property
    def is_lost(self) -> bool:
        """Whether ssh has failed, or had to be killed because the host did not hang up."""
        status = self.process.poll() or 0
        return status == _SSH_FAILED or status < 0

    def listen(self) -> None:
        for channel, target in self.targets.items():
            while message := channel.receive():
                # The job itself may print a line that looks like a message.
                text = (
                    message["text"] if message["kind"] == "output" else f"{json.dumps(message)}\n"
                )
                if message["kind"] == "hello" and not self.hello:
                    self.hello = message
                    self._tail.clear()  # a login banner
                elif message["kind"] == "progress" and "steps_left" in message:
                    self.progress = message
                elif self.shown:
                    self._printer.submit(print, text, end="", file=target, flush=True)
                else:
                    self._tail.append(text)

    def failure(self, headline: str) -> Ending:
        self.listen()
        return Ending(1, headline, "" if self.shown else "".join(self._tail).strip())

    def unreachable(self) -> Ending:
        return self.failure(
            f"Cannot start on {self.host}. `ssh {self.host}` must work without a prompt, "
            f"and {sys.executable} must be there, with Stagewise installed."
        )

    def hang_up(self) -> None:
        """An agent whose input ends leaves no process behind."""
        assert self.process.stdin
        self.process.stdin.close()

    def close(self) -> None:
        self.hang_up()
        self.process.kill()
        self.process.wait()
        self.listen()
        for channel in self.targets:
            channel.close()


class Connections(AbstractContextManager["Connections"]):
    """One for each host, in the hostfile's order. It hangs up on all at the end."""

    def __init__(self, hosts: Iterable[str], config: Config) -> None:
        self._config = config
        self._printer = ThreadPoolExecutor(1)  # a paused terminal must not hold up the beats
        self.all = [Connection(host, config, self._printer) for host in hosts]

    def open_again(self, connection: Connection) -> None:
        connection.close()
        fresh = Connection(connection.host, self._config, self._printer)
        self.all[self.all.index(connection)] = fresh

    def wait(self, limit_s: float, done: Callable[[], object]) -> None:
        deadline = time.monotonic() + limit_s
        while not done() and time.monotonic() < deadline:
            if readable([channel for each in self.all for channel in each.targets], 0.05):
                for connection in self.all:
                    connection.listen()

    def __exit__(self, *_: object) -> None:
        for connection in self.all:
            connection.hang_up()
        self.wait(HANG_UP_S, lambda: not any(each.is_ready for each in self.all))
        for connection in self.all:
            connection.close()
        self._printer.shutdown()
