"""Experts that get next to no tokens. This is judged by the load alone, and never by a time."""

import shlex
from collections import deque
from typing import NamedTuple

import numpy as np

from trainer.config.mesh import Mesh
from trainer.config.schema import Config
from trainer.console.wording import abridged
from trainer.diagnosis.uneven import expert_load, expert_tokens
from trainer.models.balancing import DEAD_SHARE, DEFAULT_BIAS_RATE, bias_rate, routing_biases
from trainer.models.units import ModelSpec
from trainer.schedule.records import StepRecord

_WINDOW_STEPS = 20
_LEAST_MEAN_TOKENS = 500  # in the window. Among fewer, a live expert may get none by chance
_MOST_BIAS_RATE = 0.02
_BIAS_TRAVEL = 2.0  # scores lie between 0 and 1, so a bias that can move this far overrules them
_ROUTER_WEIGHTS = (0.01, 0.1)  # the least and the most that a remedy offers


class DeadExperts(NamedTuple):
    message: str  # it ends with the overrides
    overrides: list[str]


class ExpertLoads:
    """Keeps the tokens that each expert got in the latest steps."""

    def __init__(self, config: Config, model: ModelSpec, mesh: Mesh) -> None:
        self._config = config
        self._model = model
        self._mesh = mesh
        self._steps: deque[dict[int, np.ndarray]] = deque(maxlen=_WINDOW_STEPS)

    def observe(self, record: StepRecord) -> None:
        if tokens := expert_tokens(record.ranks, self._mesh):
            self._steps.append(tokens)

    def shares(self) -> dict[int, list[float]]:
        """Return, by layer, each expert's tokens over the mean, in the steps that `dead` judges."""
        return expert_load(self._tokens())

    def dead(self) -> DeadExperts | None:
        if len(self._steps) < _WINDOW_STEPS:
            return None
        loads = self._tokens()
        dead = {
            layer: np.flatnonzero(load < DEAD_SHARE * load.mean()).tolist()
            for layer, load in loads.items()
            if load.mean() >= _LEAST_MEAN_TOKENS
        }
        if not (count := sum(map(len, dead.values()))):
            return None
        worst = max(dead, key=lambda layer: len(dead[layer]))
        total = sum(map(len, loads.values()))
        message = (
            f"In the last {_WINDOW_STEPS} steps, {count:,} of {total:,} experts got under "
            f"{DEAD_SHARE:.0%} of their layer's mean load. Layer {worst} has the most: "
            f"{abridged(dead[worst])}.\nThey take memory and learn next to nothing."
        )
        if overrides := self._remedy():
            return DeadExperts(
                f"{message} Even out the load with:\n{shlex.join(overrides)}", overrides
            )
        return DeadExperts(f"{message} {self._why_no_remedy()}", [])

    def _tokens(self) -> dict[int, np.ndarray]:
        layers = self._steps[0] if self._steps else {}
        return {layer: np.sum([step[layer] for step in self._steps], 0) for layer in layers}

    def _remedy(self) -> list[str]:
        config = self._config
        model = self._model
        if config.lora.rank:
            return []
        if routing_biases(model):
            rate = bias_rate(config, model)
            needed = _BIAS_TRAVEL / config.train.steps if config.train.steps else 0.0
            higher = min(max(10 * rate, needed, DEFAULT_BIAS_RATE), _MOST_BIAS_RATE)
            return [f"model.router_bias_rate={higher:.2g}"] if higher > rate else []
        if model.router_loss is None and not (model.library and model.library.router_output):
            return []
        weight = model.router_loss or 0.0
        higher = float(np.clip(10 * weight, *_ROUTER_WEIGHTS))
        return [f"model.router_loss={higher:.2g}"] if higher > weight else []

    def _why_no_remedy(self) -> str:
        if self._config.lora.rank:
            return "LoRA leaves the routers frozen, so only a run with lora.rank=0 can revive them."
        if self._model.router_loss or bias_rate(self._config, self._model):
            return "The balancing is strong already, so lower optim.lr or lengthen the warm-up."
        return "This model's routers allow neither the router's loss nor routing biases."
