"""Transforms whole matrices of which tp, ep and ZeRO-1 leave each rank only some values."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import groupby
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.engine.buckets import Bucket
from trainer.models.parameters import ParamSpec, Shard
from trainer.models.units import ModelSpec
from trainer.nn.state import Fragment
from trainer.optimizers import MatrixRule
from trainer.optimizers.owners import Run, Task, matrix_values, plan_rounds, round_values
from trainer.parallel.world import World
from trainer.planning.plan import Layout


class _Traffic(NamedTuple):
    """This rank's part in one direction of a round. Each list is by peer, itself included."""

    held: dict[int, list[Tensor]]  # runs of its gradients, by their owner
    owned: dict[int, list[slice]]  # runs of its round's buffer, by their holder
    exchanges: int  # into how many they are divided, to bound every rank's buffers


class _Round(NamedTuple):
    params: list[ParamSpec]  # one for each matrix in this rank's buffer
    gather: _Traffic
    scatter: _Traffic


class WholeMatrices:
    """Each matrix goes to one owner in its stage, and the result to all who update a part of it.

    Values travel and are transformed in `dtype`. Every rank of the job builds this together.
    """

    def __init__(
        self,
        rule: MatrixRule,
        fragments: Sequence[Fragment],
        buckets_of: Callable[[int], list[Bucket]],
        model: ModelSpec,
        layout: Layout,
        world: World,
        dtype: torch.dtype,
    ) -> None:
        mesh = layout.mesh
        self._rule = rule
        self._tp = mesh.tp
        self._world = world
        self._dtype = dtype
        self._own = {fragment.param.name: fragment for fragment in fragments}
        # Layers that share a matrix may be on different stages, which then work as one.
        users = Counter(p.name for unit in model.units for p in unit.params if p.matrices)
        size = mesh.size if max(users.values(), default=1) > 1 else mesh.stage_size
        teams = [range(first, first + size) for first in range(0, mesh.size, size)]
        # A link has few channels. Any other group would take gigabytes for its NVLink peers.
        self._group = [world.group(team, link=True) for team in teams][world.rank // size]
        self._rank = world.rank % size
        held = _holders(teams[world.rank // size], cache(buckets_of), layout)
        self._limit = round_values(held)
        self._rounds = [self._round(tasks) for tasks in plan_rounds(rule, held, size)]
        if world.on_nccl:  # it takes its buffers now, and only for the peers that will talk
            self._run(transform=False)

    def _round(self, tasks: Sequence[Task]) -> _Round:
        params = [task.param for task in tasks if task.owner == self._rank]
        gather = self._traffic(tasks, (task.sources() for task in tasks))
        return _Round(params, gather, self._traffic(tasks, (task.holders for task in tasks)))

    def _traffic(self, tasks: Sequence[Task], runs: Iterable[Iterable[Run]]) -> _Traffic:
        held = defaultdict(list)
        owned = defaultdict(list)
        by_holder: Counter[int] = Counter()
        by_owner: Counter[int] = Counter()
        filled = 0
        for task, own_runs in zip(tasks, runs, strict=True):
            for rank, start, stop in own_runs:
                if rank == self._rank:
                    own = self._own[task.param.name]
                    first = _first_place(own.param, own.shard) + own.offset
                    held[task.owner].append(own.gradient.narrow(0, start - first, stop - start))
                if task.owner == self._rank:
                    shift = filled - task.start
                    owned[rank].append(slice(start + shift, stop + shift))
                if rank != task.owner:
                    by_holder[rank] += stop - start
                    by_owner[task.owner] += stop - start
            if task.owner == self._rank:
                filled += matrix_values(task.param)
        most = max([0, *by_holder.values(), *by_owner.values()])
        return _Traffic(held, owned, math.ceil(most / self._limit))

    def transform(self) -> None:
        """Replace the fragments' gradients by their runs of the transformed matrices."""
        self._run(transform=True)

    def _run(self, transform: bool) -> None:
        for number, (params, gather, scatter) in enumerate(self._rounds, 1):
            self._world.doing(f"updating matrices with its peers, in round {number}")
            buffer = self._empty(sum(map(matrix_values, params)))
            self._move(gather.held, _views(buffer, gather.owned), gather.exchanges)
            for param, stack in _stacks(params, buffer) if transform else ():
                self._transform(param, stack)
            self._move(_views(buffer, scatter.owned), scatter.held, scatter.exchanges)

    def _transform(self, param: ParamSpec, stack: Tensor) -> None:
        """`stack` has a row for each matrix, with the matrix's shards end to end."""
        rows, columns = param.shape[-2:]
        if param.split_dim != 1 or self._tp == 1:
            self._transform_maps(param, stack.view(-1, rows, columns))
            return
        positions = range(0, self._tp, param.copies(self._tp))
        widths = [param.shard(self._tp, position).shape(param.shape)[1] for position in positions]
        shards = stack.split([rows * width for width in widths], 1)
        parts = [shard.unflatten(1, (rows, -1)) for shard in shards]
        whole = torch.cat(parts, 2)
        self._transform_maps(param, whole)
        for part, result in zip(parts, whole.split(widths, 2), strict=True):
            part.copy_(result)

    def _transform_maps(self, param: ParamSpec, stack: Tensor) -> None:
        assert param.matrices
        dim = param.matrices.dim
        sizes = list(param.matrices.sizes or [param.shape[dim]])
        for part in stack.unflatten(dim, (-1, sum(sizes))).split(sizes, dim):
            part.copy_(self._rule.transform(part.flatten(dim - 1, dim)).reshape(part.shape))

    def _move(
        self, sources: dict[int, list[Tensor]], targets: dict[int, list[Tensor]], exchanges: int
    ) -> None:
        _copy(targets.get(self._rank, []), sources.get(self._rank, []))
        for number in range(exchanges):
            outgoing, sent_sizes = self._share(sources, number, exchanges)
            incoming, received_sizes = self._share(targets, number, exchanges)
            sent = self._empty(sum(sent_sizes))
            received = self._empty(sum(received_sizes))
            _copy(sent.split([len(run) for run in outgoing]), outgoing)
            dist.all_to_all_single(received, sent, received_sizes, sent_sizes, self._group)
            _copy(incoming, received.split([len(run) for run in incoming]))
            del sent, received

    def _share(
        self, runs: dict[int, list[Tensor]], number: int, exchanges: int
    ) -> tuple[list[Tensor], list[int]]:
        """One exchange's equal share of every run, and how many values that is for each peer."""
        shares = []
        sizes = [0] * self._group.size()
        for peer in sorted(runs.keys() - {self._rank}):
            for run in runs[peer]:
                start = number * len(run) // exchanges
                stop = (number + 1) * len(run) // exchanges
                shares.append(run[start:stop])
                sizes[peer] += stop - start
        return shares, sizes

    def _empty(self, values: int) -> Tensor:
        return torch.empty(values, dtype=self._dtype, device=self._world.device)


def _holders(
    team: range, buckets_of: Callable[[int], list[Bucket]], layout: Layout
) -> dict[ParamSpec, list[Run]]:
    """Every run of a matrix that a rank of the team updates."""
    held = defaultdict(list)
    for member, rank in enumerate(team):
        buckets = buckets_of(layout.mesh.position(rank, "pp"))
        for bucket in (bucket for bucket in buckets if bucket.matrices):
            for param, shard, run in bucket.updated_by(layout.mesh, rank, layout.zero):
                first = _first_place(param, shard)
                held[param].append(Run(member, first + run.start, first + run.stop))
    return held


def _first_place(param: ParamSpec, shard: Shard) -> int:
    return shard.start * (param.numel // param.shape[shard.dim])


def _views(buffer: Tensor, runs: dict[int, list[slice]]) -> dict[int, list[Tensor]]:
    return {peer: [buffer[run] for run in own] for peer, own in runs.items()}


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(list(targets), list(sources))


def _stacks(params: Sequence[ParamSpec], buffer: Tensor) -> Iterator[tuple[ParamSpec, Tensor]]:
    """Neighbours that are laid out alike go through the same products, as small experts need."""
    start = 0
    for _, alike in groupby(params, lambda p: (p.shape, p.matrices, p.split_dim, p.split_step)):
        first, *others = alike
        stop = start + (1 + len(others)) * matrix_values(first)
        yield first, buffer[start:stop].view(1 + len(others), -1)
        start = stop
