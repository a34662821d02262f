"""What a step costs the learner's process as workers are added, with the simple aggregator and with the tree.

The envs mostly sleep, so that many workers fit on a few cores. Together they offer the same steps a second at every
count. With --atari it measures instead what one real Atari step costs each kind of process, for sizing a cluster.
"""

import argparse
import os
import time
from functools import partial
from typing import Any

import psutil
import ray

import headrace
from headrace.bench import ready_made
from headrace.bench.measure import measure
from headrace.testing import CountingEnv, CountingPolicy


class SleepyEnv(CountingEnv):
    """Sleeps once in 50 steps, which wakes the machine less often than once a step."""

    def __init__(self, steps_per_s: float) -> None:
        super().__init__(200)
        self._nap = 50 / steps_per_s

    def step(self, action: Any) -> Any:
        if self._t % 50 == 0:
            time.sleep(self._nap)
        return super().step(action)


def cpu_of(actors: list[Any]) -> float:
    pids = ray.get([actor.__ray_call__.remote(lambda _: os.getpid()) for actor in actors], timeout=300)
    return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)


def costs(workers: Any, tree: int, seconds: float, **options: Any) -> dict[str, float]:
    cpu_of(workers.remote_workers())  # Returns once all have started.
    options["transport"] = "ray"  # As for workers on other nodes.
    stream = (
        headrace.TreeAggregator(workers, tree, **options) if tree else headrace.SimpleAggregator(workers, **options)
    )
    with stream:
        groups = {
            "workers": workers.remote_workers(),
            "actors": [b.supervisor.actor for b in stream._engine._source._route.branches] if tree else [],
        }
        measure(stream, 2)
        before, steps = {name: cpu_of(group) for name, group in groups.items()}, stream.stats()["num_steps_sampled"]
        result = measure(stream, seconds).numbers
        used = {name: cpu_of(group) - before[name] for name, group in groups.items()}
        steps = stream.stats()["num_steps_sampled"] - steps
        memory = psutil.Process().memory_full_info().uss / 1e6
        return result | {name: cpu * 1e6 / steps for name, cpu in used.items()} | {"mb": memory}


def show(label: str, tree: int, result: dict[str, float]) -> None:
    print(
        "| {} | {} | {steps_per_s:,.0f} | {learner_cpu_us_per_step:.1f} | {actors:.1f} | {workers:.0f} | {mb:.0f} "
        "| {bytes:,.0f} |".format(
            label,
            f"tree of {tree}" if tree else "simple",
            bytes=result["sent_mb_per_s"] * 1e6 / result["steps_per_s"],
            **result,
        ),
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[2, 8, 32])
    parser.add_argument("--steps-per-s", type=float, default=8000, help="offered by all the workers together")
    parser.add_argument("--seconds", type=float, default=6)
    parser.add_argument("--atari", action="store_true")
    args = parser.parse_args()
    print(
        "| Workers | Aggregator | Steps/s | Learner µs/step | Aggregation µs/step | Worker µs/step "
        "| Learner MB | Bytes/step |"
    )
    print("|---|---|---|---|---|---|---|---|")
    if args.atari:
        weights = ready_made.random_weights(ready_made.ATARI_WEIGHTS)
        with headrace.WorkerSet("ALE/Breakout-v5", None, 2, 8) as live:
            show("2 live, random play", 0, costs(live, 0, args.seconds, train_batch_size=3200))
            with ready_made.ReadyMadeWorkers(ready_made.atari_fragment(), 50, weights, 2) as workers:
                for tree in (0, 1):
                    options = {"train_batch_size": 3200, "broadcast_interval": 80}
                    show("2 ready-made", tree, costs(workers, tree, args.seconds, **options))
        return
    for count in args.workers:
        with headrace.WorkerSet(partial(SleepyEnv, args.steps_per_s / count), CountingPolicy, count) as workers:
            for tree in (0, 2):
                show(str(count), tree, costs(workers, tree, args.seconds))


if __name__ == "__main__":
    main()
