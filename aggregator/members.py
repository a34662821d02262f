"""The workers that a stream samples from, and the adapters that make a user's own actors look like Headrace's."""

import threading
from collections.abc import Callable, Mapping, Sequence

from headrace.core.errors import OptionError, OptionTypeError
from headrace.core.interfaces import (
    ALL_WEIGHTS,
    Actor,
    Batch,
    FaultLimits,
    Fleet,
    FleetListener,
    FleetOwner,
    FleetSpec,
    HasWeights,
    Member,
    PartKey,
    WeightsOwner,
    Workers,
)
from headrace.core.nest import Nest


def check_actors(name: str, actors: object) -> list[Actor]:
    if not isinstance(actors, Sequence | set):
        raise OptionTypeError(f"{name} must be a list of Ray actors, not {actors!r}.")
    if not actors:
        raise OptionError(f"There are no workers: {name} is empty.")
    from ray.actor import ActorHandle  # A stream without actors never imports Ray.

    for actor in actors:
        if not isinstance(actor, ActorHandle):
            raise OptionTypeError(f"{name} must hold Ray actors, not {actor!r}.")
    return list(actors)


def fleet_of(workers: Workers[Batch]) -> Fleet:
    return workers.as_fleet() if isinstance(workers, FleetOwner) else _UserFleet(workers)


def weights_owner_of(workers: Workers[Batch]) -> WeightsOwner:
    local = workers.local_worker()
    return local if isinstance(local, WeightsOwner) else _UserWeights(local)


class ActiveMembers:
    """The members that one stream samples from: its fleet's, but for what `reset` and failures have changed."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._lock = threading.Lock()
        self._left_out: set[Member] = set()
        self._added: list[Member] = []
        self._indices: dict[Actor, int] = {}
        """The indices of the actors that `choose` has added, so that an actor which comes back gets its old one."""
        self._of_fleet = fleet.members()
        """The fleet's members when `_members` was last worked out."""
        self._members = self._of_fleet

    def members(self) -> tuple[Member, ...]:
        """The same tuple for as long as none comes or goes."""
        if self._fleet.members() is not self._of_fleet:
            with self._lock:
                self._update()
        return self._members

    def _update(self) -> None:
        of_fleet = self._fleet.members()
        self._left_out.intersection_update(of_fleet)
        self._members = (*(member for member in of_fleet if member not in self._left_out), *self._added)
        self._of_fleet = of_fleet

    def choose(self, actors: Sequence[Actor]) -> None:
        """Makes exactly these actors active. They need not belong to the fleet."""
        with self._lock:
            of_fleet = self._fleet.members()
            known = {member.actor: member for member in (*of_fleet, *self._added)}
            self._left_out = {member for member in of_fleet if member.actor not in actors}
            self._added = [member for member in self._added if member.actor in actors]
            for actor in dict.fromkeys(actors):
                if actor not in known:
                    taken = [*(member.index for member in of_fleet), *self._indices.values()]
                    index = self._indices.setdefault(actor, max(taken, default=0) + 1)
                    self._added.append(Member(index, actor))
            self._update()

    def drop(self, member: Member) -> None:
        with self._lock:
            self._left_out.add(member)
            self._added = [other for other in self._added if other is not member]
            self._update()


class _UserFleet:
    """A fleet of the user's own actors: none is ever stopped or replaced."""

    def __init__(self, workers: Workers[Batch]) -> None:
        for method in ("local_worker", "remote_workers"):
            if not callable(getattr(workers, method, None)):
                raise OptionTypeError(f"workers needs a {method}() method, and {type(workers).__name__} has none.")
        actors = check_actors("workers.remote_workers()", list(workers.remote_workers()))
        self._members = tuple(Member(index, actor) for index, actor in enumerate(dict.fromkeys(actors), 1))
        num_envs = getattr(workers, "num_envs_per_worker", None)
        length = getattr(workers, "rollout_fragment_length", None)
        self.spec = FleetSpec(num_envs if isinstance(num_envs, int) else 1, length if isinstance(length, int) else None)

    def members(self) -> tuple[Member, ...]:
        return self._members

    def inline_worker(self) -> None:
        return None

    def subscribe(self, listener: FleetListener, limits: FaultLimits) -> Callable[[], None]:
        return lambda: None


class _UserWeights(WeightsOwner):
    def __init__(self, local: HasWeights) -> None:
        self._local = local

    def prepare_broadcast(self, version: int, timeout_s: float | None) -> Mapping[PartKey, Nest]:
        return {ALL_WEIGHTS: self._local.get_weights()}

    def merge_connector_updates(self, updates: Sequence[Mapping[str, Nest]]) -> None:
        """Does nothing: Headrace knows of no connectors in a user's own worker."""

    def check_acting(self, batch: Batch) -> None:
        """Does nothing: Headrace knows of no compiled policy in a user's own worker."""
