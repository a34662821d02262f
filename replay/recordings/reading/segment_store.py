"""Keeps the segments of unfinished episodes: compressed, and past a few megabytes in a temporary file."""

import math
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import lz4.block
import numpy as np

from headrace.core import nest
from headrace.core.nest import Array, DType, Structure
from headrace.replay.recordings.reading.chains import Segment
from headrace.replay.recordings.rows import Rows, concatenate, count

_FIELDS = ", ".join(Segment._fields)
_SCHEMA = f"""
    pragma journal_mode = off;
    pragma cache_size = -32768;
    create table segments (number integer primary key, key text, {", ".join(Segment._fields[1:])}, record_type, data);
    create index by_key on segments (key);
    begin;
"""


class _RecordType(NamedTuple):
    """What it takes to turn the bytes of `Records` into rows again."""

    structure: Structure
    leaves: tuple[tuple[DType, tuple[int, ...]], ...]


class Records:
    """Rows, each with the bytes of all its leaves side by side, so that a segment of any length is one slice."""

    def __init__(self, rows: Rows) -> None:
        self._leaves, structure = nest.flatten(rows, sorted_levels=0)
        self._count = count(rows)
        self.record_type = _RecordType(structure, tuple((leaf.dtype, leaf.shape[1:]) for leaf in self._leaves))
        self.row_bytes = sum(dtype.itemsize * math.prod(shape) for dtype, shape in self.record_type.leaves)

    @cached_property
    def table(self) -> Array:
        return np.concatenate([_as_bytes(np.ascontiguousarray(leaf), self._count) for leaf in self._leaves], axis=1)


def _as_bytes(leaf: Array, rows: int) -> Array:
    return leaf.reshape(-1).view(np.uint8).reshape(rows, leaf.nbytes // rows)


class SegmentStore:
    """A database without a name, which SQLite writes to disk only once its cache is full, and deletes by itself."""

    def __init__(self) -> None:
        # A generator may be begun in one thread and go on in another.
        self._database = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        self._database.executescript(_SCHEMA)
        self._record_types: dict[_RecordType, int] = {}
        self.nbytes = 0

    def put(self, key: str, segment: Segment, records: Records, rows: slice) -> None:
        """The segment gets a number of the store's own."""
        record_type = self._record_types.setdefault(records.record_type, len(self._record_types))
        data = lz4.block.compress(records.table[rows])
        self._database.execute(
            "insert into segments values (null, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", (key, *segment[1:], record_type, data)
        )
        self.nbytes += len(data)

    def newest_first(self, key: str) -> Iterator[Segment]:
        query = f"select {_FIELDS} from segments where key = ? order by number desc"
        with closing(self._database.execute(query, (key,))) as found:
            yield from map(Segment._make, found)

    def oldest_key(self) -> str | None:
        found = self._database.execute("select key from segments order by number limit 1").fetchone()
        return str(found[0]) if found else None

    def take(self, segments: Sequence[Segment]) -> Rows:
        """Their rows, joined. The store forgets them."""
        record_types = list(self._record_types)
        parts = []
        for record_type, stored in groupby(map(self._pop, segments), lambda found: found[0]):
            table = bytearray()
            for _, data in stored:
                table += lz4.block.decompress(data)
            parts.append(_rows(record_types[record_type], table))
        return concatenate(parts)

    def _pop(self, segment: Segment) -> tuple[int, bytes]:
        record_type, data = self._database.execute(
            "select record_type, data from segments where number = ?", [segment.number]
        ).fetchone()
        self._database.execute("delete from segments where number = ?", [segment.number])
        self.nbytes -= len(data)
        return record_type, data

    def close(self) -> None:
        self._database.close()


def _rows(record_type: _RecordType, data: bytearray) -> Rows:
    widths = [dtype.itemsize * math.prod(shape) for dtype, shape in record_type.leaves]
    table = np.frombuffer(data, np.uint8).reshape(-1, sum(widths))
    leaves = []
    start = 0
    for (dtype, shape), width in zip(record_type.leaves, widths, strict=True):
        leaf = np.empty((len(table), *shape), dtype)
        leaves.append(leaf)
        _as_bytes(leaf, len(table))[...] = table[:, start : start + width]
        start += width
    rows: Rows = nest.unflatten(record_type.structure, leaves)
    return rows
