"""What --help, --cfg, --info and --hydra-help print."""

import textwrap
from typing import Any

import yaml
from hydra._internal.utils import get_args_parser

from trainer.config import stored
from trainer.config.keys import DEFAULTS, nest
from trainer.config.overrides import GROUPS
from trainer.config.presets import Presets, default_choices
from trainer.config.request import Request
from trainer.errors import InputError


def reference(presets: Presets) -> str:
    def row(name: str, words: list[str]) -> str:
        return textwrap.fill(
            ", ".join(words), 100, initial_indent=f"  {name:<12}", subsequent_indent=" " * 14
        )

    usual = default_choices()
    lines = ["groups, with the default first (group=option):"]
    for group in GROUPS:
        first = usual.get(group, "none")
        lines.append(row(group, list(dict.fromkeys([first, *presets.names(group)]))))
    lines += ["", "keys (section.key=value):"]
    lines += [row(name, [k for k in keys if k != "kind"]) for name, keys in nest(DEFAULTS).items()]
    return "\n".join([*lines, "", "example: stagewise mesh.pp=4 schedule=zb_v train.steps=20"])


def show_config(request: Request, part: str, package: str | None) -> None:
    if package:
        part = "hydra" if package.split(".")[0] == "hydra" else "job"
    if part != "job":
        name = request.presets.primary
        overrides = request.normalized()
        request.hydra_settings()  # a fault in the files is told without a traceback
        request.application().show_cfg(name, overrides, "hydra", package, resolve=False)
    if part != "hydra":
        tree: Any = stored.to_dict(request.compose())
        for step in package.split(".") if package else ():
            if not isinstance(tree, dict) or step not in tree:
                raise InputError(f"--package {package} is not a part of the config.")
            tree = tree[step]
        print(yaml.safe_dump(tree, sort_keys=False, allow_unicode=True), end="")


def show_info(request: Request, topic: str) -> None:
    request.hydra_settings()
    request.application().show_info(topic, request.presets.primary, request.normalized())


def show_hydra_help(request: Request) -> None:
    parser = get_args_parser()
    request.application().hydra_help(request.presets.primary, parser, parser.parse_args([]))
