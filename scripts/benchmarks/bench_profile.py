"""What the stage clock costs, which is always on. It needs pettingzoo, and prints one table.

A stream without Ray takes turns between the code as it is, and the same code compiled without the lines that time it.
The figures are CPU times, and cover both the worker's and the learner's side.
"""

import os

# Idle BLAS threads spin, which would count as CPU time. A worker of a stream has one thread too.
os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"))

import argparse
import ast
import inspect
import re
import statistics
import textwrap
import time
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import gymnasium
from comparison.parallel_envs import CheapAgents
from comparison.policies import LeanPolicy

import headrace
from headrace.aggregator.engine import Engine
from headrace.aggregator.serving.session import WorkerSession
from headrace.bench import ready_made
from headrace.workers.collect.slots.loop import SlotLoop
from headrace.workers.collect.vector.vector_policy import VectorPolicy
from headrace.workers.envs.vector.loops import PlainLoop

_ROUNDS = 15
_BATCHES_A_TURN = 3
_TIMED_CLASSES = (Engine, WorkerSession, SlotLoop, VectorPolicy, PlainLoop)
_TIMING = re.compile(r"\b(clock|clock_token|stage_log|profiler|_resetting)\b")


class WithoutTiming(ast.NodeTransformer):
    def drop_if_timing(self, node: ast.stmt) -> ast.AST:
        is_timing = _TIMING.search(ast.unparse(node.test if isinstance(node, ast.If) else node))
        return ast.copy_location(ast.Pass(), node) if is_timing else self.generic_visit(node)

    visit_Expr = visit_Assign = visit_AugAssign = visit_If = drop_if_timing

    def visit_With(self, node: ast.With) -> ast.AST:
        node.items = [item for item in node.items if not _TIMING.search(ast.unparse(item))]
        return self.generic_visit(node)


def both_codes() -> dict[FunctionType, tuple[CodeType, CodeType]]:
    """For each method that is timed: its code without the timing, and with it."""
    codes = {}
    for owner in _TIMED_CLASSES:
        for name, method in inspect.getmembers(owner, inspect.isfunction):
            source = textwrap.dedent(inspect.getsource(method))
            if name != "__init__" and _TIMING.search(source):
                scope: dict[str, Any] = {}
                exec(compile(WithoutTiming().visit(ast.parse(source)), name, "exec"), method.__globals__, scope)
                codes[method] = scope[name].__code__, method.__code__
    return codes


def measure(options: dict[str, Any], seconds: float) -> str:
    """Sums, and not medians, so that the work which is done only now and then counts too."""
    codes = both_codes()
    costs = []
    with headrace.sample_stream(num_workers=0, seed=0, **options) as stream:
        for _ in range(_ROUNDS):
            used = [0.0, 0.0]
            while sum(used) < seconds / _ROUNDS:
                for is_timed in (False, True, True, False):
                    for method, pair in codes.items():
                        method.__code__ = pair[is_timed]
                    began = time.process_time()
                    for _ in range(_BATCHES_A_TURN):
                        stream.next_batch()
                    used[is_timed] += time.process_time() - began
            costs.append(used[True] / used[False] - 1)
    for method, pair in codes.items():
        method.__code__ = pair[True]
    low, median, high = statistics.quantiles(costs)
    return f"{median:.1%} ({low:.1%} to {high:.1%})"


def workloads() -> dict[str, dict[str, Any]]:
    live = {"policy": LeanPolicy(4, 2), "num_envs_per_worker": 16, "train_batch_size": 800}
    agents = {"env": partial(CheapAgents, 3), "num_envs_per_worker": 8, "train_batch_size": 1200}
    weights = ready_made.random_weights(ready_made.VECTOR_WEIGHTS)
    worker = partial(ready_made.ReadyMadeWorker, ready_made.vector_fragment(), 50, weights)
    return {
        "16 native CartPoles, lean policy": live | {"env": "CartPole-v1"},
        "16 plain CartPoles, lean policy": live | {"env": partial(gymnasium.make, "CartPole-v1")},
        "8 envs of 3 cheap agents": live | agents,
        "Ready-made fragments of 50 rows": {"worker": worker, "weights_fn": lambda: weights},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=10, help="CPU time for each workload (default: %(default)s)")
    args = parser.parse_args()
    print("| Workload | Cost (middle half of the rounds) |\n|---|--:|")
    for name, options in workloads().items():
        print(f"| {name} | {measure(options, args.seconds)} |", flush=True)


if __name__ == "__main__":
    main()
