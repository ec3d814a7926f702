"""What the transfers between stages take, and which of their links are slow."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from trainer.config.mesh import Mesh
from trainer.planning.network import Network
from trainer.schedule.links import FAR_S, SlowLink, busiest_port_s, transfer_times

_SLOW_SHARE = 0.05  # of a stage's time. A transfer that takes less is not worth a lead
_LEAD_TOLERANCE = 0.05  # of a forward, so that a link which is just as busy as a stage needs 2


@dataclass(frozen=True)
class Traffic:
    """One microbatch's transfers on one mesh."""

    network: Network
    mesh: Mesh
    added_s: float  # to every link's delay
    spared_s: float  # of it
    typical_bytes: int
    stage_s: float  # the mean stage's work on a microbatch

    def transfer_s(self, placement: Sequence[int]) -> Sequence[float]:
        """The time at each chunk boundary, with the slow links if there are any."""
        times_s = []
        slow = {}
        for pair in pairwise(placement):
            low, high = sorted(pair)
            if low == high:
                times_s.append(0.0)
                continue
            path = self.network.path(self.mesh, low, high)
            busy_s = self.typical_bytes / path.bytes_per_s
            delay_s = self.added_s + (path.delay_s - self.spared_s)
            times_s.append(delay_s + busy_s)
            is_narrow = path.nodes and path.bytes_per_s < self.network.fast_bytes_per_s
            if (is_narrow or delay_s >= FAR_S) and times_s[-1] >= _SLOW_SHARE * self.stage_s > 0:
                # Negative numbers stand for the stages' own ports, and others for their nodes'.
                ports = path.nodes if path.nodes and path.sharers else (~low, ~high)
                slow[low, high] = SlowLink((low, high), ports, busy_s, delay_s, lead=0)
        links = list(slow.values())
        period_s = max(self.stage_s, busiest_port_s(links, placement))
        return transfer_times(times_s, [_with_lead(link, period_s) for link in links])


def _with_lead(link: SlowLink, period_s: float) -> SlowLink:
    """The forwards that start while a microbatch crosses the link and its gradient comes back."""
    round_trip_s = 2 * (link.delay_s + link.busy_s)
    return replace(link, lead=math.ceil(round_trip_s / period_s - _LEAD_TOLERANCE))
