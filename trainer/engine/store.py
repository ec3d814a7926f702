"""A rank's weights, accumulators, masters and optimizer state, by global name."""

from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainer.config.schema import Config
from trainer.engine.memory import release_freed_memory
from trainer.engine.optimizer import create_state
from trainer.engine.overrides import FlatOptimizer, StagedModule, is_tied_copy
from trainer.models.units import ModelSpec
from trainer.nn.gradients import accumulator
from trainer.nn.state import Fragment, WeightSource
from trainer.nn.unit import RankContext
from trainer.parallel.world import World
from trainer.planning.plan import Layout

_ALIGNED_VALUES = 8
_LARGE_VALUES = 2**22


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
        self.weights, self.updates = context.parameters, 0
        self._specs, self._world, self._watch = model.params, world, context.step.watch
        self._mesh = mesh = layout.mesh
        self._names: dict[Tensor, str] = {w: n for n, w in self.weights.items() if w.requires_grad}
        self._sequence_parallel = context.tp.sequence_parallel
        self._writes = bool(layout.zero) or mesh.position(world.rank, "dp") == 0
        self._dp_group = world.along(mesh, "dp")
        sums = {
            pair
            for p in model.params.values()
            if p.trainable
            for pair in [("tp", p.tp_copies(mesh))]
        }
        self._copy_groups = {
            (axis, size): world.along(mesh, axis, size)
            for axis, size in sorted(sums)
            if axis != "dp" and size > 1  # DeepSpeed sums over dp
        }
        tied = module.get_tied_weights_and_groups()
        self._tied = [(weight, group) for weight, group in tied if group.size() > 1]
        # A stage may have nothing to train, and an optimizer refuses that.
        stand_in = nn.Parameter(torch.zeros(1, device=context.device, dtype=context.dtype))
        trained = list(self._names)
        if model.library:  # the experts' kernel needs aligned weights, so odd sizes come last
            trained.sort(key=lambda weight: weight.numel() % _ALIGNED_VALUES > 0)
        self.optimizer = FlatOptimizer(
            trained or [stand_in],
            config.optim,
            self._dp_group if layout.zero else world.along(mesh, "dp", 1),
            config.deepspeed.reduce_bucket_size,
        )
        create_state(self.optimizer.optimizer)
        self._counted = {name for name in self._names.values() if self._is_first_copy(name)}
        self._pieces = list(self._counted_pieces())

    def _is_first_copy(self, name: str) -> bool:
        """Whether this rank is the one of its pipeline that counts and saves these values."""
        copies = {"tp": self._specs[name].tp_copies(self._mesh)}
        places = (
            self._mesh.position(self._world.rank, a) % n for a, n in copies.items() if a != "dp"
        )
        return not is_tied_copy(self.weights[name]) and not any(places)

    def _counted_pieces(self) -> Iterator[Tensor]:
        for params, flat, _ in self.optimizer.flat_groups():
            # A CPU sums in one long fp32 chain, which loses digits on more values than this.
            size, start, stop = 2**30 if flat.is_cuda else 2**18, 0, 0
            for param in params:
                stop += param.numel()
                if self._names.get(param) not in self._counted:
                    yield from flat[start : stop - param.numel()].split(size)
                    start = stop
            yield from flat[start:stop].split(size)

    def groups(self) -> list[dist.ProcessGroup]:
        return [self._dp_group, *self._copy_groups.values(), *(group for _, group in self._tied)]

    def load(self, source: WeightSource) -> None:
        """Read each parameter once, for both the weight and its master."""
        masters = {part.param.name: part for part in self.fragments()}
        for name, weight in self.weights.items():
            spec = self._specs[name]
            values = source(spec, spec.shard_of(self._mesh, self._world.rank)).detach()
            weight.detach().copy_(values)
            if name in masters and weight.dtype != torch.float32:
                master, offset = masters[name].values["weight"], masters[name].offset
                master.copy_(values.reshape(-1)[offset : offset + len(master)])
            del values
            if spec.numel >= _LARGE_VALUES:  # or its temporary copies would fragment the heap
                release_freed_memory()
        release_freed_memory()

    def clear_gradients(self) -> None:
        self.optimizer.clear_hp_grads()

    def reduce(self, sum_over_dp: Callable[[], None] | None) -> None:
        """Sum over dp, then among the copies within a replica, then between tied stages.

        The order in which dp adds depends on where a value lies in a rank's buffer, which differs
        between tp peers. Summing over tp afterwards leaves their copies with the same bits. The
        tied sum comes last, because it must wait for another stage's last action.
        """
        if sum_over_dp and self._mesh.dp > 1:
            self._meet(self._dp_group, "its dp peers")
            sum_over_dp()
        self._world.doing("summing gradients with its tp peers")
        self._watch.switch("tp")
        self._sum_copies()
        for weight, group in self._tied:
            self._meet(group, "the stage that shares a tied weight")
            dist.all_reduce(accumulator(weight), group=group)

    def _sum_copies(self) -> None:
        for (axis, size), group in self._copy_groups.items():
            totals = []
            for weight, name in self._names.items():
                if self._specs[name].tp_copies(self._mesh) == size:
                    totals.append(accumulator(weight).view(-1))
                    whole = self._specs[name].sees_all_features and not self._sequence_parallel
                    if axis == "tp" and whole and group.rank():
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

    def squared_norm(self) -> Tensor:
        """This rank's share of the gradient's squared norm. The shares of all ranks add up."""
        squares = torch.stack([torch.dot(piece, piece) for piece in self._pieces])
        return squares.double().sum() / self._mesh.dp

    def step(self, lr: float, divisor: float) -> None:
        """The fused kernel divides the gradients as it reads them, so clipping costs no pass."""
        basic = self.optimizer.optimizer
        for group in basic.param_groups:
            group["lr"] = lr
        for state in basic.state.values():
            if "step" in state:
                state["step"].fill_(self.updates)
        basic.grad_scale = torch.tensor(float(divisor), device=self._world.device)
        basic.step()
        self.refresh_weights()
        self.updates += 1

    def refresh_weights(self) -> None:
        self.optimizer.update_lp_params()

    def fragments(self) -> list[Fragment]:
        """After a step, their gradients are the clipped ones that it applied."""
        found = []
        for params, _, master in self.optimizer.flat_groups():
            flats = {"weight": master.data, **self.optimizer.optimizer.state[master]}
            flats.pop("step", None)
            begin = -self.optimizer.dp_rank * len(master)  # of each parameter, in this partition
            for param in params:
                start, stop = max(begin, 0), min(begin + param.numel(), len(master))
                if start < stop and param in self._names:
                    spec = self._specs[self._names[param]]
                    shard = spec.shard_of(self._mesh, self._world.rank)
                    values = {name: flat[start:stop] for name, flat in flats.items()}
                    gradient = accumulator(param).view(-1)[start - begin : stop - begin]
                    primary = self._writes and spec.name in self._counted
                    found.append(Fragment(spec, shard, start - begin, values, gradient, primary))
                begin += param.numel()
        return found

    def tensors(self) -> list[Tensor]:
        """All that stays allocated between steps."""
        state = [t for values in self.optimizer.optimizer.state.values() for t in values.values()]
        flats = [flat for _, *pair in self.optimizer.flat_groups() for flat in pair]
        return [*self.weights.values(), *flats, *state]
