"""Keeps the learner's copy of the statistics that the remote workers' normalising wrappers hold."""

import math
import threading
import time
from collections.abc import Mapping
from contextlib import suppress

import ray

from headrace.core.interfaces import Actor
from headrace.workers.envs.wrapper_statistics import Statistics

_EVERY_S = 10.0


class StatisticsPoll:
    """It asks now and then, so that a worker's statistics outlive it: for its replacement, and for a save."""

    def __init__(self, resumed: Mapping[int, Statistics] | None = None) -> None:
        self.latest = dict(resumed or {})
        """By worker index. It is replaced and never changed, so that any thread may read it."""
        self.normalises = True
        """Until a worker has said that its envs do not."""
        self._awaited: dict[int, ray.ObjectRef[Statistics]] = {}
        self._polled_at = -math.inf
        self._lock = threading.RLock()

    def ask(self, members: Mapping[int, Actor]) -> "dict[int, ray.ObjectRef[Statistics]]":
        """Each member answers behind its requests."""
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
        """Asks those members that owe no answer. A slow one's would else be given up for a newer one each time."""
        with self._lock:
            self._polled_at = time.monotonic()
            self.collect(0)
            if self.normalises:
                self.ask({index: member for index, member in members.items() if index not in self._awaited})

    @property
    def is_waiting(self) -> bool:
        return self.normalises and bool(self._awaited)

    def collect(self, timeout_s: float) -> None:
        """Takes in the answers that have come. A worker that has died keeps its last one."""
        with self._lock:
            refs = list(self._awaited.values())
            ready = set(ray.wait(refs, num_returns=len(refs), timeout=timeout_s)[0])
            answers = {}
            for index in [index for index, ref in self._awaited.items() if ref in ready]:
                with suppress(ray.exceptions.RayError):  # The aggregator tells of a worker's fault.
                    answers[index] = ray.get(self._awaited.pop(index), timeout=_EVERY_S)
            self.latest = self.latest | {index: answer for index, answer in answers.items() if answer}
            if answers and not self.latest:
                self.normalises = False

    def keep_only(self, num_workers: int) -> None:
        with self._lock:
            self.latest = {index: own for index, own in self.latest.items() if index <= num_workers}
            self._awaited = {index: ref for index, ref in self._awaited.items() if index <= num_workers}
