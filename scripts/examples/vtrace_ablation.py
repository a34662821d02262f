"""V-trace against no correction on CartPole, with fresh data and with stale, replayed data.

This asks the question of table 2 in Espeholt et al. (2018). The learner is that of impala_cartpole.py. Runs are
deterministic and need no Ray.
"""

import argparse
from statistics import mean

import impala_cartpole as learner
import torch

import headrace

DATA = {
    "fresh": {"broadcast_interval": 1},
    "stale, half replayed": {"broadcast_interval": 10, "replay_proportion": 1.0, "replay_buffer_num_slots": 100},
}


def learning_curve(seed: int, corrected: bool, max_steps: int, options: dict) -> list[float]:
    """The mean return of the last 100 episodes, after each update."""
    policy = learner.make_policy(seed)
    optimiser = learner.make_optimiser(policy.module)
    curve = []
    with headrace.sample_stream(
        env=learner.ENV,
        policy=policy,
        num_workers=0,
        num_envs_per_worker=32,
        rollout_fragment_length=20,
        train_batch_size=640,
        deterministic=True,
        seed=seed,
        **options,
    ) as stream:
        while stream.stats()["num_steps_delivered"] < max_steps:
            batch = headrace.to_torch(stream.next_batch().time_major())
            if not corrected:
                # Passing the actions off as the current policy's makes every importance ratio 1.
                with torch.no_grad():
                    batch["action_logp"] = policy.evaluate(batch).logp
            optimiser.zero_grad()
            learner.impala_loss(policy, batch).backward()
            optimiser.step()
            stats = stream.stats()
            if stats["episodes"]:
                curve.append(stats["episode_return_mean"])
    return curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=5, help="runs for each row of the table")
    parser.add_argument("--max-steps", type=int, default=200_000, help="fresh environment steps in a run")
    args = parser.parse_args()
    if args.seeds < 1 or args.max_steps < 1000:
        parser.error("--seeds must be at least 1, and --max-steps at least 1000")
    torch.set_num_threads(1)
    print("| Data | Correction | Final return, by seed | Mean final return | Mean return over the run |")
    print("|---|---|---|---|---|")
    for data, options in DATA.items():
        for correction in ("V-trace", "none"):
            curves = [learning_curve(seed, correction != "none", args.max_steps, options) for seed in range(args.seeds)]
            finals = [curve[-1] for curve in curves]
            by_seed = ", ".join(f"{final:.0f}" for final in finals)
            overall = mean(map(mean, curves))
            print(f"| {data} | {correction} | {by_seed} | {mean(finals):.0f} | {overall:.0f} |", flush=True)


if __name__ == "__main__":
    main()
