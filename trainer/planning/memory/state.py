"""What a rank holds of the parameters: their state's bytes, and the time to sum and update it."""

import math
from bisect import bisect
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trainer.config.mesh import Mesh
from trainer.config.schema import Config
from trainer.models.parameters import ParamSpec
from trainer.models.units import ModelSpec
from trainer.optimizers import optimizer_of
from trainer.optimizers.owners import ROUND_BUFFERS, matrix_values, round_values
from trainer.planning.costs.rates import Rates, value_bytes

Span = tuple[int, int]  # a chunk's first unit, and the one after its last

# Of one whole host's processors, as Ren et al. measured for ZeRO-Offload (arXiv 2101.06840).
_HOST_VALUES_PER_S = 4e9


class ParamShare(NamedTuple):
    """One rank's share of some units' parameters."""

    weight_bytes: float = 0.0
    dense: float = 0.0  # trainable values, and so are the next two
    experts: float = 0.0
    tied: float = 0.0  # those of the dense ones that several units share
    units: float = 0.0
    fp32: float = 0.0  # those of the dense ones that stay in fp32, and so need no masters
    # These two are 0 unless the optimizer has a rule for whole matrices.
    matrices: float = 0.0  # their values whose state the rank keeps, after ZeRO's division
    transform_s: float = 0.0  # its even share of the owners' time

    def over(self, stages: int) -> "ParamShare":
        return ParamShare(*(size / stages for size in self))


class StateBytes(NamedTuple):
    """What a rank keeps on its device."""

    weights: float
    gradients: float
    optimizer: float  # master weights and moments


