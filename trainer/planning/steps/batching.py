"""Chooses how steps of examples are cut into microbatches, and bounds the worst step.

Every batching has a number of microbatches and a limit on their tokens. The limit bounds the
memory, and a step that does not fit in that number gets more.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean, median_low

import numpy as np
from numpy.typing import NDArray

from trainer.config.keys import MAX_MICROBATCHES
from trainer.config.mesh import Mesh
from trainer.config.schema import Config
from trainer.data.tree.batching import Batching
from trainer.data.tree.microbatch import TokenTree
from trainer.data.tree.step import StepLayout
from trainer.models.blocks.block import Microbatch, TreeSize
from trainer.models.units import ModelSpec
from trainer.planning.steps.sample import Sample
from trainer.planning.steps.sizes import StepSizes

HOLDS_ALL = "gpipe"  # the schedule whose memory grows with every microbatch

_LENGTH_MULTIPLES = {"cuda": 128, "cpu": 16}
_LEAST_LENGTHS = 16  # that the rounding leaves below the limit
_HEADROOM = 1.125  # over the fullest sampled microbatch, so that few steps need more of them
_FEW_COUNTS = (2, 3, 4)  # which are weighed even if the stages do not divide them
_FILLING = 8  # microbatches for each stage, beyond which only memory asks for more
_PAIR_SLOWNESS = 1.5  # attention's time for a FLOP, over that of a product


@dataclass(frozen=True)
class Steps:
    """A job's steps under one batching. Those of a stored plan have no sample."""

    batching: Batching
    sizes: StepSizes
    replicas: int
    sample: Sample | None = None

    @property
    def layouts(self) -> list[StepLayout]:
        return self.sample.layouts(self.batching, self.replicas) if self.sample else []

    @property
    def _limit(self) -> int:
        assert self.batching.max_tokens
        return self.batching.max_tokens

    @property
    def fullest(self) -> TreeSize:
        """A microbatch that no other exceeds in any size."""
        longest = self.sizes.longest_document
        tokens = _round_up(max(self._limit, self.sizes.indivisible), self.batching.length_multiple)
        keys = min(tokens * longest, self.sizes.most_document_tokens)
        if not self.batching.share_prefixes:
            keys = tokens
        return TreeSize(tokens, tokens * longest, tokens, tokens, max(tokens, keys), longest)

    @property
    def most_microbatches(self) -> int:
        """A number that no step exceeds."""
        sizes = self.sizes
        batching = self.batching
        # Two neighbouring microbatches would be one, if their documents fitted in it.
        runs = 2 * sizes.most_document_tokens // self._limit + 1
        if sizes.most_tokens <= self._limit:
            runs = 1
        elif (room := self._limit - sizes.indivisible) > 0:  # see `_limit_for_any_step`
            runs = min(runs, math.ceil(sizes.most_tokens / room))
        count = max(batching.microbatches, math.ceil(runs / self.replicas))
        return _round_up(count, batching.count_multiple)

    @property
    def most_replica_tokens(self) -> int:
        """A number of tokens that no replica exceeds in a step."""
        count = self.most_microbatches
        rounding = count * self.batching.length_multiple
        return min(count * self.fullest.tokens, self.sizes.most_document_tokens + rounding)

    def telling_counts(self, schedule: str, stages: int) -> set[int]:
        """Numbers of microbatches, at one of which the schedule holds the most that it ever does.

        A schedule that alternates holds no more once the pipeline is full. Interleaving holds most
        just below a multiple of the stages, where its groups are largest.
        """
        least = self.batching.microbatches
        most = self.most_microbatches
        if schedule == HOLDS_ALL:
            return {min(most, MAX_MICROBATCHES)}
        counts = {least, max(least + 1, 4 * stages)}
        if self.batching.count_multiple == 1:
            counts.add(max(2, least // stages + 1) * stages - 1)
        return {min(most, _round_up(count, self.batching.count_multiple)) for count in counts}

    def resized(self, growth: float, count: int | None, mesh: Mesh) -> "Steps":
        """Estimate steps of `growth` times the sequences, without the data.

        Given a `count`, the limit follows the microbatches' size. Otherwise it stays, and so does
        the memory, and their number follows the step.
        """
        batching = self.batching
        least = count or math.ceil(round(batching.microbatches * growth, 6))
        usual = count or max(least, round(self.sizes.microbatches * growth))
        sizes = self.sizes.resized(growth, usual, mesh.dp)
        batching = replace(
            batching, microbatches=least, count_multiple=_count_multiple(least, mesh)
        )
        if count:
            scaled = math.ceil(self._limit * sizes.typical.tokens / self.sizes.typical.tokens)
            limit = max(scaled, min(self._limit, sizes.indivisible))
            batching = replace(batching, max_tokens=_round_up(limit, batching.length_multiple))
        return Steps(batching, sizes, mesh.dp)

    @cached_property
    def _most_typical(self) -> tuple[StepLayout, int, int]:
        means = varying_sizes(self.sizes.typical)
        distances = [
            np.square(sizes_of(layout) / means[:, None, None] - 1).sum(axis=0)
            + np.square(layout.documents / max(1, self.sizes.typical.documents) - 1)
            for layout in self.layouts
        ]
        step = int(np.argmin([own.min() for own in distances]))
        replica, number = divmod(int(distances[step].argmin()), distances[step].shape[1])
        return self.layouts[step], replica, number

    def profiled_tree(self) -> TokenTree:
        """The sampled microbatch that is closest to the mean."""
        layout, replica, number = self._most_typical
        return layout.microbatches(replica)[number]

    def profiled_size(self) -> TreeSize:
        layout, replica, number = self._most_typical
        tokens, pairs, targets = sizes_of(layout)[:, replica, number].tolist()
        documents = int(layout.documents[replica, number])
        keys = int(layout.document_tokens[replica, number])
        return TreeSize(int(tokens), pairs, targets, documents, keys, self.sizes.typical.longest)


def sizes_of(layout: StepLayout) -> NDArray[np.float64]:
    """Each microbatch's tokens, pairs and targets, as (3, replicas, microbatches)."""
    targets = np.minimum(layout.trained_tokens, layout.tokens)  # a shared one is computed once
    return np.array([layout.tokens, layout.pairs(), targets], float)


def varying_sizes(size: TreeSize) -> NDArray[np.float64]:
    """The same three of one microbatch, to divide others by."""
    return np.maximum([size.tokens, size.pairs, size.targets], 1.0)


def open_counts(config: Config, model: ModelSpec, mesh: Mesh, sample: Sample) -> list[int]:
    """Return the numbers of microbatches that are worth weighing, the fewest first.

    Few large microbatches share more, and many small ones fill the pipeline and take less memory.
    `config` must have its batch resolved.
    """
    if config.schedule.microbatches:
        return [config.schedule.microbatches]
    fewest = 1
    if limit := config.train.micro_batch_tokens:
        layouts = sample.layouts(_limited(config, model, mesh, sample, 1, limit), mesh.dp)
        fewest = median_low(layout.count for layout in layouts)
    most = _most_count(mesh, sample)
    factors = [base << n for n in range(most.bit_length()) for base in (2, 3)]
    counts = {most, *_FEW_COUNTS, *(mesh.pp * factor for factor in (1, *factors))}
    return [min(fewest, MAX_MICROBATCHES), *sorted(n for n in counts if fewest < n <= most)]


def _most_count(mesh: Mesh, sample: Sample) -> int:
    """Beyond this number, microbatches would be empty, or would save no more memory."""
    smallest = sample.document_tokens / sample.bounds.indivisible / mesh.dp
    useful = _round_up(max(_FILLING * mesh.pp, math.ceil(smallest)), mesh.pp)
    return max(1, min(useful, int(sample.pieces / mesh.dp), MAX_MICROBATCHES))


def steps_at(config: Config, model: ModelSpec, mesh: Mesh, sample: Sample, count: int) -> Steps:
    """Lay the sample out in so many microbatches. `config` must have its batch resolved."""
    asked = config.train.micro_batch_tokens
    limit = _limit_for_any_step(sample, count * mesh.dp)
    is_fixed = config.schedule.microbatches or (config.schedule.kind == HOLDS_ALL and not asked)
    if not is_fixed:
        limit = min(limit, _limit_for_most_steps(config, model, mesh, sample, count))
    while remainder := limit % length_multiple(config, mesh, limit):
        limit += length_multiple(config, mesh, limit) - remainder
    batching = _limited(config, model, mesh, sample, count, min(limit, asked or limit))
    return Steps(batching, _sizes(sample, batching, mesh.dp), mesh.dp, sample)


def _limit_for_any_step(sample: Sample, runs: int) -> int:
    """A limit under which every step fits in so many microbatches of all replicas.

    Give each run the documents that end in its equal share of the step's tree. It then computes
    that share at most, and its first document whole.
    """
    bounds = sample.bounds
    shared_out = math.ceil(bounds.most_tokens / runs) + bounds.indivisible
    return max(1, min(shared_out, bounds.most_tokens))


def _limit_for_most_steps(
    config: Config, model: ModelSpec, mesh: Mesh, sample: Sample, count: int
) -> int:
    """The memory must hold the longest document anyway, so no limit below that is of use."""
    longest = sample.bounds.indivisible
    if count >= _most_count(mesh, sample):  # the last resort where memory is short
        return longest
    unlimited = _unlimited(config, model, sample, count)
    fullest = max(int(layout.tokens.max()) for layout in sample.layouts(unlimited, mesh.dp))
    return max(longest, math.ceil(_HEADROOM * fullest))


def _limited(
    config: Config, model: ModelSpec, mesh: Mesh, sample: Sample, count: int, limit: int
) -> Batching:
    """It depends on nothing but the count and the limit, so that those two pin it."""
    multiple = length_multiple(config, mesh, limit)
    limit = max(multiple, limit // multiple * multiple)
    return replace(
        _unlimited(config, model, sample, count),
        max_tokens=limit,
        count_multiple=_count_multiple(count, mesh),
        length_multiple=multiple,
    )


def _count_multiple(count: int, mesh: Mesh) -> int:
    """Interleaving stashes up to twice as much where the stages do not divide the count."""
    return 1 if count % mesh.pp else mesh.pp


def length_multiple(config: Config, mesh: Mesh, limit: int) -> int:
    """The ranks of a stage must be able to divide every length."""
    coarsest = 1 << max(0, (limit // _LEAST_LENGTHS).bit_length() - 1)
    rounding = min(_LENGTH_MULTIPLES[config.hardware.device or "cpu"], coarsest)
    return math.lcm(rounding, mesh.cp * (mesh.tp if mesh.sequence_parallel else 1))


def _unlimited(config: Config, model: ModelSpec, sample: Sample, count: int) -> Batching:
    """The costs of a pair and of a target come from FLOPs and not from times, since the cuts
    between microbatches decide how sums are rounded."""
    row = Microbatch(1, config.data.seq_len, 4)
    pairs = math.comb(row.seq_len + 1, 2)
    flops = {"token": 0.0, "pair": 0.0, "target": 0.0}
    for key, block in model.blocks.items():
        units = sum(unit.cost_key == key for unit in model.units)
        for kernel in block.kernels(row):
            total = units * kernel.calls * kernel.flops
            if kernel.flash:
                flops["pair"] += _PAIR_SLOWNESS * total / pairs
            else:
                flops["target" if block.kind == "head" else "token"] += total / row.tokens
    costs = {name: float(f"{each / (flops['token'] or 1):.3g}") for name, each in flops.items()}
    return Batching(
        count,
        share_prefixes=sample.shares,
        pair_cost=costs["pair"],
        target_cost=costs["target"],
        whole_examples=sample.whole_examples,
    )


def _sizes(sample: Sample, batching: Batching, replicas: int) -> StepSizes:
    layouts = sample.layouts(batching, replicas)
    count = round(fmean(layout.count for layout in layouts))
    runs = count * replicas
    tokens, pairs, targets = np.mean([sizes_of(each).sum(axis=(1, 2)) for each in layouts], axis=0)
    typical = TreeSize(
        tokens=max(1, round(tokens / runs)),
        pairs=float(pairs / runs),
        targets=float(targets / runs),
        documents=sample.documents / runs,
        document_tokens=sample.document_tokens / runs,
        longest=max(int(tree.nodes.max(initial=1)) for tree in sample.trees),
    )
    return StepSizes(
        microbatches=count,
        typical=typical,
        document_tokens=sample.document_tokens,
        distinct_tokens=sample.distinct_tokens,
        computed_tokens=float(tokens),
        trained_tokens=fmean(int(layout.trained_tokens.sum()) for layout in layouts),
        prefix_tokens=sample.prefix_tokens,
        **sample.bounds._asdict(),
    )


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
