"""What knows a game's own score, beneath the wrappers that clip its rewards or end its episodes."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Protocol

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode
from gymnasium.wrappers.vector import RecordEpisodeStatistics

from headrace.core.errors import BatchError
from headrace.core.nest import Array, Nest
from headrace.core.spaces.rewards import one_reward
from headrace.workers.envs.game_score import STATISTICS_KINDS, GameScore, Reading, StatisticsKind
from headrace.workers.envs.interfaces import GameEnd
from headrace.workers.envs.vector.atari import ale_interface_of
from headrace.workers.envs.vector.layers import plain_envs_in
from headrace.workers.envs.vector.loops import PlainLoop
from headrace.workers.envs.vector.pools import is_pool
from headrace.workers.envs.vector.stack import EnvStack


class Scorekeeper(Protocol):
    def begin(self) -> set[int]:
        """Call it once all envs have been reset. Returns those whose game went on through that."""

    def ends(self, envs: list[int], reported: list[float | None]) -> list[GameEnd]:
        """Call it after a step that ended these envs' episodes. `reported` is each one's `info["episode"]["r"]`."""

    def restarted(self, envs: list[int]) -> set[int]:
        """Call it once those envs have been reset. Returns the ones whose game goes on."""


def scorekeeper_of(stack: EnvStack) -> Scorekeeper | None:
    """The innermost scorekeeper, whose rewards the fewest wrappers have changed. None if there is none."""
    core = stack.env.unwrapped
    if envs := plain_envs_in(stack.env):
        scores = [score for score in map(GameScore.of, envs) if score]
        if len(scores) == len(envs):
            return _LocalStatistics(stack, scores)
    elif isinstance(core, AsyncVectorEnv):
        for kind in STATISTICS_KINDS:
            if all(all(core.call("has_wrapper_attr", name)) for name in kind.marks):
                return _RemoteStatistics(core, kind)
    elif emulators := ale_interface_of(core):
        return _Points(stack, stack.core, lambda rewards, terminateds, info: (emulators.points, terminateds))
    elif is_pool(core, "envpool.atari"):
        return _Points(stack, stack.core, lambda rewards, terminateds, info: (info["reward"], info["terminated"]))
    for inner, wrapper in pairwise([stack.core, *reversed(stack.wrappers)]):
        if isinstance(wrapper, RecordEpisodeStatistics):
            return _Points(stack, inner, lambda rewards, terminateds, info: (rewards, terminateds))
    return None


class _Points:
    """Adds up what one layer of a vector env pays. `read` gives a step's points, and whether the game terminated."""

    def __init__(
        self, stack: EnvStack, layer: object, read: Callable[[Array, Array, Nest], tuple[Array, Array]]
    ) -> None:
        self._read = read
        self._totals = np.zeros(stack.env.num_envs)
        self._is_over = np.zeros(stack.env.num_envs, bool)
        """By env, whether the last step ended its game."""
        self._to_restart: set[int] = set()
        """The envs whose game has ended or been reset, so that their total starts again at `restarted`."""
        stack.watch(layer, self._see_step, self._see_reset)

    def _see_step(self, obs: Nest, rewards: Array, terminateds: Array, truncateds: Array, info: Nest) -> None:
        points, terminateds = self._read(rewards, terminateds, info)
        self._totals += points
        np.logical_or(terminateds, truncateds, out=self._is_over)

    def _see_reset(self, envs: Nest) -> None:
        self._to_restart.update(np.arange(len(self._totals))[envs].tolist())

    def begin(self) -> set[int]:
        self._totals[:] = 0
        self._to_restart = set()
        return set()

    def ends(self, envs: list[int], reported: list[float | None]) -> list[GameEnd]:
        ends = []
        for env in envs:
            is_over = self._is_over.item(env)
            if is_over:
                self._to_restart.add(env)
            ends.append(GameEnd(self._totals.item(env), is_over))
        return ends

    def restarted(self, envs: list[int]) -> set[int]:
        going_on = set()
        for env in envs:
            if env in self._to_restart:
                self._to_restart.remove(env)
                self._totals[env] = 0
            else:
                going_on.add(env)
        return going_on


class _LocalStatistics:
    """Reads the wrapper of each env in this process, at an episode's last step and so before any reset."""

    def __init__(self, stack: EnvStack, scores: list[GameScore]) -> None:
        self._scores = scores
        self._ends: dict[int, GameEnd] = {}
        self._loop = stack.loop if isinstance(stack.loop, PlainLoop) else None
        """None if the user's vector env steps them by a method of its own."""
        self._resets_at_once = stack.mode is AutoresetMode.SAME_STEP
        if self._loop:
            self._loop.at_end = self._see_end

    def _see_end(self, env: int) -> None:
        self._ends[env] = self._scores[env].end()

    def begin(self) -> set[int]:
        self._ends = {}
        return self.restarted(list(range(len(self._scores))))

    def ends(self, envs: list[int], reported: list[float | None]) -> list[GameEnd]:
        pairs = zip(envs, reported, strict=True)
        return [self._ends.pop(env) if env in self._ends else self._unseen_end(env, score) for env, score in pairs]

    def _unseen_end(self, env: int, reported: float | None) -> GameEnd:
        """For an end that a vector wrapper made, or that a subclass's `step` gave. The env may have been reset."""
        score = self._scores[env]
        if score.is_same_game() or not (self._loop or self._resets_at_once):
            return score.end()
        return GameEnd(None if self._loop else reported, True)

    def restarted(self, envs: list[int]) -> set[int]:
        return {env for env in envs if self._scores[env].restarted()}


