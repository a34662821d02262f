"""LZ4 on raw buffers.

A chunk is either the raw bytes or, when that is clearly shorter, a CRC-32 followed by an LZ4 block. Its length
tells which. Chunks lie end to end in one payload, and a span is the start and stop of one.
"""

import zlib

import cramjam
import lz4.block
import numpy as np

from headrace.core.errors import BatchError
from headrace.core.nest import Array

LZ4_WINDOW = 1 << 16
BEST_RATIO = 255
"""No LZ4 block unfolds to more than so many times its length."""
_WORTHWHILE = 0.9
_PROBE_BYTES = 2 * LZ4_WINDOW
_MOST_FRAMES_STACKED = 16
_MOST_COMPARISONS = 8


def as_bytes(array: Array) -> Array:
    """A flat uint8 view, or a copy if the array is not contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def compression_pays(raw: Array) -> bool:
    """Judges by a piece from each end, since compressing noise is slow and gains nothing."""
    probes = [raw] if len(raw) <= _PROBE_BYTES else [raw[:_PROBE_BYTES], raw[-_PROBE_BYTES:]]
    return any(len(lz4.block.compress(probe, store_size=False)) < _WORTHWHILE * len(probe) for probe in probes)


def decode_into(payload: bytes, spans: Array, out: Array) -> None:
    """Fills the flat uint8 array `out`, exactly, from chunks of equal raw size."""
    size, source, first = len(out) // len(spans), memoryview(payload), spans.item(0, 0)
    looks_raw = len(spans) > 1 and spans.item(-1, 1) - first == len(out)
    if looks_raw and np.array_equal(spans, _end_to_end(first, len(spans), size)):  # Then one copy will do.
        spans, size = np.array([[first, first + len(out)]]), len(out)
    for index, (start, stop) in enumerate(spans.tolist()):
        chunk, target = source[start:stop], out.data[index * size : (index + 1) * size]
        if len(chunk) == size:
            target[:] = chunk
            continue
        if zlib.crc32(chunk[4:]).to_bytes(4, "little") != chunk[:4]:
            raise BatchError(f"A compressed block of {len(chunk)} bytes is corrupt or cut short: its checksum fails.")
        try:
            written = cramjam.lz4.decompress_block_into(chunk[4:], target, output_len=size)
        except cramjam.DecompressionError as error:
            raise BatchError(f"A compressed block is corrupt: {error}") from error
        if written != size:
            raise BatchError(f"A compressed block is short: it holds {written} bytes of {size}.")


def _end_to_end(start: int, count: int, size: int) -> Array:
    edges = np.arange(start, start + (count + 1) * size, size)
    return np.array([edges[:-1], edges[1:]]).T


def frame_bytes(row_shape: tuple[int, ...], row_bytes: int) -> int:
    """The size of one frame if rows look like stacks whose repeats LZ4 cannot reach, else 0."""
    stacked = len(row_shape) >= 2 and 2 <= row_shape[0] <= _MOST_FRAMES_STACKED and row_bytes > LZ4_WINDOW
    return row_bytes // row_shape[0] if stacked else 0


class ChunkWriter:
    """Builds a payload. Equal frames, and chunks that are copied twice, stand in it once."""

    def __init__(self) -> None:
        self._pieces: list[bytes | memoryview] = []
        self._size = 0
        self._frames: dict[bytes, list[tuple[bytes, tuple[int, int]]]] = {}
        self._copied: dict[tuple[int, int], tuple[int, int]] = {}

    def write(self, chunks: Array, compress: bool, are_frames: bool) -> Array:
        """Appends each row of bytes as a chunk, and returns their spans. They must not change before `payload()`."""
        raw = chunks.reshape(-1)
        pays = compress and compression_pays(raw)
        if compress and are_frames:
            return np.array([self._write_frame(frame, pays) for frame in chunks])
        if pays:
            return np.array([self._append(_encoded(chunk)) for chunk in chunks])
        return _end_to_end(self._append(raw.data)[0], *chunks.shape)

    def copy(self, payload: bytes, spans: Array) -> Array:
        """Appends chunks of another payload, which must outlive this writer, and returns their new spans."""
        moved = []
        for start, stop in spans.reshape(-1, 2).tolist():
            if (key := (id(payload), start)) not in self._copied:
                self._copied[key] = self._append(memoryview(payload)[start:stop])
            moved.append(self._copied[key])
        return np.array(moved, np.int64).reshape(spans.shape)

    def payload(self) -> bytes:
        return b"".join(self._pieces)

    def _append(self, piece: bytes | memoryview) -> tuple[int, int]:
        self._pieces.append(piece)
        self._size += len(piece)
        return self._size - len(piece), self._size

    def _write_frame(self, frame: Array, compress: bool) -> tuple[int, int]:
        alike = self._frames.setdefault(frame[:: len(frame) // 256 | 1].tobytes(), [])
        for whole, span in reversed(alike[-_MOST_COMPARISONS:]):
            # `startswith` compares with any buffer, without a copy.
            if len(whole) == len(frame) and whole.startswith(frame.data):
                return span
        alike.append((frame.tobytes(), self._append(_encoded(frame) if compress else frame.data)))
        return alike[-1][1]


def _encoded(raw: Array) -> bytes | memoryview:
    packed: bytes = lz4.block.compress(raw, store_size=False)
    worthwhile = len(packed) + 4 < _WORTHWHILE * len(raw)
    return zlib.crc32(packed).to_bytes(4, "little") + packed if worthwhile else raw.data
