"""Adds up the episodes of a worker that does not tell them itself."""

from bisect import bisect_right
from collections.abc import Hashable, Mapping, Sequence
from itertools import pairwise

import numpy as np

from headrace.core.batch.columns import END_FLAGS
from headrace.core.batch.episodes import NO_EPISODES, RECORD, Episodes
from headrace.core.nest import Array, Nest

TALLIED = ("rewards", *END_FLAGS, "eps_id")
_MOST_OPEN_EPISODES = 100_000


class EpisodeTally:
    """Follows episodes across fragments by `eps_id`; without that column, by the sequence's place in its fragment."""

    def __init__(self, worker_index: int) -> None:
        self._worker_index = worker_index
        self._open: dict[Hashable, tuple[float, int]] = {}
        """The return and the length so far of each unfinished episode. The one that was seen longest ago is first."""

    def add(self, columns: Mapping[str, Nest], offsets: Sequence[int], one_env: bool) -> Episodes:
        """Returns the episodes that end in these rows. With `one_env`, each sequence goes on from the one before it."""
        found = map(columns.get, TALLIED)
        rewards, terminateds, truncateds, ids = [
            column if type(column) is np.ndarray and column.ndim == 1 else None for column in found
        ]
        if rewards is None or rewards.dtype.kind not in "biuf" or (terminateds is None and truncateds is None):
            return NO_EPISODES
        if ids is None and not (one_env or isinstance(offsets, range)):
            self._open.clear()  # Nothing says that a sequence of any length goes on from an earlier one.
        last_rows: set[int] = set()
        for flags in (terminateds, truncateds):
            if flags is not None:
                last_rows.update(flags.nonzero()[0].tolist())
        edges = _piece_edges(offsets, last_rows, ids)
        piece_returns = np.add.reduceat(rewards.astype(float), edges[:-1]).tolist()
        has_integer_ids = ids is not None and ids.dtype.kind in "iu"
        ended = []
        for (start, stop), piece_return in zip(pairwise(edges), piece_returns, strict=True):
            last = stop - 1
            sequence = bisect_right(offsets, last) - 1
            key: Nest = 0 if one_env else sequence
            if ids is not None:
                key = ids.item(last)
            episode_return, length = self._open.pop(key, (0.0, 0))
            episode_return += piece_return
            length += stop - start
            if last in last_rows:
                eps_id = key if has_integer_ids and key < 2**63 else -1
                terminated = terminateds is not None and terminateds.item(last)
                ended.append((sequence, eps_id, self._worker_index, episode_return, length, terminated))
            else:
                self._open[key] = episode_return, length
        while len(self._open) > _MOST_OPEN_EPISODES:
            del self._open[next(iter(self._open))]
        return Episodes(np.array(ended, RECORD), {}) if ended else NO_EPISODES


def _piece_edges(offsets: Sequence[int], last_rows: set[int], ids: Array | None) -> list[int]:
    """Cuts the rows into pieces that each lie within one sequence and one episode."""
    edges = set(offsets)
    for last in last_rows:
        edges.add(last + 1)
    if ids is not None:
        changes = (ids[1:] != ids[:-1]).nonzero()[0] + 1
        edges.update(changes.tolist())
    return sorted(edges)
