"""Whole episodes and rollouts: their speed beside unrolls, and what a lag bound does to them.

Each stream has two workers, and makes its own broadcasts.
"""

import argparse
import asyncio
import statistics
import time
from functools import partial
from itertools import islice

import gymnasium
import numpy as np

import headrace
from headrace.cluster.hold import hold_ray

SHORT, LONG = 10, 100
LONG_SHARE = 0.2
ROLLOUT_S_A_ROW = 0.002
"""So that a rollout takes 56 ms on average."""


class Uneven(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, LONG, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = LONG if self.np_random.random() < LONG_SHARE else SHORT
        return np.float32([self.left]), {}

    def step(self, action):
        self.left -= 1
        return np.float32([self.left]), 1.0, self.left == 0, False, {}


class Rollouts:
    """Each row tells the update of the learner with which its rollout began."""

    def __init__(self):
        self.random = np.random.default_rng(headrace.worker_context().seed)

    def set_weights(self, weights):
        self.update = weights["update"]

    async def sample(self):
        rows = LONG if self.random.random() < LONG_SHARE else SHORT
        update = np.full(rows, self.update)
        await asyncio.sleep(rows * ROLLOUT_S_A_ROW)
        return headrace.SampleBatch({"update": update}, lengths=[rows])


def steps_per_s(stream, seconds):
    before, began = stream.stats()["num_steps_delivered"], time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        stream.next_batch()
    return (stream.stats()["num_steps_delivered"] - before) / elapsed


def speed(runs):
    print("| Env, 16 a worker | Unrolls, steps/s | Episodes | Ratio |\n|---|--:|--:|--:|")
    for name, env in {"CartPole": "CartPole-v1", "plain CartPoles": partial(gymnasium.make, "CartPole-v1")}.items():
        start = partial(headrace.sample_stream, env, headrace.MLPPolicy, num_envs_per_worker=16, train_batch_size=1600)
        with start() as unrolls, start(batch_mode="episodes") as episodes:
            rounds = [[steps_per_s(stream, 0.5) for stream in (unrolls, episodes)] for _ in range(3 + runs)][3:]
        first, second = map(statistics.median, zip(*rounds, strict=True))
        ratio = statistics.median(whole / cut for cut, whole in rounds)
        print(f"| {name} | {first:,.0f} | {second:,.0f} | {ratio:.2f} |")


def describe(stream, batches):
    lengths = np.concatenate([np.diff(batch.offsets) for batch in batches])
    assert set(lengths.tolist()) == {SHORT, LONG}, "an item was torn"
    stats = stream.stats()
    dropped = stats["num_steps_dropped"] / stats["num_steps_sampled"]
    return f"{np.mean(lengths == LONG):.1%} | {dropped:.1%} | {np.mean([batch.count for batch in batches]):.0f}"


def fairness(num_batches):
    print(f"\nOf episodes, {LONG_SHARE:.0%} are long. Batches are to have 500 steps.\n")
    print("| `max_policy_lag` | Long ones delivered | Steps dropped | Steps in a batch |\n|---|--:|--:|--:|")
    for bound in (0, 1, 2):
        options = {"batch_mode": "episodes", "num_envs_per_worker": 8, "max_policy_lag": bound, "seed": 0}
        with headrace.sample_stream(Uneven, broadcast_interval=1, **options) as stream:
            print(f"| {bound} | {describe(stream, list(islice(stream, num_batches)))} |")


def rollouts(seconds):
    print("\n| `max_policy_lag` | Long ones delivered | Steps dropped | Steps in a batch | Rollouts/s | Greatest lag |")
    print("|---|--:|--:|--:|--:|--:|")
    for bound in (0, 1, 2, None):
        weights = {"update": 0}
        options = {"max_sample_requests_in_flight_per_worker": 16, "broadcast_interval": 1, "max_policy_lag": bound}
        with headrace.sample_stream(worker=Rollouts, weights_fn=weights.copy, seed=0, **options) as stream:
            batches, lag, began = [], 0, time.perf_counter()
            while (elapsed := time.perf_counter() - began) < seconds or not batches:
                batches.append(stream.next_batch())
                lag = max(lag, weights["update"] - batches[-1]["update"].min())
                weights["update"] = stream.stats()["weights_version"] + 1
                if len(batches) == 1:  # Start-up is left out.
                    began = time.perf_counter()
            rate = sum(len(batch.offsets) - 1 for batch in batches[1:]) / elapsed
            print(f"| {bound} | {describe(stream, batches)} | {rate:.0f} | {lag} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", nargs="*", default=["speed", "fairness", "rollouts"], help="(default: %(default)s)")
    measures = {"speed": partial(speed, 11), "fairness": partial(fairness, 400), "rollouts": partial(rollouts, 8)}
    chosen = parser.parse_args().which
    if unknown := set(chosen) - measures.keys():
        parser.error(f"choose among {', '.join(measures)}, not {unknown.pop()}")
    with hold_ray(None, 4):
        for name in chosen:
            measures[name]()


if __name__ == "__main__":
    main()
