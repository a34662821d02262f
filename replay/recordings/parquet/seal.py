"""Checksums of a whole Parquet file. They stand just before the footer, where no other program reads or copies."""

import struct
import zlib

from headrace.core.errors import StorageError
from headrace.replay.recordings.content import Content
from headrace.replay.recordings.extras import pa

MAGIC = b"PAR1"
_MARK = b"HEADRACE"
_SEAL = struct.Struct("<II8s")
_TAIL = struct.Struct("<I4s")
_READ_BYTES = 4 << 20


def split_footer(data: memoryview) -> tuple[memoryview, memoryview]:
    """What comes before the footer of a file that is known to be whole, and the footer."""
    start = len(data) - _TAIL.size - _TAIL.unpack(data[-_TAIL.size :])[0]
    return data[:start], data[start : -_TAIL.size]


def sealed(body: Content, footer: bytes | memoryview, magic: bytes = MAGIC) -> Content:
    """The whole file."""
    seal = _SEAL.pack(body.crc32(), zlib.crc32(footer), _MARK)
    return Content([body, seal, footer, _TAIL.pack(len(footer), magic)])


def footer_alone(footer: bytes) -> bytes:
    """A file with no pages."""
    return MAGIC + footer + _TAIL.pack(len(footer), MAGIC)


def read_footer(source: "pa.NativeFile") -> tuple[bytes, int]:
    """The footer, and where it starts."""
    if (end := source.size() - _TAIL.size) < len(MAGIC) or source.read_at(len(MAGIC), 0) != MAGIC:
        raise StorageError("it does not start as a Parquet file does, or is cut short")
    length, magic = _TAIL.unpack(source.read_at(_TAIL.size, end))
    if magic != MAGIC or length > end - len(MAGIC):
        raise StorageError("it is cut short or damaged: it does not end in a Parquet footer")
    return source.read_at(length, end - length), end - length


def is_proven(source: "pa.NativeFile", footer: bytes, footer_start: int) -> bool:
    """True if the file is as it was written, and False if it has no seal. Raises if it has one that fails."""
    if (size := footer_start - _SEAL.size) < 0:
        return False
    body_crc, footer_crc, mark = _SEAL.unpack(source.read_at(_SEAL.size, size))
    signs = mark == _MARK, footer_crc == zlib.crc32(footer)
    if not any(signs):
        return False
    crc = 0
    for start in range(0, size, _READ_BYTES):
        crc = zlib.crc32(source.read_at(min(_READ_BYTES, size - start), start), crc)
    if not all(signs) or crc != body_crc:
        raise StorageError("it is damaged: its checksum fails")
    return True
