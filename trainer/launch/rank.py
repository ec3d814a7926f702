"""The work of one rank: join the others, check that they agree, and run the task."""

import importlib
import os
import queue
import time
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from trainer import console
from trainer.config.schema import Config
from trainer.doctor.task import DoctorTask
from trainer.errors import InputError, StagewiseError
from trainer.garbage import collection_paused
from trainer.launch.wire import Channel, Message
from trainer.training.evaluation.result import EVAL_TASKS
from trainer.training.generation.task import GenerateTask

if TYPE_CHECKING:
    from trainer.parallel.world import World

_SET_UP_S = 300.0
_DAY_S = 86400.0


def set_up_timeout_s(config: Config) -> float:
    """Imports, profiling and loading weights may stand still for longer than a step may."""
    return max(config.train.hang_timeout_s, _SET_UP_S)


def arrival_timeout_s(config: Config, task: str) -> float:
    """How long the ranks wait for each other to start. The doctor is to name a lost one soon."""
    return config.train.hang_timeout_s if DoctorTask.parse(task) else set_up_timeout_s(config)


def _prepare_environment(device: str) -> None:
    """Set what torch and DeepSpeed read once, when they are imported."""
    os.environ["DS_ACCELERATOR"] = device
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # as nvidia-smi, and so the plan
    if device == "cuda" and "PYTORCH_ALLOC_CONF" not in os.environ:
        # Segments that can grow keep the allocator from fragmenting.
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")


def preload(device: str) -> None:
    _prepare_environment(device)
    with collection_paused():
        from trainer.engine import startup

        startup.preload()
        importlib.import_module("trainer.training.loop")


def check_agreement(views: Sequence[tuple[str, dict[str, str]]]) -> None:
    """`views` holds each rank's host and values. Names the first that differs from the most."""
    for key in dict.fromkeys(key for _, values in views for key in values):
        seen = [values.get(key, "unset") for _, values in views]
        usual = Counter(seen).most_common(1)[0][0]
        if odd := [rank for rank, value in enumerate(seen) if value != usual]:
            first = odd[0]
            other = seen.index(usual)
            hosts = ", ".join(dict.fromkeys(views[rank][0] for rank in odd))
            raise InputError(
                f"The ranks disagree on {key}: rank {first} on {views[first][0]} has "
                f"{seen[first]}, but rank {other} on {views[other][0]} has {usual}. "
                f"Give {hosts} the same overrides, files and packages as the other hosts."
            )


def answer(probe: object, call: Message) -> Message:
    """Take the doctor's step that `call` names, which is a method of `probe`."""
    try:
        with console.json_only(True):  # notices go to the log: the report has all that they say
            return {"result": getattr(probe, call["step"])(*call["arguments"])}
    except Exception as failure:
        traceback.print_exc()
        named = "" if isinstance(failure, StagewiseError) else f"{type(failure).__name__}: "
        return {"error": console.safe(f"{named}{failure}").strip()}


class Rank:
    """Another thread may read `activity` and `training`, and add `calls`, while `run` works."""

    def __init__(self, config: Config, task: str, stop_signal: Callable[[], int]) -> None:
        self.training = False
        self.calls: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._config = config
        self._task = task
        self._stop_signal = stop_signal
        self._world: World | None = None
        self._activity = (0.0, "starting")

    @property
    def activity(self) -> tuple[float, object]:
        return self._world.activity if self._world else self._activity

    def run(self, node: Channel, on_training: Callable[[], None]) -> int:
        device = self._config.hardware.device or "cpu"
        if DoctorTask.parse(self._task):
            _prepare_environment(device)
            from trainer.doctor.probe import Probe

            probe = Probe(self._config)
            self._activity = (time.monotonic(), "waiting for the doctor")
            while True:  # until the node kills this process
                node.send("answer", **answer(probe, self.calls.get()))
        preload(device)
        from trainer.engine.startup import join

        # Hangs are the supervisor's: torch would also end a rank that waits for a busy peer.
        self._world = world = join(device, set_up_timeout_s(self._config) + _DAY_S)

        def agree(values: dict[str, str]) -> None:
            check_agreement(world.all_gather((world.host, values)))
            if self._task == "train":
                self.training = True
                on_training()

        if self._task == "train":
            from trainer.training.loop import train

            return train(self._config, world, self._stop_signal, agree)
        if self._task in EVAL_TASKS:
            from trainer.training.evaluation.command import evaluate_checkpoint

            return evaluate_checkpoint(self._config, world, self._task == "eval-json", agree)
        if generation := GenerateTask.parse(self._task):
            from trainer.training.generation.command import generate_from_checkpoint

            return generate_from_checkpoint(self._config, world, generation, agree)
        from trainer.verify.run import verify

        return verify(self._config, world, self._task == "verify-json", agree)
