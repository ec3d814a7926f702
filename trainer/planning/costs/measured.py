"""Unit times taken from a real run: made from its chunks' times, stored, and read back."""

import math
from collections import defaultdict
from dataclasses import astuple, dataclass, replace
from pathlib import Path

import numpy as np

from trainer.config.fields import Affects
from trainer.config.keys import DEFAULTS, affecting
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.models.units import ModelSpec
from trainer.planning.costs.table import UnitCost
from trainer.planning.plan import Layout, Plan
from trainer.runs.files import RUNNING, SUMMARY, Json, read_json

MOSTLY = 0.8  # units with this share of a time stand for all of it
_SHARING = ("tp", "cp", "ep")  # the axes on which a unit's time depends
_UNSTORED = {"cp": 1, "ep": 1}
_SHAPE_KEYS = ("family", "heads", "kv_heads", "head_dim", "mlp", "attention", "sliding_window")


@dataclass(frozen=True)
class Measured:
    units: tuple[UnitCost, ...]  # on a healthy device, without recomputation or tp collectives
    slowness: tuple[float, ...]  # of each stage's slowest device; empty where it is not known
    micro_batch_size: float  # for examples and slices, the mean
    tp: int
    lends: bool = False  # whether the run had trunks

    def to_json(self, config: Config, model: ModelSpec, layout: Layout) -> Json:
        return {
            "workload": _workload(config, model),
            "mesh": layout.mesh.named() | {"tp": self.tp},
            "micro_batch_size": layout.mean_microbatch_size
            if layout.batching
            else self.micro_batch_size,
            **({"lends": True} if self.lends else {}),
            "slowness": list(self.slowness),
            "units_s": [[float(f"{time:.6g}") for time in u.to_json()] for u in self.units],
        }


def _workload(config: Config, model: ModelSpec) -> Json:
    """What another run must share for the times to hold."""
    return {
        "model.layers": model.layers,
        "model.hidden": model.hidden,
        "model.vocab": model.vocab,
        **affecting(config, Affects.COSTS),
        **{f"model.{key}": getattr(model.architecture, key, None) for key in _SHAPE_KEYS},
        "the number of units": len(model.units),
        "the number of parameters": sum(param.numel for param in model.params.values()),
    }


def with_run_mesh(config: Config) -> Config:
    """Fill the open mesh keys from `partition.from_run`, or only tp, cp and ep if it differs."""
    if not config.partition.from_run:
        return config
    record = _record(config)[1]
    ours = config.mesh
    try:
        sizes = _UNSTORED | record["mesh"]
        pp, tp, dp, cp, ep = (max(1, int(sizes[name])) for name in ("pp", "tp", "dp", "cp", "ep"))
    except (KeyError, TypeError, ValueError):
        return config  # `from_run` refuses it
    fills = config.hardware.devices in (None, pp * tp * cp * dp)
    if fills and ours.pp in (None, pp) and ours.dp in (None, dp):
        ours = replace(ours, pp=pp, dp=dp)
    ours = replace(ours, tp=ours.tp or tp, cp=ours.cp or cp, ep=ours.ep or ep)
    return replace(config, mesh=ours)


def from_run(config: Config, model: ModelSpec) -> Measured:
    """The times in `partition.from_run`. Devices keep their slowness only on the same mesh."""
    key, record = _record(config)
    try:
        mesh = _UNSTORED | record["mesh"]
        ours = config.mesh
        # A key that an earlier release did not have, and so did not store, had its default.
        theirs = DEFAULTS | record["workload"] | {f"mesh.{axis}": mesh[axis] for axis in _SHARING}
        sharing = {f"mesh.{axis}": getattr(ours, axis) or mesh[axis] for axis in _SHARING}
        for name, value in (_workload(config, model) | sharing).items():
            if theirs[name] != value:
                raise InputError(
                    f"{key} was measured with {name}={theirs[name]}, and this run has {value}. "
                    "Name a run of the same workload, or leave partition.from_run out."
                )
        units = tuple(UnitCost.from_json([*map(_positive, times)]) for times in record["units_s"])
        slowness = tuple(max(1.0, _positive(factor)) for factor in record["slowness"])
        size = _positive(record["micro_batch_size"])
        if len(units) != len(model.units) or len(slowness) != mesh["pp"] or not size:
            raise ValueError("wrong sizes")
        same_mesh = ours.pp in (None, mesh["pp"]) and ours.dp in (None, mesh["dp"])
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{key}: its measured times are damaged. Name another run.") from None
    return Measured(units, slowness if same_mesh else (), size, mesh["tp"], "lends" in record)


