"""The layers of a vector env: its wrappers, and the env within them."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, TypeAlias

import gymnasium
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from headrace.core.nest import Nest
from headrace.core.spaces.values import Space

Vector: TypeAlias = VectorEnv[Any, Any, Any]


def close_all(envs: Sequence[Any]) -> None:
    """Closes each env in turn, also if the `close` of another raises."""
    with ExitStack() as cleanup:
        for env in reversed(envs):
            cleanup.callback(env.close)


class EnvCopies(VectorEnv[Any, Any, Any]):
    """Holds the plain envs that Headrace has made. It has no `step`, since a `PlainLoop` steps them."""

    autoreset_mode = AutoresetMode.SAME_STEP

    def __init__(self, envs: list[gymnasium.Env[Nest, Nest]]) -> None:
        self.envs = envs
        self.num_envs = len(envs)
        self.single_observation_space = envs[0].observation_space
        self.single_action_space = envs[0].action_space

    def close_extras(self, **options: object) -> None:
        close_all(self.envs)


class VectorAdapter(VectorEnv[Any, Any, Any]):
    """Gives Gymnasium's vector interface to `env`, a batch of envs that has another."""

    def __init__(self, env: Any, observation_space: Space, action_space: Space, mode: AutoresetMode) -> None:
        """The spaces are those of one env."""
        self.env = env
        self.num_envs = int(attribute(env, "num_envs"))
        self.single_observation_space = observation_space
        self.single_action_space = action_space
        self.autoreset_mode = mode
        self.metadata = {"autoreset_mode": mode}

    @property
    def unwrapped(self) -> Any:
        return self.env.unwrapped

    def reset(self, *, seed: Nest = None, options: Nest = None) -> Nest:
        return self.env.reset(seed=seed) if options is None else self.env.reset(seed=seed, options=options)

    def step(self, actions: Nest) -> Nest:
        return self.env.step(actions)

    def close_extras(self, **options: object) -> None:
        self.env.close()


class StandIn:
    """Takes a layer's place as the `env` of the wrapper around it. All but `step` and `reset` are the layer's own."""

    env: Any
    step: Callable[..., Nest]
    reset: Callable[..., Nest]

    def __init__(self, env: object, step: Callable[..., Nest], reset: Callable[..., Nest]) -> None:
        vars(self).update(env=env, step=step, reset=reset)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("env"), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.env, name, value)


def layers(env: object) -> list[Any]:
    """From the outermost wrapper inward. It stops at the first layer that is no wrapper of Gymnasium's or ours."""
    found = [env]
    while isinstance(env, VectorWrapper | gymnasium.Wrapper | VectorAdapter | StandIn):
        env = env.env
        found.append(env)
    return [layer for layer in found if not isinstance(layer, StandIn)]


def attribute(env: object, name: str) -> Any:
    """The attribute of the outermost layer that has it, or None. A plain env's wrapper passes no attribute on."""
    return next((getattr(layer, name) for layer in layers(env) if hasattr(layer, name)), None)


def plain_envs_in(env: Vector) -> list[Any]:
    """The single envs that a vector env steps in this process. Empty if it has none, as a native one."""
    core = env.unwrapped
    return list(core.envs) if isinstance(core, EnvCopies | SyncVectorEnv) else []


def users_env(env: Vector) -> Any:
    """The object that the user's callable returned, without any adapter of ours around it."""
    return env.env if isinstance(env, VectorAdapter) else env
