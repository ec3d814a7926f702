"""What slows a run, what that costs, and which overrides fix it."""

import math
import shlex
from collections import deque
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from trainer.config.schema import Config
from trainer.diagnosis.advice import LEAST_GAIN, Advice
from trainer.diagnosis.dead_experts import ExpertLoads
from trainer.diagnosis.evidence import Evidence
from trainer.diagnosis.loads import Loads
from trainer.diagnosis.rules import BAD_CUTS, Rules, Symptom
from trainer.diagnosis.sample import Sample
from trainer.models.units import ModelSpec
from trainer.planning.plan import Plan
from trainer.runs.files import Json
from trainer.schedule.graph import Graph
from trainer.schedule.records import StepRecord
from trainer.schedule.simulator import ideal_idle_fraction

_FEWEST_STEPS = 3  # after the first, which warms up
_WINDOW_STEPS = (16, 200)  # as many as hold _WINDOW_CHUNKS, between these
_WINDOW_CHUNKS = 200_000
_SAME_COST = 0.2  # a remedy is planned again once the cost has moved by this share


@dataclass(frozen=True)
class Finding:
    kind: str
    stage: int | None
    rank: int | None
    message: str  # cause, cost and remedy, ending with the overrides
    cost: float  # its share of the step
    overrides: list[str]
    gain: float  # the share of the step that the overrides save in simulation

    def to_json(self) -> Json:
        """The finding as summary.json holds it."""
        return asdict(self)


class _Advised(NamedTuple):
    cost: float
    critical_batch_size: float
    advice: Advice | None


class Diagnosis:
    """Keeps the recent steps of a run, and judges them when asked."""

    def __init__(self, config: Config, model: ModelSpec, plan: Plan, steps: int = 0) -> None:
        """`steps` is how many are kept. By default that depends on the size of the mesh."""
        self._config = config
        self._model = model
        self._plan = plan
        self._loads = Loads(config, model, plan)
        layout = plan.layout
        window = _WINDOW_CHUNKS // (layout.mesh.size * layout.schedule.chunks)
        self._samples: deque[Sample] = deque(maxlen=steps or int(np.clip(window, *_WINDOW_STEPS)))
        self._experts = ExpertLoads(config, model, layout.mesh)
        self._hosts: list[str] = []
        self._peak_bytes = [0] * layout.mesh.size
        self._critical_batch_size: float | None = None
        self._dealing_gain = 0.0
        self._evidence: Evidence | None = None
        self._advised: dict[tuple[str, int | None, int | None], _Advised] = {}

    def observe(self, record: StepRecord) -> None:
        for rank in record.ranks:
            self._peak_bytes[rank.rank] = max(self._peak_bytes[rank.rank], rank.peak_bytes)
        if 0 < (record.critical_batch_size or 0) < math.inf:
            self._critical_batch_size = record.critical_batch_size
        self._dealing_gain = record.dealing_gain
        self._experts.observe(record)
        if self._hosts:
            self._samples.append(self.sample(record))
            self._evidence = None
        else:
            self._hosts = [rank.host for rank in sorted(record.ranks, key=lambda r: r.rank)]

    def sample(self, record: StepRecord) -> Sample:
        return Sample.of(record, self._plan.layout, self._loads.of(record))

    def measured(self) -> Json:
        """Return what `partition.from_run` reads, which is empty for the first few steps."""
        if evidence := self.evidence():
            return evidence.measured.to_json(self._config, self._model, self._plan.layout)
        return {}

    def expert_load(self) -> dict[int, list[float]]:
        return self._experts.shares()

    def findings(self) -> list[Finding]:
        """Return the findings, the costliest first. There are none for the first few steps."""
        if not (evidence := self.evidence()):
            return []
        rules = Rules(
            self._config,
            evidence,
            self._ideal_idle,
            self._peak_bytes,
            self._critical_batch_size,
            self._dealing_gain,
        )
        found = [
            self._finding(symptom, advice)
            for symptom in rules.symptoms()
            if (advice := self._advice(symptom))
        ]
        found.sort(key=lambda finding: -finding.cost)
        if dead := self._experts.dead():  # it comes first, since it harms the model
            found.insert(
                0, Finding("dead_experts", None, None, dead.message, 0.0, dead.overrides, 0.0)
            )
        return found

    def evidence(self) -> Evidence | None:
        """Return None for the first few steps."""
        if self._evidence is None and len(self._samples) >= _FEWEST_STEPS:
            samples = list(self._samples)
            on_gpus = self._config.hardware.device == "cuda"
            self._evidence = Evidence(
                self._model, self._plan, self._graph, samples, self._hosts, on_gpus
            )
        return self._evidence

    @cached_property
    def _graph(self) -> Graph:
        return Graph(self._plan.layout.schedule)

    @cached_property
    def _ideal_idle(self) -> float:
        return ideal_idle_fraction(self._plan.layout.schedule, self._plan.chunk_costs)

    def _advice(self, symptom: Symptom) -> Advice | None:
        """Planning holds up every rank, so it is not repeated while a symptom stays as it is."""
        key = symptom.kind, symptom.stage, symptom.rank
        critical = (self._critical_batch_size or 0.0) if symptom.kind == "bubble" else 0.0
        known = self._advised.get(key)
        if (
            known
            and math.isclose(known.cost, symptom.cost, rel_tol=_SAME_COST)
            and math.isclose(known.critical_batch_size, critical, rel_tol=_SAME_COST)
        ):
            if not (known.advice and (remedy := known.advice.remedy) and known.cost):
                return known.advice
            # What the remedy leaves of the cost is unchanged, so its gain moves with the cost.
            if (gain := remedy.gain + symptom.cost - known.cost) >= LEAST_GAIN:
                return known.advice._replace(remedy=remedy._replace(gain=gain))
        self._advised[key] = _Advised(symptom.cost, critical, symptom.advise())
        return self._advised[key].advice

    def _finding(self, symptom: Symptom, advice: Advice) -> Finding:
        devices = self._plan.layout.mesh.size
        emulated = "" if self._model.backend.computes else "emulated "
        where = f"on {devices} {emulated}device{'s' if devices > 1 else ''}"
        cost = f"{symptom.cost:.0%} of every step" if symptom.cost >= 0.005 else "no time yet"
        cause = symptom.cause if advice.remedy else symptom.cause.replace(BAD_CUTS, "")
        message = f"{cause}\nThat costs {cost} {where}. {advice.note}".rstrip()
        overrides = []
        gain = 0.0
        if advice.remedy:
            # A remedy may mend other things too, but a finding takes credit only for its own.
            overrides = list(advice.remedy.overrides)
            gain = min(advice.remedy.gain, symptom.cost)
            offer = f"Win back {gain:.0%}"
            if symptom.kind == "memory_pressure":
                price = f", at {-gain:.0%} more time a step," if gain < -0.005 else ""
                offer = f"Make room{price}"
            message += f" {offer} with:\n{shlex.join(overrides)}"
        share = round(float(symptom.cost), 4)
        gain = round(float(gain), 4)
        return Finding(symptom.kind, symptom.stage, symptom.rank, message, share, overrides, gain)
