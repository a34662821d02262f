"""A long episode's msgpack, which is never in memory as a whole."""

import base64
import os
import struct
from collections.abc import Iterator

from headrace.replay.recordings.content import Bytes
from headrace.replay.recordings.episodes.long_arrays import LongArray

_BIN_32, _ARRAY_32, _EMPTY_MAP = b"\xc6", b"\xdd", b"\x80"
_LENGTH = struct.Struct(">I")
_BIN_8_OF_16 = b"\xc4\x10"


class LongCell:
    """Made in two steps: pack the episode with `mark`s in the place of its long values, and `fill` in the result."""

    def __init__(self) -> None:
        self._values: dict[bytes, list[bytes | LongArray]] = {}
        self._parts: list[bytes | LongArray] = []

    def mark_bytes(self, array: LongArray) -> bytes:
        """Stands for the array's bytes."""
        return self._mark(_BIN_32 + _LENGTH.pack(array.nbytes), array)

    def mark_empty_dicts(self, count: int) -> bytes:
        """Stands for a list of them."""
        return self._mark(_ARRAY_32 + _LENGTH.pack(count), _EMPTY_MAP * count)

    def _mark(self, *parts: bytes | LongArray) -> bytes:
        self._values[mark := os.urandom(16)] = list(parts)
        return mark

    def fill(self, packed: bytes) -> None:
        """Takes the msgpack that has each mark in it once."""
        start = 0
        for place, mark in sorted((packed.index(_BIN_8_OF_16 + mark), mark) for mark in self._values):
            self._parts += [packed[start:place], *self._values[mark]]
            start = place + len(_BIN_8_OF_16 + mark)
        self._parts.append(packed[start:])

    def __len__(self) -> int:
        return sum(len(part) if isinstance(part, bytes) else part.nbytes for part in self._parts)

    def pieces(self, once: bool = False) -> Iterator[Bytes]:
        """The msgpack. With `once`, the episode's memory is freed as it goes."""
        for part in self._parts:
            yield from [part] if isinstance(part, bytes) else part.pieces(once)


class InBase64:
    """A cell as JSON Lines holds it."""

    def __init__(self, cell: LongCell) -> None:
        self._cell = cell

    def __len__(self) -> int:
        return -(-len(self._cell) // 3) * 4

    def pieces(self) -> Iterator[bytes]:
        """The text, without quotes."""
        rest = b""
        for piece in self._cell.pieces():
            data = memoryview(rest + piece)
            whole = len(data) // 3 * 3
            yield base64.b64encode(data[:whole])
            rest = bytes(data[whole:])
        yield base64.b64encode(rest)
