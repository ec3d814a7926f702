"""What to do about each symptom: which changes are tried, and which of them is offered."""

import math
from itertools import pairwise
from statistics import median_low
from typing import NamedTuple

import numpy as np

from trainer.config.schema import Config
from trainer.diagnosis.evidence import Evidence, steady_excess
from trainer.diagnosis.links import described_links
from trainer.diagnosis.remedies import Change, Remedies, Remedy
from trainer.diagnosis.sample import StagePair, link
from trainer.planning.plan import Plan
from trainer.schedule.graph import Graph

LEAST_GAIN = 0.02
UNEVEN = 0.05  # the busiest stage over the mean
CLEARLY_SLOW = 0.095  # the busiest stage over the others, which is always reported from 10% on
NEAR_LIMIT = 0.95  # of a rank's memory
_LEAST_INCURABLE = 0.10  # an imbalance that costs this share is reported even without a remedy
FREE_A_CORE = "Start fewer ranks on each host, or stop the other work there."


class Advice(NamedTuple):
    remedy: Remedy | None
    note: str = ""


def _best(*remedies: Remedy | None) -> Remedy | None:
    useful = [remedy for remedy in remedies if remedy and remedy.gain >= LEAST_GAIN]
    return max(useful, key=lambda remedy: remedy.gain, default=None)


def _is_sliced(plan: Plan) -> bool:
    layout = plan.layout
    return bool(layout.slices or (layout.batching and layout.batching.slices))


def _fullness(plan: Plan) -> float:
    return max(stage.memory_gib / stage.budget_gib for stage in plan.stages)


