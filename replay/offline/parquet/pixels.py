"""Parquet column chunks for images, made at the speed of a copy.

pyarrow widens each uint8 to 32 bits and encodes it alone, which costs thirty times as much as compressing it. But
under the dictionary 0, 1, ... 255, Parquet's bit-packed indices are the image's own bytes. So pyarrow writes the file
with empty lists for images, the pages made here go into the same file, and the footer is pointed at them.
"""

import math
import zlib
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from headrace.core.nest import Array
from headrace.replay.offline.extras import pa
from headrace.replay.offline.parquet.fields import DATA_PAGE, DICTIONARY_PAGE, PLAIN, RLE, RLE_DICTIONARY
from headrace.replay.offline.parquet.pages import Chunk, levels, page_header, run
from headrace.replay.offline.parquet.thrift import varint

_SMALLEST_IMAGE = 64
_PAGE_BYTES = 1 << 21
_DICTIONARY = np.arange(256, dtype="<i4").tobytes()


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
        pages = [_page(_DICTIONARY, codec, DICTIONARY_PAGE, 256, PLAIN)]
        step = max(1, _PAGE_BYTES // math.prod(parts[0].shape[1:]))
        for images in (part[first : first + step] for part in parts for first in range(0, len(part), step)):
            key = images.ctypes.data, images.shape, images.strides, definition_level, codec is None
            if key not in self._encoded:
                body = _body(images, definition_level)
                self._encoded[key] = _page(body, codec, DATA_PAGE, images.size, RLE_DICTIONARY, RLE, RLE)
            pages.append(self._encoded[key])
        start = self._sink.tell()
        self._sink.write(b"".join([page.stored for page in pages]))
        values, raw_size = sum(part.size for part in parts), sum(page.raw_size for page in pages)
        return Chunk(values, raw_size, start, start + len(pages[0].stored), self._sink.tell())


def _body(images: Array, definition_level: int) -> bytes:
    # A row's first value starts a list, and the others repeat. No value is null.
    repetitions = (run(1, 0) + run(images[0].size - 1, 1)) * len(images)
    head = levels(repetitions) + levels(run(images.size, definition_level))
    groups_of_eight, padding = -(-images.size // 8), bytes(-images.size % 8)
    return b"".join([head, b"\x08", varint(groups_of_eight << 1 | 1), np.ascontiguousarray(images).data, padding])


def _page(body: bytes, codec: "pa.Codec | None", kind: int, *count_and_encodings: int) -> _Page:
    stored = codec.compress(body) if codec else body
    header = page_header(kind, len(body), len(stored), zlib.crc32(stored), count_and_encodings)
    return _Page(b"".join([header, stored]), len(header) + len(body))
