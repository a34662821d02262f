"""Pages that are made or read without pyarrow, and the footer that points at them."""

from collections.abc import Mapping, Sequence
from io import BytesIO
from typing import NamedTuple

from headrace.core.errors import StorageError
from headrace.replay.recordings.extras import pa
from headrace.replay.recordings.parquet import fields as f
from headrace.replay.recordings.parquet import thrift
from headrace.replay.recordings.parquet.thrift import I32, I64, LIST, STRUCT, Struct, varint

# pyarrow's own limit is the last.
_HEADER_BYTES = (256, 1 << 14, 1 << 24)


class Chunk(NamedTuple):
    """One column of one row group. A dictionary page lies from `start` up to `data_start`, if they differ."""

    values: int
    raw_size: int
    start: int
    data_start: int
    stop: int


class StoredChunk(NamedTuple):
    """A `Chunk` as a reader finds it."""

    values: int
    raw_size: int
    start: int
    stop: int
    codec: str


class RowGroup(NamedTuple):
    rows: int
    chunks: list[StoredChunk]
    """One for each leaf of the schema."""


def run(length: int, level: int) -> bytes:
    """So many equal repetition or definition levels."""
    return varint(length << 1) + bytes([level])


def levels(runs: bytes) -> bytes:
    """The runs as they stand in a page."""
    return len(runs).to_bytes(4, "little") + runs


def page_header(kind: int, raw_size: int, size: int, crc: int, count_and_encodings: Sequence[int]) -> bytes:
    """For a page of `raw_size` bytes, which take `size` and have the checksum `crc` as they are stored."""
    details = {field: (I32, value) for field, value in enumerate(count_and_encodings, 1)}
    numbers = {f.PAGE_TYPE: kind, f.PAGE_RAW_SIZE: raw_size, f.PAGE_SIZE: size, f.PAGE_CRC: (crc ^ 1 << 31) - (1 << 31)}
    fields: Struct = {field: (I32, number) for field, number in numbers.items()}
    fields[f.DATA_HEADER if kind == f.DATA_PAGE else f.DICTIONARY_HEADER] = STRUCT, details
    return thrift.dump(fields)


def read_page_header(source: "pa.NativeFile", start: int, stop: int) -> tuple[Struct, int]:
    """The header and its length, which only parsing tells."""
    for size in _HEADER_BYTES:
        data = BytesIO(source.read_at(min(size, stop - start), start))
        try:
            return thrift.load(data), data.tell()
        except thrift.CutShortError:
            continue
    raise StorageError("it is damaged: a page's header has no end")


def with_chunks(footer: memoryview, chunks: Mapping[tuple[int, int], Chunk]) -> bytes:
    """A footer in which column c of row group g is `chunks[g, c]`."""
    fields = thrift.load(BytesIO(footer))
    for (group, column), chunk in chunks.items():
        _replace(fields[f.ROW_GROUPS][1][1][group], column, chunk)
    return thrift.dump(fields)


def _replace(group: Struct, index: int, chunk: Chunk) -> None:
    columns = group[f.COLUMNS][1][1]
    old = columns[index][f.METADATA][1]
    new = {field: old[field] for field in (f.TYPE, f.PATH, f.CODEC)} | {
        f.ENCODINGS: (LIST, (I32, [f.PLAIN, f.RLE])),
        f.VALUES: (I64, chunk.values),
        f.RAW_SIZE: (I64, chunk.raw_size),
        f.SIZE: (I64, chunk.stop - chunk.start),
        f.DATA_OFFSET: (I64, chunk.data_start),
    }
    if chunk.start < chunk.data_start:
        new[f.ENCODINGS] = LIST, (I32, [f.PLAIN, f.RLE, f.RLE_DICTIONARY])
        new[f.DICTIONARY_OFFSET] = I64, chunk.start
    columns[index] = {f.FILE_OFFSET: (I64, 0), f.METADATA: (STRUCT, new)}
    for total, part in ((f.GROUP_RAW_SIZE, f.RAW_SIZE), (f.GROUP_SIZE, f.SIZE)):
        group[total] = I64, group[total][1] + new[part][1] - old[part][1]
