"""What a file holds, by its ending."""

from pathlib import Path

KINDS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".bin", ".idx", ".npy", ".ds"), "tokens"),
    **dict.fromkeys((".csv", ".tsv"), "table"),
    ".parquet": "parquet",
}


def suffix(file: Path) -> str:
    """Return the file's ending, whatever its case and compression."""
    return Path(file.name.lower().removesuffix(".gz").removesuffix(".zst")).suffix
