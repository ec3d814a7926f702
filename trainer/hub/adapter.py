"""A published PEFT adapter that a run starts from: its base, and the LoRA keys that describe it."""

import math
import re
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from trainer import console
from trainer.config.keys import Values, show
from trainer.config.schema import LoraConfig, ModelConfig
from trainer.errors import InputError
from trainer.hub.files import (
    ADAPTER,
    CONFIG,
    broken_file,
    local_folder,
    merge_advice,
    optional_file,
    read_json,
)
from trainer.models.blocks.score import is_score
from trainer.models.native import lora_scale

ADAPTER_WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."
FIRST_MATRIX = ".lora_A.weight"
_JOINED = "gate_up_proj"
_TABLES = {
    "embedding": re.compile(r"(embed_tokens|embed_in|wte|embeddings?)\.weight$"),
    "head": re.compile(r"(lm_head|embed_out)\.weight$"),
}
# With any of these, peft computes something other than the base plus a scaled product.
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "layer_replication"),
    *("trainable_token_indices", "alora_invocation_tokens"),
    *("arrow_config", "kasa_config", "monteclora_config", "velora_config"),
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others change the base


def adapter_source(adapter: str) -> ModelConfig:
    """Where the files of `model.adapter` lie. It is a folder, NAME or NAME@REVISION."""
    if Path(adapter).expanduser().exists() or adapter.startswith(("/", ".", "~")):
        return ModelConfig("hf", pretrained=adapter)
    name, _, revision = adapter.partition("@")
    return ModelConfig("hf", pretrained=name, revision=revision or None)


def is_beside_its_base(model: ModelConfig) -> bool:
    """Whether the adapter's files lie among those of `model.pretrained`."""
    return adapter_source(model.adapter).pretrained == model.pretrained if model.adapter else False


def tokenizer_owner(model: ModelConfig) -> ModelConfig:
    """An adapter that was saved with a tokenizer was trained with that one, and its template."""
    if not model.adapter:
        return model
    source = adapter_source(model.adapter)
    is_gone = not (source.revision or Path(model.adapter).is_dir())  # a resume needs it no more
    return source if not is_gone and optional_file(source, "tokenizer_config.json") else model


