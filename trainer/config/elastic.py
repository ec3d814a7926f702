"""`launcher.min_nodes`: what a config keeps when its job goes on with other hosts."""

from dataclasses import replace

from trainer.config.schema import Config
from trainer.errors import InputError


def check_min_nodes(config: Config) -> None:
    launcher = config.launcher
    if not launcher.min_nodes:
        return
    given = f"launcher.min_nodes={launcher.min_nodes}"
    if not config.checkpoint.enabled:
        raise InputError(
            f"{given} goes on from the last checkpoint, and checkpoint.enabled=false writes none. "
            "Leave one of them out."
        )
    if config.schedule.microbatches and not config.train.global_batch_size:
        raise InputError(
            f"{given} keeps the global batch when the mesh changes, and with schedule.microbatches="
            f"{config.schedule.microbatches} alone it would follow the mesh. Give "
            "train.global_batch_size."
        )
    if launcher.kind == "slurm" and launcher.min_nodes > (launcher.nodes or 1):
        raise InputError(
            f"{given} is more than launcher.nodes={launcher.nodes or 1}. Lower the first, or "
            "raise the second."
        )


def with_open_layout(config: Config) -> Config:
    """Leave to the planner all that was chosen for other devices. The mathematics stays."""
    partition = config.partition
    hardware = config.hardware
    budget = config.memory.budget_gib
    per_node = None if isinstance(hardware.devices_per_node, list) else hardware.devices_per_node
    return replace(
        config,
        mesh=replace(config.mesh, pp=None, tp=None, dp=None, cp=None, ep=None),
        schedule=replace(config.schedule, microbatches=None),
        train=replace(config.train, micro_batch_size=None),
        partition=replace(
            partition,
            kind="profile" if partition.kind == "manual" else partition.kind,
            cuts=None,
            from_run=None,
        ),
        memory=replace(
            config.memory, budget_gib=min(budget) if isinstance(budget, list) else budget
        ),
        hardware=replace(
            hardware, devices=None, stages=None, devices_per_node=per_node, links=None
        ),
    )
