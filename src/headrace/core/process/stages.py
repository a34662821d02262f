"""Times the stages of a thread's work, for the profile and the trace.

A thread is always in exactly one stage, so a change of stage is one reading of the clock, noted in a log. The log is
added up later, in bulk. Step loops write to it themselves, since even a call of `switch` would cost 1% on CartPole:

    log = running_clock().log
    for _ in range(ticks):
        log.extend((POLICY, perf_counter()))
        ...
        log.extend((ENV_STEP, perf_counter()))
        ...
"""

import math
import os
import threading
import time
from array import array
from collections import deque
from collections.abc import Iterator, MutableSequence
from contextlib import contextmanager
from contextvars import ContextVar
from time import perf_counter
from typing import Any, NamedTuple

WORKER_STAGES = ("env_step", "env_reset", "policy", "weights", "packing", "recording", "idle")
LEARNER_STAGES = ("decoding", "broadcast", "waiting", "caller")
STAGES = WORKER_STAGES + LEARNER_STAGES
# The code names a stage by its place in STAGES.
ENV_STEP, ENV_RESET, POLICY, WEIGHTS, PACKING, RECORDING, IDLE, DECODING, BROADCAST, WAITING, CALLER = range(11)

KEPT_SPANS = 65_536
LONG_IDLE_S = 0.02
_LONGEST_LOG = 4096
_REPORT_EVERY_S = 0.1


class Span(NamedTuple):
    """One stay in a stage. The times are those of `time.time()`, so that the spans of all nodes line up."""

    stage: int
    start: float
    end: float


class StageClock:
    """Adds up the seconds of each stage, and remembers the latest spans. One thread switches, and any may read."""

    def __init__(self, stage: int, kept_spans: int = KEPT_SPANS) -> None:
        self.log: MutableSequence[Any] = [stage, perf_counter()]
        """The new stage and the time of each switch, in turn. It holds at least the present stage."""
        self._seconds = [0.0] * len(STAGES)
        self._history = array("d")
        """What has been moved out of the log, in the same form."""
        self._kept_entries = 2 * kept_spans
        self._adding_up = threading.RLock()  # A signal handler may read the clock too.

    def switch(self, stage: int) -> int:
        """Begins `stage`, and returns the stage that ends."""
        log = self.log
        ended: int = log[-2]
        log.extend((stage, perf_counter()))
        if len(log) > _LONGEST_LOG:
            self._add_up()
        return ended

    @contextmanager
    def in_stage(self, stage: int) -> Iterator[None]:
        outer = self.switch(stage)
        try:
            yield
        finally:
            self.switch(outer)

    def split(self, stage: int, share: float) -> None:
        """Counts the last `share` of the time since the latest switch as `stage`, which then goes on."""
        now = perf_counter()
        self.log.extend((stage, now - share * (now - self.log[-1])))

    def _add_up(self) -> tuple[int, float]:
        """Moves the finished spans out of the log. Returns the present stage, and when it began."""
        with self._adding_up:
            entries = list(self.log)
            del self.log[: len(entries) - 2]
            seconds = self._seconds
            for stage, began, ended in zip(entries[::2], entries[1::2], entries[3::2], strict=False):
                seconds[stage] += ended - began
            present = entries[-2], entries[-1]
            self._history.fromlist(entries[:-2])
            if len(self._history) > 2 * self._kept_entries:
                del self._history[: -self._kept_entries]
            return present

    def seconds(self) -> list[float]:
        """By stage, up to now."""
        with self._adding_up:
            stage, began = self._add_up()
            seconds = self._seconds.copy()
        seconds[stage] += perf_counter() - began
        return seconds

    def spans(self, start: float, end: float) -> list[Span]:
        """What it remembers of the time between two values of `time.time()`, the oldest first."""
        with self._adding_up:
            entries = [*self._history, *self.log][-self._kept_entries :]
        offset = time.time() - perf_counter()
        edges = [min(max(switched_at + offset, start), end) for switched_at in entries[1::2]]
        spans = map(Span, map(int, entries[::2]), edges, [*edges[1:], end])
        return [span for span in spans if span.start < span.end]


# A worker that samples outside any stream has nobody to report to. It gets this clock, which forgets at once.
_unread = StageClock(IDLE)
_unread.log = deque(_unread.log, maxlen=2)
RUNNING_CLOCK = ContextVar("headrace_stage_clock", default=_unread)
"""The clock of the request that this thread is serving."""
running_clock = RUNNING_CLOCK.get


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
    """The clock of one worker in one stream. Its owner counts `steps`, and calls `report` once `report_at` has come."""

    def __init__(self) -> None:
        super().__init__(IDLE)
        self.steps = 0
        self.report_at = 0.0
        """To send the times with every small fragment would slow it."""
        self._cpu = CpuReading.now()
        self._reported = WorkerTimes()

    def note_long_idle(self) -> None:
        """Call it after LONG_IDLE_S or more. How the process used its core meanwhile says nothing about its work."""
        self._cpu = CpuReading.now()

    def report(self) -> WorkerTimes:
        """The times since the last report."""
        totals = WorkerTimes(tuple(self.seconds()[: len(WORKER_STAGES)]), self.steps)
        news = totals.plus(self._reported, -1)
        self._reported = totals
        earlier = self._cpu
        self._cpu = CpuReading.now()
        self.report_at = self._cpu.wall_s + _REPORT_EVERY_S
        asleep, starved = self._cpu.shares_off_core(earlier)
        return news._replace(asleep_s=asleep * news.work_s, starved_s=starved * news.work_s)
