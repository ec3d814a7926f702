"""Tells the functions that a layer of the library calls which microbatch it is running on."""

from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

from trainer.models.blocks.recurrence import Recurrence
from trainer.nn.batch import Batch
from trainer.nn.step import StepContext


class Running(NamedTuple):
    step: StepContext
    batch: Batch
    names: Iterator[Hashable]  # one for each call that may lend, the same in every microbatch
    mixed: list[str]  # gets a word for each convolution and recurrence that the layer calls
    recurrences: list[Recurrence]  # gets their sizes


RUNNING: ContextVar[Running] = ContextVar("the running layer")
