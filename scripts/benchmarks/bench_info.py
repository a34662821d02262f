"""What two info keys, and `pop_episodes()` after every batch, cost on live CartPole.

Two workers step 16 envs each with the lean policy, so any overhead shows. The env gives the same info to both streams,
which take turns; an idle one uses no CPU.
"""

import argparse
import statistics
import time
from contextlib import ExitStack
from typing import Any

import gymnasium
import numpy as np
from comparison.policies import LeanPolicy

import headrace

_NUM_ENVS, _WARM_UP_S = 16, 0.2
_KEYS = {"cost": 0.0, "is_success": False}


class Single(gymnasium.Wrapper):
    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, _ = self.env.step(action)
        return obs, reward, terminated, truncated, {"cost": abs(float(obs[0])), "is_success": truncated}


class Native(gymnasium.vector.VectorWrapper):
    def step(self, actions: Any) -> Any:
        obs, rewards, terminateds, truncateds, _ = self.env.step(actions)
        return obs, rewards, terminateds, truncateds, {"cost": np.abs(obs[:, 0]), "is_success": truncateds}


ENVS = {
    "native vector env": lambda: Native(gymnasium.make_vec("CartPole-v1", _NUM_ENVS)),
    "single envs": lambda: Single(gymnasium.make("CartPole-v1")),
}


def rate(stream: headrace.SampleStream, pops: bool, seconds: float) -> float:
    steps, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        steps += stream.next_batch().count
        if pops:
            stream.pop_episodes()
    return steps / elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21, help="(default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=0.4, help="length of a run (default: %(default)s)")
    args = parser.parse_args()
    options = {"num_envs_per_worker": _NUM_ENVS, "train_batch_size": 2 * _NUM_ENVS * 50}
    print("| Env | Steps/s without | With | Cost, median | Middle half of the rounds |\n|---|--:|--:|--:|--:|")
    for name, env in ENVS.items():
        with ExitStack() as cleanup:
            streams = [
                cleanup.enter_context(headrace.sample_stream(env, LeanPolicy(4, 2), info_keys=keys, **options))
                for keys in (None, _KEYS)
            ]
            for stream in streams:
                stream.workers.get_attr("spec")  # Both workers have started.
            rates: list[list[float]] = [[], []]
            for turn in range(2 * args.rounds):
                pops = turn % 4 in (1, 2)
                rate(streams[pops], pops, _WARM_UP_S)
                rates[pops].append(rate(streams[pops], pops, args.seconds))
        low, cost, high = statistics.quantiles([1 - used / plain for plain, used in zip(*rates, strict=True)])
        medians = " | ".join(f"{statistics.median(each):,.0f}" for each in rates)
        print(f"| {name} | {medians} | {cost:.0%} | {low:.0%} to {high:.0%} |", flush=True)


if __name__ == "__main__":
    main()
