"""How a job ended, in words."""

import re
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from trainer.console import tell as tell
from trainer.console.wording import name_ranks
from trainer.errors import InputError
from trainer.launch.wire import Message

# What torch says on a rank whose peer has gone.
_ECHO = re.compile(
    r"Connection (closed|reset|refused)|Broken pipe|Socket closed|Read error|ncclRemoteError"
    r"|remote process exited|Failed to (recv|send)|communicator was aborted"
)
_LINES = 12


@dataclass(frozen=True)
class Ending:
    status: int
    cause: str | None = None  # None where the ranks have said all there is to say
    details: str = ""
    echo: bool = False  # probably just the effect of another rank's failure

    @property
    def text(self) -> str:
        return f"{self.cause or ''}\n{self.details}".strip()


LAUNCHER_DIED = Ending(1, "The launcher died, so the job was ended.")


def reported(message: Message, who: str, log: Path) -> Ending:
    if "traceback" not in message:
        return Ending(message["status"], message.get("error"))
    details = f"\n{message['traceback']}\nIts whole output is in {log}"
    echo = "torch" in message["traceback"] and bool(_ECHO.search(message["error"]))
    return Ending(1, f"{_capital(who)} failed: {message['error']}", details, echo)


def died(code: int, who: str, log: Path) -> Ending:
    how = f"was killed by {signal_name(-code)}" if code < 0 else f"exited with status {code}"
    cause = f"{_capital(who)} {how}."
    if code == -signal.SIGKILL:
        cause += (
            " Unless somebody killed it, the kernel did because the host ran out of memory"
            " (`dmesg` tells): try memory=recompute, or a smaller train.micro_batch_size"
            " (train.micro_batch_tokens for chats)."
        )
    return Ending(1, cause, f"Its output is in {log}")


def lost(who: str) -> Ending:
    return Ending(1, f"Lost {who}: its launcher was killed, or the host or its network is down.")


def stopped(number: int, training: bool) -> Ending:
    when = "at once, without saving" if training else "before the first step"
    return Ending(128 + number, f"Stopped by {signal_name(number)} {when}.")


def hung(
    limit_s: float, hosts: Sequence[str], doing: Mapping[int, str], silent: set[int], logs: Path
) -> Ending:
    """Lists first the ranks that the others wait for."""
    groups: dict[tuple[int, str], list[int]] = {}
    for rank, what in doing.items():
        if rank in silent:
            key = (0, "not answering (stopped or frozen)")
        else:
            key = (2 if what.startswith("waiting") else 1, what)
        groups.setdefault(key, []).append(rank)
    lines = [
        f"  {name_ranks(ranks, hosts)} {'is' if len(ranks) == 1 else 'are'} {what}"
        for (_, what), ranks in sorted(groups.items(), key=lambda group: group[0][0])
    ]
    if len(lines) > _LINES:
        lines[_LINES:] = [f"  and {len(lines) - _LINES} more"]
    head = f"The job hangs: no rank has moved for {limit_s:g} s (train.hang_timeout_s)."
    return Ending(1, "\n".join([head, *lines]), f"Each rank's stack is in its log, in {logs}")


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def record(folder: Path, ending: Ending, training: bool) -> None:
    """Bring summary.json and the report up to date for a rank 0 that could not.

    A start that never trained takes nothing from a completed run, and a refused one from any.
    """
    from trainer.runs.run import read_summary
    from trainer.tracking.ending import mark_ended

    try:
        earlier = None if training else read_summary(folder)
        if earlier and (earlier.get("status") == "completed" or ending.status == 2):
            return
        mark_ended(folder, "stopped" if ending.status > 128 else "failed", ending.cause)
    except OSError as error:
        tell(f"Could not write the summary in {folder}: {error.strerror}.")
    except InputError as error:  # a host's crash can empty the records, and must not bar a restart
        tell(f"Could not write the summary in {folder}. {error}")


def _capital(text: str) -> str:
    return text[0].upper() + text[1:]
