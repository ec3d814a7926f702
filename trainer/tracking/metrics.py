"""Turns what the ranks measured in a step into that step's row of metrics."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from statistics import fmean

from trainer.config.schema import Config
from trainer.diagnosis.loads import Loads
from trainer.diagnosis.uneven import expert_imbalance, imbalance, microbatch_imbalance
from trainer.models.units import ModelSpec
from trainer.planning.plan import Plan
from trainer.runs.history import Row, parts_of
from trainer.schedule.records import RankStep, ReplicaLoad, StepRecord
from trainer.schedule.simulator import ideal_idle_fraction

_DIGITS = 7  # of times and shares; losses keep every bit


class Metrics:
    def __init__(self, config: Config, model: ModelSpec, plan: Plan) -> None:
        layout = plan.layout
        predicted = plan.predicted
        self._plan = plan
        self._parts = parts_of([f"{axis}_s" for axis in layout.mesh.named()])
        self._emulated = not model.backend.computes
        self._loads = Loads(config, model, plan)
        self._row_tokens = layout.global_batch_size * config.data.seq_len
        self._ideal_idle = cache(partial(_ideal_idle, plan))
        self._step_at_peak_s = predicted.mfu and predicted.mfu * predicted.step_s

    def row(self, record: StepRecord, recuts: int = 0) -> Row:
        """The stages come last, so that a reader of long runs can stop before them."""
        stages: list[list[RankStep]] = [[] for _ in self._plan.stages]
        for rank in record.ranks:
            stages[rank.stage].append(rank)
        step_s = round(max(rank.step_s for rank in record.ranks), _DIGITS)
        span_s = max(rank.span_s for rank in record.ranks)
        busy_s = [sum(rank.busy_s for rank in ranks) / len(ranks) for ranks in stages]
        load = self._loads.of(record)
        counts = _token_counts(record.loads)
        tokens = counts["train/document_tokens"] if self._plan.steps else self._row_tokens
        at_peak_s = self._step_at_peak_s and self._step_at_peak_s * self._loads.flops_ratio(load)
        occasional = {
            "train/mfu": at_peak_s / step_s if at_peak_s else None,
            **record.metrics,
            "train/critical_batch_size": record.critical_batch_size,
        }
        row: Row = {
            "step": record.step,
            "train/loss": finite(record.loss),
            "train/grad_norm": finite(record.grad_norm),
            "train/lr": record.lr,
            "train/tokens": record.tokens,
            **counts,
            "train/global_batch_size": self._plan.layout.global_batch_size,
            "train/skipped_steps": record.skipped_steps,
            "train/tokens_per_s": tokens / step_s,
            "train/step_s": step_s,
            "train/predicted_step_s": self._loads.planned_step_s(load),
            **{name: finite(value) for name, value in occasional.items() if value is not None},
            "pipeline/microbatches": load.microbatches,
            "pipeline/nodes": len({rank.host for rank in record.ranks}),
            "pipeline/idle_fraction": round(1 - sum(busy_s) / len(busy_s) / span_s, _DIGITS),
            "pipeline/ideal_idle_fraction": self._ideal_idle(load.microbatches),
            "pipeline/imbalance": round(imbalance(busy_s), _DIGITS),
            "pipeline/microbatch_imbalance": round(microbatch_imbalance(record.loads), _DIGITS),
            "pipeline/recuts": recuts,
            "pipeline/slowest_stage": busy_s.index(max(busy_s)),
            "pipeline/slowest_rank": max(record.ranks, key=lambda rank: rank.busy_s).rank,
            **({"emulated": True} if self._emulated else {}),
        }
        for n, (ranks, planned) in enumerate(zip(stages, self._plan.stages, strict=True)):
            values = {
                "utilization": busy_s[n] / span_s,
                "utilization_max": max(rank.busy_s for rank in ranks) / span_s,
                "predicted_utilization": planned.utilization,
                **_parts(self._parts, ranks, step_s),
                "peak_stash": max(rank.peak_stash for rank in ranks),
            }
            if ranks[0].expert_rows:
                values["expert_imbalance"] = expert_imbalance(ranks)
            row.update({f"stage/{n}/{name}": round(x, _DIGITS) for name, x in values.items()})
            row[f"stage/{n}/sent_gib"] = sum(rank.sent_bytes for rank in ranks) / len(ranks) / 2**30
            row[f"stage/{n}/peak_memory_gib"] = max(rank.peak_bytes for rank in ranks) / 2**30
            row[f"stage/{n}/predicted_memory_gib"] = planned.memory_gib
            if reserved := max(rank.reserved_bytes for rank in ranks):  # only CUDA reserves
                row[f"stage/{n}/reserved_memory_gib"] = reserved / 2**30
            for name in ranks[0].metrics:
                row[f"stage/{n}/{name}"] = finite(fmean(rank.metrics[name] for rank in ranks))
        return row


def _token_counts(loads: Sequence[ReplicaLoad]) -> dict[str, int]:
    return {
        "train/document_tokens": sum(load.document_tokens for load in loads),
        "train/computed_tokens": sum(load.computed_tokens for load in loads),
        "train/trained_tokens": sum(load.trained_tokens for load in loads),
    }


def _ideal_idle(plan: Plan, microbatches: int) -> float:
    schedule = replace(plan.layout.schedule, microbatches=microbatches)  # only its shape is read
    return round(ideal_idle_fraction(schedule, plan.chunk_costs), _DIGITS)


def _parts(names: Sequence[str], ranks: Sequence[RankStep], step_s: float) -> dict[str, float]:
    parts = {
        part: round(sum(getattr(rank, part) for rank in ranks) / len(ranks), _DIGITS)
        for part in names[:-1]
    }
    return {**parts, "other_s": step_s - sum(parts.values())}


def finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
