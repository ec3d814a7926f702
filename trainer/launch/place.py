"""Where an outside launcher has put this process, as its environment tells."""

import contextlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import psutil

from trainer.errors import InputError

_OTHER_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish"}


@dataclass(frozen=True)
class Place:
    launcher: str
    rank: int
    size: int
    local_rank: int
    local_size: int
    address: str  # of rank 0
    port: int
    one_host: bool = False  # whether all ranks are known to be here, so that loopback will do
    token: str = field(default="", repr=False)  # only Stagewise's own launchers give one


def detect(lone_task: bool = False) -> Place | None:
    """A SLURM step of one task, or an interactive shell, counts only with `lone_task`."""
    environment = os.environ
    try:
        if all(name in environment for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR")):
            return _torch_style(environment)
        if not lone_task and _typed_into_srun_shell(environment):
            return None
        if int(environment.get("SLURM_STEP_NUM_TASKS", 0)) > (0 if lone_task else 1):
            return _srun(environment)
    except (KeyError, ValueError, IndexError) as error:
        raise InputError(
            f"The launcher's environment variables are incomplete or malformed ({error}). "
            "Unset RANK and WORLD_SIZE to train without an outside launcher."
        ) from None
    for name in _OTHER_SIZES:
        if environment.get(name, "").isdigit() and int(environment[name]) > 1:
            raise InputError(
                f"{name}={environment[name]} shows a launcher that Stagewise cannot join: each "
                "process would train alone. Start the ranks with torchrun, deepspeed or srun, "
                f"or unset {name}."
            )
    return None


def _typed_into_srun_shell(environment: Mapping[str, str]) -> bool:
    """Under `srun -n2 --pty bash` only the first task has a terminal, and the others have left.

    `srun -n2 --pty stagewise` sets the same variables, as does any srun inside such a shell. In
    those cases, no interactive shell stands between the task's process and this one.
    """
    if "SLURM_PTY_PORT" not in environment or environment.get("SLURM_PROCID", "0") != "0":
        return False
    with contextlib.suppress(psutil.Error):
        for process in (psutil.Process(), *psutil.Process().parents()):
            flags = process.cmdline()[1:]
            if process.name() in _SHELLS and all(flag.startswith("-") for flag in flags):
                return True
            if str(process.pid) == environment.get("SLURM_TASK_PID"):
                return False
    return True  # this process does not descend from the task, as under tmux


def _torch_style(environment: Mapping[str, str]) -> Place:
    size = int(environment["WORLD_SIZE"])
    address = environment["MASTER_ADDR"]
    local_size = int(environment.get("LOCAL_WORLD_SIZE") or environment.get("LOCAL_SIZE") or 0)
    return Place(
        "torchrun" if "TORCHELASTIC_RUN_ID" in environment else "deepspeed",
        int(environment["RANK"]),
        size,
        int(environment["LOCAL_RANK"]),
        local_size or size,
        address,
        int(environment["MASTER_PORT"]),
        one_host=local_size == size if local_size else address in ("127.0.0.1", "localhost"),
    )


def _srun(environment: Mapping[str, str]) -> Place:
    # Below the ephemeral ports, and another one for each step of each job on a shared node.
    step = int(environment["SLURM_JOB_ID"]) * 16 + int(environment["SLURM_STEP_ID"])
    counts = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment["SLURM_STEP_TASKS_PER_NODE"])
    tasks = [int(count) for count, repeats in counts for _ in range(int(repeats or 1))]
    return Place(
        "srun",
        int(environment["SLURM_PROCID"]),
        int(environment["SLURM_STEP_NUM_TASKS"]),
        int(environment["SLURM_LOCALID"]),
        tasks[int(environment["SLURM_NODEID"])],
        environment.get("MASTER_ADDR") or _first_node(environment["SLURM_STEP_NODELIST"]),
        int(environment.get("MASTER_PORT") or 15000 + step % 14000),
        one_host=len(tasks) == 1,
    )


def _first_node(nodes: str) -> str:
    """`rack[1-2]-gpu[07,09],spare` gives `rack1-gpu07`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).split(",")[0]
