"""A job as a script for `sbatch`."""

import hashlib
import math
import os
import re
import shlex
import signal
from collections.abc import Mapping

from trainer.config import stored
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.launch import handover, processes

_SIGNAL_S = 120
_SETUP_VARIABLE = "STAGEWISE_SETUP"
_HIDDEN_SETUP = f'eval "${{{_SETUP_VARIABLE}:?}}"  # launcher.setup, which holds a secret'
# A rank's own thread, the data reader, NCCL's proxy and the checkpoint writer each want a core.
_CPUS_PER_GPU = 4
_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", re.ASCII)
_DECIDED_ELSEWHERE = {
    "nodes": "launcher.nodes",
    "ntasks": "launcher.nodes and launcher.gpus_per_node",
    "ntasks-per-node": "launcher.gpus_per_node",
    "signal": "launcher.signal_s",
    "time": "launcher.time",
    "wrap": "launcher.setup",
}
_GPU_COUNTS = ("gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket")
_GPU_RESOURCE = re.compile(r"(?:^|,)(?:gres[/:])?(?:gpu|shard|mps)\b", re.IGNORECASE)
_MEMORY_VARIABLES = ("MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU")
# The SBATCH_ variables that beat or contradict an option, beside the one that has its name.
_RIVAL_VARIABLES = {
    "time": ("TIMELIMIT",),
    "requeue": ("NO_REQUEUE",),
    "no-requeue": ("REQUEUE",),
    "array": ("ARRAY_INX",),
    "bb": ("BURST_BUFFER",),
    "switches": ("REQ_SWITCH",),
    "cpus-per-task": ("CPUS_PER_GPU",),
    **dict.fromkeys(("mem", "mem-per-cpu", "mem-per-gpu"), _MEMORY_VARIABLES),
}


def script(config: Config, task: str) -> str:
    directives = [
        f"#SBATCH --{name}" + ("" if value is True else f"={_quote(str(value))}")
        for name, value in options(config).items()
    ]
    worker = shlex.join([*processes.python_command("trainer.launch.worker"), task])
    lines = [
        "#!/bin/bash",
        *directives,
        "",
        "set -e",
        *([_HIDDEN_SETUP] if _setup_holds_a_secret(config) else config.launcher.setup),
        "set +e",
        f"cd {shlex.quote(os.getcwd())} || exit 1",
        f"export {handover.CONFIG_VARIABLE}={shlex.quote(stored.dump(config))}",
        "# Some versions of srun do not inherit the job's --cpus-per-task.",
        '[ -z "$SLURM_CPUS_PER_TASK" ] || export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"',
        "",
        "# The ranks get the same signals, and need this shell to live while they save.",
        "trap : TERM USR1",
        f"srun --export=ALL --wait=60 {worker}",
        "status=$?",
    ]
    if config.checkpoint.enabled and task == "train":
        lines += [
            "# Saved ahead of the time limit: go on in a new allocation.",
            f'[ $status -eq {128 + signal.SIGUSR1} ] && scontrol requeue "$SLURM_JOB_ID"',
        ]
    return "\n".join([*lines, "exit $status", ""])


def _setup_holds_a_secret(config: Config) -> bool:
    return stored.to_dict(config)["launcher"]["setup"] != config.launcher.setup


def ranks_per_node(config: Config) -> int:
    """One for each GPU. With `gpus_per_node=0` the mesh's ranks are shared out, on CPUs."""
    launcher = config.launcher
    mesh = config.mesh
    if launcher.gpus_per_node != 0:
        return launcher.gpus_per_node or 1
    nodes = launcher.nodes or 1
    ranks = (mesh.pp or 2) * (mesh.tp or 1) * (mesh.cp or 1) * (mesh.dp or 1)
    if mesh.dp and ranks % nodes:
        raise InputError(
            f"launcher.nodes={nodes} does not divide the mesh's {ranks} ranks. "
            "Change launcher.nodes, or leave mesh.dp open."
        )
    return ranks // math.gcd(ranks, nodes)


