"""Finds out about a job's hosts and their links before it is planned, so nothing has to be set."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate, groupby, pairwise

import torch

from trainer.config.mesh import Mesh
from trainer.config.schema import Config
from trainer.models.units import ModelSpec
from trainer.parallel.link_timing import LinkEnd, Reading
from trainer.parallel.world import World
from trainer.planning.costs.rates import value_bytes
from trainer.planning.hardware import own_gpu, with_hosts
from trainer.planning.network import FAST_BYTES_PER_S, Link, link_entry
from trainer.schedule.links import FAR_S

_MOST_HOSTS = 32  # a larger cluster has a preset from `doctor`, and starts without this
_LEAST_BYTES = 2**20
_MOST_BYTES = 2**24

HostPair = tuple[int, int]  # the lower number first


def on_real_gpus(config: Config, world: World) -> Config:
    """Tell this process's planner of the other hosts' GPUs, as the launcher's was told."""
    if world.device.type != "cuda":
        return config
    own = world.host, own_gpu(config, world.device.index or 0)
    hosts, gpus = zip(*world.all_gather(own), strict=True)
    return with_hosts(config, hosts, gpus)


def with_measured_links(config: Config, model: ModelSpec, world: World) -> Config:
    """Add the slow links to `hardware.links`, unless the config describes them. On all ranks."""
    hardware = config.hardware
    sizes = [len(list(ranks)) for _, ranks in groupby(world.all_gather(world.host))]
    if hardware.network_gbit_per_s or not 1 < len(sizes) <= _MOST_HOSTS:
        return config
    given = hardware.links or []
    listed = {tuple(sorted(entry[:2])) for entry in given}
    pairs = sorted(used_pairs(sizes, Mesh.of(config.mesh)) - listed)
    sequence_bytes = config.data.seq_len * model.hidden * value_bytes(config)
    size_bytes = min(max(sequence_bytes, _LEAST_BYTES), _MOST_BYTES)
    first_ranks = list(accumulate(sizes, initial=0))
    world.doing("timing the links between the hosts")
    own: dict[HostPair, Reading] = {}
    with world.temporary_groups():
        for pair in in_rounds(pairs):
            ranks = [first_ranks[host] for host in pair]
            group = world.group(ranks, link=True)
            if world.rank in ranks:
                wire = world.device if world.on_nccl else torch.device("cpu")
                own[pair] = LinkEnd(sum(ranks) - world.rank, group, wire).measure(size_bytes)
        readings = world.all_gather(own)
    slow = []
    for pair in pairs:
        ends = [readings[first_ranks[host]][pair] for host in pair]
        bytes_per_s = min(end.gb_per_s for end in ends) * 1e9
        delay_s = min(end.latency_us for end in ends) / 1e6
        if delay_s >= FAR_S or bytes_per_s < FAST_BYTES_PER_S[world.device.type]:
            slow.append(link_entry(*pair, Link(bytes_per_s, delay_s, is_shared=True)))
    return replace(config, hardware=replace(hardware, links=[*given, *slow] or None))


def used_pairs(sizes: list[int], mesh: Mesh) -> set[HostPair]:
    """The hosts that are neighbours in the job's ring of ranks, or in the ring of a pipeline."""
    hosts = [host for host, size in enumerate(sizes) for _ in range(size)]
    rings = [range(mesh.size), *mesh.groups("pp")]
    steps = ((hosts[a], hosts[b]) for ring in rings for a, b in pairwise([*ring, ring[0]]))
    return {(min(step), max(step)) for step in steps if step[0] != step[1]}


def in_rounds(pairs: Iterable[HostPair]) -> list[HostPair]:
    """Sort the pairs so that those which share no host are timed at once."""
    rounds: list[list[HostPair]] = []
    for pair in pairs:
        free = (each for each in rounds if not any({*pair} & {*other} for other in each))
        if found := next(free, None):
            found.append(pair)
        else:
            rounds.append([pair])
    return [pair for each in rounds for pair in each]