class _OneGameCheck:
    """Refuses an episode of several games in an AsyncVectorEnv.

    From outside its processes, a game that was cut short cannot be told from a finished one of the same length and
    score, so the sum of the games cannot be had.
    """

    def __init__(self, vector: AsyncVectorEnv, kind: StatisticsKind) -> None:
        self._vector = vector
        self._kind = kind
        self._finished_before = [0] * vector.num_envs

    @staticmethod
    def is_needed(vector: AsyncVectorEnv, kind: StatisticsKind) -> bool:
        """Only a wrapper outside the statistics can begin a new game unseen."""
        is_outermost = all(set(kind.marks) <= set(names) for names in vector.call("__dir__"))
        return not is_outermost and all(all(vector.call("has_wrapper_attr", name)) for name in kind.history)

    def _finished(self) -> list[int]:
        return [tally if isinstance(tally, int) else len(tally) for tally in self._vector.call(self._kind.tally)]

    def restarted(self, envs: list[int]) -> None:
        finished = self._finished()
        for env in envs:
            self._finished_before[env] = finished[env]

    def check(self, envs: list[int], reported: list[float | None], readings: list[Reading] | None) -> None:
        finished = self._finished()
        for env, score in zip(envs, reported, strict=True):
            count = finished[env] - self._finished_before[env]
            if count == 1 and score is None and readings and not self._is_last_finished(env, readings[env]):
                count += 1
            if count > 1:
                raise BatchError(
                    f"An episode held {count} games, since a wrapper outside the statistics wrapper resets the env, "
                    "and in an AsyncVectorEnv their scores cannot be added up. Put the statistics wrapper outside "
                    "that wrapper, or use a SyncVectorEnv."
                )

    def _is_last_finished(self, env: int, reading: Reading) -> bool:
        lengths, scores = (self._vector.call(name)[env] for name in self._kind.history)
        if not lengths:
            return True
        is_same_score = math.isclose(reading.score, one_reward(scores[-1]), rel_tol=1e-5, abs_tol=1e-6)
        return is_same_score and reading.steps == int(lengths[-1])


class _RemoteStatistics:
    """Asks the wrappers in an AsyncVectorEnv's processes. That takes time, so it asks only at episodes' ends."""

    def __init__(self, vector: AsyncVectorEnv, kind: StatisticsKind) -> None:
        self._vector = vector
        self._kind = kind
        self._resets_at_once = vector.autoreset_mode is AutoresetMode.SAME_STEP
        self._must_ask = False
        """Whether an end has come without a score. From then on a game may outlive a reset."""
        self._games: dict[int, float] = {}
        """Each env's present game, if the wrappers were asked when it began."""
        self._one_game = _OneGameCheck(vector, kind) if _OneGameCheck.is_needed(vector, kind) else None

    def _readings(self) -> list[Reading]:
        return list(map(self._kind.read, *[self._vector.call(name) for name in self._kind.counters]))

    def begin(self) -> set[int]:
        envs = list(range(self._vector.num_envs))
        if self._one_game:
            self._one_game.restarted(envs)
        return self._ask_who_goes_on(envs, is_unknown_the_same=False)

    def ends(self, envs: list[int], reported: list[float | None]) -> list[GameEnd]:
        readings = None
        if None in reported:
            self._must_ask = True
            readings = None if self._resets_at_once else self._readings()
        if self._one_game:
            self._one_game.check(envs, reported, readings)
        ends = []
        for env, score in zip(envs, reported, strict=True):
            if score is None and readings:
                self._games[env] = readings[env].game
                ends.append(GameEnd(readings[env].score, False))
            else:
                ends.append(GameEnd(score, score is not None))
        return ends

    def restarted(self, envs: list[int]) -> set[int]:
        if self._one_game:
            self._one_game.restarted(envs)
        if self._must_ask:
            return self._ask_who_goes_on(envs, is_unknown_the_same=True)
        for env in envs:
            self._games.pop(env, None)
        return set()

    def _ask_who_goes_on(self, envs: list[int], is_unknown_the_same: bool) -> set[int]:
        readings = self._readings()
        going_on = set()
        for env in envs:
            now = readings[env]
            game = self._games.get(env, now.game if is_unknown_the_same else None)
            if game is not None and now.goes_on_with(game):
                going_on.add(env)
            self._games[env] = now.game
        return going_on
