"""The `stagewise` program. Each command has a module, and only that one is imported."""

import atexit
import io
import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any, NoReturn

from trainer import console
from trainer.cli import arguments
from trainer.errors import InputError, StagewiseError

if TYPE_CHECKING:
    from trainer.config.schema import Config

_FIRST_RANK_S = 3
_LOCAL_RANK_FLAGS = ("--local_rank=", "--local-rank=")  # a launcher's; the environment has it too


def run() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may be plain ASCII
    console.guard_streams()
    statuses: list[int] = []
    atexit.register(_end_at_once, statuses)  # it runs after all that the command registers
    statuses.append(main(sys.argv[1:]))
    sys.exit(statuses[0])


def _end_at_once(statuses: list[int]) -> None:
    """Skip taking the interpreter apart, which is slow with torch. A crash leaves no status."""
    if statuses:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):  # its reader may have left
                stream.flush()
        os._exit(statuses[0])


def main(words: Sequence[str]) -> int:
    """Run the command that `words` give, and return its exit status."""
    try:
        status = _dispatch([word for word in words if not word.startswith(_LOCAL_RANK_FLAGS)])
        sys.stdout.flush()
        return status
    except StagewiseError as error:
        if "RANK" in os.environ and os.environ.get("LOCAL_RANK", "0") != "0":
            # If this host's first rank has the same fault, it tells it, and the launcher ends us.
            time.sleep(_FIRST_RANK_S)
        print(error, file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `stagewise plan | head`
        console.discard(sys.stdout)
        return 128 + signal.SIGPIPE


def _dispatch(words: list[str]) -> int:
    options = arguments.parse(words)
    module = f"trainer.cli.{options.command}"
    if options.command in arguments.OWN_PARSERS:
        return import_module(module).execute(options)

    from trainer.config import inspection
    from trainer.config.presets import PRIMARY, Presets
    from trainer.config.request import Request

    presets = Presets(options.config_dir, options.config_name or PRIMARY)
    overrides = tuple(options.overrides)
    request = Request(
        overrides, presets, options.earlier, options.multirun, _has_examples, _adapter_keys
    )
    if options.help:
        print(f"{arguments.config_parser().format_help()}\n{inspection.reference(presets)}")
    elif options.cfg:
        inspection.show_config(request, options.cfg, options.package)
    elif options.info:
        inspection.show_info(request, options.info)
    elif options.hydra_help:
        inspection.show_hydra_help(request)
    else:
        if request.is_sweep():
            _check_sweep(options.command, request.typed())
        return import_module(module).execute(request, options)
    return 0


def _adapter_keys(values: dict[str, Any]) -> dict[str, Any]:
    from trainer.hub.adapter import adapter_keys  # only an imported model needs it

    return adapter_keys(values)


def _has_examples(config: "Config") -> bool:
    from trainer.data.peeking import has_examples  # few commands need the data's imports

    return has_examples(config)


def _check_sweep(command: str, overrides: str) -> None:
    from trainer.launch import place

    if command not in ("train", "plan"):
        raise InputError(f"-m goes with training and with plan. Run {command} once for each job.")
    if outside := place.detect():
        raise InputError(
            f"Under {outside.launcher}, every rank would run the sweep by itself. Start it "
            f"directly, and it launches each job's ranks: stagewise -m {overrides}\n"
            "On a cluster, add launcher.hostfile=FILE or launcher=slurm."
        )
