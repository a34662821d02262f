"""Builds one Parquet file in memory, a row group at a time."""

import base64
from collections.abc import Callable, Collection, Mapping
from typing import Any

from headrace.core import nest
from headrace.core.checks import whole_number
from headrace.core.nest import Array
from headrace.replay.offline import pixels
from headrace.replay.offline.arrow import empty_lists, leaf_to_arrow, to_arrow
from headrace.replay.offline.extras import pa, pq
from headrace.replay.offline.rows import NULLABLE, Rows, count, in_file_order, take
from headrace.replay.offline.shifted import ShiftedObs

HEADER_KEY = b"headrace"


def _table(rows: Rows, null_columns: Collection[str], convert: Callable[[Array], "pa.Array"]) -> "pa.Table":
    columns = {name: array for name, value in rows.items() if (array := to_arrow(value, convert)) is not None}
    nulls = {name: pa.nulls(count(rows), pa.type_for_alias(NULLABLE[name])) for name in null_columns}
    return pa.table(in_file_order(columns | nulls) if nulls else columns)


def _without_images(leaf: Array) -> "pa.Array":
    return empty_lists(len(leaf), pa.uint8()) if pixels.is_image(leaf) else leaf_to_arrow(leaf)


class ParquetFile:
    def __init__(self, compress_columns: Collection[str] | None, kwargs: Mapping[str, Any]) -> None:
        self._compress_columns = compress_columns
        self._kwargs = dict(kwargs)
        self._codec = self._kwargs.pop("compression", "zstd") or "none"
        self._level = self._kwargs.pop("compression_level", None)
        size = self._kwargs.pop("row_group_size", None)
        self._row_group_size = None if size is None else whole_number("row_group_size", size)
        # Other settings, such as encodings or encryption, can only be honoured by pyarrow itself.
        self._own_images = not self._kwargs and isinstance(self._codec, str) and not isinstance(self._level, dict)
        self._sink = pa.BufferOutputStream()
        self._writer: pq.ParquetWriter | None = None
        self._chunks: list[dict[int, pixels.Chunk]] = []

    @property
    def nbytes(self) -> int:
        return int(self._sink.tell())

    def add(self, rows: Rows, null_columns: Collection[str]) -> None:
        size = self._row_group_size or count(rows)
        for start in range(0, count(rows), size):
            group = take(rows, slice(start, start + size))
            table = _table(group, null_columns, _without_images if self._own_images else leaf_to_arrow)
            if self._writer is None:
                self._true_schema = _table(take(group, slice(1)), null_columns, leaf_to_arrow).schema
                self._writer = self._open(table.schema)
            self._writer.write_table(table, row_group_size=size)
            if self._own_images and (chunks := self._write_images(group, table.column_names)):
                self._chunks.append(chunks)

    def _open(self, schema: "pa.Schema") -> "pq.ParquetWriter":
        empty = pa.BufferOutputStream()
        pq.ParquetWriter(empty, schema, **self._kwargs).close()
        self._leaves = list(pq.ParquetFile(empty.getvalue()).schema)
        chosen = self._compress_columns
        self._compressed = [
            leaf.path
            for leaf in self._leaves
            if chosen is None or any(leaf.path == name or leaf.path.startswith(f"{name}.") for name in chosen)
        ]
        settings = {
            "compression": self._for_compressed(self._codec),
            "compression_level": self._for_compressed(self._level),
            # Dictionaries triple the time spent on numbers, and make the file larger.
            "use_dictionary": [x.path for x in self._leaves if x.physical_type == "BYTE_ARRAY" and x.path != "item"],
            "write_statistics": [x.path for x in self._leaves if not x.max_repetition_level and x.path != "item"],
            "write_page_checksum": True,
            "store_schema": False,
        }
        return pq.ParquetWriter(self._sink, schema, **settings | self._kwargs)

    def _for_compressed(self, setting: object) -> object:
        return setting if isinstance(setting, dict | None) else dict.fromkeys(self._compressed, setting)

    def _write_images(self, rows: Rows, names: list[str]) -> dict[int, pixels.Chunk]:
        cut = {}
        if isinstance(rows.get("new_obs"), ShiftedObs):
            cut["obs"], cut["new_obs"] = rows["new_obs"].parts()
        writer, chunks = pixels.ChunkWriter(self._sink), {}
        leaves = [(name, leaf) for name in names for leaf in nest.leaves(rows.get(name))]
        for index, (name, leaf) in enumerate(leaves):
            if leaf is not None and pixels.is_image(leaf):
                column = self._leaves[index]
                chunks[index] = writer.write(cut.get(name, [leaf]), column.max_definition_level, self._codec_of(column))
        return chunks

    def _codec_of(self, column: "pq.ColumnSchema") -> "pa.Codec | None":
        name = self._codec.lower()
        if name == "none" or column.path not in self._compressed:
            return None
        return pa.Codec("lz4_raw" if name == "lz4" else name, self._level)

    def finish(self, header: str) -> bytes | memoryview:
        assert self._writer, "A file is finished only after rows were added."
        schema = self._true_schema.with_metadata({HEADER_KEY: header})
        self._writer.add_key_value_metadata({HEADER_KEY: header, "ARROW:schema": base64.b64encode(schema.serialize())})
        self._writer.close()
        data = memoryview(self._sink.getvalue())
        return pixels.with_chunks(data, self._chunks) if self._chunks else data
