"""Reads one replica's share of each global batch, dealt by cost under `schedule.balance`."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainer.config.schema import Config
from trainer.data.sequences import Dataset, Sequences
from trainer.errors import RunError
from trainer.models.units import ModelSpec
from trainer.planning.costs import documents
from trainer.planning.plan import Layout, Plan

_SIMULATED_STEPS = 4


class Dealt(NamedTuple):
    """One replica's sequences of a step, in the order in which they run."""

    sequences: Sequences
    global_indices: NDArray[np.int64]  # of each in the global batch
    microbatch_costs: tuple[float, ...]


class Dealer:
    """The outcome depends on the step's data and the layout alone, so the ranks need not talk."""

    def __init__(self, config: Config, model: ModelSpec, data: Dataset) -> None:
        self._data = data
        self._costs = documents.SequenceCosts(config, model)
        self._deals = config.schedule.balance and self._costs.vary
        positions = np.arange(config.data.seq_len)[None]
        if self._costs.vary:
            with suppress(RunError):  # the step that needs damaged data reports it
                positions = data.read(0, documents.SAMPLED_SEQUENCES).positions
        self._typical = float(self._costs.totals(positions).mean())

    def share(self, layout: Layout, replica: int, first: int) -> Dealt:
        """Read from the global batch that starts at sequence `first`."""
        size = layout.micro_batch_size
        count = layout.global_batch_size // layout.mesh.dp
        group = range(replica, replica + 1)
        if self._deals:
            group = documents.dealing_group(layout.mesh.dp, replica)
        sequences = self._data.read(first + group.start * count, len(group) * count)
        own = np.arange(count)
        if self._deals:
            dealt = documents.deal(
                self._costs.attention_flops(sequences.positions), len(group), size
            )
            own = dealt[group.index(replica)].ravel()
            sequences = Sequences(*(array[own] for array in sequences))
        costs: list[float] = []
        if self._costs.vary:
            totals = self._costs.totals(sequences.positions).reshape(-1, size)
            costs = (totals.mean(axis=1) / self._typical).tolist()
        return Dealt(sequences, group.start * count + own, tuple(costs))

    def gain(self, plan: Plan, first: int) -> float:
        """Simulate the share of a step that dealing saves, from sequence `first` on."""
        if not self._costs.vary:
            return 0.0
        size = plan.layout.global_batch_size
        count = size // plan.layout.mesh.dp * len(documents.dealing_group(plan.layout.mesh.dp, 0))
        steps = [
            self._data.read(first + n * size, count).positions for n in range(_SIMULATED_STEPS)
        ]
        return documents.dealing_gain(self._costs, plan, steps)
