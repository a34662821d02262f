"""Packs a batch so that any range of its sequences can be decoded into place, or copied out, by itself.

Each array stands in the payload either raw or, if it is large and that pays, as compressed chunks. A chunk is a frame,
if the rows are large stacks of frames; else a sequence's rows of a column, or one row of any other part.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import accumulate, groupby, pairwise, repeat
from typing import NamedTuple, TypeAlias

import numpy as np

from headrace.core import nest
from headrace.core.batch.columns import COLUMNS
from headrace.core.codec.chunks import ChunkJob, PayloadWriter, as_bytes, chunk_jobs, compression_pays, decode_chunks
from headrace.core.codec.layout import BY_STEP, Layout, LeafLayout, layout_of
from headrace.core.errors import BatchError
from headrace.core.nest import Array, DType, Nest, RowSpec

# For a chunk under this size, a call to LZ4 costs more than sending the bytes.
_LARGE_BYTES = 4096
# Under this size, it is quicker to join an array's pieces than to copy each into place.
_JOINED_BYTES = 1 << 18

Allocator: TypeAlias = Callable[[tuple[int, ...], DType], Array]
Place: TypeAlias = int | Array
"""Where an array's raw bytes start in the payload, or `[chunks, 2]`: the span of each of its chunks."""


class Packed(NamedTuple):
    layout: Layout
    offsets: Sequence[int]
    """Sequence i has the rows from `offsets[i]` up to `offsets[i + 1]`. For unrolls it is a `range`."""
    final_offsets: Sequence[int] | None
    """The same for the rows of `final_obs`, if there is that part."""
    places: Sequence[Place]
    """One for each leaf of the layout."""
    payload: bytes

    @property
    def unroll_length(self) -> int | None:
        return self.offsets.step if isinstance(self.offsets, range) else None

    @property
    def whole(self) -> "PackedRange":
        return self, 0, len(self.offsets) - 1

    @property
    def nbytes(self) -> int:
        return len(self.payload)

    @property
    def raw_bytes(self) -> int:
        by_step, by_sequence, by_ending = self.layout.row_bytes
        endings = self.final_offsets[-1] if self.final_offsets else 0
        return self.offsets[-1] * by_step + (len(self.offsets) - 1) * by_sequence + endings * by_ending

    def row_ranges(self, start: int, stop: int) -> tuple[tuple[int, int], ...]:
        """By axis, the rows that belong to these sequences."""
        finals = self.final_offsets
        endings = (finals[start], finals[stop]) if finals else (0, 0)
        return (self.offsets[start], self.offsets[stop]), (start, stop), endings

    def chunks_of(self, leaf: LeafLayout, start: int, stop: int) -> tuple[slice, Iterable[int]]:
        """Which of the leaf's chunks belong to these sequences, and the raw size of each."""
        first_row, end_row = self.row_ranges(start, stop)[leaf.axis]
        if leaf.axis == BY_STEP and not leaf.frame_bytes:
            lengths = (end - first for first, end in pairwise(self.offsets[start : stop + 1]))
            return slice(start, stop), (length * leaf.row_bytes for length in lengths)
        size = leaf.frame_bytes or leaf.row_bytes
        per_row = leaf.row_bytes // size
        return slice(first_row * per_row, end_row * per_row), repeat(size, (end_row - first_row) * per_row)


PackedRange: TypeAlias = tuple[Packed, int, int]
"""The sequences from a start up to a stop."""
_Rows: TypeAlias = tuple[bytes, Sequence[Place], int, int]
"""A payload and its places, with the first row and the end of a range along one axis."""


def layout_for(parts: dict[str, Nest]) -> tuple[list[Array], Layout]:
    """A batch's arrays, and their layout."""
    arrays: list[Array] = []
    names = tuple(sorted(parts))
    # The columns are sorted too. Within a column, or any other part, the keys keep their order.
    structure = "dict", names, tuple([nest.walk(parts[name], arrays, name == COLUMNS) for name in names])
    return arrays, layout_of(RowSpec.of(arrays, structure))


