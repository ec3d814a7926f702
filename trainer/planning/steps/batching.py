"""Chooses how steps of examples are cut into microbatches, and bounds the worst step.

Every batching has a number of microbatches and a limit on their tokens. The limit bounds the
memory, and a step that does not fit in that number gets more. A batching that *lends* also bounds
the open trunks, and may slice documents.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean, median_low

import numpy as np
from numpy.typing import NDArray

from trainer.config.keys import MAX_MICROBATCHES
from trainer.config.mesh import Mesh
from trainer.config.schema import MAX_OPEN_TRUNKS, Config
from trainer.data.tree.batching import Batching
from trainer.data.tree.microbatch import TokenTree
from trainer.data.tree.step import StepLayout
from trainer.errors import InputError
from trainer.models.blocks.block import TreeSize
from trainer.models.units import ModelSpec
from trainer.planning.steps.sample import Sample
from trainer.planning.steps.sizes import StepSizes
from trainer.planning.steps.token_costs import token_costs

HOLDS_ALL = "gpipe"  # the schedule whose memory grows with every microbatch

_LENGTH_MULTIPLES = {"cuda": 128, "cpu": 16}
_LEAST_LENGTHS = 16  # that the rounding leaves below the limit
_HEADROOM = 1.125  # over the fullest sampled microbatch, so that few steps need more of them
_FEW_COUNTS = (2, 3, 4)  # which are weighed even if the stages do not divide them
_FILLING = 8  # microbatches for each stage, beyond which only memory asks for more
_LEAST_SLICES = {"cuda": 512, "cpu": 128}  # tokens, below which only a given limit slices
_MEMORY_SLICES = 4  # of the longest document, beyond which finer ones save little memory
_SPARE_TRUNKS = (0, 1, 2, 4)  # beside those that the slices of the longest document need
_NEGLIGIBLE = 0.02  # of a step's tokens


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
    def indivisible(self) -> int:
        """The most tokens that must be in one microbatch, whatever the limit."""
        return _indivisible(self.sizes.indivisible, self.batching)

    @property
    def fullest(self) -> TreeSize:
        """A microbatch that no other exceeds in any size."""
        longest = self.sizes.longest_document
        tokens = _round_up(max(self._limit, self.indivisible), self.batching.length_multiple)
        past = longest if self.batching.open_trunks else 0
        keys = min(tokens * longest, self.sizes.most_document_tokens)
        if not self.batching.share_prefixes:
            keys = tokens + past
        size = TreeSize(tokens, tokens * longest, tokens, tokens, max(tokens, keys), longest, past)
        typical = self.sizes.typical
        return size._replace(chain_tokens=typical.tokens / max(1, 2 * typical.documents))

    @property
    def most_microbatches(self) -> int:
        """A number that no step exceeds."""
        sizes = self.sizes
        batching = self.batching
        # Two neighbouring microbatches would be one, if their documents fitted in it.
        runs = 2 * sizes.most_document_tokens // self._limit + 1
        if sizes.most_tokens <= self._limit:
            runs = 1
        elif batching.slices:  # a cut may come early to spare a trunk, and replicas divide no piece
            runs = 2 * runs + (batching.open_trunks + 1) * self.replicas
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
        trunks = self.batching.open_trunks
        counts = {least, max(least + 1, 4 * stages + trunks)}
        if trunks:  # the order is built for so many more
            first = (max(least, trunks + 1) + trunks) // stages + 1
            counts |= {(first + n) * stages - 1 - trunks for n in range(3)}
        elif self.batching.count_multiple == 1:
            counts.add(max(2, least // stages + 1) * stages - 1)
        return {min(most, _round_up(count, self.batching.count_multiple)) for count in counts}

    def resized(
        self, growth: float, count: int | None, mesh: Mesh, may_slice: bool = False
    ) -> "Steps":
        """Estimate steps of `growth` times the sequences, without the data.

        Given a `count`, the limit follows the microbatches' size. Otherwise it stays, and so does
        the memory, and their number follows the step. If it `may_slice`, documents are sliced where
        there are fewer of them than microbatches.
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
            if batching.open_trunks or (may_slice and sizes.typical.documents < 1):
                limit = scaled
                trunks = min(math.ceil(sizes.longest_document / limit), MAX_OPEN_TRUNKS)
                trunks = max(trunks, batching.open_trunks)
                batching = replace(batching, open_trunks=trunks, slices=True, lockstep=mesh.ep > 1)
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
        keys = int(layout.keys[replica, number])
        past = int(layout.borrowed_tokens[replica, number])
        longest = self.sizes.typical.longest
        return TreeSize(int(tokens), pairs, targets, documents, keys, longest, past)