class ModelState:
    """The parameters of one model on one mesh."""

    def __init__(self, config: Config, model: ModelSpec, mesh: Mesh) -> None:
        self._config = config
        self._mesh = mesh
        self._value_bytes = value_bytes(config)
        self._optimizer = optimizer_of(config.optim)
        self._matrix_rule = self._optimizer.matrix_rule
        self._matrices: set[ParamSpec] = set()  # one of each kind that this rule updates
        self._rates = Rates.of(config)
        self._cuda = config.hardware.device == "cuda"
        self._offloaded = config.memory.offload == "optimizer"
        copied = mesh.axes["replicas"] > 1 or (model.experts and mesh.axes["expert_replicas"] > 1)
        self.zero = int(bool(copied) if config.memory.zero == "auto" else config.memory.zero)
        users = Counter(param.name for unit in model.units for param in unit.params)
        # By name: the units that share a parameter, and one rank's share of it.
        self._tied: dict[str, tuple[list[int], ParamShare]] = {}
        known: dict[object, ParamShare] = {}  # most layers repeat an earlier one
        self.kinds: list[object] = []  # equal for units that hold the same
        own = [ParamShare()]
        for n, unit in enumerate(model.units):
            tied = tuple(param for param in unit.params if users[param.name] > 1)
            for param in tied:
                share = self._share(param)
                shared = share._replace(tied=share.dense)
                self._tied.setdefault(param.name, ([], shared))[0].append(n)
            kind = unit.cost_key, tied, tuple(param.trainable for param in unit.params)
            if kind not in known:
                shares = (self._share(param) for param in unit.params if param not in tied)
                known[kind] = _total([ParamShare(units=1), *shares])
            own.append(known[kind])
            self.kinds.append(kind)
        ends: list[list[float]] = np.cumsum(own, axis=0).T.tolist()
        self._ends = ends if self._matrices else ends[:-2]  # the search adds these up very often
        self._slowest_matrix_s = max(map(self._transform_s, self._matrices), default=0.0)
        self._round_values = round_values(self._matrices)
        self.whole = self.held([(0, len(model.units))])

    def _share(self, param: ParamSpec) -> ParamShare:
        ranks = self._mesh.axes[param.split_axis]
        values = math.prod(param.largest_shard(ranks)) * param.trainable
        dense, experts = (0, values) if param.is_expert else (values, 0)
        weight_bytes = param.held_bytes(ranks, self._value_bytes)
        share = ParamShare(weight_bytes, dense, experts, fp32=dense * param.stays_fp32)
        if not (self._matrix_rule and param.matrices and param.trainable):
            return share
        self._matrices.add(param)
        total_s = self._transform_s(param) * param.numel / matrix_values(param)
        even_s = total_s / self._mesh.stage_size
        return share._replace(matrices=self.updated(share), transform_s=even_s)

    def _transform_s(self, param: ParamSpec) -> float:
        """The time that its owner takes to gather one matrix, transform it and send it back."""
        rule = self._matrix_rule
        assert rule
        mesh = self._mesh
        work_s = sum(
            self._rates.kernel(self._value_bytes * rule.moved_values(*shape), rule.flops(*shape))
            for shape in param.map_shapes
        )
        replicas = mesh.axes[param.replica_axis]
        if not param.is_expert:
            trips = 2.0 if self.zero else replicas + float(mesh.tp > 1)
        elif self.zero:  # an expert stays where it is, unless one of ZeRO's cuts goes through it
            trips = 2 * min(1.0, (replicas - 1) * mesh.ep / param.shape[0])
        else:
            trips = replicas - 1
        size = self._value_bytes * matrix_values(param)
        return work_s + trips * self._rates.all_to_all(size, mesh.stage_size)

    def held(self, spans: Sequence[Span]) -> ParamShare:
        """The share of a rank that holds these chunks."""
        held = ParamShare(*(sum(ends[b] - ends[a] for a, b in spans) for ends in self._ends))
        for users, share in self._tied.values():
            if any(start <= user < stop for user in users for start, stop in spans):
                held = _total([held, share])
        return held

    def updated(self, held: ParamShare) -> float:
        """The number of values whose optimizer state the rank keeps."""
        if not self.zero:
            return held.dense + held.experts
        axes = self._mesh.axes
        return held.dense / axes["replicas"] + held.experts / axes["expert_replicas"]

    def device_bytes(self, held: ParamShare) -> StateBytes:
        values = self._moments(held)
        if self._value_bytes == 2:
            values += self.updated(held._replace(dense=held.dense - held.fp32))
        gradients = 4 * (held.dense + held.experts)
        return StateBytes(held.weight_bytes, gradients, 0 if self._offloaded else 4 * values)

    def full_copy_bytes(self, held: ParamShare) -> float:
        """The rank's masters and moments in fp32, which offloading and a background save keep."""
        return 4 * (self.updated(held) + self._moments(held))

    def _moments(self, held: ParamShare) -> float:
        """The number of values in the moments that the rank keeps."""
        values = len(self._optimizer.moments) * (self.updated(held) - held.matrices)
        return values + len(self._optimizer.rule_for(matrices=True).moments) * held.matrices

    def update_bytes(self, held: ParamShare) -> float:
        """What the update takes beside the state, once the step's activations are gone."""
        values = min(self._round_values, held.matrices * self._mesh.stage_size)
        return ROUND_BUFFERS * self._value_bytes * values

    def reduce_s(self, held: ParamShare, beside_s: float = 0.0) -> float:
        """The time that summing its gradients over the replicas adds to a stage's step.

        On GPUs, each bucket is summed as soon as it is complete. `beside_s` is the time of the
        actions that complete them after the stage's last transfer.
        """
        settings = self._config.deepspeed
        size = 4 if settings.communication_data_type == "fp32" else 2
        whole_s = self._over_replicas(size * held.dense, size * held.experts)
        if not self._cuda:
            return 2 * whole_s
        # An all-reduce is a reduce-scatter and an all-gather, and ZeRO-1 needs only the first.
        whole_s += self._over_replicas(size * held.tied, 0) if self.zero else whole_s
        if size == 2:  # such sums wait for the step's last action
            return whole_s
        full_buckets = (held.dense + held.experts) / settings.reduce_bucket_size
        buckets = max(1.0, min(held.units, full_buckets))
        return max(whole_s / buckets, whole_s - beside_s * (1 - 1 / buckets))

    def optimizer_s(self, held: ParamShare, update_s: float) -> float:
        """The time of the update, given that of one value on the device."""
        size = self._value_bytes
        accesses = self._optimizer.rule_for(matrices=True).accesses - self._optimizer.accesses
        further_s = 4 * accesses / self._rates.memory_bytes  # for each value of a matrix
        if self._offloaded and self._cuda:
            neighbours = min(self._mesh.size, self._rates.network.largest)
            update_s = max((4 + size) / self._rates.host_bytes, neighbours / _HOST_VALUES_PER_S)
            # A first pass brings the gradients down and takes their directions up.
            further_s = max(8 / self._rates.host_bytes, neighbours / _HOST_VALUES_PER_S)
        gather_s = self._over_replicas(size * held.dense, size * held.experts) if self.zero else 0.0
        matrices_s = further_s * held.matrices + max(held.transform_s, self._slowest_matrix_s)
        return update_s * self.updated(held) + gather_s + matrices_s

    def _over_replicas(self, dense_bytes: float, expert_bytes: float) -> float:
        mesh = self._mesh
        sizes = {"replicas": dense_bytes, "expert_replicas": expert_bytes}
        return sum(
            self._rates.gather(size, mesh.axes[axis], mesh.strides[axis])
            for axis, size in sizes.items()
            if size
        )

    def tied_s(self, bounds: Sequence[int], placement: Sequence[int]) -> float:
        """The time to sum tied gradients between stages."""
        total = 0.0
        for users, share in self._tied.values():
            stages = {placement[bisect(bounds, user) - 1] for user in users}
            if share.dense and len(stages) > 1:
                total += self._rates.send(4 * share.dense, self._mesh, min(stages), max(stages))
        return total


def _total(shares: Sequence[ParamShare]) -> ParamShare:
    return ParamShare(*map(sum, zip(*shares, strict=True)))
