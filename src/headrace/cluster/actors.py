"""Starts and stops the Ray actors of a WorkerSet."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import ray

from headrace.cluster.embedded_ray import actor_environment, lease
from headrace.cluster.resources import check_resources
from headrace.core.errors import WorkerError

_NO_EVENTS: dict[str, Any] = {"enable_task_events": False}


@dataclass(frozen=True)
class Needs:
    """What one actor asks Ray for."""

    num_cpus: float
    num_gpus: float
    resources: Mapping[str, float]


class Actors:
    """Holds Ray open, and makes actors on it."""

    def __init__(self, address: str | None, num_cpus: float, wait_for_resources: bool) -> None:
        self._cleanup = ExitStack()
        self._embedded = self._cleanup.enter_context(lease(address, max(math.ceil(num_cpus), 1)))
        self._wait = wait_for_resources
        self._classes: dict[type, Any] = {}

    def check(self, count: int, needs: Needs, role: str = "workers") -> None:
        if not self._wait:
            cpus = 0 if self._embedded else needs.num_cpus
            check_resources(count, {"CPU": cpus, "GPU": needs.num_gpus, **needs.resources}, role)

    def options(self, needs: Needs, math_threads: int = 1) -> dict[str, Any]:
        """Ray's options for an actor with these needs."""
        # Its CPUs were counted at its start, and must not hold back a later resize or a second stream.
        cpus = 0 if self._embedded else needs.num_cpus
        options = _NO_EVENTS | {"num_cpus": cpus, "num_gpus": needs.num_gpus, "resources": dict(needs.resources)}
        # The embedded Ray's processes inherit these, which spares them the start of a runtime environment.
        if not self._embedded or math_threads != 1:
            options["runtime_env"] = {"env_vars": actor_environment(math_threads)}
        return options

    def start(self, cls: type, needs: Needs, kwargs: Mapping[str, Any], **options: Any) -> Any:
        if cls not in self._classes:
            self._classes[cls] = ray.remote(**_NO_EVENTS)(cls)
        return self._classes[cls].options(**self.options(needs), **options).remote(**kwargs)

    def call(self, actors: Sequence[Any], method: str, *args: Any, timeout_s: float) -> list[Any]:
        """Calls each actor, and raises if the method does. Returns those that are dead or did not answer in time."""
        refs = [getattr(actor, method).remote(*args) for actor in actors]
        ready = ray.wait(refs, num_returns=len(refs), timeout=timeout_s)[0] if refs else []
        silent = []
        for actor, ref in zip(actors, refs, strict=True):
            try:
                ray.get(ref, timeout=None if ref in ready else 0)
            except ray.exceptions.RayTaskError as error:
                raise WorkerError(f"{actor} failed in {method.strip('_')}(): {error}") from error
            except ray.exceptions.RayError:
                silent.append(actor)
        return silent

    def stop(self, actors: Sequence[Any], grace_s: float) -> list[Any]:
        """Gives each actor `grace_s` to close, then kills it. Returns those that did not close."""
        if not ray.is_initialized():
            return list(actors)
        try:
            return self.call(actors, "close", timeout_s=grace_s) if grace_s else list(actors)
        finally:
            for actor in actors:
                ray.kill(actor)

    def close(self) -> None:
        self._cleanup.close()
