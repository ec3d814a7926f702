"""Checks an offloaded optimizer against what the real hosts have free, which no plan can know."""

from trainer.checkpoint.snapshot import lack_of_room
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.models.units import ModelSpec
from trainer.parallel.world import World
from trainer.planning.memory.state import ModelState
from trainer.planning.plan import Layout


def offloaded_bytes(config: Config, model: ModelSpec, world: World, layout: Layout) -> int:
    """The size of this rank's master weights and moments."""
    chunks = layout.schedule.chunks_of(layout.mesh.place(world.rank).stage)
    state = ModelState(config, model, layout.mesh)
    held = state.held([(layout.bounds[chunk], layout.bounds[chunk + 1]) for chunk in chunks])
    return int(state.full_copy_bytes(held))


def require_room_to_offload(config: Config, model: ModelSpec, layout: Layout, world: World) -> None:
    """Every rank calls this before it builds its engine, and all raise the same error."""
    if config.memory.offload != "optimizer":
        return
    if lack := lack_of_room(world, offloaded_bytes(config, model, world, layout), None):
        raise InputError(
            f"memory.offload=optimizer does not fit: {lack} that its ranks' master weights and "
            "moments need. Free memory there or ask the scheduler for more, use more hosts, or "
            "train with lora.rank=16."
        )
