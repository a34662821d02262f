"""Tells an env's or a policy's code where it runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True)
class WorkerContext:
    worker_index: int = 0
    """From 1, and 0 in the learner's own copy and in evaluation. A replacement keeps its predecessor's."""
    num_workers: int = 0
    env_index: int | None = None
    """From 0 in each worker, while one env is being made."""
    num_envs: int = 1
    """In each worker."""
    seed: int | None = None
    """That of the env or policy being made, and at other times the worker's. None if the stream has no seed."""
    num_restarts: int = 0
    """How many workers had this index before."""
    rank: int = 0
    """That of the learner's process, among several."""


_entered: ContextVar[WorkerContext | None] = ContextVar("headrace_worker_context", default=None)
_of_process = WorkerContext()


def worker_context() -> WorkerContext:
    """Where the calling env or policy runs. Outside any worker, all is at its default.

    def make_env():
        context = headrace.worker_context()
        return Simulator(port=5000 + context.worker_index * context.num_envs + context.env_index)
    """
    return _entered.get() or _of_process


@contextmanager
def entered(context: WorkerContext) -> Iterator[None]:
    token = _entered.set(context)
    try:
        yield
    finally:
        _entered.reset(token)


def set_for_process(context: WorkerContext) -> None:
    """In a worker's own process, so that it holds in the threads of its envs too."""
    global _of_process
    _of_process = context
