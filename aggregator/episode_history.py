"""The finished episodes that an aggregator keeps: for the means in its statistics, and until they are popped."""

from collections import deque

import numpy as np

from headrace.core.batch.episodes import RECORD, Episodes
from headrace.core.nest import Array

_IN_MEANS = 100
KEPT = 100_000
_LOOSE_PIECES = 256


class EpisodeHistory:
    """Not thread-safe: its owner holds the lock."""

    def __init__(self) -> None:
        self._loose: list[Episodes] = []
        self._joined: deque[Episodes] = deque()
        """Older than the loose ones. Joined, since a piece takes ten times the memory of an episode."""
        self._num_loose = self._num_joined = 0
        self._recent: Array = np.empty(0, RECORD)
        self._loose_in_recent = 0

    def add(self, episodes: Episodes) -> None:
        self._loose.append(episodes)
        self._num_loose += len(episodes.table)
        if len(self._loose) >= _LOOSE_PIECES or self._num_loose >= KEPT // 10:
            self._join()

    def _join(self) -> None:
        self._update_recent()
        self._joined.append(Episodes.concatenate(self._loose))
        self._num_joined += self._num_loose
        self._loose, self._num_loose, self._loose_in_recent = [], 0, 0
        while self._num_joined - len(self._joined[0].table) >= KEPT:
            self._num_joined -= len(self._joined.popleft().table)

    def _update_recent(self) -> None:
        if news := self._loose[max(self._loose_in_recent, len(self._loose) - _IN_MEANS) :]:
            tables = [self._recent, *[piece.table[-_IN_MEANS:] for piece in news]]
            self._recent = np.frombuffer(b"".join([table.tobytes() for table in tables]), RECORD)[-_IN_MEANS:]
            self._loose_in_recent = len(self._loose)

    def recent(self) -> tuple[Array, Array]:
        """The returns and lengths of the last hundred, popped or not."""
        self._update_recent()
        return self._recent["return"], self._recent["length"]

    def restore(self, returns: Array, lengths: Array) -> None:
        self._recent = np.zeros(len(returns), RECORD)
        self._recent["return"], self._recent["length"] = returns, lengths

    def restore_unpopped(self, episodes: Episodes) -> None:
        """They are in the means already, as far as they are recent."""
        if count := len(episodes.table):
            self._joined.appendleft(episodes)
            self._num_joined += count

    def unpopped(self) -> list[Episodes]:
        """In pieces, oldest first. They stay."""
        return [*self._joined, *self._loose]

    def pop(self) -> Episodes:
        self._update_recent()
        pieces = self.unpopped()
        self._loose, self._joined = [], deque()
        self._num_loose = self._num_joined = self._loose_in_recent = 0
        return pieces[0] if len(pieces) == 1 else Episodes.concatenate(pieces)
