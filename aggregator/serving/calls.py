"""The functions that run on a worker's actor through `__ray_call__`, so that any actor can serve."""

import threading
from concurrent.futures import Future
from typing import NamedTuple

import ray

from headrace.aggregator import wire
from headrace.aggregator.config import AggregatorConfig
from headrace.aggregator.serving.credit import UNBOUNDED, Ask
from headrace.aggregator.serving.lease import LeaseServer
from headrace.aggregator.serving.session import WorkerSession, WorkerStart
from headrace.cluster.actor_caller import ActorCaller
from headrace.cluster.channel import ChannelAddress, listen
from headrace.cluster.health import in_background
from headrace.core.interfaces import Part, PartKey, Serialized, Snapshot, Worker
from headrace.core.process.stages import Span
from headrace.core.report import Failure, Report
from headrace.core.user_worker import is_async
from headrace.weights.broadcaster import WeightsAddress

# An actor has a process to itself, and serves one aggregator at a time, so this holds one session at most.
_sessions: dict[str, WorkerSession] = {}
_servers: dict[str, LeaseServer] = {}
_answers: dict[str, Future[bytes]] = {}
"""In an async actor, the answer to the request that is being served."""


class Greeting(NamedTuple):
    """An aggregator's first message to a worker, which opens a session."""

    name: str
    token: str
    """Names the session."""
    config: AggregatorConfig
    start: WorkerStart
    weights: WeightsAddress


class Reply(NamedTuple):
    """The worker's answer to a Greeting: how it is to be asked."""

    fetches_weights: bool
    needs_remote_weights: bool
    runs_calls_in_order: bool
    takes_credit: bool
    """Whether it goes on with episodes or calls from one request to the next."""
    answers_later: bool
    """Whether a request only starts the work, and `collect` gives the answer."""
    channel: ChannelAddress | None


def greet(worker: Worker, greeting: Greeting) -> Reply:
    for token in list(_sessions):
        dismiss(worker, token)
    config = greeting.config
    token = greeting.token
    answers_later = _is_async_actor(worker)
    if answers_later:
        # An async worker's coroutines must run on the actor's event loop, and only a call through Ray gets them there.
        worker = ActorCaller(ray.get_runtime_context().current_actor, config.sample_timeout_s)
    session = WorkerSession(worker, greeting.name, config, greeting.start)
    _sessions[token] = session
    # A lease would block the other calls of an actor that runs them side by side.
    in_order = threading.current_thread() is threading.main_thread()
    shared = greeting.weights.open_shared()  # Without shared memory, the weights and the fragments go through Ray.
    if shared and config.transport == "auto" and in_order and (listener := listen()):
        _servers[token] = LeaseServer(listener, session, shared, config.deterministic)
    server = _servers.get(token)
    fetches = (session.made_by_headrace or server is not None) and not config.deterministic
    if fetches:
        # A request's waits for weights must not add up to `sample_timeout_s`.
        longest_wait_s = config.sample_timeout_s / 2 / config.fragments_per_request
        session.weights = shared or greeting.weights.open_remote(longest_wait_s)
    elif shared and not server:
        shared.close()
    channel = server.listener.address if server else None
    return Reply(fetches, fetches and not shared, in_order, session.takes_credit, answers_later, channel)


def _is_async_actor(worker: Worker) -> bool:
    """Ray runs the calls of a plain actor on the main thread."""
    return threading.current_thread() is not threading.main_thread() and is_async(type(worker))


def dismiss(worker: Worker, token: str) -> None:
    """Ends a session. Requests from an aggregation actor may still be on their way, and are then refused."""
    if session := _sessions.pop(token, None):
        session.close()
    if server := _servers.pop(token, None):
        server.close()
    _answers.pop(token, None)


def lease(worker: Worker, token: str, lease_token: bytes) -> None:
    """Without a server, the channel is closed, which the caller sees for itself."""
    if server := _servers.get(token):
        server.lease(lease_token)


def spans(worker: Worker, token: str, start: float, end: float) -> list[Span]:
    return _sessions[token].clock.spans(start, end) if token in _sessions else []


class SampleRequest(NamedTuple):
    """A request through Ray. It is a single argument, since Ray takes about 0.1 ms for each, at both ends."""

    name: str
    token: str
    weights: Snapshot | None = None
    fetched: tuple[PartKey, ...] = ()
    """The large parts of the weights. They follow as arguments, so that Ray fetches them ahead."""
    ask: Ask = UNBOUNDED

    def __call__(self, worker: Worker, *contents: Serialized) -> bytes:
        session = _sessions.get(self.token)
        weights = self.weights
        if session is None:  # The request is from an earlier aggregator, or from before the worker was added again.
            return _refusal(self.name)
        if weights and contents:
            large = {key: Part(weights.version, content) for key, content in zip(self.fetched, contents, strict=True)}
            weights = Snapshot(weights.version, {**weights.parts, **large})

        def serve() -> bytes:
            return wire.dumps(session.serve(Report(), weights, self.ask))

        if not _is_async_actor(worker):
            return serve()
        # Ray cannot await this function, and would start no other call of the actor until it returned.
        _answers[self.token] = in_background(serve)
        return b""


def collect(worker: Worker, name: str, token: str) -> bytes:
    """The answer to the request that an async actor is serving, or nothing while it still is."""
    if token not in _answers:
        return _refusal(name)
    return _answers.pop(token).result() if _answers[token].done() else b""


def _refusal(name: str) -> bytes:
    return wire.dumps(Report(failures=[Failure(name, "now serves another aggregator.")]))
