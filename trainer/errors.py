"""Failures that are shown as a message, with no traceback."""

from trainer import console


class StagewiseError(Exception):
    """A message that names the cause and the way out."""

    exit_status = 1

    def __str__(self) -> str:
        """Messages quote users' text, so they are cleaned here, wherever they go next."""
        return console.safe(super().__str__())


class InputError(StagewiseError):
    """A wrong config or input."""

    exit_status = 2


class RunError(StagewiseError):
    """A run that started and cannot go on."""
