"""The wrappers of a vector env, and a way to see what one of them returns before the others change it."""

from collections.abc import Callable
from typing import Any, TypeAlias

from gymnasium.vector import SyncVectorEnv, VectorEnv, VectorWrapper

from headrace.core.nest import Nest

Vector: TypeAlias = VectorEnv[Any, Any, Any]


def layers(env: Vector) -> list[Vector]:
    """From the outermost wrapper to the env within them all."""
    found = [env]
    while isinstance(env, VectorWrapper):
        env = env.env
        found.append(env)
    return found if env is env.unwrapped else [*found, env.unwrapped]


def plain_envs_in(env: Vector) -> list[Any]:
    """The single envs that a vector env steps in this process. Empty if it has none, as a native one."""
    core = env.unwrapped
    return list(core.envs) if isinstance(core, SyncVectorEnv) else []


def users_env(env: Vector) -> Any:
    """The object that the user's callable returned, without any adapter of ours around it."""
    return env


def watch_steps(layer: Vector, see: Callable[..., None]) -> None:
    """From now on `see` gets the five values that each `step` of this layer returns."""
    step: Callable[..., Nest] = layer.step

    def watched(*args: object, **kwargs: object) -> Nest:
        result = step(*args, **kwargs)
        if len(result) == 5:  # Anything else is refused further out.
            see(*result)
        return result

    vars(layer)["step"] = watched


def watch_resets(layer: Vector, see: Callable[[Nest], None]) -> None:
    """From now on `see` gets an index of the envs that each `reset` of this layer is for."""
    reset: Callable[..., Nest] = layer.reset

    def watched(*args: object, **kwargs: Nest) -> Nest:
        see((kwargs.get("options") or {}).get("reset_mask", slice(None)))
        return reset(*args, **kwargs)

    vars(layer)["reset"] = watched
