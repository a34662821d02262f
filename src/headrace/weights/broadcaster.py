"""The learner's WeightsChannel to Ray actors.

Weights sent to a worker would wait behind its queued requests, and a broadcast would cost a call for each worker. So
workers read them before each fragment: on the learner's node from shared memory, and elsewhere from the weights actor.
"""

import threading
from collections.abc import Mapping

from headrace.core.interfaces import PartKey, Snapshot
from headrace.core.nest import Nest
from headrace.weights.relay import Limits, Relay
from headrace.weights.shared import SharedWriter
from headrace.weights.snapshot import LearnersChannel
from headrace.weights.weights_actor import ActorReader, weights_actor

_SILENCE_S = 10.0


class Broadcaster(LearnersChannel):
    def __init__(self, start_timeout_s: float) -> None:
        self.shared = SharedWriter()
        super().__init__(self.shared.allocate)
        self.relay: Relay | None = None
        """It starts with the first worker that cannot reach the shared memory."""
        self._weights_actor = weights_actor()
        self._limits = Limits(_SILENCE_S, start_timeout_s)
        self._publishing = threading.Lock()

    def prepare(self, parts: Mapping[PartKey, Nest], version: int, timeout_s: float | None) -> Snapshot:
        """Also sends the weights to the weights actor, so that they are there before any request that needs them."""
        snapshot = super().prepare(parts, version, timeout_s)
        if relay := self.relay:
            relay.publish(snapshot)
            relay.wait(timeout_s)
        return snapshot

    def publish(self, snapshot: Snapshot) -> None:
        with self._publishing:
            if self.relay:
                self.relay.publish(snapshot)
            self.shared.publish(snapshot)
            super().publish(snapshot)

    def remote(self, longest_wait_s: float) -> ActorReader:
        """A reader for a worker that cannot reach the shared memory."""
        if self.relay is None:
            relay = Relay([self._weights_actor], self._limits)
            with self._publishing:
                self.relay = relay
                if newest := self.newer_than(-1):
                    relay.publish(newest)
        return ActorReader(self._weights_actor.name, longest_wait_s)

    def close(self) -> None:
        with self._publishing:
            super().close()
            self.shared.close()
            relay = self.relay
            self.relay = None
        if relay:
            relay.close()
