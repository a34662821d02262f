"""The two ways to ask one actor for fragments: a Ray call for each request, or the local channel under a lease."""

import pickle
import secrets
import time
from collections import deque
from typing import NamedTuple

import ray

from headrace.aggregator.serving import calls
from headrace.aggregator.serving.lease import TOKEN_BYTES
from headrace.aggregator.task_pool import Ref, ready
from headrace.cluster.channel import ChannelAddress, Connection
from headrace.core import wire
from headrace.core.interfaces import Actor, Snapshot
from headrace.core.report import Report
from headrace.weights.remote import StoredBlob, by_value, for_ray
from headrace.weights.shared import SharedWriter


class Endpoint(NamedTuple):
    """An actor that is ready for requests."""

    name: str
    actor: Actor
    token: str = ""
    fetches_weights: bool = False
    runs_calls_in_order: bool = True
    channel: ChannelAddress | None = None


def call_through_ray(worker: Endpoint, weights: Snapshot | None, oldest_useful: int) -> Ref:
    parts = for_ray(weights).parts if weights else {}
    large = {key: part.content.ref for key, part in parts.items() if isinstance(part.content, StoredBlob)}
    small = weights and Snapshot(weights.version, {key: part for key, part in parts.items() if key not in large})
    request = calls.Request(worker.name, worker.token, small, tuple(large), oldest_useful)
    ref: Ref = worker.actor.__ray_call__.remote(request, *large.values())
    return ref


class Ticket:
    """Stands in the TaskPool for a request on the local channel, and keeps that request's weights from reuse."""

    __slots__ = ("weights",)

    def __init__(self, weights: Snapshot | None) -> None:
        self.weights = weights


class LocalLink:
    """Keeps a lease on the actor while requests are unanswered. serving/lease.py describes the messages."""

    def __init__(self, worker: Endpoint, address: ChannelAddress, shared: SharedWriter | None) -> None:
        """Raises OSError if the worker is out of reach."""
        self.connection = Connection.to(address)
        self.answers: deque[Report] = deque()
        self.broken: str | None = None
        """Why no more answers will come."""
        self._worker, self._shared = worker, shared
        self._unsent: list[bytes] = []
        self._unanswered = 0
        self._lease: Ref | None = None
        self._token = b""

    @property
    def answering(self) -> bool:
        """Whether an answer is here, or is coming in right now."""
        return bool(self.answers) or time.monotonic() - self.connection.heard_at < 1.0

    @property
    def awaited(self) -> bool:
        return self._unanswered > 0 and not self.broken

    def ask(self, weights: Snapshot | None, oldest_useful: int) -> Ticket:
        """The request goes out with the next `flush`."""
        sent = weights and (self._shared.index(weights) if self._shared else by_value(weights))
        self._unsent.append(pickle.dumps((sent, oldest_useful), 5) if sent or oldest_useful else b"")
        return Ticket(weights)

    def flush(self) -> None:
        """Call `receive` afterwards, in case the lease has ended."""
        if unsent := self._unsent:
            self._unsent, self._unanswered = [], self._unanswered + len(unsent)
            self.connection.send(*unsent)
            self._renew()

    def receive(self) -> None:
        try:
            messages = self.connection.receive()
        except EOFError as error:
            self.broken = str(error)
            return
        for message in messages:
            if len(message) > TOKEN_BYTES:
                self.answers.append(wire.loads(message))
                self._unanswered -= len(self.answers[-1].heard_from)
            elif message == self._token:
                self._lease = None
        self._renew()

    def _renew(self) -> None:
        if self._unanswered and self._lease is None:
            self._token = secrets.token_bytes(TOKEN_BYTES)
            self._lease = self._worker.actor.__ray_call__.remote(calls.lease, self._worker.token, self._token)

    def check_lease(self) -> None:
        """The socket of a dead actor stays open if a child of that process holds it too."""
        if (lease := self._lease) is None or not ready([lease]):
            return
        try:
            ray.get(lease)
        except ray.exceptions.RayError as error:
            self.receive()
            self.broken = f"Its lease failed: {error}"
            return
        self.receive()
        if self._lease is lease:  # Its word of ending is behind a long answer, or came before this connection did.
            self._lease = None
            self._renew()
