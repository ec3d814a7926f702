"""Watches one start of a job's ranks until it ends, and finds the first cause."""

import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from trainer.config.schema import Config
from trainer.launch import causes, harness
from trainer.launch.causes import Ending
from trainer.launch.rank import set_up_timeout_s
from trainer.launch.signals import Stop
from trainer.launch.wire import Channel, Message, readable
from trainer.runs import rundir

_TICK_S = 0.1
_SETTLE_S = 1.0  # news of a death can arrive after its effects
_CLOSE_S = 5.0  # for rank 0 to close the W&B run
_CLEAR_S = 10.0


class Seat(NamedTuple):
    rank: int
    local_rank: int
    local_size: int


@dataclass
class Peer:
    """A node, as the supervisor sees it."""

    channel: Channel
    host: str
    seats: list[Seat]
    address: str = "127.0.0.1"
    extras: Message = field(default_factory=dict)  # what only this node's order holds


class Supervisor:
    def __init__(self, config: Config, peers: Sequence[Peer], stop: Stop) -> None:
        self.training = False
        self._config = config
        self._folder = Path(str(config.run.dir))
        self._peers = peers
        self._stop = stop
        self._hosts = [peer.host for peer in peers for _ in peer.seats]
        self._endings: dict[int, Ending] = {}  # by rank, in order of arrival
        self._beats: dict[int, Message] = {}
        self._heard: dict[int, float] = {}
        self._cleared: set[Channel] = set()
        self._now = self._moved = 0.0

    def watch(self, on_training: Callable[[], None]) -> Ending:
        """Returns as soon as the end is certain. The ranks are still there: `clear` them."""
        asked = False
        while True:
            self._listen()
            if not self.training and any(beat["training"] for beat in self._beats.values()):
                self.training = True
                on_training()
            if self._failures():
                return self._first_failure()
            if self._all_ended():
                return self._endings[0]
            if self._stop.urgent or (self._stop.number and not self.training):
                return causes.stopped(self._stop.number, self.training)
            if self._stop.number and not asked:
                asked = True
                self._ask_to_stop()
            if self._now - self._moved > self._limit_s():
                return self._hang()

    def clear(self) -> None:
        """Have every rank killed. A node that does not confirm it is given up."""
        self._tell_all("clear")

        def pending() -> list[Channel]:
            channels = (peer.channel for peer in self._peers)
            return [each for each in channels if not each.closed and each not in self._cleared]

        own = self._peers[0].channel
        if not self._beats and not self._endings:
            own.close()  # it may be deep in its imports: killing it is quicker
        self._wait(_CLEAR_S, lambda: not pending())
        for channel in pending():
            channel.close()

    def _ask_to_stop(self) -> None:
        self._tell_all("stop", signal=self._stop.number)
        hurry = " Press Ctrl-C again to stop at once." * (self._stop.number == signal.SIGINT)
        causes.tell(f"{causes.signal_name(self._stop.number)}: stopping after this step.{hurry}")

    def _limit_s(self) -> float:
        if self.training and not self._endings:
            return self._config.train.hang_timeout_s
        return set_up_timeout_s(self._config)

    def _first_failure(self) -> Ending:
        self._wait(_SETTLE_S, self._all_ended)
        first = min(self._failures(), key=lambda ending: ending.echo)
        if not any(peer.channel.closed for peer in self._peers):  # no wake-up crosses a cut link
            self._release_rank_0()
        return first

    def _hang(self) -> Ending:
        ranks = [rank for rank in range(len(self._hosts)) if rank not in self._endings]
        doing = {rank: self._beats.get(rank, {}).get("doing", "starting") for rank in ranks}
        quiet_s = max(self._limit_s() / 2, 2 * harness.BEAT_S)
        silent = {rank for rank in ranks if self._now - self._heard.get(rank, 0) > quiet_s}
        logs = rundir.log_path(self._folder, 0).parent
        ending = causes.hung(self._limit_s(), self._hosts, doing, silent, logs)
        self._tell_all("signal", signal=harness.DUMP_STACKS, spare=[])
        self._wait(3 * _TICK_S, lambda: False)
        if 0 not in silent:
            self._release_rank_0()
        return ending

    def _release_rank_0(self) -> None:
        """Its peers' death wakes it from a collective, and it closes what it was writing."""
        self._tell_all("signal", signal=signal.SIGKILL, spare=[0])
        if self.training:
            self._wait(_CLOSE_S, lambda: 0 in self._endings or self._stop.urgent)

    def _all_ended(self) -> bool:
        return len(self._endings) == len(self._hosts)

    def _failures(self) -> list[Ending]:
        return [ending for ending in self._endings.values() if ending.cause is not None]

    def _tell_all(self, kind: str, **fields: object) -> None:
        for peer in self._peers:
            peer.channel.send(kind, (), **fields)

    def _wait(self, limit_s: float, done: Callable[[], bool]) -> None:
        deadline = self._now + limit_s
        while not done() and self._now < deadline:
            self._listen()

    def _listen(self) -> None:
        began = time.monotonic()
        ready = set(readable([peer.channel for peer in self._peers], _TICK_S))
        for peer in self._peers:
            while peer.channel in ready and (message := peer.channel.receive()):
                self._note(peer, message)
            if peer.channel.closed:
                ranks = [seat.rank for seat in peer.seats]
                for rank in ranks:
                    self._endings.setdefault(
                        rank, causes.lost(causes.name_ranks(ranks, self._hosts))
                    )
        # Time in which the whole job was suspended (Ctrl-Z, `scontrol suspend`) is no hang.
        self._now += min(time.monotonic() - began, 1.0)

    def _note(self, peer: Peer, message: Message) -> None:
        kind = message["kind"]
        rank = message.get("rank", 0)
        self._stop.merge(message.get("signal", 0), message.get("urgent", False))
        if kind == "beat":
            if message["since"] != self._beats.get(rank, {}).get("since"):
                self._moved = self._now
            self._beats[rank], self._heard[rank] = message, self._now
        elif kind == "cleared":
            self._cleared.add(peer.channel)
        elif kind in ("ended", "died") and rank not in self._endings:
            who = causes.name_ranks([rank], self._hosts)
            log = rundir.log_path(self._folder, rank)
            if kind == "ended":
                self._endings[rank] = causes.reported(message, who, log)
            else:
                self._endings[rank] = causes.died(message["code"], who, log)
