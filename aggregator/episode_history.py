"""The finished episodes that an aggregator keeps: for the means in its statistics, and until they are popped."""

from collections import deque

import numpy as np

from headrace.core.batch.episodes import RECORD, Episodes
from headrace.core.nest import Array

_IN_MEANS = 100
KEPT = 100_000
_PIECES_TO_JOIN = 256


class EpisodeHistory:
    """Not thread-safe: the engine holds its lock."""

    def __init__(self) -> None:
        self._newest: list[Episodes] = []
        """As they were added, in small pieces."""
        self._joined: deque[Episodes] = deque()
        """The older episodes, in large pieces, since a piece takes ten times the memory of an episode."""
        self._num_newest = self._num_joined = 0
        self._recent: Array = np.empty(0, RECORD)
        """The episodes for the means. It is brought up to date only when it is read."""
        self._newest_in_recent = 0
        """How many pieces of `_newest` it includes."""

    def add(self, episodes: Episodes) -> None:
        self._newest.append(episodes)
        self._num_newest += len(episodes.table)
        if len(self._newest) >= _PIECES_TO_JOIN or self._num_newest >= KEPT // 10:
            self._join()

    def _join(self) -> None:
        self._update_recent()
        self._joined.append(Episodes.concatenate(self._newest))
        self._num_joined += self._num_newest
        self._newest = []
        self._num_newest = self._newest_in_recent = 0
        while self._num_joined - len(self._joined[0].table) >= KEPT:
            self._num_joined -= len(self._joined.popleft().table)

    def _update_recent(self) -> None:
        first = max(self._newest_in_recent, len(self._newest) - _IN_MEANS)
        news = self._newest[first:]
        if news:
            tables = [self._recent, *[piece.table[-_IN_MEANS:] for piece in news]]
            # Joining the bytes is much quicker than `np.concatenate` for structured arrays.
            self._recent = np.frombuffer(b"".join([table.tobytes() for table in tables]), RECORD)[-_IN_MEANS:]
            self._newest_in_recent = len(self._newest)

    def recent(self) -> tuple[Array, Array]:
        """The returns and lengths of the last hundred, popped or not."""
        self._update_recent()
        return self._recent["return"], self._recent["length"]

    def restore(self, returns: Array, lengths: Array) -> None:
        self._recent = np.zeros(len(returns), RECORD)
        self._recent["return"] = returns
        self._recent["length"] = lengths

    def restore_unpopped(self, episodes: Episodes) -> None:
        """For `pop` only: `restore` has given the means their episodes."""
        count = len(episodes.table)
        if count:
            self._joined.appendleft(episodes)
            self._num_joined += count

    def unpopped(self) -> list[Episodes]:
        """The episodes that `pop` would give, in pieces, oldest first."""
        return [*self._joined, *self._newest]

    def pop(self) -> Episodes:
        self._update_recent()
        pieces = self.unpopped()
        self._newest = []
        self._joined = deque()
        self._num_newest = self._num_joined = self._newest_in_recent = 0
        return pieces[0] if len(pieces) == 1 else Episodes.concatenate(pieces)