def sizes_of(layout: StepLayout) -> NDArray[np.float64]:
    """Each microbatch's tokens, pairs and targets, as (3, replicas, microbatches)."""
    return np.array([layout.tokens, layout.pairs(), layout.targets], float)


def varying_sizes(size: TreeSize) -> NDArray[np.float64]:
    """The same three of one microbatch, to divide others by."""
    return np.maximum([size.tokens, size.pairs, size.targets], 1.0)


def least_slice(config: Config) -> int:
    return _LEAST_SLICES[config.hardware.device or "cpu"]


def require_lending(model: ModelSpec, asked: str) -> None:
    if why := model.why_no_trunks:
        raise InputError(
            f"{asked} needs microbatches that read each other's keys. This model's cannot, because "
            f"{why}. Leave it out."
        )


def open_counts(
    config: Config, model: ModelSpec, mesh: Mesh, sample: Sample, lends: bool = False
) -> list[int]:
    """Return the numbers of microbatches that are worth weighing, the fewest first.

    Few large microbatches share more, and many small ones fill the pipeline and take less memory.
    `config` must have its batch resolved.
    """
    trunks = config.schedule.open_trunks
    limit = config.train.micro_batch_tokens
    if trunks:
        require_lending(model, f"schedule.open_trunks={trunks}")
    may_lend = model.can_lend and trunks != 0
    must_lend = may_lend and bool(trunks or (limit and limit < sample.bounds.longest_document))
    if (lends and not may_lend) or (must_lend and not lends):
        return []
    counts = _counts(config, model, mesh, sample, lends)
    return [n for n in counts if must_lend or not lends or _may_gain(config, mesh, sample, n)]


def _counts(config: Config, model: ModelSpec, mesh: Mesh, sample: Sample, lends: bool) -> list[int]:
    if config.schedule.microbatches:
        return [config.schedule.microbatches]
    fewest = 1
    if limit := config.train.micro_batch_tokens:
        rule = _limited(config, mesh, _unlimited(config, model, mesh, sample, 1, lends), limit)
        fewest = median_low(layout.count for layout in sample.layouts(rule, mesh.dp))
    most = _most_lending_count(config, mesh, sample) if lends else _most_count(mesh, sample)
    factors = [base << n for n in range(most.bit_length()) for base in (2, 3)]
    counts = {most, *_FEW_COUNTS, *(mesh.pp * factor for factor in (1, *factors))}
    return [min(fewest, MAX_MICROBATCHES), *sorted(n for n in counts if fewest < n <= most)]


def _most_count(mesh: Mesh, sample: Sample) -> int:
    """Beyond this number, microbatches would be empty, or would save no more memory."""
    smallest = sample.document_tokens / sample.bounds.indivisible / mesh.dp
    useful = _round_up(max(_FILLING * mesh.pp, math.ceil(smallest)), mesh.pp)
    return max(1, min(useful, int(sample.pieces / mesh.dp), MAX_MICROBATCHES))


