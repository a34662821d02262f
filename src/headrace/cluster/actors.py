"""Starts, calls and stops Ray actors."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from headrace.cluster.environment import actor_environment
from headrace.cluster.health import in_background, patiently
from headrace.cluster.hold import hold_ray
from headrace.cluster.ray_internals import is_current
from headrace.cluster.ray_session import RayShutDownError, current_session
from headrace.cluster.resources import Reserved, Room, check_resources, listed, other_nodes_for, own_group
from headrace.cluster.supervisor import Supervisor
from headrace.cluster.waiting import wait_for_calls
from headrace.core.errors import WorkerError
from headrace.core.interfaces import Actor

_KILL_S = 5.0
_FETCH_S = 5.0
_NODE_ANSWER_S = 20.0


def this_node() -> str:
    return ray.get_runtime_context().get_node_id()


def helper_launcher(cls: type, **options: object) -> Callable[..., Actor]:
    """As `launcher`, for actors that reserve no CPU and run on this process's node."""
    # Ray ignores a soft affinity for an actor that asks for no resources.
    here = NodeAffinitySchedulingStrategy(this_node(), soft=False)
    return launcher(cls, num_cpus=0, scheduling_strategy=here, **options)


def launcher(cls: type, **options: Any) -> Callable[..., Actor]:
    """Returns the function that starts an actor of this class, with these options of Ray's."""
    options["enable_task_events"] = False
    decorate: Callable[[type], Any] = ray.remote(**options)
    launch: Callable[..., Actor] = decorate(cls).remote
    return launch


def kill(actors: Sequence[Actor]) -> None:
    """Kills those that belong to the running Ray. `ray.kill` hangs if the GCS is lost, so the wait has a limit."""

    def kill_those_of_this_ray() -> None:
        with suppress(RayShutDownError), current_session():
            for actor in filter(is_current, actors):
                ray.kill(actor)

    if actors:
        killing = in_background(kill_those_of_this_ray)
        if wait([killing], _KILL_S).done:
            killing.result()


def supervise(launch: Callable[[], Actor], max_restarts: int, start_timeout_s: float) -> Supervisor[Actor]:
    """Starts an actor under a Supervisor, which kills it after a failure without calling its `close`."""
    return Supervisor(launch(), lambda actor, _: kill([actor]), lambda _: launch(), max_restarts, start_timeout_s)


@dataclass(frozen=True)
class Needs:
    """What one actor asks Ray for."""

    num_cpus: float
    num_gpus: float
    resources: Mapping[str, float]


class Actors:
    """Holds Ray open, and makes actors on it."""

    def __init__(self, address: str | None, num_cpus: float, wait_for_resources: bool) -> None:
        with ExitStack() as cleanup:
            self._embedded = cleanup.enter_context(hold_ray(address, num_cpus))
            self.session = current_session()
            """Use this object, and its actors, only inside `with session:`."""
            with self.session:
                self._group = own_group(num_cpus)
            self._cleanup = cleanup.pop_all()
        self._wait = wait_for_resources
        self._reserved: Reserved | None = None

    def _amounts(self, needs: Needs) -> dict[str, float]:
        # The embedded Ray's CPUs were counted at its start, and must not hold back a later resize or a second stream.
        amounts = {"CPU": 0 if self._embedded else needs.num_cpus, "GPU": needs.num_gpus, **needs.resources}
        return {name: amount for name, amount in amounts.items() if amount}

    def check(self, count: int, needs: Needs, role: str = "workers") -> None:
        if not self._wait:
            check_resources(count, self._amounts(needs), role, self._group)

    def reserve(self, count: int, needs: Needs, role: str, num_workers: int, worker_needs: Needs) -> None:
        """Checks that these actors and the workers fit together. Later checks count only the room beside them."""
        self.check(count, needs, role)
        if each := self._amounts(needs):
            reserved = Reserved(count, each, role, are_launched=False)
            if not self._wait:
                check_resources(num_workers, self._amounts(worker_needs), "workers", self._group, reserved)
            self._reserved = reserved._replace(are_launched=True)

    def shortage(self, count: int, needs: Needs, free: bool, *, is_reserved: bool = False) -> str | None:
        """What is missing, if `count` such actors could never fit, or if with `free` not one more fits now."""
        if not (each := self._amounts(needs)):
            return None
        room = Room.now(each, self._group, None if is_reserved else self._reserved)
        short = room.capacity < count or (free and not room.has_free(1))
        return f"it needs {listed(each)}, as each of the {count} does, but {room}" if short else None

    def capacity(self, needs: Needs) -> float:
        """How many such actors the cluster could hold beside the reserved ones."""
        each = self._amounts(needs)
        return Room.now(each, self._group, self._reserved).capacity if each else math.inf

    def hosts_without(self, needs: Needs, path: str) -> list[str]:
        """The hosts that lack this file, among those that could get such an actor. A silent or lost one is left out."""
        if self._embedded:
            return []
        hosts = patiently(lambda: other_nodes_for(self._amounts(needs), self._group))
        exists = ray.remote(lambda: os.path.exists(path))
        calls = {}
        for node_id, host in hosts.items():
            there = NodeAffinitySchedulingStrategy(node_id, soft=False)
            calls[exists.options(num_cpus=0, max_retries=0, scheduling_strategy=there).remote()] = host
        lacking = set()
        for call in wait_for_calls(calls, _NODE_ANSWER_S):
            with suppress(ray.exceptions.RayError):
                if not ray.get(call, timeout=_FETCH_S):
                    lacking.add(calls[call])
        return sorted(lacking)

    def options(self, needs: Needs, math_threads: int = 1) -> dict[str, object]:
        """Ray's options for an actor with these needs."""
        cpus = self._amounts(needs).get("CPU", 0)
        options: dict[str, object] = {"num_cpus": cpus, "num_gpus": needs.num_gpus, "resources": dict(needs.resources)}
        if self._group:
            options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(self._group)
        # The embedded Ray's processes inherit these, which spares them the start of a runtime environment.
        if not self._embedded or math_threads != 1:
            options["runtime_env"] = {"env_vars": actor_environment(math_threads)}
        return options

    def close(self) -> None:
        self._cleanup.close()


def silent_among(
    refs: "Mapping[Actor, ray.ObjectRef[None]]", method: str, timeout_s: float, check: Callable[[], None]
) -> list[Actor]:
    """Waits for each actor's call, and raises if the method does. Returns those that are dead or too slow."""
    ended = wait_for_calls(refs.values(), timeout_s, check)
    silent = []
    for actor, ref in refs.items():
        try:
            ray.get(ref, timeout=_FETCH_S if ref in ended else 0)
        except ray.exceptions.RayTaskError as error:
            raise WorkerError(f"{actor} failed in {method}(): {error}") from error
        except ray.exceptions.RayError:
            silent.append(actor)
    return silent


def stop(actors: Sequence[Actor], grace_s: float) -> list[Actor]:
    """Gives each actor `grace_s` to close, then kills it. Returns those that did not close.

    Actors outlive the GCS, so they are asked even if Ray is lost.
    """
    try:
        with suppress(RayShutDownError), current_session() as session:
            if all(map(is_current, actors)):
                return silent_among({actor: actor.close.remote() for actor in actors}, "close", grace_s, session.check)
        return list(actors)
    finally:
        kill(actors)
