"""Measures add_policy, a broadcast and a batch in leagues of several sizes, whose opponents are all in one strategy."""

import argparse
import statistics
import time
from collections.abc import Callable

from pettingzoo.classic import rps_v2

import headrace


def median_ms(action: Callable[[], object], rounds: int) -> float:
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def measure(size: int, num_workers: int, rounds: int) -> list[float]:
    env = rps_v2.parallel_env()
    main = headrace.MLPPolicy(env.observation_space("player_0"), env.action_space("player_0"), {"hidden_sizes": (8,)})
    pool = headrace.StrategySpec("pool", [f"generation-{number}" for number in range(size)])
    with headrace.sample_stream(
        env=rps_v2.parallel_env,
        policies=dict.fromkeys(["main", *pool.policy_ids], main),
        policies_to_train=["main"],
        policy_mapping_fn=lambda agent: "main" if agent == "player_0" else pool,
        deliver_frozen=False,
        num_workers=num_workers,
        rollout_fragment_length=15,
        train_batch_size=60,
        seed=0,
    ) as stream:

        def add() -> None:
            policy_id = f"generation-{len(pool.policy_ids)}"
            pool.add(policy_id)
            stream.workers.add_policy(policy_id, main)

        stream.next_batch()
        return [median_ms(action, rounds) for action in (add, stream.broadcast_new_weights, stream.next_batch)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1000, 10_000], help="policies (default: %(default)s)")
    parser.add_argument("--num-workers", type=int, default=1, help="(default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=30, help="timings of each kind (default: %(default)s)")
    args = parser.parse_args()
    print("| Policies | add_policy, ms | Broadcast, ms | Batch, ms |\n|--:|--:|--:|--:|")
    for size in args.sizes:
        times = measure(size, args.num_workers, args.rounds)
        print(f"| {size:,} | " + " | ".join(f"{one:.2f}" for one in times) + " |", flush=True)


if __name__ == "__main__":
    main()
