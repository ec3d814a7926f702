"""Says how an export is loaded, so that it is the model that the run evaluated."""

import json
from dataclasses import dataclass
from typing import Any

from trainer.hub.classifier import AUTO_CLASS

# The release whose format the adapters have. That of experts' adapters changed in 0.19.
PEFT_VERSION = "0.22.0"
CAUSAL_LM = "AutoModelForCausalLM"
_DTYPES = {"fp32": "float32", "bf16": "bfloat16"}


@dataclass(frozen=True)
class Usage:
    """`base` is set for an adapter, and `unrounded` if bitsandbytes must round that base."""

    folder: str
    model_class: str
    precision: str
    has_tokenizer: bool
    base: str | None = None
    revision: str | None = None
    unrounded: tuple[str, ...] | None = None  # the modules that it leaves as they are
    pad_id: int | None = None  # for a classifier whose base does not state it
    has_own_base: bool = False  # whether the export holds the adapter's base
    obstacles: tuple[str, ...] = ()  # why a server that takes adapters would not give this model

    def paragraphs(self) -> list[str]:
        obstacles = [*self.obstacles, *[f"it needs the base in {self.base}"] * self.has_own_base]
        advice = "For a server, export with --merge in place of this adapter"
        return [self._text(), *[f"{advice}: {'; '.join(obstacles)}."] * bool(obstacles)]

    def _text(self) -> str:
        needs = [f"peft>={PEFT_VERSION}"] if self.base else []
        needs += ["bitsandbytes"] if self.unrounded is not None else []
        installed = f", with {' and '.join(needs)} installed" if needs else ""
        lines = [f"    {line}" if line else "" for line in self._imports() + self._statements()]
        return "\n".join([f"To load the model that was evaluated{installed}:", "", *lines])

    def _imports(self) -> list[str]:
        names = [self.model_class]
        names += ["BitsAndBytesConfig"] if self.unrounded is not None else []
        names += ["PreTrainedTokenizerFast"] if self.has_tokenizer else []
        peft = ["from peft import PeftModel"] if self.base else []
        return [*peft, f"from transformers import {', '.join(sorted(names))}", ""]

    def _statements(self) -> list[str]:
        dtype = _literal(_DTYPES.get(self.precision, "auto"))
        arguments = [_literal(self.base or self.folder), f"dtype={dtype}"]
        lines = []
        if self.revision:
            arguments.append(f"revision={_literal(self.revision)}")
        if self.base and self.model_class == AUTO_CLASS:
            arguments.append("num_labels=1")
        if self.unrounded is not None:
            arguments.append("quantization_config=nf4")
            lines += [
                "nf4 = BitsAndBytesConfig(",
                "    load_in_4bit=True,",
                '    bnb_4bit_quant_type="nf4",',
                f"    bnb_4bit_compute_dtype={dtype},",
                f"    llm_int8_skip_modules={_literal(self.unrounded)},",
                ")",
            ]
        lines.append(f"model = {self.model_class}.from_pretrained({', '.join(arguments)})")
        if self.pad_id is not None:
            lines.append(f"model.config.get_text_config().pad_token_id = {self.pad_id:d}")
        if self.base:
            lines.append(f"model = PeftModel.from_pretrained(model, {_literal(self.folder)})")
        if self.has_tokenizer:
            # For some types of model, AutoTokenizer would apply their own rules to any tokenizer.
            loading = f"PreTrainedTokenizerFast.from_pretrained({_literal(self.folder)})"
            lines.append(f"tokenizer = {loading}")
        return lines


def serving_obstacles(adapter: dict[str, Any], usage: Usage) -> tuple[str, ...]:
    """`adapter` has the settings that were written for it."""
    reasons = []
    if adapter.get("target_parameters"):
        reasons.append("it adapts experts, which vLLM refuses by default")
    if usage.model_class == AUTO_CLASS:
        reasons.append("it holds the score head, which a server may not load")
    elif adapter.get("modules_to_save"):
        reasons.append("it holds whole token tables, which vLLM refuses")
    if usage.unrounded is not None:
        reasons.append("its base must be rounded to 4 bits")
    return tuple(reasons)


def _literal(value: str | tuple[str, ...]) -> str:
    """Python's text for a value. A checkpoint supplies these, so none may be read as code."""
    return json.dumps(value, ensure_ascii=False)
