"""Serves requests from the local channel, inside one Ray call.

A lease ends after a while, so that other calls to the actor get their turn.
"""

import pickle
import time
from collections import deque

from headrace.aggregator.serving.session import Session
from headrace.cluster.channel import Connection, Listener
from headrace.core.interfaces import Snapshot
from headrace.weights.shared import SharedReader

_LEASE_S = 0.25
_IDLE_S = 0.05


class LeaseServer:
    """A request is empty, or the pickle of `(weights, oldest_useful)`. An answer is the pickle of a Report.

    When a lease is about to end, it sends the pickle of its token. It then serves what has come so far. So whoever
    sends a request and then reads either has it served, or learns that it takes another lease.
    """

    def __init__(self, session: Session, shared: SharedReader) -> None:
        self.listener = Listener()
        self._session, self._shared = session, shared
        self._waiting: deque[tuple[Connection, memoryview]] = deque()

    def lease(self, token: int) -> None:
        ends_at = time.monotonic() + _LEASE_S
        while time.monotonic() < ends_at and self._wait_for_request():
            self._serve_next()
        self._take_in()
        for connection in self.listener.connections:
            connection.send(pickle.dumps(token))
        self._take_in()
        while self._waiting:
            self._serve_next()

    def _take_in(self) -> None:
        self._waiting += self.listener.poll(0)

    def _wait_for_request(self) -> bool:
        idle_at = time.monotonic() + _IDLE_S
        while not self._waiting and (left := idle_at - time.monotonic()) > 0:
            self._waiting += self.listener.poll(left)
        return bool(self._waiting)

    def _serve_next(self) -> None:
        connection, request = self._waiting.popleft()
        if connection.closed:
            return
        weights: Snapshot | bytes | None
        weights, oldest_useful = pickle.loads(request) if request else (None, 0)
        if isinstance(weights, bytes):  # The index of a snapshot, which the sender keeps in shared memory meanwhile.
            weights = self._shared.read(weights)
        connection.send(self._session.serve(weights, oldest_useful).dumps())

    def close(self) -> None:
        self.listener.close()
        self._shared.close()
