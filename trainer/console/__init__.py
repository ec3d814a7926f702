"""The user's terminal, which stays reachable after a rank's own output has gone to its log.

Nothing that is written through this module shows a secret or steers the terminal.
"""

import contextlib
import re
import sys
import traceback
from collections.abc import Callable, Iterable
from typing import Any, TextIO, cast

from trainer.console import redaction

_CLEAR_LINE = "\r\x1b[K"  # the progress bar may hold the line
# Control characters other than tabs and line feeds, and those that reverse the text's direction.
_CONTROL = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
_BUT_FOR_PROGRESS_BARS = r"(?!\r|\x1b\[[AK])"

_terminal: TextIO | None = None


def attach(stream: TextIO | None) -> None:
    global _terminal
    _terminal = stream


def terminal() -> TextIO:
    return _terminal or sys.stdout


def say(message: str) -> None:
    """Show a line to the user, and keep it in this process's own output too."""
    message = re.sub(_CONTROL, "?", redaction.without_known(message))
    print(_CLEAR_LINE * terminal().isatty() + message, file=terminal(), flush=True)
    if _terminal is not None and _terminal is not sys.stderr:
        print(message, flush=True)


def tell(message: str) -> None:
    """Show a line on standard error, which leaves `--json` output clean."""
    with contextlib.suppress(OSError):  # the terminal may have gone with the launcher
        print(_CLEAR_LINE * sys.stderr.isatty() + safe(message), file=sys.stderr, flush=True)


def safe(text: str) -> str:
    """The text of an error, fit to be shown or stored: without secrets or control characters."""
    return re.sub(_CONTROL, "?", redaction.redacted(text))


def guard_streams() -> None:
    """Filter all that Python code prints in this process, including users' code and tracebacks."""

    def for_stderr(text: str) -> str:
        return re.sub(_BUT_FOR_PROGRESS_BARS + _CONTROL, "?", redaction.redacted(text))

    if not isinstance(sys.stderr, _Filtered):
        sys.stdout = cast(TextIO, _Filtered(sys.stdout, redaction.without_known))
        sys.stderr = cast(TextIO, _Filtered(sys.stderr, for_stderr))
        sys.excepthook = traceback.print_exception  # it writes whole lines, and no colours


class _Filtered:
    """A text stream that passes all that is written to it through `change`."""

    def __init__(self, stream: TextIO, change: Callable[[str], str]) -> None:
        self._stream, self._change = stream, change

    def write(self, text: str) -> int:
        self._stream.write(self._change(text))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
