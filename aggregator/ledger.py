"""An aggregator's counters."""

import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NotRequired, TypedDict

import numpy as np

from headrace.aggregator.episode_history import EpisodeHistory
from headrace.aggregator.recording_backlog import RecordingBacklog
from headrace.core.batch.episodes import Episodes
from headrace.core.codec.items import NEVER_STALE, Items, fresh_steps
from headrace.core.nest import Array
from headrace.core.report import Report
from headrace.core.spaces.infos import MissingKeys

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
_GAUGES = ("num_local_channels", "num_requests_in_flight")
_STALE_VERSIONS_TO_WARN = 5
_STALE_FRAGMENTS_TO_WARN = 1000
_EPISODES_WITHOUT_STEPS_TO_WARN = 1000


class LedgerState(TypedDict):
    """As docs/state-format.md describes it."""

    counts: dict[str, int]
    lag: list[int]
    episodes: list[tuple[float, int]]
    timesteps: NotRequired[list[tuple[int, int]]]


class Ledger:
    """Counts what was sampled, delivered and dropped. It is not thread-safe: the engine holds its lock."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self.counts = dict.fromkeys(_COUNTS, 0)
        self._lag_sum = self._lag_rows = 0
        self.history = EpisodeHistory()
        self.timesteps: dict[int, int] = {}
        self._missing_keys = MissingKeys()
        self._gauges: dict[str, int] = {}
        self.backlog = RecordingBacklog()
        self._stale_at: dict[str, list[int]] = {}
        """By worker, the versions that were current when its items were dropped, since any was last delivered."""
        self._warned: set[str] = set()
        """The workers that were named as always too old."""
        self._episodes_without_steps = 0
        # Rates leave out start-up: they count from the first batch on.
        self._first_batch_at: float | None = None
        self._closed_at: float | None = None
        self._delivered_at_first = self._steps_in_first = 0
        self._waited = self._first_wait = 0.0

    def note(self, report: Report) -> None:
        for name, amount in report.counts.items():
            self.counts[name] += amount
        for fragment in report.fragments:
            for policy in fragment.policies:
                self.counts["num_bytes_received"] += len(policy.packed.payload)
                self.counts["num_bytes_decoded"] += policy.packed.raw_bytes
        for episodes in report.episodes:
            self._note_episodes(episodes)
        if report.counts.get("num_steps_sampled"):
            self._episodes_without_steps = 0
        elif report.episodes:
            self._note_no_steps(sum(len(episodes.table) for episodes in report.episodes))
        for news in report.unseen_info_keys:
            self._missing_keys.note(*news)
        self.timesteps.update(report.timesteps)
        if report.gauges:
            self._gauges = report.gauges
        self.backlog.note(report)

    def _note_no_steps(self, episodes: int) -> None:
        before = self._episodes_without_steps
        self._episodes_without_steps += episodes
        if before < _EPISODES_WITHOUT_STEPS_TO_WARN <= self._episodes_without_steps:
            logger.warning(
                "The last %d episodes gave no step to deliver. With deliver_frozen=False, policy_mapping_fn must "
                "choose one of policies_to_train for some agent.",
                self._episodes_without_steps,
            )

    def deliver(self, fresh: Sequence[Items], steps: int, version: int, waited: float) -> None:
        """Counts a batch of so many `steps`. Those that are not among the `fresh` items are replayed."""
        num_fresh = fresh_steps(fresh)
        self.counts["num_steps_delivered"] += num_fresh
        self.counts["num_steps_replayed"] += steps - num_fresh
        versions = []
        for piece in fresh:
            self._note_episodes(piece.ended_episodes())
            versions += piece.versions_with_lag()
            if self._stale_at and piece.oldest_version() != NEVER_STALE:
                self._stale_at.pop(piece.source, None)
        if versions:
            self._note_lags(np.concatenate(versions), version)
        self.counts["num_batches"] += 1
        self.note_wait(waited)
        if self._first_batch_at is None:
            self._first_batch_at = self._clock()
            self._delivered_at_first = self.counts["num_steps_delivered"]
            self._steps_in_first = num_fresh
            self._first_wait = waited

    def _note_lags(self, versions: Array, current: int) -> None:
        if len(versions):
            self._lag_sum += current * len(versions) - int(versions.sum())
            self._lag_rows += len(versions)
            oldest = versions.item(versions.argmin())
            self.counts["policy_lag_max"] = max(self.counts["policy_lag_max"], current - oldest)

    def note_wait(self, seconds: float) -> None:
        if self._first_batch_at is not None:
            self._waited += seconds

    def drop(self, items: Items) -> None:
        self.counts["num_steps_dropped"] += items.steps
        self._note_episodes(items.ended_episodes())

    def drop_stale(self, items: Items, version: int) -> None:
        self.drop(items)
        if items.source in self._warned:
            return
        versions = self._stale_at.setdefault(items.source, [])
        versions.append(version)
        if len(set(versions)) >= _STALE_VERSIONS_TO_WARN or len(versions) >= _STALE_FRAGMENTS_TO_WARN:
            self._warned.add(items.source)
            del self._stale_at[items.source]
            logger.warning(
                "All recent data from %s was too old for max_policy_lag, last by %d versions. Raise max_policy_lag "
                "or broadcast_interval, shorten the fragments, or remove that worker. If it is your own and returns "
                "weights_version, that must be the version which its set_weights got.",
                items.source,
                version - items.oldest_version(),
            )

    def _note_episodes(self, episodes: Episodes) -> None:
        count = len(episodes.table)
        if count:
            self.counts["episodes"] += count
            self.history.add(episodes)

    def close(self, last_counts: Mapping[str, int]) -> None:
        self.counts |= last_counts
        self._gauges = {}
        self._closed_at = self._clock()
        self._missing_keys.close()

    def stats(self) -> dict[str, float]:
        """The BatchQueue adds the statistics of what it holds."""
        counts = self.counts
        returns, lengths = self.history.recent()
        now = self._clock() if self._closed_at is None else self._closed_at
        elapsed = math.inf if self._first_batch_at is None else (now - self._first_batch_at) or math.inf
        steps_per_s = (counts["num_steps_delivered"] - self._delivered_at_first) / elapsed
        if self._first_batch_at is not None and not steps_per_s:  # The first batch is all there is to go by.
            steps_per_s = self._steps_in_first / ((self._first_wait + elapsed) or math.inf)
        return counts | {
            "policy_lag_mean": self._lag_sum / max(self._lag_rows, 1),
            "episode_return_mean": float(returns.sum()) / len(returns) if len(returns) else math.nan,
            "episode_len_mean": int(lengths.sum()) / len(lengths) if len(lengths) else math.nan,
            "steps_per_s": steps_per_s,
            "compression_ratio": max(counts["num_bytes_decoded"], 1) / max(counts["num_bytes_received"], 1),
            "learner_wait_fraction": min(self._waited / elapsed, 1.0),
            "recording_buffer_size": self.backlog.steps,
            **{name: self._gauges.get(name, 0) for name in _GAUGES},
        }

    def state(self) -> LedgerState:
        returns, lengths = self.history.recent()
        episodes = list(zip(returns.tolist(), lengths.tolist(), strict=True))
        lag = [self._lag_sum, self._lag_rows]
        timesteps = list(self.timesteps.items())
        return {"counts": dict(self.counts), "lag": lag, "episodes": episodes, "timesteps": timesteps}

    def restore(self, state: LedgerState, num_workers: int = 1) -> None:
        self.counts |= {name: int(count) for name, count in state["counts"].items() if name in self.counts}
        self._lag_sum, self._lag_rows = map(int, state["lag"])
        returns, lengths = np.array(state["episodes"], np.float64).reshape(len(state["episodes"]), 2).T
        self.history.restore(returns, lengths)
        # A state of format 1 may lack the timesteps.
        timesteps = state.get("timesteps", [(1, self.counts["num_steps_sampled"] // num_workers)])
        self.timesteps.update({int(index): int(timestep) for index, timestep in timesteps})
