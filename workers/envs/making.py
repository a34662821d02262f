"""Makes environments from what the user gave."""

import gc
import importlib
import importlib.util
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypeVar, overload
from weakref import WeakValueDictionary

import gymnasium
from gymnasium.envs.registration import EnvSpec

from headrace.core.checks import require
from headrace.core.errors import OptionError, OptionTypeError
from headrace.core.process.context import entered, worker_context
from headrace.core.spaces.values import Space
from headrace.workers.envs.adapters import adapter_class, describe_env
from headrace.workers.envs.async_pool import is_async_pool
from headrace.workers.envs.env_info import EnvInfo, MultiAgentEnv
from headrace.workers.envs.global_state import check_state
from headrace.workers.envs.single_from_vector import needs_vector, single_from_vector
from headrace.workers.envs.vector.atari import keeping_points
from headrace.workers.envs.vector.layers import Vector, close_all, plain_envs_in
from headrace.workers.envs.vector.making import (
    as_vector,
    checked_vector,
    is_native,
    is_vector,
    isolating_metadata,
    make_native,
    vector_of,
)

_EnvT = TypeVar("_EnvT")
_making_native = threading.Lock()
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


class MadeEnvs(NamedTuple):
    """A worker's envs, made in the calling thread."""

    singles: Sequence[Any]
    """The plain or PettingZoo envs among them. A native vector env has none."""
    vector: Vector | None = None
    """What steps them all. PettingZoo envs have none."""

    def describe(self) -> EnvInfo:
        if self.vector is None:
            return describe_env(self.singles[0], len(self.singles))
        spaces = self.vector.single_observation_space, self.vector.single_action_space
        return EnvInfo(self.vector.num_envs, {None: spaces}, steps_as_ready=is_async_pool(self.vector))

    def ownership(self) -> "Ownership":
        return Ownership(self.singles if self.singles or self.vector is None else [self.vector])

    def close(self) -> None:
        close_all(self.singles if self.vector is None else [self.vector])


def make_all(
    given: EnvLike, num_envs: int | None, *, just_one: bool = False, seeds_each: bool = False, any_size: bool = False
) -> MadeEnvs:
    """Makes a worker's envs.

    `just_one` spares the copies. With `seeds_each`, an id gives envs that can be reset one by one, with a seed. With
    `any_size`, a vector env from a callable need not have `num_envs`.
    """
    count = 1 if just_one else num_envs or 1
    found = resolve(given)
    if isinstance(found, EnvSpec) and is_native(found, seeds_each):
        return _of_vector(checked_vector(_maybe_vector(0, partial(make_native, found, count))))
    factory = _factory_of(found)
    first = _maybe_vector(0, factory)
    if is_vector(first):
        first = as_vector(first)
        if not any_size and num_envs not in (None, first.num_envs):
            first.close()
            raise OptionError(
                f"num_envs_per_worker (num_envs) is {num_envs}, but env returns a vector env of {first.num_envs}. "
                "Leave the option out, or make them agree."
            )
        return _of_vector(first)
    check_single(first)
    copies = [first]
    with ExitStack() as on_failure:
        on_failure.callback(MadeEnvs(copies).close)
        for index in range(1, count):
            copies.append(_maybe_vector(index, factory))
        made = MadeEnvs(copies, vector_of(copies) if isinstance(first, gymnasium.Env) else None)
        on_failure.pop_all()
    return made


def make_single(given: EnvLike, env_index: int, env_stepping: str) -> Any:
    """One plain or PettingZoo env, for a thread or process of its own. Several threads may call it at once."""
    found = resolve(given)
    if isinstance(found, EnvSpec) and needs_vector(found):
        with _as_env(env_index):
            return make_single_native(found)
    with _as_env(env_index):
        env = _factory_of(found)()
    if is_vector(env):
        env.close()
        raise OptionError(
            f"env_stepping={env_stepping!r} steps each env by itself, but env returns the vector env "
            f"{type(env).__name__}, whose envs step together. Let env make one plain env and give "
            "num_envs_per_worker, or leave env_stepping out."
        )
    check_single(env)
    return env


def make_single_native(spec: EnvSpec) -> gymnasium.Env[Any, Any]:
    """One plain env, made from the id's native vector env. Several threads may call it at once."""
    with _making_native, keeping_points():
        return isolating_metadata(partial(single_from_vector, spec))


def _of_vector(vector: Vector) -> MadeEnvs:
    return MadeEnvs(plain_envs_in(vector), vector)


def _factory_of(found: EnvLike) -> Callable[[], Any]:
    return partial(gymnasium.make, found) if isinstance(found, str | EnvSpec) else found


def check_single(env: object) -> None:
    """Raises unless there is an adapter for the env."""
    adapter_class(env)


def _as_env(env_index: int) -> AbstractContextManager[None]:
    context = worker_context()
    seed = None if context.seed is None else context.seed + env_index
    return entered(replace(context, env_index=env_index, seed=seed))


def _maybe_vector(env_index: int, make_one: Callable[[], _EnvT]) -> _EnvT:
    """Makes an env that may be a vector env. Meanwhile it changes globals of Gymnasium and ALE, for all threads."""
    with _as_env(env_index), keeping_points():
        return isolating_metadata(make_one)


class Ownership:
    """Marks env objects as one worker's, so that no other steps them. It ends when it is closed or forgotten."""

    _holders: ClassVar["WeakValueDictionary[int, Ownership]"] = WeakValueDictionary()
    _lock = threading.RLock()

    def __init__(self, envs: Sequence[object]) -> None:
        cores = [getattr(env, "unwrapped", env) for env in envs]
        self._envs = {id(core): core for core in cores}
        if any(key in self._holders for key in self._envs):
            gc.collect()  # A worker that was dropped without close() may linger in a cycle.
        with self._lock:
            if len(self._envs) < len(envs) or any(key in self._holders for key in self._envs):
                raise OptionError(
                    "env returned the same environment object twice, so two streams of steps would share its state. "
                    "It must make a new one at each call: write `lambda: MyEnv()`, not `lambda: env`."
                )
            self._holders.update(dict.fromkeys(self._envs, self))

    def close(self) -> None:
        while self._envs:
            key, _ = self._envs.popitem()
            del self._holders[key]


def inspect_env(
    env: EnvLike, num_envs: int | None = None, with_state: bool = False, env_stepping: str = "lockstep"
) -> EnvInfo:
    """Makes just one env, and closes it again. `with_state` raises unless a PettingZoo env's state can be read."""
    if env_stepping == "lockstep":
        made = make_all(env, num_envs, just_one=True)
    else:
        made = MadeEnvs([make_single(env, 0, env_stepping)])
    with closing(made):
        info = made.describe()
        if with_state and info.multi_agent:
            check_state(made.singles[0])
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
    info = inspect_env(env)
    if not info.multi_agent:
        return info.spaces[None]
    observations = {agent: space for agent, (space, _) in info.spaces.items()}
    actions = {agent: space for agent, (_, space) in info.spaces.items()}
    return observations, actions
