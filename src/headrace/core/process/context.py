"""Tells an env's or a policy's code where it runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True)
class WorkerContext:
    """Where an env or a policy runs, as `worker_context()` gives it.

    Attributes:
        worker_index: From 1, and 0 in the learner's own copy and in evaluation. A replacement keeps its predecessor's.
        num_workers: The number of workers that sample for this learner.
        env_index: From 0 in each worker while one env is being made, and None at other times.
        num_envs: The number of envs in each worker.
        seed: That of the env or policy being made, and at other times the worker's. None if the stream has no seed.
        num_restarts: How many workers had this index before.
        rank: That of the learner's process, among several.
    """

    worker_index: int = 0
    num_workers: int = 0
    env_index: int | None = None
    num_envs: int = 1
    seed: int | None = None
    num_restarts: int = 0
    rank: int = 0


_entered: ContextVar[WorkerContext | None] = ContextVar("headrace_worker_context", default=None)
_of_process = WorkerContext()


def worker_context() -> WorkerContext:
    """Where the calling env or policy runs. Outside any worker, every field is at its default.

    This gives each env a port of its own:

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
    """Call it in a worker's own process. Unlike `entered`, it also reaches the threads that the envs start."""
    global _of_process
    _of_process = context
