"""Says at once when a cluster, or the placement group that this process is in, is too small.

Ray itself would let the extra actors wait for ever.
"""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import ray
from ray.util.placement_group import PlacementGroup

from headrace.cluster import ray_internals
from headrace.cluster.health import patiently
from headrace.cluster.nodes import describe_loss, lost_among
from headrace.core.errors import ResourceError

# Ray's figures trail the actors that have just ended.
_SETTLE_S = 4.0
_NODE_TABLE_S = 60.0


def own_group(for_cpus: float) -> PlacementGroup | None:
    """The placement group that this process's actors join.

    They join this process's own group if it captures child tasks, as a Tune trial's does, or has `for_cpus` to spare.
    """
    context = ray.get_runtime_context()
    group = ray.util.get_current_placement_group()
    if group is None or context.should_capture_child_tasks_in_placement_group:
        return group
    own = context.get_assigned_resources().get("CPU", 0)  # type: ignore[no-untyped-call]
    spare = sum(bundle.get("CPU", 0) for bundle in group.bundle_specs) - own
    return group if spare >= for_cpus > 0 else None


class Reserved(NamedTuple):
    """Actors that come first, so that others must fit beside them."""

    num_actors: int
    each: Mapping[str, float]
    role: str
    are_launched: bool
    """Whether Ray has already taken their share out of the available resources."""


class Room(NamedTuple):
    """What there is for actors that need `each`."""

    each: Mapping[str, float]
    available: Mapping[str, float]
    capacity: int
    """How many of them the nodes, or the bundles, could hold if empty."""
    in_group: bool
    loss: str
    """Names the nodes that have died, if any have."""
    reserved: Reserved | None = None

    @classmethod
    def now(cls, each: Mapping[str, float], group: PlacementGroup | None, reserved: Reserved | None = None) -> "Room":
        places, free = patiently(lambda: _places_and_free(group))
        if reserved:
            places = _left_beside(reserved, places, each)
        capacity = sum(_capacity_of(each, place) for place in places)
        suffix = f"_group_{group.id.hex()}" if group else ""
        available = {name: free.get(name + suffix, 0.0) for name in each}
        if reserved and not reserved.are_launched:
            available = _minus(available, reserved.each, reserved.num_actors)
        return cls(each, available, capacity, group is not None, patiently(_describe_lost_nodes), reserved)

    def has_free(self, count: int) -> bool:
        return all(self.available[name] + 1e-6 >= amount * count for name, amount in self.each.items())

    def __str__(self) -> str:
        whole, parts = ("placement group", "bundles") if self.in_group else ("cluster", "nodes")
        available = listed(self.available)
        room = f"the {whole} has {available} available, and its {parts} could hold {self.capacity} if empty"
        if reserved := self.reserved:
            room = f"beside {reserved.num_actors} {reserved.role} ({listed(reserved.each)} each) {room}"
        return f"{room}. {self.loss}" if self.loss else room


def _describe_lost_nodes() -> str:
    gcs = ray_internals.gcs_client()
    lost = lost_among(ray_internals.node_table(gcs, _NODE_TABLE_S))
    return describe_loss(lost, gcs.address) if lost else ""


def _capacity_of(each: Mapping[str, float], place: Mapping[str, float]) -> int:
    return min(int(place.get(name, 0) / amount + 1e-6) for name, amount in each.items())


def _minus(place: Mapping[str, float], each: Mapping[str, float], count: int = 1) -> dict[str, float]:
    return {name: max(amount - count * each.get(name, 0), 0) for name, amount in place.items()}


def _left_beside(
    reserved: Reserved, places: Sequence[Mapping[str, float]], each: Mapping[str, float]
) -> list[Mapping[str, float]]:
    """What the places have left, once each reserved actor stands where it displaces the fewest that need `each`."""
    left = list(places)

    def displaced(place: Mapping[str, float]) -> int:
        return _capacity_of(each, place) - _capacity_of(each, _minus(place, reserved.each))

    for _ in range(reserved.num_actors):
        if possible := [place for place in left if _capacity_of(reserved.each, place)]:
            best = min(possible, key=displaced)
            left[left.index(best)] = _minus(best, reserved.each)
    return left


def _places_and_free(group: PlacementGroup | None) -> tuple[Sequence[Mapping[str, float]], Mapping[str, float]]:
    if group:
        return group.bundle_specs, ray.available_resources()
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    return nodes, ray.available_resources()


def other_nodes_for(each: Mapping[str, float], group: PlacementGroup | None) -> dict[str, str]:
    """By node id, the host names of the other nodes on which Ray could place an actor that needs `each`."""
    here = ray.get_runtime_context().get_node_id()
    nodes = [node for node in ray.nodes() if node["Alive"] and node["NodeID"] != here]  # type: ignore[no-untyped-call]
    hosts = {node["NodeID"]: node["NodeManagerHostname"] for node in nodes}
    if group:
        node_ids = ray.util.placement_group_table(group)["bundles_to_node_id"]
        places = [(node_ids[index], bundle) for index, bundle in enumerate(group.bundle_specs)]
    else:
        places = [(node["NodeID"], node["Resources"]) for node in nodes]
    possible = {node_id for node_id, place in places if not each or _capacity_of(each, place)}
    return {node_id: host for node_id, host in hosts.items() if node_id in possible}


def check_resources(
    count: int, each: Mapping[str, float], role: str, group: PlacementGroup | None, reserved: Reserved | None = None
) -> None:
    deadline = time.monotonic() + _SETTLE_S
    while each and count:
        room = Room.now(each, group, reserved)
        if room.capacity >= count and room.has_free(count):
            return
        if room.capacity < count or time.monotonic() > deadline:
            advice = (
                "or reserve a bundle for each: in Tune, with tune.PlacementGroupFactory"
                if group
                else "add nodes, or pass wait_for_resources=True to wait for an autoscaler"
            )
            needed = listed({name: amount * count for name, amount in each.items()})
            raise ResourceError(
                f"{count} {role} need {needed} ({listed(each)} each), but {room}. Ask for less, {advice}."
            )
        time.sleep(0.1)


def listed(amounts: Mapping[str, float]) -> str:
    return ", ".join(f"{amount:g} {name}" for name, amount in amounts.items())