def _most_lending_count(config: Config, mesh: Mesh, sample: Sample) -> int:
    """The same with trunks, where slices fill more microbatches than there are documents."""
    tokens = _step_tokens(sample) / mesh.dp
    filling = _FILLING * mesh.pp
    smallest = _MEMORY_SLICES * tokens / sample.bounds.indivisible
    useful = _round_up(max(filling, math.ceil(smallest)), mesh.pp)
    sliced = min(useful, int(tokens / least_slice(config)), MAX_MICROBATCHES)
    return max(sliced, min(filling, _most_count(mesh, sample)))


def _step_tokens(sample: Sample) -> float:
    """What a step computes if its microbatches repeat nothing of each other."""
    return sample.distinct_tokens if sample.shares else sample.document_tokens


def _may_gain(config: Config, mesh: Mesh, sample: Sample, count: int) -> bool:
    """Whether cuts between documents would repeat much, or would leave microbatches uneven."""
    tokens = _step_tokens(sample) / mesh.dp
    count = max(count, math.ceil(tokens / (config.train.micro_batch_tokens or math.inf)))
    repeats = (count - 1) * sample.prefix_tokens > _NEGLIGIBLE * tokens
    is_coarse = count > 1 and _MEMORY_SLICES * sample.bounds.longest_document > tokens / count
    return repeats or (is_coarse and mesh.pp > 1 and _may_slice(config))


def _is_fixed(config: Config) -> bool:
    """Whether every step must fit in the same number of microbatches."""
    holds_all = config.schedule.kind == HOLDS_ALL and not config.train.micro_batch_tokens
    return bool(config.schedule.microbatches or holds_all)


def _may_slice(config: Config) -> bool:
    return bool(config.train.micro_batch_tokens) or not _is_fixed(config)


def _indivisible(whole: int, batching: Batching) -> int:
    """What the open trunks leave of a piece of so many tokens. No example's targets are divided."""
    if batching.slices and not batching.whole_examples:
        return math.ceil(whole / (batching.open_trunks + 1))
    return whole


def steps_at(
    config: Config, model: ModelSpec, mesh: Mesh, sample: Sample, count: int, lends: bool = False
) -> Steps:
    """Lay the sample out in so many microbatches. `config` must have its batch resolved."""
    asked = config.train.micro_batch_tokens
    unlimited = _unlimited(config, model, mesh, sample, count, lends)
    limit = _limit_for_any_step(sample, count * mesh.dp)
    if not _is_fixed(config):
        limit = min(limit, _limit_for_most_steps(mesh, sample, unlimited))
    while remainder := limit % length_multiple(config, mesh, limit):
        limit += length_multiple(config, mesh, limit) - remainder
    batching = _limited(config, mesh, unlimited, min(limit, asked or limit))
    return Steps(batching, _sizes(sample, batching, mesh.dp), mesh.dp, sample)


def _limit_for_any_step(sample: Sample, runs: int) -> int:
    """A limit under which every step fits in so many microbatches of all replicas.

    Give each run the documents that end in its equal share of the step's tree. It then computes
    that share at most, and its first document whole.
    """
    bounds = sample.bounds
    shared_out = math.ceil(bounds.most_tokens / runs) + bounds.indivisible
    return max(1, min(shared_out, bounds.most_tokens))


def _limit_for_most_steps(mesh: Mesh, sample: Sample, unlimited: Batching) -> int:
    """The memory must hold what is indivisible anyway, so no limit below that is of use."""
    least = _indivisible(sample.bounds.indivisible, unlimited)
    is_last_resort = unlimited.microbatches >= _most_count(mesh, sample)  # where memory is short
    if is_last_resort and not unlimited.slices:
        return least
    layouts = sample.layouts(unlimited, mesh.dp)
    fullest = [int(each.tokens.max()) for each in layouts]
    if unlimited.whole_examples:  # a further cut lies between examples, which share little
        return max(least, math.ceil(fmean(fullest)))
    if unlimited.slices:  # a larger step loses nothing by having more microbatches
        return max(least, math.ceil(_HEADROOM * fmean(fullest)))
    return max(least, math.ceil(_HEADROOM * max(fullest)))


