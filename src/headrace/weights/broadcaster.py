"""The learner's WeightsChannel to Ray actors.

Weights sent to an actor would wait behind its queued requests, and a broadcast would cost a call a worker. So workers
fetch them before each fragment: on the learner's node from shared memory, and elsewhere from a small actor.
"""

import threading
import time
from collections.abc import Mapping

from headrace.core.interfaces import Actor, PartKey, Snapshot
from headrace.core.nest import Nest
from headrace.weights.relay import Inquiry, Relay, RelayEnd
from headrace.weights.shared import SharedWriter
from headrace.weights.snapshot import LearnersChannel

_FROZEN_AFTER_S = 10.0
_FIRST_WEIGHTS_S = 60.0


class ActorReader:
    """A WeightsReader for a worker on another node."""

    def __init__(self, actor: Actor) -> None:
        self._actor, self._inquiry = actor, Inquiry[Snapshot | None]()

    def newer_than(self, version: int) -> Snapshot | None:
        deadline = time.monotonic() + _FIRST_WEIGHTS_S
        while not (newer := self._inquiry.answer(lambda: self._actor.newer_than.remote(version))) and version < 0:
            if time.monotonic() > deadline:
                raise TimeoutError(f"The learner published no weights in {_FIRST_WEIGHTS_S:.0f} s.")
            time.sleep(0.05)
        return newer

    def close(self) -> None:
        """The actor is the learner's to end."""


class Broadcaster(LearnersChannel):
    def __init__(self, start_timeout_s: float) -> None:
        self.shared = SharedWriter()
        super().__init__(self.shared.allocate)
        self.relay: Relay | None = None
        self._start_timeout_s = start_timeout_s
        self._lock = threading.Lock()

    def prepare(self, parts: Mapping[PartKey, Nest], version: int, timeout_s: float | None) -> Snapshot:
        """It sends the weights to other nodes, so that the requests which `publish` allows find them there too."""
        snapshot = super().prepare(parts, version, timeout_s)
        if relay := self.relay:
            relay.publish(snapshot)
            relay.wait(timeout_s)
        return snapshot

    def publish(self, snapshot: Snapshot) -> None:
        with self._lock:
            if self.relay:
                self.relay.publish(snapshot)
            self.shared.publish(snapshot)
            super().publish(snapshot)

    def remote(self) -> ActorReader:
        """For workers that cannot reach the shared memory. Its actor starts on first use."""
        relay = self.relay or Relay("weights actor", RelayEnd, _FROZEN_AFTER_S, self._start_timeout_s)
        with self._lock:
            self.relay = relay
            relay.publish(self._newest)
        return ActorReader(relay.actor)

    def close(self) -> None:
        with self._lock:
            super().close()
            self.shared.close()
            relay, self.relay = self.relay, None
        if relay:
            relay.close()
