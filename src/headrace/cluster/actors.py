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
from headrace.cluster.health import call_unless_ray_is_lost, in_background
from headrace.cluster.hold import hold_ray
from headrace.cluster.ray_internals import is_current
from headrace.cluster.ray_session import RayShutDownError, current_session
from headrace.cluster.resources import (
    Reserved,
    Room,
    check_resources,
    describe_amounts,
    other_nodes_for,
    placement_group_to_join,
)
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
    return Supervisor(
        launch(),
        stop=lambda actor, is_alive: kill([actor]),
        replace=lambda stopped: launch(),
        max_restarts=max_restarts,
        start_timeout_s=start_timeout_s,
    )


@dataclass(frozen=True)
class Needs:
    """What one actor asks Ray for."""

    num_cpus: float
    num_gpus: float
    resources: Mapping[str, float]


class Actors:
    """Keeps Ray running until `close()`, says whether actors fit on the cluster, and gives Ray's options for them."""

    def __init__(self, address: str | None, num_cpus: float, wait_for_resources: bool) -> None:
        with ExitStack() as cleanup:
            self._is_embedded = cleanup.enter_context(hold_ray(address, num_cpus))
            self.session = current_session()
            """Use this object, and its actors, only inside `with session:`."""
            with self.session:
                self._placement_group = placement_group_to_join(num_cpus)
            self._cleanup = cleanup.pop_all()
        self._waits_for_resources = wait_for_resources
        self._reserved: Reserved | None = None
        """The inference servers, whose room the workers must leave free."""

    def _amounts(self, needs: Needs) -> dict[str, float]:
        # The embedded Ray's CPUs were counted at its start, and must not hold back a later resize or a second stream.
        amounts = {"CPU": 0 if self._is_embedded else needs.num_cpus, "GPU": needs.num_gpus, **needs.resources}
        return {name: amount for name, amount in amounts.items() if amount}

    def check(self, count: int, needs: Needs, role: str = "workers") -> None:
        """Raises a ResourceError unless `count` more such actors fit, or the user has chosen to wait for room."""
        if not self._waits_for_resources:
            check_resources(count, self._amounts(needs), role, self._placement_group)

    def reserve(self, count: int, needs: Needs, role: str, num_workers: int, worker_needs: Needs) -> None:
        """Checks that these actors and the workers fit together. Later checks count only the room beside them."""
        self.check(count, needs, role)
        each = self._amounts(needs)
        if not each:
            return
        reserved = Reserved(count, each, role, are_launched=False)
        if not self._waits_for_resources:
            check_resources(num_workers, self._amounts(worker_needs), "workers", self._placement_group, reserved)
        self._reserved = reserved._replace(are_launched=True)

    def shortage(self, count: int, needs: Needs, free: bool, *, is_reserved: bool = False) -> str | None:
        """Words for what the cluster lacks, or None if it lacks nothing.

        Args:
            count: So many such actors must fit on the cluster if it is empty.
            needs: What each asks Ray for.
            free: Whether there must also be room for one more right now.
            is_reserved: Whether these are the actors that `reserve` was called for.
        """
        each = self._amounts(needs)
        if not each:
            return None
        room = Room.now(each, self._placement_group, None if is_reserved else self._reserved)
        if room.capacity < count or (free and not room.has_free(1)):
            return f"it needs {describe_amounts(each)}, as each of the {count} does, but {room}"
        return None

    def capacity(self, needs: Needs) -> float:
        """How many such actors the cluster could hold beside the reserved ones."""
        each = self._amounts(needs)
        return Room.now(each, self._placement_group, self._reserved).capacity if each else math.inf

    def hosts_without(self, needs: Needs, path: str) -> list[str]:
        """The hosts that lack this file, among those that could get such an actor. A silent or lost one is left out."""
        if self._is_embedded:
            return []
        hosts = call_unless_ray_is_lost(lambda: other_nodes_for(self._amounts(needs), self._placement_group))
        exists = ray.remote(lambda: os.path.exists(path))
        calls = {}
        for node_id, host in hosts.items():
            there = NodeAffinitySchedulingStrategy(node_id, soft=False)
            call = exists.options(num_cpus=0, max_retries=0, scheduling_strategy=there).remote()
            calls[call] = host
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
        if self._placement_group:
            options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(self._placement_group)
        # The embedded Ray's processes inherit these, which spares them the start of a runtime environment.
        if not self._is_embedded or math_threads != 1:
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
                calls = {actor: actor.close.remote() for actor in actors}
                return silent_among(calls, "close", grace_s, session.check)
        return list(actors)
    finally:
        kill(actors)
