"""Refuses a same-step vector env whose resets overwrite its last observations before Headrace can copy them.

Gymnasium's AsyncVectorEnv and SuperSuit's vector envs keep what `step` returned across the reset, without a copy. That
is right unless the env's `reset` writes to it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from enum import Enum, auto
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from headrace.core import nest
from headrace.core.errors import OptionError
from headrace.core.nest import Array, Nest
from headrace.core.spaces.values import Space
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


class _ResetEffect(Enum):
    """What an env's `reset` does with the observation and info of its last step."""

    LEAVES = auto()
    OVERWRITES = auto()
    KEEPS_ARRAY = auto()
    """The env returns one array again and again, which stayed the same in the trial. It may be a constant."""


class ReuseCheck:
    """Tries an env in this process: the first at once, and another if its last observation looks overwritten.

    `trial` takes an env's index. It may raise.
    """

    def __init__(self, name: str, trial: Callable[[int], _ResetEffect], cure: str) -> None:
        self._name = name
        self._trial = trial
        self._cure = cure
        self._effects: dict[int, _ResetEffect | Exception] = {}
        self.attempt(0)

    def attempt(self, env: int) -> None:
        """Raises if the env overwrites. A trial that fails, as when a copy finds its port taken, decides nothing."""
        try:
            self._effects[env] = self._trial(env)
        except Exception as error:
            self._effects[env] = error
        if self._effects[env] is _ResetEffect.OVERWRITES:
            raise self._refusal()

    def _refusal(self) -> OptionError:
        return OptionError(
            f"The env's reset() writes to the array or dict that its step() returned, so {self._name} reports the "
            f"wrong final observation or info. {self._cure}"
        )

    def check(self, ended: list[int], finals: Nest, before: Nest, after: Nest) -> None:
        """`finals` has a row for each env that `ended`. `before` and `after` are the observations around that step."""
        for row, env in enumerate(ended):
            if self._effects.get(env) is _ResetEffect.LEAVES:
                continue
            # A part without axes of its own is a number, which nothing can write to.
            suspects = [
                (final[row], previous[env])
                for final, previous, first in zip(*map(nest.leaves, (finals, before, after)), strict=True)
                if final.ndim > 1 and np.array_equal(final[row], first[env])
            ]
            if not suspects:
                self._effects[env] = _ResetEffect.LEAVES
            elif env not in self._effects:
                self.attempt(env)
            effect = self._effects[env]
            if isinstance(effect, Exception):
                raise OptionError(
                    f"In {self._name}, a final observation equals the next episode's first, as it would if reset() "
                    f"had written to it. A trial could not rule that out: {effect!r}. {self._cure}"
                ) from effect
            if effect is _ResetEffect.KEEPS_ARRAY and not all(np.array_equal(*pair) for pair in suspects):
                raise self._refusal()


def reuse_check(stack: EnvStack) -> ReuseCheck | None:
    """None for a vector env that has no such fault, or whose envs nobody can try."""
    core = stack.core
    if is_supersuit(core):
        games = games_in(core)
        check = ReuseCheck("SuperSuit's vector env", partial(_try_game, games, {}), _SUPERSUIT_CURE)
        for env in range(1, len(games or ())):
            check.attempt(env)  # Tried before sampling begins, since a trial plays on the vector env's own game.
        return check
    if not isinstance(core, SyncVectorEnv | AsyncVectorEnv) or isinstance(stack.loop, PlainLoop):
        return None
    if core.autoreset_mode is not AutoresetMode.SAME_STEP:
        return None
    name = f"a same-step {type(core).__name__}"
    return ReuseCheck(name, partial(_try_copy, core.env_fns), _GYMNASIUM_CURE)


def _try_copy(makers: Sequence[Callable[[], gymnasium.Env[Nest, Nest]]], index: int) -> _ResetEffect:
    with closing(makers[index]()) as env:
        obs, info = checked_result(2, "reset", env.reset(seed=0))
        env.action_space.seed(0)
        for _ in range(_TRIAL_STEPS):
            previous = obs
            obs, _, terminated, truncated, info = env.step(_random_action(env.action_space, obs, info))
            if terminated or truncated:
                break
        return _effect_of_reset(previous, obs, info, env.reset)


def _try_game(games: list[Any] | None, tried: dict[int, _ResetEffect], index: int) -> _ResetEffect:
    """All agents of a game share its trial, which `tried` keeps by the game's id."""
    if games is None:
        raise LookupError("the games are in other processes")
    game = games[index]
    if id(game) not in tried:
        tried[id(game)] = _play_game(game)
    return tried[id(game)]


def _play_game(game: Any) -> _ResetEffect:
    obs, infos = game.reset(seed=0)
    for _ in range(_TRIAL_STEPS):
        actions = {one: _random_action(game.action_space(one), obs[one], infos.get(one)) for one in game.agents}
        previous = dict(obs)
        obs, *_, infos = game.step(actions)
        if not game.agents:
            break
    return _effect_of_reset(previous, dict(obs), {agent: dict(info) for agent, info in infos.items()}, game.reset)


def _random_action(space: Space, obs: Nest, info: Nest) -> Nest:
    for holder in (obs, info):
        if isinstance(holder, Mapping) and "action_mask" in holder and isinstance(space, gymnasium.spaces.Discrete):
            return space.sample(np.asarray(holder["action_mask"], np.int8))
    return space.sample()


def _effect_of_reset(previous: Nest, obs: Nest, info: Nest, reset: Callable[[], Nest]) -> _ResetEffect:
    """`obs` and `info` are those of the last step, and `previous` is the observation before."""
    before = [(path, np.array(value)) for path, value in _values((obs, info), ())]
    reset()
    after = dict(_values((obs, info), ()))
    if len(after) != len(before) or any(not _same(value, after.get(path)) for path, value in before):
        return _ResetEffect.OVERWRITES
    earlier = dict(_values(previous, ()))
    is_kept = any(_is_shared(value, earlier.get(path)) for path, value in _values(obs, ()))
    return _ResetEffect.KEEPS_ARRAY if is_kept else _ResetEffect.LEAVES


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


def _is_shared(one: Nest, other: Nest) -> bool:
    return isinstance(one, np.ndarray) and isinstance(other, np.ndarray) and np.shares_memory(one, other)
