"""Knows the files that other tools keep beside data, and that must not be taken for data."""

import re
from pathlib import Path

_NAMES = re.compile(
    r"""
    .*_indexmap_.*\.npy                                     # GPT-NeoX, and early Megatron-LM
    | .*_(doc|sample|shuffle)_idx\.npy
    | [0-9a-f]{32}(\.dsc | _(sample_)?index\.npy)           # Megatron-LM's index-cache/
    | .*-\w+Dataset-(\w+-)?(\w*index\.npy | description\.txt)  # Megatron Core
    | .*\.idx\.(npy|info) | .*\.jsonl?\.idx                 # NeMo's tables of lines
    | global_indices.*\.npy                                 # OLMo's order of training
    | .*\.ds\.(index|metadata|loss)                         # datatrove
    | (tokenizer|tokenizer_config|special_tokens_map|added_tokens)\.json
    """,
    re.VERBOSE,
)
# A user's own data may have these names too, so they count only beside a tokenizer's other files.
_OF_A_TOKENIZER = {
    "vocab.json": ("merges.txt", "tokenizer_config.json"),
    "merges.txt": ("vocab.json",),
    "vocab.txt": ("tokenizer_config.json",),
}
_PER_TOKEN = re.compile(r"(^|[\W_])(labels?|masks?|position_ids)([\W_]|$)")


def is_side_file(file: Path) -> bool:
    name = file.name
    if name.endswith(".csv.gz"):  # Dolma's list of the documents in a token file
        return file.with_name(name.removesuffix(".csv.gz") + ".npy").exists()
    siblings = _OF_A_TOKENIZER.get(name, ())
    return bool(_NAMES.fullmatch(name)) or any(file.with_name(n).exists() for n in siblings)


def is_per_token_array(file: Path) -> bool:
    """Say whether the name is that of a mask or of labels, which are neither tokens nor safe to
    leave out."""
    return file.suffix in (".npy", ".bin") and bool(_PER_TOKEN.search(file.stem.lower()))
