"""Generates through a rank's engine. Every rank makes every call, and gets every answer.

A *row* works on one prompt at a time, and a *group* of rows goes round the pipeline as one
microbatch for each replica. In a *turn*, each row feeds a slice of its prompt or its newest token.
All ranks keep track of all rows, and so know every size without being told.
"""

import math
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor

from trainer.config.schema import Config
from trainer.data.tree.decoding import Fed, turn_tree
from trainer.engine.engine import Engine
from trainer.models.blocks.block import TreeSize
from trainer.models.units import ModelSpec
from trainer.nn.batch import Batch, Kept, tree_batch
from trainer.nn.sampling import Sampler
from trainer.planning.costs.workload import microbatch
from trainer.planning.memory.budget import budgets_bytes
from trainer.planning.steps.batching import length_unit
from trainer.schedule.ticks import tick_program, ticks_apart

_MOST_ROWS = 32  # in a microbatch
_MOST_TOKENS = 2048  # in a microbatch whose keys are kept
_MOST_PAIRS = 2**25  # of a query and a key in such a microbatch. Its mask has a value for each
_KEPT_SHARE = 0.5  # of the memory that the model's state leaves


class Request(NamedTuple):
    tokens: Sequence[int]
    max_tokens: int


@dataclass
class _Row:
    prompt: int
    tokens: list[int]  # the prompt and the answer so far
    end: int  # their most
    depth: int = 0  # how many of them the stages have kept


@dataclass
class _Group:
    rows: list[_Row | None]  # replica by replica
    kept: Kept | None
    fed: list[Fed] = field(default_factory=list)  # in the present turn


class Decoder:
    """Answers `requests`. An answer ends with one of the `stops`, or at its `max_tokens`."""

    def __init__(
        self,
        config: Config,
        model: ModelSpec,
        engine: Engine,
        requests: Sequence[Request],
        stops: Collection[int],
        temperature: float = 0.0,
    ) -> None:
        assert model.vocab
        layout = engine.layout
        mesh = layout.mesh
        self._engine = engine
        self._stops = stops
        self._keeps = model.can_lend
        self._sampler = Sampler(temperature, config.train.seed, model.vocab, engine.context.tp)
        # A compiled kernel would be compiled anew for one token.
        self._length_multiple = length_unit(mesh) * (2 if layout.compiled else 1)
        self._prompt_lengths = [len(request.tokens) for request in requests]
        self._all = [
            _Row(n, list(tokens), len(tokens) + most) for n, (tokens, most) in enumerate(requests)
        ]
        # Rows of like lengths waste the least attention.
        self._waiting = deque(sorted(self._all, key=lambda row: -len(row.tokens)))
        longest = max(row.end for row in self._all)
        tokens = layout.batching and layout.batching.max_tokens
        tokens = tokens or max(layout.slices or [layout.micro_batch_size * config.data.seq_len])
        if self._keeps:
            tokens = min(tokens, _MOST_TOKENS, _MOST_PAIRS // longest)
            room = _rows_that_fit(config, model, engine, longest)
        else:
            room = mesh.pp * max(1, tokens // longest)
        rows = min(room, math.ceil(len(requests) / mesh.dp))
        self._group_count = min(mesh.pp, rows)
        wanted = math.ceil(rows / self._group_count)
        self._width = min(wanted, room // self._group_count, _MOST_ROWS)
        self._slice = max(1, tokens // self._width)

    def answers(self) -> list[list[int]]:
        """Return each request's new tokens, with the stop token if it came."""
        context = self._engine.context
        context.scoring = self._sampler
        try:
            self._go_round()
        finally:
            context.scoring = None
        return [row.tokens[n:] for row, n in zip(self._all, self._prompt_lengths, strict=True)]

    def _go_round(self) -> None:
        engine = self._engine
        placement = engine.layout.schedule.placement
        size = engine.layout.mesh.dp * self._width
        count = min(self._group_count, math.ceil(len(self._all) / size))
        groups = [_Group([None] * size, {} if self._keeps else None) for _ in range(count)]
        batches = [self._next_turn(group) for group in groups]
        chunks = {number: -number * ticks_apart(placement) for number in range(count)}
        while chunks:
            started = {number: chunk for number, chunk in chunks.items() if chunk >= 0}
            picked = engine.forwards(tick_program(placement, engine.place.stage, started), batches)
            chunks = {number: chunk + 1 for number, chunk in chunks.items()}
            for number in [number for number, chunk in chunks.items() if chunk == len(placement)]:
                group = groups[number]
                self._take(group, self._shared(picked))
                if self._waiting or any(group.rows):
                    batches[number] = self._next_turn(group)
                    chunks[number] = 0
                else:
                    del chunks[number]

    def _next_turn(self, group: _Group) -> Batch:
        """Give free rows the next prompts, and return this replica's microbatch."""
        for n, row in enumerate(group.rows):
            if row is None and self._waiting:
                group.rows[n] = self._waiting.popleft()
        starts = range(0, len(group.rows), self._width)
        replicas = [self._fed(group.rows[start : start + self._width]) for start in starts]
        group.fed = [fed for replica in replicas for fed in replica]
        tree = turn_tree(replicas[self._engine.place.dp], self._length_multiple, self._keeps)
        return replace(tree_batch(tree, self._engine.world.device), kept=group.kept)

    def _fed(self, rows: list[_Row | None]) -> list[Fed]:
        """An idle row feeds a token at another's depth, so that no more keys are read for it."""
        idle = Fed(0, next((row.depth for row in rows if row), 0), [0])

        def fed(row: _Row) -> Fed:
            end = row.depth + self._slice if self._keeps else None
            return Fed(row.prompt, row.depth, row.tokens[row.depth : end])

        return [fed(row) if row else idle for row in rows]

    def _shared(self, picked: list[Tensor]) -> list[int]:
        """Return all replicas' new tokens. Only the stage with the head has `picked` any."""
        engine = self._engine
        shares = [0] * (engine.layout.mesh.dp * self._width)
        if picked:
            start = engine.place.dp * self._width
            shares[start : start + self._width] = picked[0].tolist()
        engine.world.doing("waiting for the next tokens")
        tokens = engine.world.totals(shares)
        engine.watch.laps()
        return list(map(int, tokens))

    def _take(self, group: _Group, tokens: list[int]) -> None:
        for n, (row, fed, token) in enumerate(zip(group.rows, group.fed, tokens, strict=True)):
            if row is None:
                continue
            read = fed.depth + len(fed.tokens)
            row.depth = read if self._keeps else 0
            if read == len(row.tokens):
                row.tokens.append(token)
                if token in self._stops or len(row.tokens) == row.end:
                    group.rows[n] = None


def _rows_that_fit(config: Config, model: ModelSpec, engine: Engine, longest: int) -> int:
    """How many rows of a replica every stage can keep the keys and states of. It is at least 1."""
    layout = engine.layout
    stage = engine.place.stage
    size = TreeSize(longest, math.comb(longest + 1, 2), 1, 1, longest, longest, 0, longest)
    row = microbatch(config, model, layout.mesh, 1).holding(size)
    units = [model.units[n] for c in layout.schedule.chunks_of(stage) for n in layout.units(c)]
    row_bytes = sum(unit.block.lent_bytes(row) for unit in units)
    free_bytes = budgets_bytes(config, layout.mesh)[stage] - engine.memory.resident_bytes
    rows = int(_KEPT_SHARE * free_bytes / max(1.0, row_bytes))
    return max(1, -engine.world.largest(-rows))
