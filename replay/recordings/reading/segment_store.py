"""Keeps the segments of unfinished episodes: compressed, and past a few megabytes in a temporary file."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import cached_property
from itertools import groupby

import lz4.block
import numpy as np

from headrace.core import nest
from headrace.core.nest import Array, RowSpec
from headrace.replay.recordings.reading.chains import Segment
from headrace.replay.recordings.rows import Rows, concatenate, count

_FIELDS = ", ".join(Segment._fields)
_SCHEMA = f"""
    pragma journal_mode = off;
    pragma cache_size = -32768;
    create table segments (number integer primary key, key text, {", ".join(Segment._fields[1:])}, spec, data);
    create index by_key on segments (key);
    begin;
"""


class Records:
    """Rows, each with the bytes of all its leaves side by side, so that a segment of any length is one slice."""

    def __init__(self, rows: Rows) -> None:
        self._leaves, structure = nest.flatten(rows, sorted_levels=0)
        self._count = count(rows)
        self.spec = RowSpec.of(self._leaves, structure)
        self.row_bytes = self.spec.row_bytes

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
        self._specs: dict[RowSpec, int] = {}
        self.nbytes = 0

    def put(self, key: str, segment: Segment, records: Records, rows: slice) -> None:
        """Stores these rows of `records`. The store numbers the segment itself, and ignores `segment.number`."""
        spec = self._specs.setdefault(records.spec, len(self._specs))
        data = lz4.block.compress(records.table[rows])
        self._database.execute(
            "insert into segments values (null, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", (key, *segment[1:], spec, data)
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
        specs = list(self._specs)
        parts = []
        for spec, stored in groupby(map(self._pop, segments), lambda found: found[0]):
            table = bytearray()
            for _, data in stored:
                table += lz4.block.decompress(data)
            parts.append(_rows(specs[spec], table))
        return concatenate(parts)

    def _pop(self, segment: Segment) -> tuple[int, bytes]:
        spec, data = self._database.execute(
            "select spec, data from segments where number = ?", [segment.number]
        ).fetchone()
        self._database.execute("delete from segments where number = ?", [segment.number])
        self.nbytes -= len(data)
        return spec, data

    def close(self) -> None:
        self._database.close()


def _rows(spec: RowSpec, data: bytearray) -> Rows:
    table = np.frombuffer(data, np.uint8).reshape(-1, spec.row_bytes)
    leaves = spec.zeros(len(table))
    start = 0
    for leaf in leaves:
        target = _as_bytes(leaf, len(table))
        stop = start + target.shape[1]
        target[...] = table[:, start:stop]
        start = stop
    rows: Rows = nest.unflatten(spec.structure, leaves)
    return rows
