"""The inference server of a stream, and how it follows the broadcasts."""

import math
import pickle
import threading
import time
from typing import Any

import numpy as np
import ray

from headrace.policies.strategy import StrategySpec
from headrace.workers.inference.frames import DataFrame
from headrace.workers.inference.keeper import KEEPER, Shelved
from headrace.workers.inference.parameters import NoWeightsError, Reader, Update, VersionedWeights
from headrace.workers.inference.server import RayInferenceWorkerSet

_ASK_EVERY_S = 0.01


class Subscription(Reader):
    """One call now and then tells of every policy. Weights that are as before only get their new version."""

    def __init__(self, keeper: Any, timeout_s: float) -> None:
        super().__init__(keeper, timeout_s)
        self._lock = threading.RLock()
        self._serial = 0
        self._asked_at = -math.inf
        self._table: dict[str, tuple[VersionedWeights, Shelved]] = {}

    def refresh(self) -> list[str]:
        """Returns the ids of all policies."""
        with self._lock:
            self._serial, changes = self.ask("since", self._serial)
            self._table |= changes
            self._asked_at = time.monotonic()
            return list(self._table)

    def refresh_if_due(self) -> None:
        with self._lock:
            if time.monotonic() - self._asked_at >= _ASK_EVERY_S:
                self.refresh()

    def _entry(self, policy_id: str) -> tuple[VersionedWeights, Shelved]:
        if policy_id not in self._table:
            self.refresh()
        if policy_id not in self._table:
            raise NoWeightsError(f"No weights are published for policy {policy_id!r}.")
        return self._table[policy_id]

    def strategy(self, policy_id: str) -> StrategySpec:
        strategy: StrategySpec = ray.get(self._entry(policy_id)[1].ref, timeout=self._timeout_s)
        return strategy

    def update(self, spec_id: str, policy_id: str, tag: Any) -> Update:
        version, shelved = self._entry(policy_id)[0]
        newest = shelved.ref.hex()
        return Update(version, newest, None if newest == tag else ray.get(shelved.ref, timeout=self._timeout_s))


class StreamServer(RayInferenceWorkerSet):
    """Life `number` of the server `name`. It holds no episode, and is on the current weights from its first pass."""

    def __init__(self, name: str, number: int, namespace: str, entropy: int, timeout_s: float, **options: Any) -> None:
        seed = int(np.random.SeedSequence([entropy, number, *name.encode()]).generate_state(1)[0])
        self._subscription = Subscription(ray.get_actor(KEEPER, namespace), timeout_s)
        self._meeting = threading.Lock()
        super().__init__(name, None, None, self._subscription, None, timeout_s=timeout_s, seed=seed, **options)
        # The first policy may import a framework, which must not count against a caller's deadline.
        for policy_id in self._subscription.refresh()[:1]:
            with self._members.using(self._meet(policy_id), policy_id):
                pass
        self._subscription.ask("ready", name, number)

    def _meet(self, policy_id: str) -> StrategySpec:
        with self._meeting:
            if policy_id not in self._strategies:
                self._strategies[policy_id] = self._subscription.strategy(policy_id)
            return self._strategies[policy_id]

    def _all_strategies(self) -> list[StrategySpec]:
        return [self._meet(policy_id) for policy_id in self._subscription.refresh()]

    def _answer(self, request: bytes) -> bytes:
        """One frame, with the policy's own extras alone. Ray passes bytes on much faster than small arrays."""
        frame = DataFrame(*pickle.loads(request))
        # On the caller's thread, so that it overlaps with the wait for the other callers.
        self._subscription.refresh_if_due()
        self._meet(frame.identifier)
        ((answer, _),) = self._compute([frame], {})
        return pickle.dumps(answer, 5)


def launch(actor_options: dict[str, Any], settings: dict[str, Any], name: str, number: int) -> Any:
    return StreamServer.as_remote(**actor_options).remote(name, number, **settings)
