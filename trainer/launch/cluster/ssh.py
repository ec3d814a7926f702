"""`launcher=hostfile`: an agent on every host, over plain ssh.

The config and the environment travel on standard input, where no shell reads them and `ps` does
not show them.
"""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path

from trainer import console
from trainer.config import stored
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.launch import causes, handover, processes
from trainer.launch.causes import Ending
from trainer.launch.cluster import agent
from trainer.launch.cluster.hosts import deepspeed_env, read_hostfile
from trainer.launch.job import ended_diverged, resuming, with_restarts
from trainer.launch.rank import set_up_timeout_s
from trainer.launch.rendezvous import link_timeout_s
from trainer.launch.signals import Stop
from trainer.launch.wire import BEAT_S, LOOPBACK, Channel, Message, readable

_PASSED_PREFIXES = (
    *("STAGEWISE_", "WANDB_", "HF_", "HUGGING", "TRANSFORMERS_", "TOKENIZERS_"),
    *("NCCL_", "GLOO_", "TORCH_", "PYTORCH_", "CUDA_", "DS_", "OMP_", "FI_", "UCX_"),
)
_PASSED = {"PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"}
_OF_THIS_HOST = {"CUDA_VISIBLE_DEVICES", "WANDB_SERVICE"}
_SSH_FAILED = 255
_CONNECT_S = 30
_VERDICT_S = 10.0
_RETRY_S = 5.0


def run(config: Config, task: str) -> int:
    hosts = read_hostfile(config.launcher.hostfile)
    if not shutil.which("ssh"):
        raise InputError("launcher=hostfile needs ssh, which is not on the PATH. Install OpenSSH.")
    environment = passed_environment() | deepspeed_env()
    with Stop().listening() as stop:
        patience_s = 0.0

        def attempt() -> Ending:
            nonlocal config, patience_s
            deadline = time.monotonic() + patience_s
            while True:
                with _links(hosts, config) as links:
                    unready = _connect(links, stop)
                    ending = unready or _train(config, task, hosts, environment, links, stop)
                if not unready or stop.number or time.monotonic() > deadline:
                    break
                _wait([], _RETRY_S, lambda: stop.number)
            if not unready:  # the hosts have worked, so one that is lost may be rebooting
                config = resuming(config)
                patience_s = set_up_timeout_s(config)
            if ending.cause:
                causes.tell(ending.text)
            return ending

        def hopeless() -> bool:
            return bool(stop.number) or ended_diverged(Path(str(config.run.dir)))

        restarts = config.launcher.max_restarts if task == "train" else 0
        return with_restarts(attempt, restarts, hopeless).status


def passed_environment() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if (name.startswith(_PASSED_PREFIXES) or name.upper() in _PASSED)
        and name not in _OF_THIS_HOST
    }


class _Link:
    """One ssh connection. Its last lines are kept for a failure, or printed once it is `shown`."""

    def __init__(self, host: str, config: Config, printer: Executor) -> None:
        self.host = host
        self.shown = False
        self.hello: Message = {}
        self._printer = printer
        self._tail: deque[str] = deque(maxlen=20)
        options = {
            "BatchMode": "yes",
            "ConnectTimeout": _CONNECT_S,
            "ServerAliveInterval": max(1, link_timeout_s(config) // 4),
            "ServerAliveCountMax": 3,
        }
        command = ["ssh", "-T", *(f"-o{name}={value}" for name, value in options.items())]
        command += ["--", host, "exec " + shlex.join(processes.python_command(agent.__name__))]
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
                elif self.shown:
                    self._printer.submit(print, text, end="", file=target, flush=True)
                else:
                    self._tail.append(text)

    def failure(self, headline: str) -> Ending:
        self.listen()
        return Ending(1, headline, "" if self.shown else "".join(self._tail).strip())


@contextlib.contextmanager
def _links(hosts: Iterable[str], config: Config) -> Iterator[list[_Link]]:
    """Hangs up at the end. An agent whose input ends leaves no process behind."""
    with ThreadPoolExecutor(1) as printer:  # a paused terminal must not hold up the beats
        links = [_Link(host, config, printer) for host in hosts]
        try:
            yield links
        finally:
            for link in links:
                assert link.process.stdin
                link.process.stdin.close()
            _wait(links, _VERDICT_S, lambda: all(link.ended or not link.hello for link in links))
            for link in links:
                link.process.kill()
                link.process.wait()
                link.listen()


def _connect(links: Sequence[_Link], stop: Stop) -> Ending | None:
    """Nothing starts until every host has answered."""
    _wait(
        links,
        2 * _CONNECT_S,
        lambda: stop.number or any(k.ended for k in links) or all(k.hello for k in links),
    )
    if stop.number:
        return causes.stopped(stop.number, training=False)
    for link in sorted(links, key=lambda link: not link.ended):
        if link.ended or not link.hello:
            return link.failure(
                f"Cannot start on {link.host}. `ssh {link.host}` must work without a prompt, "
                f"and {sys.executable} must be there, with Stagewise installed."
            )
    return None


def _train(
    config: Config,
    task: str,
    hosts: dict[str, int],
    environment: dict[str, str],
    links: Sequence[_Link],
    stop: Stop,
) -> Ending:
    first = links[0]
    first.shown = True
    handed = {handover.CONFIG_VARIABLE: stored.dump(config), **handover.secret_variables(config)}
    for node_rank, link in enumerate(links):
        link.channel.send(
            "start",
            task=task,
            hosts=hosts,
            node_rank=node_rank,
            address=_master_address(first, environment, alone=len(links) == 1),
            port=(os.environ | environment).get("MASTER_PORT") or first.hello["port"],
            cwd=os.getcwd(),
            environment=environment | handed,
            timeout_s=max(link_timeout_s(config), _VERDICT_S),
        )
    failed: _Link | None = None
    deadline = float("inf")
    while not first.ended and time.monotonic() < deadline:
        told = (stop.number, stop.urgent)
        for link in links:
            link.channel.send("beat", signal=stop.number, urgent=stop.urgent)
        _wait(links, BEAT_S, lambda: first.ended or told != (stop.number, stop.urgent))  # noqa: B023
        # Rank 0 knows the cause better, unless it is still waiting for this host.
        if not failed and (failed := next((k for k in links if k.process.poll()), None)):
            deadline = time.monotonic() + _VERDICT_S
    if first.process.poll() == _SSH_FAILED:
        return first.failure(str(causes.lost(first.host).cause))
    if failed and not first.ended:
        return failed.failure(f"The job failed on {failed.host}:")
    return Ending(first.process.returncode if first.process.returncode >= 0 else 1)


def _master_address(first: _Link, environment: dict[str, str], alone: bool) -> str:
    """The address at which ssh reached the first host, as a hostfile's name may be an alias."""
    if alone:
        return LOOPBACK
    useful = [each for each in first.hello["reached_at"] if not each.startswith(("127.", "::1"))]
    return (os.environ | environment).get("MASTER_ADDR") or [*useful, first.hello["host"]][0]


def _wait(links: Sequence[_Link], limit_s: float, done: Callable[[], object]) -> None:
    deadline = time.monotonic() + limit_s
    while not done() and time.monotonic() < deadline:
        if readable([channel for link in links for channel in link.targets], 0.05):
            for link in links:
                link.listen()
