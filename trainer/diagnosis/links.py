"""The slow links that a run has shown, as the planner takes them."""

from collections.abc import Mapping

from trainer.config.schema import Config
from trainer.diagnosis.evidence import Evidence
from trainer.diagnosis.sample import StagePair
from trainer.planning.costs.workload import Workload
from trainer.planning.network import Link, link_entry


def described_links(
    config: Config, evidence: Evidence, slow: Mapping[StagePair, float]
) -> tuple[tuple[float, ...], ...]:
    """Return `hardware.links` for transfers of so many seconds, or nothing if one stays in a host.

    As much of a transfer's time is put down to the link's rate as the arrivals allow, since a
    longer lead hides that less well than a delay.
    """
    plan = evidence.plan
    if not (network := plan.network):
        return ()
    work = Workload.of_plan(config, evidence.model, plan)
    size_bytes = 0 if work.emulated else work.boundary_bytes
    entries = {tuple(sorted(entry[:2])): entry for entry in config.hardware.links or ()}
    for pair, transfer_s in sorted(slow.items(), key=lambda item: item[1]):
        path = network.path(plan.layout.mesh, *pair)
        if not path.nodes:
            return ()
        busy_s = evidence.busy_s(pair) if size_bytes else 0.0
        bytes_per_s = size_bytes / busy_s if busy_s else path.bytes_per_s
        senders = min(plan.layout.mesh.stage_size, network.largest)
        link = Link(bytes_per_s * (path.sharers or senders), transfer_s - busy_s, is_shared=True)
        entries[path.nodes] = link_entry(*path.nodes, link)
    return tuple(map(tuple, entries.values()))