def _positive(value: float) -> float:
    if not 0 <= value < math.inf:
        raise ValueError(value)
    return float(value)


def _record(config: Config) -> tuple[str, Json]:
    """Return the override, as errors quote it, and what its run measured."""
    key = f"partition.from_run={config.partition.from_run}"
    folder = Path(config.partition.from_run or "").expanduser()
    try:
        summary = read_json(folder / SUMMARY) or read_json(folder / RUNNING)
    except InputError as error:
        raise InputError(f"{key} cannot be read. {error}") from None
    if summary is None:
        raise InputError(f"{key} holds no {SUMMARY}. Name the run.dir of an earlier run.")
    if not (record := summary.get("measured")):
        raise InputError(f"{key} was too short to measure. Name a run of at least 4 steps.")
    return key, record


def comparable_units(model: ModelSpec, layout: Layout) -> np.ndarray:
    """Whether each unit's time is known apart from the stage that ran it.

    That is so if another stage runs a unit of the same cost, or if the units are emulated.
    """
    if not model.backend.computes:
        return np.ones(len(model.units), bool)
    stages: dict[str, set[int]] = defaultdict(set)
    for chunk, stage in enumerate(layout.schedule.placement):
        for unit in layout.units(chunk):
            stages[model.units[unit].cost_key].add(stage)
    return np.array([len(stages[u.cost_key]) > 1 for u in model.units])


def _recompute_s(units: np.ndarray, layout: Layout) -> np.ndarray:
    """What recomputation adds to each unit's backward."""
    modes = np.array(layout.recompute)
    return units[:, 0] * (modes == "full") + units[:, 3] * (modes == "selective")


def predicted_s(plan: Plan) -> np.ndarray:
    """Each unit's forward, and its whole backward with recomputation, as the plan expects them."""
    units = np.array([astuple(unit) for unit in plan.unit_costs])
    return np.stack([units[:, 0], units[:, 1] + units[:, 2] + _recompute_s(units, plan.layout)], 1)


def attribute(model: ModelSpec, plan: Plan, chunks_s: np.ndarray) -> tuple[UnitCost, ...]:
    """Share out each chunk's measured F, I and W among its units. A whole B counts as I."""
    layout = plan.layout
    planned = np.array([astuple(unit) for unit in plan.unit_costs])
    known = comparable_units(model, layout)
    starts = np.array(layout.bounds[:-1])
    units = planned.copy()
    units[:, 0] = _share_out(planned[:, 0], chunks_s[:, 0], known, starts)
    units[:, 3] *= _ratio(units[:, 0], planned[:, 0], 1.0)
    recompute_s = np.add.reduceat(_recompute_s(units, layout), starts)
    backward_s = np.maximum(chunks_s[:, 1] - recompute_s, chunks_s[:, 1] / 4)
    if chunks_s[:, 2].any():
        units[:, 1] = _share_out(planned[:, 1], backward_s, known, starts)
        units[:, 2] = _share_out(planned[:, 2], chunks_s[:, 2], known, starts)
    else:
        both = planned[:, 1] + planned[:, 2]
        whole = _share_out(both, backward_s, known, starts)
        units[:, 2] = whole * _ratio(planned[:, 2], both, 0.0)
        units[:, 1] = whole - units[:, 2]
    return tuple(UnitCost(*times) for times in units.tolist())


def _ratio(top: np.ndarray, bottom: np.ndarray, default: float) -> np.ndarray:
    return np.divide(top, bottom, out=np.full(len(top), default), where=bottom > 0)


def _share_out(
    planned: np.ndarray, measured: np.ndarray, known: np.ndarray, starts: np.ndarray
) -> np.ndarray:
    """Divide each chunk's time among its units in proportion to the plan.

    Where a chunk holds a unit that no other stage runs, such as the head, that unit takes the
    whole difference from the plan.
    """
    totals = np.add.reduceat(planned, starts)
    shared = np.add.reduceat(planned * known, starts)
    plain = (shared >= MOSTLY * totals) & (totals > 0)
    pace = measured[plain].sum() / totals[plain].sum() if plain.any() else math.inf
    times = []
    for chunk, span in enumerate(np.split(np.arange(len(planned)), starts[1:])):
        own = planned[span]
        if not totals[chunk]:
            times.append(np.full(len(span), measured[chunk] / len(span)))
        elif (
            not plain[chunk]
            and plain.any()
            and (rest := measured[chunk] - pace * shared[chunk]) > 0
        ):
            times.append(own * np.where(known[span], pace, rest / (totals[chunk] - shared[chunk])))
        else:
            times.append(own * measured[chunk] / totals[chunk])
    return np.concatenate(times)
