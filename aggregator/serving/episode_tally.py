"""Adds up the episodes of a worker that does not tell them itself."""

from collections.abc import Hashable, Mapping

import numpy as np

from headrace.core.columns import END_FLAGS, episode_ends
from headrace.core.fragment import NO_EPISODES, Episodes
from headrace.core.nest import Nest

TALLIED = ("rewards", *END_FLAGS, "eps_id")
_MOST_OPEN_EPISODES = 100_000


class EpisodeTally:
    """Follows episodes across fragments by `eps_id`; without that column, by the unroll's place in its fragment."""

    def __init__(self) -> None:
        self._open: dict[Hashable, tuple[float, int]] = {}

    def add(self, columns: Mapping[str, Nest], length: int, one_env: bool) -> Episodes:
        usable = {name: c for name in TALLIED if type(c := columns.get(name)) is np.ndarray and c.ndim == 1}
        rewards, ids = usable.get("rewards"), usable.get("eps_id")
        if rewards is None or usable.keys().isdisjoint(END_FLAGS) or rewards.dtype.kind not in "biuf":
            return NO_EPISODES
        # The rows fall into pieces, each of one episode and one unroll.
        ends = episode_ends(usable, len(rewards))
        cuts = ends.copy()
        cuts[length - 1 :: length] = True
        if ids is not None:
            cuts[:-1] |= ids[1:] != ids[:-1]
        lasts = cuts.nonzero()[0].tolist()
        starts = [0, *[last + 1 for last in lasts[:-1]]]
        ended = []
        for start, last, total in zip(
            starts, lasts, np.add.reduceat(rewards, starts, dtype=float).tolist(), strict=True
        ):
            key = ids.item(last) if ids is not None else 0 if one_env else last // length
            before, steps = self._open.pop(key, (0.0, 0))
            if ends.item(last):
                ended.append((last // length, before + total, steps + last + 1 - start))
            else:
                self._open[key] = before + total, steps + last + 1 - start
        while len(self._open) > _MOST_OPEN_EPISODES:
            del self._open[next(iter(self._open))]
        return Episodes(*map(np.array, zip(*ended, strict=True))) if ended else NO_EPISODES
