"""The tokenizer of an export, and the tokens at which the exported model stops generating."""

from pathlib import Path

from trainer import console
from trainer.checkpoint.manifest import Manifest
from trainer.config.schema import Config
from trainer.data.chat.turn_ends import may_end_turns, stop_tokens, trained_stop_tokens
from trainer.data.provenance import is_same_tokenizer
from trainer.data.tokenizer import load_tokenizer, save_tokenizer, tokenizer_source
from trainer.data.tokenizer_files import chat_templates
from trainer.errors import InputError
from trainer.models.blocks.score import is_score

_NO_PAD = " Set pad_token_id in config.json to that tokenizer's pad token, or else to its EOS."


class ExportedTokenizer:
    """Finds the run's tokenizer again. If that fails, the weights are exported without it."""

    def __init__(self, manifest: Manifest, config: Config) -> None:
        self._config = config
        self._templates: dict[str, str] | None = None
        self._pads = any(map(is_score, manifest.shapes))
        self.has_files = False
        self.pad_id: int | None = None
        self.stop_tokens = [] if config.data.eos_id is None else [config.data.eos_id]
        if source := tokenizer_source(config):
            console.say(f"Reading the tokenizer from {source}, which the checkpoint names.")
        try:
            tokenizer = load_tokenizer(config, all_files=True)
            if not is_same_tokenizer(manifest.data, tokenizer):
                raise InputError(f"{source} no longer holds the one that the run used.")
            templates = manifest.templates or chat_templates(None, tokenizer.files)
        except InputError as error:
            console.say(f"Warning: the export has no tokenizer. {error}{_NO_PAD * self._pads}")
            return
        self._templates = templates
        self.has_files = bool(tokenizer.files)
        self.pad_id = tokenizer.pad_id
        self.stop_tokens = trained_stop_tokens(config.data, tokenizer, templates, manifest.chats)
        if may_end_turns(config.data, tokenizer, manifest.chats):
            turn_ends = stop_tokens(tokenizer, templates, config.data.chat_template_kwargs)
            if templates and not (turn_ends or self._pads):
                console.say(
                    "Warning: the chat template ends the assistant's turn with no special token, "
                    "so generation will not stop there. Give stop strings when you generate."
                )

    def write(self, folder: Path) -> None:
        if self._templates is not None:
            save_tokenizer(self._config, folder, self._templates, self._pads)
