"""How long NCCL's kernels would spin beside the products, in a model of the GPU's streams.

A stage computes on one stream, and each link has one of its own. A transfer's kernel starts when
its stage reaches it and the link is free. It spins until the other end's has started too.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

from tests.planning.plans import planned
from trainer.schedule.actions import Action, Program, Send, Transfer
from trainer.schedule.links import SlowLink, by_hop
from trainer.schedule.registry import NAMES
from trainer.schedule.timeline import Timeline

JOB = "hardware=h100 partition=analytic data.seq_len=4096 train.micro_batch_size=1"
LAYOUTS = (
    "model=llama3_8b mesh.pp=4 mesh.tp=1 mesh.dp=2 schedule.microbatches=16",
    "model=llama3_70b mesh.pp=8 mesh.tp=8 mesh.dp=1 schedule.microbatches=16",
)

Span = tuple[float, float]


class Played(NamedTuple):
    span_s: float
    spinning: float  # the share of the actions' time that has a spinning kernel beside it


def play(programs: Sequence[Program], timeline: Timeline, slow: Sequence[SlowLink] = ()) -> Played:
    """Each action and transfer takes as long as in the `timeline`, whatever spins beside it.

    A `slow` link has a stream for each direction, which is free once the data has left.
    """
    hops = by_hop(slow)
    actions_s = {e.action: e.end_s - e.start_s for events in timeline.stages for e in events}
    transfers_s = {each.transfer: each.arrived_s - each.sent_s for each in timeline.transfers}
    inputs = {transfer.consumer: transfer for transfer in transfers_s}
    left = [deque(program) for program in programs]
    now_s = [0.0] * len(programs)
    sends: list[list[Send]] = [[] for _ in programs]
    working: list[list[Span]] = [[] for _ in programs]
    spinning: list[list[Span]] = [[] for _ in programs]
    posted: dict[Transfer, dict[int, float]] = defaultdict(dict)
    ended_s: dict[Transfer, float] = {}
    free_s: dict[object, float] = defaultdict(float)

    def post(stage: int, transfer: Transfer) -> None:
        ends = posted[transfer]
        ends[stage] = now_s[stage]
        if len(ends) == 2:
            hop = transfer.source, transfer.target
            link = hop if hop in hops else frozenset(ends)
            met_s = max(free_s[link], *ends.values())
            for end, posted_s in ends.items():
                spinning[end].append((max(posted_s, free_s[link]), met_s))
            if hop in hops:
                free_s[link] = met_s + hops[hop].busy_s
                ended_s[transfer] = free_s[link] + hops[hop].delay_s
            else:
                ended_s[transfer] = free_s[link] = met_s + transfers_s[transfer]

    def advance(stage: int) -> bool:
        step = left[stage][0]
        most = sends[stage][-1].in_flight if sends[stage] else 0
        awaited = [send.transfer for send in sends[stage][-most - 1 : -most]]
        awaited += [inputs[step]] if step in inputs else []
        if not all(transfer in ended_s for transfer in awaited):
            return False
        now_s[stage] = max([now_s[stage], *(ended_s[transfer] for transfer in awaited)])
        if isinstance(step, Action):
            working[stage].append((now_s[stage], now_s[stage] + actions_s[step]))
            now_s[stage] += actions_s[step]
        else:
            sends[stage] += [step] if isinstance(step, Send) else []
            post(stage, step.transfer)
        left[stage].popleft()
        return True

    while any(left):
        moved = [advance(stage) for stage, steps in enumerate(left) if steps]
        assert any(moved), "The programs deadlock."
    return Played(max(now_s), sum(map(_overlap_s, working, spinning)) / sum(actions_s.values()))


def _overlap_s(working: list[Span], spinning: list[Span]) -> float:
    total_s = counted_s = 0.0
    for start_s, end_s in sorted(spinning):
        start_s = max(start_s, counted_s)  # two links may spin at once
        total_s += sum(max(0.0, min(end_s, stop) - max(start_s, begin)) for begin, stop in working)
        counted_s = max(counted_s, end_s)
    return total_s


if __name__ == "__main__":
    for layout in LAYOUTS:
        print(layout)
        for name in NAMES:
            plan = planned(f"{JOB} {layout} schedule={name}")
            early = play(plan.layout.step_programs(on_nccl=False), plan.timeline())
            late = play(plan.layout.step_programs(on_nccl=True), plan.timeline())
            print(
                f"  {name}: spinning {late.spinning:.0%}, and {early.spinning:.0%} if posted as on "
                f"gloo. The span is {late.span_s / early.span_s - 1:.1%} longer."
            )