def pack(
    parts: dict[str, Nest], offsets: Sequence[int], final_offsets: Sequence[int] | None = None, compress: bool = True
) -> Packed:
    arrays, layout = layout_for(parts)
    smallest_large = _LARGE_BYTES * (len(offsets) - 1)
    by_step, by_sequence, by_ending = layout.row_bytes
    if by_step * offsets[-1] < smallest_large and by_sequence + by_ending < _LARGE_BYTES:
        # A fast path for a fragment that is small as a whole, where the bookkeeping below would be most of the cost.
        pieces = [array.tobytes() for array in arrays]
        starts: list[Place] = [*accumulate(map(len, pieces), initial=0)]
        return Packed(layout, offsets, final_offsets, starts[:-1], b"".join(pieces))
    writer = PayloadWriter()
    is_large = [
        array.nbytes >= smallest_large if leaf.axis == BY_STEP else leaf.row_bytes >= _LARGE_BYTES and array.size > 0
        for leaf, array in zip(layout.leaves, arrays, strict=True)
    ]
    small = [b"" if large else array.tobytes() for array, large in zip(arrays, is_large, strict=True)]
    places: list[Place] = [*writer.write_small(small)]
    if any(is_large):
        for position, leaf in enumerate(layout.leaves):
            if is_large[position]:
                places[position] = _write_large(writer, leaf, as_bytes(arrays[position]), offsets, compress)
    return Packed(layout, offsets, final_offsets, places, writer.payload())


def _write_large(writer: PayloadWriter, leaf: LeafLayout, raw: Array, offsets: Sequence[int], compress: bool) -> Place:
    pays = compress and compression_pays(raw)
    if compress and leaf.frame_bytes:  # Frames of noise are not compressed, but each is still sent only once.
        return writer.write_frames(raw.reshape(-1, leaf.frame_bytes), pays)
    if not pays:
        return writer.write_raw(raw.data)
    if leaf.axis == BY_STEP:
        return writer.write_chunks(raw, (row * leaf.row_bytes for row in offsets))
    return writer.write_chunks(raw, range(0, len(raw) + 1, leaf.row_bytes))


def unpack(
    packed_ranges: Sequence[PackedRange],
    empty: Allocator = np.empty,
    only: Collection[str] | None = None,
    decode: Callable[[list[ChunkJob]], None] = decode_chunks,
) -> dict[str, Nest]:
    """Joins sequences, whose layouts have no `difference`, into one batch's parts. Keys get the first one's order.

    If `only` names some columns, the other leaves are None. `decode` is called for each large array.
    """
    layout = packed_ranges[0][0].layout
    by_step: list[_Rows] = []
    by_sequence: list[_Rows] = []
    by_ending: list[_Rows] = []
    num_steps = num_sequences = num_endings = 0
    # This is `Packed.row_ranges` written out, since a batch of replayed unrolls has a range for each of them.
    for packed, start, stop in packed_ranges:
        if packed.layout is not layout and packed.layout.text != layout.text:
            return _unpack_mixed(packed_ranges, only)
        payload = packed.payload
        places = packed.places
        finals = packed.final_offsets
        first = packed.offsets[start]
        end = packed.offsets[stop]
        by_step.append((payload, places, first, end))
        num_steps += end - first
        by_sequence.append((payload, places, start, stop))
        num_sequences += stop - start
        if finals and finals[start] < finals[stop]:
            by_ending.append((payload, places, finals[start], finals[stop]))
            num_endings += finals[stop] - finals[start]
    by_axis = (by_step, num_steps), (by_sequence, num_sequences), (by_ending, num_endings)
    arrays: list[Array | None] = []
    for position, leaf in enumerate(layout.leaves):
        if only is not None and leaf.name not in only:
            arrays.append(None)
            continue
        sources, num_rows = by_axis[leaf.axis]
        shape = (num_rows, *leaf.shape)
        nbytes = num_rows * leaf.row_bytes
        joined = _joined(sources, position, leaf.row_bytes) if nbytes < _JOINED_BYTES else None
        if joined is not None:
            _check_size(len(joined), nbytes)
            arrays.append(np.ndarray(shape, leaf.dtype, joined))
            continue
        array = empty(shape, leaf.dtype)
        decode(_jobs(packed_ranges, position, leaf, array))
        arrays.append(array)
    parts: dict[str, Nest] = nest.unflatten(layout.structure, arrays)
    return parts


