"""The activation bytes of a chunk, for each way of recomputing it that is worth having."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, reduce
from itertools import compress, product
from typing import NamedTuple

import numpy as np

from trainer.models.blocks.block import Microbatch
from trainer.models.units import ModelSpec, Recompute

_MOST_CHOICES = 64
_MOST_COMPARED = 300

_Nested = tuple["Recompute | _Nested", ...]


class StashCost(NamedTuple):
    """What one microbatch holds in a run of units. The peaks include its own stash."""

    extra_s: float = 0.0  # spent on recomputation
    kept: float = 0.0  # from F until I or B
    pending: float = 0.0  # from I until W
    forward_peak: float = 0.0
    backward_peak: float = 0.0
    input_grad_peak: float = 0.0
    # The units' modes, nested as the runs were joined. Flat copies in every run of a deep model
    # would take memory by the square of its depth.
    nested_modes: _Nested = ()

    @property
    def recompute(self) -> tuple[Recompute, ...]:
        """The mode of each unit."""
        modes: list[Recompute] = []
        left: list[Recompute | _Nested] = [self.nested_modes]
        while left:
            if isinstance(part := left.pop(), tuple):
                left.extend(reversed(part))
            else:
                modes.append(part)
        return tuple(modes)

    def then(self, later: "StashCost") -> "StashCost":
        return StashCost(
            self.extra_s + later.extra_s,
            self.kept + later.kept,
            self.pending + later.pending,
            max(self.forward_peak, self.kept + later.forward_peak),
            max(self.backward_peak, self.kept + later.backward_peak),
            max(self.input_grad_peak + later.pending, self.kept + later.input_grad_peak),
            (self.nested_modes, later.nested_modes),
        )


class StashTable:
    """Works out and caches the stashes of one model's chunks at one microbatch size.

    `extra_s` gives what a mode adds to a unit's backward, and `span_key` one number to all runs of
    units that cost the same.
    """

    def __init__(
        self,
        model: ModelSpec,
        batch: Microbatch,
        extra_s: Callable[[int, Recompute], float],
        span_key: Callable[[int, int], int],
    ) -> None:
        self._model = model
        self._batch = batch
        self._extra_s = extra_s
        self._span_key = span_key
        self._known: dict[tuple[int, tuple[Recompute, ...]], list[StashCost]] = {}
        self.segment = cache(self._measure_segment)
        self.all_layers = cache(self._all_layers)

    def choices(self, start: int, stop: int, modes: tuple[Recompute, ...]) -> list[StashCost]:
        """Return the ways to recompute these units, from the fastest to the smallest."""
        # Grow layer by layer from the longest known beginning, which chunks thereby share.
        units = self._model.units
        missing = []
        done = stop
        while done > start and (self._span_key(start, done), modes) not in self._known:
            missing.append(done)
            done -= 2 if done - 1 > start and units[done - 2].kind == "attention" else 1
        found = self._known[self._span_key(start, done), modes] if done > start else [StashCost()]
        for end in reversed(missing):
            layer = (
                self.choices(done, end, modes) if done > start else self._layer(done, end, modes)
            )
            found = _frontier([a.then(b) for a in found for b in layer])
            self._known[self._span_key(start, end), modes] = found
            done = end
        return found

    def chosen(self, units: range, recompute: Sequence[Recompute]) -> StashCost:
        """Return the stash of these units under `recompute`, which has a mode for every unit."""
        segments = self._model.segments(units, recompute)
        return _joined([self.segment(s, recompute[s.start]) for s in segments])

    def _all_layers(self, modes: tuple[Recompute, ...]) -> list[StashCost]:
        """The time, stash and pending bytes of all layers, where equal ones recompute alike."""
        each = self._model.units_per_layer
        kinds = defaultdict(list)
        for start in range(1, len(self._model.units) - 1, each):
            kinds[self._span_key(start, start + each)].append(start)
        found = [StashCost()]
        for starts in kinds.values():
            choices = self.choices(starts[0], starts[0] + each, modes)
            sizes = [len(starts) * np.array(choice[:3]) for choice in choices]
            found = _frontier([StashCost(*(own + so_far[:3])) for so_far in found for own in sizes])
        return found

    def _layer(self, start: int, stop: int, modes: tuple[Recompute, ...]) -> list[StashCost]:
        if self._model.units[start].kind in ("embedding", "head"):
            modes = ("none",)
        # Only the modes of the layer's own units are read, so those before it are padding.
        mixes = (mix[:1] * start + mix for mix in product(modes, repeat=stop - start))
        return _frontier([self.chosen(range(start, stop), mix) for mix in mixes])

    def _measure_segment(self, segment: range, mode: Recompute) -> StashCost:
        unit = self._model.units[segment.start]
        boundary = self._model.boundary_bytes(self._batch)
        blocks = [self._model.units[u].block for u in segment]
        tree = self._batch.tree
        lent = sum(block.lent_bytes(self._batch) for block in blocks) if tree and tree.past else 0
        if mode == "full":
            plain = _joined([self.segment(range(u, u + 1), "none") for u in segment])
            return plain._replace(
                extra_s=sum(self._extra_s(u, mode) for u in segment),
                kept=boundary + lent + sum(block.replayed_bytes(self._batch) for block in blocks),
                nested_modes=(mode,) * len(segment),
            )
        size = unit.block.footprint(self._batch, selective=mode == "selective")
        # One document lends what it has stashed. A path through several is a copy.
        kept = size.stash + (lent if tree and tree.documents > 1 else 0)
        peak = kept + size.workspace
        backward = kept + boundary if unit.kind == "head" else peak  # the head works in F
        # In I, what the unit's last projection leaves for W is there while the rest still runs.
        split = max(backward + size.pending / 2, size.pending)
        extra_s = self._extra_s(segment.start, mode)
        return StashCost(extra_s, kept, size.pending, peak, backward, split, (mode,))


def _joined(stashes: Sequence[StashCost]) -> StashCost:
    return reduce(StashCost.then, stashes)


def _frontier(stashes: list[StashCost]) -> list[StashCost]:
    """Keep the options that no other beats in both time and memory. Thin them if they are many."""
    stashes.sort(key=lambda s: (round(s.extra_s, 12), s.kept, s.backward_peak, s.input_grad_peak))
    if 1 < len(stashes) <= _MOST_COMPARED:
        sizes = np.array([(s.kept, s.backward_peak, s.input_grad_peak) for s in stashes]).T
        beaten = np.triu((sizes[:, :, None] <= sizes[:, None]).all(axis=0), 1).any(axis=0)
        stashes = list(compress(stashes, np.ravel(~beaten)))
    return stashes if len(stashes) <= _MOST_CHOICES else _thinned(stashes)


def _thinned(stashes: list[StashCost]) -> list[StashCost]:
    """Keep the options that are smaller in some size than every faster one, evenly spaced."""
    sizes = np.array([(s.kept, s.backward_peak, s.input_grad_peak) for s in stashes])
    sizes = np.hstack([sizes, sizes[:, :1] + sizes[:, 1:]])  # a peak beside another's stash
    lower = np.diff(np.minimum.accumulate(sizes), axis=0, prepend=np.inf) < 0
    found = list(compress(stashes, np.ravel(lower.any(axis=1))))
    kept = sizes[:, 0].min()
    if len(found) <= _MOST_CHOICES:
        return found
    # Of neighbours that are close in both time and size, one is enough.
    step_s = (found[-1].extra_s - found[0].extra_s) * 2 / _MOST_CHOICES
    step = (found[0].kept - kept) * 2 / _MOST_CHOICES
    thinned = found[:1]
    for stash, following in zip(found[1:], found[2:], strict=False):
        last = thinned[-1]
        if following.extra_s - last.extra_s > step_s or last.kept - following.kept > step:
            thinned.append(stash)
    return [*thinned, found[-1]]
