"""Builds one Parquet file in memory, a row group at a time."""

import base64
from collections.abc import Callable, Collection, Mapping
from itertools import chain
from typing import Any

import numpy as np

from headrace.core import nest
from headrace.core.checks import whole_number
from headrace.core.nest import Array
from headrace.replay.recordings.content import Content, off_heap
from headrace.replay.recordings.episodes.long_cell import LongCell
from headrace.replay.recordings.extras import pa, pq
from headrace.replay.recordings.parquet import fields, pixels, seal
from headrace.replay.recordings.parquet.arrow import empty_lists, leaf_to_arrow, to_arrow
from headrace.replay.recordings.parquet.pages import Chunk, levels, page_header, run, with_chunks
from headrace.replay.recordings.rows import NULLABLE, Constants, Rows, count, in_file_order, take
from headrace.replay.recordings.shapes_column import SHAPES
from headrace.replay.recordings.shifted import ShiftedObs

HEADER_KEY = b"headrace"
_OPAQUE = ("item", SHAPES)
# pyarrow makes about seven copies of a cell.
_MOST_BYTES_THROUGH_PYARROW = 16 << 20


def _table(rows: Rows, constants: Constants, convert: Callable[[Array], "pa.Array"]) -> "pa.Table":
    columns = {name: array for name, value in rows.items() if (array := to_arrow(value, convert)) is not None}
    for name, value in constants.items():
        kind = pa.type_for_alias(NULLABLE[name]) if value is None else None
        columns[name] = pa.repeat(pa.scalar(value, kind), count(rows))
    return pa.table(in_file_order(columns) if None in constants.values() else columns)


def _without_images(leaf: Array) -> "pa.Array":
    return empty_lists(len(leaf), pa.uint8()) if pixels.is_image(leaf) else leaf_to_arrow(leaf)


class ParquetFile:
    flattens = True
    """Other tools see an array of several axes as a flat list."""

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
        self._groups = 0
        self._chunks: dict[tuple[int, int], Chunk] = {}
        self._long_pages: dict[int, tuple[Content, int]] = {}
        """By row group, each with its raw size."""
        self._long_bytes = 0
        # Only with these can a page be compressed piece by piece.
        streams = self._own_images and str(self._codec).lower() in ("zstd", "none")
        self.most_episode_bytes = None if streams else _MOST_BYTES_THROUGH_PYARROW

    @property
    def nbytes(self) -> int:
        return int(self._sink.tell()) + self._long_bytes

    def add(self, rows: Rows, constants: Constants) -> None:
        size = self._row_group_size or count(rows)
        for start in range(0, count(rows), size):
            group = take(rows, slice(start, start + size))
            table = _table(group, constants, _without_images if self._own_images else leaf_to_arrow)
            if self._writer is None:
                self._true_schema = _table(take(group, slice(1)), constants, leaf_to_arrow).schema
                self._writer = self._open(table.schema)
            self._writer.write_table(table, row_group_size=size)
            if self._own_images:
                self._write_images(group, table.column_names)
            self._groups += 1

    def add_long(self, cell: LongCell) -> None:
        """Adds a row whose only column is `item`. The cell is used up."""
        self.add({"item": np.array([b"".join(cell.pieces(once=True)) if self.most_episode_bytes else b""], object)}, {})
        if self.most_episode_bytes:
            return
        body = Content([head := levels(run(1, 1)) + len(cell).to_bytes(4, "little"), cell])
        raw_size = len(body)
        if codec := self._codec_of(self._leaves[0]):  # Frames of zstd may follow one another.
            pieces = chain([head], cell.pieces(once=True))
            body = Content([off_heap(codec.compress(piece, asbytes=True)) for piece in pieces])
        encodings = fields.PLAIN, fields.RLE, fields.RLE
        header = page_header(fields.DATA_PAGE, raw_size, len(body), body.crc32(), (1, *encodings))
        self._long_pages[self._groups - 1] = Content([header, body]), len(header) + raw_size
        self._long_bytes += len(header) + len(body)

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
            "write_statistics": [x.path for x in self._leaves if not x.max_repetition_level and x.path not in _OPAQUE],
            "write_page_checksum": True,
            "store_schema": False,
        }
        return pq.ParquetWriter(self._sink, schema, **settings | self._kwargs)

    def _for_compressed(self, setting: object) -> object:
        return setting if isinstance(setting, dict | None) else dict.fromkeys(self._compressed, setting)

    def _write_images(self, rows: Rows, names: list[str]) -> None:
        cut = {}
        if isinstance(rows.get("new_obs"), ShiftedObs):
            cut["obs"], cut["new_obs"] = rows["new_obs"].parts()
        writer = pixels.ChunkWriter(self._sink)
        leaves = [(name, leaf) for name in names for leaf in nest.leaves(rows.get(name))]
        for index, (name, leaf) in enumerate(leaves):
            if leaf is not None and pixels.is_image(leaf):
                column = self._leaves[index]
                chunk = writer.write(cut.get(name, [leaf]), column.max_definition_level, self._codec_of(column))
                self._chunks[self._groups, index] = chunk

    def _codec_of(self, column: "pq.ColumnSchema") -> "pa.Codec | None":
        name = self._codec.lower()
        if name == "none" or column.path not in self._compressed:
            return None
        return pixels.codec_named(name, self._level)

    def finish(self, header: str) -> Content:
        assert self._writer, "A file is finished only after rows were added."
        schema = self._true_schema.with_metadata({HEADER_KEY: header})
        self._writer.add_key_value_metadata({HEADER_KEY: header, "ARROW:schema": base64.b64encode(schema.serialize())})
        self._writer.close()
        data = memoryview(self._sink.getvalue()).cast("B")
        body, footer = seal.split_footer(data)
        start = len(body)
        for group, (page, raw_size) in self._long_pages.items():
            self._chunks[group, 0] = Chunk(1, raw_size, start, start, start + len(page))
            start += len(page)
        pages = Content([body, *[page for page, _ in self._long_pages.values()]])
        return seal.sealed(pages, with_chunks(footer, self._chunks) if self._chunks else footer, bytes(data[-4:]))
