"""The end of a Parquet file: the footer, which only pyarrow parses, and our checksums just before it.

The checksums stand where no other program reads or copies, so a file that a tool saved again has none.
"""

import struct
import zlib

from headrace.core.errors import StorageError
from headrace.core.files import file_checksum
from headrace.replay.recordings.extras import pa

MAGIC = b"PAR1"
_MARK = b"HEADRACE"
_CHECKSUMS = struct.Struct("<II8s")
"""The CRC-32 of all the bytes before it, that of the footer, and the mark."""
_TAIL = struct.Struct("<I4s")
"""The footer's length, and the magic."""


def with_checksums(file: memoryview) -> list[bytes | memoryview]:
    """Takes a whole file as pyarrow wrote it. The result is in parts, since joining them would double the memory."""
    footer_length, _ = _TAIL.unpack(file[-_TAIL.size :])
    footer_start = len(file) - _TAIL.size - footer_length
    pages = file[:footer_start]
    footer = file[footer_start : -_TAIL.size]
    checksums = _CHECKSUMS.pack(zlib.crc32(pages), zlib.crc32(footer), _MARK)
    return [pages, checksums, file[footer_start:]]


def without_pages(footer: bytes) -> "pa.NativeFile":
    """A file that has only that footer."""
    return pa.BufferReader(MAGIC + footer + _TAIL.pack(len(footer), MAGIC))


def read_footer(source: "pa.NativeFile") -> bytes:
    end = source.size() - _TAIL.size
    if end < len(MAGIC) or source.read_at(len(MAGIC), 0) != MAGIC:
        raise StorageError("it does not start as a Parquet file does, or is cut short")
    length, magic = _TAIL.unpack(source.read_at(_TAIL.size, end))
    if magic != MAGIC or length > end - len(MAGIC):
        raise StorageError("it is cut short or damaged: it does not end in a Parquet footer")
    return bytes(source.read_at(length, end - length))


def verify_checksums(source: "pa.NativeFile", footer: bytes) -> bool:
    """True if the file is as it was written, and False if it has no checksums. Raises if one fails."""
    size = source.size() - _TAIL.size - len(footer) - _CHECKSUMS.size
    if size < 0:
        return False
    pages_crc, footer_crc, mark = _CHECKSUMS.unpack(source.read_at(_CHECKSUMS.size, size))
    # Either sign shows that there are checksums, so damage to the other cannot turn the check off.
    signs = mark == _MARK, footer_crc == zlib.crc32(footer)
    if not any(signs):
        return False
    source.seek(0)
    if not all(signs) or file_checksum(source.read, size) != pages_crc:
        raise StorageError("it is damaged: its checksum fails")
    return True
