"""A worker of the user's that is a Ray actor, called as if it were a plain object in this process."""

from typing import Any

import ray

from headrace.core.interfaces import Actor
from headrace.core.nest import Nest
from headrace.core.user_worker import takes_version


class ActorCaller:
    """Each call waits for its result, up to `timeout_s`. `set_weights` passes on the version if the actor names it."""

    def __init__(self, actor: Actor, timeout_s: float) -> None:
        self._actor = actor
        self._timeout_s = timeout_s
        self._takes_version: bool | None = None

    def _get(self, ref: "ray.ObjectRef[Any]") -> Any:
        return ray.get(ref, timeout=self._timeout_s)

    def sample(self) -> Any:
        return self._get(self._actor.sample.remote())

    def get_weights(self) -> Nest:
        return self._get(self._actor.get_weights.remote())

    def set_weights(self, weights: Nest, version: int = 0) -> None:
        if self._takes_version is None:
            self._takes_version = self._get(self._actor.__ray_call__.remote(_takes_version))
        keywords = {"version": version} if self._takes_version else {}
        self._get(self._actor.set_weights.remote(weights, **keywords))


def _takes_version(worker: Any) -> bool:
    return takes_version(worker.set_weights)