class Adviser:
    def __init__(self, config: Config, evidence: Evidence) -> None:
        self.config = config
        self.evidence = evidence
        self.plan = evidence.plan
        self.remedies = Remedies(config, evidence)

    def on_imbalance(self, stage: int, cost: float, clearly: bool) -> Advice | None:
        stage_s = self.evidence.stage_s * self.evidence.allowed
        planned = np.array([max(s.work_s, 1e-12) for s in self.plan.stages])
        # Searched cuts can be improved only if the stage is slower than the search assumed.
        shares = stage_s[:, stage] / stage_s.sum(axis=1)
        excess = steady_excess(shares * planned.sum() / planned[stage], UNEVEN)
        if not self.remedies.searched or excess > 1:
            remedy = _best(self.remedies.attempt(Change(recut=True)))
            if remedy:
                return Advice(remedy)
        note = "No cut helps, since no other cuts that fit do better. Try fewer stages."
        return Advice(None, note) if clearly or cost >= _LEAST_INCURABLE else None

    def on_slow_device(self, relieved: bool) -> Advice:
        if remedy := _best(self.remedies.attempt(Change(recut=True))):
            return Advice(remedy, "Replace the device, or give its stage less work.")
        if relieved:
            return Advice(None, "The cuts already give its stage less work. Replace the device.")
        return Advice(None, "No cut helps, so replace the device.")

    def on_crowding(self) -> Advice:
        if self.evidence.crowded.all():
            return Advice(None, FREE_A_CORE)
        return Advice(_best(self.remedies.attempt(Change(recut=True))), FREE_A_CORE)

    def on_documents(self, dealing_gain: float) -> Advice:
        if self.plan.steps:
            if self.evidence.model.can_lend and not _is_sliced(self.plan):
                keys = "schedule.microbatches, train.micro_batch_size or schedule.open_trunks"
                return Advice(None, f"Slices can even them out, unless {keys} is given.")
            return Advice(
                None,
                "A larger train.global_batch_size or a shorter data.max_len would even them out.",
            )
        if remedy := _best(Remedy(self.plan, ("schedule.balance=true",), dealing_gain)):
            return Advice(remedy)
        return Advice(
            None, "Dealing cannot even them out further. More sequences in a microbatch would."
        )

    def on_bubble(self, ideal_idle: float, critical: float | None) -> Advice:
        layout = self.plan.layout
        attempt = self.remedies.attempt
        # Idle time stays the same as microbatches are added. This many make it a sixth of the span.
        times = 2 ** max(1, math.ceil(math.log2(5 * ideal_idle / (1 - ideal_idle))))
        whole = [n for n in self.remedies.splits if n <= times]
        sliced = [n for n in self.remedies.slicing_splits if n <= 2 * times]
        parts = {1, whole[-1], *sliced[-2:]}
        same_batch = _best(*(attempt(Change(schedule="auto", split=n)) for n in sorted(parts)))
        batch = layout.global_batch_size * times
        if critical and batch > critical:
            return Advice(
                same_batch,
                f"More microbatches would take the batch to {batch} sequences, past the critical "
                f"batch size of {critical:.0f}{'.' if same_batch else ': try fewer stages.'}",
            )
        larger = _best(attempt(Change(growth=times)))
        if larger and not (same_batch and same_batch.gain >= 0.75 * larger.gain):
            if same_batch and _is_sliced(same_batch.plan):
                more = f"{larger.gain:.0%} per sequence"
                return Advice(
                    same_batch, f"A batch of {batch} sequences would instead save {more}."
                )
            note = f"More microbatches make the batch {batch} sequences; the gain is per sequence."
            return Advice(larger, note)
        return Advice(
            same_batch, "" if same_batch else "No other schedule helps: try fewer stages."
        )

    def on_slow_link(self, slow: dict[StagePair, float]) -> Advice:
        note = "Check the network between the two."
        if links := described_links(self.config, self.evidence, slow):
            remedy = self.remedies.attempt(Change(schedule="auto", links=links))
            if not remedy:
                return Advice(None, note)
            return self._over_links(remedy, remedy.plan.predicted.span_s, note)
        latency_ms = float(f"{max(slow.values()) * 1e3:.2g}")
        remedy = self.remedies.attempt(Change(schedule="auto", latency_ms=latency_ms))
        if not remedy:
            return Advice(None, note)
        # That is one latency for all links, so the new layout is timed here, link by link.
        schedule = remedy.plan.layout.schedule
        new_s = Graph(schedule).span_s(remedy.plan.chunk_costs, self._delays_s(remedy.plan))
        return self._over_links(remedy, new_s, note)

    def _delays_s(self, plan: Plan) -> list[float]:
        """The measured delay at each of a plan's chunk boundaries."""
        delays = self.evidence.delays_s
        usual = median_low(delays.values())
        return [delays.get(link(*pair), usual) for pair in pairwise(plan.layout.schedule.placement)]

    def _over_links(self, remedy: Remedy, new_s: float, note: str) -> Advice:
        """`new_s` is the remedy's span on the links as they are."""
        slowness = self.evidence.rated * self.evidence.slowness
        old_s = self.evidence.span_s(self.evidence.chunks_s(slowness), self._delays_s(self.plan))
        return Advice(_best(remedy._replace(gain=(old_s - new_s) / self.evidence.step_s)), note)

    def on_memory(self, share: float) -> Advice:
        """`share` is how much of its limit the fullest rank takes."""
        now = _fullness(self.plan)
        changes = [
            Change(memory="selective"),
            Change(memory="recompute"),
            Change(schedule="1f1b"),
        ]
        splits = self.remedies.splits[1:]
        splits = splits[:1] + splits[-1:] + self.remedies.slicing_splits[:2][-1:]
        changes += [Change(split=k, memory=mode) for k in splits for mode in (None, "recompute")]
        roomy = [
            remedy
            for remedy in map(self.remedies.attempt, changes)
            if remedy and share * _fullness(remedy.plan) / now < NEAR_LIMIT
        ]
        best = max(roomy, key=lambda remedy: remedy.gain, default=None)
        key = "data.max_len" if self.plan.steps else "data.seq_len"
        return Advice(best, "" if best else f"Try a larger mesh, or a shorter {key}.")
