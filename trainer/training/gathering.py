"""Brings the ranks' measurements of a step to rank 0.

Usually they are gathered after the update. Over a far link that would hold up the next step for a
round trip. So there they leave before the update, with the last step's time for the optimizer.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from trainer.engine.engine import StepResult
from trainer.engine.timings import RankTimings
from trainer.nn.batch import Batch
from trainer.planning.plan import Layout
from trainer.training.session import Session

_SCHEDULER_COUNTS = Path("/proc/thread-self/schedstat")


def core_wait_s() -> float:
    """Return how long this thread has waited for a core so far, or 0 if Linux does not say."""
    try:
        return int(_SCHEDULER_COUNTS.read_bytes().split()[1]) / 1e9
    except (OSError, IndexError, ValueError):
        return 0.0


class Gathering:
    """`has_news` says whether this rank has a reason to stop or to save after the step."""

    def __init__(self, session: Session, has_news: Callable[[], bool]) -> None:
        self._session = session
        self._has_news = has_news
        self._layout: Layout | None = None  # this and the next are the last step's
        self._optimizer_s = 0.0

    def train(self, batches: Sequence[Batch], lr: float) -> tuple[StepResult, list[RankTimings]]:
        """Take a step. Rank 0 gets every rank's timings, and the others get none."""
        session = self._session
        waited_s = core_wait_s()
        ranks: list[RankTimings] = []

        def with_core_wait(timings: RankTimings) -> RankTimings:
            totals = replace(timings.totals, core_wait_s=core_wait_s() - waited_s)
            return timings._replace(totals=totals)

        def gather(timings: RankTimings) -> None:
            session.world.doing("waiting for the other ranks' measurements")
            ranks.extend(session.world.gather(timings))

        def report(timings: RankTimings) -> bool:
            gather(_with_update(with_core_wait(timings), self._optimizer_s))
            return self._has_news()

        # A layout's first step has no earlier time for the optimizer, and no peak of memory.
        is_early = session.layout.has_far_link and session.layout is self._layout
        result = session.train(batches, lr, report if is_early else None)
        own = with_core_wait(result.timings)
        self._layout = session.layout
        self._optimizer_s = own.totals.optimizer_s
        if not is_early:
            gather(own)
        elif ranks:
            ranks = [own, *(_waiting_until(each, own.totals.step_s) for each in ranks[1:])]
        return result, ranks


def _with_update(timings: RankTimings, optimizer_s: float) -> RankTimings:
    totals = timings.totals
    step_s = totals.step_s + optimizer_s - totals.optimizer_s
    return timings._replace(totals=replace(totals, step_s=step_s, optimizer_s=optimizer_s))


def _waiting_until(timings: RankTimings, step_s: float) -> RankTimings:
    """Add the wait for the step's sums, which a rank cannot know before them."""
    totals = timings.totals
    wait_s = max(0.0, totals.wait_s + step_s - totals.step_s)
    return timings._replace(totals=replace(totals, step_s=step_s, wait_s=wait_s))
