"""Sums the buckets' gradients over replicas, under a rank's last actions where that is safe."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.engine.overrides import Flat


class Reduction:
    """The sums of one step. Every rank of a stage starts them in the same order.

    A bucket's sum starts early once its units have finished and the rank has issued its last
    transfer. Sums in bf16 never start early, since each needs a copy of its bucket.
    """

    def __init__(
        self, flats: Sequence[Flat], groups: Mapping[str, dist.ProcessGroup], dtype: torch.dtype
    ) -> None:
        self._groups = groups
        self._dtype = dtype
        self._waiting = [flat for flat in flats if groups[flat.bucket.axis].size() > 1]
        self._unfinished = {unit for flat in self._waiting for unit in flat.bucket.units}
        self._released = False
        self.in_flight: list[Any] = []
        self.groups = list(dict.fromkeys(groups[flat.bucket.axis] for flat in self._waiting))
        # Where each kind of parameter fits in one bucket, all of them finish at the very end.
        kinds = {flat.bucket.kind for flat in self._waiting}
        self.overlaps = dtype == torch.float32 and len(kinds) < len(self._waiting)

    def finished(self, units: range) -> None:
        self._unfinished -= set(units)
        self._start_ready()

    def release(self) -> None:
        """The rank has issued its last transfer."""
        self._released = True
        self._start_ready()

    def _start_ready(self) -> None:
        if self._released and self._unfinished:
            for flat in [f for f in self._waiting if self._unfinished.isdisjoint(f.bucket.units)]:
                self._waiting.remove(flat)
                self.in_flight.append(self._start(flat, flat.gradients))

    def finish(self) -> None:
        for flat in self._waiting:
            sent = flat.gradients.to(self._dtype)
            self._start(flat, sent).wait()
            if sent is not flat.gradients:
                flat.gradients.copy_(sent)
        for work in self.in_flight:
            work.wait()

    def _start(self, flat: Flat, sent: Tensor) -> Any:
        """Under ZeRO-1 a rank needs only its own part, unless further sums follow.

        gloo's reduce-scatter is an all-reduce of a copy, and so would gain nothing on a CPU.
        """
        group = self._groups[flat.bucket.axis]
        if sent.is_cuda and len(flat.master) < len(sent) and not flat.bucket.copied:
            return dist.reduce_scatter_tensor(sent[flat.own], sent, group=group, async_op=True)
        return dist.all_reduce(sent, group=group, async_op=True)
