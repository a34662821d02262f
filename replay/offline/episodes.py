"""Regroups interleaved rows into episodes."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from headrace.core import nest
from headrace.core.batch import SampleBatch
from headrace.core.nest import Array, Nest
from headrace.replay.offline.rows import Rows, concatenate, count, ends, nbytes, signature, take

IDS = ("eps_id", "agent_id", "module_id")

MOST_OPEN_EPISODES = 1 << 14
_MOST_EPISODE_BYTES = 512 << 20
_MOST_HELD_BYTES = 256 << 20
_PIECE_OVERHEAD = 2048
_COMPRESS_ABOVE = 1 << 16


class Run(NamedTuple):
    """Consecutive steps of one agent's episode."""

    key: Hashable
    rows: slice
    ended: bool


def _differ(ours: Nest, theirs: Nest) -> Any:
    """Marks the rows that differ in any bit, so that NaN equals NaN."""
    marks: Any = False
    for a, b in zip(nest.leaves(ours), nest.leaves(theirs), strict=True):
        if a.size:
            a, b = (np.ascontiguousarray(x, np.result_type(a, b)).reshape(len(x), -1).view(np.uint8) for x in (a, b))
            word = np.uint8 if a.shape[1] % 8 else np.uint64
            marks = marks | (a.view(word) != b.view(word)).any(axis=1)
    return marks


def _breaks(before: Rows, after: Rows) -> Any:
    """Marks where a row of `after` cannot be the step after the same row of `before`."""
    marks = after["t"] != before["t"] + 1 if "t" in after else False
    return marks | _differ(before["new_obs"], after["obs"]) if "new_obs" in before and "obs" in after else marks


def split_runs(rows: Rows) -> tuple[Rows, list[Run]]:
    """The rows, reordered if episodes alternate row by row, and the runs that they fall into."""
    size, ids = count(rows), [rows[name] for name in IDS if name in rows]
    changes = np.zeros(size - 1, bool)
    for column in ids:
        changes |= column[1:] != column[:-1]
    ended = ends(rows)
    if np.count_nonzero(changes & ~ended[:-1]) > size // 2 and (np.diff(order := _by_episode(ids)) < 0).any():
        return split_runs(take(rows, order))
    changes |= ended[:-1] | _breaks(take(rows, slice(-1)), take(rows, slice(1, None)))
    edges = [0, *(np.flatnonzero(changes) + 1).tolist(), size]
    keys = list(zip(*[column[edges[:-1]].tolist() for column in ids], strict=True)) or [()] * (len(edges) - 1)
    flags = ended[np.array(edges[1:]) - 1].tolist()
    return rows, [Run(key, slice(*span), end) for key, span, end in zip(keys, pairwise(edges), flags, strict=True)]


def _by_episode(ids: list[Array]) -> Array:
    return np.lexsort(ids[::-1])


@dataclass
class _Open:
    last_row: Rows
    form: Hashable
    pieces: list[Rows | SampleBatch] = field(default_factory=list)
    raw_bytes: int = 0
    held_bytes: int = 0


class EpisodeJoiner:
    """Holds each episode until it ends.

    An episode comes out unfinished when the rows with its id stop following one another, or to bound memory.
    """

    def __init__(self) -> None:
        self._open: dict[Hashable, _Open] = {}
        self._held_bytes = 0

    def add(self, rows: Rows) -> Iterator[Rows]:
        rows, runs = split_runs(rows)
        form = signature(rows)
        for key, span, ended in runs:
            piece, held = take(rows, span), self._open.get(key)
            if held and (held.form != form or np.any(_breaks(held.last_row, take(piece, slice(1))))):
                yield self._release(key)
            if ended:
                yield self._release(key, piece) if key in self._open else piece
            elif self._hold(key, piece, form).raw_bytes > _MOST_EPISODE_BYTES:
                yield self._release(key)
            while self._held_bytes > _MOST_HELD_BYTES or len(self._open) > MOST_OPEN_EPISODES:
                yield self._release(next(iter(self._open)))

    def remaining(self) -> Iterator[Rows]:
        while self._open:
            yield self._release(next(iter(self._open)))

    def _hold(self, key: Hashable, piece: Rows, form: Hashable) -> _Open:
        held, size = self._open.setdefault(key, _Open({}, form)), nbytes(piece)
        # A view would keep all the rows that came with it.
        held.last_row = {name: nest.take(piece[name], [-1]) for name in ("t", "new_obs") if name in piece}
        held.raw_bytes += size
        if size > _COMPRESS_ABOVE:
            held.pieces.append(packed := SampleBatch(piece).compress())
            size = packed.nbytes
        else:
            held.pieces.append(take(piece, np.arange(count(piece))))
        held.held_bytes += size + _PIECE_OVERHEAD
        self._held_bytes += size + _PIECE_OVERHEAD
        return held

    def _release(self, key: Hashable, *last_piece: Rows) -> Rows:
        held = self._open.pop(key)
        self._held_bytes -= held.held_bytes
        return concatenate([*map(dict, held.pieces), *last_piece])
