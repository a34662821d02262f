"""A game's own score, beneath the wrappers that clip its rewards or end its episodes."""

import math
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

import gymnasium

from headrace.core.errors import BatchError
from headrace.core.nest import Nest
from headrace.core.spaces.rewards import one_reward
from headrace.workers.envs.interfaces import GameEnd


class Reading(NamedTuple):
    """What a statistics wrapper has counted of its latest game."""

    game: float
    """A number that tells this game from the earlier ones."""
    steps: int
    score: float

    def goes_on_with(self, game: float) -> bool:
        # A new game may have steps too: Atari's wrappers begin it with some no-ops.
        return self.steps > 0 and self.game == game


class _Finished(NamedTuple):
    """The games that a statistics wrapper has seen end."""

    total: int
    scores: Sequence[Nest]
    """The scores of the latest games."""
    has_latest: bool
    """Whether the game of the wrapper's present `Reading` is among them."""


class StatisticsKind(NamedTuple):
    """A statistics wrapper, known by the attributes `marks`. `read` takes the values of its `counters`."""

    marks: tuple[str, ...]
    counters: tuple[str, ...]
    tally: str
    """The attribute with the number of finished games, or with a list of them all."""
    history: tuple[str, str]
    """The attributes with the lengths and the scores of the latest finished games."""
    read: Callable[..., Reading]
    finished: Callable[[Any], _Finished]


def _read_gymnasium(start_time: float, steps: int, score: Nest) -> Reading:
    return Reading(start_time, steps, score if type(score) is float else one_reward(score))


def _finished_in_gymnasium(wrapper: Any) -> _Finished:
    scores = wrapper.return_queue
    # At a game's end the wrapper queues the very object that holds the score, and a reset makes a new one.
    return _Finished(wrapper.episode_count, scores, bool(scores) and scores[-1] is wrapper.episode_returns)


def _read_monitor(rewards: Sequence[float], total_steps: int) -> Reading:
    return Reading(total_steps - len(rewards), len(rewards), sum(rewards))


def _finished_in_monitor(wrapper: Any) -> _Finished:
    scores = getattr(wrapper, "episode_returns", ())  # Some forks of Monitor lack this attribute and `needs_reset`.
    return _Finished(len(scores), scores, bool(scores) and getattr(wrapper, "needs_reset", False))


_GYMNASIUM = StatisticsKind(
    marks=("return_queue", "episode_count", "episode_start_time"),
    counters=("episode_start_time", "episode_lengths", "episode_returns"),
    tally="episode_count",
    history=("length_queue", "return_queue"),
    read=_read_gymnasium,
    finished=_finished_in_gymnasium,
)
_STABLE_BASELINES = StatisticsKind(
    marks=("get_episode_rewards", "rewards", "total_steps"),
    counters=("rewards", "total_steps"),
    tally="episode_returns",
    history=("episode_lengths", "episode_returns"),
    read=_read_monitor,
    finished=_finished_in_monitor,
)
STATISTICS_KINDS = (_GYMNASIUM, _STABLE_BASELINES)


