"""The learner's WeightsChannel to Ray actors.

Weights sent to an actor would wait behind its queued requests, and a broadcast would cost a call a worker. So workers
fetch them before each fragment: on the learner's node from shared memory, and elsewhere from a small actor.
"""

import threading
import time

import ray

from headrace.core.interfaces import Snapshot
from headrace.weights.remote import ActorChannel
from headrace.weights.shared import SharedWriter
from headrace.weights.snapshot import MemoryChannel

_REMIND_EVERY_S = 2.0


class Broadcaster(MemoryChannel):
    """Snapshots must be taken into memory from `shared.allocate`."""

    def __init__(self) -> None:
        super().__init__()
        self.shared = SharedWriter()
        self._remote: ActorChannel | None = None
        self._reminded = 0.0
        self._lock = threading.Lock()

    def publish(self, snapshot: Snapshot) -> None:
        with self._lock:
            self.shared.publish(snapshot)
            super().publish(snapshot)
            if self._remote and ray.is_initialized():
                self._remote.publish(snapshot)

    def remote(self) -> ActorChannel:
        """The channel for workers that cannot reach the shared memory. It starts on first use."""
        with self._lock:
            self._remote = self._remote or ActorChannel(self._newest)
            return self._remote

    def remind(self) -> None:
        if self._remote and time.monotonic() - self._reminded > _REMIND_EVERY_S:
            self._reminded = time.monotonic()
            self._remote.remind(self._newest)

    def close(self) -> None:
        with self._lock:
            super().close()
            self.shared.close()
            if self._remote and ray.is_initialized():
                ray.kill(self._remote.actor)
            self._remote = None
