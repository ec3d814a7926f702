"""`launcher.min_nodes` with a hostfile: a job goes on with the hosts that answer.

Every change of hosts is an ordinary resume, for which rank 0 plans again.
"""

import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass

from trainer.config.elastic import with_open_layout
from trainer.config.schema import Config
from trainer.console.wording import abridged
from trainer.errors import InputError
from trainer.launch import causes
from trainer.launch.causes import Ending
from trainer.launch.cluster.connection import CONNECT_S, HANG_UP_S, Connection, Connections
from trainer.launch.cluster.hosted import HostedJob, lease_s
from trainer.launch.job import resuming

RETRY_S = 5.0
_GRACE_S = 1.0  # for a host that was lost to answer, once the others have
_GROW = signal.SIGUSR1

Hosts = frozenset[str]


@dataclass(frozen=True)
class Pace:
    """What a start on some hosts has shown."""

    ranks: int
    tokens_per_s: float
    start_s: float  # until its first steps


def growing_pays(present: Pace, left_s: float, ranks: int, known: Pace | None) -> bool:
    """Whether so many ranks would save more than a stop and a start cost, which is two starts.

    Hosts that have never run together are taken to be as much faster as they have more ranks.
    """
    tokens_per_s = known.tokens_per_s if known else present.tokens_per_s * ranks / present.ranks
    return left_s * (1 - present.tokens_per_s / tokens_per_s) > 2 * present.start_s


def _hosts(connections: Sequence[Connection]) -> Hosts:
    return frozenset(connection.host for connection in connections)


def _names(connections: Sequence[Connection]) -> str:
    return abridged([connection.host for connection in connections])


