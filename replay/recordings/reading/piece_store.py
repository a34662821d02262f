"""Keeps the pieces of unfinished episodes: compressed, and past a few megabytes in a temporary file."""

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
from headrace.replay.recordings.reading.chains import Piece
from headrace.replay.recordings.rows import Rows, concatenate, count

_FIELDS = ", ".join(Piece._fields)
_SCHEMA = f"""
    pragma journal_mode = off;
    pragma cache_size = -32768;
    create table pieces (number integer primary key, key text, {", ".join(Piece._fields[1:])}, form, data);
    create index by_key on pieces (key);
    begin;
"""


class _Form(NamedTuple):
    structure: Structure
    leaves: tuple[tuple[DType, tuple[int, ...]], ...]


class Records:
    """Rows, each with the bytes of all its leaves side by side, so that a piece of any length is one slice."""

    def __init__(self, rows: Rows) -> None:
        self._leaves, structure = nest.flatten(rows, sorted_levels=0)
        self._count = count(rows)
        self.form = _Form(structure, tuple((leaf.dtype, leaf.shape[1:]) for leaf in self._leaves))
        self.row_bytes = sum(dtype.itemsize * math.prod(shape) for dtype, shape in self.form.leaves)

    @cached_property
    def table(self) -> Array:
        return np.concatenate([_as_bytes(np.ascontiguousarray(leaf), self._count) for leaf in self._leaves], axis=1)


def _as_bytes(leaf: Array, rows: int) -> Array:
    return leaf.reshape(-1).view(np.uint8).reshape(rows, leaf.nbytes // rows)


class PieceStore:
    """A database without a name, which SQLite writes to disk only once its cache is full, and deletes by itself."""

    def __init__(self) -> None:
        # A generator may be begun in one thread and go on in another.
        self._database = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        self._database.executescript(_SCHEMA)
        self._forms: dict[_Form, int] = {}
        self.nbytes = 0

    def put(self, key: str, piece: Piece, records: Records, rows: slice) -> None:
        """The piece gets a number of the store's own."""
        form, data = self._forms.setdefault(records.form, len(self._forms)), lz4.block.compress(records.table[rows])
        self._database.execute(
            "insert into pieces values (null, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", (key, *piece[1:], form, data)
        )
        self.nbytes += len(data)

    def newest_first(self, key: str) -> Iterator[Piece]:
        query = f"select {_FIELDS} from pieces where key = ? order by number desc"
        with closing(self._database.execute(query, (key,))) as found:
            yield from map(Piece._make, found)

    def oldest_key(self) -> str | None:
        found = self._database.execute("select key from pieces order by number limit 1").fetchone()
        return str(found[0]) if found else None

    def take(self, pieces: Sequence[Piece]) -> Rows:
        """Their rows, joined. The store forgets them."""
        forms, parts = list(self._forms), []
        for form, stored in groupby(map(self._pop, pieces), lambda found: found[0]):
            table = bytearray()
            for _, data in stored:
                table += lz4.block.decompress(data)
            parts.append(_rows(forms[form], table))
        return concatenate(parts)

    def _pop(self, piece: Piece) -> tuple[int, bytes]:
        form, data = self._database.execute("select form, data from pieces where number = ?", piece[:1]).fetchone()
        self._database.execute("delete from pieces where number = ?", piece[:1])
        self.nbytes -= len(data)
        return form, data

    def close(self) -> None:
        self._database.close()


def _rows(form: _Form, data: bytearray) -> Rows:
    widths = [dtype.itemsize * math.prod(shape) for dtype, shape in form.leaves]
    table, leaves, start = np.frombuffer(data, np.uint8).reshape(-1, sum(widths)), [], 0
    for (dtype, shape), width in zip(form.leaves, widths, strict=True):
        leaves.append(leaf := np.empty((len(table), *shape), dtype))
        _as_bytes(leaf, len(table))[...] = table[:, start : start + width]
        start += width
    rows: Rows = nest.unflatten(form.structure, leaves)
    return rows
