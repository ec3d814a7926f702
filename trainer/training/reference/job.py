"""A job's reference or teacher, from its weights to its examples' columns.

Every rank makes every call, in the same order.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from rich.filesize import decimal

from trainer.checkpoint.collective_io import on_first, say_once
from trainer.checkpoint.holding import Holds
from trainer.checkpoint.loading import CheckpointLoader, held_reader
from trainer.checkpoint.manifest import Checkpoint
from trainer.config.mesh import Mesh
from trainer.config.schema import Config
from trainer.data.prepare import open_data
from trainer.data.sequences import Dataset
from trainer.engine.moving import release_engine
from trainer.losses.registry import loss_of
from trainer.models.units import ModelSpec
from trainer.parallel.world import World
from trainer.planning.forward import ForwardPlan
from trainer.tracking.progress import Countdown
from trainer.training.profiles import with_shared_budgets
from trainer.training.reference.cost import fitting_plan
from trainer.training.reference.forward import ForwardPass, scoring_engine
from trainer.training.reference.hosts import shared_index, taking_turns
from trainer.training.reference.identity import find_again, identify, store_key
from trainer.training.reference.store import Index, Store, stored_bytes
from trainer.training.reference.survey import Sets, Survey, survey


class Interrupted(Exception):
    """All ranks raise this on a stop signal, once their results so far are stored."""

    def __init__(self, signal: int, name: str) -> None:
        super().__init__(f"Stopped while {name} was computed. The results so far are stored.")
        self.signal = signal


class Reference:
    """`start` is the checkpoint that the job loads, and `is_trained` whether this run wrote it.

    If the run's steps are `compiled`, so is the pass of its first weights, to round alike.
    """

    def __init__(
        self,
        config: Config,
        model: ModelSpec,
        world: World,
        start: Checkpoint | None = None,
        is_trained: bool = False,
        compiled: bool = False,
    ) -> None:
        self._config = config
        self._world = world
        self._start = start
        self._is_trained = is_trained
        config = with_shared_budgets(config, world)
        config = replace(config, model=replace(config.model, compile=compiled))
        world.doing(
            "waiting for rank 0 to identify weights" if world.rank else "identifying weights"
        )
        found = on_first(world, partial(identify, config, model, start, is_trained, world.doing))
        self.scorer, self.identity = found
        self._store = Store(store_key(*found), self.scorer.top)

    def compute(
        self,
        sets: Sequence[Dataset],
        begin: Callable[[], None] = lambda: None,
        stop_signal: Callable[[], int] = lambda: 0,
    ) -> Index:
        """Compute what the store lacks for one epoch of each set, and return the index of it all.

        `begin` is called before any work, once nothing is left to refuse.
        """
        world = self._world
        scorer = self.scorer
        examples = Sets(sets)
        wanted = survey(world, examples, scorer.top)
        stored = partial(shared_index, world, self._store, wanted, scorer.name)
        index = stored()
        missing = wanted.select(~index.holds(wanted.keys))
        if not len(missing.keys):
            say_once(world, f"The results of {scorer.name} are in {self._store.folder} already.")
            return index
        longest = int(missing.longest.max())
        on_first(world, partial(scorer.check_fit, longest, int(missing.largest_ids.max())))
        plan = on_first(world, partial(fitting_plan, scorer, longest))

        def poll() -> None:
            if signal := world.largest(stop_signal()):
                raise Interrupted(signal, scorer.name)

        with ExitStack() as stack:
            loader = self._loader(stack.enter_context(Holds()))
            begin()
            lock = self._store.folder / f"{sets[0].fingerprint['data.path']}.lock"
            stack.enter_context(taking_turns(world, lock, scorer.name, poll))
            missing = wanted.select(~stored().holds(wanted.keys))  # another job may have added some
            if len(missing.keys):
                if plan.layout.mesh != Mesh.of(self._config.mesh):
                    stack.enter_context(world.temporary_groups())
                self._announce(plan, missing, len(wanted.keys))
                self._run(plan, loader, examples, missing, poll)
                release_engine()
                world.barrier()  # a rank needs what the others on its host or GPU have freed
        return stored()

    def _loader(self, holds: Holds) -> CheckpointLoader:
        world = self._world
        scorer = self.scorer
        first = None if scorer.teacher or self._is_trained else self._start
        if self._start and self._is_trained:
            facts = self._config, scorer, self.identity, self._start
            if place := on_first(world, partial(find_again, *facts, world.doing)):
                first = held_reader(world, holds)(place)
        return CheckpointLoader(scorer.config, scorer.model, world, first, False, holds)

    def _announce(self, plan: ForwardPlan, missing: Survey, wanted: int) -> None:
        count = len(missing.keys)
        size = decimal(stored_bytes(count, missing.rows.sum(), self.scorer.top))
        others = f" The other {wanted - count:,} are there already." * (count < wanted)
        say_once(
            self._world,
            f"Computing {self.scorer.name} for {count:,} example{'s' * (count > 1)}, on "
            f"{plan.layout.mesh}. The results take {size} in {self._store.folder}.{others}",
        )

    def _run(
        self,
        plan: ForwardPlan,
        loader: CheckpointLoader,
        examples: Sets,
        missing: Survey,
        poll: Callable[[], None],
    ) -> None:
        world = self._world
        scorer = self.scorer
        engine = scoring_engine(scorer, plan.layout, world, loader)
        forward = ForwardPass(scorer, engine, self._store)
        countdown = Countdown(scorer.name.removeprefix("the "), int(missing.sizes.sum()))
        try:
            for listed in missing.rounds(plan.round_tokens):
                poll()
                world.doing("reading data")
                forward.run(listed, examples.examples(listed))
                if world.rank == 0:
                    countdown.advance(int(listed.sizes.sum()))
        except Interrupted:
            forward.finish()
            raise
        forward.finish()


def data_with_reference(
    config: Config, model: ModelSpec, world: World, sequences: int, compiled: bool = False
) -> Dataset:
    """Open the training data of a job that loads no checkpoint and reads so many sequences.

    Those have the columns of the loss's reference or teacher, if it needs one.
    """
    data = open_data(config, model.vocab)[0]
    if not loss_of(config.loss).reference:
        return data
    reference = Reference(config, model, world, compiled=compiled)
    return data.annotated(reference.compute([data.distinct(0, sequences)]).attach)
