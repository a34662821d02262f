"""The functions that run on a worker's actor through `__ray_call__`, so that any actor can serve."""

import threading
from contextlib import suppress
from typing import Any, NamedTuple

from headrace.aggregator.config import Options
from headrace.aggregator.serving.session import Failure, Report, Session
from headrace.weights.shared import Address, RemoteReader, SharedReader
from headrace.weights.snapshot import Blob


class Greeting(NamedTuple):
    fetches_weights: bool
    needs_board_actor: bool
    runs_calls_in_order: bool


def greet(worker: Any, name: str, token: str, options: Options, run: int, board: Address) -> Greeting:
    for method in ("sample", "set_weights"):
        if not callable(getattr(worker, method, None)):
            raise TypeError(f"A worker needs a {method}() method, and {type(worker).__name__} has none.")
    if earlier := getattr(worker, "_headrace_session", None):
        earlier.close()
    session = worker._headrace_session = Session(worker, name, options, run, token)
    fetches = session.own and not options.deterministic
    if fetches:
        with suppress(OSError):  # Then the greeting asks for the board's actor.
            session.reader = SharedReader(board)
    return Greeting(fetches, fetches and not session.reader, threading.current_thread() is threading.main_thread())


def dismiss(worker: Any, token: str) -> None:
    """Requests from an aggregation actor may still be on their way, and must not sample once their stream is over."""
    if (session := getattr(worker, "_headrace_session", None)) and session.token == token:
        session.close()


def use_board_actor(worker: Any, actor: Any, greeting: Greeting) -> Greeting:
    worker._headrace_session.reader = RemoteReader(actor)
    return greeting._replace(needs_board_actor=False)


class Request(NamedTuple):
    """One argument in all, since Ray charges about a tenth of a millisecond for each, on either side."""

    name: str
    token: str
    version: int
    inline: dict[Any, bytes]
    stored: list[Any]
    """The keys of the large parts of the weights, which follow as arguments."""

    def __call__(self, worker: Any, *blobs: Blob) -> bytes:
        session: Session = worker._headrace_session
        if session.token != self.token:  # From an earlier aggregator, or from before the worker was added again.
            return Report(failures=[Failure(self.name, "now serves another aggregator.", fatal=False)]).dumps()
        return session.serve(self.version, {**self.inline, **dict(zip(self.stored, blobs, strict=True))}).dumps()
