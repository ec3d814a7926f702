"""How rank 0 asks the ranks for one step at a time, through torch's key-value store.

No collective is involved, so a rank that is stuck in one holds up nobody's answer.
"""

import itertools
import json
import time
import traceback
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from trainer import console
from trainer.errors import StagewiseError

if TYPE_CHECKING:
    from torch.distributed import Store

HELLO = "hello"
BYE = "bye"
_POLL_S = 0.02
_BEAT_S = 0.5
_BEATS_MISSED_S = 4.0
_AFTER_AN_ERROR_S = 3.0  # the peers of a rank that raised may wait for it forever


@dataclass
class Answers:
    results: dict[int, Any] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)
    stuck: list[int] = field(default_factory=list)  # alive, but still in the step
    silent: list[int] = field(default_factory=list)  # not even their heartbeat arrives


class Orders:
    """Rank 0 sends its orders and collects the answers through this."""

    def __init__(self, store: "Store", doing: Callable[[str], None]) -> None:
        self._store = store
        self._doing = doing
        self._sent: Counter[int] = Counter()

    def ask(
        self, step: str, arguments: Mapping[int, Sequence[object]], timeout_s: float, joint: bool
    ) -> Answers:
        """Have each rank in `arguments` run `step`. In a `joint` step they wait for each other."""
        pending = {}
        for rank, own in arguments.items():
            number = self._sent[rank]
            self._sent[rank] += 1
            self._store.set(f"order/{rank}/{number}", json.dumps([step, own]))
            pending[rank] = f"answer/{rank}/{number}"
        answers = Answers()
        left_s = timeout_s
        while pending and left_s > 0:
            self._doing(f"waiting for the doctor's step {step}")
            began = time.monotonic()
            time.sleep(_POLL_S)
            self._collect(pending, answers)
            # Time in which this process was suspended does not count against the others.
            left_s -= min(time.monotonic() - began, 1.0)
            if joint and answers.errors:
                left_s = min(left_s, _AFTER_AN_ERROR_S)
        if pending:
            before = {rank: self._store.add(f"beats/{rank}", 0) for rank in pending}
            time.sleep(_BEATS_MISSED_S)
            self._collect(pending, answers)
            for rank in pending:
                alive = self._store.add(f"beats/{rank}", 0) > before[rank]
                (answers.stuck if alive else answers.silent).append(rank)
        return answers

    def _collect(self, pending: dict[int, str], answers: Answers) -> None:
        for rank, key in list(pending.items()):
            if self._store.check([key]):
                result, error = json.loads(self._store.get(key))
                if error is None:
                    answers.results[rank] = result
                else:
                    answers.errors[rank] = error
                del pending[rank]


def obey(store: "Store", rank: int, probe: object) -> None:
    """Call the methods of `probe` that rank 0 names, until it says goodbye."""
    for number in itertools.count():
        step, arguments = json.loads(store.get(f"order/{rank}/{number}"))
        result = None
        error = None
        try:
            if step not in (HELLO, BYE):
                result = getattr(probe, step)(*arguments)
        except Exception as failure:
            traceback.print_exc()
            named = "" if isinstance(failure, StagewiseError) else f"{type(failure).__name__}: "
            error = console.safe(f"{named}{failure}").strip()
        store.set(f"answer/{rank}/{number}", json.dumps([result, error]))
        if step == BYE:
            return


def beat(store: "Store", rank: int) -> None:
    """Show rank 0 that this process is alive. This needs its own thread and connection."""
    while True:
        store.add(f"beats/{rank}", 1)
        time.sleep(_BEAT_S)
