"""LZ4 on raw buffers.

A chunk is either the raw bytes or, when that is clearly shorter, a CRC-32 followed by an LZ4 block. A reader
tells them apart by the length. Chunks lie end to end in one payload, and a span is the start and stop of one.
"""

import zlib
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from typing import TypeAlias

import cramjam
import lz4.block
import numpy as np

from headrace.core.errors import BatchError
from headrace.core.nest import Array

LZ4_WINDOW = 1 << 16
BEST_RATIO = 255
"""No LZ4 block expands to more than so many times its length."""
_LARGEST_BLOCK = 0x7E000000
_WORTHWHILE = 0.9
_PROBE_BYTES = 2 * LZ4_WINDOW
_MOST_FRAMES_STACKED = 16
_MOST_COMPARISONS = 8
_SAMPLED_BYTES = 256

ChunkJob: TypeAlias = tuple[memoryview, memoryview]
"""A chunk, and the memory that it decodes into."""


def as_bytes(array: Array) -> Array:
    """A flat uint8 view, or a copy if the array is not contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def compression_pays(raw: Array) -> bool:
    """Tries a piece from each end, since compressing noise is slow and gains nothing."""
    probes = [raw] if len(raw) <= _PROBE_BYTES else [raw[:_PROBE_BYTES], raw[-_PROBE_BYTES:]]
    return any(len(lz4.block.compress(probe, store_size=False)) < _WORTHWHILE * len(probe) for probe in probes)


def decode_into(payload: bytes, spans: Array, sizes: Iterable[int], out: memoryview) -> None:
    """Fills `out` from chunks that have these sizes when they are raw."""
    decode_chunks(chunk_jobs(payload, spans, sizes, out))


def chunk_jobs(payload: bytes, spans: Array, sizes: Iterable[int], out: memoryview) -> Iterator[ChunkJob]:
    """Pairs each chunk with its part of `out`."""
    source = memoryview(payload)
    filled = 0
    for (start, stop), size in zip(spans.tolist(), sizes, strict=True):
        yield source[start:stop], out[filled : filled + size]
        filled += size


def decode_chunks(jobs: Iterable[ChunkJob]) -> None:
    """LZ4 releases the GIL, so several threads can decode at once."""
    for chunk, target in jobs:
        size = len(target)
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


def frame_bytes(row_shape: tuple[int, ...], row_bytes: int) -> int:
    """The size of one frame if rows look like stacks of frames and are larger than LZ4's window, else 0."""
    stacked = len(row_shape) >= 2 and 2 <= row_shape[0] <= _MOST_FRAMES_STACKED and row_bytes > LZ4_WINDOW
    return row_bytes // row_shape[0] if stacked else 0


class DistinctFrames:
    """Finds repeated frames, as in stacked observations, without the cost of compressing or hashing each one."""

    def __init__(self) -> None:
        self.frames: list[bytes] = []
        """By number."""
        self._numbers_by_sample: dict[tuple[int, bytes], list[int]] = {}
        """By a frame's size and some of its bytes, the newest frames that have those, newest first."""

    def numbers(self, frames: Array) -> list[int]:
        """For each row of uint8, the number of an equal frame, or else the next number.

        It may miss a repeat when many frames agree in the bytes that are sampled.
        """
        size = frames.shape[1]
        # The loop runs for every frame of every stack, so it makes no NumPy call.
        samples = np.ascontiguousarray(frames[:, :: size // _SAMPLED_BYTES | 1])
        data = as_bytes(frames).data
        numbers = []
        for index, sample in enumerate(samples.view(f"V{samples.shape[1]}").ravel().tolist()):
            frame = data[index * size : (index + 1) * size]
            candidates = self._numbers_by_sample.setdefault((size, sample), [])
            for number in candidates:
                if self.frames[number].startswith(frame):  # Unlike `==`, this compares with a buffer by `memcmp`.
                    break
            else:
                number = len(self.frames)
                self.frames.append(bytes(frame))
                candidates.insert(0, number)
                del candidates[_MOST_COMPARISONS:]
            numbers.append(number)
        return numbers


class PayloadWriter:
    """Builds a payload. Equal frames are stored once, and so is a chunk that is copied twice."""

    def __init__(self) -> None:
        self._pieces: list[bytes | memoryview] = []
        self._size = 0
        self._frames = DistinctFrames()
        self._frame_spans: list[tuple[int, int]] = []
        self._copied: dict[tuple[int, int], tuple[int, int]] = {}

    def write_small(self, pieces: list[bytes]) -> list[int]:
        """Appends raw bytes, and returns where each piece starts."""
        *starts, self._size = accumulate(map(len, pieces), initial=self._size)
        self._pieces += pieces
        return starts

    def write_raw(self, raw: bytes | memoryview) -> int:
        """Returns where the bytes start. Nothing is copied before `payload()`, so they must not change until then."""
        return self._append(raw)[0]

    def write_chunks(self, raw: Array, edges: Iterable[int]) -> Array:
        """Compresses the bytes between each two edges as a chunk, and returns their spans."""
        return np.array([self._append(encoded(raw[start:stop])) for start, stop in pairwise(edges)], np.int64)

    def write_frames(self, frames: Array, compress: bool) -> Array:
        """Appends each row of bytes as a chunk, unless an equal one is there, and returns their spans."""
        spans = []
        for index, number in enumerate(self._frames.numbers(frames)):
            if number == len(self._frame_spans):
                frame = frames[index]
                self._frame_spans.append(self._append(encoded(frame) if compress else frame.data))
            spans.append(self._frame_spans[number])
        return np.array(spans, np.int64)

    def copy(self, payload: bytes, spans: Array) -> Array:
        """Appends chunks of another payload, which must outlive this writer, and returns their new spans."""
        moved = []
        for start, stop in spans.tolist():
            key = id(payload), start
            if key not in self._copied:
                self._copied[key] = self._append(memoryview(payload)[start:stop])
            moved.append(self._copied[key])
        return np.array(moved, np.int64).reshape(-1, 2)

    def payload(self) -> bytes:
        return b"".join(self._pieces)

    def _append(self, piece: bytes | memoryview) -> tuple[int, int]:
        self._pieces.append(piece)
        self._size += len(piece)
        return self._size - len(piece), self._size


def encoded(raw: Array) -> bytes | memoryview:
    """The chunk for these bytes."""
    if len(raw) > _LARGEST_BLOCK:
        return raw.data
    packed: bytes = lz4.block.compress(raw, store_size=False)
    worthwhile = len(packed) + 4 < _WORTHWHILE * len(raw)
    return zlib.crc32(packed).to_bytes(4, "little") + packed if worthwhile else raw.data
