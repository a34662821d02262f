"""IMPALA on an Atari game, with the shallow network of Espeholt et al. (2018). It needs headrace[torch,atari].

A step is four frames, and the returns shown are the game's own score.
"""

import learner_cli

# isort: split
import argparse
import math
import sys
from functools import partial
from importlib.util import find_spec

import gymnasium as gym
import torch
from torch import nn

import headrace

GAMMA = 0.99
LEARNING_RATE = 6e-4
ENTROPY_COST = 0.01
MAX_GRADIENT_NORM = 40.0
ENVS_PER_WORKER = 16


def make_env(game: str, num_envs: int) -> gym.vector.VectorEnv:
    """ALE's own vector env skips, greys, shrinks and stacks frames, to 4 x 84 x 84."""
    from ale_py.vector_env import AtariVectorEnv

    return AtariVectorEnv(game, num_envs, num_threads=1, reward_clipping=False)


class ShallowNetwork(nn.Module):
    """Two convolutions and one hidden layer. Stacked frames stand in for an LSTM."""

    def __init__(self, actions: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(4, 16, kernel_size=8, stride=4),
            nn.ReLU(),
            nn.Conv2d(16, 32, kernel_size=4, stride=2),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(32 * 9 * 9, 256),
            nn.ReLU(),
        )
        self.logits, self.value = nn.Linear(256, actions), nn.Linear(256, 1)

    def forward(self, frames: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        hidden = self.body(frames / 255)
        return self.logits(hidden), self.value(hidden)


def impala_loss(policy: headrace.TorchPolicy, batch: dict) -> torch.Tensor:
    now = policy.evaluate(batch)
    vs, advantages = headrace.vtrace(
        behaviour_logp=batch["action_logp"],
        target_logp=now.logp,
        rewards=batch["rewards"].clamp(-1, 1),
        values=now.values,
        next_values=headrace.next_values(now.values, now.bootstrap_values, now.final_values, batch["final_index"]),
        terminateds=batch["terminateds"],
        truncateds=batch["truncateds"],
        gamma=GAMMA,
    )
    return (-advantages * now.logp + 0.25 * (vs - now.values).square() - ENTROPY_COST * now.entropy).sum()


def train(args: argparse.Namespace, progress: learner_cli.Progress) -> None:
    if not find_spec("ale_py"):
        sys.exit("error: this learner needs the extra headrace[atari]")
    from ale_py import roms

    if args.game not in roms.get_all_rom_ids():
        sys.exit(f"error: there is no game {args.game!r}. The games are: {', '.join(roms.get_all_rom_ids())}")
    torch.set_num_threads(args.threads)
    torch.manual_seed(args.seed)
    env = make_env(args.game, 1)
    network = ShallowNetwork(env.single_action_space.n)
    config = {"device": args.device}
    policy = headrace.TorchPolicy(env.single_observation_space, env.single_action_space, config, module=network)
    env.close()
    optimiser = torch.optim.RMSprop(network.parameters(), lr=LEARNING_RATE, alpha=0.99, eps=0.01)
    with headrace.sample_stream(
        env=partial(make_env, args.game, ENVS_PER_WORKER),
        policy=policy,
        num_workers=args.num_workers,
        num_envs_per_worker=ENVS_PER_WORKER,
        rollout_fragment_length=20,
        train_batch_size=640,
        broadcast_interval=1,
        deterministic=args.deterministic,
        seed=args.seed,
    ) as stream:
        for batch in stream:
            optimiser.zero_grad()
            impala_loss(policy, headrace.to_torch(batch.time_major(), args.device)).backward()
            nn.utils.clip_grad_norm_(network.parameters(), MAX_GRADIENT_NORM)
            optimiser.step()
            if progress.finished(stream, max_seconds=args.seconds):
                break
            optimiser.param_groups[0]["lr"] = LEARNING_RATE * (1 - progress.curve[-1]["env_steps"] / args.max_steps)


if __name__ == "__main__":
    parser = learner_cli.make_parser(__doc__, max_steps=50_000_000)
    parser.add_argument("--game", default="breakout", help="an ALE game, such as pong or space_invaders")
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop this long after the start")
    parser.add_argument("--device", default="cpu", help="the learner's torch device")
    parser.add_argument("--threads", type=int, default=1, help="the learner's CPU threads")
    learner_cli.run(parser, train)
