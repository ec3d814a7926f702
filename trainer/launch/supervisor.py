"""Watches one start of a job's ranks until it ends, and finds the first cause."""

import signal
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from trainer import console
from trainer.config.schema import Config
from trainer.console.wording import name_ranks
from trainer.doctor.examination import Answers
from trainer.doctor.run import run_doctor
from trainer.doctor.task import DoctorTask
from trainer.launch import causes, harness
from trainer.launch.causes import Ending
from trainer.launch.rank import set_up_timeout_s
from trainer.launch.signals import Stop
from trainer.launch.wire import BEAT_S, LOOPBACK, Channel, Message, readable
from trainer.planning.hardware import Gpu
from trainer.runs import rundir

_TICK_S = 0.1
_SETTLE_S = 1.0  # news of a death can arrive after its effects
_CLOSE_S = 5.0  # for rank 0 to close the W&B run
_CLEAR_S = 10.0
_AFTER_AN_ERROR_S = 3.0  # the peers of a rank whose step raised may wait for it forever
_BEATS_MISSED_S = 4.0


class RankSlot(NamedTuple):
    rank: int
    local_rank: int
    local_size: int


@dataclass
class Peer:
    """A node, as the supervisor sees it."""

    channel: Channel
    host: str
    slots: list[RankSlot]
    address: str = LOOPBACK
    extras: Message = field(default_factory=dict)  # what only this node's order holds
    gpu: Gpu | None = None  # as its host reports it, where the config leaves that open


class _Interrupted(Exception):
    """A failure or a stop signal has come during one of the doctor's steps."""


class Supervisor:
    def __init__(self, config: Config, peers: Sequence[Peer], stop: Stop) -> None:
        self.training = False
        self._config = config
        self._folder = Path(str(config.run.dir))
        self._peers = peers
        self._stop = stop
        self._hosts = [peer.host for peer in peers for _ in peer.slots]
        self._endings: dict[int, Ending] = {}  # by rank, in order of arrival
        self._beats: dict[int, Message] = {}
        self._heard: dict[int, float] = {}
        self._cleared: set[Channel] = set()
        self._answers: dict[int, Message] = {}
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

    def examine(self, task: DoctorTask) -> Ending:
        """Lead the doctor's checks. The ranks' time to answer runs from when the first is ready."""
        try:
            self._wait_in_step(
                self._limit_s(), lambda: any(beat["since"] for beat in self._beats.values())
            )
            failure = run_doctor(self._config, task, self._hosts, self.ask)
        except _Interrupted:
            return self.watch(lambda: None)  # which gives the cause
        return Ending(1, console.safe(failure)) if failure else Ending(0)

    def ask(
        self, step: str, arguments: Mapping[int, Sequence[object]], timeout_s: float, joint: bool
    ) -> Answers:
        """Have each rank in `arguments` run `step`. In a `joint` step they wait for each other."""
        arrived = self._answers = {}
        for peer in self._peers:
            for rank in (slot.rank for slot in peer.slots if slot.rank in arguments):
                peer.channel.send("call", rank=rank, step=step, arguments=arguments[rank])

        def complete() -> bool:
            return len(arrived) == len(arguments)

        def spoiled() -> bool:
            return joint and any("error" in answer for answer in arrived.values())

        self._wait_in_step(timeout_s, lambda: complete() or spoiled())
        if spoiled():
            self._wait_in_step(_AFTER_AN_ERROR_S, complete)
        overdue_at = self._now
        self._wait_in_step(_BEATS_MISSED_S, complete)
        answers = Answers()
        for rank in arguments:
            if rank not in arrived:
                alive = self._heard.get(rank, 0) > overdue_at
                (answers.stuck if alive else answers.silent).append(rank)
            elif "error" in arrived[rank]:
                answers.errors[rank] = arrived[rank]["error"]
            else:
                answers.results[rank] = arrived[rank]["result"]
        return answers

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
        quiet_s = max(self._limit_s() / 2, 2 * BEAT_S)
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

    def _wait_in_step(self, limit_s: float, done: Callable[[], bool]) -> None:
        self._wait(limit_s, lambda: bool(done() or self._failures() or self._stop.number))
        if self._failures() or self._stop.number:
            raise _Interrupted

    def _listen(self) -> None:
        began = time.monotonic()
        ready = set(readable([peer.channel for peer in self._peers], _TICK_S))
        for peer in self._peers:
            while peer.channel in ready and (message := peer.channel.receive()):
                self._note(peer, message)
            if peer.channel.closed:
                ranks = [slot.rank for slot in peer.slots]
                for rank in ranks:
                    self._endings.setdefault(rank, causes.lost(name_ranks(ranks, self._hosts)))
        # Time in which the whole job was suspended (Ctrl-Z, `scontrol suspend`) is no hang.
        self._now += min(time.monotonic() - began, 1.0)

    def _note(self, peer: Peer, message: Message) -> None:
        kind = message["kind"]
        rank = message.get("rank", 0)
        self._stop.merge(message.get("signal", 0), message.get("urgent", False))
        if kind == "beat":
            if message["since"] != self._beats.get(rank, {}).get("since"):
                self._moved = self._now
            self._beats[rank] = message
            self._heard[rank] = self._now
        elif kind == "answer":
            self._answers[rank] = message
        elif kind == "cleared":
            self._cleared.add(peer.channel)
        elif kind in ("ended", "died") and rank not in self._endings:
            who = name_ranks([rank], self._hosts)
            log = rundir.log_path(self._folder, rank)
            if kind == "ended":
                self._endings[rank] = causes.reported(message, who, log)
            else:
                self._endings[rank] = causes.died(message["code"], who, log)
