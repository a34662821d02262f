"""How a stream's inference server follows the broadcasts."""

import math
import threading
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress

from headrace.cluster.channel import ChannelAddress, Connection
from headrace.core.interfaces import Actor, Part, PartKey, Snapshot
from headrace.core.nest import Nest
from headrace.policies.cloning import with_arrays
from headrace.policies.spec import PolicySpec
from headrace.policies.strategy import StrategySpec
from headrace.weights.relay import Inquiry
from headrace.workers.inference.parameters import NoWeightsError, Reader, Update, ask

REMOVED = "removed"
"""The kind of part which says that a policy will never be asked for again."""


class Subscription(Reader):
    """One call now and then tells of every policy. Each has the parts "spec", "weights" and "version".

    With `use_channel`, and the manager within reach, it calls only after something was published. While the
    manager is late, the server goes on with the weights that it has.
    """

    def __init__(self, manager: Actor, timeout_s: float, use_channel: bool) -> None:
        self._manager, self._timeout_s, self._use_channel = manager, timeout_s, use_channel
        self._lock = threading.RLock()
        self._held = Snapshot(-1, {})
        self._asked_at = -math.inf
        self._until_publish: Connection | None = None
        self._inquiry = Inquiry[tuple[Snapshot | None, ChannelAddress | None]]()
        self._versions: dict[str, tuple[int, int]] = {}
        self.outdated: deque[str] = deque()
        """Policies that the server has yet to forget: the removed ones, and those that it must build anew."""

    def refresh(self, unless_within_s: float = 0.0) -> None:
        """`unless_within_s` spares calls where nothing tells of a broadcast. One that is told of counts at once."""
        with self._lock:
            due = self._until_publish or time.monotonic() - self._asked_at >= unless_within_s
            if due and not self._known_current():
                self._ask()
                self._asked_at = time.monotonic()

    def _known_current(self) -> bool:
        if self._until_publish:
            try:
                self._until_publish.receive()
            except EOFError:
                self._stop_watching()
        return self._until_publish is not None

    def _ask(self) -> None:
        answer = self._inquiry.answer(lambda: self._manager.watch.remote(self._held.version, self._use_channel))
        newer, address = answer or (None, None)
        with suppress(OSError):  # It is out of reach, or there is more already. Either way, ask again next time.
            self._until_publish = Connection.to(address) if address else None
        self._take(newer)

    def _take(self, newer: Snapshot | None) -> None:
        if newer and newer.version > self._held.version:
            parts = {**self._held.parts, **newer.parts}
            if removed := {policy_id for kind, policy_id in newer.parts if kind == REMOVED}:
                parts = {key: part for key, part in parts.items() if key[1] not in removed}
                self._versions = {key: known for key, known in self._versions.copy().items() if key not in removed}
                self.outdated += removed
            before = self._held.parts
            self._held = Snapshot(newer.version, parts)
            renewed = [key for key in newer.parts if key in before and key in parts and key[0] == "spec"]
            self.outdated += [key[1] for key in renewed if parts[key].changed_at != before[key].changed_at]

    def _stop_watching(self) -> None:
        if connection := self._until_publish:
            self._until_publish = None
            connection.close()

    def close(self) -> None:
        self._use_channel = False
        self._stop_watching()

    def policy_ids(self) -> list[str]:
        with self._lock:
            self._take(ask(self._manager, "newer_than", self._held.version, timeout_s=self._timeout_s))
        return [policy_id for kind, policy_id in self._held.parts if kind == "spec"]

    def _parts(self, policy_id: str) -> Mapping[PartKey, Part]:
        if ("spec", policy_id) not in self._held.parts and policy_id not in self.policy_ids():
            raise NoWeightsError(f"No weights are published for policy {policy_id!r}.")
        return self._held.parts

    def strategy(self, policy_id: str) -> StrategySpec:
        """For the server to keep, so a copy in it lacks its arrays."""
        return StrategySpec(policy_id, [policy_id], [1.0], with_arrays(self._spec(policy_id), ()))

    def policy_spec(self, strategy: StrategySpec) -> PolicySpec:
        return self._spec(strategy.id)

    def _spec(self, policy_id: str) -> PolicySpec:
        spec: PolicySpec = self._parts(policy_id)["spec", policy_id].content.load()
        return spec

    def update(self, spec_id: str, policy_id: str, tag: int | None) -> Update:
        parts = self._parts(policy_id)
        (changed_at, weights), version = parts["weights", policy_id], parts["version", policy_id]
        if (known := self._versions.get(policy_id)) is None or known[0] != version.changed_at:
            known = self._versions[policy_id] = version.changed_at, version.content.load()
        return Update(known[1], changed_at, None if changed_at == tag else weights.load())

    def connector_state(self, spec_id: str, policy_id: str) -> Nest:
        part = self._parts(policy_id).get(("connectors", policy_id))
        return part and part.content.load()
