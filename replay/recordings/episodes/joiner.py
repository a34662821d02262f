"""Finds the episodes in interleaved rows, for writers and readers alike, and joins them for `write_episodes`."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from headrace.core import nest
from headrace.core.batch.columns import episode_ends
from headrace.core.nest import Array, Nest
from headrace.replay.recordings.rows import IDS, LIFE, Rows, as_arrays, concatenate, count, nbytes, rows_within, take
from headrace.replay.recordings.successors import Successors

MOST_OPEN_EPISODES = 1 << 14
_MOST_PIECE_BYTES = 4 << 20
"""msgpack and pyarrow copy a piece several times. Larger pieces take more memory, and are slower to write."""
_MOST_KEPT_BYTES = 256 << 20
_ARRAY_OVERHEAD = 256
_SHORT_SPAN_BYTES = 1 << 16


class EpisodeSpan(NamedTuple):
    """Consecutive steps of one agent's episode."""

    key: tuple[Hashable, ...]
    rows: slice
    ended: bool


def _differ(ours: Nest, theirs: Nest) -> Array | bool:
    """Marks the rows that differ in any bit, so that NaN equals NaN. Leaves whose shapes differ are passed over."""
    marks: Array | bool = False
    for a, b in zip(nest.leaves(ours), nest.leaves(theirs), strict=False):
        if a.nbytes and a.shape == b.shape:
            marks = marks | _rows_differ(a, b)
    return marks


def _rows_differ(ours: Array | Successors, theirs: Array) -> Array:
    if isinstance(ours, Successors):
        # Within a chunk the successors are the next rows of `obs` themselves, so only each chunk's last can differ.
        lasts = np.cumsum([len(chunk) for chunk in ours.chunks]) - 1
        found = np.zeros(len(ours), bool)
        found[lasts] = _rows_differ(np.stack([chunk[-1] for chunk in ours.chunks]), theirs[lasts])
        return found
    dtype = np.result_type(ours, theirs)
    a, b = (np.ascontiguousarray(x, dtype).reshape(len(x), -1).view(np.uint8) for x in (ours, theirs))
    word = np.uint8 if a.shape[1] % 8 else np.uint64
    marks: Array = (a.view(word) != b.view(word)).any(axis=1)
    return marks


def _breaks(before: Rows, after: Rows) -> Array | bool:
    """Marks where a row of `after` cannot be the step after the same row of `before`."""
    marks = after["t"] != before["t"] + 1 if "t" in after else False
    if "new_obs" in before and "obs" in after:
        return marks | _differ(before["new_obs"], after["obs"])
    return marks


def episode_spans(rows: Rows, id_names: Sequence[str]) -> list[EpisodeSpan]:
    """Cuts the rows after each episode's end, where an id changes, and where a row is not the next step."""
    ids = [rows[name] for name in id_names if name in rows]
    ended = episode_ends(rows, count(rows))
    cuts = _id_changes(ids, len(ended)) | ended[:-1] | _breaks(take(rows, slice(-1)), take(rows, slice(1, None)))
    edges = [0, *(np.flatnonzero(cuts) + 1).tolist(), len(ended)]
    starts = edges[:-1]
    keys = list(zip(*[column[starts].tolist() for column in ids], strict=True)) if ids else [()] * len(starts)
    flags = ended[np.array(edges[1:]) - 1].tolist()
    return [EpisodeSpan(key, slice(*span), end) for key, span, end in zip(keys, pairwise(edges), flags, strict=True)]


def split_by_episode(rows: Rows, id_names: Sequence[str]) -> tuple[Rows, list[EpisodeSpan]]:
    """The rows, grouped by episode if they are finely interleaved, and their `episode_spans`."""
    ids = [rows[name] for name in id_names if name in rows and not _is_broadcast(rows[name])]
    ended = episode_ends(rows, count(rows))
    interruptions = np.count_nonzero(_id_changes(ids, len(ended)) & ~ended[:-1])
    # Sorting copies the rows, which costs less than joining many short spans.
    if interruptions > nbytes(rows) // _SHORT_SPAN_BYTES:
        order = np.lexsort(ids[::-1])
        if (np.diff(order) < 0).any():
            rows = take(rows, order)
    return rows, episode_spans(rows, id_names)


def _is_broadcast(column: Array) -> bool:
    return column.strides == (0,)


def _id_changes(ids: Sequence[Array], num_rows: int) -> Array:
    """Marks each row but the last, if the next row has other ids."""
    changes = np.zeros(num_rows - 1, bool)
    for column in ids:
        if not _is_broadcast(column):
            changes |= column[1:] != column[:-1]
    return changes


@dataclass
class _OpenEpisode:
    last_row: Rows = field(default_factory=dict)
    """Its `t` and `new_obs`, which the next step must follow."""
    parts: list[Rows] = field(default_factory=list)
    """Without `new_obs`, which is the next row's `obs`."""
    nbytes: int = 0


class EpisodeJoiner:
    """Keeps each episode until it ends. The rows must all have the same `signature`.

    An episode comes out in pieces if it is long, if too much is kept, or where its rows stop following one another.
    Each has no `new_obs`, and one more `obs` than steps.
    """

    def __init__(self) -> None:
        self._open: dict[Hashable, _OpenEpisode] = {}
        self._nbytes = 0

    def add(self, rows: Rows) -> Iterator[Rows]:
        rows, spans = split_by_episode(rows, (*IDS, LIFE))
        steps = {name: value for name, value in rows.items() if name != "new_obs"}
        ends: Rows = {name: rows[name] for name in ("t", "new_obs") if name in rows}
        for key, span, ended in _cut(spans, rows_within(_MOST_PIECE_BYTES // 4, steps)):
            part = take(steps, span)
            if key in self._open and np.any(_breaks(self._open[key].last_row, take(part, slice(1)))):
                yield self._release(key)
            episode = self._open.setdefault(key, _OpenEpisode())
            episode.last_row = nest.copy(as_arrays(take(ends, slice(span.stop - 1, span.stop))))
            if ended:
                episode.parts.append(part)
            else:
                self._keep(episode, part)
            if ended or episode.nbytes >= _MOST_PIECE_BYTES:
                yield self._release(key)
            while self._nbytes > _MOST_KEPT_BYTES or len(self._open) > MOST_OPEN_EPISODES:
                yield self._release(next(iter(self._open)))

    def remaining(self) -> Iterator[Rows]:
        while self._open:
            yield self._release(next(iter(self._open)))

    def _keep(self, episode: _OpenEpisode, part: Rows) -> None:
        episode.parts.append(nest.copy(part))  # A view would keep all the rows that came with it.
        size = sum([leaf.nbytes + _ARRAY_OVERHEAD for leaf in nest.leaves(part)])
        episode.nbytes += size
        self._nbytes += size

    def _release(self, key: Hashable) -> Rows:
        episode = self._open.pop(key)
        self._nbytes -= episode.nbytes
        observations = [part.pop("obs") for part in episode.parts]
        obs = nest.map_leaves(lambda *leaves: np.concatenate(leaves), *observations, episode.last_row["new_obs"])
        return concatenate(episode.parts) | {"obs": obs}


def _cut(spans: list[EpisodeSpan], most_rows: int) -> Iterator[EpisodeSpan]:
    for key, span, ended in spans:
        for start in range(span.start, span.stop, most_rows):
            stop = min(start + most_rows, span.stop)
            yield EpisodeSpan(key, slice(start, stop), ended and stop == span.stop)
