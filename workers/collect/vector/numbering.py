"""Numbers a vector env's episodes and their steps, and adds up their rewards."""

import numpy as np

from headrace.core.batch.episodes import RECORD
from headrace.core.nest import Array


class EpisodeCounter:
    """Gives rows their `eps_id` and `t`, and adds up returns. Env i of n plays the episodes i, i + n, i + 2n, ..."""

    def __init__(self, first_id: int, num_envs: int) -> None:
        self._ids = first_id + np.arange(num_envs)
        self._t = np.zeros(num_envs, np.int64)
        self._returns: Array = np.zeros(num_envs)

    @property
    def unused_id(self) -> int:
        return int(self._ids.max()) + 1

    @property
    def first_open_id(self) -> int:
        return int(self._ids.item(self._ids.argmin()))

    @property
    def lengths(self) -> Array:
        """The rows so far of each env's open episode."""
        return self._t

    def number(self, quotas: Array, last_rows: Array, rewards: Array, length: int) -> tuple[Array, Array, Array]:
        """For each env's quota of rows, env after env. Also returns a RECORD for each of the episodes' `last_rows`."""
        width = len(quotas)
        edges = np.concatenate(([0], quotas.cumsum()))
        # The rows fall into pieces, each of one episode. Each env's last piece goes on later, and may be empty.
        cuts = np.concatenate((edges, last_rows + 1))
        cuts.sort()
        starts = cuts[:-1]
        sizes = cuts[1:] - cuts[:-1]
        # The index of each env's first piece, and after them the number of pieces.
        firsts = last_rows.searchsorted(edges) + np.arange(width + 1)
        first_pieces = firsts[:-1]
        last_pieces = firsts[1:] - 1
        # An env's next piece has an id that is `width` higher.
        pieces_per_env = firsts[1:] - first_pieces
        ids = (self._ids - first_pieces * width).repeat(pieces_per_env) + np.arange(0, len(sizes) * width, width)
        returns = np.bincount(np.arange(len(sizes)).repeat(sizes), rewards, len(sizes))
        returns = returns.astype(float, copy=False)  # `bincount` gives integers if there is no row.
        lengths = sizes.copy()
        returns[first_pieces] += self._returns
        lengths[first_pieces] += self._t
        self._ids = ids[last_pieces]
        self._t = lengths[last_pieces]
        self._returns = returns[last_pieces]
        ended = starts.searchsorted(last_rows, "right") - 1
        records = np.zeros(len(ended), RECORD)
        records["place"] = last_rows // length
        records["eps_id"] = ids[ended]
        records["return"] = returns[ended]
        records["length"] = lengths[ended]
        t = np.arange(len(rewards)) + (lengths - cuts[1:]).repeat(sizes)
        return ids.repeat(sizes), t, records
