"""One start of a job on hosts whose agents have answered."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from trainer.config import stored
from trainer.config.schema import Config
from trainer.launch import causes, handover
from trainer.launch.causes import Ending
from trainer.launch.cluster.connection import HANG_UP_S, Connection, Connections
from trainer.launch.rendezvous import link_timeout_s
from trainer.launch.signals import Stop
from trainer.launch.wire import BEAT_S, LOOPBACK

_VERDICT_S = 10.0


def lease_s(config: Config) -> float:
    """An agent that hears nothing for this long ends its part of the job."""
    return max(link_timeout_s(config), HANG_UP_S)


@dataclass(frozen=True)
class HostedJob:
    task: str
    slots: Mapping[str, int]  # of every host in the hostfile
    environment: dict[str, str]
    stop: Stop

    def run(
        self,
        config: Config,
        connections: Connections,
        used: Sequence[Connection],
        own_signal: Callable[[], int] = lambda: 0,
    ) -> Ending:
        """`own_signal` is asked at every beat, and may stop the job as a user's signal does."""
        stop = self.stop
        first = used[0]
        first.shown = True
        self._start(config, used)
        failed: Connection | None = None
        deadline = float("inf")
        while not first.ended and time.monotonic() < deadline:
            told = (stop.number, stop.urgent)
            signal = stop.number or own_signal()
            for connection in used:
                connection.channel.send("beat", signal=signal, urgent=stop.urgent)
            connections.wait(BEAT_S, lambda: first.ended or told != (stop.number, stop.urgent))  # noqa: B023
            # Rank 0 knows the cause better, unless it is still waiting for this host.
            if not failed and (failed := next((k for k in used if k.process.poll()), None)):
                deadline = time.monotonic() + _VERDICT_S
        if first.is_lost:
            return first.failure(str(causes.lost(first.host).cause))
        if failed and not first.ended:
            return failed.failure(f"The job failed on {failed.host}:")
        return Ending(first.process.returncode)

    def _start(self, config: Config, used: Sequence[Connection]) -> None:
        first = used[0]
        handed = {
            handover.CONFIG_VARIABLE: stored.dump(config),
            **handover.secret_variables(config),
        }
        known = os.environ | self.environment
        address = LOOPBACK if len(used) == 1 else known.get("MASTER_ADDR") or _address_of(first)
        for node_rank, connection in enumerate(used):
            connection.channel.send(
                "start",
                task=self.task,
                hosts={each.host: self.slots[each.host] for each in used},
                node_rank=node_rank,
                address=address,
                port=known.get("MASTER_PORT") or first.hello["port"],
                cwd=os.getcwd(),
                environment=self.environment | handed,
                timeout_s=lease_s(config),
                reports_progress=bool(config.launcher.min_nodes) and node_rank == 0,
            )


def _address_of(first: Connection) -> str:
    """The address at which ssh reached the host, as a hostfile's name may be an alias."""
    useful = [each for each in first.hello["reached_at"] if not each.startswith(("127.", "::1"))]
    return [*useful, first.hello["host"]][0]
