"""Adds up episodes that span fragments."""

from collections.abc import Mapping
from typing import Any

import numpy as np

COLUMNS = ("rewards", "terminateds", "truncateds", "eps_id")
_MOST_OPEN_EPISODES = 100_000


class EpisodeTally:
    """Follows one worker's episodes by `eps_id`; without that column, by the unroll's place in its fragment."""

    def __init__(self) -> None:
        self._open: dict[Any, tuple[float, int]] = {}

    def add(self, columns: Mapping[str, Any], length: int, one_env: bool) -> dict[int, list[tuple[float, int]]]:
        """Returns the return and length of the episodes that end, by the index of their last unroll."""
        rewards, terminateds, truncateds, ids = (
            column if isinstance(column := columns.get(name), np.ndarray) and column.ndim == 1 else None
            for name in COLUMNS
        )
        flags = [column for column in (terminateds, truncateds) if column is not None]
        if rewards is None or not flags or rewards.dtype.kind not in "biuf":
            return {}
        ends = np.logical_or(flags[0], flags[-1])
        cuts = ends.copy()
        cuts[length - 1 :: length] = True
        if ids is not None:
            cuts[:-1] |= ids[1:] != ids[:-1]
        lasts = cuts.nonzero()[0]
        starts = np.concatenate(([0], lasts[:-1] + 1))
        sums = np.add.reduceat(rewards, starts, dtype=np.float64).tolist()
        keys = ids[lasts] if ids is not None else lasts * 0 if one_env else lasts // length
        ended: dict[int, list[tuple[float, int]]] = {}
        start = 0
        for key, total, last, is_end in zip(keys.tolist(), sums, lasts.tolist(), ends[lasts].tolist(), strict=True):
            before, steps = self._open.pop(key, (0.0, 0))
            episode = (before + total, steps + last + 1 - start)
            start = last + 1
            if is_end:
                ended.setdefault(last // length, []).append(episode)
            else:
                self._open[key] = episode
        while len(self._open) > _MOST_OPEN_EPISODES:
            del self._open[next(iter(self._open))]
        return ended
