"""Asks `AutoTokenizer` for the pipeline that it builds from a folder.

That is often not the folder's tokenizer.json: the settings add tokens, and a model's class may
build its own steps. This file also runs as a script, so it imports nothing of Stagewise.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any, TypedDict


class Pipeline(TypedDict):
    definition: str  # in the format of tokenizer.json
    named_tokens: dict[str, str]
    splits_specials: bool  # whether the text of a special token is read as plain text


class Unreadable(Exception):
    """`AutoTokenizer` gives no pipeline for the folder."""


def pipeline_of(folder: Path, hub_name: str) -> Pipeline:
    """`hub_name` may be empty. The library corrects the class of some models by their name."""
    if "torch" in sys.modules:
        return _load(folder, hub_name)
    # transformers imports torch wherever it can, which takes longer than all the rest.
    command = [sys.executable, "-P", __file__, str(folder), hub_name]
    child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if child.returncode:
        raise Unreadable(child.stderr.strip().rpartition("\n")[2])
    return json.loads(child.stdout.splitlines()[-1])  # type: ignore[no-any-return]


def _load(folder: Path, hub_name: str) -> Pipeline:
    import transformers

    transformers.logging.set_verbosity_error()
    try:
        tokenizer = _tokenizer(folder, hub_name)
        if _has_wrong_mistral_regex(tokenizer):
            tokenizer = _tokenizer(folder, hub_name, fix_mistral_regex=True)
    except Exception as error:  # each class of tokenizer fails in its own way
        raise Unreadable(" ".join(str(error).split()) or repr(error)) from None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise Unreadable(f"{type(tokenizer).__name__} has no form as a tokenizer.json")
    named = tokenizer.special_tokens_map.items()
    return Pipeline(
        definition=tokenizer.backend_tokenizer.to_str(),
        named_tokens={name: text for name, text in named if isinstance(text, str)},
        splits_specials=bool(tokenizer.split_special_tokens),
    )


def _tokenizer(folder: Path, hub_name: str, **options: Any) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    options |= {"trust_remote_code": False, "local_files_only": True}
    try:
        # With mistral-common installed, Mistral's own format would give no pipeline.
        return AutoTokenizer.from_pretrained(
            folder, mistral_format=False, _name_or_path=hub_name, **options
        )
    except ImportError:
        raise
    except Exception as error:
        # A model that the library does not know may still bring a whole pipeline.
        if (folder / "tokenizer.json").exists():
            return PreTrainedTokenizerFast.from_pretrained(folder, **options)
        if "trust_remote_code" in str(error):
            raise Unreadable("it needs the model's own code, and Stagewise runs none") from None
        raise


def _has_wrong_mistral_regex(tokenizer: Any) -> bool:
    """The library suspects any large tokenizer beside a Mistral config, and corrects it only on
    request. That would ruin one which is not Mistral's own, with its byte-level vocabulary."""
    from tokenizers.decoders import ByteLevel

    backend = getattr(tokenizer, "backend_tokenizer", None)
    return (
        backend is not None
        and getattr(backend, "fix_mistral_regex", None) is False
        and "fix_mistral_regex" not in tokenizer.init_kwargs
        and isinstance(backend.decoder, ByteLevel)
        and "</s>" in tokenizer.get_added_vocab()
    )


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        print(json.dumps(_load(Path(sys.argv[1]), sys.argv[2])))
    except Unreadable as error:
        sys.exit(str(error))
