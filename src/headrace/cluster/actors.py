"""Starts, calls and stops Ray actors."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from headrace.cluster.embedded_ray import actor_environment, lease
from headrace.cluster.resources import check_resources
from headrace.cluster.supervisor import Supervisor
from headrace.core.errors import ResourceError, WorkerError
from headrace.core.interfaces import Actor


def check_ray() -> None:
    # A call to a Ray that was shut down would start a new one, with its defaults.
    if not ray.is_initialized():
        raise ResourceError("Ray was shut down while the aggregator was open. Close the aggregator first.")


def this_node() -> str:
    return ray.get_runtime_context().get_node_id()


def helper_launcher(cls: type, **options: object) -> Callable[..., Actor]:
    """Starts actors that reserve no CPU, and prefer this process's node without insisting on it."""
    here = NodeAffinitySchedulingStrategy(this_node(), soft=True)
    return launcher(cls, num_cpus=0, scheduling_strategy=here, **options)


def launcher(cls: type, **options: Any) -> Callable[..., Actor]:
    """What starts an actor of this class, with these options of Ray's."""
    options["enable_task_events"] = False
    decorate: Callable[[type], Any] = ray.remote(**options)
    launch: Callable[..., Actor] = decorate(cls).remote
    return launch


def supervise(launch: Callable[[], Actor], max_restarts: int, start_timeout_s: float) -> Supervisor[Actor]:
    """Starts an actor that holds nothing worth closing."""
    return Supervisor(launch(), lambda actor, _: ray.kill(actor), lambda _: launch(), max_restarts, start_timeout_s)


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

    def check(self, count: int, needs: Needs, role: str = "workers") -> None:
        if not self._wait:
            cpus = 0 if self._embedded else needs.num_cpus
            check_resources(count, {"CPU": cpus, "GPU": needs.num_gpus, **needs.resources}, role)

    def options(self, needs: Needs, math_threads: int = 1) -> dict[str, object]:
        """Ray's options for an actor with these needs."""
        # Its CPUs were counted at its start, and must not hold back a later resize or a second stream.
        cpus = 0 if self._embedded else needs.num_cpus
        options: dict[str, object] = {"num_cpus": cpus, "num_gpus": needs.num_gpus, "resources": dict(needs.resources)}
        # The embedded Ray's processes inherit these, which spares them the start of a runtime environment.
        if not self._embedded or math_threads != 1:
            options["runtime_env"] = {"env_vars": actor_environment(math_threads)}
        return options

    def call(self, actors: Sequence[Actor], method: str, *args: object, timeout_s: float) -> list[Actor]:
        """Calls each actor, and raises if the method does. Returns those that are dead or did not answer in time."""
        refs = [getattr(actor, method).remote(*args) for actor in actors]
        ready = ray.wait(refs, num_returns=len(refs), timeout=timeout_s)[0] if refs else []
        silent = []
        for actor, ref in zip(actors, refs, strict=True):
            try:
                ray.get(ref, timeout=None if ref in ready else 0)
            except ray.exceptions.RayTaskError as error:
                raise WorkerError(f"{actor} failed in {method}(): {error}") from error
            except ray.exceptions.RayError:
                silent.append(actor)
        return silent

    def stop(self, actors: Sequence[Actor], grace_s: float) -> list[Actor]:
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
