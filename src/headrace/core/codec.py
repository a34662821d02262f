"""Packs a batch so that any stretch of its unrolls can be decoded into place, or copied out, by itself."""

from collections.abc import Callable, Collection, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple, TypeAlias

import numpy as np

from headrace.core import nest
from headrace.core.chunks import ChunkWriter, as_bytes, decode_into
from headrace.core.columns import COLUMNS, FINAL_OBS
from headrace.core.errors import BatchError
from headrace.core.layout import Layout, Record, layout_of
from headrace.core.nest import Array, DType, Nest

_LONG_BYTES = 1 << 16

Allocator: TypeAlias = Callable[[tuple[int, ...], DType], Array]


class Table(NamedTuple):
    """An entry for each unroll, or for each episode that ended."""

    records: bytes
    """The small leaves, entry after entry."""
    spans: Array | None
    """`[entries, chunks, 2]`: where the large leaves lie in the payload. None if there are none."""


_EMPTY = Table(b"", None)


class Packed(NamedTuple):
    layout: Layout
    steps: Table
    finals: Table
    final_offsets: Array
    """Unroll i has the entries of `finals` from `final_offsets[i]` up to `final_offsets[i + 1]`."""
    payload: bytes

    @property
    def whole(self) -> "Stretch":
        return self, 0, len(self.final_offsets) - 1

    @property
    def nbytes(self) -> int:
        return len(self.steps.records) + len(self.finals.records) + len(self.payload)

    @property
    def raw_bytes(self) -> int:
        layout, offsets = self.layout, self.final_offsets
        return (len(offsets) - 1) * layout.steps.raw_bytes + int(offsets.item(-1)) * layout.finals.raw_bytes


Stretch: TypeAlias = tuple[Packed, int, int]
"""The unrolls from a start up to a stop."""
_Entries: TypeAlias = tuple[Table, bytes, int, int]


def layout_for(parts: dict[str, Nest], length: int) -> tuple[list[Array], Layout]:
    """A batch's arrays, and their layout in unrolls of `length` rows."""
    arrays: list[Array] = []
    names = tuple(sorted(parts))
    # The columns are sorted too. Within a column, or any other part, the keys keep their order.
    structure = "dict", names, tuple([nest.walk(parts[name], arrays, name == COLUMNS) for name in names])
    return arrays, layout_of(length, structure, tuple([(array.dtype, array.shape[1:]) for array in arrays]))


def pack(parts: dict[str, Nest], length: int, final_offsets: Array, compress: bool = True) -> Packed:
    arrays, layout = layout_for(parts, length)
    writer = ChunkWriter()
    steps = _encode(layout.steps, arrays, len(final_offsets) - 1, compress, writer)
    finals = _encode(layout.finals, arrays, final_offsets.item(-1), compress, writer)
    return Packed(layout, steps, finals, final_offsets, writer.payload())


def _encode(record: Record, arrays: list[Array], count: int, compress: bool, writer: ChunkWriter) -> Table:
    if count == 0:
        return _EMPTY
    if count == 1 or len(record.small) < 2:
        records = b"".join([arrays[leaf.position].tobytes() for _, leaf in record.small])
    else:
        rows = np.empty(count, record.dtype)
        for field, leaf in record.small:
            rows[field] = arrays[leaf.position].reshape(count, leaf.rows, *leaf.shape)
        records = rows.data.tobytes()
    spans = np.empty((count, record.num_chunks, 2), np.int64) if record.large else None
    for chunks, leaf in record.large:
        assert spans is not None
        raw = as_bytes(arrays[leaf.position]).reshape(-1, leaf.chunk_bytes)
        spans[:, chunks] = writer.write(raw, compress, are_frames=leaf.frame_bytes > 0).reshape(count, -1, 2)
    return Table(records, spans)


def _entries(stretches: Sequence[Stretch]) -> tuple[list[_Entries], list[_Entries]]:
    """The stretches' entries in the tables of steps, and in those of finals."""
    steps, finals = [], []
    for packed, start, stop in stretches:
        steps.append((packed.steps, packed.payload, start, stop))
        first, last = packed.final_offsets.item(start), packed.final_offsets.item(stop)
        if first < last:
            finals.append((packed.finals, packed.payload, first, last))
    return steps, finals


