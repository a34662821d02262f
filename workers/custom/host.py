"""Holds one worker of the user's own, in a Ray actor or in the learner's process."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

from headrace.core.errors import OptionError
from headrace.core.interfaces import Allowance, PartKey, Produced, ProducerOwner, UnderWay, Worker
from headrace.core.nest import Nest
from headrace.core.process.context import WorkerContext, entered, set_for_process
from headrace.core.process.event_loop import EventLoop
from headrace.core.process.interrupts import deferred_signals
from headrace.core.process.seeds import seed_global_generators
from headrace.core.user_worker import ConcurrentProducer, UserProducer, is_async, samples_async


class HostConfig(NamedTuple):
    factory: Callable[[], Worker]
    timeout_s: float
    start_timeout_s: float
    max_calls: int
    """How many calls of an `async def sample` may run at once."""
    has_weights: bool
    """Whether the stream has a `weights_fn`."""


def _is_made_on_loop(factory: Callable[[], object]) -> bool:
    """An async worker's constructor may need the running loop, as an HTTP session's does.

    What any other callable makes is not known beforehand, and may need the main thread.
    """
    while isinstance(factory, partial):
        factory = factory.func
    return is_async(factory) or inspect.iscoroutinefunction(factory)


class WorkerHost(ProducerOwner):
    """Makes and closes the worker. It is its own Producer, so that each call runs in the `worker_context()`."""

    def __init__(self, config: HostConfig, context: WorkerContext) -> None:
        self._context = context
        with ExitStack() as cleanup, entered(context):
            loop = EventLoop()
            cleanup.callback(loop.close)
            if _is_made_on_loop(config.factory):
                self.worker = cast(Worker, loop.submit(config.factory).result(config.start_timeout_s))
            else:
                self.worker = config.factory()
            one_by_one = UserProducer(self.worker, loop, config.timeout_s)
            close = getattr(self.worker, "close", None)
            if callable(close):
                cleanup.callback(one_by_one.call, close)
            if hasattr(self.worker, "set_weights") and not config.has_weights:
                raise OptionError(
                    f"{type(self.worker).__name__} has set_weights(), but without weights_fn it would never get any. "
                    "Pass weights_fn=, a callable that returns the learner's weights. If the worker needs none, remove "
                    "its set_weights() or pass weights_fn=lambda: None."
                )
            self._producer: UserProducer | ConcurrentProducer = one_by_one
            if config.max_calls > 1 and samples_async(self.worker):
                self._producer = ConcurrentProducer(self.worker, loop, config.timeout_s, config.max_calls)
                cleanup.callback(self._producer.cancel_calls)
            self._cleanup = cleanup.pop_all()

    @contextmanager
    def _calling_the_worker(self) -> Iterator[None]:
        with entered(self._context), deferred_signals.breakable():
            yield

    def as_producer(self) -> "WorkerHost":
        return self

    def begin(self, run: int, timestep: int) -> None:
        self._producer.begin(run, timestep)

    def load(self, parts: Mapping[PartKey, Nest], version: int) -> None:
        with self._calling_the_worker():
            self._producer.load(parts, version)

    def produce(self, allowance: Allowance) -> Sequence[Produced]:
        with self._calling_the_worker():
            return self._producer.produce(allowance)

    def under_way(self) -> UnderWay | None:
        return self._producer.under_way()

    def wait_for_storage(self, timeout_s: float) -> None:
        """Does nothing: a user's own worker has no recording."""

    def close(self) -> None:
        with entered(self._context):
            self._cleanup.close()


class RemoteWorkerHost(WorkerHost):
    """A WorkerHost as a Ray actor. It also seeds the global generators."""

    def __init__(self, config: HostConfig, context: WorkerContext) -> None:
        set_for_process(context)
        entropy = None if context.seed is None else [context.seed]
        seed_global_generators(entropy, 0)
        super().__init__(config, context)
        seed_global_generators(entropy, 1)  # By now the worker may have imported torch.

    def note_num_workers(self, num_workers: int) -> None:
        self._context = replace(self._context, num_workers=num_workers)
        set_for_process(self._context)
