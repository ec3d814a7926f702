"""What slow links mean for the search: the leads to try, and how long a step takes at least."""

import math
from itertools import accumulate, pairwise

from trainer.planning.costs.workload import Workload
from trainer.planning.search.options import Option
from trainer.planning.steps.batching import HOLDS_ALL
from trainer.schedule.actions import Lead
from trainer.schedule.links import busiest_port_s, by_hop, slow_links

# Of the lead that hides the links. A shorter one needs less memory, or less recomputation.
_SHARES = (0.25, 0.5, 0.75, 1.0)
_SHARES_WITH_CHUNKS = (0.5, 1.0)


def with_leads(work: Workload, option: Option) -> list[Option]:
    """Return the option itself, and then the same with ever longer leads before slow links."""
    placement = option.shape(work.mesh.pp).placement
    hops = by_hop(slow_links(work.transfer_s(placement)))
    if not hops or option.schedule == HOLDS_ALL:
        return [option]
    full = [hops[hop].lead if hop in hops else 0 for hop in pairwise(placement)]
    most = min(1.0, option.microbatches / max(1, sum(full)))  # a step has no more to run ahead
    options = [option]
    for share in _SHARES if option.chunks == 1 else _SHARES_WITH_CHUNKS:
        totals = [math.floor(share * most * total + 0.5) for total in accumulate(full, initial=0)]
        if totals[-1]:
            links = tuple(after - before for before, after in pairwise(totals))
            options.append(option._replace(lead=Lead(option.lead.trunks, links)))
    return list(dict.fromkeys(options))


def leads_by_stage(option: Option, stages: int) -> list[float]:
    """The further microbatches that each stage stashes for the links after its chunks."""
    placement = option.shape(stages).placement
    further = [0.0] * stages
    for chunk, stage in enumerate(placement):
        further[stage] += sum(option.lead.links[chunk:]) / option.chunks
    return further


def occupied_s(work: Workload, option: Option) -> float:
    """For how long a step occupies the busiest port, which no cuts can change."""
    placement = option.shape(work.mesh.pp).placement
    return option.microbatches * busiest_port_s(slow_links(work.transfer_s(placement)), placement)


def span_over_links_s(work: Workload, option: Option, free_s: float, passage_s: float) -> float:
    """Estimate the span with even cuts, from that with free transfers.

    `passage_s` is the work that one microbatch waits for, on its way out and back.
    """
    stages = work.mesh.pp
    placement, split = option.shape(stages)
    transfer_s = work.transfer_s(placement)
    if not slow_links(transfer_s):
        return free_s
    # A split backward has work to do while its last gradient is on the way.
    filling_s = (2 - split) * sum(transfer_s[: stages - 1])
    round_trip_s = passage_s + 2 * sum(transfer_s)
    spans_s = [free_s + filling_s, round_trip_s, occupied_s(work, option) + passage_s]
    if option.chunks == 1 and option.schedule != HOLDS_ALL:
        # Two neighbours have only so many microbatches between them, each for a round trip.
        leads = option.lead.links or (0,) * len(transfer_s)
        period_s = max(
            2 * (passage_s / stages + time_s) / (2 + option.lead.trunks + lead)
            for time_s, lead in zip(transfer_s, leads, strict=True)
        )
        later = option.microbatches - stages - option.lead.trunks - sum(leads)
        spans_s.append(round_trip_s + later * period_s)
    return max(spans_s)
