"""The learner's WeightsChannel to Ray actors.

Weights sent to a worker would wait behind its queued requests, and a broadcast would cost a call for each worker. So
workers read them before each fragment: on the learner's node from shared memory, and elsewhere from the weights actor.
"""

import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from headrace.cluster.actors import this_node
from headrace.core.interfaces import PartKey, Snapshot
from headrace.core.nest import Nest
from headrace.weights.relay import ActorName, Limits, Relay
from headrace.weights.shared import SharedAddress, SharedReader, SharedWriter
from headrace.weights.snapshot import LearnersChannel
from headrace.weights.weights_actor import ActorReader, weights_actor

_SILENCE_S = 10.0


class WeightsAddress(NamedTuple):
    """Where a worker in any process finds the weights."""

    learner_node: str
    shared: SharedAddress
    actor: ActorName

    def open_shared(self) -> SharedReader | None:
        """None if the learner's memory is out of reach, as it is from another node or container."""
        if self.learner_node == this_node():
            with suppress(OSError):
                return SharedReader(self.shared)
        return None

    def open_remote(self, longest_wait_s: float) -> ActorReader:
        """The reader gets weights once the learner has called `Broadcaster.serve_remote_readers`."""
        return ActorReader(self.actor, longest_wait_s)


class Broadcaster(LearnersChannel):
    def __init__(self, start_timeout_s: float) -> None:
        self._shared = SharedWriter()
        super().__init__(self._shared.allocate)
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
            self._shared.publish(snapshot)
            super().publish(snapshot)

    def address(self) -> WeightsAddress:
        return WeightsAddress(this_node(), self._shared.address, self._weights_actor.name)

    def shared_index(self, snapshot: Snapshot) -> bytes:
        """What `SharedReader.read` needs to copy this very snapshot. It holds while the snapshot is referred to."""
        return self._shared.index(snapshot)

    def serve_remote_readers(self) -> None:
        """Starts the weights actor, unless it runs."""
        if self.relay is None:
            relay = Relay([self._weights_actor], self._limits)
            with self._publishing:
                self.relay = relay
                if newest := self.newer_than(-1):
                    relay.publish(newest)

    def close(self) -> None:
        with self._publishing:
            super().close()
            self._shared.close()
            relay = self.relay
            self.relay = None
        if relay:
            relay.close()
