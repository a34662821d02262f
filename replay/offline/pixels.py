"""Parquet column chunks for images, made at the speed of a copy.

pyarrow widens each uint8 to 32 bits and encodes it alone, which costs thirty times as much as compressing it. But
under the dictionary 0, 1, ... 255, Parquet's bit-packed indices are the image's own bytes. So pyarrow writes the file
with empty lists for images, the pages made here go into the same file, and the footer is pointed at them.
"""

import math
import zlib
from collections.abc import Hashable, Sequence
from io import BytesIO
from typing import NamedTuple

import numpy as np

from headrace.core.nest import Array
from headrace.replay.offline import thrift
from headrace.replay.offline.extras import pa
from headrace.replay.offline.thrift import I32, I64, LIST, STRUCT, Struct, varint

_SMALLEST_IMAGE = 64
_PAGE_BYTES = 1 << 21
_DICTIONARY = np.arange(256, dtype="<i4").tobytes()

# The numbers that parquet.thrift gives to page types, encodings and fields.
_DATA_PAGE, _DICTIONARY_PAGE = 0, 2
_PLAIN, _RLE, _RLE_DICTIONARY = 0, 3, 8
_PAGE_TYPE, _PAGE_RAW_SIZE, _PAGE_SIZE, _PAGE_CRC, _DATA_HEADER, _DICTIONARY_HEADER = 1, 2, 3, 4, 5, 7
_ROW_GROUPS = 4
_COLUMNS, _GROUP_RAW_SIZE, _GROUP_SIZE = 1, 2, 6
_FILE_OFFSET, _METADATA = 2, 3
_TYPE, _ENCODINGS, _PATH, _CODEC, _VALUES, _RAW_SIZE, _SIZE, _DATA_OFFSET, _DICTIONARY_OFFSET = *range(1, 8), 9, 11


class Chunk(NamedTuple):
    values: int
    raw_size: int
    start: int
    data_start: int
    stop: int


class _Page(NamedTuple):
    stored: bytes
    raw_size: int


def is_image(leaf: Array) -> bool:
    return leaf.dtype == np.uint8 and leaf.size >= _SMALLEST_IMAGE * len(leaf) > 0


class ChunkWriter:
    """Appends the image columns of one row group. Rows that two columns share are encoded once."""

    def __init__(self, sink: "pa.NativeFile") -> None:
        self._sink = sink
        self._encoded: dict[Hashable, _Page] = {}

    def write(self, parts: Sequence[Array], definition_level: int, codec: "pa.Codec | None") -> Chunk:
        """Writes one list of uint8 for each row of `parts`, which must outlive this writer."""
        pages = [_page(_DICTIONARY, codec, _DICTIONARY_PAGE, 256, _PLAIN)]
        step = max(1, _PAGE_BYTES // math.prod(parts[0].shape[1:]))
        for images in (part[first : first + step] for part in parts for first in range(0, len(part), step)):
            key = images.ctypes.data, images.shape, images.strides, definition_level, codec is None
            if key not in self._encoded:
                body = _body(images, definition_level)
                self._encoded[key] = _page(body, codec, _DATA_PAGE, images.size, _RLE_DICTIONARY, _RLE, _RLE)
            pages.append(self._encoded[key])
        start = self._sink.tell()
        self._sink.write(b"".join([page.stored for page in pages]))
        values, raw_size = sum(part.size for part in parts), sum(page.raw_size for page in pages)
        return Chunk(values, raw_size, start, start + len(pages[0].stored), self._sink.tell())


def _body(images: Array, definition_level: int) -> bytes:
    # A row's first value starts a list, and the others repeat. No value is null.
    repetitions = (_run(1, 0) + _run(images[0].size - 1, 1)) * len(images)
    levels = [len(part).to_bytes(4, "little") + part for part in (repetitions, _run(images.size, definition_level))]
    groups_of_eight, padding = -(-images.size // 8), bytes(-images.size % 8)
    return b"".join([*levels, b"\x08", varint(groups_of_eight << 1 | 1), np.ascontiguousarray(images).data, padding])


def _run(length: int, level: int) -> bytes:
    return varint(length << 1) + bytes([level])


def _page(body: bytes, codec: "pa.Codec | None", kind: int, *count_and_encodings: int) -> _Page:
    stored = codec.compress(body) if codec else body
    details = {field: (I32, value) for field, value in enumerate(count_and_encodings, 1)}
    signed_crc = (zlib.crc32(stored) ^ 1 << 31) - (1 << 31)
    numbers = {_PAGE_TYPE: kind, _PAGE_RAW_SIZE: len(body), _PAGE_SIZE: len(stored), _PAGE_CRC: signed_crc}
    fields: Struct = {field: (I32, number) for field, number in numbers.items()}
    fields[_DATA_HEADER if kind == _DATA_PAGE else _DICTIONARY_HEADER] = STRUCT, details
    header = thrift.dump(fields)
    return _Page(b"".join([header, stored]), len(header) + len(body))


def with_chunks(data: memoryview, chunks: list[dict[int, Chunk]]) -> bytes:
    """The file `data`, with a footer in which column c of row group g is `chunks[g][c]`."""
    footer_start = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    footer = thrift.load(BytesIO(data[footer_start:-8]))
    for group, replacements in zip(footer[_ROW_GROUPS][1][1], chunks, strict=True):
        for index, chunk in replacements.items():
            _replace(group, index, chunk)
    encoded = thrift.dump(footer)
    return b"".join([data[:footer_start], encoded, len(encoded).to_bytes(4, "little"), b"PAR1"])


def _replace(group: Struct, index: int, chunk: Chunk) -> None:
    columns = group[_COLUMNS][1][1]
    old = columns[index][_METADATA][1]
    new = {field: old[field] for field in (_TYPE, _PATH, _CODEC)} | {
        _ENCODINGS: (LIST, (I32, [_PLAIN, _RLE, _RLE_DICTIONARY])),
        _VALUES: (I64, chunk.values),
        _RAW_SIZE: (I64, chunk.raw_size),
        _SIZE: (I64, chunk.stop - chunk.start),
        _DATA_OFFSET: (I64, chunk.data_start),
        _DICTIONARY_OFFSET: (I64, chunk.start),
    }
    columns[index] = {_FILE_OFFSET: (I64, 0), _METADATA: (STRUCT, new)}
    for total, part in ((_GROUP_RAW_SIZE, _RAW_SIZE), (_GROUP_SIZE, _SIZE)):
        group[total] = I64, group[total][1] + new[part][1] - old[part][1]
