"""The six things that can be wrong with a run: how each is recognized, and what it costs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from trainer.config.schema import Config
from trainer.console.wording import memory, seconds
from trainer.diagnosis.advice import NEAR_LIMIT, UNEVEN, Advice, Adviser
from trainer.diagnosis.evidence import Evidence, link, steady_excess
from trainer.planning.hardware import GIB
from trainer.schedule.actions import ChunkCost
from trainer.schedule.graph import Graph

# Shares of the step, below which a run counts as healthy.
_LEAST_COST = 0.03
_LEAST_WAIT = 0.05  # for data or a link
_LEAST_BUBBLE = 0.20  # 1F1B with four microbatches per stage stays under it

_SLOW_LINK_FACTOR = 3
_SLOW_LINK_S = 0.002  # less than this is how long a busy host takes to wake a rank
_MOST_DEVICES_NAMED = 4


class Symptom(NamedTuple):
    """A finding without its remedy, which takes longer to work out and is asked for later."""

    kind: str
    cause: str
    cost: float
    advise: Callable[[], Advice | None]  # None withdraws the symptom
    stage: int | None = None
    rank: int | None = None


@dataclass
class Rules:
    config: Config
    evidence: Evidence
    graph: Graph
    ideal_idle: float
    peak_bytes: Sequence[int]  # by rank
    critical_batch_size: float | None

    def __post_init__(self) -> None:
        self.plan, self.mesh = self.evidence.plan, self.evidence.mesh
        self.adviser = Adviser(self.config, self.evidence)
        self.healthy_s = self._span_s(self.evidence.chunks_s())

    def symptoms(self) -> Iterator[Symptom]:
        yield from self._imbalanced_stage()
        yield from self._slow_devices()
        yield from self._bubble()
        yield from self._slow_link()
        yield from self._slow_replica()
        yield from self._data_starved()
        yield from self._memory_pressure()

    def _span_s(self, chunks_s: np.ndarray, transfer_s: Sequence[float] = ()) -> float:
        costs = [ChunkCost(*times) for times in chunks_s.tolist()]
        return self.graph.span_s(costs, transfer_s or self.plan.transfer_s)

    def _imbalanced_stage(self) -> Iterator[Symptom]:
        stage_s = self.evidence.stage_s
        usual = np.maximum(np.median(stage_s, axis=0), 1e-12)
        stage = int(usual.argmax())
        if steady_excess(stage_s[:, stage] / stage_s.mean(axis=1), UNEVEN) == 1:
            return
        even = self.evidence.chunks_s(usual.mean() / usual)
        even_s = min(map(self._span_s, (even, np.broadcast_to(even.mean(axis=0), even.shape))))
        if (cost := (self.healthy_s - even_s) / self.evidence.step_s) < _LEAST_COST:
            return
        others = float(np.median(np.delete(usual, stage)))
        if usual[stage] > 10 * others or usual[stage] < (1 + UNEVEN) * others:
            excess = f"{usual[stage] / usual.mean() - 1:.0%} longer than the average stage"
        else:
            excess = f"{usual[stage] / others - 1:.0%} longer than the others"
        planned = np.array([max(s.work_s, 1e-12) for s in self.plan.stages])
        if self.mesh.dp == 1 and not self.evidence.speed_known[stage]:
            reason = (
                ". With one replica, and no other stage running the same units, it cannot be told "
                "whether the cuts or the device are at fault."
            )
        elif planned[stage] / planned.mean() - 1 < (usual[stage] / usual.mean() - 1) / 2:
            hosts = self.evidence.stage_hosts(stage)
            named = ", ".join(hosts[:_MOST_DEVICES_NAMED]) + ", …" * (
                len(hosts) > _MOST_DEVICES_NAMED
            )
            reason = f", more than its units' costs predict, on {named}."
        elif self.mesh.dp > 1 and self.evidence.fastest_s[stage] > usual.mean():
            reason = f", on all {self.mesh.dp} replicas, so the cuts are at fault."
        else:
            reason = ", as its units' costs predict, so the cuts are at fault."

        cause = f"Stage {stage} works {excess}{reason}"
        if self.evidence.whole_stage.max() > 1:
            cause += " The figure allows for the devices' different speeds."
        advise = partial(self.adviser.on_imbalance, stage, cost, planned)
        yield Symptom("imbalanced_stage", cause, cost, advise, stage)

    def _slow_devices(self) -> Iterator[Symptom]:
        evidence = self.evidence
        for stage in np.argsort(-evidence.slowness, kind="stable")[:_MOST_DEVICES_NAMED].tolist():
            factor, ranks = evidence.slowness[stage], self.mesh.stage_ranks(stage)
            if factor == 1:
                return
            alone = np.where(np.arange(self.mesh.pp) == stage, factor, 1.0)
            cost = (self._span_s(evidence.chunks_s(alone)) - self.healthy_s) / evidence.step_s
            rank = ranks[int(evidence.slow[stage].argmax())]
            whole = evidence.whole_stage[stage] > 1
            than = "its units' costs predict" if whole else "the other ranks of that stage"
            cause = (
                f"Rank {rank} (stage {stage}, host {evidence.hosts[rank]}) works {factor - 1:.0%} "
                f"longer than {than}, so the device is at fault."
            )
            if more := int((evidence.slow[stage] > 1).sum()) - 1:
                cause += f" The same goes for {more} more of that stage's ranks."
            if cost >= _LEAST_COST:
                yield Symptom("slow_device", cause, cost, self.adviser.on_slow_device, stage, rank)

    def _bubble(self) -> Iterator[Symptom]:
        schedule = self.graph.schedule
        if self.plan.layout.global_batch_size != self.config.train.global_batch_size:
            return  # a ramp keeps the batch small on purpose
        work_s = self.evidence.chunks_s().sum() * schedule.microbatches / self.mesh.pp
        idle_s = min(work_s * self.ideal_idle / (1 - self.ideal_idle), self.healthy_s - work_s)
        if (cost := idle_s / self.evidence.step_s) > _LEAST_BUBBLE:
            cause = (
                f"schedule.microbatches={schedule.microbatches} is too few to keep {self.mesh.pp} "
                f"stages busy under {schedule.name}."
            )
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
        span_s = self._span_s(self.evidence.chunks_s(), [slow.get(k, planned[k]) for k in links])
        if (cost := (span_s - self.healthy_s) / self.evidence.step_s) < _LEAST_WAIT:
            return
        worst = max(slow, key=slow.__getitem__)
        a, b = (f"stage {s} (host {self.evidence.hosts[self.mesh.rank(s)]})" for s in worst)
        cause = (
            f"A transfer between {a} and {b} takes {seconds(slow[worst])}, where the plan expects "
            f"{seconds(planned[worst])}, so the link is at fault."
        )
        if len(slow) > 1:
            cause += f" The same goes for {len(slow) - 1} more of the {len(delays)} links."
        advise = partial(self.adviser.on_slow_link, slow, self._span_s)
        yield Symptom("slow_link", cause, cost, advise, worst[0])

    def _slow_replica(self) -> Iterator[Symptom]:
        """Only the first replica's transfers are timed. In another, a slow link shows as a span
        that is longer than its work accounts for."""
        evidence, spans = self.evidence, self.evidence.replica_spans_s
        replica = int(np.median(spans, axis=0).argmax())
        if not replica:
            return
        own, first = (self._span_s(evidence.replica_chunks_s(n)) for n in (replica, 0))
        lost = (spans[:, replica] - own - (spans[:, 0] - first)) / evidence.step_s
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
        data_s = np.stack([sample.data_s for sample in self.evidence.samples])
        # Storage stalls in bursts, which a median would miss. One stall alone is forgiven.
        steps = np.argsort(data_s.max(axis=1))[:-1]
        wait_s = data_s[steps].max(axis=1).mean()
        cost = wait_s / np.mean([self.evidence.samples[n].step_s.max() for n in steps])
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
        asked, hardware = self.config.memory, self.config.hardware
        device_gib = hardware.memory_gib if hardware.device == "cuda" else None
        limit_gib = asked.budget_gib or device_gib or self.plan.budget_gib
        rank = int(np.argmax(self.peak_bytes))
        share, stage = self.peak_bytes[rank] / GIB / limit_gib, self.mesh.place(rank).stage
        # The planner recomputes as little as it can, and so fills a budget on purpose.
        if share < NEAR_LIMIT or (asked.kind == "auto" and share <= 1 and limit_gib != device_gib):
            return

        cause = (
            f"Rank {rank} (stage {stage}, host {self.evidence.hosts[rank]}) peaks at "
            f"{memory(share * limit_gib)}, {share:.0%} of its {memory(limit_gib)}."
        )
        advise = partial(self.adviser.on_memory, share)
        yield Symptom("memory_pressure", cause, 0.0, advise, stage, rank)
