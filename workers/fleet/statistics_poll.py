"""Keeps the learner's copy of the statistics that the remote workers' normalising wrappers hold."""

import math
import threading
import time
from collections.abc import Mapping
from contextlib import suppress

import ray

from headrace.cluster.waiting import call_result, wait_for_calls
from headrace.core.interfaces import Actor
from headrace.workers.envs.wrapper_statistics import Statistics

_EVERY_S = 10.0


class StatisticsPoll:
    """Asks the workers now and then, so that a dead worker's statistics are there for its replacement or a save."""

    def __init__(self, resumed: Mapping[int, Statistics] | None = None) -> None:
        self.latest = dict(resumed or {})
        """By worker index. The dict is replaced and never changed in place, so that any thread may read it."""
        self.normalises = True
        """True until a worker has answered that its envs have no normalising wrapper."""
        self._awaited: dict[int, ray.ObjectRef[Statistics]] = {}
        self._polled_at = -math.inf
        self._lock = threading.RLock()

    def ask(self, members: Mapping[int, Actor]) -> "dict[int, ray.ObjectRef[Statistics]]":
        """Asks each of these workers, which first serves its queued requests. Returns the calls."""
        with self._lock:
            self.collect(0)
            refs: dict[int, ray.ObjectRef[Statistics]]
            refs = {index: member.wrapper_statistics.remote() for index, member in members.items()}
            self._awaited |= refs
            return refs

    @property
    def is_due(self) -> bool:
        return self.normalises and time.monotonic() - self._polled_at > _EVERY_S

    def poll(self, members: Mapping[int, Actor]) -> None:
        """Asks the members that owe no answer. Asking a slow member again would discard its earlier answer."""
        with self._lock:
            self._polled_at = time.monotonic()
            self.collect(0)
            if self.normalises:
                self.ask({index: member for index, member in members.items() if index not in self._awaited})

    @property
    def is_waiting(self) -> bool:
        """Whether a worker still owes an answer."""
        return self.normalises and bool(self._awaited)

    def collect(self, timeout_s: float) -> None:
        """Takes in the answers that have come. A worker that has died keeps its last one."""
        with self._lock:
            ready = wait_for_calls(self._awaited.values(), timeout_s, check=lambda: None)  # The caller watches Ray.
            answers = {}
            for index in [index for index, ref in self._awaited.items() if ref in ready]:
                with suppress(ray.exceptions.RayError):  # The aggregator reports a worker's fault.
                    answers[index] = call_result(self._awaited.pop(index), 0, check=lambda: None)
            self.latest = self.latest | {index: answer for index, answer in answers.items() if answer}
            if answers and not self.latest:
                self.normalises = False

    def keep_only(self, num_workers: int) -> None:
        with self._lock:
            self.latest = {index: own for index, own in self.latest.items() if index <= num_workers}
            self._awaited = {index: ref for index, ref in self._awaited.items() if index <= num_workers}
