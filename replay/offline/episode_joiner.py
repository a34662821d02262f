"""Regroups interleaved rows into episodes."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from headrace.core import nest
from headrace.core.batch import SampleBatch
from headrace.core.columns import episode_ends
from headrace.core.nest import Array, Nest
from headrace.replay.offline.rows import IDS, Rows, concatenate, count, nbytes, signature, take

MOST_OPEN_EPISODES = 1 << 14
_MOST_EPISODE_BYTES = 256 << 20
_MOST_HELD_BYTES = 256 << 20
_PIECE_OVERHEAD = 2048
_COMPRESS_ABOVE = 1 << 16


class Run(NamedTuple):
    """Consecutive steps of one agent's episode."""

    key: Hashable
    rows: slice
    ended: bool


def _differ(ours: Nest, theirs: Nest) -> Array | bool:
    """Marks the rows that differ in any bit, so that NaN equals NaN."""
    marks: Array | bool = False
    for a, b in zip(nest.leaves(ours), nest.leaves(theirs), strict=True):
        if a.size:
            a, b = (np.ascontiguousarray(x, np.result_type(a, b)).reshape(len(x), -1).view(np.uint8) for x in (a, b))
            word = np.uint8 if a.shape[1] % 8 else np.uint64
            marks = marks | (a.view(word) != b.view(word)).any(axis=1)
    return marks


def _breaks(before: Rows, after: Rows) -> Array | bool:
    """Marks where a row of `after` cannot be the step after the same row of `before`."""
    marks = after["t"] != before["t"] + 1 if "t" in after else False
    return marks | _differ(before["new_obs"], after["obs"]) if "new_obs" in before and "obs" in after else marks


def split_runs(rows: Rows) -> tuple[Rows, list[Run]]:
    """The rows, grouped by episode if they are finely interleaved, and the runs that they fall into."""
    ids = [rows[name] for name in IDS if name in rows]
    varying = [column for column in ids if column.strides != (0,)]
    ended = episode_ends(rows, count(rows))
    changes = np.zeros(len(ended) - 1, bool)
    for column in varying:
        changes |= column[1:] != column[:-1]
    # Sorting copies the rows, which costs less than joining many short runs.
    many = np.count_nonzero(changes & ~ended[:-1]) > nbytes(rows) // _COMPRESS_ABOVE
    if many and (np.diff(order := np.lexsort(varying[::-1])) < 0).any():
        return split_runs(take(rows, order))
    changes |= ended[:-1] | _breaks(take(rows, slice(-1)), take(rows, slice(1, None)))
    edges = [0, *(np.flatnonzero(changes) + 1).tolist(), len(ended)]
    keys = list(zip(*[column[edges[:-1]].tolist() for column in ids], strict=True)) or [()] * (len(edges) - 1)
    flags = ended[np.array(edges[1:]) - 1].tolist()
    return rows, [Run(key, slice(*span), end) for key, span, end in zip(keys, pairwise(edges), flags, strict=True)]


class EpisodeRows(NamedTuple):
    rows: Rows
    """Without `new_obs`, which is the next row's `obs`."""
    last_obs: Nest
    """The last row's `new_obs`, as an array of one row. None if the rows came without."""

    def with_new_obs(self) -> Rows:
        if self.last_obs is None:
            return self.rows
        return self.rows | {"new_obs": nest.concatenate([nest.take(self.rows["obs"], slice(1, None)), self.last_obs])}


@dataclass
class _OpenEpisode:
    form: Hashable
    last_row: Rows = field(default_factory=dict)
    pieces: list[Rows | SampleBatch] = field(default_factory=list)
    raw_bytes: int = 0
    held_bytes: int = 0


class EpisodeJoiner:
    """Holds each episode until it ends.

    An episode comes out unfinished when the rows with its id stop following one another, or to bound memory.
    """

    def __init__(self) -> None:
        self._open: dict[Hashable, _OpenEpisode] = {}
        self._held_bytes = 0

    def add(self, rows: Rows) -> Iterator[EpisodeRows]:
        rows, runs = split_runs(rows)
        form, kept = signature(rows), dict(rows)
        new_obs = kept.pop("new_obs", None) if "obs" in rows else None
        for key, span, ended in runs:
            piece = EpisodeRows(take(kept, span), nest.take(new_obs, slice(span.stop - 1, span.stop)))
            held = self._open.get(key)
            if held and (held.form != form or np.any(_breaks(held.last_row, take(piece.rows, slice(1))))):
                yield self._release(key)
            if ended:
                yield self._release(key, piece) if key in self._open else piece
            elif self._hold(key, piece, form).raw_bytes > _MOST_EPISODE_BYTES:
                yield self._release(key)
            while self._held_bytes > _MOST_HELD_BYTES or len(self._open) > MOST_OPEN_EPISODES:
                yield self._release(next(iter(self._open)))

    def remaining(self) -> Iterator[EpisodeRows]:
        while self._open:
            yield self._release(next(iter(self._open)))

    def _hold(self, key: Hashable, piece: EpisodeRows, form: Hashable) -> _OpenEpisode:
        """Keeps copies, since a view would keep all the rows that came with it."""
        held, size = self._open.setdefault(key, _OpenEpisode(form)), nbytes(piece.rows)
        last = {"t": piece.rows.get("t"), "new_obs": piece.last_obs}
        held.last_row = {name: nest.take(value, [-1]) for name, value in last.items() if value is not None}
        held.raw_bytes += size
        if size > _COMPRESS_ABOVE:
            held.pieces.append(packed := SampleBatch(piece.rows).compress())
            size = packed.nbytes
        else:
            held.pieces.append(take(piece.rows, np.arange(count(piece.rows))))
        held.held_bytes += size + _PIECE_OVERHEAD
        self._held_bytes += size + _PIECE_OVERHEAD
        return held

    def _release(self, key: Hashable, end: EpisodeRows | None = None) -> EpisodeRows:
        held = self._open.pop(key)
        self._held_bytes -= held.held_bytes
        pieces = list(map(dict, held.pieces))
        if end is None:
            return EpisodeRows(concatenate(pieces), held.last_row.get("new_obs"))
        return EpisodeRows(concatenate([*pieces, end.rows]), end.last_obs)
