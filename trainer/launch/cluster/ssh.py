"""`launcher=hostfile`: an agent on every host, over plain ssh.

The config and the environment travel on standard input, where no shell reads them and `ps` does
not show them.
"""

import os
import shutil
import time
from pathlib import Path

from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.launch import causes
from trainer.launch.causes import Ending
from trainer.launch.cluster.connection import CONNECT_S, Connections
from trainer.launch.cluster.elastic import RETRY_S, ElasticStarts
from trainer.launch.cluster.hosted import HostedJob
from trainer.launch.cluster.hosts import deepspeed_env, read_hostfile
from trainer.launch.job import resuming, with_restarts
from trainer.launch.rank import set_up_timeout_s
from trainer.launch.signals import Stop
from trainer.runs.run import ended_diverged

_PASSED_PREFIXES = (
    *("STAGEWISE_", "WANDB_", "HF_", "HUGGING", "TRANSFORMERS_", "TOKENIZERS_"),
    *("NCCL_", "GLOO_", "TORCH_", "PYTORCH_", "CUDA_", "DS_", "OMP_", "FI_", "UCX_"),
)
_PASSED = {"PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"}
_OF_THIS_HOST = {"CUDA_VISIBLE_DEVICES", "WANDB_SERVICE"}


def run(config: Config, task: str) -> int:
    slots = read_hostfile(config.launcher.hostfile)
    if not shutil.which("ssh"):
        raise InputError("launcher=hostfile needs ssh, which is not on the PATH. Install OpenSSH.")
    environment = passed_environment() | deepspeed_env()
    trains = task == "train"
    with Stop().listening() as stop:
        job = HostedJob(task, slots, environment, stop)
        form = ElasticStarts if trains and config.launcher.min_nodes else _FixedStarts

        def hopeless() -> bool:
            return bool(stop.number) or ended_diverged(Path(str(config.run.dir)))

        restarts = config.launcher.max_restarts if trains else 0
        return with_restarts(form(config, job).attempt, restarts, hopeless).status


def passed_environment() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if (name.startswith(_PASSED_PREFIXES) or name.upper() in _PASSED)
        and name not in _OF_THIS_HOST
    }


class _FixedStarts:
    """Nothing starts until every host has answered."""

    def __init__(self, config: Config, job: HostedJob) -> None:
        self._config = config
        self._job = job
        self._patience_s = 0.0

    def attempt(self) -> Ending:
        stop = self._job.stop
        deadline = time.monotonic() + self._patience_s
        while True:
            with Connections(self._job.slots, self._config) as connections:
                unready = self._connect(connections)
                ending = unready or self._job.run(self._config, connections, connections.all)
            if not unready or stop.number or time.monotonic() > deadline:
                break
            connections.wait(RETRY_S, lambda: stop.number)
        if not unready:  # the hosts have worked, so one that is lost may be rebooting
            self._config = resuming(self._config)
            self._patience_s = set_up_timeout_s(self._config)
        if ending.cause:
            causes.tell(ending.text)
        return ending

    def _connect(self, connections: Connections) -> Ending | None:
        stop = self._job.stop
        every = connections.all
        connections.wait(
            2 * CONNECT_S,
            lambda: stop.number or any(k.ended for k in every) or all(k.hello for k in every),
        )
        if stop.number:
            return causes.stopped(stop.number, training=False)
        unready = [k for k in every if k.ended] or [k for k in every if not k.hello]
        return unready[0].unreachable() if unready else None
