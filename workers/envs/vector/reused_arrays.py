"""Refuses a same-step vector env whose resets overwrite its last observations before Headrace can copy them.

Gymnasium's AsyncVectorEnv and SuperSuit's vector envs keep what `step` returned across the reset, without a copy. That
is right unless the env's `reset` writes to it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from headrace.core import nest
from headrace.core.errors import OptionError
from headrace.core.nest import Array, Nest
from headrace.policies.spaces import Space
from headrace.workers.envs.info_keys import DEEPEST_INFO
from headrace.workers.envs.step_results import checked_result
from headrace.workers.envs.vector.loops import PlainLoop
from headrace.workers.envs.vector.stack import EnvStack
from headrace.workers.envs.vector.supersuit import games_in, is_supersuit

_TRIAL_STEPS = 8
_GYMNASIUM_CURE = (
    "Leave autoreset_mode out, since Gymnasium's default mode is safe. Or let env make one plain env, and give "
    "num_envs_per_worker and env_stepping='processes'."
)
_SUPERSUIT_CURE = "Let env return the PettingZoo env itself, and give num_envs_per_worker."


class ReuseCheck:
    """Tries an env in this process: the first at once, and another if its last observation looks overwritten.

    `trial` takes an env's index, and says whether its reset writes to what its step returned. It may raise.
    """

    def __init__(self, name: str, trial: Callable[[int], bool], cure: str, num_envs: int) -> None:
        self._name = name
        self._trial = trial
        self._cure = cure
        self._untried = set(range(num_envs))
        self._failures: dict[int, Exception] = {}
        self.attempt(0)

    def attempt(self, env: int) -> None:
        """Raises if the env overwrites. A trial that fails, as when a copy finds its port taken, decides nothing."""
        try:
            overwrites = self._trial(env)
        except Exception as error:
            self._failures[env] = error
            return
        if overwrites:
            raise OptionError(
                f"The env's reset() writes to the array or dict that its step() returned, or returns it again, so "
                f"{self._name} reports the wrong final observation or info. {self._cure}"
            )
        self._untried.discard(env)

    def check(self, ended: list[int], finals: Nest, obs: Nest) -> None:
        """After a step that ended episodes. `finals` has a row for each of them, and `obs` one for each env."""
        if not self._untried:
            return
        pairs = list(zip(nest.leaves(finals), nest.leaves(obs), strict=True))
        for row, env in enumerate(ended):
            # A part that has no axes is a number, which nothing can write to.
            looks_overwritten = any(last.ndim > 1 and np.array_equal(last[row], first[env]) for last, first in pairs)
            if not looks_overwritten:
                self._untried.discard(env)
            if env in self._untried and env not in self._failures:
                self.attempt(env)
            if env in self._untried:
                raise OptionError(
                    f"In {self._name}, a final observation equals the next episode's first, as it would if reset() "
                    f"had written to it. A trial could not rule that out: {self._failures[env]!r}. {self._cure}"
                ) from self._failures[env]


def reuse_check(stack: EnvStack) -> ReuseCheck | None:
    """None for a vector env that has no such fault, or whose envs nobody can try."""
    core = stack.core
    if is_supersuit(core):
        games = games_in(core)
        check = ReuseCheck("SuperSuit's vector env", partial(_try_game, games), _SUPERSUIT_CURE, core.num_envs)
        for env in range(1, len(games or ())):
            check.attempt(env)  # Now, since a trial plays on the vector env's own game.
        return check
    if not isinstance(core, SyncVectorEnv | AsyncVectorEnv) or isinstance(stack.loop, PlainLoop):
        return None
    if core.autoreset_mode is not AutoresetMode.SAME_STEP:
        return None
    name = f"a same-step {type(core).__name__}"
    return ReuseCheck(name, partial(_try_copy, core.env_fns), _GYMNASIUM_CURE, core.num_envs)


def _try_copy(makers: Sequence[Callable[[], gymnasium.Env[Nest, Nest]]], index: int) -> bool:
    with closing(makers[index]()) as env:
        obs, info = checked_result(2, "reset", env.reset(seed=0))
        env.action_space.seed(0)
        for _ in range(_TRIAL_STEPS):
            obs, _, terminated, truncated, info = env.step(_random_action(env.action_space, obs, info))
            if terminated or truncated:
                break
        return _is_overwritten(obs, info, env.reset)


def _try_game(games: list[Any] | None, index: int) -> bool:
    if games is None:
        raise LookupError("the games are in other processes")
    game = games[index]
    if index and game is games[index - 1]:
        return False  # Its first agent's trial has passed.
    obs, infos = game.reset(seed=0)
    for _ in range(_TRIAL_STEPS):
        actions = {one: _random_action(game.action_space(one), obs[one], infos.get(one)) for one in game.agents}
        obs, *_, infos = game.step(actions)
        if not game.agents:
            break
    return _is_overwritten(dict(obs), {agent: dict(info) for agent, info in infos.items()}, game.reset)


def _random_action(space: Space, obs: Nest, info: Nest) -> Nest:
    for holder in (obs, info):
        if isinstance(holder, Mapping) and "action_mask" in holder and isinstance(space, gymnasium.spaces.Discrete):
            return space.sample(np.asarray(holder["action_mask"], np.int8))
    return space.sample()


def _is_overwritten(obs: Nest, info: Nest, reset: Callable[[], Nest]) -> bool:
    before = [(path, np.array(value)) for path, value in _values((obs, info), ())]
    first_obs, _ = reset()
    after = dict(_values((obs, info), ()))
    if len(after) != len(before) or any(not _same(value, after.get(path)) for path, value in before):
        return True
    # A part that these few steps did not change may yet change in a whole episode.
    firsts = dict(_values(first_obs, ()))
    return any(_is_shared(value, firsts.get(path)) for path, value in _values(obs, ()))


def _values(value: Nest, path: tuple[object, ...]) -> Iterator[tuple[tuple[object, ...], Nest]]:
    """The numbers, strings and arrays of them in an observation or info, each with the keys that lead to it."""
    if isinstance(value, Mapping | tuple | list):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, item in items if len(path) <= DEEPEST_INFO else ():
            yield from _values(item, (*path, key))
    elif isinstance(value, int | float | str | np.generic | np.ndarray) and np.asarray(value).dtype != object:
        yield path, value


def _same(before: Array, after: Nest) -> bool:
    return after is not None and before.tobytes() == np.asarray(after).tobytes()


def _is_shared(last: Nest, first: Nest) -> bool:
    if not (isinstance(last, np.ndarray) and isinstance(first, np.ndarray)):
        return False
    return last.flags.writeable and np.shares_memory(last, first)
