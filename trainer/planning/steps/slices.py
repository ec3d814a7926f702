"""Chooses how rows of text are cut into slices, each of which is a microbatch."""

import math
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from trainer.config.mesh import Mesh
from trainer.config.schema import MAX_OPEN_TRUNKS, Config
from trainer.errors import InputError
from trainer.models.blocks.block import TreeSize
from trainer.models.units import ModelSpec
from trainer.planning.costs.documents import pair_share
from trainer.planning.steps.batching import (
    least_slice,
    length_multiple,
    length_unit,
    require_lending,
)
from trainer.planning.steps.token_costs import token_costs

_COUNTS = (2, 4, 8, 16, 32, 64)
_MOST_PER_STAGE = 8  # with so many slices, even one row fills the pipeline


@dataclass(frozen=True)
class Slices:
    lengths: tuple[int, ...]  # the longest first
    pair_share: float  # of attention's work on whole rows, which documents leave

    def __len__(self) -> int:
        return len(self.lengths)

    def size(self, index: int) -> TreeSize:
        tokens = self.lengths[index]
        start = sum(self.lengths[:index])
        pairs = self.pair_share * tokens * (start + (tokens + 1) / 2)
        past = self.pair_share * start
        return TreeSize(tokens, pairs, tokens, 1, tokens + past, sum(self.lengths), past)

    @cached_property
    def sizes(self) -> NDArray[np.float64]:
        """Each slice's tokens, pairs and targets, as (3, slices)."""
        return np.array([self.size(index)[:3] for index in range(len(self))], float).T

    @cached_property
    def typical(self) -> TreeSize:
        sizes = map(self.size, range(len(self)))
        mean = TreeSize._make(map(fmean, zip(*sizes, strict=True)))
        return mean._replace(tokens=round(mean.tokens), longest=sum(self.lengths))

    @property
    def fullest(self) -> TreeSize:
        """As long as the first slice, with the past of the last one in a row of one document."""
        row = sum(self.lengths)
        tokens = self.lengths[0]
        return TreeSize(tokens, tokens * row, tokens, 1, row, row, row - self.lengths[-1])

    @property
    def profiled(self) -> int:
        """The index of the slice that is timed for all."""
        return len(self) // 2


def open_slice_counts(config: Config, model: ModelSpec, mesh: Mesh) -> list[int]:
    """Return the numbers of slices for a row that are worth weighing. 1 stands for whole rows.

    `config` must have its batch resolved.
    """
    seq_len = config.data.seq_len
    limit = config.train.micro_batch_tokens
    trunks = config.schedule.open_trunks
    is_fixed = bool(config.train.micro_batch_size)
    most = min(seq_len // least_slice(config), _MOST_PER_STAGE * mesh.pp)
    is_open = model.can_lend and mesh.pp > 1 and not is_fixed
    worthwhile = [count for count in _COUNTS if count <= most and is_open]
    if limit and limit < seq_len and (config.train.micro_batch_size or 1) == 1:
        fewest = _fewest_slices(config, model, mesh, limit)
        if trunks is None:
            return [fewest, *(count for count in worthwhile if count > fewest)]
        if trunks < fewest - 1:
            raise InputError(
                f"schedule.open_trunks={trunks} is too few for train.micro_batch_tokens={limit}, "
                f"which cuts a row of data.seq_len={seq_len} into {fewest} slices or more. Use "
                f"schedule.open_trunks={fewest - 1} or auto."
            )
    elif not trunks:
        return [1, *(worthwhile if trunks is None and not limit else ())]
    elif limit or is_fixed:
        raise InputError(
            f"schedule.open_trunks={trunks} asks for slices, and the given microbatches hold whole "
            "rows. Leave it out, or use train.micro_batch_size=1 with a train.micro_batch_tokens "
            f"below data.seq_len={seq_len}."
        )
    require_lending(model, f"schedule.open_trunks={trunks}")
    if trunks >= (possible := seq_len // length_unit(mesh)):
        raise InputError(
            f"schedule.open_trunks={trunks} asks for {trunks + 1} slices, and a row of "
            f"data.seq_len={seq_len} gives at most {possible}. Use {possible - 1} or fewer."
        )
    return [trunks + 1]


def _fewest_slices(config: Config, model: ModelSpec, mesh: Mesh, limit: int) -> int:
    seq_len = config.data.seq_len
    asked = f"train.micro_batch_tokens={limit}"
    if why := model.why_no_trunks:
        raise InputError(
            f"{asked} is less than one row of data.seq_len={seq_len}, and this model's rows cannot "
            f"be sliced, because {why}. Use train.micro_batch_tokens={seq_len} or more."
        )
    unit = length_unit(mesh)
    if limit < (least := unit * math.ceil(seq_len / unit / (MAX_OPEN_TRUNKS + 1))):
        raise InputError(
            f"{asked} is less than the shortest slice of data.seq_len={seq_len} on this mesh. "
            f"Use train.micro_batch_tokens={least} or more."
        )
    return math.ceil(seq_len / (limit // unit * unit))


def slice_lengths(config: Config, model: ModelSpec, mesh: Mesh, count: int) -> tuple[int, ...]:
    """Cut a row into slices of equal cost, as far as `train.micro_batch_tokens` allows.

    With the longest of them as that limit, the result is the same, so that a plan can be pinned.
    """
    seq_len = config.data.seq_len
    limit = config.train.micro_batch_tokens or seq_len
    multiple = length_multiple(config, mesh, seq_len // count)
    if seq_len % multiple or limit // multiple * multiple * count < seq_len:
        multiple = length_unit(mesh)
    longest = limit // multiple * multiple
    costs = token_costs(model, seq_len)
    # Up to a factor, a row's first n tokens cost n + pair_cost × n² / 2.
    pair_cost = float(f"{pair_share(config, model):.1g}") * costs.pair / (1 + costs.target)
    lengths = []
    start = 0
    for left in range(count, 0, -1):
        done, whole = (n + pair_cost * n**2 / 2 for n in (start, seq_len))
        goal = done + (whole - done) / left
        stop = 2 * goal / (1 + math.sqrt(1 + 2 * pair_cost * goal))
        rest = seq_len - start
        length = max(round((stop - start) / multiple) * multiple, multiple)
        length = max(length, rest - (left - 1) * longest)
        lengths.append(min(length, longest, rest - (left - 1) * multiple))
        start += lengths[-1]
    return tuple(sorted(lengths, reverse=True))
