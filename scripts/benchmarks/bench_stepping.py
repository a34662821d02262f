"""How near Headrace comes to what the envs themselves allow: on envs that wait, and on envs of many agents.

Everything acts with the lean policy, so any overhead shows. It needs pettingzoo and mpe2, and prints one table.

- Uneven envs: a stream of two workers, as a share of the summed rates that the envs reach when each runs alone.
- The collector: `RolloutWorker.sample`, as a share of a plain loop that stores nothing. The two take turns in this
  process, and are timed by CPU time.
- Scaling: the collector's CPU time for an agent step in one env of 1,000 agents, over that in one env of 100.
"""

import os

# Idle BLAS threads spin, which would count as CPU time. A worker of a stream has one thread too.
os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"))

import argparse
import statistics
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from comparison.envs import Uneven, own_rate
from comparison.parallel_envs import CheapAgents, PlainParallelLoop, simple_spread
from comparison.policies import LeanPolicy

import headrace

_NUM_WORKERS = 2
_FRAGMENT_LENGTH = 50
# The envs begin their first episodes together. It takes about this long until their resets are spread out.
_WARM_UP_S = 3

_own_rate = cache(own_rate)

Work = Callable[[], int]
"""Does some steps, and returns their number."""


class Result(NamedTuple):
    measured: str
    against: str
    ratio: str


class PlainLoop:
    """One pass of the policy for all single envs. It stores and checks nothing."""

    def __init__(self, make_env: Callable[[], gymnasium.Env], num_envs: int, policy: LeanPolicy) -> None:
        self._envs = [make_env() for _ in range(num_envs)]
        self._obs = np.array([env.reset(seed=index)[0] for index, env in enumerate(self._envs)])
        self._policy = policy

    def step(self) -> int:
        actions = self._policy.compute_actions(self._obs, ())[0].tolist()
        for index, env in enumerate(self._envs):
            obs, _, terminated, truncated, _ = env.step(actions[index])
            self._obs[index] = env.reset()[0] if terminated or truncated else obs
        return len(actions)


def seconds_a_step(work: Work, seconds: float, clock: Callable[[], float]) -> float:
    """The clock starts and stops between two calls of `work`."""
    steps = 0
    began = clock()
    while (elapsed := clock() - began) < seconds or not steps:
        steps += work()
    return elapsed / steps


def uneven(num_envs: int, env_stepping: str, args: argparse.Namespace) -> Result:
    own = _NUM_WORKERS * num_envs * _own_rate(args.seconds)
    options: dict[str, Any] = {} if env_stepping == "lockstep" else {"env_stepping": env_stepping}
    with headrace.sample_stream(
        Uneven,
        LeanPolicy(4, 2),
        num_workers=_NUM_WORKERS,
        num_envs_per_worker=num_envs,
        # One fragment a worker, so that a run holds whole rounds.
        train_batch_size=_NUM_WORKERS * num_envs * _FRAGMENT_LENGTH,
        **options,
    ) as stream:

        def read() -> int:
            return stream.next_batch().count

        stream.workers.get_attr("spec")  # Both workers have started.
        read()
        seconds_a_step(read, _WARM_UP_S, time.perf_counter)
        rate = 1 / seconds_a_step(read, args.seconds, time.perf_counter)
    return Result(f"{rate:,.0f} steps/s", f"{own:,.0f}, each env alone", f"{rate / own:.2f}")


def take_turns(first: Work, second: Work, args: argparse.Namespace) -> tuple[list[float], list[float]]:
    """The CPU microseconds of a step of each, round by round. Two rounds before those warm both up."""
    costs: tuple[list[float], list[float]] = ([], [])
    for index in range(2 + args.rounds):
        for side in (0, 1) if index % 2 else (1, 0):
            costs[side].append(1e6 * seconds_a_step((first, second)[side], args.turn_seconds, time.process_time))
    return costs[0][2:], costs[1][2:]


