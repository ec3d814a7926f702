"""What a rank's tensors may take: its device's memory, less a reserve."""

from trainer.config.mesh import Mesh
from trainer.config.schema import Config, HardwareConfig
from trainer.optimizers import optimizer_of
from trainer.planning.hardware import GIB, unlike_stages, with_rates
from trainer.planning.network import Network
from trainer.schedule.links import FAR_S

_MOST_USED = {"cuda": 0.9, "cpu": 0.8}
# What a GPU holds beside a rank's tensors.
_CONTEXT_GIB = 1.5  # CUDA's context, the loaded kernels, and the workspaces of cuBLAS and cuDNN
_COMMUNICATOR_GIB = 0.5  # NCCL's buffers for one group of ranks
# A slow link's second group takes over one direction's buffers, and adds only those of its ring.
_SECOND_GROUP_GIB = 0.1
# An all-to-all has buffers for each peer, on each of its channels. NCCL takes 32 channels over
# NVLink, which makes the 3.3 GB that it was seen to take on 8 H100s, and up to 4 over other links.
_CHANNEL_GIB = 14 / 1024
_NVLINK_CHANNELS = 32
_OTHER_CHANNELS = 4
_NVLINK_GB_PER_S = 100  # PCIe is slower
_FRAGMENTED = 0.05  # the share of the card that the allocator may hold unused


def slow_neighbours(hardware: HardwareConfig, mesh: Mesh) -> int:
    """The most links of one stage that a plan may find slow, and give a second group."""
    if (hardware.p2p_latency_ms or 0.0) / 1e3 >= FAR_S:
        return min(mesh.pp - 1, 2)
    network = Network.of(hardware)
    if network.is_all_fast or network.node(mesh.size - 1) == 0:
        return 0

    def crossings(stage: int) -> int:
        others = {(stage - 1) % mesh.pp, (stage + 1) % mesh.pp} - {stage}
        return sum(bool(network.path(mesh, stage, other).nodes) for other in others)

    return max(map(crossings, range(mesh.pp)))


def communicators(mesh: Mesh, experts: bool = False, matrices: bool = False) -> int:
    """The most groups that one rank of this mesh uses on its device, if no link is slow."""
    links = min(mesh.pp - 1, 2)
    tied_weights = mesh.pp > 1
    shared_heads = mesh.tp > 2
    deepspeeds_own = 1
    matrix_owners = matrices and mesh.stage_size > 1
    axes = ["tp", "cp", "replicas", *(["ep", "expert_replicas"] if experts or mesh.ep > 1 else [])]
    # Axes that join the same ranks share one group.
    groups = {(mesh.axes[axis], mesh.strides[axis]) for axis in axes if mesh.axes[axis] > 1}
    return links + tied_weights + shared_heads + len(groups) + deepspeeds_own + matrix_owners


def all_to_all_gib(hardware: HardwareConfig, mesh: Mesh) -> float:
    """What NCCL holds on one GPU for the all-to-alls of cp and ep."""
    assert hardware.intra_node_gb_per_s
    node = Network.of(hardware).largest
    has_nvlink = hardware.intra_node_gb_per_s >= _NVLINK_GB_PER_S
    channels = 0
    for size, stride in {(mesh.axes[axis], mesh.strides[axis]) for axis in ("cp", "ep")}:
        in_node = min(size, max(1, node // stride))
        nvlink_peers = in_node - 1 if has_nvlink else 0
        channels += _NVLINK_CHANNELS * nvlink_peers + _OTHER_CHANNELS * (size - 1 - nvlink_peers)
    return channels * _CHANNEL_GIB


def budget_bytes(config: Config, mesh: Mesh, stage: int = 0) -> float:
    """What the tensors of one of a stage's ranks may take."""
    if given := config.memory.budget_gib:
        return (given[stage] if isinstance(given, list) else given) * GIB
    hardware = with_rates(config, mesh, stage)
    assert hardware.device and hardware.memory_gib
    node = Network.of(hardware).largest
    most_gib = hardware.memory_gib * _MOST_USED[hardware.device]
    if hardware.device == "cpu":
        return most_gib * GIB / min(mesh.size, node)
    matrices = bool(optimizer_of(config.optim).matrix_rule)
    experts = bool(config.mesh.ep or config.model.experts)
    nccl_gib = _COMMUNICATOR_GIB * communicators(mesh, experts, matrices)
    nccl_gib += _SECOND_GROUP_GIB * slow_neighbours(hardware, mesh) + all_to_all_gib(hardware, mesh)
    if matrices:  # their group has few channels, and peers in other nodes share their buffers
        near_peers = min(mesh.stage_size, node) - 1
        nccl_gib += near_peers * _OTHER_CHANNELS * _CHANNEL_GIB
    left_gib = hardware.memory_gib * (1 - _FRAGMENTED) - _CONTEXT_GIB - nccl_gib
    return max(0.0, min(most_gib, left_gib)) * GIB


def budgets_bytes(config: Config, mesh: Mesh) -> tuple[float, ...]:
    """The budget of each stage."""
    if isinstance(config.memory.budget_gib, list) or unlike_stages(config, mesh):
        return tuple(budget_bytes(config, mesh, stage) for stage in range(mesh.pp))
    return (budget_bytes(config, mesh),) * mesh.pp
