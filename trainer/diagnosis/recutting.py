"""Decides when a running job is worth cutting again, and measures what each re-cut won."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import median
from typing import NamedTuple

import numpy as np

from trainer.config.schema import Config
from trainer.diagnosis.evidence import Evidence
from trainer.diagnosis.findings import Diagnosis
from trainer.diagnosis.remedies import Change, Remedies
from trainer.errors import InputError
from trainer.models.units import ModelSpec
from trainer.planning.bill import with_bill
from trainer.planning.hardware import GIB
from trainer.planning.plan import Plan
from trainer.planning.planner import with_batch
from trainer.runs.recuts import Recut
from trainer.schedule.records import StepRecord

_WINDOW_STEPS = 5
_LEAST_GAIN = 0.05
_PATIENCE = 3  # the steps in a row after which a gain must still be there
_SOON = 8  # a re-cut within so many times the patience of the one before doubles the patience
_DELIVERED = 1 / 3  # and so does one that won less than this share of its promise
_SAME_PACE = 0.04  # cuts are not searched again until a stage's share has moved by this much
# The cost of a move, until one has been timed.
_BUILD_S = 0.2
_COMPILE_S = 60.0
_MOVED_BYTES_PER_S = 5e8


class Proposal(NamedTuple):
    plan: Plan  # for the full global batch
    gain: float


def patience(recuts: Sequence[Recut]) -> int:
    """Return for how many steps a gain must hold, given how the earlier re-cuts went."""
    steps = _PATIENCE
    for before, recut in pairwise([None, *recuts]):
        assert recut
        soon = before is not None and recut.step - before.step < _SOON * steps
        gain = recut.measured_gain
        failed = gain is not None and gain < _DELIVERED * recut.promised_gain
        steps = 2 * steps if soon or failed else _PATIENCE
    return steps


class RecutPolicy:
    """`plan` is for the full global batch, and `recuts` are those of earlier starts."""

    def __init__(
        self, config: Config, model: ModelSpec, plan: Plan, recuts: Sequence[Recut] = ()
    ) -> None:
        self._config = config
        self._model = model
        self._plan = plan
        self.recuts = list(recuts)
        self.reschedule(plan)

    def reschedule(self, present: Plan) -> None:
        """Judge the next steps by this plan, and apart from earlier steps."""
        self._diagnosis = Diagnosis(self._config, self._model, present, _WINDOW_STEPS)
        self._held = 0
        self._searched: np.ndarray | None = None  # the stages' shares when no cuts would pay
        self._before_s: float | None = None  # the step before a re-cut that is being measured
        self._after_s: list[float] = []

    def observe(self, record: StepRecord) -> None:
        self._diagnosis.observe(record)
        if self._before_s:
            self._after_s.append(self._diagnosis.sample(record).step_s)
            if len(self._after_s) > _WINDOW_STEPS:
                self.end_measuring()

    def end_measuring(self) -> None:
        """Give the latest re-cut its measured gain, from the steps that it has had so far."""
        if self._before_s and (warm_s := self._after_s[1:]):
            gain = round(1 - median(warm_s) / self._before_s, 4)
            self.recuts[-1] = replace(self.recuts[-1], measured_gain=gain)
        self._before_s = None

    def propose(self, steps_left: float) -> Proposal | None:
        """Call this once after each step. `steps_left` counts steps of the present batch size."""
        if not (evidence := self._diagnosis.evidence()):
            return None
        least = max(_LEAST_GAIN, self._move_s(evidence) / evidence.step_s / max(steps_left, 1e-9))
        self._held = self._held + 1 if self._most_gain(evidence) >= least else 0
        if self._held < patience(self.recuts) or self._before_s:
            return None
        work_s = np.median(evidence.stage_s, axis=0) * evidence.rated * evidence.slowness
        shares = work_s / work_s.sum()
        if self._searched is not None and np.allclose(shares, self._searched, _SAME_PACE, 0):
            return None
        self._searched = shares
        self._held = 0
        remedy = Remedies(self._config, evidence).attempt(Change(recut=True))
        if not remedy or remedy.gain < least or remedy.plan.cuts == self._plan.cuts:
            return None
        try:
            plan = self._for_full_batch(remedy.plan)
        except InputError:  # a host would not hold its stages' offloaded optimizer
            return None
        return Proposal(plan, round(remedy.gain, 4)) if plan.fits else None

    def recut(self, step: int, proposal: Proposal) -> Recut:
        """Describe the re-cut that would follow `step`."""
        return Recut(step + 1, self._plan.cuts, proposal.plan.cuts, proposal.gain)

    def moved(self, recut: Recut, plan: Plan, present: Plan) -> None:
        evidence = self._diagnosis.evidence()
        self.reschedule(present)
        self._plan = plan
        self._before_s = evidence.step_s if evidence else None
        self.recuts.append(recut)

    def _most_gain(self, evidence: Evidence) -> float:
        """Return what perfectly even stages would win. Unlike a search, this is quick."""
        if evidence.mesh.pp == 1 or evidence.crowded.all():
            return 0.0
        slowness = evidence.rated * evidence.slowness
        span_s = evidence.span_s(evidence.chunks_s(slowness))
        return (span_s - evidence.even_span_s(slowness)) / evidence.step_s

    def _move_s(self, evidence: Evidence) -> float:
        """Estimate the stall. The step after a move also warms up again."""
        state_gib = max(stage.weights_gib + stage.optimizer_gib for stage in self._plan.stages)
        stall_s = _BUILD_S + state_gib * GIB / _MOVED_BYTES_PER_S
        if self.recuts and self.recuts[-1].stall_s:
            stall_s = self.recuts[-1].stall_s
        return stall_s + _COMPILE_S * self._plan.layout.compiled + evidence.step_s / 2

    def _for_full_batch(self, found: Plan) -> Plan:
        """The first plan's unit costs are kept, so that a device's slowness never becomes the
        standard against which it is judged later."""
        config = self._config
        model = self._model
        old = self._plan
        plan = with_batch(config, model, found, old.layout.global_batch_size)
        plan = replace(plan, unit_costs=old.unit_costs, costs=old.costs)
        return with_bill(config, model, plan)
