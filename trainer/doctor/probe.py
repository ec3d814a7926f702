"""The steps that the examination can ask of a rank. Their arguments and results travel as JSON."""

import os
import socket
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from trainer.config.schema import Config
from trainer.doctor import devices, reach, transfers
from trainer.engine import startup
from trainer.engine.devices import require_precision, usable_gpu
from trainer.parallel.link_timing import LinkEnd, Reading
from trainer.parallel.listening import listener
from trainer.parallel.world import World

_DAY_S = 86400.0  # torch's own deadline would end a rank that the examination could name


class Probe:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._device = torch.device("cpu")
        self._wire = self._device
        self._server: socket.socket | None = None
        self._world: World

    def hello(self) -> None:
        """Answering shows that this rank has started."""

    def listen(self) -> tuple[str, int]:
        address = reach.gloo_address()
        self._server = listener(address)  # the kernel completes connections, so none is accepted
        return address, self._server.getsockname()[1]

    def reach(self, targets: Sequence[tuple[str, int]], timeout_s: float) -> list[str | None]:
        return reach.refusals(targets, timeout_s)

    def versions(self) -> dict[str, str]:
        return devices.versions()

    def load(self) -> dict[str, Any]:
        """Import what training imports, and take the device that it would take."""
        if self._config.hardware.device == "cuda":
            self._device = usable_gpu(int(os.environ["LOCAL_RANK"]))
            require_precision(self._device, self._config.train.precision)
        startup.preload()
        startup.tune_process(int(os.environ["LOCAL_WORLD_SIZE"]))
        found = devices.identify(self._config, self._device)
        attention = devices.check_attention(self._config, self._device)
        return found | {"attention": attention.name, "passed_over": attention.passed_over}

    def benchmark(self) -> dict[str, float]:
        return devices.benchmark(self._config, self._device)

    def join(self, groups: Sequence[list[int]], stage_links: Sequence[list[int]]) -> str:
        """Meet the others as training does. Every rank must make every group, in one order."""
        self._world = world = startup.join(self._device.type, _DAY_S)
        for ranks in groups:
            world.group(ranks)
        if world.on_nccl:  # ranks that share a GPU use gloo, and send through the host
            self._wire = self._device
            for ranks in stage_links:
                world.group(ranks, link=True)
        return str(dist.get_backend())

    def link(self, ranks: list[int]) -> Reading:
        return self._end_of(ranks, between_stages=False).measure()

    def transfer(self, ranks: list[int]) -> tuple[float, float, bool, float]:
        """The reading of a link as stages use it, and how much its waiting slows a product."""
        end = self._end_of(ranks, between_stages=True)
        reading = end.measure()
        return *reading, end.product_slowdown(devices.product_timer(self._config, self._device))

    def _end_of(self, ranks: list[int], between_stages: bool) -> LinkEnd:
        (peer,) = set(ranks) - {self._world.rank}
        return LinkEnd(peer, self._world.group(ranks, link=between_stages), self._wire)

    def group(self, ranks: list[int]) -> Reading:
        return transfers.measure_group(self._world.group(ranks), self._wire)

    def exchange(self, ranks: list[int]) -> tuple[float, float, bool, float]:
        """The reading of a group's all-to-all, and the GiB that NCCL took for it."""
        before_gib = devices.outside_torch_gib(self._wire)
        reading = transfers.measure_exchange(self._world.group(ranks), self._wire)
        return *reading, devices.outside_torch_gib(self._wire) - before_gib
