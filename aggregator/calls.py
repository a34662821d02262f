"""The functions that run on a worker's actor through `__ray_call__`, so that any actor can serve."""

import pickle
import threading
from contextlib import suppress
from typing import Any, NamedTuple

from headrace.aggregator.board import Address, RemoteReader, SharedReader
from headrace.aggregator.options import Options
from headrace.aggregator.session import Report, Session


class Greeting(NamedTuple):
    fetches_weights: bool
    needs_board_actor: bool
    runs_calls_in_order: bool


def greet(worker: Any, name: str, options: Options, run: int, board: Address) -> Greeting:
    for method in ("sample", "set_weights"):
        if not callable(getattr(worker, method, None)):
            raise TypeError(f"A worker needs a {method}() method, and {type(worker).__name__} has none.")
    if (earlier := getattr(worker, "_headrace_session", None)) and earlier.reader:
        earlier.reader.close()
    session = worker._headrace_session = Session(worker, name, options, run)
    fetches = session.own and not options.deterministic
    if fetches:
        with suppress(OSError):  # Then the greeting asks for the board's actor.
            session.reader = SharedReader(board)
    return Greeting(fetches, fetches and not session.reader, threading.current_thread() is threading.main_thread())


def use_board_actor(worker: Any, actor: Any, greeting: Greeting) -> Greeting:
    worker._headrace_session.reader = RemoteReader(actor)
    return greeting._replace(needs_board_actor=False)


def serve(worker: Any, name: str, version: int, keys: bytes, *payloads: Any) -> bytes:
    session: Session = worker._headrace_session
    # A request from before the worker was removed and added again has no reader for its answer.
    report = session.serve(version, pickle.loads(keys), payloads) if session.name == name else Report()
    # Ray passes bytes on as they are, while its own pickler calls back into Python for every object.
    return pickle.dumps(report, 5)
