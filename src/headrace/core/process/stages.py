"""Times the stages of a thread's work, for the profile and the trace.

A thread is always in exactly one stage, so a change of stage costs one reading of the clock:

    clock = running_clock()
    for _ in range(ticks):
        clock.switch(POLICY)
        ...
        clock.switch(ENV_STEP)
        ...
"""

import math
import os
import time
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import perf_counter
from typing import NamedTuple

WORKER_STAGES = ("env_step", "env_reset", "policy", "weights", "packing", "recording", "idle")
LEARNER_STAGES = ("decoding", "broadcast", "waiting", "caller")
STAGES = WORKER_STAGES + LEARNER_STAGES
# The code names a stage by its place in STAGES.
ENV_STEP, ENV_RESET, POLICY, WEIGHTS, PACKING, RECORDING, IDLE, DECODING, BROADCAST, WAITING, CALLER = range(11)

KEPT_SPANS = 65_536
_REPORT_EVERY_S = 0.1
_LONG_IDLE_S = 0.02


class Span(NamedTuple):
    """One stay in a stage. The times are those of `time.time()`, so that the spans of all nodes line up."""

    stage: int
    start: float
    end: float


class StageClock:
    """Adds up the seconds of each stage, and remembers the latest switches."""

    __slots__ = ("_log_place", "_log_stages", "_log_times", "_seconds", "_since", "_stage")

    def __init__(self, stage: int, kept_spans: int = KEPT_SPANS) -> None:
        self._seconds = [0.0] * len(STAGES)
        self._stage = stage
        self._since = perf_counter()
        # The log is a ring of the time and the new stage of each switch. A view is quicker to write than its array.
        self._log_times = memoryview(array("d", [self._since]) * kept_spans)
        self._log_stages = [stage] * kept_spans
        self._log_place = 0

    def switch(self, stage: int, at: float = 0.0) -> int:
        """Begins `stage`, now or `at` an earlier `perf_counter()`. Returns the stage that ends."""
        now = at or perf_counter()
        ended = self._stage
        self._seconds[ended] += now - self._since
        self._stage = stage
        self._since = now
        place = self._log_place - 1  # It runs backwards, since 0 is the cheapest end to test for.
        if place < 0:
            place = len(self._log_stages) - 1
        self._log_place = place
        self._log_times[place] = now
        self._log_stages[place] = stage
        return ended

    @contextmanager
    def in_stage(self, stage: int) -> Iterator[None]:
        """For code outside the step loops, where a context manager's microsecond does not matter."""
        outer = self.switch(stage)
        try:
            yield
        finally:
            self.switch(outer)

    def split(self, stage: int, share: float) -> None:
        """Counts the last `share` of the time since the latest switch as `stage`, which then goes on."""
        now = perf_counter()
        self.switch(stage, now - share * (now - self._since))

    def seconds(self) -> list[float]:
        """By stage, up to now. Any thread may call it."""
        seconds = self._seconds[:]
        stage = self._stage
        since = self._since
        seconds[stage] += perf_counter() - since
        return seconds

    def spans(self, start: float, end: float) -> list[Span]:
        """What the log still holds of the time between two values of `time.time()`, the oldest first."""
        place = self._log_place
        times = [*self._log_times[place:], *self._log_times[:place]]
        stages = self._log_stages[place:] + self._log_stages[:place]
        offset = time.time() - perf_counter()
        spans = []
        for switched_at, stage in zip(times, stages, strict=True):
            began = max(switched_at + offset, start)
            if began < end:
                spans.append(Span(stage, began, end))
                end = began
        return spans[::-1]


# A worker that samples outside any stream has nobody to report to, and gets a clock that is never read.
_running = ContextVar("headrace_stage_clock", default=StageClock(IDLE, kept_spans=1))  # noqa: B039
running_clock = _running.get
"""Gives the clock of the request that this thread is serving."""


class WorkerTimes(NamedTuple):
    """How a worker spent some stretch of time."""

    seconds: tuple[float, ...] = (0.0,) * len(WORKER_STAGES)
    """By stage."""
    steps: int = 0
    asleep_s: float = 0.0
    """The part of its work, which is all but `idle`, in which it needed no core."""
    starved_s: float = 0.0
    """The part of its work in which it needed a core and got none. Only Linux tells."""

    @property
    def work_s(self) -> float:
        return sum(self.seconds) - self.seconds[IDLE]

    def plus(self, other: "WorkerTimes", factor: int = 1) -> "WorkerTimes":
        return WorkerTimes(
            tuple([own + factor * more for own, more in zip(self.seconds, other.seconds, strict=True)]),
            self.steps + factor * other.steps,
            self.asleep_s + factor * other.asleep_s,
            self.starved_s + factor * other.starved_s,
        )


class CpuReading(NamedTuple):
    """Three clocks at one moment. They tell a thread that waits from one that computes, however busy the machine."""

    wall_s: float
    cpu_s: float
    """Of the whole process, since an env may compute on threads of its own."""
    starved_s: float
    """How long this thread has been ready to run without a core."""

    @classmethod
    def now(cls) -> "CpuReading":
        return cls(perf_counter(), time.process_time(), _starved_s())

    def shares_off_core(self, earlier: "CpuReading") -> tuple[float, float]:
        """The shares of the time since `earlier` in which the thread slept, and in which it waited for a core."""
        wall_s = (self.wall_s - earlier.wall_s) or math.inf
        off_core = max(1 - (self.cpu_s - earlier.cpu_s) / wall_s, 0.0)
        starved = min(max(self.starved_s - earlier.starved_s, 0.0) / wall_s, off_core)
        return off_core - starved, starved


def _starved_s() -> float:
    try:
        file = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
    except OSError:  # Other systems do not tell.
        return 0.0
    try:
        return int(os.read(file, 128).split()[1]) / 1e9
    finally:
        os.close(file)


class WorkerClock(StageClock):
    """The clock of one worker in one stream. It is the `running_clock()` while the worker serves a request."""

    __slots__ = ("_cpu", "_report_at", "_reported", "_token", "steps")

    def __init__(self) -> None:
        super().__init__(IDLE)
        self.steps = 0
        """Those sampled so far. The clock's owner counts them."""
        self._cpu = CpuReading.now()
        self._reported = WorkerTimes()
        self._report_at = 0.0

    def begin_request(self) -> None:
        self._token = _running.set(self)
        idle_since = self._since
        self.switch(WEIGHTS)
        if self._since - idle_since > _LONG_IDLE_S:
            self._cpu = CpuReading.now()  # What the process did while idle says nothing about the work.

    def end_request(self) -> WorkerTimes | None:
        """Now and then, returns the times since it last did. To send them with every small fragment would slow it."""
        _running.reset(self._token)
        self.switch(IDLE)
        if self._since < self._report_at:
            return None
        self._report_at = self._since + _REPORT_EVERY_S
        totals = WorkerTimes(tuple(self._seconds[: len(WORKER_STAGES)]), self.steps)
        news = totals.plus(self._reported, -1)
        self._reported = totals
        earlier = self._cpu
        self._cpu = CpuReading.now()
        asleep, starved = self._cpu.shares_off_core(earlier)
        return news._replace(asleep_s=asleep * news.work_s, starved_s=starved * news.work_s)
