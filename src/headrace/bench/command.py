"""`headrace bench`."""

import argparse
import json
import os
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import gymnasium

from headrace.aggregator.aggregators import SimpleAggregator, TreeAggregator
from headrace.aggregator.config import AggregatorConfig
from headrace.aggregator.profiling.profile import Profile
from headrace.aggregator.stream import SampleStream
from headrace.bench import limit, ready_made
from headrace.bench.measure import measure
from headrace.core.checks import real_number, whole_number
from headrace.core.errors import OptionError
from headrace.core.interfaces import FleetSpec, PolicyFactory, Workers
from headrace.policies.numpy.mlp import MLPPolicy
from headrace.policies.numpy.random_policy import RandomPolicy
from headrace.stream import WorkerSet
from headrace.workers.config import WorkerConfig
from headrace.workers.envs.making import EnvLike

_POLICIES: dict[str, PolicyFactory] = {"mlp": MLPPolicy, "random": RandomPolicy}
_LIVE_ENVS = 16
_READY_MADE_ENVS = {"atari": 8, "vector": 1}
_LONGEST_LIMIT_S = 3.0
_SIDES = {"learner": "learner", "weights": "transport", "policy_lag": "transport", "transport": "transport"}
"""For the profile's bottlenecks that do not lie in the workers."""
_REPORT = {
    "Throughput": "{steps_per_s:,.0f} steps/s fresh, {replayed_steps_per_s:,.0f} replayed, "
    "{dropped_steps_per_s:,.0f} dropped",
    "Data": "{mb_per_s:,.1f} MB/s decoded, {sent_mb_per_s:,.1f} MB/s sent",
    "Transport": "{transport}",
    "Compression ratio": "{compression_ratio:.1f}",
    "Policy lag": "{policy_lag_mean:.2f} versions on average, {policy_lag_max} at most",
    "Learner waits": "{learner_wait_fraction:.0%} of the time",
}
_LIMIT_REPORT = {"No-transport limit": "{share_of_limit:.0%} of {limit_steps_per_s:,.0f} steps/s {limit_method}"}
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
    kind.add_argument(
        "--env",
        default="CartPole-v1",
        help="a Gymnasium id, or module:callable that makes an env (default: CartPole-v1)",
    )
    kind.add_argument("--fragments", choices=_READY_MADE_ENVS, help="ready-made fragments, to measure transport")
    load.add_argument("--game", default="Breakout", help="for --fragments atari (default: %(default)s)")
    load.add_argument(
        "--policy",
        default="mlp",
        help="mlp, random, or module:callable, which is a policy's class or factory or a torch module's class "
        "(default: mlp)",
    )
    load.add_argument("--num-workers", type=int, default=2, metavar="N", help="(default: %(default)s)")
    load.add_argument(
        "--num-envs-per-worker",
        type=int,
        metavar="N",
        help="(default: 16, or the size of a callable's vector env; for fragments, 8 of atari or 1 of vector)",
    )
    modes = {
        "--env-stepping": ["lockstep", "threads", "processes"],
        "--batch-mode": ["unrolls", "episodes"],
        "--inference": ["local", "central"],
    }
    for flag, choices in modes.items():
        load.add_argument(flag, choices=choices, default=choices[0], help="(default: %(default)s)")
    load.add_argument("--group-size", type=int, default=1, metavar="N", help="episodes that share a seed (default: 1)")
    load.add_argument("--num-inference-servers", type=int, default=1, metavar="N", help="(default: %(default)s)")
    load.add_argument("--address", help="join this Ray cluster, instead of starting one on loopback")
    load.add_argument("--seconds", type=float, default=10.0, help="how long to measure (default: %(default)s)")
    load.add_argument("--learner-ms", type=float, default=0.0, metavar="MS", help="simulated learner time a batch")
    load.add_argument("--no-limit", action="store_true", help="skip the limit, which makes a second set of envs")
    load.add_argument("--trace", metavar="FILE", help="write the last second as a Chrome trace")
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


def _imported(flag: str, name: str) -> Any:
    """The callable that `module:callable` names."""
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise OptionError(f"{flag} {name} cannot be imported as module:callable: {error}") from error
    if not callable(found):
        raise OptionError(f"{flag} {name} must name a callable, as module:callable does, but is {found!r}.")
    return found


def _env_of(name: str) -> EnvLike:
    """Gymnasium's own `module:id` has the same form. An id usually has a dash, which no Python name has."""
    module, _, last = name.partition(":")
    if not (module and all(part.isidentifier() for part in last.split("."))):
        return name
    try:
        found: EnvLike = _imported("--env", name)
    except OptionError:
        if last not in gymnasium.registry:
            raise
    return name if last in gymnasium.registry else found


def _policy_options(name: str) -> dict[str, Any]:
    policy = _POLICIES.get(name) or _imported("--policy", name)
    torch = sys.modules.get("torch")
    if torch and isinstance(policy, type) and issubclass(policy, torch.nn.Module):
        from headrace.policies.torch.policy import TorchPolicy

        return {"policy": TorchPolicy, "policy_config": {"module_class": policy}}
    return {"policy": policy}


def _num_envs(args: argparse.Namespace, env: EnvLike) -> int | None:
    """None leaves it to the vector env that a callable makes."""
    if args.num_envs_per_worker is not None:
        return whole_number("num_envs_per_worker", args.num_envs_per_worker)
    if args.fragments:
        return _READY_MADE_ENVS[args.fragments]
    return None if callable(env) and limit.makes_vector_env(env) else _LIVE_ENVS


