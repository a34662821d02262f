"""ParameterServer: the newest weights of each policy, by version."""

import copy
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from headrace.core.checks import whole_number
from headrace.core.errors import OptionError, ResourceError
from headrace.core.interfaces import Part, Snapshot
from headrace.core.nest import Nest
from headrace.workers.inference.served_policies import CONNECTORS, VERSION, WEIGHTS, MemberId, NoWeightsError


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
            OptionError: `version` is not above the newest.
        """
        snapshot = copy.deepcopy(weights)
        with self._lock:
            earlier = self._weights.get((spec_id, policy_id))
            newest = earlier.version if earlier else -1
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
        newest = self._weights.get((spec_id, policy_id))
        if newest is None:
            raise NoWeightsError(f"No weights are published for policy {policy_id!r} of spec {spec_id!r}.")
        return newest if newer_than is None or newest.version > newer_than else None

    def get_connector_state(self, spec_id: str, policy_id: str) -> Nest:
        """The `connector_state` that came with the policy's newest weights, or None."""
        return self._connector_states.get((spec_id, policy_id))


class _LazyContent(NamedTuple):
    """Fits a value in this process to the `Serialized` protocol. `get` is called only if the part is loaded."""

    get: Callable[[], Nest]

    def load(self, writable: bool = True) -> Nest:
        return self.get()


class ParameterReader:
    """A WeightsReader for one policy of a ParameterServer, which is in this process or is an actor."""

    def __init__(self, server: object, member: MemberId, timeout_s: float) -> None:
        self._server = server
        self._member = member
        self._timeout_s = timeout_s

    def newer_than(self, version: int, needed: int = 0) -> Snapshot | None:
        newer = self._call("get_weights", None if version < 0 else version)
        if newer is None:
            return None
        newest, weights = newer
        getters: dict[str, Callable[[], Nest]] = {
            WEIGHTS: lambda: weights,
            VERSION: lambda: newest,
            CONNECTORS: partial(self._call, "get_connector_state"),
        }
        policy_id = self._member.policy_id
        return Snapshot(newest, {(kind, policy_id): Part(newest, _LazyContent(get)) for kind, get in getters.items()})

    def _call(self, method: str, *arguments: object) -> Any:
        target = getattr(self._server, method)
        if not hasattr(target, "remote"):
            return target(*self._member, *arguments)
        # A server in this process must work without importing Ray.
        import ray

        from headrace.cluster.ray_session import current_session
        from headrace.cluster.waiting import call_result

        try:
            with current_session() as session:
                return call_result(target.remote(*self._member, *arguments), self._timeout_s, session.check)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except ray.exceptions.RayError as error:
            raise ResourceError(f"The parameter server is dead or does not answer: {error}") from error

    def close(self) -> None:
        """The parameter server is its user's to close."""
