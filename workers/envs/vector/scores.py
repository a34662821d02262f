"""Counts episodes as a paper does: by the game's own score, and over all of its lives."""

from collections import defaultdict, deque
from dataclasses import dataclass

import numpy as np

from headrace.core.batch.episodes import Episodes
from headrace.core.errors import BatchError
from headrace.core.nest import Array
from headrace.workers.envs.game_score import Games, ReportedScores
from headrace.workers.envs.interfaces import GameEnd
from headrace.workers.envs.vector.scorekeepers import scorekeeper_of
from headrace.workers.envs.vector.stack import EnvStack

SCORE = ("info", "episode", "r")


@dataclass(slots=True)
class _Ending:
    env: int
    length: int
    episode: Episodes
    end: GameEnd


class VectorScores:
    """Gives each episode its scorekeeper's score, or without one `info["episode"]["r"]`, or the sum of its rewards.

    It learns of ends and resets at each step, but of an episode's length only when the rows are handed over. So it
    keeps what it has learnt until `whole_games`, and tells `Games` then.
    """

    def __init__(self, stack: EnvStack) -> None:
        self._keeper = scorekeeper_of(stack)
        self.has_keeper = self._keeper is not None
        self._reported = ReportedScores()
        self._forget_games()

    def _forget_games(self) -> None:
        self._games = Games[_Ending]()
        self.restarting: list[int] = []
        """The envs whose episode has ended, until `note_resets` has seen their reset."""
        self._ended_early: set[int] = set()
        """The restarting envs whose game was not over."""
        self._ends: dict[int, GameEnd] = {}
        """By cell, `step * num_envs + env`, until that row is handed over."""
        self._went_on: defaultdict[int, deque[bool]] = defaultdict(deque)
        """By env, for each early end that is not handed over yet: whether the game went on after the reset."""
        self._counted: list[_Ending] = []
        """The games that the next `whole_games` returns."""

    def reset(self) -> None:
        """Call it once all envs have been reset."""
        self._forget_games()
        for env in self._keeper.begin() if self._keeper else ():
            self._games.note_reset(env, game_goes_on=True)

    def note(self, first_cell: int, ended: list[int], reported: list[float | None]) -> None:
        """Call it after a step that ended episodes, if there is a keeper."""
        assert self._keeper
        self.restarting = self.restarting + ended
        for env, end in zip(ended, self._keeper.ends(ended, reported), strict=True):
            self._ends[first_cell + env] = end
            if not end.is_over:
                self._ended_early.add(env)

    def note_resets(self, envs: list[int] | None = None) -> None:
        """Call it once these envs have been reset, by default those that were `restarting`.

        An env that was not restarting loses the game that it was playing. `whole_games` must have seen all its ends.
        """
        assert self._keeper
        restarting = set(self.restarting)
        if envs is None:
            envs = self.restarting
        going_on = self._keeper.restarted(envs)
        for env in envs:
            if env in self._games.in_doubt or env not in restarting:  # `Games` has seen all of this env's ends.
                self._counted += self._games.note_reset(env, env in going_on)
            elif env in self._ended_early:
                self._went_on[env].append(env in going_on)
        self._ended_early.difference_update(envs)
        self.restarting = sorted(restarting.difference(envs))

    def whole_games(self, episodes: Episodes, cells: list[int], envs: Array) -> tuple[Episodes, Array]:
        """Takes the ends that the rows show, each with its cell and env. Returns whole games, and the env of each.

        An episode that may have been a lost life is kept for a later call.
        """
        if not self._keeper:
            self._use_reported(episodes)
            return episodes, envs
        ends = [self._ends.pop(cell) for cell in cells]
        if self._games.remembers_nothing and not self._counted and all(end.is_over for end in ends):
            episodes.table["return"] = [_score_of(end) for end in ends]
            return episodes, envs
        counted = self._counted
        self._counted = []
        for place, (env, end) in enumerate(zip(envs.tolist(), ends, strict=True)):
            episode = episodes.between(place, place + 1)
            counted += self._games.note_end(_Ending(env, episode.table["length"].item(), episode, end), end.is_over)
            if not end.is_over and self._went_on[env]:
                counted += self._games.note_reset(env, self._went_on[env].popleft())
        for ending in self._games.in_doubt.values():
            # The episode's own sequence leaves now, so its result will go with the first sequence of a later fragment.
            ending.episode.table["place"] = 0
        for ending in counted:
            ending.episode.table["length"] = ending.length
            ending.episode.table["return"] = _score_of(ending.end)
        counted.sort(key=lambda ending: ending.episode.table["place"].item())
        games = Episodes.concatenate([ending.episode for ending in counted])
        return games, np.array([ending.env for ending in counted], np.int64)

    def _use_reported(self, episodes: Episodes) -> None:
        """For an env that gives scores by means of its own."""
        returns = episodes.table["return"]
        num_scored = 0
        for (path, kind), (places, scores) in episodes.details.items():
            if path == SCORE and kind != "U":
                returns[places] = list(map(self._reported.choose, returns[places].tolist(), scores.tolist()))
                num_scored += len(places)
        if num_scored < len(returns):
            self._reported.choose(0.0, None)  # One call stands for all episodes that reported no score.


def _score_of(end: GameEnd) -> float:
    if end.score is None:
        raise BatchError(
            "A wrapper outside the statistics wrapper ended an episode, and the vector env reset it in the same step, "
            "before its score could be read. Use the default autoreset mode, or put the statistics wrapper outside."
        )
    return end.score
