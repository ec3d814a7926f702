"""Runs the training loop on the pool's ranks, and reads what it leaves."""

import json
import os
import shlex
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from tests.cases import SMALL
from tests.training.test_train import rows
from trainer.config import stored
from trainer.errors import RunError

TINY = f"{SMALL} model.layers=2 wandb.mode=disabled mesh.pp=1 train.global_batch_size=4"


class Outcome(NamedTuple):
    result: int | str  # the exit status, or the error
    said: str


def train_on_rank(world, config, mishap, *args):
    from trainer.training.loop import train

    def agree(facts):  # as the launcher does
        if world.rank == 0:
            Path(config.run.dir).mkdir(exist_ok=True)
            Path(config.run.dir, "resolved.yaml").write_text(stored.dump(config))

    with ExitStack() as stack:
        say = stack.enter_context(patch("trainer.console.say"))
        stop_signal = mishap and mishap(stack, world, *args)
        try:
            result = train(config, world, stop_signal or (lambda: 0), agree)
        except RunError as error:
            result = str(error)
    return Outcome(result, "\n".join(call.args[0] for call in say.call_args_list))


def saved(folder="run"):
    return sorted(os.listdir(Path(folder, "checkpoints")))


def column(name, folder="run"):
    return [row.get(name) for row in rows(Path(folder))]


def summary(folder="run"):
    return json.loads(Path(folder, "summary.json").read_text())


def command_in(text):
    return shlex.split(text[text.rindex("stagewise --from") :].splitlines()[0])


def write_sequences(name, count, seed=0, values=200):
    np.save(name, np.random.default_rng(seed).integers(values, size=16 * count + 1))


def at_step_2(stack, world, action):
    calls = iter(range(1, 100))
    return lambda: (next(calls) == 2 and world.rank == 0 and action()) or 0
