"""Numbers a vector env's episodes and their steps, and adds up their rewards."""

import numpy as np

from headrace.core.episodes import RECORD
from headrace.core.nest import Array


class EpisodeCounter:
    """Gives rows their `eps_id` and `t`, and adds up returns. Env i of n plays the episodes i, i + n, i + 2n, ..."""

    def __init__(self, first_id: int, num_envs: int) -> None:
        self._ids = first_id + np.arange(num_envs)
        self._t = np.zeros(num_envs, np.int64)
        self._returns = np.zeros(num_envs)

    @property
    def unused_id(self) -> int:
        return int(self._ids.max()) + 1

    def is_over(self, eps_id: int) -> bool:
        return bool(((self._ids > eps_id) & ((self._ids - eps_id) % len(self._ids) == 0)).any())

    def number(self, envs: Array, ends: Array, rewards: Array, length: int) -> tuple[Array, Array, Array]:
        """For rows sorted by env, and in time within each. Also returns a RECORD for each end."""
        opens = np.empty(len(envs), bool)
        opens[0] = True
        np.logical_or(envs[1:] != envs[:-1], ends[:-1], out=opens[1:])
        starts = opens.nonzero()[0]
        stops = np.append(starts[1:], len(envs))
        env, lengths, ended = envs[starts], stops - starts, ends[stops - 1]
        earlier = np.arange(len(env)) - env.searchsorted(env)
        ids = self._ids[env] + earlier * len(self._ids)
        first_t = self._t[env] * (earlier == 0)
        returns = np.add.reduceat(rewards, starts, dtype=np.float64) + np.where(earlier, 0, self._returns[env])
        records = np.zeros(len(env), RECORD)
        records["unroll"], records["eps_id"] = (stops - 1) // length, ids
        records["return"], records["length"] = returns, first_t + lengths
        # Where an env stands twice, its last episode is the one that is kept.
        self._ids[env] = ids + ended * len(self._ids)
        self._t[env] = (first_t + lengths) * ~ended
        self._returns[env] = np.where(ended, 0, returns)
        return ids.repeat(lengths), np.arange(len(envs)) + (first_t - starts).repeat(lengths), records.compress(ended)