class PublishedAdapter:
    """It is refused on opening unless it is plain LoRA."""

    def __init__(self, adapter: str) -> None:
        self.source = adapter_source(adapter)
        self.shown = f"The adapter {self.source.pretrained}"
        self._file = self._required(ADAPTER, "Give a folder or hub name that peft has saved to.")
        self.settings = read_json(self._file)
        if setting := self._unsupported_setting():
            raise self.refusal(f"has {setting}={show(self.settings.get(setting))}")

    def _required(self, name: str, advice: str) -> Path:
        try:
            path = optional_file(self.source, name, refresh=name == ADAPTER)
        except InputError as error:
            raise InputError(str(error).replace("model.pretrained", "model.adapter")) from None
        if not path:
            raise InputError(f"{self.shown} has no {name}. {advice}")
        return path

    def _unsupported_setting(self) -> str | None:
        settings = self.settings
        rank = settings.get("r")
        alpha = settings.get("lora_alpha")
        is_supported = {
            "peft_type": str(settings.get("peft_type")).upper() == "LORA",
            "task_type": settings.get("task_type") in (None, "CAUSAL_LM", "SEQ_CLS"),
            "r": type(rank) is int and rank > 0,
            "lora_alpha": isinstance(alpha, int | float) and alpha > 0,
            "bias": settings.get("bias", "none") == "none",
            "init_lora_weights": settings.get("init_lora_weights", True) in _PLAIN_STARTS,
            "rank_pattern": self._only_doubles_joined("rank_pattern", rank),
            "alpha_pattern": self._only_doubles_joined("alpha_pattern", alpha),
            "target_parameters": not any(name.endswith(".weight") for name in self._parameters),
            **{name: not settings.get(name) for name in _VARIANTS},
        }
        return next((name for name, is_met in is_supported.items() if not is_met), None)

    def _only_doubles_joined(self, key: str, usual: Any) -> bool:
        """Experts' joined projections may have twice the rank, if their scale stays the same."""
        pattern = self.settings.get(key) or {}
        if not isinstance(pattern, dict) or self.settings.get("use_rslora"):
            return not pattern
        has_both = {*(self.settings.get("rank_pattern") or ())} == {
            *(self.settings.get("alpha_pattern") or ())
        }
        return has_both and all(n.endswith(_JOINED) and v == 2 * usual for n, v in pattern.items())

    def refusal(self, reason: str) -> InputError:
        return InputError(
            f"{self.shown} {reason}, which Stagewise cannot train. {merge_advice(self.source)}"
        )

    @property
    def _parameters(self) -> list[str]:
        return [str(name) for name in self.settings.get("target_parameters") or ()]

    @property
    def pinned(self) -> str:
        """Its name in a form that cannot move. The hub's cache names a folder after its commit."""
        folder = local_folder(self.source)
        return str(folder) if folder else f"{self.source.pretrained}@{self._file.parent.name}"

    @cached_property
    def weights_file(self) -> Path:
        advice = "Pickled weights are not read: save them again as safetensors."
        return self._required(ADAPTER_WEIGHTS, advice)

    @cached_property
    def _names(self) -> list[str]:
        from safetensors import SafetensorError, safe_open

        try:
            with safe_open(self.weights_file, "np") as file:
                return [name.removeprefix(PREFIX) for name in file.offset_keys()]
        except (SafetensorError, OSError) as error:
            raise broken_file(self.weights_file, error) from None

    def base(self) -> tuple[str, str | None]:
        """The base's name and revision. As in `from_pretrained`, one beside the adapter wins."""
        folder = local_folder(self.source)
        name = self.settings.get("base_model_name_or_path")
        if folder and (folder / CONFIG).is_file():
            return str(folder), None
        if folder and str(name).endswith("/base") and (folder / "base" / CONFIG).is_file():
            return str(folder / "base"), None  # an export's own, wherever the export has moved
        if isinstance(name, str) and Path(name).is_dir():
            return name, None
        if isinstance(name, str) and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
            return name, self.settings.get("revision")
        raise InputError(
            f"{self.shown} has base_model_name_or_path={show(name)}, which is no folder here and "
            f"no hub name. Use model.pretrained=BASE model.adapter={self.source.pretrained}."
        )

    def lora(self) -> LoraConfig:
        rank = self.settings["r"]
        alpha = self.settings["lora_alpha"]
        if self.settings.get("use_rslora"):  # its scale is alpha over the root of the rank
            alpha *= math.sqrt(rank)
        tables = [name for name, table in _TABLES.items() if any(map(table.search, self._names))]
        return LoraConfig(rank, float(alpha), self._targets(), tables or None)

    def _targets(self) -> list[str]:
        """The tensors say what is adapted, so a regex or a choice of layers need not be read."""
        firsts = (name for name in self._names if name.endswith(FIRST_MATRIX))
        paths = (name.removesuffix(FIRST_MATRIX).replace(".base_layer", "") for name in firsts)
        owners = list(dict.fromkeys(paths))
        on_tables = [name for name in self._names if re.search("lora_embedding|lm_head.lora", name)]
        if on_tables or not owners:
            raise self.refusal(f"holds {on_tables[0]}" if on_tables else "holds no LoRA matrices")
        maps = [path for path in owners if not path.endswith(".experts")]
        given = self.settings.get("target_modules")
        is_narrowed = self.settings.get("layers_to_transform") is not None
        is_narrowed = is_narrowed or bool(self.settings.get("exclude_modules"))
        if isinstance(given, list) and maps == owners and not is_narrowed:
            return sorted(str(n) for n in given if any(f".{m}".endswith(f".{n}") for m in maps))
        stacks = sorted({name.rpartition(".")[2] for name in self._parameters})
        if _JOINED in stacks and self.settings.get("rank_pattern"):
            stacks = [*(name for name in stacks if name != _JOINED), "gate_proj", "up_proj"]
        return maps + [f"{path}.{name}" for path in owners if path not in maps for name in stacks]

    def check_fit(self, lora: LoraConfig, has_score_head: bool) -> None:
        """Refuse settings under which the adapter would compute something else."""
        if not lora.rank:
            raise InputError(
                f"lora.rank=0 trains a whole model. {self.shown} trains on if that key is left "
                f"out. {merge_advice(self.source)}"
            )
        own = self.lora()
        is_same = {
            "rank": lora.rank == own.rank,
            "alpha": math.isclose(lora_scale(lora), lora_scale(own)),
            "also_train": set(own.also_train or ()) <= set(lora.also_train or ()),
        }
        if key := next((key for key, same in is_same.items() if not same), None):
            raise InputError(
                f"{self.shown} has lora.{key}={show(getattr(own, key))}, and this run has "
                f"{show(getattr(lora, key))}. Use the adapter's value. {merge_advice(self.source)}"
            )
        if any(map(is_score, self._names)) and not has_score_head:
            raise InputError(
                f"{self.shown} is that of a reward model, which predicts no tokens. Train it on "
                "with loss=reward."
            )


def adapter_keys(values: Values) -> Values:
    """The keys that follow from an adapter in `model.pretrained` or `model.adapter`, if any."""
    base = values.get("model.pretrained")
    name = values.get("model.adapter")
    if name is None and isinstance(base, str):
        name = _named_adapter(ModelConfig("hf", pretrained=base), values.get("model.revision"))
        base = None
    if not isinstance(name, str):
        return {}
    adapter = PublishedAdapter(name)
    keys: Values = {"model.adapter": adapter.pinned}
    if not base:
        keys["model.pretrained"], keys["model.revision"] = adapter.base()
    lora = adapter.lora()
    notice = (
        f"{adapter.shown} has rank {lora.rank}. Its base is {base or keys['model.pretrained']}."
    )
    if (rate := adapter.settings.get("lora_dropout")) and not values.get("lora.dropout"):
        notice += f" It was trained with dropout, which stays off without lora.dropout={rate}."
    _tell_once(notice)
    taken = ("rank", "alpha", "targets", "also_train")
    return keys | {f"lora.{key}": getattr(lora, key) for key in taken}


def _named_adapter(source: ModelConfig, revision: str | None) -> str | None:
    """`model.adapter` for a source that holds one. What cannot be read is left to preflight."""
    try:
        if not optional_file(replace(source, revision=revision), ADAPTER):
            return None
    except InputError:
        return None
    is_pinned = revision and not local_folder(source)
    return f"{source.pretrained}@{revision}" if is_pinned else source.pretrained


_tell_once = cache(console.tell)  # a sweep composes a config for each of its jobs
