"""Makes a user's own workers look like Headrace's, in the learner's process."""

from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

from headrace.core.errors import OptionError, OptionTypeError
from headrace.core.interfaces import (
    ALL_WEIGHTS,
    Actor,
    Batch,
    Evaluation,
    Fleet,
    FleetListener,
    FleetOwner,
    FleetSpec,
    HasWeights,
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


class _UserFleet:
    """Its actors are the user's: none is ever stopped or replaced."""

    def __init__(self, workers: Workers[Batch]) -> None:
        for method in ("local_worker", "remote_workers"):
            if not callable(getattr(workers, method, None)):
                raise OptionTypeError(f"workers needs a {method}() method, and {type(workers).__name__} has none.")
        self._actors = check_actors("workers.remote_workers()", list(workers.remote_workers()))
        num_envs, length = (getattr(workers, name, None) for name in ("num_envs_per_worker", "rollout_fragment_length"))
        self.spec = FleetSpec(num_envs if isinstance(num_envs, int) else 1, length if isinstance(length, int) else None)

    def members(self) -> list[Actor]:
        return self._actors

    def inline_worker(self) -> None:
        return None

    def index_of(self, member: Actor) -> None:
        return None

    def can_replace(self, member: Actor) -> bool:
        return False

    def stop(self, member: Actor, alive: bool) -> None:
        return None

    def shortage(self, member: Actor, late: bool) -> None:
        return None

    def claim_run(self, run: int) -> int:
        return run

    def replace(self, member: Actor) -> None:
        return None

    def subscribe(self, listener: FleetListener) -> Callable[[], None]:
        return lambda: None

    def evaluate(self, evaluation: Evaluation) -> NoReturn:
        raise OptionError("evaluate() needs a WorkerSet, since Headrace cannot make another of your own workers.")

    def delivers(self, policy_id: str) -> bool:
        return True

    def saved_settings(self) -> dict[str, object]:
        return {}

    def resume_settings(self, saved: Mapping[str, object]) -> None:
        if saved:
            raise OptionError(
                "resume_from holds settings of a WorkerSet's envs, which Headrace cannot give to your own workers. "
                f"To go on without them, pass resume_without={list(saved)}."
            )

    def flush_recording(self) -> None:
        return None

    def follow_league(self, timeout_s: float | None) -> None:
        return None


class _UserWeights(WeightsOwner):
    def __init__(self, local: HasWeights) -> None:
        self._local = local

    def prepare_broadcast(self, version: int, timeout_s: float | None) -> Mapping[PartKey, Nest]:
        return {ALL_WEIGHTS: self._local.get_weights()}

    def merge_connector_updates(self, updates: Sequence[Mapping[str, Nest]]) -> None:
        """It has no connectors that Headrace knows of."""
