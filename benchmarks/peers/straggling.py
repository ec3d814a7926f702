"""Makes this rank slower in everything that it computes, whoever's code that is."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

_INTERVAL_S = 0.001


@contextmanager
def slowed(factor: float) -> Iterator[None]:
    """A timer interrupts the main thread, which then spins in proportion to the CPU time that it
    has used since the last interruption. Waiting uses none, and so is not stretched.

    Python takes the signal when the running kernel returns, which is before its result is sent.
    """
    paid, paying = time.thread_time(), False

    def pay(*_: object) -> None:
        nonlocal paid, paying
        if paying:
            return
        paying, now = True, time.thread_time()
        paid = now + (factor - 1) * (now - paid)
        while time.thread_time() < paid:
            pass
        paying = False

    before = signal.signal(signal.SIGPROF, pay)
    signal.siginterrupt(signal.SIGPROF, False)
    signal.setitimer(signal.ITIMER_PROF, _INTERVAL_S, _INTERVAL_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before if callable(before) else signal.SIG_IGN)
