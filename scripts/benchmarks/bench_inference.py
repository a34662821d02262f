"""Central against local inference on CartPole, for a small network and for one of 50 MB. Prints a Markdown table.

With `--overhead` it prints three ratios instead, in about half a minute: what central inference costs with a cheap
policy and with a slow one, and the Ray calls for each fragment of a worker on another node.

Each row runs in a process and a Ray of its own. With `--runs`, the rows take turns, and each figure is a median.
The weights change and are broadcast every two seconds. Latency is the time of one `compute_actions` call as a worker
sees it. Memory is that of the learner and all of Ray's processes, with shared pages counted once (PSS, so it needs
Linux). It needs psutil.

Central rows use the local channel, but for those marked "Ray calls", which set `transport="ray"`.
"""

import argparse
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np
import psutil
import ray
from comparison.policies import LeanPolicy
from ray.cluster_utils import Cluster

import headrace
from headrace.cluster.embedded_ray import loopback_only

ENV = "CartPole-v1"
BROADCAST_EVERY_S = 2.0
WARM_UP_S = 3.0
TIMEOUT_S = 300
SLEEP_S = 0.002
# Hidden sizes, and a fragment's length: short for the slow network, so that many fragments fall within a run.
NETWORKS = {"small": ((64, 64), 50), "large": ((2048,) * 4, 10)}
THROUGH_RAY, UNBATCHED = "central, Ray calls", "central, no batching"
# Network, envs a worker, inference.
ROWS = [
    ("small", 4, "local"),
    ("small", 4, "central"),
    ("small", 4, THROUGH_RAY),
    ("large", 4, "local"),
    ("large", 4, "central"),
    ("large", 4, THROUGH_RAY),
    ("large", 4, UNBATCHED),
]


def start_timing(worker: Any) -> None:
    compute_actions, calls = worker.policy.compute_actions, []

    def timed(*args: Any, **kwargs: Any) -> Any:
        began = time.monotonic()
        output = compute_actions(*args, **kwargs)
        calls.append((began, time.monotonic() - began))
        return output

    worker.policy.compute_actions, worker.timed_calls = timed, calls


def on_each(actors: list[Any], function: Any) -> list[Any]:
    return ray.get([actor.__ray_call__.remote(function) for actor in actors], timeout=TIMEOUT_S)


def total_memory() -> int:
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.NoSuchProcess):  # Ray ends its idle processes as it likes.
            total += process.memory_full_info().pss
    return total


def read_for(stream: Any, policy: headrace.MLPPolicy, seconds: float) -> None:
    began = broadcast_at = time.monotonic()
    while (now := time.monotonic()) < began + seconds:
        if now >= broadcast_at:
            broadcast_at = now + BROADCAST_EVERY_S
            policy.get_weights(copy=False)["b0"] += 1e-3  # A server would not load weights that are as before.
            stream.broadcast_new_weights()
        stream.next_batch(timeout=TIMEOUT_S)


def measure(network: str, num_envs: int, inference: str, args: argparse.Namespace) -> dict[str, float]:
    hidden_sizes, length = NETWORKS[network]
    with gym.make(ENV) as env:
        spaces, config = (env.observation_space, env.action_space), {"hidden_sizes": hidden_sizes}
    options = {UNBATCHED: {"inference_max_batch_size": num_envs}, THROUGH_RAY: {"transport": "ray"}}.get(inference, {})
    with headrace.sample_stream(
        env=ENV,
        policy=headrace.PolicySpec(headrace.MLPPolicy, *spaces, config),
        num_workers=args.num_workers,
        num_envs_per_worker=num_envs,
        rollout_fragment_length=length,
        train_batch_size=length * num_envs,
        broadcast_interval=10**9,
        inference="local" if inference == "local" else "central",
        seed=0,
        **options,
    ) as stream:
        policy, workers = stream.workers.local_worker().policy, stream.workers.remote_workers()
        on_each(workers, start_timing)
        stream.next_batch(timeout=TIMEOUT_S)
        read_for(stream, policy, WARM_UP_S)
        before, began = stream.stats()["num_steps_delivered"], time.monotonic()
        read_for(stream, policy, args.seconds)
        steps, ended = stream.stats()["num_steps_delivered"] - before, time.monotonic()
        memory = total_memory()
        calls = np.concatenate(on_each(workers, lambda worker: np.array(worker.timed_calls)))
        servers = ray.get([server.stats.remote() for server in stream.workers.inference_servers()], timeout=TIMEOUT_S)
        size = sum(array.nbytes for array in policy.get_weights(copy=False).values())
    median, p99 = np.percentile(calls[(calls[:, 0] >= began) & (calls[:, 0] < ended), 1], [50, 99]) * 1000
    rows = servers[0]["batch_size_mean"] if servers else num_envs
    return {"size": size, "rate": steps / (ended - began), "memory": memory, "median": median, "p99": p99, "rows": rows}


class SleepingEnv(gym.Wrapper):
    def __init__(self) -> None:
        super().__init__(gym.make(ENV).unwrapped)

    def step(self, action: Any) -> Any:
        time.sleep(SLEEP_S)
        return self.env.step(action)


class SleepingPolicy(LeanPolicy):
    """Its pass takes the same time for any number of rows and leaves the CPU idle, as one on an accelerator does."""

    def compute_actions(self, obs: np.ndarray, state: Any, **options: Any) -> Any:
        time.sleep(SLEEP_S)
        return super().compute_actions(obs, state, **options)


def steps_per_second(stream: Any, seconds: float) -> float:
    """It first takes the batches that were sampled while the stream was not being read."""
    began = time.monotonic()
    while time.monotonic() < began + seconds / 3:
        stream.next_batch(timeout=TIMEOUT_S)
    steps = 0
    began = time.monotonic()
    while time.monotonic() < began + seconds:
        steps += stream.next_batch(timeout=TIMEOUT_S).count
    return steps / (time.monotonic() - began)


