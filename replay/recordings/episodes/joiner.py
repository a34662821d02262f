"""Regroups interleaved rows into episodes."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from headrace.core import nest
from headrace.core.codec import Packed
from headrace.core.columns import episode_ends
from headrace.core.nest import Array, Nest, Structure
from headrace.replay.recordings.episodes.long_arrays import COMPRESS_ABOVE, LongArray, held
from headrace.replay.recordings.rows import IDS, LIFE, Rows, count, nbytes, signature, take

MOST_OPEN_EPISODES = 1 << 14
_MOST_EPISODE_BYTES = 256 << 20
_MOST_HELD_BYTES = 256 << 20
_MOST_PIECE_BYTES = 8 << 20
_LEAF_OVERHEAD = 256


class Run(NamedTuple):
    """Consecutive steps of one agent's episode."""

    key: tuple[Hashable, ...]
    rows: slice
    ended: bool


def _differ(ours: Nest, theirs: Nest) -> Array | bool:
    """Marks the rows that differ in any bit, so that NaN equals NaN. Leaves of different shapes tell nothing."""
    marks: Array | bool = False
    for a, b in zip(nest.leaves(ours), nest.leaves(theirs), strict=False):
        if a.size and a.shape == b.shape:
            a, b = (np.ascontiguousarray(x, np.result_type(a, b)).reshape(len(x), -1).view(np.uint8) for x in (a, b))
            word = np.uint8 if a.shape[1] % 8 else np.uint64
            marks = marks | (a.view(word) != b.view(word)).any(axis=1)
    return marks


def _breaks(before: Rows, after: Rows) -> Array | bool:
    """Marks where a row of `after` cannot be the step after the same row of `before`."""
    marks = after["t"] != before["t"] + 1 if "t" in after else False
    return marks | _differ(before["new_obs"], after["obs"]) if "new_obs" in before and "obs" in after else marks


def split_runs(rows: Rows, id_names: Sequence[str]) -> tuple[Rows, list[Run]]:
    """The rows, grouped by episode if they are finely interleaved, and the runs that they fall into."""
    ids = [rows[name] for name in id_names if name in rows]
    varying = [column for column in ids if column.strides != (0,)]
    ended = episode_ends(rows, count(rows))
    changes = np.zeros(len(ended) - 1, bool)
    for column in varying:
        changes |= column[1:] != column[:-1]
    # Sorting copies the rows, which costs less than joining many short runs.
    many = np.count_nonzero(changes & ~ended[:-1]) > nbytes(rows) // COMPRESS_ABOVE
    if many and (np.diff(order := np.lexsort(varying[::-1])) < 0).any():
        return split_runs(take(rows, order), id_names)
    changes |= ended[:-1] | _breaks(take(rows, slice(-1)), take(rows, slice(1, None)))
    edges = [0, *(np.flatnonzero(changes) + 1).tolist(), len(ended)]
    keys = list(zip(*[column[edges[:-1]].tolist() for column in ids], strict=True)) or [()] * (len(edges) - 1)
    flags = ended[np.array(edges[1:]) - 1].tolist()
    return rows, [Run(key, slice(*span), end) for key, span, end in zip(keys, pairwise(edges), flags, strict=True)]


class EpisodeRows(NamedTuple):
    rows: Rows
    """Without `new_obs`, which is the next row's `obs`. In a long episode the leaves are `LongArray`s."""
    last_obs: Nest
    """The last row's `new_obs`, as an array of one row. None if the rows came without."""


@dataclass
class _OpenEpisode:
    form: Hashable
    structure: Structure
    """Of the rows, with the keys in their own order."""
    sorted_structure: Structure
    last_row: Rows = field(default_factory=dict)
    pieces: list[list[Array | Packed]] = field(default_factory=list)
    """Each has the leaves in `flatten`'s order."""
    raw_bytes: int = 0
    held_bytes: int = 0


class EpisodeJoiner:
    """Holds each episode until it ends.

    An episode comes out unfinished when the rows with its id stop following one another, or to bound memory.
    """

    def __init__(self, most_episode_bytes: int | None = None) -> None:
        self._most_episode_bytes = most_episode_bytes or _MOST_EPISODE_BYTES
        self._open: dict[Hashable, _OpenEpisode] = {}
        self._held_bytes = 0

    def add(self, rows: Rows) -> Iterator[EpisodeRows]:
        rows, runs = split_runs(rows, (*IDS, LIFE))
        form, kept = signature(rows), dict(rows)
        new_obs = kept.pop("new_obs", None) if "obs" in rows else None
        for key, span, ended in _at_most(runs, max(_MOST_PIECE_BYTES * count(rows) // max(nbytes(kept), 1), 1)):
            piece = EpisodeRows(take(kept, span), nest.take(new_obs, slice(span.stop - 1, span.stop)))
            episode = self._open.get(key)
            if episode and (episode.form != form or np.any(_breaks(episode.last_row, take(piece.rows, slice(1))))):
                yield self._release(key)
            if ended:
                yield self._release(key, piece) if key in self._open else piece
            elif self._hold(key, piece, form).raw_bytes > self._most_episode_bytes:
                yield self._release(key)
            while self._held_bytes > _MOST_HELD_BYTES or len(self._open) > MOST_OPEN_EPISODES:
                yield self._release(next(iter(self._open)))

    def remaining(self) -> Iterator[EpisodeRows]:
        while self._open:
            yield self._release(next(iter(self._open)))

    def _hold(self, key: Hashable, piece: EpisodeRows, form: Hashable) -> _OpenEpisode:
        """Keeps copies, since a view would keep all the rows that came with it."""
        leaves, structure = nest.flatten(piece.rows)
        if (episode := self._open.get(key)) is None:
            episode = self._open[key] = _OpenEpisode(form, nest.flatten(piece.rows, sorted_levels=0)[1], structure)
        last = {"t": piece.rows.get("t"), "new_obs": piece.last_obs}
        episode.last_row = {name: nest.take(value, [-1]) for name, value in last.items() if value is not None}
        episode.pieces.append(copies := list(map(held, leaves)))
        size = sum([copy.nbytes + _LEAF_OVERHEAD for copy in copies])
        episode.raw_bytes += sum([leaf.nbytes for leaf in leaves])
        episode.held_bytes += size
        self._held_bytes += size
        return episode

    def _release(self, key: Hashable, end: EpisodeRows | None = None) -> EpisodeRows:
        episode = self._open.pop(key)
        self._held_bytes -= episode.held_bytes
        short = episode.raw_bytes <= COMPRESS_ABOVE
        if end:
            episode.pieces.append([leaf if short else held(leaf) for leaf in nest.leaves(end.rows)])
        # Emptied, so that only the result refers to the pieces.
        by_leaf, episode.pieces = zip(*episode.pieces, strict=True), []
        leaves = [np.concatenate(pieces) if short else LongArray(*pieces) for pieces in by_leaf]
        rows = nest.in_order(nest.unflatten(episode.sorted_structure, leaves), episode.structure)
        return EpisodeRows(rows, end.last_obs if end else episode.last_row.get("new_obs"))


def _at_most(runs: list[Run], rows: int) -> Iterator[Run]:
    """The runs, with those of more rows cut up."""
    for key, span, ended in runs:
        for start in range(span.start, span.stop, rows):
            yield Run(key, slice(start, min(start + rows, span.stop)), ended and start + rows >= span.stop)