def _limited(config: Config, mesh: Mesh, unlimited: Batching, limit: int) -> Batching:
    """It depends on nothing but the count, the open trunks and the limit, so those pin it."""
    multiple = length_multiple(config, mesh, limit)
    return replace(
        unlimited,
        max_tokens=max(multiple, limit // multiple * multiple),
        count_multiple=_count_multiple(unlimited.microbatches, mesh),
        length_multiple=multiple,
    )


def _count_multiple(count: int, mesh: Mesh) -> int:
    """Interleaving stashes up to twice as much where the stages do not divide the count."""
    return 1 if count % mesh.pp else mesh.pp


def length_unit(mesh: Mesh) -> int:
    """The ranks of a stage must be able to divide every length."""
    return mesh.cp * (mesh.tp if mesh.sequence_parallel else 1)


def length_multiple(config: Config, mesh: Mesh, limit: int) -> int:
    coarsest = 1 << max(0, (limit // _LEAST_LENGTHS).bit_length() - 1)
    rounding = min(_LENGTH_MULTIPLES[config.hardware.device or "cpu"], coarsest)
    return math.lcm(rounding, length_unit(mesh))


def _unlimited(
    config: Config, model: ModelSpec, mesh: Mesh, sample: Sample, count: int, lends: bool
) -> Batching:
    costs = token_costs(model, config.data.seq_len)
    rule = Batching(
        count,
        share_prefixes=sample.shares,
        pair_cost=costs.pair,
        target_cost=costs.target,
        whole_examples=sample.whole_examples,
    )
    if not lends:
        return rule
    rule = replace(rule, slices=_may_slice(config), lockstep=mesh.ep > 1)
    trunks = config.schedule.open_trunks or _enough_trunks(config, mesh, sample, rule)
    return replace(rule, open_trunks=trunks)


def _enough_trunks(config: Config, mesh: Mesh, sample: Sample, rule: Batching) -> int:
    """Return the fewest that hold the longest document's slices, and leave little to repeat.

    Each one adds a microbatch to every stage's stash.
    """
    asked = config.train.micro_batch_tokens
    least = 0
    if rule.slices:
        share = _HEADROOM * _step_tokens(sample) / (rule.microbatches * mesh.dp)
        size = max(share, least_slice(config))
        if asked:
            size = min(size, _limited(config, mesh, rule, asked).max_tokens or asked)
        least = math.ceil(sample.bounds.longest_document / size) - 1
    options = sorted({min(max(1, least + more), MAX_OPEN_TRUNKS) for more in _SPARE_TRUNKS})
    negligible = _NEGLIGIBLE * _step_tokens(sample)

    def repeated(trunks: int) -> int:
        trial = replace(rule, max_tokens=asked, open_trunks=trunks)
        tree = sample.trees[0]
        return int(sample.layout(tree, trial, mesh.dp).tokens.sum()) - tree.distinct_tokens

    return next(
        trunks
        for trunks in options
        if repeated(trunks) <= negligible or repeated(trunks) <= repeated(options[-1]) + negligible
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
        document_tokens=fmean(int(layout.keys.sum()) for layout in layouts) / runs,
        longest=max(int(tree.nodes.max(initial=1)) for tree in sample.trees),
        past=fmean(int(layout.borrowed_tokens.sum()) for layout in layouts) / runs,
    )
    usual = min(layouts, key=lambda layout: abs(layout.count - count))
    return StepSizes(
        microbatches=count,
        typical=typical,
        document_tokens=sample.document_tokens,
        distinct_tokens=sample.distinct_tokens,
        computed_tokens=float(tokens),
        trained_tokens=fmean(int(layout.trained_tokens.sum()) for layout in layouts),
        prefix_tokens=0.0 if batching.open_trunks else sample.prefix_tokens,
        parents=tuple(usual.parents[0].tolist()) if batching.open_trunks else (),
        **sample.bounds._asdict(),
    )


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
