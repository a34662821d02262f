"""An aggregator's counters."""

import logging
import math
import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from headrace.aggregator.serving.session import Report
from headrace.core.unroll import NEVER_STALE, Unroll

logger = logging.getLogger("headrace")

_COUNTS = (
    "num_steps_sampled",
    "num_steps_delivered",
    "num_steps_dropped",
    "num_steps_replayed",
    "num_batches",
    "num_weight_syncs",
    "num_requests_lost",
    "num_worker_restarts",
    "num_aggregation_worker_restarts",
    "num_bytes_received",
    "num_bytes_decoded",
    "episodes",
    "policy_lag_max",
)
_STALE_VERSIONS_TO_WARN = 5


class Ledger:
    """Not thread-safe: its owner holds the lock."""

    def __init__(self) -> None:
        self.counts = dict.fromkeys(_COUNTS, 0)
        self.fragments_taken = 0
        self._lag_sum = self._lag_rows = 0
        self._episodes: deque[tuple[float, int]] = deque(maxlen=100)
        self._recording: dict[str, int] = {}
        self._last_taken: dict[str, int] = {}
        self._stale_at: dict[str, set[int]] = {}
        self._warned: set[str] = set()
        # Rates leave out start-up: they count from the first batch on.
        self._first_batch_at: float | None = None
        self._delivered_at_first = 0
        self._waited = self._first_wait = 0.0

    def note(self, report: Report) -> None:
        for name, amount in report.counts.items():
            self.counts[name] += amount
        for fragment in report.fragments:
            self.counts["num_bytes_received"] += fragment.nbytes
            self.counts["num_bytes_decoded"] += fragment.raw_bytes
        self._recording |= report.recording
        for failure in report.failures:
            if (steps := self._recording.pop(failure.name, 0)) and not failure.alive:
                logger.warning("The recording lacks about %d steps that %s had not yet written.", steps, failure.name)

    def deliver(self, unrolls: Sequence[Unroll], version: int, waited: float) -> None:
        stamps, oldest = [], version
        for unroll in unrolls:
            if unroll.replayed:
                self.counts["num_steps_replayed"] += unroll.steps
                continue
            self.counts["num_steps_delivered"] += unroll.steps
            if unroll.episodes:
                self._note_episodes(unroll.episodes)
            if self._last_taken.get(unroll.source) != unroll.fragment:
                self._last_taken[unroll.source] = unroll.fragment
                self.fragments_taken += 1
            if unroll.oldest != NEVER_STALE:
                if self._stale_at:
                    self._stale_at.pop(unroll.source, None)
                stamps.append(unroll.versions[: 8 * unroll.steps])
                oldest = min(oldest, unroll.oldest)
        versions = np.frombuffer(b"".join(stamps), "<i8")
        self._lag_sum += version * len(versions) - int(versions.sum())
        self._lag_rows += len(versions)
        self.counts["policy_lag_max"] = max(self.counts["policy_lag_max"], version - oldest)
        self.counts["num_batches"] += 1
        self.note_wait(waited)
        if self._first_batch_at is None:
            self._first_batch_at, self._delivered_at_first = time.monotonic(), self.counts["num_steps_delivered"]
            self._first_wait = waited

    def note_wait(self, seconds: float) -> None:
        if self._first_batch_at is not None:
            self._waited += seconds

    def drop_stale(self, unroll: Unroll, version: int) -> None:
        self.counts["num_steps_dropped"] += unroll.steps
        self._note_episodes(unroll.episodes)
        if unroll.source in self._warned:
            return
        versions = self._stale_at.setdefault(unroll.source, set())
        versions.add(version)
        if len(versions) >= _STALE_VERSIONS_TO_WARN:
            self._warned.add(unroll.source)
            logger.warning(
                "All recent data from %s was too old for max_policy_lag, last by %d versions. Raise max_policy_lag "
                "or broadcast_interval, shorten the fragments, or remove that worker.",
                unroll.source,
                version - unroll.oldest,
            )

    def _note_episodes(self, episodes: Sequence[tuple[float, int]]) -> None:
        self.counts["episodes"] += len(episodes)
        self._episodes.extend(episodes)

    def stats(self) -> dict[str, float]:
        counts = self.counts
        elapsed = math.inf if self._first_batch_at is None else time.monotonic() - self._first_batch_at
        steps_per_s = (counts["num_steps_delivered"] - self._delivered_at_first) / elapsed
        if self._first_batch_at is not None and not steps_per_s:
            steps_per_s = self._delivered_at_first / (self._first_wait + elapsed)
        return counts | {
            "policy_lag_mean": self._lag_sum / max(self._lag_rows, 1),
            "episode_return_mean": _mean(total for total, _ in self._episodes),
            "episode_len_mean": _mean(length for _, length in self._episodes),
            "steps_per_s": steps_per_s,
            "compression_ratio": max(counts["num_bytes_decoded"], 1) / max(counts["num_bytes_received"], 1),
            "learner_wait_fraction": min(self._waited / elapsed, 1.0),
            "recording_buffer_size": sum(self._recording.values()),
        }

    def state(self) -> dict[str, Any]:
        return {"counts": dict(self.counts), "lag": [self._lag_sum, self._lag_rows], "episodes": list(self._episodes)}

    def restore(self, state: dict[str, Any]) -> None:
        self.counts |= {name: int(count) for name, count in state["counts"].items() if name in self.counts}
        self._lag_sum, self._lag_rows = map(int, state["lag"])
        self._episodes.extend((float(total), int(length)) for total, length in state["episodes"])


def _mean(values: Iterable[float]) -> float:
    listed = list(values)
    return sum(listed) / len(listed) if listed else math.nan
