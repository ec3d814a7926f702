"""The `stagewise` command. Each subcommand imports only what it needs, so that it answers fast."""

import argparse
import io
import os
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from trainer import __version__, console
from trainer.errors import InputError, StagewiseError

_USAGE = """\
stagewise [-m] [--from RUN] [key=value ...]   train
       stagewise plan [--json] [-m] [key=value ...]  show cuts, schedule, idle time and memory
       stagewise verify [--json] [key=value ...]     compare the mesh with one plain process
       stagewise doctor [--json] [--save FILE] [key=value ...]
                                                     check and measure the devices and links
       stagewise prepare [key=value ...]             tokenize and cache the data
       stagewise report [--json] DIR ...             explain a run, or compare several or a sweep
       stagewise export [--merge] RUN OUT            write a Hugging Face model folder"""
_COMMANDS = ("plan", "verify", "doctor", "prepare", "report", "export")
_FIRST_RANK_S = 3


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[:1].upper()}{message[1:]}. See {self.prog} --help.")


def run() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may be plain ASCII
    console.guard_streams()
    sys.exit(main(sys.argv[1:]))


def main(arguments: Sequence[str]) -> int:
    """Returns the exit status."""
    try:
        status = _dispatch([a for a in arguments if not _is_local_rank(a)])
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
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def _is_local_rank(argument: str) -> bool:
    """`deepspeed` puts this first. The environment says the same."""
    return argument.startswith(("--local_rank=", "--local-rank="))


def _dispatch(arguments: list[str]) -> int:
    if arguments[:1] == ["report"]:
        return _report(arguments[1:])
    if arguments[:1] == ["export"]:
        return _export(arguments[1:])
    parser = _config_parser()
    options = parser.parse_intermixed_args(arguments)
    command = options.words.pop(0) if options.words and options.words[0] in _COMMANDS else "train"
    if command in ("report", "export"):
        parser.error(f"{command} must come before its flags")
    if options.json and command not in ("plan", "verify", "doctor"):
        parser.error("--json goes with plan, verify, doctor and report")
    if options.save and command != "doctor":
        parser.error("--save goes with doctor")

    from trainer.config import inspection
    from trainer.config.presets import PRIMARY, Presets
    from trainer.config.request import Request

    presets = Presets(options.config_dir, options.config_name or PRIMARY)
    request = Request(tuple(options.words), presets, options.earlier, options.multirun)
    if options.help:
        print(f"{parser.format_help()}\n{inspection.reference(presets)}")
    elif options.cfg:
        inspection.show_config(request, options.cfg, options.package)
    elif options.info:
        inspection.show_info(request, options.info)
    elif options.hydra_help:
        inspection.show_hydra_help(request)
    else:
        from trainer.cli.commands import execute

        return execute(command, request, options.json, options.save)
    return 0


def _config_parser() -> _Parser:
    parser = _Parser(
        "stagewise",
        _USAGE,
        "Pipeline-parallel training, driven by config.",
        add_help=False,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("words", nargs="*", help=argparse.SUPPRESS)
    add("-h", "--help", action="store_true", help="show this, with every option and key")
    add("--version", action="version", version=f"stagewise {__version__}")
    add("-m", "--multirun", action="store_true", help="sweep over key=a,b,...")
    add("--from", dest="earlier", type=_path, metavar="RUN", help="start from a run's config")
    add("--json", action="store_true", help="print JSON and nothing else")
    add("--save", type=_path, metavar="FILE", help="write the doctor's hardware preset to FILE")
    add("-cd", "--config-dir", type=_path, metavar="DIR", help="find your own presets in DIR")
    add("-cn", "--config-name", metavar="NAME", help="start from NAME.yaml in that folder")
    add("-c", "--cfg", choices=("job", "hydra", "all"), help="print the config and stop")
    add("-p", "--package", metavar="KEY", help="print only this part of it")
    add("--resolve", action="store_true", help=argparse.SUPPRESS)  # it always is
    topics = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")
    add("-i", "--info", nargs="?", const="all", choices=topics, metavar="TOPIC", help="Hydra's")
    add("--hydra-help", action="store_true", help="Hydra's own help")
    return parser


def _path(text: str) -> Path:
    return Path(text).expanduser().absolute()


def _report(arguments: list[str]) -> int:
    parser = _Parser("stagewise report", description="Explain a run, or compare runs or a sweep.")
    parser.add_argument("dirs", nargs="+", metavar="DIR", help="the folder of a run or a sweep")
    parser.add_argument("--json", action="store_true", help="print JSON and nothing else")
    options = parser.parse_intermixed_args(arguments)

    from trainer.report.command import report

    return report(options.dirs, options.json)


def _export(arguments: list[str]) -> int:
    parser = _Parser("stagewise export", description="Write a Hugging Face model folder.")
    parser.add_argument("source", type=_path, metavar="RUN_OR_CHECKPOINT")
    parser.add_argument("out", type=_path, metavar="OUT")
    parser.add_argument("--merge", action="store_true", help="fold LoRA adapters into the model")
    options = parser.parse_intermixed_args(arguments)

    from trainer.checkpoint.export import export

    export(options.source, options.out, options.merge)
    return 0
