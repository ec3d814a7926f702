"""Sets up a training run on one rank: its data, checkpoints, plan, engine and records."""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from trainer import console
from trainer.backends.backend import backend_of
from trainer.checkpoint.collective_io import on_first, say_once
from trainer.checkpoint.manifest import Position
from trainer.checkpoint.resume import plan_inputs
from trainer.checkpoint.store import Checkpoints
from trainer.config.keys import show
from trainer.config.length import batch_size_at, last_sequence, run_length, sequences_left
from trainer.config.schema import Config
from trainer.config.stored import to_dict
from trainer.console import wording
from trainer.data.outcome import outcomes
from trainer.data.prepare import open_data, open_held_out
from trainer.losses.registry import loss_of
from trainer.parallel.world import World
from trainer.planning.bill import with_bill
from trainer.planning.plan import Plan
from trainer.planning.planner import with_batch
from trainer.report.plan import show_plan
from trainer.runs.files import RECUTS, as_json
from trainer.runs.recuts import Recut, StoredRecuts, read_recuts, write_recuts
from trainer.runs.run import has_completed
from trainer.schedule.records import StepRecord
from trainer.tracking.tracker import Tracker
from trainer.training.describe import describe
from trainer.training.evaluation import held_out
from trainer.training.offloading import require_room_to_offload
from trainer.training.rate import rate_notices
from trainer.training.rebalance import Rebalancer
from trainer.training.reference.job import Reference
from trainer.training.session import Session, shared_plan


def is_multiple(step: int, every: int) -> bool:
    """Return whether something that happens `every` so many steps is due. 0 means never."""
    return every > 0 and step % every == 0


