"""Reads a stream for a while, and measures it."""

import time
from typing import NamedTuple

from headrace.aggregator.profiling.profile import Profile
from headrace.aggregator.stream import SampleStream
from headrace.core.interfaces import Batch

_WARM_UP_S = 0.5


class Measurement(NamedTuple):
    numbers: dict[str, float]
    profile: Profile


def _learn(stream: SampleStream[Batch], seconds: float, learner_s: float) -> float:
    """Takes at least one batch. Returns the seconds that it took."""
    began = time.perf_counter()
    elapsed = 0.0
    while elapsed < seconds:
        stream.next_batch()
        if learner_s:
            time.sleep(learner_s)
        elapsed = time.perf_counter() - began
    return elapsed


def measure(stream: SampleStream[Batch], seconds: float, learner_s: float = 0.0) -> Measurement:
    """Only what follows a warm-up counts. `learner_s` is slept for each batch."""
    stream.next_batch()
    _learn(stream, min(_WARM_UP_S, seconds), learner_s)
    before = stream.stats()
    warm = stream.profile()
    cpu_before = time.process_time()
    elapsed = _learn(stream, seconds, learner_s)
    cpu_s = time.process_time() - cpu_before
    after = stream.stats()
    whole = stream.profile()
    profile = whole.since(warm)
    gained = {name: after[name] - before[name] for name in after if name.startswith("num_")}
    numbers = {
        "steps_per_s": gained["num_steps_delivered"] / elapsed,
        "replayed_steps_per_s": gained["num_steps_replayed"] / elapsed,
        "dropped_steps_per_s": gained["num_steps_dropped"] / elapsed,
        "mb_per_s": gained["num_bytes_decoded"] / elapsed / 1e6,
        "sent_mb_per_s": gained["num_bytes_received"] / elapsed / 1e6,
        "compression_ratio": after["compression_ratio"],
        "policy_lag_mean": after["policy_lag_mean"],
        "policy_lag_max": after["policy_lag_max"],
        "learner_wait_fraction": profile.learner["waiting"] / elapsed,
        "learner_cpu_us_per_step": cpu_s * 1e6 / max(gained["num_steps_delivered"], 1),
        "seconds": elapsed,
        "num_workers": after["num_workers"],
        "num_local_channels": after["num_local_channels"],
    }
    # A short run may have been fed from the queue, with no word from any worker.
    return Measurement(numbers, profile if profile.workers else whole)
