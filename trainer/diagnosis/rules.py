"""The things that can be wrong with a run: how each is recognized, and what it costs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from statistics import fmean, median
from typing import NamedTuple

import numpy as np

from trainer.config.schema import Config
from trainer.console.wording import memory, seconds
from trainer.diagnosis.advice import CLEARLY_SLOW, NEAR_LIMIT, UNEVEN, Advice, Adviser
from trainer.diagnosis.evidence import Evidence, steady_excess
from trainer.diagnosis.overrun import against_plan, most_grown
from trainer.diagnosis.sample import Sample, link
from trainer.diagnosis.uneven import imbalance
from trainer.planning.costs.documents import uneven_span_s
from trainer.planning.hardware import GIB, with_rates
from trainer.planning.steps.uneven import by_pass, mean_span_s

# Shares of the step, below which a run counts as healthy.
_LEAST_COST = 0.03
_LEAST_WAIT = 0.05  # for data, a link, long documents or busy experts
_LEAST_BUBBLE = 0.20  # 1F1B with four microbatches per stage stays under it
_LEAST_UNEVEN_EXAMPLES = 0.20  # no setting evens them out, so this is as little news as a bubble

_SLOW_LINK_FACTOR = 3
_SLOW_LINK_S = 0.002  # less than this is how long a busy host takes to wake a rank
_MOST_DEVICES_NAMED = 4
_BEYOND_COMPARISON = 100  # times the others' work, when they have next to none
_SIMULATED_STEPS = 8

BAD_CUTS = ", so the cuts are at fault"  # a finding leaves this out where no other cuts do better

_FAR_SLOWER = 1.5  # times the planned step
_LEAST_OVERRUN_S = 0.02  # a plan leaves out a few milliseconds of every step


class Symptom(NamedTuple):
    """A finding without its remedy, which takes longer to work out and is asked for later."""

    kind: str
    cause: str
    cost: float
    advise: Callable[[], Advice | None]  # None withdraws the symptom
    stage: int | None = None
    rank: int | None = None


def _some(names: Sequence[object]) -> str:
    distinct = [str(name) for name in dict.fromkeys(names)]
    return ", ".join(distinct[:_MOST_DEVICES_NAMED]) + ", …" * (len(distinct) > _MOST_DEVICES_NAMED)


@dataclass
class Rules:
    config: Config
    evidence: Evidence
    ideal_idle: float
    peak_bytes: Sequence[int]  # by rank
    critical_batch_size: float | None
    dealing_gain: float

    def __post_init__(self) -> None:
        self.plan, self.mesh = self.evidence.plan, self.evidence.mesh
        self.adviser = Adviser(self.config, self.evidence)
        self.usual_chunks_s = self.evidence.chunks_s(self.evidence.allowed)
        self.usual_s = self.evidence.span_s(self.usual_chunks_s)

    def symptoms(self) -> Iterator[Symptom]:
        timed = [*self._imbalanced_stage(), *self._slow_devices()]
        # A rank that wakes up late looks like a slow link.
        links = (*self._slow_link(), *self._slow_replica())
        timed += [each for each in links if self.evidence.core_wait.max() < each.cost / 2]
        counted = [*self._uneven_microbatches(), *self._uneven_experts()]
        yield from counted
        yield from self._data_starved()
        if self.evidence.crowded.any():
            yield self._crowding()
        else:
            yield from timed
            yield from self._slower_than_planned(sum(each.cost for each in timed + counted))
        yield from self._bubble()
        yield from self._memory_pressure()

    def _lost(self, factors: np.ndarray) -> float:
        """Return the share of the step that is lost if the stages are this much slower."""
        evidence = self.evidence
        span_s = evidence.span_s(evidence.chunks_s(evidence.allowed * factors))
        return (span_s - self.usual_s) / evidence.step_s

    def _imbalanced_stage(self) -> Iterator[Symptom]:
        evidence = self.evidence
        stage_s = np.maximum(evidence.stage_s * evidence.allowed, 1e-12)
        usual = np.median(stage_s, axis=0)
        stage = int(usual.argmax())
        if self.mesh.pp == 1:
            return
        beside_others = stage_s[:, stage] / np.median(np.delete(stage_s, stage, axis=1), axis=1)
        clearly = bool(steady_excess(beside_others, self._clearly_slow) > 1)
        if not clearly and steady_excess(stage_s[:, stage] / stage_s.mean(axis=1), UNEVEN) == 1:
            return
        cost = max(0.0, self.usual_s - evidence.even_span_s(evidence.allowed)) / evidence.step_s
        if not clearly and cost < _LEAST_COST:
            return
        if UNEVEN <= (more := np.median(beside_others) - 1) <= _BEYOND_COMPARISON:
            excess = f"{more:.0%} longer than the others"
        else:
            excess = f"{usual[stage] / usual.mean() - 1:.0%} longer than the average stage"
        cause = f"Stage {stage} works {excess}{self._reason_for_imbalance(stage, usual)}"
        if evidence.slowness.max() > 1:
            cause += " Unlike the summary's imbalance, this leaves out the slow devices."
        advise = partial(self.adviser.on_imbalance, stage, cost, clearly)
        yield Symptom("imbalanced_stage", cause, cost, advise, stage)

    @property
    def _clearly_slow(self) -> float:
        """A search may leave a stage somewhat busier on purpose, where that shortens the step."""
        foreseen = imbalance([stage.work_s for stage in self.plan.stages])
        return min(CLEARLY_SLOW + foreseen * self.adviser.remedies.searched, 2 * CLEARLY_SLOW)

    def _reason_for_imbalance(self, stage: int, usual: np.ndarray) -> str:
        evidence = self.evidence
        planned = evidence.planned_s * evidence.allowed
        if self.mesh.dp == 1 and not evidence.speed_known[stage]:
            return (
                ". With one replica, and no other stage running the same units, it cannot be told "
                "whether the cuts or the device are at fault."
            )
        if planned[stage] / planned.mean() - 1 < (usual[stage] / usual.mean() - 1) / 2:
            return f", more than its units' costs predict, on {_some(evidence.stage_hosts(stage))}."
        if self.mesh.dp > 1 and evidence.fastest_s[stage] * evidence.rated[stage] > usual.mean():
            return f", on all {self.mesh.dp} replicas{BAD_CUTS}."
        return f", as its units' costs predict{BAD_CUTS}."

    def _slow_devices(self) -> Iterator[Symptom]:
        evidence = self.evidence
        for stage in np.argsort(-evidence.slowness, kind="stable")[:_MOST_DEVICES_NAMED].tolist():
            factor = evidence.slowness[stage]
            ranks = self.mesh.stage_ranks(stage)
            if factor == 1:
                return
            own = np.arange(self.mesh.pp) == stage
            relief = evidence.allowed / evidence.rated
            cost = self._lost(np.where(own, factor / relief, 1.0))
            if relief[stage] > 1:  # the other stages do the work that it was spared
                healthy = np.where(own, evidence.rated, evidence.allowed)
                with_it_s, without_s = map(evidence.even_span_s, (evidence.allowed, healthy))
                cost += (with_it_s - without_s) / evidence.step_s
            rank = ranks[int(evidence.slow[stage].argmax())]
            whole = evidence.whole_stage[stage] > 1
            than = "its units' costs predict" if whole else "the other ranks of that stage"
            cause = (
                f"Rank {rank} (stage {stage}, host {evidence.hosts[rank]}) works {factor - 1:.0%} "
                f"longer than {than}, so the device is at fault."
            )
            if more := int((evidence.slow[stage] > 1).sum()) - 1:
                cause += f" The same goes for {more} more of that stage's ranks."
            busy_s = np.median(evidence.stage_s, axis=0) * evidence.rated * evidence.slowness
            clearly = busy_s.argmax() == stage and imbalance(busy_s.tolist()) >= CLEARLY_SLOW
            if clearly or cost >= _LEAST_COST:
                advise = partial(self.adviser.on_slow_device, relief[stage] > 1 + UNEVEN)
                yield Symptom("slow_device", cause, cost, advise, stage, rank)

    @cached_property
    def _documents_cost(self) -> float:
        """Simulate the latest steps with their microbatches' costs, and with even ones."""
        evidence = self.evidence
        if not evidence.samples[-1].microbatch_costs.size:
            return 0.0
        steps = evidence.samples[-_SIMULATED_STEPS:]
        stretch = self._examples_stretch(steps) if self.plan.steps else self._rows_stretch(steps)
        measured_s = float(np.median(evidence.replica_spans_s.max(axis=1)))
        return max(0.0, 1 - 1 / stretch) * measured_s / evidence.step_s

    def _rows_stretch(self, steps: Sequence[Sample]) -> float:
        span_s = partial(uneven_span_s, self.evidence.graph, self.plan)
        spans_s = []
        for costs in (step.microbatch_costs for step in steps):
            suspects = {costs.sum(axis=1).argmax(), costs.max(axis=1).argmax()}
            spans_s.append(max(span_s(costs[replica].tolist()) for replica in suspects))
        return fmean(spans_s) / span_s([1.0] * self.plan.layout.schedule.microbatches)

    def _examples_stretch(self, steps: Sequence[Sample]) -> float:
        """All three passes follow a microbatch's size. The median forgives a very long document."""
        times_s = np.array(self.plan.chunk_costs)
        span_s = partial(
            mean_span_s, self.evidence.graph, times_s, times_s[..., None], self.plan.transfer_s
        )
        costs = (by_pass(step.microbatch_costs[None], step.parents) for step in steps)
        return median(span_s([own]) / span_s([np.ones_like(own)]) for own in costs)

    def _uneven_microbatches(self) -> Iterator[Symptom]:
        least = _LEAST_UNEVEN_EXAMPLES if self.plan.steps else _LEAST_WAIT
        if (cost := self._documents_cost) >= least:
            excess = np.median([each.microbatch_costs.max() for each in self.evidence.samples]) - 1
            cause = (
                f"The costliest microbatch of a step takes {excess:.0%} longer than the mean one, "
                "because its documents are longer."
            )
            advise = partial(self.adviser.on_documents, self.dealing_gain)
            yield Symptom("uneven_microbatches", cause, cost, advise)

    def _uneven_experts(self) -> Iterator[Symptom]:
        evidence = self.evidence
        excess = np.median([sample.expert_imbalance for sample in evidence.samples], axis=0)
        if self.mesh.ep == 1 or not excess.any():
            return
        # Every rank of a group waits for the busiest one, in each layer.
        late_s = excess * evidence.times_s("experts_s").mean(axis=1)
        whole_s = evidence.times_s("busy_s").mean(axis=1) * evidence.with_exchanges
        if (cost := self._lost(1 + late_s / np.maximum(whole_s, 1e-12))) >= _LEAST_WAIT:
            stage = int(late_s.argmax())
            cause = (
                f"In stage {stage}, the rank with the busiest experts gets {excess[stage]:.0%} "
                "more tokens than the mean, and the others wait for it."
            )
            note = (
                f"A smaller mesh.ep than {self.mesh.ep} evens the ranks out, and a larger "
                "model.router_loss teaches the router to, where the model has that loss."
            )
            yield Symptom("uneven_experts", cause, cost, partial(Advice, None, note), stage)

    def _crowding(self) -> Symptom:
        evidence = self.evidence
        ranks = np.flatnonzero(evidence.crowded).tolist()
        wait_s = float(evidence.core_wait.max()) * evidence.step_s
        who = f"Ranks {_some(ranks)} wait" if len(ranks) > 1 else f"Rank {ranks[0]} waits"
        cause = (
            f"{who} for a core on "
            f"{_some([evidence.hosts[rank] for rank in ranks])}, for up to {seconds(wait_s)} of "
            "each step, so no stage, device or link is blamed."
        )
        if evidence.step_s > (1 + UNEVEN) * self.plan.predicted.step_s:
            cause = f"{against_plan(evidence)} {cause}"
        cost = wait_s / evidence.step_s
        return Symptom("slower_than_planned", cause, cost, self.adviser.on_crowding)

    def _slower_than_planned(self, explained: float) -> Iterator[Symptom]:
        """`explained` is the share of the step that other findings account for, except data's."""
        evidence = self.evidence
        planned_s = self.plan.predicted.step_s
        steps_s = [each.step_s - each.ranks["data_s"].max() for each in evidence.samples]
        rest_s = float(np.median(steps_s)) - explained * evidence.step_s
        if rest_s >= max(_FAR_SLOWER * planned_s, planned_s + _LEAST_OVERRUN_S):
            part = most_grown(evidence)
            cause = (
                f"{against_plan(evidence)} What grew most is {part.name}, from "
                f"{seconds(part.planned_s)} to {seconds(part.measured_s)}."
            )
            cost = (rest_s - planned_s) / evidence.step_s
            yield Symptom("slower_than_planned", cause, cost, partial(Advice, None, part.advice))

    def _bubble(self) -> Iterator[Symptom]:
        schedule = self.plan.layout.schedule
        if self.plan.layout.global_batch_size != self.config.train.global_batch_size:
            return  # a ramp keeps the batch small on purpose
        work_s = self.usual_chunks_s.sum() * schedule.microbatches / self.mesh.pp
        idle_s = min(work_s * self.ideal_idle / (1 - self.ideal_idle), self.usual_s - work_s)
        if (cost := idle_s / self.evidence.step_s) > _LEAST_BUBBLE:
            count = f"schedule.microbatches={schedule.microbatches}"
            if self.plan.steps:
                count = f"A typical step's number of microbatches, {schedule.microbatches},"
            elif self.plan.layout.slices:
                count = f"A step's number of slices, {schedule.microbatches},"
            cause = f"{count} is too few to keep {self.mesh.pp} stages busy under {schedule.name}."
            advise = partial(self.adviser.on_bubble, self.ideal_idle, self.critical_batch_size)
            yield Symptom("bubble", cause, cost, advise)

    def _slow_link(self) -> Iterator[Symptom]:
        delays = self.evidence.delays_s
        links = [link(*pair) for pair in pairwise(self.evidence.placement)]
        planned = dict(zip(links, self.plan.transfer_s, strict=True))
        slow = {
            pair: delay
            for pair, delay in delays.items()
            if delay >= max(_SLOW_LINK_FACTOR * planned[pair], planned[pair] + _SLOW_LINK_S)
        }
        if not slow:
            return
        span_s = self.evidence.span_s(self.usual_chunks_s, [slow.get(k, planned[k]) for k in links])
        if (cost := (span_s - self.usual_s) / self.evidence.step_s) < _LEAST_WAIT:
            return
        worst = max(slow, key=slow.__getitem__)
        a, b = (f"stage {s} (host {self.evidence.hosts[self.mesh.rank(s)]})" for s in worst)
        cause = (
            f"A transfer between {a} and {b} takes {seconds(slow[worst])}, where the plan expects "
            f"{seconds(planned[worst])}, so the link is at fault."
        )
        if len(slow) > 1:
            cause += f" The same goes for {len(slow) - 1} more of the {len(delays)} links."
        advise = partial(self.adviser.on_slow_link, slow)
        yield Symptom("slow_link", cause, cost, advise, worst[0])

    def _slow_replica(self) -> Iterator[Symptom]:
        """Only the first replica's transfers are timed. In another, a slow link shows as a span
        that is longer than its work accounts for."""
        evidence = self.evidence
        spans = self.evidence.replica_spans_s
        replica = int(np.median(spans, axis=0).argmax())
        if not replica:
            return
        own, first = (evidence.span_s(evidence.replica_chunks_s(n)) for n in (replica, 0))
        lost = (spans[:, replica] - own - (spans[:, 0] - first)) / evidence.step_s
        lost -= 2 * self._documents_cost  # one replica's gain is the other's loss
        if cost := float(steady_excess(1 + lost, _LEAST_WAIT)) - 1:
            ranks = [self.mesh.rank(stage, replica) for stage in range(self.mesh.pp)]
            hosts = list(dict.fromkeys(evidence.hosts[rank] for rank in ranks))
            if len(hosts) > 1:
                cause = (
                    f"Replica {replica} waits longer for its transfers than replica 0, so a link "
                    f"between its hosts ({', '.join(hosts)}) is at fault."
                )
                advice = Advice(None, "Check the network between them.")
                yield Symptom("slow_link", cause, cost, lambda: advice, rank=ranks[0])

    def _data_starved(self) -> Iterator[Symptom]:
        data_s = np.stack([sample.ranks["data_s"] for sample in self.evidence.samples])
        # Storage stalls in bursts, which a median would miss. One stall alone is forgiven.
        steps = np.argsort(data_s.max(axis=1))[:-1]
        wait_s = data_s[steps].max(axis=1).mean()
        cost = wait_s / np.mean([self.evidence.samples[n].step_s for n in steps])
        if cost >= _LEAST_WAIT:
            rank = int(data_s[steps].sum(axis=0).argmax())
            cause = (
                f"Each step waits {seconds(wait_s)} for its data, longest on rank {rank} "
                f"(host {self.evidence.hosts[rank]})."
            )
            advice = Advice(None, "Put data.path and STAGEWISE_CACHE on a faster or local disk.")
            stage = self.mesh.place(rank).stage
            yield Symptom("data_starved", cause, cost, lambda: advice, stage, rank)

    def _memory_pressure(self) -> Iterator[Symptom]:
        asked = self.config.memory
        stages = range(self.mesh.pp)
        limits_gib = [stage.budget_gib for stage in self.plan.stages]
        # Without a budget of the user's, a GPU's limit is its whole memory.
        if is_device := self.config.hardware.device == "cuda" and not asked.budget_gib:
            known = (with_rates(self.config, self.mesh, stage).memory_gib for stage in stages)
            limits_gib = [
                max(gib or 0.0, least) for gib, least in zip(known, limits_gib, strict=True)
            ]
        shares = np.array(self.peak_bytes) / GIB / np.repeat(limits_gib, self.mesh.stage_size)
        rank = int(shares.argmax())
        share = float(shares[rank])
        stage = self.mesh.place(rank).stage
        limit_gib = limits_gib[stage]
        # The planner recomputes as little as it can, and so fills a budget on purpose.
        if share < NEAR_LIMIT or (asked.kind == "auto" and share <= 1 and not is_device):
            return

        cause = (
            f"Rank {rank} (stage {stage}, host {self.evidence.hosts[rank]}) peaks at "
            f"{memory(share * limit_gib)}, {share:.0%} of its {memory(limit_gib)}."
        )
        advise = partial(self.adviser.on_memory, share)
        yield Symptom("memory_pressure", cause, 0.0, advise, stage, rank)
