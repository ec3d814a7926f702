"""Reads the records of Parquet and Arrow files. Columns that are not `needed` hold None."""

import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from trainer.data.records import json_files
from trainer.data.records.fields import leaves
from trainer.errors import InputError

_BATCH_BYTES = 1 << 24
_BATCH_ROWS = 256
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def columnar_records(
    file: Path, raw: BinaryIO, is_parquet: bool, needed: Callable[[str], bool]
) -> Iterator[tuple[str, Any]]:
    import pyarrow

    n = 0
    try:
        for names, batch in _parquet(file, raw, needed) if is_parquet else _arrow(raw, needed):
            is_large = batch.nbytes > json_files.RECORD_LIMIT
            blank = dict.fromkeys(names)
            with_json = [field for field in batch.schema if "arrow.json" in str(field.type)]
            for record in batch.to_pylist():
                n += 1
                if is_large and sum(map(len, leaves(record))) > json_files.RECORD_LIMIT:
                    raise json_files.too_long(file, f"row {n}")
                record |= {f.name: _decoded(record[f.name], f.type) for f in with_json}
                yield f"row {n}", blank | record
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(
            f"{file} is cut off or is not {'Parquet' if is_parquet else 'Arrow'} ({error}). "
            "Copy or write it again."
        ) from None


def _parquet(
    file: Path, raw: BinaryIO, needed: Callable[[str], bool]
) -> Iterator[tuple[list[str], Any]]:
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(
        raw, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
    )
    names = table.schema_arrow.names
    n = 0
    columns = list(filter(needed, names)) or names[:1]
    for group in range(table.num_row_groups):
        # Not the sizes of its columns: pyarrow aborts the process where those are damaged.
        sizes = table.metadata.row_group(group)
        row_bytes = max(1, sizes.total_byte_size // max(1, sizes.num_rows))
        if row_bytes > 4 * json_files.RECORD_LIMIT and columns == names:  # 4 bytes a character
            raise json_files.too_long(file, f"from row {n + 1}")
        rows = max(1, min(_BATCH_ROWS, _BATCH_BYTES // row_bytes))
        for batch in table.iter_batches(rows, [group], columns, use_threads=False):
            n += batch.num_rows
            yield names, batch
    if n != table.metadata.num_rows:
        raise ValueError(f"it gives {n:,} of its {table.metadata.num_rows:,} rows")


def _arrow(raw: BinaryIO, needed: Callable[[str], bool]) -> Iterator[tuple[list[str], Any]]:
    """Read the stream format, which the `datasets` library writes."""
    import pyarrow.ipc

    for whole in pyarrow.ipc.open_stream(raw):
        names = whole.schema.names
        batch = whole.select(list(filter(needed, names)) or names[:1])
        batch.validate(full=True)  # The format has no checksum, and bad offsets would crash.
        for first in range(0, batch.num_rows, _BATCH_ROWS):
            yield names, batch.slice(first, _BATCH_ROWS)
    raw.seek(-len(_END_OF_STREAM), os.SEEK_CUR)
    if raw.read(len(_END_OF_STREAM) + 1) != _END_OF_STREAM:
        raise ValueError("it does not end with the end of its stream")


def _decoded(value: Any, kind: Any) -> Any:
    """Parse the JSON as which `datasets` stores objects that differ in their fields."""
    if value is not None and getattr(kind, "extension_name", "") == "arrow.json":
        return json.loads(value)
    if isinstance(value, dict):
        return {name: _decoded(inner, kind.field(name).type) for name, inner in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decoded(inner, kind.value_type) for inner in value]
    return value