def _joined(sources: Sequence[_Rows], position: int, row_bytes: int) -> bytearray | None:
    """The bytes of these rows of one leaf. None if any of them are compressed."""
    pieces = []
    for payload, places, first, end in sources:
        place = places[position]
        if type(place) is not int:
            return None
        pieces.append(payload[place + first * row_bytes : place + end * row_bytes])
    return bytearray().join(pieces)


def _unpack_mixed(packed_ranges: Sequence[PackedRange], only: Collection[str] | None) -> dict[str, Nest]:
    """For layouts that differ in the order of keys or the width of strings."""
    runs = [list(run) for _, run in groupby(packed_ranges, lambda packed_range: packed_range[0].layout.text)]
    for earlier, later in pairwise(runs):
        if problem := later[0][0].layout.difference(earlier[0][0].layout):
            raise BatchError(f"Sequences cannot be joined: {problem}.")
    unpacked = [unpack(run, only=only) for run in runs]
    return dict(nest.map_leaves(lambda *pieces: None if pieces[0] is None else np.concatenate(pieces), *unpacked))


def _jobs(packed_ranges: Sequence[PackedRange], position: int, leaf: LeafLayout, array: Array) -> list[ChunkJob]:
    """Copies the leaf's raw rows into the array, and returns the chunks that must be decoded to fill the rest."""
    jobs: list[ChunkJob] = []
    unfilled = as_bytes(array).data
    for packed, start, stop in packed_ranges:
        first, end = packed.row_ranges(start, stop)[leaf.axis]
        size = (end - first) * leaf.row_bytes
        place = packed.places[position]
        if isinstance(place, int):
            unfilled[:size] = _raw_rows(packed, place, leaf, first, end)
        else:
            chunks, sizes = packed.chunks_of(leaf, start, stop)
            jobs += chunk_jobs(packed.payload, place[chunks], sizes, unfilled[:size])
        unfilled = unfilled[size:]
    return jobs


def _raw_rows(packed: Packed, place: int, leaf: LeafLayout, first: int, end: int) -> memoryview:
    raw = memoryview(packed.payload)[place + first * leaf.row_bytes : place + end * leaf.row_bytes]
    _check_size(len(raw), (end - first) * leaf.row_bytes)
    return raw


def _check_size(found: int, expected: int) -> None:
    if found != expected:
        raise BatchError(f"A block is corrupt or short: {found} bytes, not {expected}.")


def take(packed: Packed, ranges: Sequence[tuple[int, int]]) -> Packed:
    """A copy of the sequences in these ranges, made without decoding them."""
    writer = PayloadWriter()
    places: list[Place] = []
    for leaf, place in zip(packed.layout.leaves, packed.places, strict=True):
        if isinstance(place, int):
            rows = [packed.row_ranges(start, stop)[leaf.axis] for start, stop in ranges]
            starts = [writer.write_raw(_raw_rows(packed, place, leaf, first, end)) for first, end in rows]
            places.append(starts[0])
        else:
            spans = [place[packed.chunks_of(leaf, start, stop)[0]] for start, stop in ranges]
            places.append(writer.copy(packed.payload, np.concatenate(spans)))
    final_offsets = packed.final_offsets and take_offsets(packed.final_offsets, ranges)
    return Packed(packed.layout, take_offsets(packed.offsets, ranges), final_offsets, places, writer.payload())


def take_offsets(offsets: Sequence[int], ranges: Sequence[tuple[int, int]]) -> Sequence[int]:
    """Running totals, from zero, over the entries in these ranges alone. Those of equal entries stay a `range`."""
    if isinstance(offsets, range):
        count = sum(stop - start for start, stop in ranges)
        return range(0, count * offsets.step + 1, offsets.step)
    sizes = (end - first for start, stop in ranges for first, end in pairwise(offsets[start : stop + 1]))
    return list(accumulate(sizes, initial=0))