class GameScore:
    """Reads the statistics wrapper of one plain env in this process.

    ```python
    env.reset()
    score.restarted()
    ...  # Step the env until the episode ends.
    end = score.end()
    ```
    """

    def __init__(self, kind: StatisticsKind, wrapper: object) -> None:
        self._kind = kind
        self._wrapper = wrapper
        self._counters = attrgetter(*kind.counters)
        self._game: float | None = None
        """The game that the wrapper was counting when it was last read."""
        self._finished_before = 0
        """The games that had ended when the present score began."""

    @classmethod
    def of(cls, env: object) -> Self | None:
        """For the env's innermost statistics wrapper. None if it has none."""
        found = None
        while isinstance(env, gymnasium.Wrapper):
            for kind in STATISTICS_KINDS:
                if all(hasattr(env, name) for name in kind.marks):
                    found = cls(kind, env)
            env = env.env
        return found

    def _reading(self) -> Reading:
        return self._kind.read(*self._counters(self._wrapper))

    def end(self) -> GameEnd:
        """Call it after a step that ended the episode, and before the reset."""
        now = self._reading()
        finished = self._kind.finished(self._wrapper)
        count = finished.total - self._finished_before
        if count > max(len(finished.scores), 1):
            raise BatchError(
                f"An episode held {count} games, but RecordEpisodeStatistics keeps the scores of only "
                f"{len(finished.scores)}. Raise its buffer_length."
            )
        score = now.score
        if finished.scores:  # A wrapper further out may make one episode of several games.
            for back in range(int(finished.has_latest), count):
                score += one_reward(finished.scores[-1 - back])
        self._game = now.game
        return GameEnd(score, finished.has_latest)

    def is_same_game(self) -> bool:
        """Whether the wrapper still counts the game that it did at the last `end` or `restarted`."""
        return self._game is not None and self._reading().goes_on_with(self._game)

    def restarted(self) -> bool:
        """Call it after every reset. Returns whether the same game goes on, as after a lost life."""
        goes_on = self.is_same_game()
        if not goes_on:
            self._finished_before = self._kind.finished(self._wrapper).total
        self._game = self._reading().game
        return goes_on


class _Result(Protocol):
    env: int
    length: int


ResultT = TypeVar("ResultT", bound=_Result)


class Games(Generic[ResultT]):
    """Makes one result of a game whose lives are episodes. Each method returns the results that count from now on.

    A wrapper may end an episode while the game is not over. If the same game goes on after the reset, that was a lost
    life, and its steps are added to the game's. Otherwise it counts as an episode.
    """

    def __init__(self) -> None:
        self.in_doubt: dict[int, ResultT] = {}
        """By env, an episode that ended before its game did. The env's next reset tells whether it was a life."""
        self._earlier_steps: dict[int, int] = {}
        """By env, the steps of the lives that its present game has lost."""
        self._given_up: set[int] = set()
        """The envs whose game went on after it was abandoned. Other weights may have begun it, so it does not count."""

    @property
    def remembers_nothing(self) -> bool:
        """If so, an episode whose game is over counts as it is."""
        return not (self.in_doubt or self._earlier_steps or self._given_up)

    def note_end(self, result: ResultT, is_over: bool) -> list[ResultT]:
        result.length += self._earlier_steps.pop(result.env, 0)
        if is_over:
            return self._unless_given_up(result)
        self.in_doubt[result.env] = result
        return []

    def note_reset(self, env: int, game_goes_on: bool) -> list[ResultT]:
        result = self.in_doubt.pop(env, None)
        if result is None:
            self._earlier_steps.pop(env, None)
            self._given_up.discard(env)
            if game_goes_on:
                self._given_up.add(env)
        elif game_goes_on:
            self._earlier_steps[env] = result.length
        else:
            return self._unless_given_up(result)
        return []

    def _unless_given_up(self, result: ResultT) -> list[ResultT]:
        if result.env in self._given_up:
            self._given_up.remove(result.env)
            return []
        return [result]


class ReportedScores:
    """Gives the returns of an env, or of an agent, that has no statistics wrapper but may report scores in its info."""

    def __init__(self) -> None:
        self._saw_other_scale = False
        self._saw_no_score = False

    def choose(self, reward_sum: float, reported: float | None) -> float:
        """One episode's return. `reported` is its last `info["episode"]["r"]`, or None if it had none."""
        if reported is None:
            self._saw_no_score = True
        elif not math.isclose(reward_sum, reported, rel_tol=1e-3, abs_tol=1e-3):
            self._saw_other_scale = True
        if self._saw_other_scale and self._saw_no_score:
            raise BatchError(
                "Some episodes end with a score in info['episode']['r'] that is not the sum of their rewards, and "
                "others with none, so their returns cannot be compared. Give a score at every end, or use Gymnasium's "
                "RecordEpisodeStatistics, beneath any wrapper that changes rewards."
            )
        return reward_sum if reported is None else reported
