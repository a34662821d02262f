"""Counts episodes as a paper does: by the score of a statistics wrapper, and over all of a game's lives."""

from collections import defaultdict, deque

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from headrace.core.episodes import Episodes
from headrace.core.nest import Array
from headrace.workers.envs import Vector

SCORE = ("info", "episode", "r")
# An attribute by which to know each wrapper, and one that its reset() clears.
_STATISTICS_WRAPPERS = {"return_queue": "episode_lengths", "get_episode_rewards": "rewards"}


class Scores:
    """Gymnasium's RecordEpisodeStatistics and Stable-Baselines3's Monitor give a score when the game is over.

    A termination without one came from a wrapper further out. That was a lost life if the reset which follows does
    not reach the statistics, and otherwise an episode all the same.
    """

    def __init__(self, env: Vector) -> None:
        inner = env.unwrapped
        self._envs = inner if isinstance(inner, SyncVectorEnv | AsyncVectorEnv) else None
        found = (under_way for mark, under_way in _STATISTICS_WRAPPERS.items() if self._all_have(mark, under_way))
        self._under_way = next(found, "")
        self.may_have_lives = bool(self._under_way)
        self.reset()

    def _all_have(self, *names: str) -> bool:
        return self._envs is not None and all(all(self._envs.call("has_wrapper_attr", name)) for name in names)

    def reset(self) -> None:
        self.in_doubt: list[int] = []
        self._was_a_life: defaultdict[int, deque[bool]] = defaultdict(deque)
        self._waiting: defaultdict[int, deque[tuple[Episodes, bool]]] = defaultdict(deque)
        self._earlier_lives: dict[int, tuple[float, int]] = {}

    def doubt(self, envs: list[int]) -> None:
        """These have just terminated without a score."""
        self.in_doubt = envs

    def settle(self) -> None:
        """Call it once the envs in doubt have been reset."""
        assert self._envs
        under_way = self._envs.call(self._under_way)
        for env in self.in_doubt:
            self._was_a_life[env].append(bool(under_way[env]))
        self.in_doubt = []

    def whole(self, ends: Episodes, envs: Array, truncateds: Array) -> Episodes:
        """Takes the ends that the rows show, each with its env and its flag. It may hold some back for a later call."""
        if not (ends.details or self.may_have_lives):
            return ends
        scored = np.zeros(len(envs), bool)
        for (path, _), (places, values) in ends.details.items():
            if path == SCORE:
                ends.table["return"][places], scored[places] = values, True
        doubtful = ~scored & ~truncateds
        if not (self.may_have_lives and (self._waiting or self._earlier_lives or doubtful.any())):
            return ends
        for waiting in self._waiting.values():
            for end, _ in waiting:
                end.table["unroll"] = 0
        for place, env in enumerate(envs.tolist()):
            self._waiting[env].append((ends.between(place, place + 1), bool(doubtful[place])))
        games = [game for env in list(self._waiting) for game in self._games(env)]
        return Episodes.concatenate(sorted(games, key=lambda game: game.table["unroll"].item()))

    def _games(self, env: int) -> list[Episodes]:
        games, waiting, verdicts = [], self._waiting[env], self._was_a_life[env]
        while waiting and (verdicts or not waiting[0][1]):
            end, doubtful = waiting.popleft()
            total, length = self._earlier_lives.pop(env, (0.0, 0))
            if not any(path == SCORE for path, _ in end.details):
                end.table["return"] += total
            end.table["length"] += length
            if doubtful and verdicts.popleft():
                self._earlier_lives[env] = end.table["return"].item(), end.table["length"].item()
            else:
                games.append(end)
        if not waiting:
            del self._waiting[env]
        return games
