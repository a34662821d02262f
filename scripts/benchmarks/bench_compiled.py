"""A TorchPolicy compiled against the same one eager, in alternating runs. It needs headrace[atari,onnx].

Both streams have 2 workers and default options, and the weights change after every batch. Pong: the time that a worker
spends in `compute_actions` and `set_weights` for a step of 8 live envs, with the Nature CNN. CartPole: a stream's steps
a second, with two MLPs and 16 envs a worker.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import ray
import torch
from comparison.models import TwoMLPs
from torch import nn

import headrace
from headrace.cluster.embedded_ray import start_embedded

PONG_ENVS = 8
TIMEOUT_S = 120


class NatureCNN(nn.Module):
    def __init__(self, actions: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(64 * 7 * 7, 512), nn.ReLU()),
        )
        self.logits, self.value = nn.Linear(512, actions), nn.Linear(512, 1)

    def forward(self, frames: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        hidden = self.body(frames / 255)
        return self.logits(hidden), self.value(hidden)


def make_pong() -> gym.vector.VectorEnv:
    from ale_py.vector_env import AtariVectorEnv

    return AtariVectorEnv("pong", PONG_ENVS, num_threads=1)


def start_clock(worker: Any) -> None:
    """Runs in the worker, and adds up the seconds and the calls of both methods."""
    worker.seconds, worker.calls = 0.0, {"compute_actions": 0, "set_weights": 0}

    def timed(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            began = time.perf_counter()
            result = method(*args, **kwargs)
            worker.seconds += time.perf_counter() - began
            worker.calls[name] += 1
            return result

        return call

    for name in worker.calls:
        setattr(worker.policy, name, timed(name, getattr(worker.policy, name)))


def read_clock(worker: Any) -> tuple[float, int, int]:
    """The seconds, steps and loads of weights since the last reading."""
    reading = worker.seconds, worker.calls["compute_actions"], worker.calls["set_weights"]
    worker.seconds, worker.calls = 0.0, dict.fromkeys(worker.calls, 0)
    return reading


def consume(stream: Any, seconds: float) -> float:
    """Takes batches, and changes the weights after each. Returns steps a second."""
    first = next(stream.workers.local_worker().policy.module.parameters()).data
    steps, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        steps += len(stream.next_batch()["rewards"])
        first.add_(1e-7)
    return steps / elapsed


def wait_until_idle(stream: Any, settle_s: float) -> None:
    """With a full queue it stops sampling, and leaves the machine to the other stream."""
    before = None
    while (now := stream.stats()["num_steps_sampled"]) != before:
        before = now
        time.sleep(settle_s)


def on_workers(stream: Any, function: Callable[[Any], Any]) -> list[Any]:
    calls = [actor.__ray_call__.remote(function) for actor in stream.workers.remote_workers()]
    return ray.get(calls, timeout=TIMEOUT_S)


def open_pong(compiled: bool) -> Any:
    env = make_pong()
    spaces = env.single_observation_space, env.single_action_space
    env.close()
    policy = headrace.TorchPolicy(*spaces, {"compile": compiled}, module=NatureCNN(spaces[1].n))
    stream = headrace.sample_stream(make_pong, policy=policy, num_workers=2)
    on_workers(stream, start_clock)
    return stream


def acting_time(stream: Any, seconds: float) -> float:
    on_workers(stream, read_clock)
    consume(stream, seconds)
    spent, steps, loads = map(sum, zip(*on_workers(stream, read_clock), strict=True))
    print(f"  {steps} steps, {loads} loads of weights", end="")
    return 1e6 * spent / steps


def open_cartpole(compiled: bool) -> Any:
    env = gym.make("CartPole-v1")
    policy = headrace.TorchPolicy(env.observation_space, env.action_space, {"compile": compiled}, module=TwoMLPs())
    return headrace.sample_stream("CartPole-v1", policy=policy, num_workers=2, num_envs_per_worker=16)


def main() -> None:
    # The last number is seconds to settle: longer than a fragment takes.
    workloads = {
        "pong": (open_pong, acting_time, "microseconds a step", 1.0),
        "cartpole": (open_cartpole, consume, "steps/s", 0.2),
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workload", choices=workloads, default="pong")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2.0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    open_stream, measure, unit, settle_s = workloads[args.workload]
    results: dict[str, list[float]] = {"eager": [], "compiled": []}
    start_embedded(num_cpus=4)
    with open_stream(False) as eager_stream, open_stream(True) as compiled_stream:
        streams = {"eager": eager_stream, "compiled": compiled_stream}
        for stream in streams.values():
            stream.next_batch()
            consume(stream, 1.0)
            wait_until_idle(stream, settle_s)
        for _ in range(args.runs):
            for name, stream in streams.items():
                consume(stream, settle_s)  # Uses up the batches that were waiting.
                results[name].append(measure(stream, args.seconds))
                wait_until_idle(stream, settle_s)
                print(f"  {name}: {results[name][-1]:,.0f} {unit}", flush=True)
    eager, compiled = (statistics.median(own) for own in results.values())
    ratio = eager / compiled if measure is acting_time else compiled / eager
    print(f"{args.workload}, median {unit}: eager {eager:,.0f}, compiled {compiled:,.0f}: {ratio:.2f} times as fast")


if __name__ == "__main__":
    main()
