"""How a data set's card says that its files are read. Each option is applied or refused."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from trainer.data.records.decoding import is_encoding
from trainer.errors import InputError

_WITHOUT_EFFECT = {
    *("name", "version", "description", "data_dir", "data_files"),
    # How fast the library reads.
    *("chunksize", "batch_size", "block_size", "use_threads", "engine", "memory_map", "verbose"),
    # The types of values. A table's cells stay text.
    *("features", "na_values", "keep_default_na", "na_filter", "on_mixed_types"),
    *("thousands", "decimal", "float_precision", "date_format"),
    # Leave to pass over damage, at which Stagewise stops and names the place.
    *("encoding_errors", "on_bad_lines", "on_bad_files", "error_bad_lines", "warn_bad_lines"),
}
_CHARACTERS = ("delimiter", "quotechar", "escapechar")


@dataclass(frozen=True)
class ReaderOptions:
    """The defaults read a file as `data.path` does."""

    encoding: str | None = None
    columns: list[str] | None = None  # the only ones that are read
    field: str | None = None  # of a JSON file's object, which holds the records
    sample_by: str = "document"  # of a text file; or a line or a paragraph
    keep_linebreaks: bool = False
    dialect: dict[str, Any] = dataclasses.field(default_factory=dict)  # of `csv.reader`
    skipped_lines: int = 0  # at the top of a table
    skipped_rows: int = 0  # after those, not counting blank ones
    column_names: list[str] | None = None  # if no row is to name them


NO_OPTIONS = ReaderOptions()


def given_options(builder_config: Any) -> dict[str, Any]:
    """Return the options of a `datasets.BuilderConfig` that decide which records it gives."""
    given = {}
    for field in dataclasses.fields(builder_config):
        value = getattr(builder_config, field.name)
        is_given = field.name == "sample_by" or value != field.default
        if is_given and field.name not in _WITHOUT_EFFECT:
            is_plain = value is None or isinstance(value, str | int | list)
            given[field.name] = value if is_plain else repr(value)
    return given


def reader_options(dataset: str, given: dict[str, Any]) -> ReaderOptions:
    """Take what `given_options` returned."""
    for name, value in given.items():
        if not _is_applicable(name, value, given):
            raise InputError(
                f"The card of data.dataset={dataset} has the reader option {name}: {value!r}, "
                "which Stagewise cannot apply. Load the data set with the datasets library, call "
                "save_to_disk, and give that folder."
            )
    names = given.get("column_names") or given.get("names")
    dialect = {"delimiter": given["sep"]} if "sep" in given else {}
    for name in (*_CHARACTERS, "quoting", "doublequote", "skipinitialspace"):
        if name in given:
            dialect[name] = given[name]
    if dialect.get("delimiter") == r"\t":  # as YAML reads it outside double quotes
        dialect["delimiter"] = "\t"
    if dialect or names or "header" in given:  # The first line need not show the separator.
        dialect.setdefault("delimiter", ",")
    header = given.get("header")
    return ReaderOptions(
        encoding=given.get("encoding"),
        columns=given.get("columns") or given.get("usecols"),
        field=given.get("field"),
        sample_by=given.get("sample_by", "document"),
        keep_linebreaks=given.get("keep_linebreaks", False),
        dialect=dialect,
        skipped_lines=given.get("skiprows", 0),
        # Given names take the place of the row that `header` counts to.
        skipped_rows=0 if header is None else header + bool(names),
        column_names=names,
    )


def _is_applicable(name: str, value: Any, given: dict[str, Any]) -> bool:
    match name, value:
        case "sep" | "delimiter", r"\t":
            return True
        case "sep" | "delimiter" | "quotechar" | "escapechar", str():
            return len(value) == 1 and value not in "\r\n"
        case "column_names" | "names" | "columns" | "usecols", list():
            return all(isinstance(column, str) for column in value)
        case "header", None:
            return bool(given.get("column_names") or given.get("names"))
        case "header" | "skiprows", int():
            return value >= 0
        case "encoding", str():
            return is_encoding(value)
        case "sample_by", _:
            return value in ("line", "paragraph", "document")
        case "quoting", _:
            return value in (1, 3)  # every cell, or none
        case "doublequote" | "skipinitialspace" | "keep_linebreaks", bool():
            return True
    return name == "field" and isinstance(value, str)
