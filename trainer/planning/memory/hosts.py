"""What a job keeps in its hosts' memory: an offloaded optimizer, and background saves' copies."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from trainer.config.mesh import Mesh
from trainer.config.schema import Config
from trainer.console import wording
from trainer.errors import InputError
from trainer.models.units import ModelSpec
from trainer.planning.hardware import GIB, host_memory_gib, network_of, with_rates
from trainer.planning.memory.state import ModelState
from trainer.planning.network import Network
from trainer.planning.plan import Plan
from trainer.planning.search.explain import duration, size

_NO_ROOM = "A host has no room for background saves"
SENT_BLOCK_BYTES = 16 << 20  # of a checkpoint that travels to the first host
# Rank 0 asks for a block, and hears its size. On gloo each message also waits for its receiver.
_DELAYS_A_BLOCK = 4


def check_offload(config: Config, model: ModelSpec, mesh: Mesh, room_gib: float | None) -> None:
    """Refuse hosts of `room_gib` that no cuts would leave room for the offloaded optimizer."""
    if config.memory.offload == "optimizer":
        state = ModelState(config, model, mesh)
        total_gib = state.full_copy_bytes(state.whole) * mesh.stage_size / GIB
        hosts = len(network_of(config).filled(mesh.size))
        _require_room(config, total_gib / hosts, room_gib)


def _require_room(config: Config, needed_gib: float, room_gib: float | None) -> None:
    if room_gib and needed_gib > room_gib:
        shared = " memory.zero=1," * (config.memory.zero == 0)
        raise InputError(
            f"memory.offload=optimizer needs {size(needed_gib)} of a host's memory for master "
            f"weights and moments, and the host has {size(room_gib)}. Use{shared} more hosts, or "
            "LoRA with lora.rank=16. To plan for larger hosts, set hardware.host_memory_gib."
        )


def with_host_memory(config: Config, model: ModelSpec, plan: Plan) -> Plan:
    """Give each stage its host memory, and say what offloading and background saves cost.

    Each of the two keeps an fp32 copy of a rank's masters and moments.
    """
    layout = plan.layout
    rates = with_rates(config)
    room_gib = host_memory_gib(config)
    network = network_of(config)
    assert rates.host_gb_per_s
    memory = replace(config.memory, zero=layout.zero)
    state = ModelState(replace(config, memory=memory), model, layout.mesh)
    copies_gib = []
    for stage in range(layout.mesh.pp):
        spans = [(layout.bounds[c], layout.bounds[c + 1]) for c in layout.schedule.chunks_of(stage)]
        copies_gib.append(state.full_copy_bytes(state.held(spans)) / GIB)
    offloads = config.memory.offload == "optimizer"
    saves = config.checkpoint.enabled and config.checkpoint.background and any(copies_gib)

    def saves_its_copy(rank: int) -> bool:
        """Without ZeRO, the first replica saves it all."""
        place = layout.mesh.place(rank)
        return bool(layout.zero or place.dp == place.cp == 0)

    def fullest_host_gib(saving: bool) -> float:
        hosts = [0.0] * len(network.filled(layout.mesh.size))
        for rank in range(layout.mesh.size):
            place = layout.mesh.place(rank)
            copies = offloads + (saving and saves_its_copy(rank))
            on_cpu = plan.stages[place.stage].memory_gib * (rates.device == "cpu")
            hosts[network.node(rank)] += copies * copies_gib[place.stage] + on_cpu
        return max(hosts)

    bill = list(plan.bill)
    warnings = [text for text in plan.warnings if not text.startswith(_NO_ROOM)]
    if offloads:
        needed_gib = fullest_host_gib(False)
        _require_room(config, needed_gib, room_gib if plan.fits else None)
        update_s = max(stage.optimizer_s for stage in plan.stages)
        bill.append(
            f"The offloaded optimizer takes up to {size(needed_gib)} of a host's memory, and "
            f"{wording.seconds(update_s)} of each step."
        )
    if saves and room_gib and (needed_gib := fullest_host_gib(True)) > room_gib:
        saves = not offloads  # a copy that is never made would hide what offloading takes
        warnings.append(
            f"{_NO_ROOM}: its ranks would need {size(needed_gib)} of its {size(room_gib)}. "
            "Training will wait for each save, as under checkpoint.background=false."
        )
    elif saves:
        stall_s = max(copies_gib) * GIB / (rates.host_gb_per_s * 1e9)
        bill.append(
            f"A save stops training for about {wording.seconds(stall_s)}, to copy up to "
            f"{size(max(copies_gib))} a rank to its host's memory."
        )
    if config.checkpoint.enabled and plan.network and config.launcher.kind != "slurm":
        parts_gib = [
            copies_gib[layout.mesh.place(rank).stage] * saves_its_copy(rank)
            for rank in range(layout.mesh.size)
        ]
        bill.extend(_about_sending(plan.network, parts_gib))
    stages = (
        replace(stage, host_memory_gib=(offloads + saves) * own)
        for stage, own in zip(plan.stages, copies_gib, strict=True)
    )
    return replace(plan, stages=tuple(stages), bill=tuple(bill), warnings=tuple(warnings))


def _about_sending(network: Network, parts_gib: Sequence[float]) -> Iterator[str]:
    """`parts_gib` is what each rank saves. Those of other hosts reach rank 0 one after another."""
    sent_gib = 0.0
    total_s = 0.0
    for rank, part_gib in enumerate(parts_gib):
        if node := network.node(rank):
            link = network.link(0, node)
            blocks = math.ceil(part_gib * GIB / SENT_BLOCK_BYTES)
            sent_gib += part_gib
            total_s += part_gib * GIB / link.bytes_per_s + blocks * _DELAYS_A_BLOCK * link.delay_s
    if sent_gib:
        yield (
            f"If the hosts do not share run.dir, a save sends {size(sent_gib)} to the first one, "
            f"which takes at least {duration(total_s)}."
        )
