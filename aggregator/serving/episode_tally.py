"""Adds up the episodes of a worker that does not tell them itself."""

from bisect import bisect_right
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from headrace.core.batch.columns import END_FLAGS
from headrace.core.batch.episodes import NO_EPISODES, RECORD, Episodes
from headrace.core.nest import Nest

TALLIED = ("rewards", *END_FLAGS, "eps_id")
_MOST_OPEN_EPISODES = 100_000


class EpisodeTally:
    """Follows episodes across fragments by `eps_id`; without that column, by the sequence's place in its fragment."""

    def __init__(self, worker_index: int) -> None:
        self._worker_index = worker_index
        self._open: dict[Hashable, tuple[float, int]] = {}

    def add(self, columns: Mapping[str, Nest], offsets: Sequence[int], one_env: bool) -> Episodes:
        """With `one_env`, each sequence goes on from the one before it."""
        rewards, terminateds, truncateds, ids = [
            column if type(column := columns.get(name)) is np.ndarray and column.ndim == 1 else None for name in TALLIED
        ]
        flags = [column for column in (terminateds, truncateds) if column is not None]
        if rewards is None or not flags or rewards.dtype.kind not in "biuf":
            return NO_EPISODES
        if ids is None and not (one_env or isinstance(offsets, range)):
            self._open.clear()  # Nothing says that a sequence of any length goes on from an earlier one.
        # The rows fall into pieces, each of one episode and one sequence.
        ends = {*flags[0].nonzero()[0].tolist(), *flags[-1].nonzero()[0].tolist()}
        edges = {*offsets, *[last + 1 for last in ends]}
        if ids is not None:
            edges.update(((ids[1:] != ids[:-1]).nonzero()[0] + 1).tolist())
        stops = sorted(edges)[1:]
        starts = [0, *stops[:-1]]
        totals = np.add.reduceat(rewards.astype(float), starts).tolist()
        numbered = ids is not None and ids.dtype.kind in "iu"
        ended = []
        for start, stop, total in zip(starts, stops, totals, strict=True):
            last = stop - 1
            sequence = bisect_right(offsets, last) - 1
            key: Nest = ids.item(last) if ids is not None else 0 if one_env else sequence
            before, steps = self._open.pop(key, (0.0, 0))
            episode = before + total, steps + last + 1 - start
            if last in ends:
                eps_id = key if numbered and key < 2**63 else -1
                terminated = terminateds is not None and terminateds.item(last)
                ended.append((sequence, eps_id, self._worker_index, *episode, terminated))
            else:
                self._open[key] = episode
        while len(self._open) > _MOST_OPEN_EPISODES:
            del self._open[next(iter(self._open))]
        return Episodes(np.array(ended, RECORD), {}) if ended else NO_EPISODES
