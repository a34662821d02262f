"""Counts episodes as a paper does: by the score of a statistics wrapper, and over all of a game's lives."""

from collections import defaultdict, deque
from collections.abc import Mapping

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from headrace.core.episodes import Episodes
from headrace.core.nest import Array, Nest
from headrace.workers.envs import Vector

SCORE = ("info", "episode", "r")


class _Statistics:
    """The statistics wrapper that each of a vector env's envs has, if there is one."""

    def __init__(self, envs: SyncVectorEnv | AsyncVectorEnv) -> None:
        self._envs = envs
        self._is_from_gymnasium = self._all_have("return_queue", "episode_lengths", "episode_start_time")
        self.found = self._is_from_gymnasium or self._all_have("get_episode_rewards", "rewards", "total_steps")

    def _all_have(self, *names: str) -> bool:
        return all(all(self._envs.call("has_wrapper_attr", name)) for name in names)

    def games(self) -> list[tuple[float, int]]:
        """For each env, what tells its game from the earlier ones, and the steps of that game so far."""
        call = self._envs.call
        if self._is_from_gymnasium:
            return list(zip(call("episode_start_time"), call("episode_lengths"), strict=True))
        steps = map(len, call("rewards"))
        return [(total - own, own) for total, own in zip(call("total_steps"), steps, strict=True)]


class EnvPoolPoints:
    """Adds up the unclipped points that EnvPool's Atari games give in their info, over all lives."""

    def __init__(self, num_envs: int) -> None:
        self._totals = np.zeros(num_envs)

    def reset(self) -> None:
        self._totals[:] = 0

    def scored(self, info: Mapping[str, Nest], truncateds: Array) -> Mapping[str, Nest]:
        """The info, with a score as a statistics wrapper would give it. It must see every step."""
        self._totals += info["reward"]
        over = np.logical_or(info["terminated"], truncateds)
        if not over.any():
            return info
        scores, self._totals = self._totals, np.where(over, 0, self._totals)
        return {"episode": {"r": scores}, "_episode": over, **info}


def _is_envpools_atari(env: Vector) -> bool:
    return any(kind.__module__.startswith("envpool.atari") for kind in type(env).__mro__)


class Scores:
    """Gymnasium's RecordEpisodeStatistics and Stable-Baselines3's Monitor give a score when the game is over.

    A termination without one came from a wrapper further out. That was a lost life if the reset which follows does
    not reach the statistics, and otherwise an episode all the same.
    """

    def __init__(self, env: Vector) -> None:
        inner = env.unwrapped
        self._statistics = _Statistics(inner) if isinstance(inner, SyncVectorEnv | AsyncVectorEnv) else None
        self.points = EnvPoolPoints(env.num_envs) if _is_envpools_atari(inner) else None
        self.may_have_lives = bool(self.points or (self._statistics and self._statistics.found))
        self.in_doubt: list[int] = []
        """The envs whose reset `settle` is to look at."""
        self._unscored: list[int] = []
        self._has_doubted = False
        self._starts: dict[int, float] = {}
        self._was_a_life: defaultdict[int, deque[bool]] = defaultdict(deque)
        self._waiting: defaultdict[int, deque[tuple[Episodes, bool]]] = defaultdict(deque)
        self._earlier_lives: dict[int, tuple[float, int]] = {}
        self._given_up: set[int] = set()
        """The envs whose game went on through `reset`. Other weights may have begun it, so it does not count."""

    def reset(self) -> None:
        """Call it once all envs have been reset."""
        if self.points:
            self.points.reset()
        games = self._statistics.games() if self._statistics and self.may_have_lives else []
        self._given_up = {env for env, (start, steps) in enumerate(games) if steps and start == self._starts.get(env)}
        self._starts = {env: start for env, (start, _) in enumerate(games)}
        self.in_doubt, self._earlier_lives = [], {}
        self._was_a_life.clear()
        self._waiting.clear()

    def with_points(self, info: Mapping[str, Nest], truncateds: Array) -> Mapping[str, Nest]:
        if self.points and "reward" in info and "terminated" in info:
            return self.points.scored(info, truncateds)
        self.points, self.may_have_lives = None, False  # A wrapper withholds them.
        return info

    def note(self, ended: list[int], unscored: list[int]) -> None:
        """The `unscored` are those that terminated without a score."""
        self._has_doubted = self._has_doubted or bool(unscored)
        if self.points:  # The end of a game always has a score.
            for env in unscored:
                self._was_a_life[env].append(True)
        elif self._has_doubted:
            self.in_doubt, self._unscored = ended, unscored
        else:  # Asking takes time, and most envs never give cause to.
            for env in ended:
                self._starts.pop(env, None)

    def settle(self) -> None:
        """Call it once the envs in doubt have been reset."""
        assert self._statistics
        games = self._statistics.games()
        for env in self._unscored:
            start, steps = games[env]
            # A new game may have steps too: Atari's wrappers begin it with some no-ops.
            self._was_a_life[env].append(bool(steps) and start == self._starts.get(env, start))
        self._starts = {env: start for env, (start, _) in enumerate(games)}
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
        if not (self.may_have_lives and (self._waiting or self._earlier_lives or self._given_up or doubtful.any())):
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
            elif env in self._given_up:
                self._given_up.remove(env)
            else:
                games.append(end)
        if not waiting:
            del self._waiting[env]
        return games
