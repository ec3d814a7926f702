"""The flags and arguments of every command."""

import argparse
import difflib
from pathlib import Path
from typing import NoReturn

from trainer import __version__
from trainer.errors import InputError

COMMANDS = ("plan", "verify", "doctor", "prepare", "eval", "generate", "report", "export")
_USAGE = """\
stagewise [-m] [--from RUN] [key=value ...]   train
       stagewise plan [--json] [-m] [key=value ...]  show cuts, schedule, idle time and memory
       stagewise verify [--json] [key=value ...]     compare the mesh with one plain process
       stagewise doctor [--json] [--save FILE] [key=value ...]
                                                     check and measure the devices and links
       stagewise prepare [key=value ...]             tokenize and cache the data
       stagewise eval [--json] RUN [key=value ...]   measure a checkpoint's loss on held-out data
       stagewise generate [--json] [--prompt TEXT] RUN [key=value ...]
                                                     answer prompts with a checkpoint
       stagewise report [--json] DIR ...             explain a run, or compare several or a sweep
       stagewise export [--merge] [--best] RUN OUT   write a Hugging Face model folder"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[:1].upper()}{message[1:]}. See {self.prog} --help.")


def parse(arguments: list[str]) -> argparse.Namespace:
    """The result names its `command`. Without one on the command line, that is `train`."""
    if arguments and (own_parser := OWN_PARSERS.get(arguments[0])):
        options = argparse.Namespace(command=arguments[0])
        return own_parser().parse_intermixed_args(arguments[1:], options)
    if arguments and arguments[0] not in COMMANDS:
        _refuse_mistyped_command(arguments[:1])  # before its flags are called unknown
    parser = config_parser()
    options = parser.parse_intermixed_args(arguments)
    words = options.overrides
    options.command = command = words.pop(0) if words and words[0] in COMMANDS else "train"
    if command in OWN_PARSERS:
        parser.error(f"{command} must come before its flags")
    if command == "train":
        _refuse_mistyped_command(words)
    if options.json and command not in ("plan", "verify", "doctor"):
        parser.error("--json goes with plan, verify, doctor, eval, generate and report")
    if options.save and command != "doctor":
        parser.error("--save goes with doctor")
    return options


def _refuse_mistyped_command(words: list[str]) -> None:
    """Refuse the first word that is neither a flag nor an override."""
    word = next((word for word in words if "=" not in word and word[:1] not in "-~"), None)
    if word is None:
        return
    if word in COMMANDS:
        raise InputError(f"The command {word} must come first: stagewise {word} key=value ...")
    begun = [name for name in ("train", *COMMANDS) if word.lower().startswith(name)]
    near = begun or difflib.get_close_matches(word.lower(), ("train", *COMMANDS), n=1)
    hint = f" Did you mean stagewise {near[0]}?" if near else ""
    if near == ["train"]:
        hint = " Did you mean to train?"
    raise InputError(
        f"{word} is neither a command nor key=value.{hint}\nThe commands are "
        f"{', '.join(COMMANDS[:-1])} and {COMMANDS[-1]}. To train, give no command: "
        "stagewise key=value ..."
    )


def config_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        "stagewise",
        _USAGE,
        "Pipeline-parallel training, driven by config.",
        add_help=False,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("overrides", nargs="*", help=argparse.SUPPRESS)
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


def _eval_parser() -> argparse.ArgumentParser:
    return _checkpoint_parser("eval", "Measure a checkpoint's loss on held-out data.")


def _generate_parser() -> argparse.ArgumentParser:
    parser = _checkpoint_parser("generate", "Answer prompts, by default held-out ones.")
    add = parser.add_argument
    add("--prompt", action="append", default=[], metavar="TEXT", help="may be given several times")
    add("--max-tokens", type=int, metavar="N", help="the most tokens of an answer")
    add("--temperature", type=float, default=0.0, metavar="T", help="sample; 0 is greedy")
    return parser


def _checkpoint_parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = _Parser(f"stagewise {command}", description=description)
    add = parser.add_argument
    add("source", type=_path, metavar="RUN_OR_CHECKPOINT")
    add("overrides", nargs="*", default=[], metavar="key=value", help="a mesh, or other data")
    add("--json", action="store_true", help="print JSON and nothing else")
    add("-cd", "--config-dir", type=_path, metavar="DIR", help="find your own presets in DIR")
    return parser


def _report_parser() -> argparse.ArgumentParser:
    parser = _Parser("stagewise report", description="Explain a run, or compare runs or a sweep.")
    parser.add_argument("dirs", nargs="+", metavar="DIR", help="the folder of a run or a sweep")
    parser.add_argument("--json", action="store_true", help="print JSON and nothing else")
    return parser


def _export_parser() -> argparse.ArgumentParser:
    parser = _Parser("stagewise export", description="Write a Hugging Face model folder.")
    parser.add_argument("source", type=_path, metavar="RUN_OR_CHECKPOINT")
    parser.add_argument("out", type=_path, metavar="OUT")
    parser.add_argument("--merge", action="store_true", help="fold LoRA adapters into the model")
    parser.add_argument("--best", action="store_true", help="take what checkpoint.keep_best kept")
    return parser


def _path(text: str) -> Path:
    return Path(text).expanduser().absolute()


# The other commands share `config_parser`, and are handed the request that it describes.
OWN_PARSERS = {
    "eval": _eval_parser,
    "generate": _generate_parser,
    "report": _report_parser,
    "export": _export_parser,
}
