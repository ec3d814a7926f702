"""The user's terminal, which stays reachable after a rank's own output has gone to its log.

Nothing that is written through this module shows a secret or steers the terminal.
"""

import contextlib
import errno
import json
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TextIO, cast

from trainer.console import redaction

_CLEAR_LINE = "\r\x1b[K"  # the progress bar may hold the line
# Control characters other than tabs and line feeds, and those that reverse the text's direction.
_CONTROL = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
_BUT_FOR_PROGRESS_BARS = r"(?!\r|\x1b\[[AK])"

_terminal: TextIO | None = None
_json_only = False


def attach(stream: TextIO | None) -> None:
    """Show the user's lines on `stream`. A rank trains on when its reader, such as `tee`, goes."""
    global _terminal
    _terminal = stream and cast(TextIO, _Filtered(stream, str, gone=(errno.EIO, errno.EPIPE)))


def terminal() -> TextIO:
    return _terminal or sys.stdout


def can_redraw() -> bool:
    """Whether a line may be drawn again and again, as a progress bar's is."""
    return terminal().isatty() and not _json_only


@contextlib.contextmanager
def json_only(wanted: bool) -> Iterator[None]:
    """Keep the terminal for `say_json`. What `say` is given goes to standard error meanwhile."""
    global _json_only
    _json_only = wanted
    try:
        yield
    finally:
        _json_only = False


def say(message: str) -> None:
    """Show a line to the user, and keep it in this process's own output too."""
    if _json_only:
        tell(message)
        return
    message = re.sub(_CONTROL, "?", redaction.without_known(message))
    print(_CLEAR_LINE * terminal().isatty() + message, file=terminal(), flush=True)
    if _terminal is not None:
        print(message, flush=True)


def say_json(value: object) -> None:
    """Show the output of `--json`. Secrets are removed from its strings alone, because a figure
    that happens to equal a numeric secret is not that secret, and must stay a number."""
    text = json.dumps(_without_secrets(value), indent=2)
    print(text, file=unfiltered(terminal()), flush=True)


def _without_secrets(value: object) -> object:
    if isinstance(value, dict):
        return {key: _without_secrets(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_without_secrets, value))
    return redaction.without_known(value) if isinstance(value, str) else value


def discard(stream: TextIO) -> None:
    """Send all that `stream` holds, and all that it is given later, nowhere."""
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def unfiltered(stream: TextIO) -> TextIO:
    """The stream behind `guard_streams`, for text from which the secrets are already removed."""
    return stream.inner if isinstance(stream, _Filtered) else stream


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
    """A text stream that passes all that is written to it through `change`.

    After one of the errors in `gone` it discards its text. A closed terminal gives EIO.
    """

    def __init__(
        self, stream: TextIO, change: Callable[[str], str], gone: tuple[int, ...] = (errno.EIO,)
    ) -> None:
        self.inner = stream
        self._change = change
        self._gone = gone

    def write(self, text: str) -> int:
        with self._outliving_the_reader():
            self.inner.write(self._change(text))
        return len(text)

    def flush(self) -> None:
        with self._outliving_the_reader():
            self.inner.flush()

    @contextlib.contextmanager
    def _outliving_the_reader(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in self._gone:
                raise
            discard(self.inner)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)
