"""The hosts and devices that a hostfile or a SLURM job offers, and the variables that they get."""

import codecs
import os
import re
from pathlib import Path

from trainer import console
from trainer.config.keys import MAX_RANKS
from trainer.config.schema import Config
from trainer.console import redaction
from trainer.errors import InputError
from trainer.launch.cluster import sbatch

_LARGEST_BYTES = 1 << 20
_MOST_SLOTS = 1024
# A name starts with a letter or digit, so that ssh can never take it for an option.
_ENTRY = re.compile(
    r"(?P<host>[a-z0-9][\w.@:-]*)\s+slots\s*=\s*(?P<slots>\d{1,9})(\s+max[_-]slots\s*=\s*\d+)?",
    re.IGNORECASE | re.ASCII,
)
_ASSIGNMENT = re.compile(
    r"""(?:export\s+)?(?P<name>[A-Za-z_][A-Za-z\d_]*)\s*=
        (?:\s*+(?:"(?P<double>[^"\0]*)"|'(?P<single>[^'\0]*)')\s*|(?P<bare>[^\0]*?))(?:\s\#.*)?""",
    re.VERBOSE,
)


def devices(config: Config) -> int | None:
    """How many ranks the launcher will start, or None where that is left to the mesh."""
    if config.launcher.kind == "hostfile":
        slots = read_hostfile(config.launcher.hostfile)
        if (least := config.launcher.min_nodes or 1) > len(slots):
            raise InputError(
                f"launcher.min_nodes={least} is more than the {len(slots)} hosts of "
                f"launcher.hostfile={config.launcher.hostfile}. Lower it, or list more hosts."
            )
        return sum(slots.values())
    if config.launcher.kind == "slurm":
        sbatch.options(config)
        return (config.launcher.nodes or 1) * sbatch.ranks_per_node(config)
    return None


def hosts(config: Config) -> list[str] | None:
    """The host of each rank, where that is known before the job starts."""
    if config.launcher.kind != "hostfile":
        return None
    listed = read_hostfile(config.launcher.hostfile)
    return [host for host, slots in listed.items() for _ in range(slots)]


def read_hostfile(path: str | Path | None) -> dict[str, int]:
    """Each host's slots, in the file's order."""
    if not path:
        raise InputError("launcher=hostfile needs launcher.hostfile=FILE, which lists the hosts.")
    key = f"launcher.hostfile={path}"
    slots: dict[str, int] = {}
    lines: dict[str, int] = {}
    text = _text(Path(path).expanduser(), key, "Name a file with lines like `node1 slots=8`.")
    for number, line in enumerate(text.splitlines(), 1):
        line = " ".join(line.partition("#")[0].split())
        if not line:
            continue
        entry = _ENTRY.fullmatch(line)
        if not entry or not 1 <= int(entry["slots"]) <= _MOST_SLOTS:
            raise InputError(
                f"{key}, line {number}: {line[:80]!r} is not a host with 1 to {_MOST_SLOTS} "
                "slots. Write one host a line, as in `node1 slots=8`."
            )
        host = entry["host"]
        if (first := lines.setdefault(host.lower(), number)) != number:
            raise InputError(f"{key} lists {host} on lines {first} and {number}. Keep one of them.")
        slots[host] = int(entry["slots"])
    if not slots:
        raise InputError(f"{key} lists no host. Write one host a line, as in `node1 slots=8`.")
    if (total := sum(slots.values())) > MAX_RANKS:
        raise InputError(f"{key} has {total:,} slots, and the limit is {MAX_RANKS:,}. List fewer.")
    return slots


def deepspeed_env() -> dict[str, str]:
    """The variables in DeepSpeed's environment file. The working folder's beats the home's."""
    name = os.environ.get("DS_ENV_FILE") or ".deepspeed_env"
    variables: dict[str, str] = {}
    folders = (Path(os.path.expanduser("~")), Path.cwd())
    for path in dict.fromkeys(folder / name for folder in folders):
        if os.path.isfile(path) and (found := _read_variables(path)):
            redaction.learn(found)
            console.tell(f"{path} sets {', '.join(found)} on every host.")
            variables |= found
    return variables


def _read_variables(path: Path) -> dict[str, str]:
    advice = "Write one variable a line, as in `NCCL_DEBUG=INFO`."
    variables = {}
    for number, line in enumerate(_text(path, str(path), advice).splitlines(), 1):
        line = line.strip()
        if not line or line.startswith("#"):
            continue
        if not (entry := _ASSIGNMENT.fullmatch(line)):  # it is not quoted: it may hold a secret
            raise InputError(f"{path}, line {number}, is not NAME=value. {advice}")
        bare = (entry["bare"] or "").strip()
        variables[entry["name"]] = entry["double"] or entry["single"] or bare
    return variables


def _text(path: Path, key: str, advice: str) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_BYTES + 1)
    except OSError as error:
        raise InputError(f"{key} cannot be read: {error.strerror}. {advice}") from None
    if len(data) > _LARGEST_BYTES:
        raise InputError(f"{key} is larger than 1 MiB, which is the limit. {advice}")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if wide else "utf-8-sig", errors="replace")
