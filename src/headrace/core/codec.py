"""Packs arrays into unrolls that can be sent, kept and drawn one by one, and decodes any list of them into place."""

from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import accumulate, groupby, pairwise, repeat
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np

from headrace.core import nest
from headrace.core.chunks import Block, FrameTable, as_bytes, compression_pays, decode_into, encode_chunk
from headrace.core.errors import BatchError
from headrace.core.layout import COLUMNS, FINAL_OBS, Layout, Record, layout_of
from headrace.core.nest import Array, Nest

T = TypeVar("T", bound=tuple[Any, ...])
Allocator = Callable[[tuple[int, ...], np.dtype[Any]], Array]


class Packed(NamedTuple):
    """The arrays of one unroll."""

    layout: Layout
    record: bytes
    blocks: Sequence[Block]
    num_finals: int
    final_records: bytes
    final_blocks: Sequence[Sequence[Block]]


def from_fields(cls: type[T], *fields: Iterable[Any]) -> list[T]:
    """Named tuples from one iterable a field, without a Python call for each: a fragment may have hundreds."""
    return list(map(tuple.__new__, repeat(cls), zip(*fields, strict=False)))


def layout_for(parts: dict[str, Nest], length: int) -> tuple[list[Array], Layout]:
    """A batch's arrays, and their layout in unrolls of `length` rows."""
    arrays, structure = nest.flatten(parts)
    return arrays, layout_of(length, structure, tuple([(array.dtype, array.shape[1:]) for array in arrays]))


def pack(parts: dict[str, Nest], length: int, finals: Sequence[int], compress: bool = True) -> list[Packed]:
    """Cuts a batch's parts into unrolls of `length` rows, where unroll i ends `finals[i]` episodes."""
    arrays, layout = layout_for(parts, length)
    frames = FrameTable()
    records, blocks = _encode(layout.steps, arrays, len(finals), compress, frames)
    final_records, final_blocks = _encode(layout.finals, arrays, sum(finals), compress, frames)
    size, final_size = layout.steps.dtype.itemsize, layout.finals.dtype.itemsize
    spans = list(pairwise(accumulate(finals, initial=0)))
    return from_fields(
        Packed,
        repeat(layout),
        [records[index * size : (index + 1) * size] for index in range(len(finals))],
        blocks or repeat(()),
        finals,
        [final_records[start * final_size : stop * final_size] for start, stop in spans],
        [final_blocks[start:stop] for start, stop in spans] if final_blocks else repeat(()),
    )


def _encode(
    record: Record, arrays: list[Array], count: int, compress: bool, frames: FrameTable
) -> tuple[bytes, list[tuple[Block, ...]]]:
    if count == 0:
        return b"", []
    if count == 1:
        small = b"".join([arrays[leaf.position].tobytes() for _, leaf in record.small])
    else:
        rows = np.empty(count, record.dtype)
        for field, leaf in record.small:
            rows[field] = arrays[leaf.position].reshape(count, leaf.rows, *leaf.shape)
        small = rows.data.tobytes() if record.small else b""
    by_leaf: list[list[Block]] = []
    for leaf in record.large:
        raw = as_bytes(arrays[leaf.position])
        pays = compress and compression_pays(raw)
        if compress and leaf.frame_bytes:
            by_leaf.append([frames.encode(piece, leaf.frame_bytes, pays) for piece in raw.reshape(count, -1)])
        else:
            by_leaf.append([(encode_chunk(piece, pays),) for piece in raw.reshape(count, -1)])
    return small, list(zip(*by_leaf, strict=True))


def unpack(
    unrolls: Sequence[Packed], empty: Allocator = np.empty, only: Collection[str] | None = None
) -> dict[str, Nest]:
    """Joins unrolls, whose layouts may differ in length alone, into the parts of one batch.

    If `only` names some columns, the other leaves are None.
    """
    runs = [(layout, list(run)) for layout, run in groupby(unrolls, itemgetter(0))]
    for (earlier, _), (later, _) in pairwise(runs):
        if problem := later.difference(earlier):
            raise BatchError(f"Unrolls cannot be joined: {problem}.")
    first = runs[0][0]
    totals = {
        COLUMNS: sum([layout.length * len(run) for layout, run in runs]),
        FINAL_OBS: sum([unroll.num_finals for unroll in unrolls]),
    }
    arrays = [
        empty((totals.get(leaf.part, len(unrolls)), *leaf.shape), leaf.dtype)
        if only is None or leaf.name in only
        else None
        for leaf in first.leaves
    ]
    filled = [0] * len(arrays)
    for layout, run in runs:
        _decode(layout.steps, [u.record for u in run], [u.blocks for u in run], len(run), arrays, filled)
        if count := sum([unroll.num_finals for unroll in run]):
            blocks = [row for unroll in run for row in unroll.final_blocks]
            _decode(layout.finals, [unroll.final_records for unroll in run], blocks, count, arrays, filled)
    parts: dict[str, Nest] = nest.unflatten(first.structure, arrays)
    return parts


def _decode(
    record: Record,
    small: list[bytes],
    blocks: Sequence[Sequence[Block]],
    count: int,
    arrays: list[Any],
    filled: list[int],
) -> None:
    def claim(position: int, rows: int) -> Any:
        filled[position] += rows
        return arrays[position][filled[position] - rows : filled[position]]

    joined = b"".join(small)
    if len(joined) != count * record.dtype.itemsize:
        raise BatchError(f"A block is corrupt or short: {len(joined)} bytes, not {count * record.dtype.itemsize}.")
    if record.small:
        records = np.frombuffer(joined, record.dtype)
        for field, leaf in record.small:
            if arrays[leaf.position] is not None:
                source = records[field]
                claim(leaf.position, count * leaf.rows).reshape(source.shape)[...] = source
    if record.large and (len(blocks) != count or any(len(row) != len(record.large) for row in blocks)):
        raise BatchError("An unroll is corrupt: one of its blocks is missing.")
    for index, leaf in enumerate(record.large):
        if arrays[leaf.position] is None:
            continue
        targets = as_bytes(claim(leaf.position, count * leaf.rows)).reshape(count, -1)
        for row, target in zip(blocks, targets, strict=True):
            decode_into(row[index], target)


def packed_bytes(unrolls: Iterable[Packed]) -> int:
    """The bytes that these unrolls take, counting a shared frame once."""
    total, chunks = 0, {}
    for unroll in unrolls:
        total += len(unroll.record) + len(unroll.final_records)
        if unroll.blocks or unroll.final_blocks:
            for row in (unroll.blocks, *unroll.final_blocks):
                chunks.update({id(chunk): len(chunk) for block in row for chunk in block})
    return total + sum(chunks.values())


def raw_bytes(unrolls: Iterable[Packed]) -> int:
    return sum([u.layout.steps.raw_bytes + u.num_finals * u.layout.finals.raw_bytes for u in unrolls])
