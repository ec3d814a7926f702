"""Orders a microbatch's tokens into calls of a recurrence.

A *segment* is a run of a chain that no branch leaves before its end. It starts from the state with
which its parent ended. So the segments of one *level* of the tree can run together.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.backends.transformers.mixing.chains import Chains
from trainer.backends.transformers.mixing.fla import Edges
from trainer.data.documents import Counts
from trainer.data.tree.microbatch import TokenTree
from trainer.models.blocks.recurrence import MOST_PADDING
from trainer.nn.batch import to_device

_CALL_TOKENS = {"cpu": 64, "cuda": 1024}  # that take as long as the host's work for a call


class Call(NamedTuple):
    rows: int
    length: int
    edges: Edges | None  # None where each row is one segment
    first_states: Tensor | None  # None where all are zeros
    is_continued: bool  # whether any of its last states is read


class Levels(NamedTuple):
    """States are numbered in turn: zeros, the borrowed ones, and those of continued calls."""

    calls: list[Call]
    slots: Tensor | None  # of the tokens, among all calls' rows. None where they keep their places
    exit_states: Tensor


def levels_of(
    tree: TokenTree | None, device: torch.device, lengths: tuple[int, ...], is_ragged: bool
) -> Levels:
    """If `is_ragged`, a level is one call. Otherwise a call's segments are padded to one length."""
    chains = Chains.of(tree, lengths)
    edges, parents, exits = _segments(chains)
    sizes = np.diff(edges)
    is_read = np.isin(np.arange(len(sizes)), np.append(parents, exits))
    levels = _levels(parents, is_read)
    # Negative parents index this from its end.
    states = np.append(np.zeros_like(sizes), np.arange(chains.borrowed, -1, -1))
    state_count = 1 + chains.borrowed
    starts = np.empty_like(sizes)
    filled = 0
    calls = []
    for level in range(levels.max() + 1):
        members = np.flatnonzero(levels == level)
        for group in [members] if is_ragged else _alike(members, sizes, device):
            widths = sizes[group] if is_ragged else np.full(len(group), sizes[group].max())
            starts[group] = filled + np.cumsum(widths) - widths
            filled += int(widths.sum())
            first = states[parents[group]]
            first_states = to_device(first, device) if first.any() else None
            if is_continued := bool(is_read[group].any()):
                states[group] = state_count + np.arange(len(group))
                state_count += len(group)
            if is_ragged:
                shape = 1, int(widths.sum()), Edges.of(widths, device)
                calls.append(Call(*shape, first_states, is_continued))
            else:
                calls.append(Call(len(group), int(widths[0]), None, first_states, is_continued))
    shifts = np.repeat(starts - edges[:-1], sizes)
    is_moved = shifts.any() or filled > len(shifts)
    slots = to_device(np.arange(len(shifts)) + shifts, device) if is_moved else None
    return Levels(calls, slots, to_device(states[exits], device))


def _segments(chains: Chains) -> tuple[Counts, Counts, Counts]:
    """Return their edges, their parents and the exits. Those are now segments, unless negative."""
    forks = np.append(chains.parents[chains.parents >= 0], chains.exits)
    edges = np.union1d(chains.edges, forks + 1)
    parents = edges[:-1] - 1
    parents[np.searchsorted(edges, chains.edges[:-1])] = chains.parents
    ends = edges[1:] - 1
    parents = np.where(parents < 0, parents, np.searchsorted(ends, parents))
    return edges, parents, np.searchsorted(ends, chains.exits)


def _levels(parents: Counts, is_read: np.ndarray) -> Counts:
    """Leaves wait for the last level, where they find the most segments of their own length."""
    levels: list[int] = []
    for parent in parents.tolist():
        levels.append(0 if parent < 0 else levels[parent] + 1)
    return np.where(is_read, levels, max(levels))


def _alike(segments: Counts, sizes: Counts, device: torch.device) -> Iterator[Counts]:
    """Divide segments into the groups whose calls and padded tokens take the least time."""
    segments = segments[np.argsort(sizes[segments], kind="stable")]
    lengths, firsts = np.unique(sizes[segments], return_index=True)
    bounds = np.append(firsts, len(segments))
    tokens = np.append(0, np.cumsum(sizes[segments]))[bounds]
    costs = np.zeros(len(bounds))
    cuts = [[0]]  # the best ones for the segments up to each bound
    for end, length in enumerate(lengths.tolist(), 1):
        padded = (bounds[end] - bounds[:end]) * length
        is_allowed = padded <= (1 + MOST_PADDING) * (tokens[end] - tokens[:end])
        totals = np.where(is_allowed, costs[:end] + padded + _CALL_TOKENS[device.type], np.inf)
        costs[end] = totals.min()
        cuts.append([*cuts[totals.argmin()], bounds[end]])
    return (segments[start:stop] for start, stop in pairwise(cuts[-1]))
