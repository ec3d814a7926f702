"""The run's tokenizer: plain bytes, or one in Hugging Face's format."""

import hashlib
import json
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from functools import cached_property
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from trainer.config.schema import Config, ModelConfig
from trainer.data import tokenizer_files
from trainer.data.auto_tokenizer import Pipeline, Unreadable, pipeline_of
from trainer.data.chat.offsets import ByteLevelOffsets, is_byte_level
from trainer.data.store import cache
from trainer.data.store.entries import READER_VERSION, digest_of
from trainer.data.tokenizer_files import FAST, settings
from trainer.errors import InputError
from trainer.hub.adapter import tokenizer_owner
from trainer.hub.files import files_source, source_key, text_settings

if TYPE_CHECKING:
    import tokenizers

# Each text's ids, and if asked for, the first and past-the-last character of each token.
Encoded = Iterator[tuple[NDArray[Any], NDArray[Any] | None]]

_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]")


class Bytes:
    """The tokenizer that makes a token of each byte of UTF-8."""

    name = digest = files_digest = pipeline_digest = "bytes"
    size = 256
    eos_id = pad_id = None
    adds_space = starts_with_space = False

    def __init__(self) -> None:
        self.files: dict[str, Path] = {}
        self.opening: list[int] = []
        self.specials: list[str] = []
        self.added_tokens: dict[int, str] = {}
        self.named_tokens: dict[str, str] = {}

    def encode(self, texts: Sequence[str], offsets: bool) -> Encoded:
        for text in texts:
            ids = np.frombuffer(text.encode(), np.uint8)
            after = np.cumsum(ids & 0xC0 != 0x80) if offsets else None
            yield ids, None if after is None else np.stack([after - 1, after], axis=1)

    def last_break(self, text: str, end: int) -> int:
        return max(end - 1, 0)

    def is_break(self, token: int) -> bool:
        return True

    def decode(self, ids: list[int]) -> str:
        return bytes(min(token, 255) for token in ids).decode(errors="replace")


