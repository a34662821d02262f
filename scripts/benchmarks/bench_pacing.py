"""What `max_policy_lag` costs when the learner is a little slower than the workers.

Two workers step CartPole with same-step resets, and every other option is at its default. The learner sleeps for each
batch, as if it waited for a GPU. The bounds take turns, each on a new stream.
"""

import argparse
import statistics
import time
from functools import partial
from typing import NamedTuple

import gymnasium

import headrace
from headrace.cluster.hold import hold_ray
from headrace.core.checks import real_number, whole_number

BOUNDS = (None, 1, 0)
_NUM_WORKERS = 2
_WARM_UP_S = 1.0


class Result(NamedTuple):
    updates_per_s: float
    dropped: float
    """The share of the steps, among those that were either delivered or dropped."""
    lag: float


def measure(bound: int | None, update_s: float, args: argparse.Namespace) -> Result:
    # Headrace resets a plain env in the step that ends its episode.
    env = partial(gymnasium.make, "CartPole-v1")
    options = {"num_workers": _NUM_WORKERS, "num_envs_per_worker": args.num_envs_per_worker, "max_policy_lag": bound}
    with headrace.sample_stream(env, headrace.MLPPolicy, **options) as stream:

        def learn(seconds: float) -> float:
            began = time.perf_counter()
            while (elapsed := time.perf_counter() - began) < seconds:
                stream.next_batch()
                time.sleep(update_s)
            return elapsed

        stream.next_batch()
        learn(_WARM_UP_S)
        before = stream.stats()
        elapsed = learn(args.seconds)
        after = stream.stats()
    batches, delivered, dropped = (
        after[x] - before[x] for x in ("num_batches", "num_steps_delivered", "num_steps_dropped")
    )
    lags = [stats["policy_lag_mean"] * stats["num_steps_delivered"] for stats in (before, after)]
    return Result(batches / elapsed, dropped / (delivered + dropped), (lags[1] - lags[0]) / delivered)


def run(args: argparse.Namespace) -> None:
    whole_number("--runs", args.runs)
    real_number("--seconds", args.seconds)
    real_number("--slower", args.slower)
    rounds = []
    with hold_ray(None, _NUM_WORKERS):
        for _ in range(args.runs):
            # Measured anew for each round, since the machine's speed drifts.
            batch_s = 1 / measure(None, 0, args).updates_per_s
            update_s = args.slower * batch_s
            print(f"The workers alone make a batch in {batch_s * 1000:.1f} ms; an update takes {update_s * 1000:.1f}.")
            rounds.append({bound: measure(bound, update_s, args) for bound in BOUNDS})
    print("\n| `max_policy_lag` | Updates/s | Against no bound | Min to max | Steps dropped | Policy lag |")
    print("|---|--:|--:|--:|--:|--:|")
    for bound in BOUNDS:
        rate, dropped, lag = map(statistics.median, zip(*(results[bound] for results in rounds), strict=True))
        ratios = [results[bound].updates_per_s / results[None].updates_per_s for results in rounds]
        against = f"{statistics.median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f}"
        print(f"| {bound} | {rate:.1f} | {against} | {dropped:.1%} | {lag:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--runs", type=int, default=3, help="runs of each bound (default: %(default)s)")
    add("--seconds", type=float, default=3.0, help="length of a run (default: %(default)s)")
    add(
        "--slower",
        type=float,
        default=1.2,
        help="an update's time over the workers' for a batch (default: %(default)s)",
    )
    add("--num-envs-per-worker", type=int, metavar="N", help="(default: Headrace's)")
    try:
        run(parser.parse_args())
    except headrace.HeadraceError as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
