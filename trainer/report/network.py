"""The hosts and links that a plan assumes, in sentences."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from trainer.console import wording
from trainer.planning.network import GBIT, Link, Network
from trainer.planning.plan import Plan
from trainer.schedule.links import FAR_S

_MOST_NAMED = 4


def about_network(plan: Plan, hosts: Sequence[str] | None) -> Iterator[str]:
    """`hosts` names each rank's host."""
    if network := plan.network:
        yield f"The plan assumes {_hosts(network)}{_usual(network)}."
        names = [name for name, _ in groupby(hosts or ())]
        count = len(network.filled(network.devices))
        names = names if len(names) == count else [f"host {number}" for number in range(count)]
        listed = [entry for entry in network.listed if entry[1] < count]
        listed.sort(key=lambda entry: entry[2].bytes_per_s)
        for one, other, link in listed[:_MOST_NAMED]:
            yield f"The link between {names[one]} and {names[other]} carries {_rate(link)}."
    if further := sum(plan.layout.schedule.lead.links):
        yield f"To hide slow links, stage 0 runs {further} more forward{'s' * (further > 1)} ahead."


def _hosts(network: Network) -> str:
    sizes = network.filled(network.devices)
    if len(set(sizes)) == 1:
        return f"{len(sizes):,} hosts of {sizes[0]} device{'s' * (sizes[0] > 1)}"
    if len(sizes) > _MOST_NAMED:
        return f"{len(sizes):,} hosts of {min(sizes)} to {max(sizes)} devices"
    return f"hosts of {', '.join(map(str, sizes[:-1]))} and {sizes[-1]} devices"


def _usual(network: Network) -> str:
    count = len(network.filled(network.devices))
    if len(network.listed) >= count * (count - 1) // 2:
        return ""
    each = "host" if network.usual.is_shared else "device"
    return f", and a network that carries {_rate(network.usual)} for each {each}"


def _rate(link: Link) -> str:
    gbit = link.bytes_per_s / GBIT
    rate = f"{float(f'{gbit:.3g}'):,g} Gbit/s" if gbit >= 1 else f"{1000 * gbit:.3g} Mbit/s"
    return rate + f", with a delay of {wording.seconds(link.delay_s)}" * (link.delay_s >= FAR_S)
