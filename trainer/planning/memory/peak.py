"""A stage's peak of activations: the most that its list of actions holds at once."""

import math
from collections.abc import Iterable, Sequence
from copy import copy
from functools import cached_property

import numpy as np

from trainer.planning.memory.activations import StashCost
from trainer.schedule.actions import Action, Receive, Send

_SIZES = 5  # of a StashCost: all its fields but the first and the last
_AT_HAND = 2  # boundary tensors that the executor holds while an action runs: its input and output
_MOST_PARTIAL = 48
_WHOLE = 256  # the count of the longest slice. A shorter one counts for its share of that


class LiveActivations:
    """Every mix of stashes, pending Ws and transfer buffers that one stage passes through.

    A mix is a row of counts, one for each of its chunks' sizes. While walking, the row is packed
    into one integer, which is several times quicker than a tuple.
    """

    def __init__(
        self,
        chunks: Sequence[int],
        boundary_bytes: int,
        input_bytes: float = 0,
        slices: Sequence[int] = (),
    ) -> None:
        """`input_bytes` are held throughout the step. Where rows have `slices` of these lengths,
        the sizes are those of the first, which is the longest."""
        self._columns = _SIZES * len(chunks)
        self._boundary_bytes = boundary_bytes
        self._input_bytes = input_bytes
        self._buffers: dict[int, int] = {}
        shares = [math.ceil(_WHOLE * length / slices[0]) for length in slices] or [_WHOLE]
        self._slices = len(shares)
        # By kind, chunk and place in the row's turn: what is added while the action runs, and
        # after it. Every slice needs the workspace of the longest.
        self._effects: dict[str, dict[int, list[tuple[int, int]]]] = {kind: {} for kind in "FBIW"}
        last_first = shares[::-1]
        for n, chunk in enumerate(chunks):
            kept, pending, f, b, i = (1 << 32 * (_SIZES * n + size) for size in range(_SIZES))
            forward, backward, split = (_WHOLE * (peak - kept) for peak in (f, b, i))
            self._effects["F"][chunk] = [(forward + own * kept, own * kept) for own in shares]
            self._effects["B"][chunk] = [(backward, -own * kept) for own in last_first]
            self._effects["I"][chunk] = [(split, own * (pending - kept)) for own in last_first]
            self._effects["W"][chunk] = [(0, -own * pending) for own in last_first]

    def copy(self) -> "LiveActivations":
        clone = copy(self)
        clone._buffers = dict(self._buffers)
        return clone

    def walk(self, program: Iterable[Action | Send | Receive]) -> None:
        """Add the moments of a program, or of a bare list of actions, which has no buffers."""
        known = self._buffers
        effects = self._effects
        slices = self._slices
        row = 0
        sent = 0
        received: set[Action] = set()
        for step in program:
            if isinstance(step, Action):
                during, after = effects[step[0]][step[1]][step[2] % slices]
                if received:  # once it is consumed, a buffer counts among the action's own bytes
                    received.discard(step)
                if known.get(row + during, -1) < (buffers := len(received) + sent):
                    known[row + during] = buffers
                row += after
            elif isinstance(step, Send):
                sent += sent < step.in_flight
            else:
                received.add(step.transfer.consumer)
        for table in ("_table", "_frontier"):
            self.__dict__.pop(table, None)

    @property
    def moments(self) -> frozenset[tuple[int, int]]:
        """All that the walks have added. Copies with equal moments give equal answers."""
        return frozenset(self._buffers.items())

    @cached_property
    def _table(self) -> tuple[np.ndarray, np.ndarray]:
        packed = b"".join(row.to_bytes(4 * self._columns, "little") for row in self._buffers)
        counts = np.frombuffer(packed, "<u4").reshape(-1, self._columns) / _WHOLE
        buffers = np.array(list(self._buffers.values()), float) + _AT_HAND
        return counts, buffers * self._boundary_bytes + self._input_bytes

    @cached_property
    def _frontier(self) -> tuple[np.ndarray, np.ndarray]:
        """The table without the rows that another row equals or exceeds in every column."""
        rows = np.column_stack(self._table)
        kept = []
        rows = rows[np.lexsort(rows.T)]
        while len(rows):
            kept.append(rows[-1].copy())
            rows = rows[(rows > rows[-1]).any(axis=1)]
        return np.array(kept)[:, :-1], np.array(kept)[:, -1]

    def peak(self, stashes: Sequence[StashCost]) -> float:
        counts, buffers = self._table
        return float((counts @ [size for s in stashes for size in s[1:-1]] + buffers).max())

    def fastest(self, choices: Sequence[Sequence[StashCost]], room: float) -> tuple[StashCost, ...]:
        """Choose a stash for each chunk: the fastest mix within `room` bytes, or the smallest."""
        counts, buffers = self._frontier
        mixes: list[tuple[StashCost, ...]] = [()]
        held = buffers[:, None]  # a row per moment, a column per mix
        extra_s = np.zeros(1)
        for n, stashes in enumerate(choices):
            own = counts[:, _SIZES * n : _SIZES * (n + 1)] @ np.array([s[1:-1] for s in stashes]).T
            extra_s = np.add.outer(extra_s, [s.extra_s for s in stashes]).ravel()
            peaks = (held[:, :, None] + own[:, None]).max(axis=0).ravel()
            if n == len(choices) - 1:
                within = np.flatnonzero(peaks <= max(room, peaks.min()))
                within = within[extra_s[within] == extra_s[within].min()]
                worthwhile = within[[peaks[within].argmin()]]
            else:
                order = np.lexsort((peaks, extra_s))
                lowest = np.minimum.accumulate(peaks[order])
                worthwhile = order[np.append(True, lowest[1:] < lowest[:-1])]
            if n and len(worthwhile) > _MOST_PARTIAL:
                spaced = np.linspace(0, len(worthwhile) - 1, _MOST_PARTIAL, dtype=int)
                worthwhile = worthwhile[spaced]
            old, new = np.divmod(worthwhile, len(stashes))
            mixes = [(*mixes[k], stashes[j]) for k, j in zip(old, new, strict=True)]
            held = held[:, old] + own[:, new]
            extra_s = extra_s[worthwhile]
        return mixes[0]
