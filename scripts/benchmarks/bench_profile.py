"""What the stage clock costs, which is always on. It needs pettingzoo, and prints one table.

A stream without Ray takes turns with the clock running and with its methods replaced by empty ones. The cost of calling
those is measured by itself and added, so the figure is against code that has no clock at all. Times are CPU times, and
cover both the worker and the learner's side.
"""

import os

# Idle BLAS threads spin, which would count as CPU time. A worker of a stream has one thread too.
os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"))

import argparse
import statistics
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import gymnasium
from comparison.parallel_envs import CheapAgents
from comparison.policies import LeanPolicy

import headrace
from headrace.bench import ready_made
from headrace.core.process.stages import StageClock, WorkerClock

_METHODS = [(StageClock, "switch"), (WorkerClock, "begin_request"), (WorkerClock, "end_request")]


def nothing(self: object, stage: int = 0) -> None:
    return None


@contextmanager
def replaced_by(method: Callable[..., None]) -> Iterator[None]:
    with (
        mock.patch.object(*_METHODS[0], method),
        mock.patch.object(*_METHODS[1], method),
        mock.patch.object(*_METHODS[2], method),
    ):
        yield


def batch_seconds(stream: headrace.SampleStream, seconds: float) -> float:
    batches = 0
    began = time.process_time()
    while time.process_time() - began < seconds:
        stream.next_batch()
        batches += 1
    return (time.process_time() - began) / batches


def calls_a_batch(stream: headrace.SampleStream, batches: int = 50) -> float:
    calls = []
    with replaced_by(lambda *_: calls.append(None)):
        for _ in range(batches):
            stream.next_batch()
    return len(calls) / batches


def measure(options: dict[str, Any], args: argparse.Namespace) -> str:
    with replaced_by(nothing):
        call_s = min(timeit.repeat("clock.switch(0)", globals={"clock": StageClock(0)}, number=10_000)) / 10_000
    with headrace.sample_stream(num_workers=0, seed=0, **options) as stream:
        calls = calls_a_batch(stream)
        costs = []
        for number in range(args.rounds):
            seconds = {}
            for is_on in (True, False) if number % 2 else (False, True):
                if is_on:
                    seconds[is_on] = batch_seconds(stream, args.turn_seconds)
                else:
                    with replaced_by(nothing):
                        seconds[is_on] = batch_seconds(stream, args.turn_seconds) - calls * call_s
            costs.append(seconds[True] / seconds[False] - 1)
    low, median, high = statistics.quantiles(costs)
    return f"{calls:,.0f} | {median:.1%} ({low:.1%} to {high:.1%})"


def workloads() -> dict[str, dict[str, Any]]:
    live = {"policy": LeanPolicy(4, 2), "num_envs_per_worker": 16, "train_batch_size": 800}
    weights = ready_made.random_weights(ready_made.VECTOR_WEIGHTS)
    worker = partial(ready_made.ReadyMadeWorker, ready_made.vector_fragment(), 50, weights)
    return {
        "16 native CartPoles, lean policy": live | {"env": "CartPole-v1"},
        "16 plain CartPoles, lean policy": live | {"env": partial(gymnasium.make, "CartPole-v1")},
        "8 envs of 3 cheap agents": live | {"env": partial(CheapAgents, 3), "num_envs_per_worker": 8},
        "Ready-made fragments of 50 rows": {"worker": worker, "weights_fn": lambda: weights},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=100, help="(default: %(default)s)")
    parser.add_argument("--turn-seconds", type=float, default=0.03, help="CPU time of one turn (default: %(default)s)")
    args = parser.parse_args()
    print("| Workload | Calls a batch | Cost (middle half of the rounds) |\n|---|--:|--:|")
    for name, options in workloads().items():
        print(f"| {name} | {measure(options, args)} |", flush=True)


if __name__ == "__main__":
    main()
