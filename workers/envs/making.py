"""Makes environments from what the user gave."""

import gc
import importlib
import importlib.util
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, TypeAlias, TypeVar, overload
from weakref import WeakValueDictionary

import gymnasium
from gymnasium.envs.registration import EnvSpec

from headrace.core.checks import require
from headrace.core.context import entered, worker_context
from headrace.core.errors import OptionError, OptionTypeError
from headrace.policies.spaces import Space
from headrace.workers.envs.adapters import describe_env
from headrace.workers.envs.env_info import EnvInfo, MultiAgentEnv
from headrace.workers.envs.global_state import check_state
from headrace.workers.envs.vector.atari import keeping_points
from headrace.workers.envs.vector.layers import Vector, plain_envs_in, users_env
from headrace.workers.envs.vector.making import (
    as_vector,
    checked,
    is_native,
    is_vector,
    native,
    sparing_metadata,
    vector_of,
)

_Made = TypeVar("_Made")
SingleAgentEnvLike: TypeAlias = str | EnvSpec | Callable[[], gymnasium.Env[Any, Any] | Vector]
MultiAgentEnvLike: TypeAlias = Callable[[], MultiAgentEnv]
EnvLike: TypeAlias = SingleAgentEnvLike | MultiAgentEnvLike


def resolve(env: EnvLike) -> EnvLike:
    """Looks an id up here, so that it works in workers even if only this process registered it."""
    if isinstance(env, EnvSpec):
        return env
    if isinstance(env, str):
        module, _, name = env.rpartition(":")
        try:
            if module:
                importlib.import_module(module)
            elif name.startswith(("MiniGrid-", "BabyAI-")) and name not in gymnasium.registry:
                importlib.import_module("minigrid")
            elif name not in gymnasium.registry and (name.startswith("ALE/") or importlib.util.find_spec("ale_py")):
                require("ale_py", "atari")
            return gymnasium.spec(name)
        except (gymnasium.error.Error, ModuleNotFoundError) as error:
            raise OptionError(f"env={env!r} is not a known Gymnasium id: {error}") from error
    if not callable(env):
        raise OptionTypeError(
            f"env must be a Gymnasium id or a callable that makes an environment, not {env!r}. "
            "Each worker needs its own, so pass something like `lambda: MyEnv()`."
        )
    return env


def name_of(env: EnvLike) -> str:
    if isinstance(env, str):
        return env
    return str(env.id if isinstance(env, EnvSpec) else getattr(env, "__name__", "env")).strip("<>")


def make(
    given: EnvLike, num_envs: int | None, *, just_one: bool = False, seeds_each: bool = False
) -> Vector | list[MultiAgentEnv]:
    """A vector env, or a list of PettingZoo envs. `just_one` spares the copies.

    With `seeds_each`, an id gives envs that can be reset one by one, with a seed.
    """
    count, found = 1 if just_one else num_envs or 1, resolve(given)
    if isinstance(found, EnvSpec) and is_native(found, seeds_each):
        return checked(_in_context(0, partial(native, found, count)))
    env: Callable[[], Any] = partial(gymnasium.make, found) if isinstance(found, str | EnvSpec) else found
    first = _in_context(0, env)
    if is_vector(first):
        if num_envs not in (None, first.num_envs):
            first.close()
            raise OptionError(
                f"num_envs_per_worker (num_envs) is {num_envs}, but env returns a vector env of {first.num_envs}. "
                "Leave the option out, or make them agree."
            )
        return as_vector(first)
    pettingzoo = sys.modules.get("pettingzoo")
    is_game = pettingzoo and isinstance(first, pettingzoo.AECEnv | pettingzoo.ParallelEnv)
    if not (is_game or isinstance(first, gymnasium.Env)):
        raise OptionTypeError(f"env must return a Gymnasium Env or VectorEnv, or a PettingZoo env, not {first!r}.")
    copies = [first]
    with ExitStack() as on_failure:
        on_failure.callback(close, copies)
        for index in range(1, count):
            copies.append(_in_context(index, env))
        made = vector_of(copies) if isinstance(first, gymnasium.Env) else copies
        on_failure.pop_all()
    return made


def _in_context(env_index: int, make_one: Callable[[], _Made]) -> _Made:
    context = worker_context()
    seed = None if context.seed is None else context.seed + env_index
    with entered(replace(context, env_index=env_index, seed=seed)), keeping_points():
        return sparing_metadata(make_one)


class Claim:
    """A worker's hold on its env objects, which ends when it is closed or forgotten."""

    _holders: ClassVar["WeakValueDictionary[int, Claim]"] = WeakValueDictionary()

    def __init__(self, made: Vector | list[MultiAgentEnv]) -> None:
        envs = made if isinstance(made, list) else plain_envs_in(made) or [users_env(made)]
        self._envs = {id(core): core for core in [getattr(env, "unwrapped", env) for env in envs]}
        if not self._envs.keys().isdisjoint(self._holders):
            gc.collect()  # A worker that was dropped without close() may linger in a cycle.
        if len(self._envs) < len(envs) or not self._envs.keys().isdisjoint(self._holders):
            raise OptionError(
                "env returned the same environment object twice, so two series of episodes would step one game. "
                "It must make a new one at each call: write `lambda: MyEnv()`, not `lambda: env`."
            )
        self._holders.update(dict.fromkeys(self._envs, self))

    def close(self) -> None:
        while self._envs:
            del self._holders[self._envs.popitem()[0]]


def describe(made: Vector | list[MultiAgentEnv]) -> EnvInfo:
    if isinstance(made, list):
        return describe_env(made[0], len(made))
    return EnvInfo(made.num_envs, {None: (made.single_observation_space, made.single_action_space)})


def look_at(env: EnvLike, num_envs: int | None = None, with_state: bool = False) -> EnvInfo:
    """Makes just one env, and closes it again. `with_state` raises unless a PettingZoo env's state can be read."""
    made = make(env, num_envs, just_one=True)
    try:
        info = describe(made)
        if with_state and isinstance(made, list):
            check_state(made[0])
    finally:
        close(made)
    return replace(info, num_envs=num_envs or info.num_envs)


@overload
def env_spaces(env: MultiAgentEnvLike) -> tuple[dict[Any, Space], dict[Any, Space]]: ...


@overload
def env_spaces(env: SingleAgentEnvLike) -> tuple[Space, Space]: ...


def env_spaces(env: EnvLike) -> tuple[object, object]:
    """The spaces of one env as Headrace makes it, for building a policy. It makes that env, and closes it again.

    For an Atari id they are not those of `gymnasium.make`, since Headrace uses ALE's own vector env, which
    preprocesses and stacks the frames.

    Args:
        env: Anything that `sample_stream` takes as `env`.

    Returns:
        `(observation_space, action_space)`. For a PettingZoo env, each is a dict by agent.
    """
    info = look_at(env)
    observations, actions = ({agent: pair[side] for agent, pair in info.spaces.items()} for side in (0, 1))
    return (observations, actions) if info.multi_agent else info.spaces[None]


def close(made: Vector | list[MultiAgentEnv]) -> None:
    for env in made if isinstance(made, list) else [made]:
        env.close()
