"""Gives EnvPool's pools the seed of each reset. Left alone they ignore it, and all copies play the same episodes."""

from functools import partial
from typing import Any

from headrace.core.nest import Nest
from headrace.workers.envs.vector.layers import Vector


def is_pool(env: object, package: str = "envpool") -> bool:
    """Looks at the base classes, since a pool's own class is made at run time and names no module of EnvPool's."""
    modules = [f"{kind.__module__}." for kind in type(env).__mro__]
    return any(module.startswith(f"{package}.") for module in modules) and hasattr(env, "async_reset")


class SeededPool:
    """A pool takes its seed only when it is made. So each seed gets a new pool, to which the user's passes its calls.

    The user's object stays in its place, since wrappers may hold it anywhere.
    """

    def __init__(self, pool: Any) -> None:
        self._kind = type(pool)
        self._spec = pool.spec
        self._settings = {name: value for name, value in vars(pool).items() if name.startswith("_render")}
        self._playing: Any = None
        # `step` goes through `send` and `recv`.
        for method in ("send", "recv", "async_reset", "render"):
            vars(pool)[method] = partial(self._call, method)
        vars(pool)["reset"] = self._reset
        vars(pool)["close"] = partial(self._close, pool.close)
        self._seed = self._spec.config.seed

    def seed(self, seed: int) -> None:
        """Call it before a reset of all envs."""
        self._close_playing()
        self._seed = seed

    def _pool(self) -> Any:
        if self._playing is None:
            config = self._spec.config._replace(seed=self._seed)
            if "env_seed" in config._fields:  # An `env_seed` would override `seed`.
                config = config._replace(env_seed=[])
            self._playing = self._kind(type(self._spec)(config))
            vars(self._playing).update(self._settings)
        return self._playing

    def _call(self, method: str, *args: object, **kwargs: object) -> Nest:
        return getattr(self._pool(), method)(*args, **kwargs)

    def _reset(self, *args: object, seed: object = None, **kwargs: object) -> Nest:
        return self._pool().reset(*args, **kwargs)

    def _close_playing(self) -> None:
        if self._playing is not None:
            self._playing.close()
        self._playing = None

    def _close(self, close_original: Any, **kwargs: object) -> None:
        self._close_playing()
        close_original(**kwargs)


def seeded_pools(env: Vector) -> list[SeededPool]:
    """For the pool inside the wrappers, or those that a vector env of the user's holds as attributes."""
    core = env.unwrapped
    candidates = [core] if is_pool(core) else vars(core).values()
    pools = {id(pool): pool for pool in candidates if is_pool(pool)}
    return [SeededPool(pool) for pool in pools.values()]
