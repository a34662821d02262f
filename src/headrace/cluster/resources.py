"""Says at once when a cluster, or the placement group that this process is in, is too small.

Ray itself would let the extra actors wait for ever.
"""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import ray
from ray.util.placement_group import PlacementGroup

from headrace.cluster import ray_internals
from headrace.cluster.health import call_unless_ray_is_lost
from headrace.cluster.nodes import describe_loss, lost_among
from headrace.core.errors import ResourceError

# For a few seconds after an actor has ended, Ray may still count its resources as taken.
_SETTLE_S = 4.0
_NODE_TABLE_S = 60.0
_ROUNDING = 1e-6


def placement_group_to_join(for_cpus: float) -> PlacementGroup | None:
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
    """Actors whose room is set aside, such as the inference servers. Other actors must fit into what is left."""

    num_actors: int
    each: Mapping[str, float]
    role: str
    are_launched: bool
    """Whether Ray has already taken their share out of the available resources."""


class Room(NamedTuple):
    """The room for actors that each need the amounts in `each`. Its `str` says so in words, for an error."""

    each: Mapping[str, float]
    available: Mapping[str, float]
    capacity: int
    """How many of them the nodes, or the bundles, could hold if empty."""
    in_group: bool
    lost_nodes: str
    """Names the nodes that have died, if any have."""
    reserved: Reserved | None = None

    @classmethod
    def now(cls, each: Mapping[str, float], group: PlacementGroup | None, reserved: Reserved | None = None) -> "Room":
        places, free = call_unless_ray_is_lost(lambda: _places_and_free(group))
        if reserved:
            places = _left_beside(reserved, places, each)
        capacity = sum(_capacity_of(each, place) for place in places)
        # Ray counts a placement group's resources under names of their own.
        suffix = f"_group_{group.id.hex()}" if group else ""
        available = {name: free.get(name + suffix, 0.0) for name in each}
        if reserved and not reserved.are_launched:
            available = _minus(available, reserved.each, reserved.num_actors)
        lost_nodes = call_unless_ray_is_lost(_describe_lost_nodes)
        return cls(each, available, capacity, group is not None, lost_nodes, reserved)

    def has_free(self, count: int) -> bool:
        return all(self.available[name] + _ROUNDING >= amount * count for name, amount in self.each.items())

    def __str__(self) -> str:
        whole, parts = ("placement group", "bundles") if self.in_group else ("cluster", "nodes")
        available = describe_amounts(self.available)
        room = f"the {whole} has {available} available, and its {parts} could hold {self.capacity} if empty"
        if reserved := self.reserved:
            room = f"beside {reserved.num_actors} {reserved.role} ({describe_amounts(reserved.each)} each) {room}"
        return f"{room}. {self.lost_nodes}" if self.lost_nodes else room


def _describe_lost_nodes() -> str:
    gcs = ray_internals.gcs_client()
    lost = lost_among(ray_internals.node_table(gcs, _NODE_TABLE_S))
    return describe_loss(lost, gcs.address) if lost else ""


def _capacity_of(each: Mapping[str, float], place: Mapping[str, float]) -> int:
    return min(int(place.get(name, 0) / amount + _ROUNDING) for name, amount in each.items())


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
        possible = [place for place in left if _capacity_of(reserved.each, place)]
        if possible:
            best = min(possible, key=displaced)
            left[left.index(best)] = _minus(best, reserved.each)
    return left


def _places_and_free(group: PlacementGroup | None) -> tuple[Sequence[Mapping[str, float]], Mapping[str, float]]:
    """The total resources of each place, which is a bundle of the group or else a node, and all that is free."""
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
    """Raises a ResourceError unless there is room for `count` actors that need `each`. `role` names them in it."""
    if not each or not count:
        return
    deadline = time.monotonic() + _SETTLE_S
    while True:
        room = Room.now(each, group, reserved)
        if room.capacity >= count and room.has_free(count):
            return
        if room.capacity < count or time.monotonic() > deadline:
            advice = (
                "or reserve a bundle for each: in Tune, with tune.PlacementGroupFactory"
                if group
                else "add nodes, or pass wait_for_resources=True to wait for an autoscaler"
            )
            needed = describe_amounts({name: amount * count for name, amount in each.items()})
            raise ResourceError(
                f"{count} {role} need {needed} ({describe_amounts(each)} each), but {room}. Ask for less, {advice}."
            )
        time.sleep(0.1)


def describe_amounts(amounts: Mapping[str, float]) -> str:
    return ", ".join(f"{amount:g} {name}" for name, amount in amounts.items())
