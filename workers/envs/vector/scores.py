"""Counts episodes as a paper does: by the game's own score, and over all of its lives."""

from collections import defaultdict, deque

import numpy as np

from headrace.core.batch.episodes import Episodes
from headrace.core.errors import BatchError
from headrace.core.nest import Array
from headrace.workers.envs.game_score import ReportedScores
from headrace.workers.envs.interfaces import GameEnd
from headrace.workers.envs.vector.scorekeepers import scorekeeper_of
from headrace.workers.envs.vector.stack import EnvStack

SCORE = ("info", "episode", "r")


class Scores:
    """Gives each episode its scorekeeper's score, or without one `info["episode"]["r"]`, or the sum of its rewards.

    A wrapper may end an episode while the game is not over. If the same game goes on after the reset, that was a lost
    life, and its steps are added to the game's. Otherwise it counts as an episode.
    """

    def __init__(self, stack: EnvStack) -> None:
        self._keeper = scorekeeper_of(stack)
        self.has_keeper = self._keeper is not None
        self.restarting: list[int] = []
        """The envs whose episode has ended, until `note_resets` has seen their reset."""
        self._in_doubt: set[int] = set()
        """Those of them whose game was not over."""
        self._ends: dict[int, GameEnd] = {}
        """By cell, `step * num_envs + env`, until that row is handed over."""
        self._was_a_life: defaultdict[int, deque[bool]] = defaultdict(deque)
        """For each env's ends before its game was over, in order: whether the game went on."""
        self._waiting: defaultdict[int, deque[tuple[Episodes, GameEnd]]] = defaultdict(deque)
        """Each env's episodes that were handed over before the reset showed whether they were lost lives."""
        self._earlier_steps: dict[int, int] = {}
        """The steps of the lives that each env's present game has lost."""
        self._given_up: set[int] = set()
        """The envs whose game went on through `reset`. Other weights may have begun it, so it does not count."""
        self._reported = ReportedScores()

    def reset(self) -> None:
        """Call it once all envs have been reset."""
        self._given_up = self._keeper.begin() if self._keeper else set()
        self.restarting = []
        self._ends = {}
        self._earlier_steps = {}
        self._in_doubt.clear()
        self._was_a_life.clear()
        self._waiting.clear()

    def note(self, first_cell: int, ended: list[int], reported: list[float | None]) -> None:
        """Call it after a step that ended episodes, if there is a keeper."""
        assert self._keeper
        self.restarting = self.restarting + ended
        for env, end in zip(ended, self._keeper.ends(ended, reported), strict=True):
            self._ends[first_cell + env] = end
            if not end.is_over:
                self._in_doubt.add(env)

    def note_resets(self, envs: list[int] | None = None) -> None:
        """Call it once these envs have been reset, by default those that were `restarting`.

        An env that was not restarting loses the game that it was playing. `whole_games` must have seen all its ends.
        """
        assert self._keeper
        going_on = self._keeper.restarted(self.restarting if envs is None else envs)
        for env in self.restarting if envs is None else envs:
            if env in self._in_doubt:
                self._in_doubt.remove(env)
                self._was_a_life[env].append(env in going_on)
        if envs is None:
            self.restarting = []
            return
        for env in set(envs).difference(self.restarting):
            self._earlier_steps.pop(env, None)
            self._given_up.discard(env)
            if env in going_on:
                self._given_up.add(env)
        self.restarting = sorted(set(self.restarting).difference(envs))

    def whole_games(self, episodes: Episodes, cells: list[int], envs: Array) -> tuple[Episodes, Array]:
        """Takes the ends that the rows show, each with its cell and env. Returns whole games, and the env of each.

        It may hold some back for a later call.
        """
        if not self._keeper:
            self._use_reported(episodes)
            return episodes, envs
        ends = [self._ends.pop(cell) for cell in cells]
        if not (self._waiting or self._earlier_steps or self._given_up) and all(end.is_over for end in ends):
            episodes.table["return"] = [_score_of(end) for end in ends]
            return episodes, envs
        for waiting in self._waiting.values():
            for episode, _ in waiting:
                episode.table["place"] = 0  # Its own sequence left with an earlier fragment.
        for place, env in enumerate(envs.tolist()):
            self._waiting[env].append((episodes.between(place, place + 1), ends[place]))
        games = [(game, env) for env in list(self._waiting) for game in self._games(env)]
        games.sort(key=lambda pair: pair[0].table["place"].item())
        return Episodes.concatenate([game for game, _ in games]), np.array([env for _, env in games], np.int64)

    def _games(self, env: int) -> list[Episodes]:
        """Joins the env's waiting episodes into games, as far as it is known which were lost lives."""
        games = []
        waiting = self._waiting[env]
        was_a_life = self._was_a_life[env]
        while waiting and (was_a_life or waiting[0][1].is_over):
            episode, end = waiting.popleft()
            episode.table["length"] += self._earlier_steps.pop(env, 0)
            if not end.is_over and was_a_life.popleft():
                self._earlier_steps[env] = episode.table["length"].item()
            elif env in self._given_up:
                self._given_up.remove(env)
            else:
                episode.table["return"] = _score_of(end)
                games.append(episode)
        if not waiting:
            del self._waiting[env]
        return games

    def _use_reported(self, episodes: Episodes) -> None:
        """For an env that gives scores by means of its own."""
        returns = episodes.table["return"]
        num_scored = 0
        for (path, _), (places, scores) in episodes.details.items():
            if path == SCORE:
                returns[places] = list(map(self._reported.choose, returns[places].tolist(), scores.tolist()))
                num_scored += len(places)
        if num_scored < len(returns):
            self._reported.choose(0.0, None)  # Once will do for all that keep the sum of their rewards.


def _score_of(end: GameEnd) -> float:
    if end.score is None:
        raise BatchError(
            "A wrapper outside the statistics wrapper ended an episode, and the vector env reset it in the same step, "
            "before its score could be read. Use the default autoreset mode, or put the statistics wrapper outside."
        )
    return end.score
