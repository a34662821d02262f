"""Reads the image pages that `pixels` makes, at the speed of a copy. pyarrow would decode them value by value."""

import mmap
import zlib
from collections.abc import Iterator
from itertools import chain

import cramjam
import numpy as np

from headrace.core.errors import StorageError
from headrace.core.nest import Array
from headrace.replay.recordings.extras import pa
from headrace.replay.recordings.parquet import fields as f
from headrace.replay.recordings.parquet.pages import StoredChunk, read_page_header
from headrace.replay.recordings.parquet.pixels import DICTIONARY, PAGE_BYTES, codec_named, page_head
from headrace.replay.recordings.parquet.thrift import Struct


class PageBuffer:
    """Room for one decompressed page. It is mapped: buffers of this size would leave holes in the heap that add up."""

    def __init__(self) -> None:
        self._bytes = memoryview(b"")

    def decompress_zstd(self, stored: bytes, raw_size: int) -> memoryview:
        """The result is good until the next call."""
        if len(self._bytes) < raw_size:
            self._bytes = memoryview(mmap.mmap(-1, max(raw_size, PAGE_BYTES), access=mmap.ACCESS_COPY))
        return self._bytes[: cramjam.zstd.decompress_into(stored, self._bytes[:raw_size])]


class ImageReader:
    """The rows of one column chunk, each of `size` bytes. It holds one page at a time."""

    def __init__(self, pages: Iterator[Array | None], size: int) -> None:
        self._pages = pages
        self._rest: Array = np.empty((0, size), np.uint8)

    def read(self, rows: int) -> Array:
        """The next rows, as a new array of flat images."""
        images, filled = np.empty((rows, self._rest.shape[1]), np.uint8), 0
        while filled < rows:
            if not len(self._rest):
                if (page := next(self._pages, None)) is None:
                    raise StorageError("it is damaged: a page of images is missing or malformed")
                self._rest = page
            some, self._rest = self._rest[: rows - filled], self._rest[rows - filled :]
            images[filled : filled + len(some)] = some
            filled += len(some)
        return images


def image_reader(
    source: "pa.NativeFile", chunk: StoredChunk, size: int, definition_level: int, proven: bool, buffer: PageBuffer
) -> ImageReader | None:
    """None if another writer made the chunk. Unless the file is `proven` whole, pages are checked as they come."""
    if chunk.codec not in f.CODECS.values():
        return None
    pages = _Pages(source, chunk, size, definition_level, proven, buffer)
    # No other writer spells a page's levels as `page_head` does, so the first page speaks for all.
    if not pages.take_dictionary() or (first := pages.take_images()) is None:
        return None
    return ImageReader(chain(iter([first]), pages.remaining()), size)


class _Pages:
    def __init__(
        self, source: "pa.NativeFile", chunk: StoredChunk, size: int, level: int, proven: bool, buffer: PageBuffer
    ) -> None:
        self._source, self._size, self._level, self._proven = source, size, level, proven
        self._place, self._stop = chunk.start, chunk.stop
        self._codec, self._buffer = chunk.codec, buffer

    def take_dictionary(self) -> bool:
        header = self._header(f.DICTIONARY_HEADER, f.PLAIN)
        body = None if header is None else self._body(header, len(DICTIONARY))
        return body is not None and bytes(body) == DICTIONARY

    def take_images(self) -> Array | None:
        if (header := self._header(f.DATA_HEADER, f.RLE_DICTIONARY)) is None:
            return None
        values = header[f.DATA_HEADER][1][f.PAGE_VALUES][1]
        if values % self._size or not 0 < values <= max(PAGE_BYTES, self._size):
            return None
        head = page_head(values // self._size, self._size, self._level)
        body = self._body(header, len(head) + values + -values % 8)
        if body is None or bytes(body[: len(head)]) != head:
            return None
        return np.frombuffer(body, np.uint8, values, len(head)).reshape(-1, self._size)

    def remaining(self) -> Iterator[Array | None]:
        while self._place < self._stop:
            yield self.take_images()

    def _header(self, details: int, encoding: int) -> Struct | None:
        if self._place >= self._stop:
            return None
        header, length = read_page_header(self._source, self._place, self._stop)
        self._place += length
        ours = f.PAGE_CRC in header and details in header and header[details][1][f.PAGE_ENCODING][1] == encoding
        return header if ours else None

    def _body(self, header: Struct, raw_size: int) -> memoryview | None:
        if header[f.PAGE_RAW_SIZE][1] != raw_size:
            return None
        stored = self._source.read_at(header[f.PAGE_SIZE][1], self._place)
        self._place += len(stored)
        if not self._proven and zlib.crc32(stored) != header[f.PAGE_CRC][1] % (1 << 32):
            raise StorageError("it is damaged: the checksum of a page of images fails")
        body = self._decompressed(stored, raw_size)
        return body if len(body) == raw_size else None

    def _decompressed(self, stored: bytes, raw_size: int) -> memoryview:
        """It is good until the next call."""
        if self._codec == "uncompressed":
            return memoryview(stored)
        if self._codec != "zstd":
            return memoryview(codec_named(self._codec).decompress(stored, raw_size)).cast("B")
        return self._buffer.decompress_zstd(stored, raw_size)