def _records(record: Record, entries: list[_Entries]) -> bytes | memoryview:
    size = record.dtype.itemsize
    pieces = [memoryview(table.records)[start * size : stop * size] for table, _, start, stop in entries]
    joined, expected = pieces[0] if len(pieces) == 1 else b"".join(pieces), size * _count(entries)
    if len(joined) != expected:
        raise BatchError(f"A block is corrupt or short: {len(joined)} bytes, not {expected}.")
    return joined


def _count(entries: list[_Entries]) -> int:
    return sum([stop - start for _, _, start, stop in entries])


def unpack(
    stretches: Sequence[Stretch], empty: Allocator = np.empty, only: Collection[str] | None = None
) -> dict[str, Nest]:
    """Joins unrolls, whose layouts have no `difference`, into the parts of one batch. Keys get the first one's order.

    If `only` names some columns, the other leaves are None.
    """
    groups = [(layout, *_entries(list(group))) for layout, group in groupby(stretches, lambda item: item[0].layout)]
    for (earlier, _, _), (later, _, _) in pairwise(groups):
        if problem := later.difference(earlier):
            raise BatchError(f"Unrolls cannot be joined: {problem}.")
    first = groups[0][0]
    if len(groups) > 1 and any(layout.form != first.form for layout, _, _ in groups):
        runs = [unpack(list(run), only=only) for _, run in groupby(stretches, lambda item: item[0].layout.form)]
        return dict(nest.map_leaves(lambda *pieces: None if pieces[0] is None else np.concatenate(pieces), *runs))
    num_unrolls = sum([_count(steps) for _, steps, _ in groups])
    totals = {
        COLUMNS: sum([layout.length * _count(steps) for layout, steps, _ in groups]),
        FINAL_OBS: sum([_count(finals) for _, _, finals in groups]),
    }
    arrays = {
        leaf.position: empty((totals.get(leaf.part, num_unrolls), *leaf.shape), leaf.dtype)
        for leaf in first.leaves
        if only is None or leaf.name in only
    }
    unfilled = dict(arrays)
    for layout, steps, finals in groups:
        _decode(layout.steps, steps, unfilled)
        if finals:
            _decode(layout.finals, finals, unfilled)
    parts: dict[str, Nest] = nest.unflatten(first.structure, [arrays.get(leaf.position) for leaf in first.leaves])
    return parts


def _decode(record: Record, entries: list[_Entries], unfilled: dict[int, Array]) -> None:
    def claim(position: int, rows: int) -> Array:
        array = unfilled[position]
        unfilled[position] = array[rows:]
        return array[:rows]

    # Each piece costs a NumPy call a leaf, so short ones are joined first.
    long = record.dtype.itemsize * _count(entries) > _LONG_BYTES * len(entries)
    for group in () if not record.small else [[entry] for entry in entries] if long else [entries]:
        records = np.frombuffer(_records(record, group), record.dtype)
        for field, leaf in record.small:
            if leaf.position in unfilled:
                source = records[field]
                claim(leaf.position, len(records) * leaf.rows).reshape(source.shape)[...] = source
    for chunks, leaf in record.large:
        for table, payload, start, stop in entries if leaf.position in unfilled else ():
            assert table.spans is not None
            target = as_bytes(claim(leaf.position, (stop - start) * leaf.rows))
            decode_into(payload, table.spans[start:stop, chunks].reshape(-1, 2), target)


def join(stretches: Sequence[Stretch]) -> Packed:
    """Copies unrolls of one layout together, without decoding them."""
    layout, writer = stretches[0][0].layout, ChunkWriter()

    def joined(record: Record, entries: list[_Entries]) -> Table:
        spans = [writer.copy(payload, table.spans[a:b]) for table, payload, a, b in entries if table.spans is not None]
        return Table(bytes(_records(record, entries)), np.concatenate(spans) if spans else None)

    steps, finals = _entries(stretches)
    offsets = join_offsets([packed.final_offsets[start : stop + 1] for packed, start, stop in stretches])
    return Packed(layout, joined(layout.steps, steps), joined(layout.finals, finals), offsets, writer.payload())


def join_offsets(pieces: Sequence[Array]) -> Array:
    """Running totals that go on from one piece to the next, from zero."""
    sizes = np.concatenate([piece[1:] for piece in pieces]) - np.concatenate([piece[:-1] for piece in pieces])
    return np.concatenate(([0], sizes.cumsum()))
