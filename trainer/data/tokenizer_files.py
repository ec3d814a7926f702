"""Finds a tokenizer's files, on disk or on the Hugging Face hub, and reads their settings."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainer.data.records.decoding import read_text
from trainer.errors import InputError
from trainer.hub.client import Repository, is_offline
from trainer.hub.files import read_json

FAST = "tokenizer.json"
_ADDED = "added_tokens.json"
SLOW = ("tokenizer.model", "vocab.json", "merges.txt", _ADDED)
_OTHER_VOCABULARIES = (
    *("tekken.json", "tiktoken.model", "vocab.txt"),
    *("spiece.model", "spm.model", "sentencepiece.model", "sentencepiece.bpe.model"),
)
_OPTIONS = "tokenizer_config.json"
_SETTINGS = (_OPTIONS, "special_tokens_map.json", "config.json")
_TEMPLATE = "chat_template.jinja"
_NAMED = "additional_chat_templates"
_WRAPPED = {"text_config", "vision_config", "audio_config"}
PROCESSOR_TEMPLATE = "chat_template.json"
DEFAULT = "default"


def find_files(
    key: str, source: str, revision: str | None, everything: bool = False
) -> dict[str, Path]:
    """The files by their standard names. Empty if the folder or repository has no tokenizer.

    `everything` includes the vocabulary files that tokenizer.json makes needless for training.
    """
    path = Path(source).expanduser()
    if path.is_file() and path.name != FAST:
        return {FAST: path}
    folder = path.parent if path.is_file() else path
    repository = None if folder.is_dir() else Repository(key, source, revision)

    def found(*names: str) -> dict[str, Path]:
        files = {name: repository.file(name) if repository else folder / name for name in names}
        return {name: file for name, file in files.items() if file and file.is_file()}

    vocabulary = found(FAST) or found(*SLOW, *_OTHER_VOCABULARIES)
    if not vocabulary:
        if repository and is_offline() and key == "data.tokenizer":
            raise InputError(
                f"{key}={source} is neither on disk nor in the hub's cache, and HF_HUB_OFFLINE is "
                "set. Unset it, or give a folder or a tokenizer.json."
            )
        return {}
    if repository:
        snapshot = next(iter(vocabulary.values())).parent
        repository = replace(repository, revision=snapshot.name)  # all files are of one commit
    files = vocabulary | found(*_SETTINGS, _TEMPLATE, *(SLOW if everything else ()))
    if _reads_added_tokens(files):
        files |= found(_ADDED)
    if repository:
        files |= found(*(n for n in repository.names_in(_NAMED, snapshot) if n.endswith(".jinja")))
    else:
        files |= _in_folder(folder)
    has_jinja = any(name.endswith(".jinja") for name in files)
    if has_jinja or settings(files, _OPTIONS).get("chat_template"):
        return files
    # Only a wrapper has a processor, so other models that are cached need no further request.
    if repository and not _WRAPPED & settings(files, "config.json").keys():
        return files
    return files | found(PROCESSOR_TEMPLATE)


def settings(files: dict[str, Path], name: str) -> dict[str, Any]:
    return read_json(files[name]) if name in files else {}


def options(files: dict[str, Path]) -> dict[str, Any]:
    """Return tokenizer_config.json without its templates, and without paths to other files."""
    return {
        name: value
        for name, value in settings(files, _OPTIONS).items()
        if name != "chat_template" and not name.endswith(("_file", "_files"))
    }


def _reads_added_tokens(files: dict[str, Path]) -> bool:
    """transformers reads added_tokens.json only for settings from before they listed those."""
    return "added_tokens_decoder" not in settings(files, _OPTIONS)


def vocabulary_files(files: dict[str, Path]) -> list[Path]:
    for names in ([FAST], sorted(SLOW), _OTHER_VOCABULARIES):
        if found := [files[name] for name in names if name in files]:
            return found
    return []


def pipeline_inputs(files: dict[str, Path]) -> dict[str, bytes]:
    """Return the content of each file that decides the ids, with JSON in plain UTF-8."""
    names = {FAST} if FAST in files else {*SLOW, *_OTHER_VOCABULARIES} - {_ADDED}
    if _reads_added_tokens(files):
        names.add(_ADDED)
    contents = {}
    for name in names & files.keys():
        file = files[name]
        contents[name] = read_text(file).encode() if name.endswith(".json") else file.read_bytes()
    for name in files.keys() & _SETTINGS:
        values = _typed(options(files)) if name == _OPTIONS else settings(files, name)
        contents[name] = json.dumps(values).encode()
    return contents


def _typed(values: dict[str, Any]) -> dict[str, Any]:
    """Mark each named token that is a mapping, or transformers would refuse it."""
    return {
        name: {"__type": "AddedToken"} | value
        if name.endswith("_token") and isinstance(value, dict)
        else value
        for name, value in values.items()
    }


def named_tokens(files: dict[str, Path]) -> dict[str, str]:
    """Such as bos_token and eos_token."""
    names = {}
    for file in ("special_tokens_map.json", _OPTIONS):
        for name, value in settings(files, file).items():
            text = value.get("content") if isinstance(value, dict) else value
            if name.endswith("_token") and isinstance(text, str):
                names[name] = text
    return names


def chat_templates(given: str | None, files: dict[str, Path]) -> dict[str, str]:
    """The templates of `data.chat_template`, or else the tokenizer's own, by name.

    A single template is named "default". The result is empty if there is none.
    """
    if given is None:
        return _own_templates(files)
    if "{%" in given or "{{" in given:
        return {DEFAULT: given}
    path = Path(given).expanduser()
    if path.is_dir():
        templates = _own_templates(find_files("data.chat_template", given, None) | _in_folder(path))
    else:
        templates = _templates_in(path) if path.is_file() else {}
    if not templates:
        raise InputError(
            f"data.chat_template={given} is not a file that holds a template. Give a Jinja file, "
            "a tokenizer_config.json with a chat_template, a tokenizer's folder, or the template "
            "itself."
        )
    return templates


def _in_folder(folder: Path) -> dict[str, Path]:
    paths = [
        folder / _TEMPLATE,
        folder / _OPTIONS,
        *folder.glob(f"{_NAMED}/*.jinja"),
    ]
    return {path.relative_to(folder).as_posix(): path for path in paths if path.is_file()}


def _own_templates(files: dict[str, Path]) -> dict[str, str]:
    """As in transformers, any template file replaces all those in tokenizer_config.json."""
    named = {Path(name).stem: files[name] for name in sorted(files) if name.startswith(_NAMED)}
    if jinja := ({DEFAULT: files[_TEMPLATE]} if _TEMPLATE in files else {}) | named:
        return {name: text for name, file in jinja.items() if (text := _jinja_in(file))}
    file = files.get(PROCESSOR_TEMPLATE) or files.get(_OPTIONS)
    return _templates_in(file) if file else {}


def _jinja_in(file: Path) -> str:
    return re.sub(r"\n\s*\Z", "", read_text(file))


def _templates_in(file: Path) -> dict[str, str]:
    found = (
        read_json(file).get("chat_template") if file.suffix.lower() == ".json" else _jinja_in(file)
    )
    if not found:
        return {}
    if isinstance(found, list) and all(isinstance(entry, dict) for entry in found):
        pairs = [(entry.get("name"), entry.get("template")) for entry in found]
    else:
        pairs = list(found.items()) if isinstance(found, dict) else [(DEFAULT, found)]
    if not all(isinstance(name, str) and isinstance(text, str) for name, text in pairs):
        raise InputError(
            f"chat_template in {file} must be a template, a mapping from names to templates, or a "
            'list of {"name": ..., "template": ...}. Mend it, or give data.chat_template=FILE.'
        )
    return dict(pairs)
