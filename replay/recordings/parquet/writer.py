"""Builds one Parquet file in memory, a row group at a time."""

import base64
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from headrace.core.checks import whole_number
from headrace.replay.recordings.extras import pa, pq
from headrace.replay.recordings.header import SHAPES, Header
from headrace.replay.recordings.parquet.arrow import to_arrow
from headrace.replay.recordings.parquet.footer import with_checksums
from headrace.replay.recordings.rows import NULLABLE, Constants, Rows, count, in_file_order, rows_within, slices_of

HEADER_KEY = "headrace"
_MOST_GROUP_BYTES = 32 << 20
_PAGE_BYTES = 720_000


class ParquetFile:
    def __init__(
        self, compress_columns: Collection[str] | None, write_tensors: bool, kwargs: Mapping[str, Any]
    ) -> None:
        self._compress_columns = compress_columns
        self._write_tensors = write_tensors
        self._kwargs = dict(kwargs)
        self._codec = self._kwargs.pop("compression", "zstd") or "none"
        self._level = self._kwargs.pop("compression_level", None)
        size = self._kwargs.pop("row_group_size", None)
        self._row_group_size = None if size is None else whole_number("row_group_size", size)
        self._sink = pa.BufferOutputStream()
        self._writer: pq.ParquetWriter | None = None

    @property
    def nbytes(self) -> int:
        return int(self._sink.tell())

    def add(self, rows: Rows, constants: Constants) -> None:
        for group in slices_of(rows, self._row_group_size or rows_within(_MOST_GROUP_BYTES, rows)):
            table = self._table(group, constants)
            if self._writer is None:
                self._writer = self._open(table)
            self._writer.write_table(table, row_group_size=table.num_rows)

    def _table(self, rows: Rows, constants: Constants) -> "pa.Table":
        arrays = {name: to_arrow(value, self._write_tensors) for name, value in rows.items()}
        columns = {name: array for name, array in arrays.items() if array is not None}
        for name, value in constants.items():
            kind = pa.type_for_alias(NULLABLE[name]) if value is None else None
            columns[name] = pa.repeat(pa.scalar(value, kind), count(rows))
        return pa.table(in_file_order(columns) if None in constants.values() else columns)

    def _open(self, table: "pa.Table") -> "pq.ParquetWriter":
        leaves = self._leaves(table.schema)
        compressed = [leaf.path for leaf in leaves if self._is_compressed(leaf.path)]
        scalars = [leaf for leaf in leaves if _is_scalar(leaf)]
        settings = {
            "compression": _for_columns(compressed, self._codec),
            "compression_level": _for_columns(compressed, self._level),
            # Dictionaries triple the time spent on numbers, and make the file larger.
            "use_dictionary": [leaf.path for leaf in scalars if leaf.physical_type == "BYTE_ARRAY"],
            "write_statistics": [leaf.path for leaf in scalars if leaf.path != SHAPES],
            "write_page_checksum": True,
            "store_schema": False,  # `finish` stores the schema, with the header.
        }
        cell_bytes = [leaf.length for leaf in leaves if _is_binary_cell(leaf)]
        if cell_bytes:
            settings |= _page_settings(max(cell_bytes))
        if cell_bytes or "item" in table.column_names:
            # For a page of version 1, pyarrow copies the values once more before it compresses them.
            settings["data_page_version"] = "2.0"
        return pq.ParquetWriter(self._sink, table.schema, **settings | self._kwargs)

    def _leaves(self, schema: "pa.Schema") -> "list[pq.ColumnSchema]":
        """Parquet's own columns, whose paths the settings name."""
        empty = pa.BufferOutputStream()
        pq.ParquetWriter(empty, schema, **self._kwargs).close()
        return list(pq.ParquetFile(empty.getvalue()).schema)

    def _is_compressed(self, path: str) -> bool:
        if self._compress_columns is None:
            return True
        return any(path == name or path.startswith(f"{name}.") for name in self._compress_columns)

    def finish(self, header: Header) -> Sequence[bytes | memoryview]:
        assert self._writer, "A file is finished only after rows were added."
        # pyarrow gives a table the metadata of the Arrow schema, and other tools show that of Parquet.
        metadata = {HEADER_KEY: header.to_json()}
        schema = self._writer.schema.with_metadata(metadata)
        self._writer.add_key_value_metadata({**metadata, "ARROW:schema": base64.b64encode(schema.serialize())})
        self._writer.close()
        return with_checksums(memoryview(self._sink.getvalue()).cast("B"))


def _page_settings(cell_bytes: int) -> dict[str, object]:
    """Small pages stay in the CPU's cache, and a shuffled pass holds one for each column of each open row group."""
    cells = max(_PAGE_BYTES // cell_bytes, 1)
    return {
        # pyarrow ends a page after the first batch that fills it. Its own batch of 1,024 images has tens of megabytes.
        "write_batch_size": cells,
        "data_page_size": cells * cell_bytes,
    }


def _is_binary_cell(leaf: "pq.ColumnSchema") -> bool:
    return bool(leaf.physical_type == "FIXED_LEN_BYTE_ARRAY" and leaf.logical_type.type == "NONE")


def _is_scalar(leaf: "pq.ColumnSchema") -> bool:
    return not (leaf.max_repetition_level or leaf.path == "item" or _is_binary_cell(leaf))


def _for_columns(paths: list[str], setting: object) -> object:
    return setting if isinstance(setting, dict | None) else dict.fromkeys(paths, setting)
