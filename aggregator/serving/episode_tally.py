"""Adds up the episodes of a worker that does not tell them itself."""

from collections.abc import Hashable, Mapping

import numpy as np

from headrace.core.columns import END_FLAGS
from headrace.core.episodes import NO_EPISODES, RECORD, Episodes
from headrace.core.nest import Nest

TALLIED = ("rewards", *END_FLAGS, "eps_id")
_MOST_OPEN_EPISODES = 100_000


class EpisodeTally:
    """Follows episodes across fragments by `eps_id`; without that column, by the unroll's place in its fragment."""

    def __init__(self, worker_index: int) -> None:
        self._worker_index = worker_index
        self._open: dict[Hashable, tuple[float, int]] = {}

    def add(self, columns: Mapping[str, Nest], length: int, one_env: bool) -> Episodes:
        rewards, terminateds, truncateds, ids = [
            column if type(column := columns.get(name)) is np.ndarray and column.ndim == 1 else None for name in TALLIED
        ]
        flags = [column for column in (terminateds, truncateds) if column is not None]
        if rewards is None or not flags or rewards.dtype.kind not in "biuf":
            return NO_EPISODES
        # The rows fall into pieces, each of one episode and one unroll.
        ends = {*flags[0].nonzero()[0].tolist(), *flags[-1].nonzero()[0].tolist()}
        changes = () if ids is None else (ids[1:] != ids[:-1]).nonzero()[0].tolist()
        lasts = sorted(ends.union(range(length - 1, len(rewards), length), changes))
        starts = [0, *[last + 1 for last in lasts[:-1]]]
        totals = np.add.reduceat(rewards.astype(float), starts).tolist()
        ended, numbered = [], ids is not None and ids.dtype.kind in "iu"
        for start, last, total in zip(starts, lasts, totals, strict=True):
            key: Nest = ids.item(last) if ids is not None else 0 if one_env else last // length
            before, steps = self._open.pop(key, (0.0, 0))
            episode = before + total, steps + last + 1 - start
            if last in ends:
                terminated = terminateds is not None and terminateds.item(last)
                ended.append(
                    (last // length, key if numbered and key < 2**63 else -1, self._worker_index, *episode, terminated)
                )
            else:
                self._open[key] = episode
        while len(self._open) > _MOST_OPEN_EPISODES:
            del self._open[next(iter(self._open))]
        return Episodes(np.array(ended, RECORD), {}) if ended else NO_EPISODES