class TrainingRun:
    """What the parts of the loop share. Only rank 0 has a tracker, and only once it has started.

    `plan` is the newest for the full batch. During a ramp, `session.layout` has the present one.
    """

    def __init__(self, config: Config, world: World) -> None:
        self.config = config
        self.world = world
        self.say = partial(say_once, world)
        self.model = describe(config)
        self.data = data = open_data(config, self.model.vocab)[0]
        self.held_out = open_held_out(config, self.model.vocab)
        self.checkpoints = Checkpoints(config, self.model, world, data.provenance, data.has_chats)
        self._plan_inputs = json.loads(json.dumps(plan_inputs(to_dict(config))))
        if data.has_examples:  # their plan is made for the lengths that they have
            self._plan_inputs["data"] = data.fingerprint
        self._stored = on_first(world, self._earlier_recuts)
        stored_plan = self._stored.plan or self.checkpoints.stored_plan
        self.plan = shared_plan(config, self.model, world, stored_plan)
        self.resumed = at = self.checkpoints.resumed or Position(0, 0, 0, {})
        self.reference = at.reference
        self.last_sequence = last_sequence(config.train, data.epoch_length)
        length = run_length(
            config, data.epoch_length, at.step, at.sequences, at.tokens, data.counted_tokens
        )
        assert length, "every composed config gives a length"
        self._length = length
        self.last_step = length.steps
        self.plan = self._billed(self.plan)
        self.steps = range(at.step + 1, self.last_step + 1)
        self.tracker: Tracker | None = None

    def _billed(self, plan: Plan) -> Plan:
        """The planner counts the run's length from step 1. Only rank 0 shows and stores a bill."""
        if self.world.rank or not self.checkpoints.resumed:
            return plan
        return with_bill(self.config, self.model, plan, self._length)

    def _earlier_recuts(self) -> StoredRecuts:
        """Return the re-cuts of earlier starts, unless this start begins the run anew."""
        folder = Path(str(self.config.run.dir))
        resumed = self.checkpoints.resumed
        if not resumed and (has_completed(folder) or not self.config.partition.rebalance):
            return StoredRecuts()
        recuts, plan = read_recuts(folder, self._plan_inputs)
        if not (resumed or plan):  # they are those of another job in the same folder
            return StoredRecuts()
        # Steps that were lost are taken again on the newest cuts.
        first = resumed.step + 1 if resumed else 1
        return StoredRecuts(tuple(replace(r, step=min(r.step, first)) for r in recuts), plan)

    def has_completed(self) -> bool:
        """Return whether no step is left and the records say so. Such a run is left untouched."""
        if self.steps:
            return False
        train = self.config.train
        step = self.resumed.step
        key = self._length.limit
        completed = self.world.broadcast(has_completed(Path(str(self.config.run.dir))))
        self.say(
            f"There is {'nothing to do' if completed else 'no step left'}: the run has reached "
            f"step {step:,}, and so the end of train.{key}={show(getattr(train, key))}. "
            f"To train on, raise train.{key}. To start anew, use another run.dir."
        )
        return completed

    def start(
        self, agree: Callable[[dict[str, str]], None], stop_signal: Callable[[], int]
    ) -> None:
        """Build the engine, load its state, check that the ranks agree, and open the records."""
        config = self.config
        layout = self.plan.layout
        hosts = self.world.gather(self.world.host)
        if self.world.rank == 0:
            show_plan(self.plan, self.model, console.terminal(), hosts, brief=True)
            rate = rate_notices(config.optim, self.steps, layout.global_batch_size)
            for line in (*self.data.summary, *rate, *backend_of(self.model).notices(config)):
                console.say(line)
        require_room_to_offload(config, self.model, layout, self.world)
        digest = hashlib.sha256(repr(layout).encode()).hexdigest()[:16]
        data = repr(sorted(self.data.fingerprint.items()))
        begin = partial(agree, backend_of(self.model).versions() | {"plan": digest, "data": data})
        if loss_of(config.loss).reference:
            self._add_reference(begin, stop_signal)
        weights = self.checkpoints.weights
        self.session = Session(config, self.model, layout, self.world, weights, self.data)
        self.checkpoints.load(self.session.engine.store)
        begin()
        recuts = self._stored.recuts
        make_room = self.checkpoints.drop_snapshot
        self.rebalancer = Rebalancer(
            self.session, self.model, self.plan, recuts, make_room, self._store_recuts
        )
        if self.world.rank == 0:
            if not recuts:
                Path(str(config.run.dir), RECUTS).unlink(missing_ok=True)
            self.tracker = Tracker(config, self.model, self.plan, self.steps.start, self.last_step)
            if recuts:  # this start may have changed their steps, or the plan
                self._store_recuts(recuts, self.plan)
            listed = [recut.to_json() for recut in recuts]
            self.tracker.note(
                data=as_json(outcomes(config, self.model.vocab)),
                data_from_step=self.resumed.data_from_step,
                recuts=listed,
            )
        self.world.barrier()
        self.session.engine.watch.laps()

    def _add_reference(self, begin: Callable[[], None], stop_signal: Callable[[], int]) -> None:
        """Give all the examples that are still to be read the columns of the loss's reference."""
        config = self.config
        layout = self.plan.layout
        at = self.resumed
        resumes = bool(self.checkpoints.resumed)
        start = self.checkpoints.start
        reference = Reference(config, self.model, self.world, start, resumes, layout.compiled)
        self.reference = as_json(reference.identity)
        first = max(0, at.sequences - layout.global_batch_size)  # that batch may test the weights
        end = at.sequences + sequences_left(config.train, at.step, self.last_step)
        end = min(end, max(at.sequences, self.last_sequence or end))
        samples = held_out.samples(self.held_out, config, layout.global_batch_size)
        sets = [self.data.distinct(first, end - first), *samples.values()]
        attach = reference.compute(sets, begin, stop_signal).attach
        self.data = self.data.annotated(attach)
        self.held_out = {name: each.annotated(attach) for name, each in self.held_out.items()}

    def set_batch_size(self, step: int) -> None:
        """Follow `train.batch_ramp`. The cuts and the engine stay as they are."""
        size = batch_size_at(self.config.train, step)
        if size == self.session.layout.global_batch_size:
            return
        self.world.doing("waiting for rank 0 to plan" if self.world.rank else "planning")
        resized = partial(with_batch, self.config, self.model, self.plan, size)
        plan = on_first(self.world, resized)
        self.session.engine.reschedule(plan.layout)
        self.rebalancer.reschedule(plan)
        if self.tracker:
            self.tracker.reschedule(plan)
        self.say(f"From step {step:,}, the global batch is {size:,} (train.batch_ramp).")
        self.session.engine.watch.laps()

    def rebalance(self, record: StepRecord) -> None:
        """Under `partition.rebalance`, cut again after this step if that pays."""
        if not self.config.partition.rebalance:
            return
        left = sequences_left(self.config.train, record.step, self.last_step)
        if self.rebalancer.after(record, left / self.session.layout.global_batch_size):
            self.plan = self._billed(self.rebalancer.plan)
            if self.tracker:
                self.tracker.replace_plan(self.plan)
                self.tracker.reschedule(self.rebalancer.present)
        self._show_recuts()

    def _store_recuts(self, recuts: Sequence[Recut], plan: Plan) -> None:
        assert self.tracker
        write_recuts(self.tracker.folder, recuts, plan.to_json(), self._plan_inputs)

    def _show_recuts(self) -> None:
        """Record a re-cut when it is made, and again when its gain has been measured."""
        recuts = tuple(self.rebalancer.recuts)
        if self.tracker and recuts != self._stored.recuts:
            self._stored = StoredRecuts(recuts)
            self.say(wording.recut(recuts[-1].to_json()))
            self.tracker.note(recuts=[recut.to_json() for recut in recuts])
            with suppress(OSError):  # the plan is there already
                self._store_recuts(recuts, self.plan)

    def log(self, record: StepRecord, evaluation_follows: bool = False) -> None:
        if self.tracker:
            self.tracker.log(record, evaluation_follows)

    def close(self, status: str, cause: str | None = None) -> None:
        if self.tracker:
            if status != "failed":  # a failure may have come in the middle of a move
                self.rebalancer.policy.end_measuring()
                self._show_recuts()
            self.tracker.close(status, cause)
