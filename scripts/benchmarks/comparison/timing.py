"""One stopwatch for every contestant that yields batches, and the bookkeeping that the peers share."""

import time
from abc import ABC, abstractmethod
from typing import NamedTuple

from comparison.workloads import BROADCAST_INTERVAL, NUM_WORKERS


class Totals(NamedTuple):
    steps: int
    """Fresh steps handed to the caller, without the rows that only reset an env."""
    lag: float
    """Summed over those steps: the version at delivery, minus the version that chose the action."""
    broadcasts: int


class Sampler(ABC):
    @abstractmethod
    def next_batch(self) -> object:
        """Broadcasts the weights if that is due, and returns a train batch."""

    @abstractmethod
    def totals(self) -> Totals: ...

    @abstractmethod
    def close(self) -> None: ...

    def first_batch(self) -> None:
        self.next_batch()

    def run(self, seconds: float, warm_up_s: float) -> dict[str, float | None]:
        """The clock starts and stops on the arrival of a batch."""
        self._read(warm_up_s)
        before = self.totals()
        elapsed = self._read(seconds)
        steps, lag, broadcasts = (now - then for now, then in zip(self.totals(), before, strict=True))
        return {
            "value": steps / elapsed,
            "policy_lag": lag / steps,
            "steps": steps,
            "seconds": elapsed,
            "broadcasts": broadcasts,
        }

    def _read(self, seconds: float) -> float:
        began = time.perf_counter()
        while (elapsed := time.perf_counter() - began) < seconds:
            self.next_batch()
        return elapsed


class Tally:
    """Counts a peer's steps, and makes its broadcasts due by Headrace's rule."""

    def __init__(self, workers: int = NUM_WORKERS) -> None:
        self.version = self._steps = self._lag = self._fragments = 0
        # More workers make smaller fragments. They get no more broadcasts for that.
        self._interval = BROADCAST_INTERVAL * workers / NUM_WORKERS

    def advance_if_due(self) -> bool:
        """Asked before each batch. Raises the version once enough fragments were taken since the last time."""
        due = self._fragments >= self._interval
        if due:
            self.version, self._fragments = self.version + 1, 0
        return due

    def take(self, steps: int, version: float) -> None:
        """Notes a fragment, and the mean version of the weights that chose its actions."""
        self._fragments += 1
        self._steps += steps
        self._lag += steps * (self.version - version)

    def totals(self) -> Totals:
        return Totals(self._steps, self._lag, self.version)
