"""Makes environments from what the user gave."""

import copy
import importlib
import importlib.util
import sys
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeAlias, TypeVar

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from headrace.core.checks import require
from headrace.core.errors import OptionError, OptionTypeError
from headrace.policies.spaces import Space

Agent: TypeAlias = Hashable
_Obs = TypeVar("_Obs")
_Action = TypeVar("_Action")


class MultiAgentEnv(Protocol):
    """What PettingZoo's two kinds of env have in common.

    PettingZoo has no types, so a subclass of its envs fits anything. Overloads therefore try this protocol first.
    """

    @property
    def possible_agents(self) -> Collection[Agent]: ...

    def observation_space(self, agent: Any) -> Space: ...

    def action_space(self, agent: Any) -> Space: ...

    def close(self) -> None: ...


Vector: TypeAlias = VectorEnv[Any, Any, Any]
SingleAgentEnvLike: TypeAlias = str | EnvSpec | Callable[[], gymnasium.Env[Any, Any] | Vector]
MultiAgentEnvLike: TypeAlias = Callable[[], MultiAgentEnv]
EnvLike: TypeAlias = SingleAgentEnvLike | MultiAgentEnvLike


@dataclass(frozen=True)
class EnvInfo:
    num_envs: int
    spaces: dict[Agent, tuple[Space, Space]]
    """Each agent's observation and action space. A single-agent env has the one agent None."""

    @property
    def multi_agent(self) -> bool:
        return None not in self.spaces


def resolve(env: EnvLike) -> EnvLike:
    """Looks an id up here, so that it works in workers even if only this process registered it."""
    if isinstance(env, EnvSpec):
        return env
    if isinstance(env, str):
        module, _, name = env.rpartition(":")
        try:
            if module:
                importlib.import_module(module)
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
    return str(env.id if isinstance(env, EnvSpec) else getattr(env, "__name__", "env")).strip("<>")


def make(given: EnvLike, num_envs: int | None, *, just_one: bool = False) -> Vector | list[MultiAgentEnv]:
    """A vector env, or a list of PettingZoo envs. `just_one` spares the copies."""
    count, found = 1 if just_one else num_envs or 1, resolve(given)
    if isinstance(found, EnvSpec) and found.vector_entry_point is not None and not found.additional_wrappers:
        make_vec = partial(gymnasium.make_vec, found, count, vectorization_mode="vector_entry_point")
        # ALE would start a thread for each env.
        return make_vec(num_threads=1) if str(found.vector_entry_point).startswith("ale_py") else make_vec()
    env: Callable[[], Any] = partial(gymnasium.make, found) if isinstance(found, str | EnvSpec) else found
    first = env()
    if isinstance(first, VectorEnv):
        if num_envs not in (None, first.num_envs):
            first.close()
            raise OptionError(
                f"num_envs_per_worker (num_envs) is {num_envs}, but env returns a vector env of {first.num_envs}. "
                "Leave the option out, or make them agree."
            )
        return _keeping_final_obs(first)
    if isinstance(first, gymnasium.Env):
        makers = [lambda: first, *[env] * (count - 1)]
        return _keeping_final_obs(SyncVectorEnv(makers, copy=False, autoreset_mode=AutoresetMode.SAME_STEP))
    pettingzoo = sys.modules.get("pettingzoo")
    if pettingzoo and isinstance(first, pettingzoo.AECEnv | pettingzoo.ParallelEnv):
        return [first, *(env() for _ in range(count - 1))]
    raise OptionTypeError(f"env must return a Gymnasium Env or VectorEnv, or a PettingZoo env, not {first!r}.")


class _CopyFinalObs(gymnasium.Wrapper[_Obs, _Action, _Obs, _Action]):
    def step(self, action: _Action) -> Any:
        result = self.env.step(action)
        return (copy.deepcopy(result[0]), *result[1:]) if result[2] or result[3] else result


def _keeping_final_obs(vector: Vector) -> Vector:
    """In same-step mode Gymnasium keeps the env's own array as `final_obs`, and the reset may then write to it."""
    inner = vector.unwrapped
    if isinstance(inner, SyncVectorEnv) and inner.autoreset_mode is AutoresetMode.SAME_STEP:
        inner.envs = [_CopyFinalObs(env) for env in inner.envs]
    return vector


def describe(made: Vector | list[MultiAgentEnv]) -> EnvInfo:
    if isinstance(made, list):
        game = made[0]
        return EnvInfo(len(made), {a: (game.observation_space(a), game.action_space(a)) for a in game.possible_agents})
    return EnvInfo(made.num_envs, {None: (made.single_observation_space, made.single_action_space)})


def close(made: Vector | list[MultiAgentEnv]) -> None:
    for env in made if isinstance(made, list) else [made]:
        env.close()


def autoreset_mode(env: Vector) -> AutoresetMode:
    # `metadata` is often a class attribute that another env has written to, so the attribute comes first.
    mode = getattr(env, "autoreset_mode", None) or getattr(env.unwrapped, "autoreset_mode", None)
    return AutoresetMode(mode or env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
