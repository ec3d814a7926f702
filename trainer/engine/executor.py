"""Runs one stage's program, whatever schedule it came from."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.engine.reduction import Reduction
from trainer.engine.transport import Transport
from trainer.nn.batch import Batch
from trainer.nn.chunk import Chunk, Finished, Stash
from trainer.nn.step import Job
from trainer.nn.unit import RankContext
from trainer.planning.plan import Layout
from trainer.schedule.actions import Action, Program, Receive, Send, Transfer


class _Waiting(NamedTuple):
    transfer: Transfer
    peer: int
    sending: bool

    def __str__(self) -> str:
        if self.sending:
            return f"waiting for rank {self.peer} to take the result of {self.transfer.producer}"
        return f"waiting for rank {self.peer}, to run {self.transfer.consumer}"


class _Running(NamedTuple):
    action: Action

    def __str__(self) -> str:
        return f"running {self.action}"


@dataclass
class Execution:
    """What one run of a program leaves. `sent` and `arrived` hold indices of stopwatch laps."""

    losses: list[Tensor] = field(default_factory=list)
    metrics: list[tuple[str, Tensor]] = field(default_factory=list)
    sums: dict[str, Tensor] = field(default_factory=dict)
    sent: dict[Transfer, int] = field(default_factory=dict)
    arrived: dict[Transfer, int] = field(default_factory=dict)
    sent_bytes: int = 0
    most_stashed: int = 0


def _slot(consumer: Action) -> tuple[bool, int, int]:
    return consumer.kind == "F", consumer.chunk, consumer.microbatch


def _last_microbatches(program: Program) -> dict[int, int]:
    """For each chunk, the microbatch that is the last to add to its weights' gradients."""
    return {a.chunk: a.microbatch for a in program if isinstance(a, Action) and a.kind in "BW"}


class Executor:
    def __init__(
        self,
        layout: Layout,
        context: RankContext,
        chunks: Mapping[int, Chunk],
        transport: Transport,
        doing: Callable[[object], None],
    ) -> None:
        self._chunks = chunks
        self._transport = transport
        self._doing = doing
        self._step = context.step
        self._watch = context.step.watch
        self._last_chunk = len(layout.schedule.placement) - 1
        self._ranks = next(ranks for ranks in layout.mesh.groups("pp") if context.rank in ranks)
        self._ready: dict[tuple[bool, int, int], Tensor] = {}
        self._stashes: dict[tuple[int, int], Stash] = {}
        self._pending: dict[tuple[int, int], list[Job]] = {}

    def run(
        self, program: Program, batches: Sequence[Batch], reduction: Reduction | None = None
    ) -> Execution:
        """Under `torch.no_grad`, nothing is stashed. The `reduction` is told what it may start."""
        early = reduction if reduction and reduction.overlaps else None
        last = _last_microbatches(program) if early else {}
        transfers = sum(not isinstance(order, Action) for order in program)
        watch = self._watch
        execution = Execution()
        receives: dict[Action, tuple[Transfer, Callable[[], Tensor]]] = {}
        sends: deque[tuple[Transfer, Callable[[], object]]] = deque()
        for order in program:
            if isinstance(order, Receive):
                transfer = order.transfer
                batch = batches[transfer.consumer.microbatch]
                wait = self._transport.receive(transfer.source, batch)
                receives[transfer.consumer] = transfer, wait
            elif isinstance(order, Send):
                transfer = order.transfer
                transfers = transfers - 1
                execution.sent[transfer] = watch.switch("wait")
                execution.sent_bytes += self._ready[_slot(transfer.consumer)].nbytes
                sends.append((transfer, self._send(transfer)))
                if len(sends) > order.in_flight:
                    self._finish(*sends.popleft())
            else:
                if order in receives:
                    transfer = self._await(*receives.pop(order))
                    transfers = transfers - 1
                    execution.arrived[transfer] = watch.switch("other")
                if early and not transfers:
                    early.release()
                is_last = last.get(order.chunk) == order.microbatch
                finished = early.finished if early and is_last else None
                self._doing(_Running(order))
                watch.switch("forward" if order.kind == "F" else "backward", order)
                self._act(order, batches[order.microbatch], execution, finished)
                watch.switch("other")
        watch.switch("wait")
        while sends:
            self._finish(*sends.popleft())
        return execution

    def _send(self, transfer: Transfer) -> Callable[[], object]:
        return self._transport.send(self._ready.pop(_slot(transfer.consumer)), transfer.target)

    def _finish(self, transfer: Transfer, wait: Callable[[], object]) -> None:
        self._doing(_Waiting(transfer, self._ranks[transfer.target], sending=True))
        wait()

    def _await(self, transfer: Transfer, wait: Callable[[], Tensor]) -> Transfer:
        self._doing(_Waiting(transfer, self._ranks[transfer.source], sending=False))
        self._watch.switch("wait")
        self._ready[_slot(transfer.consumer)] = wait()
        return transfer

    def _act(
        self, action: Action, batch: Batch, execution: Execution, finished: Finished | None
    ) -> None:
        kind, number, microbatch = action
        chunk = self._chunks[number]
        key = (number, microbatch)
        last = number == self._last_chunk
        if kind == "F":
            y, stash = chunk.forward(
                self._ready.pop(_slot(action)) if number else batch.tokens, batch, finished
            )
            execution.metrics += stash.metrics
            for name, value in stash.sums:
                execution.sums[name] = execution.sums.get(name, 0) + value
            if last:
                execution.losses.append(y)
            else:
                self._ready[True, number + 1, microbatch] = y
            if torch.is_grad_enabled():
                self._stashes[key] = stash
                execution.most_stashed = max(
                    execution.most_stashed, len(self._stashes) + len(self._pending)
                )
        elif kind == "W":
            jobs = self._pending.pop(key)
            jobs.reverse()
            with torch.no_grad():
                while jobs:
                    jobs.pop()()
        else:
            grad = None if last else self._ready.pop(_slot(action))
            if kind == "B":
                grad = chunk.backward(self._stashes.pop(key), grad, batch)
            else:
                with self._step.deferring() as self._pending[key]:
                    grad = chunk.backward(self._stashes.pop(key), grad, batch)
            if grad is not None:
                self._ready[False, number - 1, microbatch] = grad
