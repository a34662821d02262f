"""Adds up episodes that span fragments."""

from collections.abc import Mapping

import numpy as np

from headrace.core.columns import END_FLAGS, episode_ends
from headrace.core.fragment import NO_EPISODES, Episodes
from headrace.core.nest import Array, Nest

TALLIED = ("rewards", *END_FLAGS, "eps_id")
_MOST_OPEN_EPISODES = 100_000


class EpisodeTally:
    """Follows one worker's episodes by `eps_id`; without that column, by the unroll's place in its fragment.

    The rows fall into pieces, each of one episode and one unroll. An episode that is still open stands as a piece
    ahead of them, so sorting by key brings each episode's pieces together.
    """

    def __init__(self) -> None:
        self._open: tuple[Array, Array, Array] | None = None
        """Their keys, returns and lengths."""

    def add(self, columns: Mapping[str, Nest], length: int, one_env: bool) -> Episodes:
        usable = {name: c for name in TALLIED if isinstance(c := columns.get(name), np.ndarray) and c.ndim == 1}
        rewards, ids = usable.get("rewards"), usable.get("eps_id")
        if rewards is None or usable.keys().isdisjoint(END_FLAGS) or rewards.dtype.kind not in "biuf":
            return NO_EPISODES
        ends = episode_ends(usable, len(rewards))
        cuts = ends.copy()
        cuts[length - 1 :: length] = True
        if ids is not None:
            cuts[:-1] |= ids[1:] != ids[:-1]
        lasts = cuts.nonzero()[0]
        starts = _starts(lasts)
        keys = ids[lasts] if ids is not None else lasts * 0 if one_env else lasts // length
        pieces = keys, np.add.reduceat(rewards, starts, dtype=np.float64), lasts + 1 - starts
        return self._merge(pieces, np.where(ends[lasts], lasts, -1), length)

    def _merge(self, pieces: tuple[Array, Array, Array], end_rows: Array, length: int) -> Episodes:
        """`end_rows` is -1 for a piece that ends no episode."""
        keys, returns, lengths = pieces
        if self._open is not None and self._open[0].dtype.kind == keys.dtype.kind:
            keys, returns, lengths = map(np.concatenate, zip(self._open, pieces, strict=True))
            end_rows = np.concatenate((np.full(len(self._open[0]), -1), end_rows))
        order = keys.argsort(kind="stable")
        keys, end_rows = keys[order], end_rows[order]
        closes = end_rows >= 0
        closes[:-1] |= keys[1:] != keys[:-1]
        closes[-1] = True
        lasts = closes.nonzero()[0]
        starts, end_rows = _starts(lasts), end_rows[lasts]
        returns, lengths = np.add.reduceat(returns[order], starts), np.add.reduceat(lengths[order], starts)
        # First the open episodes, those last seen longest ago leading; then the ended ones, in the order of the rows.
        ranked = np.lexsort((order[lasts], end_rows))
        num_open = np.count_nonzero(end_rows < 0)
        held, ended = ranked[:num_open][-_MOST_OPEN_EPISODES:], ranked[num_open:]
        self._open = keys[lasts[held]], returns[held], lengths[held]
        return Episodes(end_rows[ended] // length, returns[ended], lengths[ended])


def _starts(lasts: Array) -> Array:
    starts = np.zeros(len(lasts), np.int64)
    np.add(lasts[:-1], 1, out=starts[1:])
    return starts
