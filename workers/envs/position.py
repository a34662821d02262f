"""Says where an env was when it failed, so that the user can take it there again."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from headrace.core import nest
from headrace.core.nest import Array, Nest
from headrace.core.process.context import worker_context
from headrace.workers.envs.interfaces import News

IN_RESET = -1
"""The `steps` of an env whose reset has not answered yet."""
_OPENING = "It happened in "
_LONGEST_ACTION = 1000
_LONGEST_LIST = 3000
"""Both in characters. A list of envs ends with the line that passes its limit."""
_MOST_LOGGED_STEPS = 256


class Position:
    """One env's latest seed, its episodes since that seed, and the steps of its present episode.

    Its owner keeps it up to date, and makes a text of it only after an error.
    """

    __slots__ = ("_episode", "_name", "_seed", "news", "steps")

    def __init__(self, env: int) -> None:
        self._name = f"env {env} of worker {worker_context().worker_index}"
        self._seed: int | None = None
        self._episode = -1
        self.steps = 0
        self.news: News | None = None
        """For an env behind an adapter, its last news. That names the agents whom the next actions are for."""

    def note_reset(self, seed: int | None) -> None:
        """Call it before each reset."""
        self.steps = 0
        if seed is None:
            self._episode += 1
        else:
            self._seed = seed
            self._episode = 0

    def in_reset(self) -> str:
        return _described(self._name, self._seed, self._episode, IN_RESET, None)

    def in_step(self, action: Nest) -> str:
        """With `news`, `action` is the adapter's list of actions."""
        if self.news is not None:
            action = _by_agent(self.news, action)
        return _described(self._name, self._seed, self._episode, self.steps, action)


class Positions:
    """The same in arrays, for envs that one call steps or resets. Such a call does not say which of them failed.

    It begins with all envs in the reset with `seed`. Its owner adds 1 to `steps` for each answer, also to a reset.
    """

    def __init__(self, num_envs: int, seed: int | None) -> None:
        self._name = f"the vector env of worker {worker_context().worker_index}"
        self._seeds = [seed] * num_envs
        self.episodes = np.zeros(num_envs, np.int64)
        self.steps = np.full(num_envs, IN_RESET)

    def note_resets(self, envs: Array, seeds: Mapping[int, int | None]) -> None:
        """Call it before these envs are reset. `seeds` need name only those that get one."""
        self.episodes[envs] += self.steps[envs] != IN_RESET  # An env that was due for a reset has been counted.
        self.steps[envs] = IN_RESET
        for env, seed in seeds.items():
            if seed is not None:
                self._seeds[env] = seed
                self.episodes[env] = 0

    def in_call(self, call: str, envs: Array, action_of: Callable[[int], Nest] | None = None) -> str:
        """A line for each of the call's `envs`. `action_of` is asked only about those that are in a step."""
        lines: list[str] = []
        for env in envs.tolist():
            if sum(map(len, lines)) > _LONGEST_LIST:
                lines.append(f"and {len(envs) - len(lines):,} more")
                break
            steps = self.steps.item(env)
            action = action_of(env) if action_of and steps != IN_RESET else None
            lines.append(_described(f"env {env}", self._seeds[env], self.episodes.item(env), steps, action))
        return "\n  ".join([f"{self._name}, in {call}, for", *lines])


class LockstepPositions:
    """Keeps the `Positions` of a vector env whose every step is for all its envs.

    A step only logs its end flags, since counting at once would slow a quick env by several percent.
    """

    def __init__(self, num_envs: int, steps_after_end: int | None) -> None:
        """`steps_after_end` is the `steps` of an env that has just ended. None if the env does not reset itself."""
        self._envs = np.arange(num_envs)
        self._steps_after_end = steps_after_end
        self.note_seed(None)

    def note_seed(self, seed: int | None) -> None:
        """Call it before a reset of all envs with this seed."""
        self._positions = Positions(len(self._envs), seed)
        self._seed = seed
        self._num_steps = 0
        self._flags: list[bytes] = []
        """For each step that is not counted yet, its terminateds and then its truncateds."""

    def note_resets(self, envs: Array, seeds: Mapping[int, int | None]) -> None:
        self._count_logged_steps()
        self._positions.note_resets(envs, seeds)

    def note_resets_done(self, envs: Array) -> None:
        self._positions.steps[envs] = 0

    def note_step(self, terminateds: Array, truncateds: Array) -> None:
        self._num_steps += 1
        if self._steps_after_end is None:
            self._positions.steps += 1
            return
        self._flags.append(np.asarray(terminateds, bool).tobytes() + np.asarray(truncateds, bool).tobytes())
        if len(self._flags) == _MOST_LOGGED_STEPS:
            self._count_logged_steps()

    def _count_logged_steps(self) -> None:
        count = len(self._flags)
        if not count:
            return
        width = len(self._envs)
        flags = np.frombuffer(b"".join(self._flags), bool).reshape(count, 2, width)
        self._flags = []
        ticks, envs = np.divmod(np.flatnonzero(flags[:, 0] | flags[:, 1]), width)
        positions = self._positions
        positions.episodes += np.bincount(envs, minlength=width)
        positions.steps += count
        positions.steps[envs] = self._steps_after_end + (count - 1 - ticks)  # Of an env's several ends, the last stays.

    def in_reset(self, envs: Array) -> str:
        return self._positions.in_call("a reset", envs)

    def in_step(self, actions: Nest) -> str:
        self._count_logged_steps()
        call = f"step {self._num_steps} {_origin(self._seed)}"
        return self._positions.in_call(call, self._envs, partial(action_in_row, actions))


def add_position(error: BaseException, position: str) -> None:
    """Adds a note to the error, unless code nearer to the env has already."""
    if not any(str(note).startswith(_OPENING) for note in getattr(error, "__notes__", ())):
        error.add_note(f"{_OPENING}{position}.")


def action_in_row(actions: Nest, row: int) -> Nest:
    """A leaf without that row is given whole, since its shape may be what the env refused."""
    return nest.map_leaves(lambda leaf: leaf[row] if np.ndim(leaf) and row < len(leaf) else leaf, actions)


def _described(name: str, seed: int | None, episode: int, steps: int, action: Nest) -> str:
    if steps == IN_RESET:
        return f"{name}, in the reset for episode {episode} {_origin(seed)}"
    return f"{name}, in step {steps} of episode {episode} {_origin(seed)}, with the action {_shown(action)}"


def _origin(seed: int | None) -> str:
    return "since it was made" if seed is None else f"after reset(seed={seed})"


def _by_agent(news: News, actions: Nest) -> Nest:
    flags = zip(news.agents, news.terminateds, news.truncateds, strict=True)
    acting = [agent for agent, terminated, truncated in flags if not (terminated or truncated)]
    by_agent = dict(zip(acting, actions, strict=False))
    return by_agent.get(None, by_agent)


def _shown(action: Nest) -> str:
    """As Python's own numbers, since NumPy prints too few digits to repeat a step."""
    text = repr(_as_lists(action))
    return text if len(text) <= _LONGEST_ACTION else f"{text[:_LONGEST_ACTION]}..."


def _as_lists(value: Nest) -> Nest:
    if isinstance(value, dict):
        return {key: _as_lists(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_as_lists, value))
    return value.tolist() if hasattr(value, "tolist") else value
