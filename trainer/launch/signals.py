"""The signals that ask a job to stop."""

import contextlib
import signal
import time
from collections.abc import Callable, Iterator

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
_ECHO_S = 0.1  # `timeout` and its like signal a process, and then its whole group

heard: set[int] = set()  # the signals that any `Stop` of this process has got


@contextlib.contextmanager
def _handled(handler: Callable[[int, object], None]) -> Iterator[list[signal.Signals]]:
    """Handle the stop signals, and yield them. Under `nohup`, SIGHUP stays ignored."""
    numbers = list(STOP_SIGNALS)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        numbers.remove(signal.SIGHUP)
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield numbers
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


class Stop:
    """The first stop signal, and whether a second Ctrl-C has made it urgent.

    Each process counts for itself, as one Ctrl-C reaches all of them.
    """

    def __init__(self) -> None:
        self.number = 0
        self.urgent = False
        self._interrupted_at: float | None = None

    def merge(self, number: int, urgent: bool = False) -> None:
        self.number = self.number or number
        self.urgent = self.urgent or urgent

    @contextlib.contextmanager
    def listening(self) -> Iterator["Stop"]:
        with _handled(self._handle) as numbers:
            for number in numbers:
                signal.siginterrupt(number, False)  # native code may not expect EINTR
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
            yield self

    def _handle(self, number: int, _frame: object) -> None:
        self.merge(number)
        heard.add(number)
        if number == signal.SIGINT:
            self._interrupted_at = self._interrupted_at or time.monotonic()
            self.urgent = self.urgent or time.monotonic() - self._interrupted_at > _ECHO_S


class Stopped(BaseException):
    """Its argument is the signal's number."""


@contextlib.contextmanager
def raising() -> Iterator[None]:
    """For work that has nothing to save."""

    def stop(number: int, _frame: object) -> None:
        raise Stopped(number)

    with _handled(stop):
        yield


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """A process started in here gets its stop signals only once it is `listening`."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
