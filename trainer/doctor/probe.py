"""The steps that rank 0 can ask of a rank. Their arguments and results travel as JSON."""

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

_DAY_S = 86400.0  # rank 0 keeps the deadlines, and torch's would end a rank that it could name


class Probe:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._device = torch.device("cpu")
        self._wire = self._device
        self._server: socket.socket | None = None
        self._reserved: socket.socket | None = None
        self._groups: dict[tuple[int, ...], dist.ProcessGroup] = {}

    def listen(self) -> tuple[str, int]:
        address = reach.gloo_address()
        self._server = reach.listen(address, int(os.environ["WORLD_SIZE"]))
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
        return found | {"attention": devices.check_attention(self._config, self._device)}

    def benchmark(self) -> dict[str, float]:
        return devices.benchmark(self._config, self._device)

    def reserve_port(self) -> int:
        """A port that a server may take, but that the kernel gives to nobody else."""
        self._reserved = socket.socket()
        self._reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reserved.bind(("", 0))
        return self._reserved.getsockname()[1]

    def join(self, port: int, groups: Sequence[list[int]]) -> str:
        """Meet the others as training does. Every rank must make every group, in one order."""
        os.environ["MASTER_PORT"] = str(port)  # the doctor's orders have taken the launcher's
        startup.join(self._device.type, _DAY_S)
        self._groups = {tuple(ranks): dist.new_group(ranks) for ranks in groups}
        backend = str(dist.get_backend())
        if backend == "nccl":  # ranks that share a GPU use gloo, and send through the host
            self._wire = self._device
        return backend

    def link(self, ranks: list[int]) -> transfers.Reading:
        (peer,) = set(ranks) - {dist.get_rank()}
        return transfers.Link(peer, self._groups[tuple(ranks)], self._wire).measure()

    def group(self, ranks: list[int]) -> transfers.Reading:
        return transfers.measure_group(self._groups[tuple(ranks)], self._wire)
