"""The inference server of a stream, and how it follows the broadcasts."""

import math
import pickle
import threading
import time
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import ray

from headrace.cluster.actors import launcher
from headrace.core.interfaces import Actor, Part, PartKey, Snapshot
from headrace.core.nest import Nest
from headrace.policies.strategy import StrategySpec
from headrace.workers.inference.frames import DataFrame
from headrace.workers.inference.manager import MANAGER
from headrace.workers.inference.parameters import NoWeightsError, Reader, Update, ask
from headrace.workers.inference.server import RayInferenceWorkerSet
from headrace.workers.set_config import SetConfig

_ASK_EVERY_S = 0.01


class Subscription(Reader):
    """One call now and then tells of every policy. Each has the parts "strategy", "weights" and "version"."""

    def __init__(self, manager: Actor, timeout_s: float) -> None:
        self._manager, self._timeout_s = manager, timeout_s
        self._lock = threading.RLock()
        self._held = Snapshot(-1, {})
        self._asked_at = -math.inf

    def refresh(self, unless_within_s: float = 0.0) -> None:
        with self._lock:
            if time.monotonic() - self._asked_at >= unless_within_s:
                if newer := ask(self._manager, "newer_than", self._held.version, timeout_s=self._timeout_s):
                    self._held = Snapshot(newer.version, {**self._held.parts, **newer.parts})
                self._asked_at = time.monotonic()

    def policy_ids(self) -> list[str]:
        self.refresh()
        return [policy_id for kind, policy_id in self._held.parts if kind == "strategy"]

    def _parts(self, policy_id: str) -> Mapping[PartKey, Part]:
        if ("strategy", policy_id) not in self._held.parts and policy_id not in self.policy_ids():
            raise NoWeightsError(f"No weights are published for policy {policy_id!r}.")
        return self._held.parts

    def strategy(self, policy_id: str) -> StrategySpec:
        strategy: StrategySpec = self._parts(policy_id)["strategy", policy_id].content.load()
        return strategy

    def update(self, spec_id: str, policy_id: str, tag: int | None) -> Update:
        parts = self._parts(policy_id)
        changed_at, weights = parts["weights", policy_id]
        return Update(
            parts["version", policy_id].content.load(), changed_at, None if changed_at == tag else weights.load()
        )

    def connector_state(self, spec_id: str, policy_id: str) -> Nest:
        part = self._parts(policy_id).get(("connectors", policy_id))
        return part and part.content.load()


class ServerSettings(NamedTuple):
    config: SetConfig
    namespace: str
    entropy: int
    num_callers: int
    capacity: int


class StreamServer(RayInferenceWorkerSet):
    """One life of the server `name`. It holds no episode, and is on the current weights from its first pass."""

    def __init__(self, name: str, life: int, settings: ServerSettings) -> None:
        config, manager = settings.config, ray.get_actor(MANAGER, settings.namespace)
        # Longer than the callers wait, since only they can have a stuck server restarted.
        timeout_s = 2 * config.inference_timeout_s + config.worker_start_timeout_s
        self._subscription = Subscription(manager, timeout_s)
        self._meeting = threading.Lock()
        super().__init__(
            name,
            None,
            None,
            self._subscription,
            None,
            device=config.inference_device,
            max_batch_size=config.inference_max_batch_size,
            max_wait_s=config.inference_max_wait_s,
            num_callers=settings.num_callers,
            capacity=settings.capacity,
            timeout_s=timeout_s,
            seed=int(np.random.SeedSequence([settings.entropy, life, *name.encode()]).generate_state(1)[0]),
        )
        # The first policy may import a framework, which must not count against a caller's deadline.
        for policy_id in self._subscription.policy_ids()[:1]:
            with self._policies.using(self._meet(policy_id), policy_id):
                pass
        ask(manager, "ready", name, life, timeout_s=timeout_s)

    def _meet(self, policy_id: str) -> StrategySpec:
        with self._meeting:
            if policy_id not in self._strategies:
                self._strategies[policy_id] = self._subscription.strategy(policy_id)
            return self._strategies[policy_id]

    def _all_strategies(self) -> list[StrategySpec]:
        return [self._meet(policy_id) for policy_id in self._subscription.policy_ids()]

    def answer(self, request: bytes) -> bytes:
        """One frame, with the policy's own extras alone. Ray passes bytes on much faster than small arrays."""
        frame = DataFrame(*pickle.loads(request))
        # On the caller's thread, so that it overlaps with the wait for the other callers.
        self._subscription.refresh(unless_within_s=_ASK_EVERY_S)
        self._meet(str(frame.identifier))
        ((answer, _),) = self._compute([frame], {})
        return pickle.dumps(answer, 5)


def launch(actor_options: Mapping[str, object], settings: ServerSettings, name: str, life: int) -> Actor:
    return launcher(StreamServer, **actor_options)(name, life, settings)
