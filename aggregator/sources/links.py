"""The two ways to ask one actor for fragments: a Ray call for each request, or the local channel under a lease."""

import pickle
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import ray

from headrace.aggregator import wire
from headrace.aggregator.serving import calls
from headrace.aggregator.serving.credit import Ask
from headrace.aggregator.serving.lease import TOKEN_BYTES
from headrace.aggregator.sources.source import Waker
from headrace.aggregator.task_pool import Ref, ready
from headrace.cluster.channel import ChannelAddress, Connection
from headrace.cluster.ray_session import RayShutDownError, current_session
from headrace.core.interfaces import Actor, Snapshot
from headrace.core.report import Report
from headrace.core.user_worker import pause_after
from headrace.weights.remote import StoredBlob, for_ray

_TICK_S = 0.1
_FETCH_S = 60.0


class Endpoint(NamedTuple):
    """An actor that is ready for requests. `calls.Reply` explains its flags."""

    name: str
    actor: Actor
    token: str = ""
    fetches_weights: bool = False
    max_in_flight: int = 1
    takes_credit: bool = False
    answers_later: bool = False
    channel: ChannelAddress | None = None


@dataclass(eq=False, slots=True)
class RayCall:
    """A Ray call. It becomes `done` only through `wait_for_any` or `watch`.

    Watching lets the thread wait for other news too, but costs small requests an eighth of their throughput.
    """

    answer: Ref | Future[bytes]
    is_ready: bool = False
    is_watched: bool = False

    @property
    def is_plain(self) -> bool:
        return not isinstance(self.answer, Future)

    def watch(self, waker: Waker) -> Future[bytes]:
        """Wakes the waker's thread once the call is done."""
        future: Future[bytes] = self.answer if isinstance(self.answer, Future) else self.answer.future()
        if not self.is_watched:
            self.answer = future
            self.is_watched = True
            future.add_done_callback(lambda _: waker.wake())
        return future

    def done(self) -> bool:
        return self.answer.done() if isinstance(self.answer, Future) else self.is_ready

    def result(self) -> bytes:
        """Only for a call that is done."""
        return self.answer.result() if isinstance(self.answer, Future) else ray.get(self.answer, timeout=_FETCH_S)


def wait_for_any(plain: Collection[RayCall], timeout: float) -> None:
    by_ref = {call.answer: call for call in plain}
    for ref in ready(by_ref, timeout):
        by_ref[ref].is_ready = True


@dataclass(eq=False, slots=True)
class Ticket:
    """A request in flight, as the TaskPool holds it."""

    ask: Ask
    weights: Snapshot | None
    """The weights that went with the request. Their shared memory is not used again while this refers to them."""
    answer: RayCall | None = None
    """None on the local channel, where answers come in order."""


def call_through_ray(worker: Endpoint, weights: Snapshot | None, ask: Ask) -> RayCall:
    parts = for_ray(weights).parts if weights else {}
    large = {key: part.content.ref for key, part in parts.items() if isinstance(part.content, StoredBlob)}
    small = weights and Snapshot(weights.version, {key: part for key, part in parts.items() if key not in large})
    request = calls.SampleRequest(worker.name, worker.token, small, tuple(large), ask)
    ref: Ref = worker.actor.__ray_call__.remote(request, *large.values())
    return RayCall(_collected_later(worker, ref.future()) if worker.answers_later else ref)


def _collected_later(worker: Endpoint, begun: Future[bytes]) -> Future[bytes]:
    """Asks an async actor for its answer until there is one, or until the future that this returns is cancelled."""
    answer: Future[bytes] = Future()
    began_at = time.monotonic()
    session = current_session()

    def collect() -> None:
        call = begun
        while not (answer.cancelled() or session.is_over):
            if not wait([call], _TICK_S).done:
                continue
            if call.exception() or call.result():
                return _pass_on(call, answer)
            time.sleep(pause_after(time.monotonic() - began_at))
            if not answer.cancelled():
                with suppress(RayShutDownError), session:
                    call = worker.actor.__ray_call__.remote(calls.collect, worker.name, worker.token).future()
        return None

    threading.Thread(target=collect, name="headrace-collect", daemon=True).start()
    return answer


def _pass_on(done: Future[bytes], answer: Future[bytes]) -> None:
    if not answer.set_running_or_notify_cancel():
        return
    if error := done.exception():
        answer.set_exception(error)
    else:
        answer.set_result(done.result())


class LocalLink:
    """Keeps a lease on the actor while requests are unanswered. serving/lease.py describes the messages."""

    def __init__(self, worker: Endpoint, connection: Connection, count_in_flight: Callable[[], int]) -> None:
        """A request is in flight until its answer leaves `answers`."""
        self.connection = connection
        self.answers: deque[Report] = deque()
        self.broken: str | None = None
        """Why no more answers will come."""
        self._worker = worker
        self._count_in_flight = count_in_flight
        self._unsent: list[bytes] = []
        self._lease: Ref | None = None
        self._token = b""

    @property
    def answering(self) -> bool:
        """Whether an answer is here, or is coming in right now."""
        return bool(self.answers) or time.monotonic() - self.connection.heard_at < 1.0

    @property
    def awaited(self) -> bool:
        """Whether an answer is yet to come."""
        answered = sum([len(answer.heard_from) for answer in self.answers])
        return self._count_in_flight() > answered and not self.broken

    def ask(self, weights: Snapshot | bytes | None, ask: Ask) -> None:
        """The request goes out with the next `flush`. Bytes are the index of a snapshot in shared memory."""
        self._unsent.append(pickle.dumps((weights, *ask), 5) if weights or ask.grant is not None else b"")

    def flush(self) -> None:
        """Call `receive` afterwards, in case the lease has ended."""
        if unsent := self._unsent:
            self._unsent = []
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
            elif message == self._token:
                self._lease = None
        self._renew()

    def _renew(self) -> None:
        if self._lease is None and self.awaited:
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
        # The lease's Ray call has returned, but its token has not arrived: it is queued behind a large answer, or was
        # sent before this connection was made.
        if self._lease is lease:
            self._lease = None
            self._renew()
