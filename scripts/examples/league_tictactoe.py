"""A self-play league on tic-tac-toe. One policy trains against its own snapshots, more than fit in memory.

It never trains against the random player that measures it. It needs headrace[torch,multiagent] and pygame.
"""

import argparse
import json
import sys
import time
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from pettingzoo.classic.tictactoe import tictactoe
from torch import nn

import headrace

ENV = tictactoe.raw_env  # Without the wrappers that check each move: the mask allows only legal ones.
GAMMA = 0.95
LEARNING_RATE = 3e-3
ENTROPY_COST = 0.05


class Board(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(18, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU())
        self.moves, self.value = nn.Linear(128, 9), nn.Linear(128, 1)
        for parameter in self.moves.parameters():
            parameter.data *= 0.01

    def forward(self, obs: dict) -> tuple[torch.Tensor, torch.Tensor]:
        hidden = self.body(obs["observation"].flatten(1).float())
        return self.moves(hidden), self.value(hidden)


def seating(opponent: headrace.StrategySpec | str, agent: str, eps_id: int) -> headrace.StrategySpec | str:
    """The learner opens every other game."""
    return "main" if (agent == "player_1") == (eps_id % 2 == 0) else opponent


def impala_loss(policy: headrace.TorchPolicy, batch: dict) -> torch.Tensor:
    now, valid = policy.evaluate(batch), batch["valid"]
    vs, advantages = headrace.vtrace(
        behaviour_logp=batch["action_logp"],
        target_logp=now.logp,
        rewards=batch["rewards"],
        values=now.values,
        next_values=headrace.next_values(now.values, now.bootstrap_values, now.final_values, batch["final_index"]),
        terminateds=batch["terminateds"],
        truncateds=batch["truncateds"],
        valid=valid,
        gamma=GAMMA,
    )
    return (-advantages * now.logp + 0.5 * (vs - now.values).square() - ENTROPY_COST * now.entropy)[valid].mean()


def against_random(policy: headrace.TorchPolicy, games: int, seed: int) -> dict[str, float]:
    """The shares of games that the policy's likeliest moves win, draw and lose."""
    players = {"policies": {"main": policy, "random": headrace.RandomPolicy}}
    with headrace.RolloutWorker(ENV, None, 20, 5, seed, policy_mapping_fn=partial(seating, "random"), **players) as w:
        steps = w.sample(num_episodes=games, explore=False)["main"]
    results = steps["rewards"][steps["terminateds"]]
    return {name: float(np.mean(results == reward)) for name, reward in (("won", 1), ("drawn", 0), ("lost", -1))}


def log(writer: Any, stream: headrace.SampleStream) -> None:
    """For TensorBoard. An episode's own return is always 0, so this takes the learner's."""
    stats = stream.stats()
    steps = stats["num_steps_delivered"]
    for name, value in stats.items():
        writer.add_scalar(f"stream/{name}", value, steps)
    for episode in stream.pop_episodes():
        (own,) = [result for result in episode.agents.values() if result.policy_id == "main"]
        writer.add_scalar("episode/return", own.episode_return, steps)


def train(args: argparse.Namespace, writer: Any = None) -> list[dict]:
    """Returns the results against the random player: before training, and after every fourth generation."""
    torch.set_num_threads(1)  # The other cores are the workers'.
    env, began, results = ENV(), time.monotonic(), []
    spaces = env.observation_space("player_1"), env.action_space("player_1")
    policy = headrace.TorchPolicy(*spaces, {"module_class": Board, "seed": args.seed})
    optimiser = torch.optim.Adam(policy.module.parameters(), LEARNING_RATE, betas=(0.0, 0.999))
    opponents = headrace.StrategySpec("opponents", ["generation-0"])

    def report(steps: int) -> None:
        shares, snapshots = against_random(policy, args.games, args.seed), len(opponents.policy_ids)
        results.append(shares | {"snapshots": snapshots, "agent_steps": steps})
        told = "  ".join(f"{name} {share:6.1%}" for name, share in shares.items())
        print(f"{time.monotonic() - began:5.1f} s  {steps:>8,} steps  {snapshots:3} snapshots  {told}", flush=True)

    report(0)
    with headrace.sample_stream(
        env=ENV,
        policies={"main": policy, "generation-0": policy},
        policies_to_train=["main"],
        policy_mapping_fn=partial(seating, opponents),
        policy_map_capacity=args.capacity,
        num_workers=args.num_workers,
        num_envs_per_worker=32,
        rollout_fragment_length=8,
        train_batch_size=512,
        broadcast_interval=1,
        deterministic=args.deterministic,
        seed=args.seed,
    ) as stream:
        for generation in range(1, args.generations + 1):
            while (steps := stream.stats()["num_steps_delivered"]) < generation * args.steps_per_generation:
                if (own := stream.next_batch().get("main")) is not None:
                    optimiser.zero_grad()
                    impala_loss(policy, headrace.to_torch(own.time_major())).backward()
                    optimiser.step()
                if writer:
                    log(writer, stream)
            opponents.add(f"generation-{generation}")
            stream.workers.add_policy(f"generation-{generation}", policy)
            if generation % 4 == 0 or generation == args.generations:
                report(steps)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--num-workers", type=int, default=2, help="0 samples in this process, without Ray")
    parser.add_argument("--generations", type=int, default=16, help="how many snapshots to add")
    parser.add_argument("--steps-per-generation", type=int, default=8000, help="moves of both players")
    parser.add_argument("--capacity", type=int, default=4, help="policies that stay in a worker's memory when idle")
    parser.add_argument("--games", type=int, default=500, help="games of each match against the random player")
    parser.add_argument("--deterministic", action="store_true", help="make the run repeatable")
    parser.add_argument("--logdir", metavar="DIR", help="write for TensorBoard (needs tensorboard)")
    parser.add_argument("--json", action="store_true", help="end with the results as one line of JSON")
    args = parser.parse_args()
    if args.logdir and not find_spec("tensorboard"):
        parser.error("--logdir needs tensorboard: pip install tensorboard")
    if args.logdir:
        from torch.utils.tensorboard import SummaryWriter
    try:
        with SummaryWriter(args.logdir) if args.logdir else nullcontext() as writer:
            results = train(args, writer)
    except headrace.HeadraceError as error:
        sys.exit(f"error: {error}")
    if args.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
