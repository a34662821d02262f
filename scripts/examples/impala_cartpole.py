"""IMPALA on CartPole. Stops when the mean return of the last 100 episodes reaches 450.

This file stands alone: copy it, and put in your own environment and network. It needs headrace[torch].
"""

# ruff: noqa: E402
import time

STARTED = time.monotonic()  # The reported seconds include the imports.

import argparse
import json
import math
import sys
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch
from torch import nn

import headrace

ENV = "CartPole-v1"
TARGET_RETURN = 450
GAMMA = 0.99
LAMBDA = 0.95
ACTOR_RATE = 1e-3
CRITIC_RATE = 4e-3
ENTROPY_COST = 0.001
REWARD_SCALE = 0.1


def mlp(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


class ActorCritic(nn.Module):
    def __init__(self, inputs: int, actions: int) -> None:
        super().__init__()
        self.actor, self.critic = mlp(inputs, actions), mlp(inputs, 1)
        for parameter in self.actor[-1].parameters():
            parameter.data *= 0.01  # Every action starts about as likely as any other.

    def forward(self, obs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.actor(obs), self.critic(obs)


def make_policy(seed: int) -> headrace.TorchPolicy:
    torch.manual_seed(seed)
    with gym.make(ENV) as env:
        network = ActorCritic(env.observation_space.shape[0], env.action_space.n)
        return headrace.TorchPolicy(env.observation_space, env.action_space, module=network)


def make_optimiser(network: ActorCritic) -> torch.optim.Optimizer:
    actor = {"params": network.actor.parameters(), "lr": ACTOR_RATE}
    critic = {"params": network.critic.parameters(), "lr": CRITIC_RATE}
    # No momentum: the data is already a few updates late, and more delay makes the policy swing until it collapses.
    return torch.optim.Adam([actor, critic], betas=(0.0, 0.999))


def impala_loss(policy: headrace.TorchPolicy, batch: dict) -> torch.Tensor:
    now = policy.evaluate(batch)
    vs, advantages = headrace.vtrace(
        behaviour_logp=batch["action_logp"],
        target_logp=now.logp,
        rewards=batch["rewards"] * REWARD_SCALE,
        values=now.values,
        next_values=headrace.next_values(now.values, now.bootstrap_values, now.final_values, batch["final_index"]),
        terminateds=batch["terminateds"],
        truncateds=batch["truncateds"],
        gamma=GAMMA,
        lambda_=LAMBDA,
    )
    return (-advantages * now.logp + 0.5 * (vs - now.values).square() - ENTROPY_COST * now.entropy).mean()


def train(args: argparse.Namespace, writer: Any = None) -> list[dict]:
    """Returns the learning curve, with one point an update. `writer` is TensorBoard's."""
    torch.set_num_threads(1)  # The other cores are the workers'.
    policy = make_policy(args.seed)
    optimiser = make_optimiser(policy.module)
    curve, next_line = [], 0.0
    with headrace.sample_stream(
        env=ENV,
        policy=policy,
        num_workers=args.num_workers,
        num_envs_per_worker=32,
        rollout_fragment_length=20,
        train_batch_size=640,
        broadcast_interval=1,
        inference=args.inference,
        deterministic=args.deterministic,
        seed=args.seed,
    ) as stream:
        for batch in stream:
            optimiser.zero_grad()
            impala_loss(policy, headrace.to_torch(batch.time_major())).backward()
            optimiser.step()

            stats, seconds = stream.stats(), time.monotonic() - STARTED
            mean, steps = stats["episode_return_mean"], stats["num_steps_delivered"]
            curve.append({"episode_return_mean": mean, "env_steps": steps, "seconds": round(seconds, 2)})
            done = (mean >= TARGET_RETURN and stats["episodes"] >= 100) or steps >= args.max_steps
            if done or seconds >= next_line:
                lag, next_line = stats["policy_lag_mean"], seconds + 1
                print(f"{seconds:6.1f} s  {steps:>9,} steps  return {mean:7.2f}  policy lag {lag:.1f}", flush=True)
                for name, value in stats.items() if writer else ():
                    writer.add_scalar(f"stream/{name}", value, steps)
            for episode in stream.pop_episodes() if writer else ():
                writer.add_scalar("episode/return", episode.episode_return, steps)
                writer.add_scalar("episode/length", episode.length, steps)
            if done:
                break
    return curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--num-workers", type=int, default=2, help="0 samples in this process, without Ray")
    parser.add_argument("--max-steps", type=int, default=2_000_000, help="stop after this many environment steps")
    parser.add_argument("--deterministic", action="store_true", help="make the run repeatable")
    parser.add_argument("--inference", choices=["local", "central"], default="local", help="where the policy acts")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the learning curve (needs headrace[plot])")
    parser.add_argument("--logdir", metavar="DIR", help="write for TensorBoard (needs tensorboard)")
    parser.add_argument("--json", action="store_true", help="end with the result as one line of JSON")
    args = parser.parse_args()
    if args.plot and not find_spec("matplotlib"):
        parser.error("--plot needs the extra headrace[plot]")
    if args.logdir and not find_spec("tensorboard"):
        parser.error("--logdir needs tensorboard: pip install tensorboard")
    if args.logdir:
        from torch.utils.tensorboard import SummaryWriter
    try:
        with SummaryWriter(args.logdir) if args.logdir else nullcontext() as writer:
            curve = train(args, writer)
    except headrace.HeadraceError as error:
        sys.exit(f"error: {error}")

    if args.json:  # JSON has no NaN, which is the mean until an episode ends.
        print(json.dumps({key: None if math.isnan(value) else value for key, value in curve[-1].items()}))
    if args.plot:
        from matplotlib.figure import Figure

        axes = Figure(layout="tight").add_subplot(title=ENV, xlabel="environment steps", ylabel="mean return")
        axes.plot([point["env_steps"] for point in curve], [point["episode_return_mean"] for point in curve])
        args.plot.parent.mkdir(parents=True, exist_ok=True)
        axes.figure.savefig(args.plot)


if __name__ == "__main__":
    main()
