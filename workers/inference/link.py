"""A worker's connection to its inference server, through that server's restarts."""

import threading
import time
from functools import lru_cache
from typing import Any, NamedTuple

import ray

from headrace.cluster.actors import this_node
from headrace.cluster.channel import Connection, connect
from headrace.cluster.waiting import call_result
from headrace.core.errors import ResourceError, WorkerError
from headrace.core.interfaces import Actor
from headrace.weights.relay import ActorName
from headrace.workers.inference.messages import Message

_AWAKE_S = 0.0005
"""While answers come this fast, the worker waits for the next one without sleeping."""
_CHECK_EVERY_S = 2.0
_RETRY_S = 0.1


class ServerAddress(NamedTuple):
    name: ActorName
    timeout_s: float
    """How long a worker waits for one life of the server. The learner replaces a silent server well before that."""


class Link:
    """Sends a worker's requests to its server, and sends them again if the server is replaced.

    Ray carries the first request to each life of the server. Later ones take the local channel, if there is one.
    The link never replaces a server, since only the learner can tell a failed server from a worker that is cut off.
    """

    def __init__(self, address: ServerAddress) -> None:
        self.role = address.name.role
        self._name = address.name
        self._timeout_s = address.timeout_s
        self._server: Actor | None = None
        self._using_channel = threading.Lock()
        self._channel: Connection | None = None
        self._channel_server: Actor | None = None
        """The life of the server that was last asked for its channel. It is asked again if the channel breaks."""
        self.answered_at = time.monotonic()

    def send(self, request: bytes) -> Message:
        if not self._using_channel.acquire(blocking=False):  # Another thread is using the channel.
            return bytes(self.call("answer", request))
        try:
            answer: Message | None = self._through_channel(self._channel, request) if self._channel else None
            if answer is None:
                answer = bytes(self.call("answer", request))
                self._connect()
        finally:
            self._using_channel.release()
        self.answered_at = time.monotonic()
        return answer

    def _connect(self) -> None:
        if self._channel_server is not self._server:
            address = self.call("channel_address", this_node())
            self._channel_server = self._server
            self._channel = connect(address)

    def _through_channel(self, channel: Connection, request: bytes) -> memoryview | None:
        """None if the channel broke, and Ray must carry the request."""
        answer = None
        try:
            channel.send(request)
            answer = self._wait_for_answer(channel)
        finally:
            # Close it after an interrupt too. Otherwise the late answer would be taken for that of the next request.
            if answer is None:
                self._channel = None
                self._channel_server = None
                channel.close()
        return answer

    def _wait_for_answer(self, channel: Connection) -> memoryview | None:
        sent_at = checked_at = time.monotonic()
        while True:
            try:
                if answers := channel.receive(_CHECK_EVERY_S, _AWAKE_S):
                    return answers[0]
            except EOFError:
                return None
            now = time.monotonic()
            if now - sent_at > self._timeout_s:
                raise self._out_of_reach()
            # The socket of a dead server stays open if a child of that process holds it too.
            if now - checked_at >= _CHECK_EVERY_S:
                checked_at = now
                if self._name.find() != self._channel_server:
                    return None

    def call(self, method: str, *arguments: object) -> Any:
        """Calls the server through Ray, and repeats the call on each replacement.

        Each replacement gets the whole timeout. The learner's limit on restarts bounds the total.
        """
        server = self._server
        last_tried = None
        deadline = time.monotonic() + self._timeout_s
        while time.monotonic() < deadline:
            if server is None:
                server = self._name.find()
            if server is not None:
                if server != last_tried:
                    last_tried = server
                    deadline = time.monotonic() + self._timeout_s
                self._server = server
                try:
                    return call_result(getattr(server, method).remote(*arguments), deadline - time.monotonic())
                except ray.exceptions.RayTaskError as error:
                    raise WorkerError(f"{self.role} failed: {error}") from error
                except (ray.exceptions.RayActorError, ray.exceptions.GetTimeoutError):
                    server = None
            time.sleep(_RETRY_S)
        raise self._out_of_reach()

    def _out_of_reach(self) -> ResourceError:
        return ResourceError(f"This worker could not reach {self.role} for {self._timeout_s:g} s.")


@lru_cache(maxsize=16)
def link_to(address: ServerAddress) -> Link:
    """All clients of a process share one: a league builds a client each time that a policy comes back into memory."""
    return Link(address)
