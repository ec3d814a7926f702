"""A rank's weights, accumulators, masters and optimizer state, by global name."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainer.config.schema import Config
from trainer.engine.buckets import Bucket, sort_into_buckets
from trainer.engine.matrices import WholeMatrices
from trainer.engine.memory import release_freed_memory
from trainer.engine.offload import HostOptimizer
from trainer.engine.overrides import Flat, FlatOptimizer, StagedModule, is_tied_copy
from trainer.engine.reduction import Reduction
from trainer.models.parameters import ParamSpec
from trainer.models.units import ModelSpec
from trainer.nn.gradients import accumulator
from trainer.nn.quantized import assign, packed
from trainer.nn.state import Fragment, WeightSource
from trainer.nn.unit import DTYPES, RankContext
from trainer.optimizers import Update, optimizer_of
from trainer.parallel.world import World
from trainer.planning.plan import Layout

_LARGE_VALUES = 2**22
_DOT_VALUES = 2**30  # cuBLAS counts them in 32 bits
_CHAIN_VALUES = 1024


class ParameterStore:
    """Gradients are those of the summed loss, until `step` divides them."""

    def __init__(
        self,
        config: Config,
        model: ModelSpec,
        layout: Layout,
        module: StagedModule,
        context: RankContext,
        world: World,
    ) -> None:
        self.weights = context.parameters
        self.updates = 0
        self._specs = model.params
        self._world = world
        self._context = context
        self._mesh = layout.mesh
        self._zero = layout.zero
        self._watch = context.step.watch
        self._names: dict[Tensor, str] = {w: n for n, w in self.weights.items() if w.requires_grad}
        self._sum_dtype = DTYPES[config.deepspeed.communication_data_type]
        mesh = layout.mesh
        trained = [p for p in model.params.values() if p.trainable]
        axes = sorted({"replicas", *(param.replica_axis for param in trained)})
        self._replicas = {axis: world.along(mesh, axis) for axis in axes}
        sizes = sorted({param.tp_copies(mesh) for param in trained} - {1})
        self._copy_groups = {size: world.along(mesh, "tp", size) for size in sizes}
        tied = module.get_tied_weights_and_groups()
        self._tied = [(weight, group) for weight, group in tied if group.size() > 1]
        offload = config.memory.offload != "none"
        # A stage may have nothing to train, and an optimizer refuses that.
        stand_in = nn.Parameter(torch.zeros(1, device=context.device, dtype=context.dtype))
        self._rule = optimizer_of(config.optim)
        matrix_rule = self._rule.matrix_rule

        def dtype_of(spec: ParamSpec) -> torch.dtype:
            if spec.name in self.weights:
                return self.weights[spec.name].dtype
            return getattr(torch, spec.dtype or "", context.dtype)

        def buckets_of(stage: int) -> list[Bucket]:
            units = [n for chunk in layout.schedule.chunks_of(stage) for n in layout.units(chunk)]
            size = config.deepspeed.reduce_bucket_size
            return sort_into_buckets(model, units, dtype_of, mesh, size, bool(matrix_rule))

        buckets = buckets_of(module.stage_id)
        for bucket in buckets:
            bucket.params = [self.weights[spec.name] for spec in bucket.specs]
        self.optimizer = FlatOptimizer(
            buckets or [Bucket("replicas", False, False, context.dtype, params=[stand_in])],
            self._rule,
            self._replicas if layout.zero else dict.fromkeys(axes, world.along(mesh, "dp", 1)),
            offload,
        )
        self._flats = self.optimizer.flats
        self._host = HostOptimizer(self._flats, self._rule, world.device) if offload else None
        self._counted = {name for name in self._names.values() if self._is_first_copy(name)}
        self._matrices = None
        if matrix_rule and trained:
            held = [fragment for fragment in self.fragments() if fragment.param.matrices]
            self._matrices = WholeMatrices(
                matrix_rule, held, buckets_of, model, layout, world, context.dtype
            )

    def _is_first_copy(self, name: str) -> bool:
        """Whether this rank is the one of its replica that counts and saves these values."""
        later = self._context.tp.rank % self._specs[name].tp_copies(self._mesh)
        return not (later or is_tied_copy(self.weights[name]))

    def _writes(self, flat: Flat) -> bool:
        """Without ZeRO all replicas update the same values, and the first one stands for them."""
        return bool(self._zero) or self._replicas[flat.bucket.axis].rank() == 0

    def groups(self) -> list[dist.ProcessGroup]:
        tied = (group for _, group in self._tied)
        return [*self._replicas.values(), *self._copy_groups.values(), *tied]

    def load(self, source: WeightSource) -> None:
        """Read each parameter once, for both the weight and its master."""
        masters = {part.param.name: part for part in self.fragments()}
        for name, weight in self.weights.items():
            spec = self._specs[name]
            values = source(spec, self._context.held_shard(spec)).detach()
            assign(weight, values)
            if name in masters and (self._host or weight.dtype != torch.float32):
                master = masters[name].values["weight"]
                offset = masters[name].offset
                master.copy_(values.reshape(-1)[offset : offset + len(master)])
            del values
            if spec.numel >= _LARGE_VALUES:  # or its temporary copies would fragment the heap
                release_freed_memory()
        release_freed_memory()

    def clear_gradients(self) -> None:
        self.optimizer.clear_hp_grads()

    def reduction(self) -> Reduction:
        return Reduction(self._flats, self._replicas, self._sum_dtype)

    def reduce(self, reduction: Reduction | None) -> None:
        """Sum over replicas, then among the copies within a replica, then between tied stages.

        The order in which replicas add depends on where a value lies in a rank's buffer, which
        differs between tp peers. Summing over tp afterwards leaves their copies with the same bits.
        The tied sum comes last, because it must wait for another stage's last action.
        """
        if reduction:
            self._world.doing("summing gradients with its dp peers")
            self._watch.switch("reduce")
            for group in () if reduction.in_flight else reduction.groups:
                self._meet(group, "its dp peers")
            reduction.finish()
        self._world.doing("summing gradients with its tp peers")
        self._watch.switch("tp")
        self._sum_copies()
        for weight, group in self._tied:
            self._meet(group, "the stage that shares a tied weight")
            dist.all_reduce(accumulator(weight), group=group)

    def _sum_copies(self) -> None:
        for size, group in self._copy_groups.items():
            totals = []
            for weight, name in self._names.items():
                if (spec := self._specs[name]).tp_copies(self._mesh) == size:
                    totals.append(accumulator(weight).view(-1))
                    if spec.sees_all_features and not self._mesh.sequence_parallel and group.rank():
                        totals[-1].zero_()  # every rank has computed the whole gradient
            if totals:
                flat = torch.cat(totals)
                dist.all_reduce(flat, group=group)
                torch._foreach_copy_(totals, flat.split([len(total) for total in totals]))

    def _meet(self, group: dist.ProcessGroup, whom: str) -> None:
        """Keep the wait for a late peer out of the reduction's own time."""
        self._world.doing(f"waiting for {whom}, to sum gradients")
        self._watch.switch("wait")
        dist.all_reduce(torch.zeros(1, device=self._world.device), group=group)
        self._watch.switch("reduce")

    def squared_norm(self, reduced: bool = True) -> Tensor:
        """This rank's share of the gradient's squared norm. The shares of all ranks add up.

        Unless the gradients have been `reduced`, they add up to the mean over the replicas.
        """
        squares = [torch.zeros((), dtype=torch.float64, device=self._world.device)]
        for flat in self._flats:
            if not reduced or self._writes(flat):
                run = flat.own if reduced else slice(0, len(flat.gradients))
                squares += map(_sum_of_squares, self._counted_pieces(flat, run))
        return torch.stack(squares).sum() / (1 if reduced else self._mesh.dp)

    def _counted_pieces(self, flat: Flat, run: slice) -> Iterator[Tensor]:
        start = run.start
        stop = 0
        for param in flat.bucket.params:
            begin = stop
            stop += param.numel()
            if self._names.get(param) not in self._counted:
                yield from flat.gradients[start : min(begin, run.stop)].split(_DOT_VALUES)
                start = max(start, stop)
        yield from flat.gradients[start : min(stop, run.stop)].split(_DOT_VALUES)

    def step(self, lr: float, divisor: float) -> None:
        """The optimizer divides the gradients as it reads them, so clipping costs no pass."""
        scale = torch.tensor(float(divisor), device=self._world.device)
        others = [flat.group for flat in self._flats if not flat.bucket.matrices]
        self._step_matrices(lr, scale)
        if self._host:
            self._host.step(lr, scale, self.updates)
            self.optimizer.share_weights()
        else:
            self._rule.step(others, Update(lr, scale, self.updates))
            self.refresh_weights()
        self.updates += 1

    def _step_matrices(self, lr: float, divisor: Tensor) -> None:
        """An offloaded optimizer applies the updates later, with those of the other parameters."""
        rule = self._rule.matrix_rule
        if not (rule and self._matrices):
            return
        groups = [flat.group for flat in self._flats if flat.bucket.matrices]
        for group in groups:
            group.gradients.div_(divisor)
        if self._host:
            self._host.directions(rule)
            self._matrices.transform()
        else:
            rule.directions(groups)
            self._matrices.transform()
            rule.step(groups, Update(lr, None, self.updates))

    def refresh_weights(self) -> None:
        for flat in self._flats:
            if self._host or flat.weights.dtype != torch.float32:  # or they are the masters
                flat.weights[flat.own].copy_(flat.master)
        self.optimizer.share_weights()

    def fragments(self) -> list[Fragment]:
        """After a step, their gradients are the clipped ones that it applied.

        A rule for whole matrices leaves its updates there instead.
        """
        found = []
        for flat in self._flats:
            flats = {"weight": flat.master, **flat.moments}
            size = len(flat.master)
            begin = -flat.own.start  # of each parameter, in this rank's run
            for param in flat.bucket.params:
                start = max(begin, 0)
                stop = min(begin + param.numel(), size)
                if start < stop and param in self._names:
                    spec = self._specs[self._names[param]]
                    shard = spec.shard_of(self._mesh, self._world.rank)
                    values = {name: each[start:stop] for name, each in flats.items()}
                    gradient = flat.gradients[flat.own][start:stop]
                    primary = self._writes(flat) and spec.name in self._counted
                    found.append(Fragment(spec, shard, start - begin, values, gradient, primary))
                begin += param.numel()
        return found

    def frozen(self) -> dict[str, dict[str, Tensor]]:
        """The weights that are not trained, each as the flat tensors in which it is held."""

        def held(weight: Tensor) -> dict[str, Tensor]:
            if blocks := packed(weight):
                return {"codes": blocks.codes.view(-1), "scales": blocks.scales}
            return {"weight": weight.detach().view(-1)}

        return {name: held(w) for name, w in self.weights.items() if not w.requires_grad}

    def tensors(self) -> list[Tensor]:
        """All that stays on the device between steps."""
        found = [tensor for held in self.frozen().values() for tensor in held.values()]
        for flat in self._flats:
            found += [flat.weights, flat.gradients]
            found += [] if self._host else [flat.master, *flat.moments.values()]
        return found


def _sum_of_squares(values: Tensor) -> Tensor:
    """A CPU adds in one fp32 chain, where small squares vanish beside large ones. So it is given
    short rows, which is no slower."""
    if values.is_cuda:
        return torch.dot(values, values).double()
    rows, rest = values.tensor_split([len(values) - len(values) % _CHAIN_VALUES])
    norms = torch.linalg.vector_norm(rows.view(-1, _CHAIN_VALUES), dim=1).double()
    return torch.dot(norms, norms) + torch.dot(rest, rest)