def _live_workers(
    args: argparse.Namespace, env: EnvLike, num_envs: int | None, stack: ExitStack
) -> tuple[Workers, Callable[[float], limit.Limit]]:
    """Also returns what measures their limit in so many seconds."""
    of_worker = _given(args, ("rollout_fragment_length", "seed", "env_stepping", "batch_mode", "group_size"))
    of_worker |= _policy_options(args.policy)
    of_set = _given(args, ("address", "inference", "num_inference_servers", "worker_start_timeout_s", "transport"))
    make_set: Callable[..., WorkerSet] = WorkerSet  # Which kind of env it is shows only when it is made.
    workers = make_set(env, num_workers=args.num_workers, num_envs_per_worker=num_envs, **of_worker, **of_set)
    stack.enter_context(workers)
    config = WorkerConfig(env, num_envs=num_envs, **of_worker)
    return workers, partial(limit.measure_limit, workers.remote_workers(), partial(limit.of_live_envs, config=config))


def _ready_made_workers(
    args: argparse.Namespace, num_envs: int, stack: ExitStack
) -> tuple[Workers, Callable[[float], limit.Limit]]:
    live_only = {"policy": "mlp", "env_stepping": "lockstep", "batch_mode": "unrolls", "inference": "local"}
    for name, default in live_only.items():
        if getattr(args, name) != default:
            raise OptionError(f"--{name.replace('_', '-')} needs a live --env, and not ready-made fragments.")
    whole_number("num_workers", args.num_workers)
    length = args.rollout_fragment_length
    if args.fragments == "atari":
        fragments = ready_made.atari_fragment(args.game, num_envs, length)
        weights = ready_made.random_weights(ready_made.ATARI_WEIGHTS)
    else:
        fragments = ready_made.vector_fragment(length * num_envs)
        weights = ready_made.random_weights(ready_made.VECTOR_WEIGHTS)
    workers = ready_made.ReadyMadeWorkers(fragments, length, weights, args.num_workers, args.address)
    stack.enter_context(workers)
    return workers, partial(limit.measure_limit, workers.remote_workers(), limit.of_ready_made)


def _given(args: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if hasattr(args, name)}


def _check_before_start(args: argparse.Namespace, config: AggregatorConfig, num_envs: int | None) -> None:
    real_number("--seconds", args.seconds)
    real_number("--learner-ms", args.learner_ms, allow_zero=True)
    spec = FleetSpec(
        num_envs or 1,
        config.rollout_fragment_length,
        central_inference=args.inference == "central",
        has_actors=args.num_workers > 0,
        steps_as_ready=args.env_stepping != "lockstep",
    )
    config.check_fleet(spec, whole_number("num_aggregation_workers", args.num_aggregation_workers, 0))


def _transport_in_use(numbers: Mapping[str, float]) -> str:
    local = numbers["num_local_channels"]
    workers = numbers["num_workers"]
    if not local:
        return "Ray calls" if workers else "none, in one process"
    return "local channel" if local == workers else f"local channel for {local} of {workers} workers, else Ray calls"


def _benchmark(args: argparse.Namespace) -> tuple[dict[str, object], Profile]:
    options = _given(args, AggregatorConfig.__annotations__)
    options["progress"] = not args.json
    config = AggregatorConfig(**options)
    env = _env_of(args.env)
    num_envs = _num_envs(args, env)
    _check_before_start(args, config, num_envs)
    if not args.json:
        print("Starting the workers" + ("." if args.no_limit else ", and measuring their limit."), file=sys.stderr)
    with ExitStack() as stack:
        if args.fragments and num_envs:
            workers, measure_limit = _ready_made_workers(args, num_envs, stack)
        else:
            workers, measure_limit = _live_workers(args, env, num_envs, stack)
        best = None if args.no_limit else measure_limit(min(args.seconds / 3, _LONGEST_LIMIT_S))
        stream: SampleStream
        if args.num_aggregation_workers:
            stream = stack.enter_context(TreeAggregator(workers, args.num_aggregation_workers, **options))
        else:
            stream = stack.enter_context(SimpleAggregator(workers, **options))
        numbers, profile = measure(stream, args.seconds, args.learner_ms / 1000)
        if args.trace:
            stream.trace(args.trace, 1.0)
    result: dict[str, object] = {**numbers, "transport": _transport_in_use(numbers)}
    if best:
        result["limit_steps_per_s"] = best.steps_per_s
        result["limit_method"] = best.method
        result["share_of_limit"] = numbers["steps_per_s"] / best.steps_per_s
    result["bottleneck"] = _SIDES.get(profile.bottleneck, "workers")
    result["advice"] = profile.advice
    result["profile"] = {"workers": profile.workers, "learner": profile.learner, "bottleneck": profile.bottleneck}
    return result, profile


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """It redirects the file descriptor, since Ray's and ALE's C++ code print too."""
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
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # As under `python -m`, the user's modules may lie in this folder.
    with _stdout_to_stderr():
        result, profile = _benchmark(args)
    if args.json:
        print(json.dumps(result))
        return
    for name, text in (_REPORT if args.no_limit else _REPORT | _LIMIT_REPORT).items():
        print(f"{name:20}{text.format(**result)}")
    print(f"\n{profile}")
