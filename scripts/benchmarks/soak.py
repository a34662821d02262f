"""Streams with replay while a worker or an aggregation actor is killed, frozen or broken every few seconds.

Every fresh step is checked against all that came before. Exits with 1 if one repeats, the ledger is ever off, or
the stream does not recover.
"""

import argparse
import json
import logging
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import ray

import headrace
from headrace.testing import CountingEnv, CountingPolicy

LONGEST_RECOVERY_S = 120


class BreakableEnv(CountingEnv):
    """Raises once a file named after its process appears."""

    def __init__(self, folder: str) -> None:
        super().__init__((20, 3, 70), step_seconds=0.0005)
        self._fuse = Path(folder, str(os.getpid()))

    def reset(self, **options: Any) -> Any:
        if self._fuse.exists():
            raise RuntimeError("the soak broke this env")
        return super().reset(**options)


def inject(stream: Any, fault: str, folder: str) -> None:
    if fault == "aggregation actor killed":
        actor = random.choice(list(stream._actors.tree.branches.values())).supervisor.actor
    else:
        actor = random.choice(stream.workers.remote_workers())
    pid = ray.get(actor.__ray_call__.remote(lambda _: os.getpid()), timeout=60)
    if fault == "env raised":
        Path(folder, str(pid)).touch()
    else:
        os.kill(pid, signal.SIGSTOP if fault == "worker frozen" else signal.SIGKILL)


def memory_mb() -> dict[str, int]:
    learner, total = psutil.Process(), 0
    for process in [learner, *learner.children(recursive=True)]:
        try:
            total += process.memory_full_info().pss
        except psutil.NoSuchProcess:
            continue
    return {"learner": learner.memory_info().rss >> 20, "all": total >> 20}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--fault-every", type=float, default=10, metavar="SECONDS")
    parser.add_argument("--num-workers", type=int, default=3)
    parser.add_argument("--num-aggregation-workers", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    random.seed(args.seed)
    logging.getLogger("headrace").setLevel(logging.ERROR)
    faults = ["worker killed", "worker frozen", "env raised"] + ["aggregation actor killed"] * bool(
        args.num_aggregation_workers
    )
    policy, problems = CountingPolicy(), Counter(repeated_steps=0, ledger_off=0, wrong_weights=0, not_recovered=0)
    recoveries: dict[str, list[float]] = {fault: [] for fault in faults}
    last_step: dict[int, tuple[int, int]] = {}
    memory, longest_wait = [], 0.0
    with (
        tempfile.TemporaryDirectory() as folder,
        headrace.sample_stream(
            partial(BreakableEnv, folder),
            policy,
            num_workers=args.num_workers,
            num_aggregation_workers=args.num_aggregation_workers,
            train_batch_size=200,
            replay_proportion=1,
            replay_buffer_num_slots=200,
            sample_timeout_s=3,
            max_worker_restarts=1000,
            seed=args.seed,
        ) as stream,
    ):
        began = time.monotonic()
        fault, fault_at, next_fault_at, restarts = None, 0.0, began + args.fault_every, 0
        heard: set[int] = set()
        known: set[int] = set()
        restarts_before = batches_since = 0
        while (now := time.monotonic()) < began + 60 * args.minutes or fault:
            policy.action = int(stream.stats()["weights_version"]) + 1  # So each action names its version.
            batch, stats = stream.next_batch(timeout=120), stream.stats()
            if len(last_step) >= args.num_workers:
                longest_wait = max(longest_wait, time.monotonic() - now)
            accounted = sum(stats[f"num_steps_{name}"] for name in ("delivered", "dropped", "buffered"))
            problems["ledger_off"] += stats["num_steps_sampled"] != accounted
            fresh = ~batch["replayed"]
            problems["wrong_weights"] += int((batch["actions"] != batch["weights_version"]).sum())
            for name, episode, t, _ in batch["obs"][fresh].tolist():
                # An env's steps come in order, so one that is no later than the last is a repeat.
                problems["repeated_steps"] += (episode, t) <= last_step.get(name, (-1, -1))
                last_step[name] = (episode, t)
                heard.add(name)
            if stats["num_worker_restarts"] + stats["num_aggregation_worker_restarts"] > restarts:
                restarts = int(stats["num_worker_restarts"] + stats["num_aggregation_worker_restarts"])
                batches_since = 0
            if fault and restarts > restarts_before:
                batches_since += 1
                if batches_since == 5:  # By now, what was queued before the fault has passed.
                    heard = set()
                whole = batches_since > 5 and len(heard) >= args.num_workers
                if whole and (fault == "aggregation actor killed" or heard - known):
                    recoveries[fault].append(time.monotonic() - fault_at)
                    fault = None
            elif not fault and now > next_fault_at and len(last_step) >= args.num_workers:
                fault, fault_at, restarts_before, known = random.choice(faults), now, restarts, set(last_step)
                next_fault_at = now + args.fault_every * random.uniform(0.5, 1.5)
                inject(stream, fault, folder)
            if fault and now - fault_at > LONGEST_RECOVERY_S:
                problems["not_recovered"] += 1
                break
            if now - began >= 60 * len(memory):
                memory.append(memory_mb())
                print(f"minute {len(memory) - 1}: {restarts} restarts, MB {memory[-1]}", file=sys.stderr)
    report = {
        "faults": {
            fault: {"count": len(times), "median_s": round(statistics.median(times), 1), "max_s": round(max(times), 1)}
            for fault, times in recoveries.items()
            if times
        },
        "longest_wait_for_a_batch_s": round(longest_wait, 1),
        **problems,
        **{name: value for name, value in stream.stats().items() if name.startswith("num_") and value},
        "mb_by_minute": {name: [sample[name] for sample in memory] for name in ("learner", "all")},
    }
    print(json.dumps(report, indent=1))
    sys.exit(any(problems.values()))


if __name__ == "__main__":
    main()