class HuggingFace:
    """The tokenizer that `AutoTokenizer` builds from these files. Its pipeline is cached, and is
    loaded only when that is needed."""

    def __init__(self, name: str, files: dict[str, Path]) -> None:
        self.name = name
        self.files = files

    @cached_property
    def digest(self) -> str:
        """Of the vocabulary's files and the named tokens, as every release's checkpoints hold."""
        files = tokenizer_files.vocabulary_files(self.files)
        return digest_of(cache.checksums(files), self._named)

    @cached_property
    def files_digest(self) -> str:
        """Of everything in the files that `AutoTokenizer` gets to see."""
        contents = tokenizer_files.pipeline_inputs(self.files).items()
        return digest_of({name: hashlib.sha256(content).hexdigest() for name, content in contents})

    @cached_property
    def pipeline_digest(self) -> str:
        """Of all that decides the ids, so it outlasts an edit or an upgrade that changes none."""
        key = digest_of("pipeline digest", self._cache_key)
        return str(cache.remembered(key, lambda: digest_of(self._pipeline, self.named_tokens)))

    @property
    def definition(self) -> str:
        """The pipeline, in the format of tokenizer.json."""
        return self._pipeline["definition"]

    @property
    def _hub_name(self) -> str:
        return "" if Path(self.name).expanduser().exists() else self.name

    @cached_property
    def _cache_key(self) -> str:
        versions = [version(package) for package in ("transformers", "tokenizers")]
        return digest_of("pipeline", self.files_digest, self._hub_name, versions, READER_VERSION)

    @cached_property
    def _pipeline(self) -> Pipeline:
        pipeline: Pipeline = cache.remembered(self._cache_key, self._build_pipeline)
        return pipeline

    def _build_pipeline(self) -> Pipeline:
        # In a folder of its own, the library finds nothing that the cache's key does not cover.
        with tempfile.TemporaryDirectory() as folder:
            for name, content in tokenizer_files.pipeline_inputs(self.files).items():
                Path(folder, name).write_bytes(content)
            try:
                return pipeline_of(Path(folder), self._hub_name)
            except Unreadable as error:
                raise self._unreadable(str(error).replace(folder, self.name)) from None

    def _unreadable(self, cause: str) -> InputError:
        return InputError(
            f"The tokenizer {self.name} cannot be loaded ({cause.strip()[:200].rstrip('.')}). "
            "Give data.tokenizer a Hugging Face tokenizer.json or a folder that has one, or "
            "tokenize the data yourself and name the .npy files in data.path."
        )

    @cached_property
    def _loaded(self) -> tuple["tokenizers.Tokenizer", list[int]]:
        from tokenizers import Tokenizer

        definition = self.definition
        try:
            backend = Tokenizer.from_str(definition)
            backend.no_padding()
            backend.no_truncation()
            probe = backend.encode("a")
        except Exception as error:  # tokenizers raises nothing narrower
            raise self._unreadable(str(error)) from None
        backend.encode_special_tokens = self._pipeline["splits_specials"]
        opening = probe.ids[: probe.sequence_ids.index(0)] if 0 in probe.sequence_ids else []
        # It would add its tokens to every piece of a long text, and trim spaces off offsets.
        backend.post_processor = None
        return backend, opening

    @property
    def _backend(self) -> "tokenizers.Tokenizer":
        return self._loaded[0]

    @property
    def opening(self) -> list[int]:
        """What the tokenizer puts before a document."""
        return self._loaded[1]

    @cached_property
    def _named(self) -> dict[str, Any]:
        """Each named token's text; or its id, where only the model's config has it."""
        model = settings(self.files, "config.json")
        ids = {name: model.get(f"{name}_id") for name in ("bos_token", "eos_token")}
        named = {name: v[0] if v and isinstance(v, list) else v for name, v in ids.items()}
        return named | tokenizer_files.named_tokens(self.files)

    @cached_property
    def added_tokens(self) -> dict[int, str]:
        """The text of the tokens that are never split, such as those of chats, by id."""
        return {id_: t.content for id_, t in self._backend.get_added_tokens_decoder().items()}

    @cached_property
    def named_tokens(self) -> dict[str, str]:
        """What the files name comes first, then the model's config, then the class's defaults."""
        added = self.added_tokens
        usual = next((text for text in _USUAL_END_TOKENS if text in added.values()), None)
        given: dict[str, str | None] = dict(self._pipeline["named_tokens"])
        for name, value in self._named.items():
            if isinstance(value, str):
                given.setdefault(name, value)
            elif value in added:
                given[name] = added[value]
        given.setdefault("eos_token", usual)
        return {name: text for name, text in given.items() if text}

    @property
    def specials(self) -> list[str]:
        added = self._backend.get_added_tokens_decoder().values()
        return [token.content for token in added if token.special] + [*self.named_tokens.values()]

    @property
    def eos_id(self) -> int | None:
        text = self.named_tokens.get("eos_token")
        return self._backend.token_to_id(text) if text else None

    @cached_property
    def pad_token(self) -> str | None:
        """What a reward model pads with: its own, that of the model's config, or else its EOS."""
        stated = text_settings(settings(self.files, "config.json")).get("pad_token_id")
        of_model = self.added_tokens.get(stated) if type(stated) is int else None
        return self.named_tokens.get("pad_token") or of_model or self.named_tokens.get("eos_token")

    @property
    def pad_id(self) -> int | None:
        return self._backend.token_to_id(self.pad_token) if self.pad_token else None

    @property
    def vocabulary(self) -> dict[str, int]:
        """Each token's id."""
        return dict(self._backend.get_vocab())

    @cached_property
    def size(self) -> int:
        key = digest_of("size", self._cache_key)
        return int(cache.remembered(key, lambda: max(self.vocabulary.values()) + 1))

    @cached_property
    def adds_space(self) -> bool:
        """Whether it puts a space before a text that already starts with one, as Llama 2's does."""
        whole, first, second = (self._backend.encode(text).ids for text in ("a b", "a", " b"))
        return bool(whole != first + second)

    @cached_property
    def starts_with_space(self) -> bool:
        """Whether it puts a space before a text, as SentencePiece does."""
        first, second = (self._backend.encode(text).ids for text in "ab")
        return self.decode(first + second) != "ab"

    @cached_property
    def _last_added_token(self) -> re.Pattern[str]:
        texts = [text for text in self.added_tokens.values() if not text.isspace()]
        initials = "".join(map(re.escape, {text[0] for text in texts}))
        tokens = "|".join(map(re.escape, texts))
        return re.compile(f".*(?=[{initials}])({tokens})" if texts else "(?!)", re.DOTALL)

    def last_break(self, text: str, end: int) -> int:
        """Return where the last added token within `text[:end]` starts, or 0."""
        found = self._last_added_token.match(text, 0, end)
        return found.start(1) if found else 0

    def is_break(self, token: int) -> bool:
        """Whether the text before this token and the text after it are tokenized apart."""
        return token in self.added_tokens

    def encode(self, texts: Sequence[str], offsets: bool) -> Encoded:
        """Tokenizes at once, on all cores; the result is unpacked as it is read."""
        if offsets and not self._byte_offsets:
            return map(_with_offsets, self._backend.encode_batch(texts, add_special_tokens=False))
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        ids = (np.array(one.ids, np.uint32) for one in encodings)
        return map(self._located, texts, ids) if offsets else ((own, None) for own in ids)

    @cached_property
    def _byte_offsets(self) -> ByteLevelOffsets | None:
        if not is_byte_level(self._backend) or self.starts_with_space:
            return None
        return ByteLevelOffsets(self._backend, self.size, self.added_tokens)

    def _located(self, text: str, ids: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        assert self._byte_offsets
        if (offsets := self._byte_offsets.of(text, ids)) is not None:
            return ids, offsets
        return _with_offsets(self._backend.encode(text, add_special_tokens=False))

    def decode(self, ids: list[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=False))


Tokenizer = Bytes | HuggingFace


def _with_offsets(encoding: "tokenizers.Encoding") -> tuple[NDArray[Any], NDArray[Any]]:
    edges = np.fromiter(chain.from_iterable(encoding.offsets), np.int64)  # faster than np.array
    return np.array(encoding.ids, np.uint32), edges.reshape(-1, 2)


def tokenizer_source(config: Config) -> str | None:
    """The hub name or path that the tokenizer is looked for in; None for bytes."""
    source = config.data.tokenizer or files_source(tokenizer_owner(config.model))
    return None if source == "bytes" else source


def load_tokenizer(config: Config, all_files: bool = False) -> Tokenizer:
    """`all_files` also finds the files that only other tools read."""
    source = tokenizer_source(config)
    given = config.data.tokenizer
    if source is None:
        return Bytes()
    key = "data.tokenizer" if given else source_key(config.model)
    owner = tokenizer_owner(config.model)
    revision = owner.revision if source == files_source(owner) else None
    if files := tokenizer_files.find_files(key, source, revision, all_files):
        return HuggingFace(source, files)
    if given:
        raise InputError(
            f"data.tokenizer={source} holds no tokenizer. "
            "Give bytes, a hub name, a tokenizer.json or a folder that has one."
        )
    return Bytes()


def vocabulary_advice(model: ModelConfig, tokenizer: Tokenizer, largest_id: int) -> str:
    """The ways out when the tokenizer gives an id that the model has no row for."""
    size = max(tokenizer.size, largest_id + 1)
    other = "give the model's own tokenizer as data.tokenizer."
    if model.pretrained:
        return (
            f"To add tokens, call resize_token_embeddings({size}) on the model in transformers, "
            "save it and the tokenizer with save_pretrained, and give that folder as "
            f"model.pretrained. Otherwise {other}"
        )
    if model.config:
        return f"Set vocab_size to {size} in the config.json of model.config, or {other}"
    if model._target_:
        return f"Give the token tables of model._target_={model._target_} {size} rows, or {other}"
    return f"Set model.vocab={size}, or {other}"


def save_tokenizer(
    config: Config, folder: Path, templates: dict[str, str] | None = None, pads: bool = False
) -> None:
    """Write the tokenizer as transformers loads it, or nothing for bytes.

    `templates` holds the text of the chat templates, and is by default those of the config.
    If it `pads`, it gets a pad token where it has none.
    """
    tokenizer = load_tokenizer(config, all_files=True)
    if isinstance(tokenizer, Bytes):
        return
    if templates is None:
        templates = tokenizer_files.chat_templates(config.data.chat_template, tokenizer.files)
    options = tokenizer_files.options(tokenizer.files) | tokenizer.named_tokens
    options.pop("auto_map", None)
    if pads:
        options["pad_token"] = tokenizer.pad_token
    # The generic class takes the pipeline as training had it; a model's class would rebuild it.
    options["tokenizer_class"] = "PreTrainedTokenizerFast"
    options["model_input_names"] = ["input_ids", "attention_mask"]
    if type(options.get("model_max_length")) is int:
        options["model_max_length"] = max(options["model_max_length"], config.data.seq_len)
    texts = {FAST: tokenizer.definition}
    if list(templates) == [tokenizer_files.DEFAULT]:
        texts["chat_template.jinja"] = templates[tokenizer_files.DEFAULT]
    elif templates:  # as a list, so that no stored name becomes a path
        options["chat_template"] = [{"name": n, "template": t} for n, t in templates.items()]
    texts["tokenizer_config.json"] = json.dumps(options, indent=2) + "\n"
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")
    # Converters such as llama.cpp's choose their rules by which of these files exist.
    for name in tokenizer.files.keys() & {*tokenizer_files.SLOW, "special_tokens_map.json"}:
        shutil.copyfile(tokenizer.files[name], folder / name)