def options(config: Config) -> dict[str, object]:
    """Raises InputError for what `sbatch` would refuse or misread."""
    launcher = config.launcher
    extra = _further_options(config)
    nodes = launcher.nodes or 1
    on_cpus = launcher.gpus_per_node == 0
    own_gpus = on_cpus or any(_asks_for_gpus(name, value) for name, value in extra.items())
    chosen: dict[str, object] = {
        "job-name": config.run.name or "stagewise",
        "nodes": f"{launcher.min_nodes}-{nodes}" if launcher.min_nodes else nodes,
        "ntasks-per-node": ranks_per_node(config),
        "gpus-per-node": None if own_gpus else launcher.gpus_per_node or 1,
        "cpus-per-task": None if on_cpus or _cores_are_chosen(extra) else _CPUS_PER_GPU,
        "time": launcher.time,
        "partition": launcher.partition,
        "account": launcher.account,
        "signal": f"USR1@{_signal_s(config)}",
        "requeue": not extra.get("no-requeue"),
        "open-mode": "append",
        "comment": config.run.dir and folder_tag(config.run.dir),
    }
    for name, value in extra.items():
        if not re.fullmatch(r"[a-z][a-z0-9-]+", name) or isinstance(value, list | dict):
            raise InputError(
                f"launcher.sbatch holds {name!r}: {value!r}, which is not a long option of sbatch "
                "with one value. Write it as in launcher.sbatch={cpus-per-task:8,exclusive:true}."
            )
        if name in _DECIDED_ELSEWHERE:
            raise InputError(f"launcher.sbatch cannot set {name}. Use {_DECIDED_ELSEWHERE[name]}.")
    chosen = {name: v for name, v in (chosen | extra).items() if v is not None and v is not False}
    for name, value in chosen.items():
        if not str(value).isprintable():
            raise InputError(
                f"The sbatch option {name}={value!r} holds a line break or a control character. "
                "Write it on one line."
            )
    return chosen


def environment(config: Config, inherited: Mapping[str, str]) -> dict[str, str]:
    """The environment for `sbatch`, without the variables that would beat the script's options.

    It carries the job's secrets, since SLURM keeps a copy of the script.
    """
    names = {*options(config), *_further_options(config), *_GPU_COUNTS}
    if not config.run.name and "job-name" not in _further_options(config):
        names.remove("job-name")
    names |= {
        name
        for name in ("gres", "tres-per-task")
        if _asks_for_gpus(name, inherited.get(_variable(name)))
    }
    rivals = {
        _variable(rival) for name in names for rival in (name, *_RIVAL_VARIABLES.get(name, ()))
    }
    # These two describe the allocation that the job is submitted from.
    rivals |= {"SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK"}
    variables = {name: value for name, value in inherited.items() if name not in rivals}
    if _setup_holds_a_secret(config):
        variables[_SETUP_VARIABLE] = "\n".join(config.launcher.setup)
    return variables | handover.secret_variables(config)


def _variable(option: str) -> str:
    return f"SBATCH_{option.upper().replace('-', '_')}"


def _further_options(config: Config) -> dict[str, object]:
    return {str(k).lstrip("-").replace("_", "-"): v for k, v in config.launcher.sbatch.items()}


def _asks_for_gpus(name: str, value: object) -> bool:
    if name in ("gres", "tres-per-task"):
        return bool(_GPU_RESOURCE.search(str(value)))
    return name in _GPU_COUNTS and bool(value)


def _cores_are_chosen(extra: Mapping[str, object]) -> bool:
    """A job that has its nodes to itself gets all their cores; `exclusive=user` does not."""
    whole_nodes = extra.get("exclusive", "SBATCH_EXCLUSIVE" in os.environ) is True
    per_gpu = extra.get("cpus-per-gpu") or os.environ.get("SBATCH_CPUS_PER_GPU")
    return whole_nodes or bool(per_gpu) or "cpu" in str(extra.get("tres-per-task"))


def folder_tag(folder: str) -> str:
    """Finds a run folder's job in the queue."""
    return f"stagewise-{hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]}"


def _signal_s(config: Config) -> int:
    launcher = config.launcher
    if launcher.time is None or launcher.time.lower() in ("0", "infinite", "unlimited"):
        return launcher.signal_s or _SIGNAL_S
    limit_s = _seconds(launcher.time)
    if launcher.signal_s and launcher.signal_s >= limit_s:
        raise InputError(
            f"launcher.signal_s={launcher.signal_s} leaves nothing of launcher.time="
            f"{launcher.time} for training. Lower the first, or raise the second."
        )
    return launcher.signal_s or min(_SIGNAL_S, limit_s // 4)


def _seconds(time: str) -> int:
    if not (parts := _TIME.fullmatch(time)):
        raise InputError(
            f"launcher.time={time} is not a time that SLURM reads. "
            "Write minutes, hours:minutes:seconds or days-hours, as in launcher.time=12:00:00."
        )
    days, first, second, third = (int(part or 0) for part in parts.groups())
    if parts[1] or parts[4]:
        return ((days * 24 + first) * 60 + second) * 60 + third
    return first * 60 + second


def _quote(text: str) -> str:
    """For sbatch's own parser, which reads backslashes inside single quotes too."""
    if re.fullmatch(r"[\w@%+=:,./-]+", text):
        return text
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
