"""A file's bytes, in parts that are never joined."""

import mmap
import zlib
from collections.abc import Iterator, Sequence
from typing import Protocol, TypeAlias

Bytes: TypeAlias = bytes | memoryview

_SMALLEST_MAPPED = 1 << 17


def off_heap(data: bytes) -> Bytes:
    """Large data moves to memory that goes back to the system once it is let go. The heap's would mostly stay."""
    if len(data) < _SMALLEST_MAPPED:
        return data
    mapped = mmap.mmap(-1, len(data), access=mmap.ACCESS_COPY)
    mapped.write(data)
    return memoryview(mapped)


class Streamed(Protocol):
    """Bytes that are made anew, a few megabytes at a time, whenever they are read."""

    def __len__(self) -> int:
        """In bytes."""

    def pieces(self) -> Iterator[Bytes]:
        """Flat, and in order."""


class Content:
    """Parts laid end to end. It is `Streamed` itself."""

    def __init__(self, parts: Sequence[Bytes | Streamed]) -> None:
        self._parts = parts

    def __len__(self) -> int:
        return sum(map(len, self._parts))

    def pieces(self) -> Iterator[Bytes]:
        """All the bytes, in order. It can be called again."""
        for part in self._parts:
            yield from [part] if isinstance(part, bytes | memoryview) else part.pieces()

    def crc32(self, start: int = 0) -> int:
        """The checksum, going on from that of whatever came before."""
        for piece in self.pieces():
            start = zlib.crc32(piece, start)
        return start