def ratio_of(numerators: list[float], denominators: list[float]) -> str:
    """The median of the rounds, and their middle half."""
    low, median, high = statistics.quantiles([a / b for a, b in zip(numerators, denominators, strict=True)])
    return f"{median:.2f} ({low:.2f} to {high:.2f})"


def sampling(worker: headrace.RolloutWorker) -> Work:
    """A batch of several agents counts their steps, without padding."""
    return lambda: worker.sample().count


def collector(
    loop: type[PlainLoop | PlainParallelLoop],
    make_env: Callable[[], Any],
    num_envs: int,
    policy: LeanPolicy,
    args: argparse.Namespace,
) -> Result:
    with headrace.RolloutWorker(make_env, policy, num_envs, seed=0) as worker:
        ours, plain = take_turns(sampling(worker), loop(make_env, num_envs, policy).step, args)
    measured = f"{statistics.median(ours):.2f} µs a step"
    return Result(measured, f"{statistics.median(plain):.2f} in a plain loop", ratio_of(plain, ours))


def scaling(args: argparse.Namespace) -> Result:
    with (
        headrace.RolloutWorker(partial(CheapAgents, 1000), LeanPolicy(4, 2), seed=0) as large,
        headrace.RolloutWorker(partial(CheapAgents, 100), LeanPolicy(4, 2), seed=0) as small,
    ):
        many, few = take_turns(sampling(large), sampling(small), args)
    measured = f"{statistics.median(many):.2f} µs a step"
    return Result(measured, f"{statistics.median(few):.2f} with 100 agents", ratio_of(many, few))


ROWS: dict[str, tuple[str, Callable[[argparse.Namespace], Result]]] = {
    "lockstep": ("2 workers of 8 uneven envs, lockstep", partial(uneven, 8, "lockstep")),
    "threads": ("2 workers of 8 uneven envs, threads", partial(uneven, 8, "threads")),
    "processes": ("2 workers of 8 uneven envs, processes", partial(uneven, 8, "processes")),
    "threads-32": ("2 workers of 32 uneven envs, threads", partial(uneven, 32, "threads")),
    "agents-3": (
        "The collector on 8 envs of 3 cheap agents",
        partial(collector, PlainParallelLoop, partial(CheapAgents, 3), 8, LeanPolicy(4, 2)),
    ),
    "agents-64": (
        "The collector on 4 envs of 64 cheap agents",
        partial(collector, PlainParallelLoop, partial(CheapAgents, 64), 4, LeanPolicy(4, 2)),
    ),
    "spread": (
        "The collector on 8 of MPE's simple_spread",
        partial(collector, PlainParallelLoop, simple_spread, 8, LeanPolicy(18, 5)),
    ),
    "cartpoles": (
        "The collector on 16 plain CartPoles",
        partial(collector, PlainLoop, partial(gymnasium.make, "CartPole-v1"), 16, LeanPolicy(4, 2)),
    ),
    "scaling": ("The cost of an agent step with 1,000 agents", scaling),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)} (default: all)")
    add("--seconds", type=float, default=15, help="length of a run on uneven envs (default: %(default)s)")
    add("--rounds", type=int, default=15, help="turns of a collector (default: %(default)s)")
    add("--turn-seconds", type=float, default=0.1, help="CPU time of one turn (default: %(default)s)")
    args = parser.parse_args()
    if unknown := set(args.rows) - ROWS.keys():
        parser.error(f"choose among {', '.join(ROWS)}, not {unknown.pop()}")
    if args.rounds < 2 or args.seconds <= 0:
        parser.error("--rounds must be at least 2, and --seconds above 0")
    print("| Workload | Headrace | Against | Ratio (middle half of the rounds) |\n|---|--:|--:|--:|")
    for name in args.rows or ROWS:
        title, measure = ROWS[name]
        print(f"| {title} | {' | '.join(measure(args))} |", flush=True)


if __name__ == "__main__":
    main()