def wait_for_workers(stream: Any) -> None:
    on_each(stream.workers.remote_workers(), lambda _: None)
    stream.next_batch(timeout=TIMEOUT_S)


def lean(seconds: float) -> None:
    options = {"num_workers": 2, "num_envs_per_worker": 4, "seed": 0}
    with (
        headrace.sample_stream(ENV, LeanPolicy(4, 2), **options) as local,
        headrace.sample_stream(ENV, LeanPolicy(4, 2), inference="central", **options) as central,
    ):
        wait_for_workers(local)
        wait_for_workers(central)
        turns = [[steps_per_second(stream, seconds / 2) for stream in (local, central)] for _ in range(3)]
    local_rate, central_rate = np.median(turns, axis=0)
    print(
        f"Lean policy, 2 workers of 4 CartPoles: {central_rate:,.0f} steps/s central and {local_rate:,.0f} local, "
        f"a share of {central_rate / local_rate:.2f}."
    )


def sleeping(seconds: float) -> None:
    options = {"num_workers": 2, "num_envs_per_worker": 8, "env_stepping": "threads", "inference": "central"}
    with headrace.sample_stream(SleepingEnv, SleepingPolicy(4, 2), **options) as stream:
        wait_for_workers(stream)
        rate = steps_per_second(stream, 2 * seconds)
        stats = ray.get(stream.workers.inference_servers()[0].stats.remote(), timeout=TIMEOUT_S)
    print(
        f"A pass of 2 ms, 2 workers of 8 envs of 2 ms on threads: {rate:,.0f} steps/s, {stats['batch_size_mean']:.1f} "
        f"rows a pass, a share of {rate / (16 / (2 * SLEEP_S)):.2f} of one step every 4 ms for each env."
    )


def count_actor_calls(worker: Any) -> None:
    """Counts all the calls that this worker makes to other actors."""
    call = ray.actor.ActorHandle._actor_method_call
    worker.num_actor_calls = 0

    def counted(*args: Any, **kwargs: Any) -> Any:
        worker.num_actor_calls += 1
        return call(*args, **kwargs)

    ray.actor.ActorHandle._actor_method_call = counted


def calls(seconds: float) -> None:
    with loopback_only():
        cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False})
        try:
            cluster.add_node(num_cpus=1)
            options = {"num_workers": 1, "rollout_fragment_length": 50, "broadcast_interval": 10**9}
            with headrace.sample_stream(ENV, LeanPolicy(4, 2), address=cluster.address, **options) as stream:
                workers = stream.workers.remote_workers()
                wait_for_workers(stream)
                on_each(workers, count_actor_calls)
                before = stream.stats()["num_steps_sampled"]
                steps_per_second(stream, seconds / 2)
                (own_calls,) = on_each(workers, lambda worker: worker.num_actor_calls)
                fragments = (stream.stats()["num_steps_sampled"] - before) / 50
        finally:
            cluster.shutdown()
    print(
        f"A worker on another node, no broadcast: {fragments:,.0f} fragments, each one request, and {own_calls} calls "
        f"of its own: {1 + own_calls / fragments:.2f} Ray calls for each fragment."
    )


RATIOS = {"lean": lean, "sleeping": sleeping, "calls": calls}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, help="how long to measure each row (default: 12, or 2 for ratios)")
    parser.add_argument("--overhead", nargs="*", choices=RATIOS, help="print these ratios, or all three")
    parser.add_argument("--num-workers", type=int, default=8)
    parser.add_argument("--network", choices=NETWORKS, help="measure only this one")
    parser.add_argument("--runs", type=int, default=1)
    args = parser.parse_args()
    if args.seconds is None:
        args.seconds = 12 if args.overhead is None else 2
    if min(args.seconds, args.num_workers, args.runs) < 1:
        parser.error("--seconds, --num-workers and --runs must be at least 1")
    if args.overhead is not None:
        ray.cloudpickle.register_pickle_by_value(sys.modules[LeanPolicy.__module__])
        for name in args.overhead or RATIOS:
            RATIOS[name](args.seconds)
        return
    runs: dict[tuple[str, int, str], list[dict[str, float]]] = {}
    for row in [row for row in ROWS if args.network in (None, row[0])] * args.runs:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            runs.setdefault(row, []).append(process.submit(measure, *row, args).result())
        print(f"{row}: {runs[row][-1]['rate']:,.0f} steps/s", file=sys.stderr)
    print("| Network | Envs a worker | Inference | Steps/s | Memory, MB | Median latency, ms | p99, ms | Rows a pass |")
    print("|---|--:|---|--:|--:|--:|--:|--:|")
    rates = {}
    for row, own in runs.items():
        found = {name: statistics.median(run[name] for run in own) for name in own[0]}
        rates[row] = found["rate"]
        print(
            f"| {found['size'] / 1e6:.2g} MB | {row[1]} | {row[2]} | {found['rate']:,.0f} "
            f"| {found['memory'] / 1e6:,.0f} | {found['median']:.2f} | {found['p99']:.2f} | {found['rows']:.1f} |",
            flush=True,
        )
    print()
    for (network, num_envs, inference), rate in rates.items():
        gain = rates[network, num_envs, "central"] / rate
        if inference == THROUGH_RAY:
            print(f"With the {network} network, the local channel gives {gain:.1f} times the throughput of Ray calls.")
        elif inference == UNBATCHED:
            print(f"With {num_envs} envs a worker, batching across callers gives {gain:.1f} times the throughput.")


if __name__ == "__main__":
    main()
