"""`headrace bench`."""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table

from headrace.aggregator.aggregators import SimpleAggregator, TreeAggregator
from headrace.aggregator.config import AggregatorConfig
from headrace.aggregator.stream import SampleStream
from headrace.bench import limit, ready_made
from headrace.bench.measure import diagnose, measure, transport_in_use
from headrace.core.checks import real_number, whole_number
from headrace.core.errors import OptionError
from headrace.core.interfaces import FleetSpec, PolicyFactory, Workers
from headrace.policies.numpy.mlp import MLPPolicy
from headrace.policies.numpy.random_policy import RandomPolicy
from headrace.stream import WorkerSet

_POLICIES: dict[str, PolicyFactory] = {"mlp": MLPPolicy, "random": RandomPolicy}
_OPTION_HELP = {
    "max_sample_requests_in_flight_per_worker": "requests queued at each worker",
    "replay_proportion": "replayed steps for each fresh one",
    "replay_buffer_num_slots": "fragments kept for replay",
    "replay_buffer_max_bytes": "bytes kept for replay",
    "train_batch_size": "steps in a batch",
    "rollout_fragment_length": "steps in an unroll",
    "broadcast_interval": "fragments between broadcasts",
    "fragments_per_request": "fragments in one round trip",
    "max_policy_lag": "deliver no step older than this many versions",
    "max_queued_batches": "batches assembled ahead",
    "seed": "seed of the envs, policies and replay",
    "sample_timeout_s": "seconds that a request may take",
    "worker_start_timeout_s": "seconds that a worker may take to start",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    load = parser.add_argument_group("workload")
    kind = load.add_mutually_exclusive_group()
    kind.add_argument("--env", default="CartPole-v1", help="a Gymnasium id, stepped live (default: %(default)s)")
    kind.add_argument("--fragments", choices=["atari", "vector"], help="ready-made fragments, to measure transport")
    load.add_argument("--game", default="Breakout", help="for --fragments atari (default: %(default)s)")
    load.add_argument("--policy", choices=_POLICIES, default="mlp", help="for a live env (default: %(default)s)")
    load.add_argument("--num-workers", type=int, default=2, metavar="N", help="(default: %(default)s)")
    load.add_argument(
        "--num-envs-per-worker", type=int, metavar="N", help="(default: 16; for fragments, 8 of atari or 1 of vector)"
    )
    load.add_argument("--inference", choices=["local", "central"], default="local", help="(default: %(default)s)")
    load.add_argument("--num-inference-servers", type=int, default=1, metavar="N", help="(default: %(default)s)")
    load.add_argument("--address", help="join this Ray cluster, instead of starting one on loopback")
    load.add_argument("--seconds", type=float, default=10.0, help="how long to measure (default: %(default)s)")
    load.add_argument("--learner-ms", type=float, default=0.0, metavar="MS", help="simulated learner time a batch")
    load.add_argument("--json", action="store_true", help="print one JSON object, and nothing else")
    group = parser.add_argument_group("aggregator")
    for name, text in _OPTION_HELP.items():
        default = getattr(AggregatorConfig, name)
        number_type = float if isinstance(default, float) else int
        flag = f"--{name.replace('_', '-')}"
        group.add_argument(flag, type=number_type, default=default, metavar="N", help=f"{text} (default: %(default)s)")
    group.add_argument("--num-aggregation-workers", type=int, default=0, metavar="N", help="use a tree of N actors")
    group.add_argument("--transport", choices=["auto", "ray"], default="auto", help="ray: never the local channel")
    group.add_argument("--deterministic", action="store_true", help="repeatable batches; needs --seed")
    group.add_argument("--no-compress", dest="compress", action="store_false", help="send raw bytes")


def _open_workers(args: argparse.Namespace, options: AggregatorConfig, stack: ExitStack) -> tuple[Workers, float]:
    """The workers, and their no-transport limit."""
    seconds = min(args.seconds / 3, 3)
    length, num_envs = options.rollout_fragment_length, args.num_envs_per_worker
    if num_envs is not None:
        whole_number("num_envs_per_worker", num_envs)
    num_envs = num_envs or {None: 16, "atari": 8, "vector": 1}[args.fragments]
    central = args.inference == "central"
    spec = FleetSpec(num_envs, length, central_inference=central, has_actors=args.num_workers > 0)
    options.check_fleet(spec, whole_number("num_aggregation_workers", args.num_aggregation_workers, 0))
    if args.fragments is None:
        names = ("seed", "address", "inference", "num_inference_servers", "worker_start_timeout_s", "transport")
        given = {name: getattr(args, name) for name in names}
        live: WorkerSet = WorkerSet(
            args.env, _POLICIES[args.policy], args.num_workers, num_envs, rollout_fragment_length=length, **given
        )
        stack.enter_context(live)
        arguments = args.env, num_envs, live.local_worker().policy
        return live, limit.measure_limit(live.remote_workers(), limit.step_only, seconds, *arguments)
    if central:
        raise OptionError("--inference central needs a live --env: ready-made fragments have no policy.")
    whole_number("num_workers", args.num_workers)
    if args.fragments == "atari":
        columns, sizes = ready_made.atari_fragment(args.game, num_envs, length), ready_made.ATARI_WEIGHTS
    else:
        columns, sizes = ready_made.vector_fragment(length * num_envs), ready_made.VECTOR_WEIGHTS
    weights = ready_made.random_weights(sizes)
    workers = stack.enter_context(ready_made.ReadyMadeWorkers(columns, length, weights, args.num_workers, args.address))
    return workers, limit.measure_limit(workers.remote_workers(), limit.compress_only, seconds)


def _benchmark(args: argparse.Namespace, console: Console) -> dict[str, float | str]:
    given = {name: getattr(args, name) for name in AggregatorConfig.__annotations__ if hasattr(args, name)}
    options = AggregatorConfig(**given)
    real_number("--seconds", args.seconds)
    real_number("--learner-ms", args.learner_ms, allow_zero=True)
    with ExitStack() as stack:
        columns = TextColumn("{task.description}"), BarColumn()
        progress = stack.enter_context(Progress(*columns, console=console, transient=True, refresh_per_second=4))
        task = progress.add_task("Starting the workers, and measuring their limit", total=args.seconds)
        workers, best = _open_workers(args, options, stack)
        stream: SampleStream
        if args.num_aggregation_workers:
            stream = stack.enter_context(TreeAggregator(workers, args.num_aggregation_workers, **given))
        else:
            stream = stack.enter_context(SimpleAggregator(workers, **given))
        logged = 0

        def show(elapsed: float, rate: float) -> None:
            nonlocal logged
            progress.update(task, completed=elapsed, description=f"Streaming {rate:>11,.0f} steps/s")
            if not console.is_terminal and int(elapsed) > logged:
                logged = int(elapsed)
                console.print(f"{logged:3d} s {rate:>11,.0f} steps/s")

        result = measure(stream, args.seconds, args.learner_ms / 1000, show)
    result |= {"limit_steps_per_s": best, "share_of_limit": result["steps_per_s"] / best}
    bottleneck, advice = diagnose(result, central=args.inference == "central", paced=args.max_policy_lag is not None)
    return {**result, "transport": transport_in_use(result), "bottleneck": bottleneck, "advice": advice}


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """By file descriptor, since Ray's and ALE's C++ code print too."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def run(args: argparse.Namespace) -> None:
    with _stdout_to_stderr():
        result = _benchmark(args, Console(stderr=True, quiet=args.json, highlight=False))
    if args.json:
        print(json.dumps(result))
        return
    rows = {
        "Throughput": "{steps_per_s:,.0f} steps/s fresh, {replayed_steps_per_s:,.0f} replayed",
        "Data": "{mb_per_s:,.1f} MB/s decoded, {sent_mb_per_s:,.1f} MB/s sent",
        "Transport": "{transport}",
        "Compression ratio": "{compression_ratio:.1f}",
        "Policy lag": "{policy_lag_mean:.2f} versions on average, {policy_lag_max} at most",
        "No-transport limit": "{share_of_limit:.0%} of {limit_steps_per_s:,.0f} steps/s",
        "Learner waits": "{learner_wait_fraction:.0%} of the time",
    }
    table = Table(show_header=False, box=None, pad_edge=False)
    for name, text in rows.items():
        table.add_row(name, text.format(**result))
    Console(highlight=False).print(table)
    print("Bottleneck: {bottleneck}; {advice}".format(**result))
