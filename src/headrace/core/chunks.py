"""LZ4 on raw buffers.

A chunk is either the raw bytes or, when that is clearly shorter, a CRC-32 followed by an LZ4 block. Its length
tells which. A block is the chunks of one array, all of the same raw size.
"""

import zlib
from typing import TypeAlias

import cramjam
import lz4.block
import numpy as np

from headrace.core.errors import BatchError
from headrace.core.nest import Array

Block: TypeAlias = tuple[bytes, ...]

LZ4_WINDOW = 1 << 16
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


def encode_chunk(raw: Array, compress: bool) -> bytes:
    if compress:
        packed: bytes = lz4.block.compress(raw, store_size=False)
        if len(packed) + 4 < _WORTHWHILE * len(raw):
            return zlib.crc32(packed).to_bytes(4, "little") + packed
    return raw.tobytes()


def decode_into(block: Block, out: Array) -> None:
    """Fills the flat uint8 array `out`, exactly."""
    if not block or len(out) % len(block):
        raise BatchError(f"A block of {len(block)} chunks cannot fill {len(out)} bytes.")
    size = len(out) // len(block)
    for index, chunk in enumerate(block):
        target = out[index * size : (index + 1) * size]
        if len(chunk) == size:
            target.data[:] = chunk
            continue
        packed = memoryview(chunk)[4:]
        if zlib.crc32(packed).to_bytes(4, "little") != chunk[:4]:
            raise BatchError(f"A compressed block of {len(chunk)} bytes is corrupt or cut short: its checksum fails.")
        try:
            written = cramjam.lz4.decompress_block_into(packed, target.data, output_len=size)
        except cramjam.DecompressionError as error:
            raise BatchError(f"A compressed block is corrupt: {error}") from error
        if written != size:
            raise BatchError(f"A compressed block is short: it holds {written} bytes of {size}.")


def frame_bytes(row_shape: tuple[int, ...], row_bytes: int) -> int:
    """The size of one frame if rows look like stacks whose repeats LZ4 cannot reach, else 0."""
    stacked = len(row_shape) >= 2 and 2 <= row_shape[0] <= _MOST_FRAMES_STACKED and row_bytes > LZ4_WINDOW
    return row_bytes // row_shape[0] if stacked else 0


class FrameTable:
    """Encodes equal frames as the very same `bytes` object, which is then held and sent once."""

    def __init__(self) -> None:
        self._seen: dict[bytes, list[tuple[bytes, bytes]]] = {}

    def encode(self, raw: Array, size: int, compress: bool) -> Block:
        return tuple([self._chunk(frame, compress) for frame in raw.reshape(-1, size)])

    def _chunk(self, frame: Array, compress: bool) -> bytes:
        alike = self._seen.setdefault(frame[:: len(frame) // 256 | 1].tobytes(), [])
        for whole, chunk in reversed(alike[-_MOST_COMPARISONS:]):
            # `startswith` compares with any buffer, without a copy.
            if len(whole) == len(frame) and whole.startswith(frame.data):
                return chunk
        chunk = encode_chunk(frame, compress)
        alike.append((chunk if len(chunk) == len(frame) else frame.tobytes(), chunk))
        return chunk
