"""When receives are posted.

On NCCL a transfer is a kernel at each end, and the first to start spins until the other does.
Products that run beside it are slower: up to twice on Hopper, where they are sized for all of the
GPU's multiprocessors. So a receive is moved towards its send. It never passes another transfer of
its stage, which keeps the order on which the freedom from deadlock rests. A slow link's receives
stay where they are: its kernels run for long anyway, and each delay would add to its queue.

gloo sends nothing before it has heard that the receive is posted. On a slow link that notice takes
the link's delay, and queues behind the receiver's own sends. So there receives are posted early.
"""

from collections import defaultdict, deque
from collections.abc import Container, Sequence

from trainer.schedule.actions import Action, Program, Receive, Send, Transfer
from trainer.schedule.links import Hop, SlowLink, by_hop
from trainer.schedule.timeline import Event, Timeline, TransferEvent

# The share of its speed that a product is taken to lose beside a spinning kernel, at the least.
_SPINNING_COST = 0.1


def posted_early(program: Program, slow: Sequence[SlowLink]) -> Program:
    """Return the program with each receive of a slow link in the place of an earlier one of that
    link, and the first ones at its start. All of them still end within the step."""
    links = by_hop(slow)
    unposted: dict[Hop, deque[Receive]] = defaultdict(deque)
    for step in program:
        if isinstance(step, Receive) and step.transfer.hop in links:
            unposted[step.transfer.hop].append(step)

    def take(hop: Hop, count: int) -> list[Receive]:
        receives = unposted[hop]
        return [receives.popleft() for _ in range(min(count, len(receives)))]

    steps: list[Action | Send | Receive] = []
    for hop in unposted:
        steps += take(hop, links[hop].receives_ahead)
    for step in program:
        if isinstance(step, Receive) and step.transfer.hop in links:
            steps += take(step.transfer.hop, 1)
        else:
            steps.append(step)
    return tuple(steps)


def posted_late(
    programs: Sequence[Program], planned: Timeline, slow: Sequence[SlowLink] = ()
) -> tuple[Program, ...]:
    """Return the same programs, with each receive behind the actions that it need not precede."""
    transfers = {each.transfer: each for each in planned.transfers}
    return tuple(
        _late(program, {event.action: event for event in events}, transfers, by_hop(slow))
        for program, events in zip(programs, planned.stages, strict=True)
    )


def _late(
    program: Program,
    events: dict[Action, Event],
    transfers: dict[Transfer, TransferEvent],
    slow: Container[Hop],
) -> Program:
    deadlines_s = _deadlines_s(program, events, transfers)

    def must_precede(receive: Receive, action: Action) -> bool:
        transfer = receive.transfer
        if transfer.consumer == action or transfer.hop in slow:
            return True
        return not _can_wait(transfers[transfer], deadlines_s[transfer], events[action])

    steps: list[Action | Send | Receive] = []
    held: deque[Receive] = deque()
    for step in program:
        if isinstance(step, Receive):
            held.append(step)
            continue
        while held and (isinstance(step, Send) or any(must_precede(r, step) for r in held)):
            steps.append(held.popleft())
        steps.append(step)
    return tuple(steps)


def _deadlines_s(
    program: Program, events: dict[Action, Event], transfers: dict[Transfer, TransferEvent]
) -> dict[Transfer, float]:
    """When each receive should have ended: at its consumer's start, or when the next transfer
    needs the same link, which carries one at a time."""
    deadlines_s: dict[Transfer, float] = {}
    next_use_s: dict[int, float] = {}  # by the stage at the link's other end
    for step in reversed(program):
        if isinstance(step, Action):
            continue
        transfer = step.transfer
        peer = transfer.target if isinstance(step, Send) else transfer.source
        if isinstance(step, Receive):
            needed_s = events[transfer.consumer].start_s
            deadlines_s[transfer] = min(needed_s, next_use_s.get(peer, needed_s))
        next_use_s[peer] = transfers[transfer].sent_s
    return deadlines_s


def _can_wait(transfer: TransferEvent, deadline_s: float, action: Event) -> bool:
    """Whether to post a receive after this action, and not before it.

    The transfer must still be hidden, but for a delay that costs less than the spinning saved.
    """
    if action.end_s <= transfer.sent_s:
        return True
    receiver_spins_s = transfer.sent_s - action.start_s  # if it is posted before the action
    sender_spins_s = action.end_s - transfer.sent_s  # if it is posted after it
    arrives_s = transfer.arrived_s + sender_spins_s
    delay_s = max(0.0, arrives_s - max(deadline_s, transfer.arrived_s))
    return delay_s < _SPINNING_COST * (receiver_spins_s - sender_spins_s)
