"""Makes a user's own worker look like Headrace's, in that worker's process."""

import inspect
import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import Any, NamedTuple

from headrace.core.batch.multi_agent import MultiAgentBatch
from headrace.core.batch.sample_batch import SampleBatch
from headrace.core.codec.items import NEVER_STALE
from headrace.core.errors import BatchError, SampleTimeoutError, WorkerError
from headrace.core.interfaces import ALL_WEIGHTS, Allowance, Batch, PartKey, Produced, UnderWay, Worker
from headrace.core.nest import Nest
from headrace.core.process.event_loop import EventLoop
from headrace.core.size_forecast import SizeForecast

_SHORTEST_PAUSE_S = 0.001
_LONGEST_PAUSE_S = 0.1
# What workers usually return. `inspect.isawaitable` takes a microsecond to rule them out.
_NEVER_AWAITABLE = frozenset({SampleBatch, dict, type(None)})


def pause_after(waited_s: float) -> float:
    """How long to wait before looking again. It adds an eighth at most to a wait, and makes few looks in a long one."""
    return min(max(waited_s / 8, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S)


class Rest:
    """Spaces out the questions to a worker that has had nothing to give."""

    def __init__(self) -> None:
        self._idle_since: float | None = None
        self._until = -math.inf

    @property
    def is_idle(self) -> bool:
        return self._idle_since is not None

    def note(self, is_idle: bool, now: float) -> None:
        if not is_idle:
            self._idle_since = None
            self._until = -math.inf
            return
        if self._idle_since is None:
            self._idle_since = now
        self._until = now + pause_after(now - self._idle_since)

    def seconds_left(self, now: float) -> float:
        return max(self._until - now, 0.0)

    def sit_out(self) -> None:
        if seconds := self.seconds_left(time.monotonic()):
            time.sleep(seconds)


def is_async(worker: object) -> bool:
    """For a worker or its class."""
    return any(inspect.iscoroutinefunction(getattr(worker, name, None)) for name in ("sample", "set_weights"))


def samples_async(worker: object) -> bool:
    return inspect.iscoroutinefunction(getattr(worker, "sample", None))


def takes_version(set_weights: Callable[..., object]) -> bool:
    try:
        return "version" in inspect.signature(set_weights).parameters
    except ValueError:  # A method that is written in C may not tell its arguments.
        return False


class UserProducer:
    """Calls the worker one call at a time. If it has an `async` method, all calls to it run on the event loop."""

    def __init__(self, worker: Worker, loop: EventLoop, timeout_s: float) -> None:
        if not callable(getattr(worker, "sample", None)):
            raise WorkerError(f"A worker needs a sample() method, and {type(worker).__name__} has none.")
        self._worker = worker
        self._loop = loop
        self._timeout_s = timeout_s
        self._is_async = is_async(worker)
        self._takes_version: bool | None = None
        self._rest = Rest()

    def call(self, function: Callable[[], object]) -> object:
        """For one of the worker's methods."""
        if self._is_async:
            future = self._loop.submit(function)
        else:
            result = function()
            if type(result) in _NEVER_AWAITABLE or not inspect.isawaitable(result):
                return result
            future = self._loop.submit(lambda: result)
        try:
            if not wait([future], self._timeout_s).done:
                raise SampleTimeoutError(f"The call took more than {self._timeout_s:g} s (sample_timeout_s).")
            return future.result()
        finally:
            future.cancel()

    def begin(self, run: int, timestep: int) -> None:
        """Does nothing: a user's own worker goes on from where it is."""

    def load(self, parts: Mapping[PartKey, Nest], version: int) -> None:
        if ALL_WEIGHTS not in parts:
            return
        if not callable(set_weights := getattr(self._worker, "set_weights", None)):
            raise WorkerError(f"A worker needs a set_weights() method, and {type(self._worker).__name__} has none.")
        if self._takes_version is None:
            self._takes_version = takes_version(set_weights)
        keywords = {"version": version} if self._takes_version else {}
        self.call(partial(set_weights, parts[ALL_WEIGHTS], **keywords))

    def produce(self, allowance: Allowance) -> list[Produced]:
        was_idle = self._rest.is_idle
        if was_idle:
            self._rest.sit_out()
        sampled = self.call(self._worker.sample)
        if was_idle or sampled is None:
            self._rest.note(sampled is None, time.monotonic())
        return [] if sampled is None else [Produced(checked_batch(sampled))]

    def under_way(self) -> None:
        return None

    def wait_for_storage(self, timeout_s: float) -> None:
        return None


class _Call(NamedTuple):
    version: int
    began_at: float


class ConcurrentProducer:
    """Has up to `max_calls` calls of an `async def sample` under way at once. They go on between requests."""

    def __init__(self, worker: Worker, loop: EventLoop, timeout_s: float, max_calls: int) -> None:
        self._one_by_one = UserProducer(worker, loop, timeout_s)
        self._worker = worker
        self._loop = loop
        self._timeout_s = timeout_s
        self._max_calls = max_calls
        self._version = 0
        self._calls: dict[Future[object], _Call] = {}
        self._num_begun = 0
        self._sizes = SizeForecast()
        self._finished_at = time.monotonic()
        self._rest = Rest()

    def begin(self, run: int, timestep: int) -> None:
        """Gives up the calls that an earlier aggregator asked for."""
        self.cancel_calls()

    def cancel_calls(self) -> None:
        for future in self._calls:
            future.cancel()
        self._calls = {}

    def load(self, parts: Mapping[PartKey, Nest], version: int) -> None:
        self._one_by_one.load(parts, version)
        self._version = version

    def produce(self, allowance: Allowance) -> list[Produced]:
        self._rest.sit_out()
        now = time.monotonic()
        self._check_calls(now)
        room = self._max_calls - len(self._calls)
        for _ in range(room if allowance.may_begin is None else min(room, allowance.may_begin)):
            self._calls[self._loop.submit(self._worker.sample)] = _Call(self._version, now)
            self._num_begun += 1
        wait(self._calls, pause_after(now - self._finished_at), FIRST_COMPLETED)
        # An error waits for the next request, so that the fragments which came with it are not lost.
        done = [future for future in self._calls if future.done() and future.exception() is None]
        produced = []
        for future in done:
            call = self._calls.pop(future)
            if (sampled := future.result()) is not None:
                batch = checked_batch(sampled)
                produced.append(Produced(batch, version=call.version))
                if batch.count:
                    self._sizes.note([(time.monotonic() - call.began_at, batch.count)])
        if produced:
            self._finished_at = time.monotonic()
        if done:
            self._rest.note(not produced, time.monotonic())
        return produced

    def _check_calls(self, now: float) -> None:
        for future, call in list(self._calls.items()):
            if future.done() and future.exception():
                del self._calls[future]
                future.result()
            if not future.done() and now - call.began_at > self._timeout_s:
                raise SampleTimeoutError(f"A call took more than {self._timeout_s:g} s (sample_timeout_s).")

    def under_way(self) -> UnderWay:
        oldest = min((call.version for call in self._calls.values()), default=NEVER_STALE)
        now = time.monotonic()
        expected = self._sizes.expected([now - call.began_at for call in self._calls.values()])
        return UnderWay(self._num_begun, len(self._calls), expected, self._sizes.mean(), oldest)

    def wait_for_storage(self, timeout_s: float) -> None:
        return None


def checked_batch(sampled: object) -> Batch:
    """Raises a WorkerError for a malformed fragment, which a new worker would return too."""
    try:
        return as_batch(sampled)
    except BatchError as error:
        raise WorkerError(str(error)) from error


def as_batch(sampled: object) -> Batch:
    """Accepts Headrace's batches, plain mappings, and RLlib's batches of one policy."""
    if type(sampled) is dict:
        return SampleBatch(sampled)
    if isinstance(sampled, (SampleBatch, MultiAgentBatch)):
        return sampled
    if inspect.getattr_static(sampled, "decompress_if_needed", None):
        rllib: Any = sampled
        rllib.decompress_if_needed()
        by_policy = getattr(rllib, "policy_batches", {None: rllib})
        if len(by_policy) != 1:
            raise BatchError(f"An RLlib batch must hold one policy's steps, not those of {list(by_policy)}.")
        (only,) = by_policy.values()
        # `infos` holds arbitrary Python objects, which no train batch can carry.
        sampled = {name: only[name] for name in only if name != "infos"}
    if not isinstance(sampled, Mapping):
        raise BatchError(f"sample() must return a SampleBatch or a mapping of arrays, not {type(sampled).__name__}.")
    return SampleBatch(sampled)
