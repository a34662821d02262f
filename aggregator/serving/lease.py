"""Serves requests from the local channel, inside one Ray call.

A lease ends after a while, so that other calls to the actor get their turn.
"""

import pickle
import time
from collections import deque

from headrace.aggregator import wire
from headrace.aggregator.serving.credit import UNBOUNDED, Ask
from headrace.aggregator.serving.session import WorkerSession
from headrace.cluster.channel import Connection, Listener
from headrace.core.interfaces import Snapshot
from headrace.core.report import Report
from headrace.weights.shared import SharedReader

_LEASE_S = 0.25
_IDLE_S = 0.05
_GATHER_S = 0.0005
_AWAKE_S = 0.001
TOKEN_BYTES = 8


class LeaseServer:
    """A request is empty, or the pickle of its weights and the fields of its Ask. An answer is a Report, whose
    `heard_from` has an entry for each request that it answers.

    When a lease is about to end it sends its token, which is shorter than any answer, and then serves what has come
    so far. So whoever sends a request and then reads either has it served, or learns that it takes another lease.
    """

    def __init__(self, listener: Listener, session: WorkerSession, shared: SharedReader, deterministic: bool) -> None:
        self._gather_s = 0.0 if deterministic else _GATHER_S
        self.listener = listener
        self._session = session
        self._shared = shared
        self._waiting: deque[tuple[Connection, memoryview]] = deque()

    def lease(self, token: bytes) -> None:
        ends_at = time.monotonic() + _LEASE_S
        while time.monotonic() < ends_at and self._wait_for_request():
            self._serve_next()
        for connection in self.listener.connections:
            connection.send(token)
        self._take_in()
        while self._waiting:
            self._serve_next()

    def _take_in(self) -> None:
        self._waiting += self.listener.poll(0)

    def _wait_for_request(self) -> bool:
        deadline = time.monotonic() + _IDLE_S
        while not self._waiting and (left_s := deadline - time.monotonic()) > 0:
            self._waiting += self.listener.poll(left_s, _AWAKE_S)
        return bool(self._waiting)

    def _serve_next(self) -> None:
        """Answers that take less time than waking their reader does go out together."""
        connection, _ = self._waiting[0]
        report = Report()
        send_by = time.monotonic() + self._gather_s
        while self._waiting and self._waiting[0][0] is connection:
            request = self._waiting.popleft()[1]
            if connection.hung_up:  # The steps would be lost.
                return
            weights: Snapshot | bytes | None = None
            ask = UNBOUNDED
            if request:
                weights, *fields = pickle.loads(request)
                ask = Ask(*fields)
            if isinstance(weights, bytes):  # The index of a snapshot that the sender keeps in shared memory meanwhile.
                weights = self._shared.read(weights)
            if self._session.serve(report, weights, ask).failures or time.monotonic() >= send_by:
                break
        connection.send(wire.dumps(report))

    def close(self) -> None:
        self.listener.close()
        self._shared.close()
