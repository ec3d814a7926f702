"""Cuts the pipeline again while it runs. Every rank makes every call, in the same order."""

import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from trainer.checkpoint.collective_io import on_all, on_first, say_once
from trainer.checkpoint.snapshot import lack_of_room
from trainer.diagnosis.recutting import Proposal, RecutPolicy
from trainer.engine.engine import Engine
from trainer.engine.moving import Parked, release_engine, state_bytes
from trainer.models.units import ModelSpec
from trainer.planning.hardware import GIB
from trainer.planning.plan import Plan
from trainer.planning.planner import with_batch
from trainer.runs.recuts import Recut
from trainer.schedule.records import StepRecord
from trainer.training.offloading import offloaded_bytes
from trainer.training.session import Session


class Rebalancer:
    """`plan` is the newest one for the full global batch, and `present` the one that is running.

    Before any state moves, all ranks call `make_room`, and rank 0 gives `store` the re-cuts and
    the new plan.
    """

    def __init__(
        self,
        session: Session,
        model: ModelSpec,
        plan: Plan,
        recuts: Sequence[Recut] = (),
        make_room: Callable[[], None] = lambda: None,
        store: Callable[[Sequence[Recut], Plan], None] = lambda recuts, plan: None,
    ) -> None:
        self._session = session
        self._model = model
        self._world = session.world
        self._make_room = make_room
        self._store = store
        self._gave_up = False
        self._has_failed = False
        self.plan = self.present = plan
        self.policy = RecutPolicy(session.config, model, plan, recuts)

    @property
    def recuts(self) -> list[Recut]:
        """Only rank 0 knows their measured gains."""
        return self.policy.recuts

    def reschedule(self, present: Plan) -> None:
        self.present = present
        self.policy.end_measuring()
        self.policy.reschedule(present)

    def after(self, record: StepRecord, steps_left: float) -> bool:
        """Cut again if that pays over the steps that are left, and return whether it did."""
        if self._gave_up:
            return False
        self._world.doing("waiting for rank 0 to plan" if self._world.rank else "planning")
        proposal = self._propose(record, steps_left) if self._world.rank == 0 else None
        proposal = self._world.broadcast(proposal)
        return proposal is not None and self.move(record.step, proposal)

    def _propose(self, record: StepRecord, steps_left: float) -> Proposal | None:
        try:
            self.policy.observe(record)
            return self.policy.propose(steps_left)
        except Exception:  # a fault in the advice must not end the run
            if not self._has_failed:
                traceback.print_exc()
            self._has_failed = True
            return None

    def move(self, step: int, proposal: Proposal) -> bool:
        """Go on after `step` with the proposal's plan. Return False if there is no room to."""
        session = self._session
        world = self._world
        model = self._model
        began = time.perf_counter()
        size = session.layout.global_batch_size
        recut = self.policy.recut(step, proposal)
        resized = partial(with_batch, session.config, model, proposal.plan, size)
        present = on_first(world, resized)
        self._make_room()
        if lack := self._lack_of_room_to_offload(proposal.plan):
            return self._give_up(
                f"found cuts that the offloaded optimizer cannot follow: {lack} that would move "
                "there",
                "Free memory on that host.",
            )
        in_memory = self._has_room(proposal.plan)
        parked = list[Parked]()
        try:
            on_all(world, lambda: parked.append(Parked(session.engine, model, in_memory)))
            on_first(world, partial(self._store, [*self.recuts, recut], proposal.plan))
        except OSError as error:
            return self._give_up(
                f"could not write what a re-cut needs: {error.strerror}",
                f"Make room in run.dir and in {tempfile.gettempdir()}, or set TMPDIR to a larger "
                "disk.",
            )
        world.doing("building its stage")
        del session.engine
        release_engine()
        world.barrier()  # a stage that grows needs what the others on its host have freed
        session.engine = Engine(session.config, model, present.layout, world, weights=None)
        parked.pop().restore(session.engine)
        world.barrier()
        self.plan = proposal.plan
        self.present = present
        stall_s = round(time.perf_counter() - began, 3)
        self.policy.moved(replace(recut, stall_s=stall_s), self.plan, present)
        session.engine.watch.laps()
        return True

    def _give_up(self, reason: str, way_out: str) -> bool:
        self._gave_up = True
        say_once(
            self._world,
            f"Warning: partition.rebalance=true {reason}. The run keeps its cuts until it is "
            f"resumed. {way_out}",
        )
        return False

    def _lack_of_room_to_offload(self, new: Plan) -> str | None:
        """Describe a host that cannot hold its stages' optimizer state under the new cuts."""
        config = self._session.config
        if config.memory.offload == "none":
            return None
        size = partial(offloaded_bytes, config, self._model, self._world)
        growth = size(new.layout) - size(self.plan.layout)
        return lack_of_room(self._world, growth, config.hardware.host_memory_gib)

    def _has_room(self, new: Plan) -> bool:
        """Return whether this rank's state may wait in host memory."""
        engine = self._session.engine
        config = self._session.config
        size = state_bytes(engine, self._model)
        stages = [plan.stages[engine.place.stage] for plan in (self.plan, new)]
        old_gib, new_gib = (s.weights_gib + s.gradients_gib + s.optimizer_gib for s in stages)
        growth_gib = stages[1].host_memory_gib - stages[0].host_memory_gib
        fits = True
        if self._world.device.type == "cpu":  # there the budget is one of host memory
            fits = max(old_gib, new_gib) + size / GIB <= stages[1].budget_gib
            growth_gib += new_gib - old_gib
        needed = size * fits + int(max(0.0, growth_gib) * GIB)
        return not lack_of_room(self._world, needed, config.hardware.host_memory_gib) and fits
