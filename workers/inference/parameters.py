"""ParameterServer: the newest weights of each policy, by version."""

import copy
import threading
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from headrace.core.checks import whole_number
from headrace.core.errors import HeadraceError, OptionError, OptionTypeError, ResourceError
from headrace.core.nest import Nest
from headrace.policies.spec import PolicySpec
from headrace.policies.strategy import StrategySpec


class NoWeightsError(HeadraceError, LookupError):
    """No weights were published for a policy."""


class VersionedWeights(NamedTuple):
    version: int
    weights: Nest


class ParameterServer:
    """Holds the newest weights of each member of each strategy, for a `RayInferenceWorkerSet` to read.

    It is thread-safe. Use it in this process, or as an actor: `ray.remote(ParameterServer).remote()`.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._weights: dict[tuple[str, str], VersionedWeights] = {}
        self._connector_states: dict[tuple[str, str], Nest] = {}

    def set_weights(
        self, spec_id: str, policy_id: str, weights: Nest, version: int | None = None, *, connector_state: Nest = None
    ) -> int:
        """Keeps a copy of a policy's weights in place of the last, and returns their version.

        Args:
            spec_id: The `id` of the policy's `StrategySpec`.
            policy_id: The member of that strategy. Each member has its own versions.
            weights: What the policy's `set_weights` takes.
            version: By default the next one, where the first is 0.
            connector_state: The statistics of the policy's connectors, which replace any earlier ones. They are kept
                only so that a server's `save` can store them with the policy.

        Raises:
            OptionError: `version` is not above the one that is held.
        """
        snapshot = copy.deepcopy(weights)
        with self._lock:
            newest = self._weights.get((spec_id, policy_id), VersionedWeights(-1, None)).version
            version = newest + 1 if version is None else whole_number("version", version, 0)
            if version <= newest:
                raise OptionError(f"version must rise: {policy_id!r} of {spec_id!r} is at {newest}, and got {version}.")
            self._weights[spec_id, policy_id] = VersionedWeights(version, snapshot)
            self._connector_states[spec_id, policy_id] = copy.deepcopy(connector_state)
        return version

    def get_weights(self, spec_id: str, policy_id: str, newer_than: int | None = None) -> VersionedWeights | None:
        """The named tuple `(version, weights)`, or None if that version is not above `newer_than`.

        The weights are the server's own copy, so do not write to them.

        Raises:
            LookupError: No weights were ever set for this policy. It is a `HeadraceError` too.
        """
        held = self._weights.get((spec_id, policy_id))
        if held is None:
            raise NoWeightsError(f"No weights are published for policy {policy_id!r} of spec {spec_id!r}.")
        return held if newer_than is None or held.version > newer_than else None

    def get_connector_state(self, spec_id: str, policy_id: str) -> Nest:
        """The `connector_state` that came with the policy's newest weights, or None."""
        return self._connector_states.get((spec_id, policy_id))


def ask(server: object, method: str, *args: object, timeout_s: float) -> Any:
    """Calls a method of a ParameterServer or of a stream's ServerManager, in this process or as an actor."""
    target = getattr(server, method)
    if not hasattr(target, "remote"):
        return target(*args)
    import ray

    from headrace.cluster.ray_session import current_session

    try:
        with current_session() as session:
            return session.get(target.remote(*args), timeout_s)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    except ray.exceptions.RayError as error:
        raise ResourceError(f"The parameter server is dead or does not answer: {error}") from error


class Update(NamedTuple):
    version: int
    tag: int
    """It differs whenever the weights do."""
    weights: Nest
    """None if the reader has them already."""


class Reader(ABC):
    """Where an inference server gets its policies' weights."""

    def policy_spec(self, strategy: StrategySpec) -> PolicySpec | None:
        """What the strategy's members are built from."""
        return strategy.policy_spec

    @abstractmethod
    def update(self, spec_id: str, policy_id: str, tag: int | None) -> Update: ...

    @abstractmethod
    def connector_state(self, spec_id: str, policy_id: str) -> Nest: ...


class ParameterReader(Reader):
    def __init__(self, server: object, timeout_s: float) -> None:
        if not hasattr(server, "get_weights"):
            raise OptionTypeError(f"parameter_server must be a ParameterServer or its actor, not {server!r}.")
        self._server = server
        self._timeout_s = timeout_s

    def update(self, spec_id: str, policy_id: str, tag: int | None) -> Update:
        newer = ask(self._server, "get_weights", spec_id, policy_id, tag, timeout_s=self._timeout_s)
        version, weights = newer or VersionedWeights(tag or 0, None)
        return Update(version, version, weights)

    def connector_state(self, spec_id: str, policy_id: str) -> Nest:
        return ask(self._server, "get_connector_state", spec_id, policy_id, timeout_s=self._timeout_s)
