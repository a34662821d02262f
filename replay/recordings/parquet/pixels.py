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
from headrace.replay.recordings.extras import pa
from headrace.replay.recordings.parquet.fields import DATA_PAGE, DICTIONARY_PAGE, PLAIN, RLE, RLE_DICTIONARY
from headrace.replay.recordings.parquet.pages import Chunk, levels, page_header, run
from headrace.replay.recordings.parquet.thrift import varint

SMALLEST_IMAGE = 64
PAGE_BYTES = 1 << 21
DICTIONARY = np.arange(256, dtype="<i4").tobytes()


class _Page(NamedTuple):
    stored: bytes
    raw_size: int


def is_image(leaf: Array) -> bool:
    return leaf.dtype == np.uint8 and leaf.size >= SMALLEST_IMAGE * len(leaf) > 0


class ChunkWriter:
    """Appends the image columns of one row group. Rows that two columns share are encoded once."""

    def __init__(self, sink: "pa.NativeFile") -> None:
        self._sink = sink
        self._encoded: dict[Hashable, _Page] = {}

    def write(self, parts: Sequence[Array], definition_level: int, codec: "pa.Codec | None") -> Chunk:
        """Writes one list of uint8 for each row of `parts`, which must outlive this writer."""
        pages = [_page(DICTIONARY, codec, DICTIONARY_PAGE, 256, PLAIN)]
        step = max(1, PAGE_BYTES // math.prod(parts[0].shape[1:]))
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


def page_head(rows: int, image_size: int, definition_level: int) -> bytes:
    """What stands in a page before the images' bytes. After them, zeros fill up to a multiple of eight."""
    # A row's first value starts a list, and the others repeat. No value is null.
    repetitions, values = (run(1, 0) + run(image_size - 1, 1)) * rows, rows * image_size
    return levels(repetitions) + levels(run(values, definition_level)) + b"\x08" + varint(-(-values // 8) << 1 | 1)


def _body(images: Array, definition_level: int) -> bytes:
    head = page_head(len(images), images[0].size, definition_level)
    return b"".join([head, np.ascontiguousarray(images).data, bytes(-images.size % 8)])


def codec_named(name: str, level: int | None = None) -> "pa.Codec":
    """What Parquet's writers call lz4 has no frames."""
    return pa.Codec("lz4_raw" if name == "lz4" else name, level)


def _page(body: bytes, codec: "pa.Codec | None", kind: int, *count_and_encodings: int) -> _Page:
    stored = codec.compress(body) if codec else body
    header = page_header(kind, len(body), len(stored), zlib.crc32(stored), count_and_encodings)
    return _Page(b"".join([header, stored]), len(header) + len(body))