class ElasticStarts:
    def __init__(self, config: Config, job: HostedJob) -> None:
        self._config = config
        self._job = job
        self._least = config.launcher.min_nodes or len(job.slots)
        self._has_started = False
        self._has_run_folder = False
        self._first = next(iter(job.slots))
        self._silent: Hosts = frozenset()
        self._working: Hosts = frozenset()  # those of the latest start that was not refused
        self._refused: set[Hosts] = set()
        self._paces: dict[Hosts, Pace] = {}
        self._started_at = 0.0
        self._start_s: float | None = None
        self._grows = False

    def attempt(self) -> Ending:
        """Start again and again, until the job ends for another reason than a change of hosts."""
        while True:
            with Connections(self._job.slots, self._config) as connections:
                used = self._gather(connections)
                ending = used if isinstance(used, Ending) else self._run(connections, used)
            if ending.cause:
                causes.tell(ending.text)
            if isinstance(used, Ending) or not self._goes_on(ending, used):
                return ending
            if used[0].is_lost:  # if it is only cut off, it holds the run until its lease ends
                outlived_s = lease_s(self._config) / 4 + HANG_UP_S
                connections.wait(outlived_s, lambda: self._job.stop.number)

    def _gather(self, connections: Connections) -> list[Connection] | Ending:
        """Return the hosts to start on, as soon as there are enough."""
        stop = self._job.stop
        told: Hosts | None = None
        while True:
            ready = self._answering(connections)
            absent = [each for each in connections.all if each not in ready]
            self._silent = _hosts(absent)
            if stop.number:
                return Ending(128 + stop.number, f"Stopped by {causes.signal_name(stop.number)}.")
            if not self._has_started and (len(ready) < self._least or self._first in self._silent):
                return absent[0].unreachable()
            if self._has_run_folder and ready and not ready[0].hello["has_run"]:
                return self._first_host_is_lost()
            if used := self._usable(ready):
                return used
            if told != self._silent:
                told = self._silent
                causes.tell(f"Waiting for {_names(absent)}: {self._why_too_few(ready)}.")
            connections.wait(RETRY_S, lambda: stop.number)
            _dial_again(connections, connections.all)

    def _answering(self, connections: Connections) -> list[Connection]:
        """Return the hosts that answer. Those that see the run come first."""

        def have_answered(but: Hosts) -> bool:
            settled = all(k.hello or k.ended or k.host in but for k in connections.all)
            return settled or bool(self._job.stop.number)

        connections.wait(2 * CONNECT_S, lambda: have_answered(but=self._silent))
        connections.wait(_GRACE_S, lambda: have_answered(but=frozenset()))
        ready = [each for each in connections.all if each.is_ready]
        if self._has_run_folder:
            ready.sort(key=lambda each: not each.hello["has_run"])
        return ready

    def _usable(self, ready: list[Connection]) -> list[Connection]:
        """Where the job was refused on all that answer, those that last ran it may still do."""
        earlier = [each for each in ready if each.host in self._working]
        for used in (ready, earlier if _hosts(earlier) == self._working else []):
            if len(used) >= self._least and _hosts(used) not in self._refused:
                return used
        return []

    def _why_too_few(self, ready: list[Connection]) -> str:
        if len(ready) < self._least:
            return f"launcher.min_nodes={self._least}, and {len(ready)} of the hosts answer"
        return f"the job was refused on {_names(ready)}, for the reason above"

    def _first_host_is_lost(self) -> Ending:
        self._has_started = False  # so that a restart needs this host, as the first start did
        return Ending(
            1,
            f"Only {self._first} has the checkpoints, since run.dir={self._config.run.dir} is not "
            "shared. Start the job again when that host is back.",
        )

    def _run(self, connections: Connections, used: list[Connection]) -> Ending:
        config = self._config
        if absent := [each for each in connections.all if each not in used]:
            config = with_open_layout(config)
            causes.tell(f"Going on without {_names(absent)}, with a new plan (launcher.min_nodes).")
        self._first = used[0].host
        self._started_at = time.monotonic()
        self._start_s = None
        self._grows = False
        ending = self._job.run(config, connections, used, lambda: self._watch(connections, used))
        self._has_run_folder |= bool(used[0].progress or used[0].hello["has_run"])
        self._config = resuming(self._config)
        return ending

    def _watch(self, connections: Connections, used: list[Connection]) -> int:
        """Note the pace, and return a signal once hosts that are back are worth a new start."""
        now = time.monotonic()
        _dial_again(connections, [each for each in connections.all if each not in used])
        progress = used[0].progress
        if progress and self._start_s is None:
            self._start_s = now - self._started_at
        if self._grows or self._start_s is None or not progress.get("step_s"):
            return _GROW * self._grows
        present = Pace(self._ranks(_hosts(used)), progress["tokens_per_s"], self._start_s)
        self._paces[_hosts(used)] = present
        # A host that comes and goes more often than the job can start is of no use.
        steady = [k for k in connections.all if k.is_ready and now - k.opened_at > self._start_s]
        back = [each for each in steady if each not in used]
        more = _hosts([*used, *back])
        left_s = progress["steps_left"] * progress["step_s"]
        is_open = back and more not in self._refused
        if is_open and growing_pays(present, left_s, self._ranks(more), self._paces.get(more)):
            causes.tell(f"{_names(back)} can be used again, so the job saves and starts anew.")
            self._silent -= _hosts(back)
            self._grows = True
        return _GROW * self._grows

    def _ranks(self, hosts: Hosts) -> int:
        return sum(self._job.slots[host] for host in hosts)

    def _goes_on(self, ending: Ending, used: list[Connection]) -> bool:
        has_started = self._has_started
        self._has_started = True
        if self._job.stop.number or not ending.status:
            return False
        if ending.status == InputError.exit_status:
            self._refused.add(_hosts(used))
            return has_started and len(used) < len(self._job.slots)
        self._working = _hosts(used)
        lost = _hosts([each for each in used if each.is_lost])
        self._silent |= lost
        return bool(lost) or (self._grows and ending.status == 128 + _GROW)


def _dial_again(connections: Connections, idle: list[Connection]) -> None:
    for connection in idle:
        if connection.ended and time.monotonic() - connection.opened_at > RETRY_S:
            connections.open_again(connection)
