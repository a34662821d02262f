"""Reads a stream for a while, and says what held it back."""

import time
from collections.abc import Callable

from headrace.core.interfaces import Aggregator, Batch

_WARM_UP_S = 0.5
_PROGRESS_EVERY_S = 0.25
_NEAR_THE_LIMIT = 0.8


def measure(
    stream: Aggregator[Batch],
    seconds: float,
    learner_s: float = 0.0,
    progress: Callable[[float, float], None] | None = None,
) -> dict[str, float]:
    """Counts only the fresh steps that are delivered after the warm-up. `progress` gets seconds and steps a second."""

    def learn() -> float:
        began = time.perf_counter()
        stream.next_batch()
        waited = time.perf_counter() - began
        if learner_s:
            time.sleep(learner_s)
        return waited

    learn()
    warm = time.perf_counter() + min(_WARM_UP_S, seconds)
    while time.perf_counter() < warm:
        learn()
    before, began, cpu = stream.stats(), time.perf_counter(), time.process_time()
    waited = shown = elapsed = 0.0
    while elapsed < seconds:
        waited += learn()
        elapsed = time.perf_counter() - began
        if progress and elapsed - shown > _PROGRESS_EVERY_S:
            shown = elapsed
            progress(elapsed, (stream.stats()["num_steps_delivered"] - before["num_steps_delivered"]) / elapsed)
    cpu, after = time.process_time() - cpu, stream.stats()
    gained = {name: after[name] - before[name] for name in after if name.startswith("num_")}
    return {
        "steps_per_s": gained["num_steps_delivered"] / elapsed,
        "replayed_steps_per_s": gained["num_steps_replayed"] / elapsed,
        "dropped_steps_per_s": gained["num_steps_dropped"] / elapsed,
        "mb_per_s": gained["num_bytes_decoded"] / elapsed / 1e6,
        "sent_mb_per_s": gained["num_bytes_received"] / elapsed / 1e6,
        "compression_ratio": after["compression_ratio"],
        "policy_lag_mean": after["policy_lag_mean"],
        "policy_lag_max": after["policy_lag_max"],
        "learner_wait_fraction": waited / elapsed,
        "learner_cpu_us_per_step": cpu * 1e6 / max(gained["num_steps_delivered"], 1),
        "seconds": elapsed,
        "num_workers": after["num_workers"],
        "num_local_channels": after["num_local_channels"],
    }


def transport_in_use(result: dict[str, float]) -> str:
    local, workers = result["num_local_channels"], result["num_workers"]
    if not local:
        return "Ray calls" if workers else "none, in one process"
    return "local channel" if local == workers else f"local channel for {local} of {workers} workers, else Ray calls"


def diagnose(result: dict[str, float], *, central: bool = False, paced: bool = False) -> tuple[str, str]:
    """The bottleneck, and the option to change."""
    share = result["share_of_limit"]
    if result["learner_wait_fraction"] < 0.25:
        return "learner", "it seldom waits for data. Speed up its update, or raise --train-batch-size."
    if result["dropped_steps_per_s"] > result["steps_per_s"] / 2:
        return "transport", "much of the data is dropped as too old. Raise --max-policy-lag or --broadcast-interval."
    if share >= _NEAR_THE_LIMIT:
        return "workers", "they run near their limit. Raise --num-workers, or --num-envs-per-worker."
    if paced:
        return "transport", "workers may be waiting for new weights. Raise --max-policy-lag, or leave it out."
    if central:
        return "transport", "each step waits for a server. Raise --num-envs-per-worker, or use --inference local."
    advice = "Raise --fragments-per-request or --num-envs-per-worker."
    if result["num_local_channels"] == result["num_workers"]:
        advice = "Raise --rollout-fragment-length and --train-batch-size, or leave the learner a core."
    return "transport", f"packing, moving and decoding the data cost {1 - share:.0%} of the limit. {advice}"
