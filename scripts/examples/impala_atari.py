"""IMPALA on an Atari game, with the shallow network of Espeholt et al. (2018). It needs headrace[torch,atari].

--small takes smaller frames, a smaller network and smaller batches, with which two CPU cores learn Pong. A step is
four frames, and the returns shown are the game's own score.
"""

import learner_cli

# isort: split
import argparse
import math
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import gymnasium as gym
import torch
from torch import nn

import headrace

GAMMA = 0.99
MAX_GRADIENT_NORM = 40.0
ENVS_PER_WORKER = 16


def make_env(game: str, size: int, num_envs: int) -> gym.vector.VectorEnv:
    """ALE's own vector env skips, greys, shrinks and stacks frames, to 4 x size x size."""
    from ale_py.vector_env import AtariVectorEnv

    return AtariVectorEnv(game, num_envs, num_threads=1, reward_clipping=False, img_height=size, img_width=size)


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


class SmallNetwork(nn.Module):
    """For frames of 42 x 42. It subtracts their running mean, so that moving objects stand out from the start."""

    def __init__(self, actions: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(4, 16, kernel_size=4, stride=2),
            nn.ReLU(),
            nn.Conv2d(16, 32, kernel_size=4, stride=2),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(32 * 9 * 9, 128),
            nn.ReLU(),
        )
        self.logits, self.value = nn.Linear(128, actions), nn.Linear(128, 1)
        for layer in (self.body[0], self.body[2], self.body[5]):
            nn.init.orthogonal_(layer.weight, 2**0.5)
            nn.init.zeros_(layer.bias)
        self.logits.weight.data *= 0.01
        self.register_buffer("background", torch.zeros(42, 42))  # A buffer reaches the workers with the weights.
        self.updates = 0

    def forward(self, frames: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        frames = frames.float()
        if self.training:  # Only in the learner's pass.
            self.updates += 1
            self.background.lerp_(frames.mean((0, 1)), max(1 / self.updates, 0.001))
        hidden = self.body(((frames - self.background) / 16).contiguous(memory_format=torch.channels_last))
        return self.logits(hidden), self.value(hidden)


class Recipe(NamedTuple):
    network: Callable[[int], nn.Module]
    frame_size: int
    optimiser: Callable[..., torch.optim.Optimizer]
    unroll_length: int
    batch_size: int
    lambda_: float
    value_cost: float
    entropy_cost: float


PAPER = Recipe(
    ShallowNetwork,
    frame_size=84,
    optimiser=partial(torch.optim.RMSprop, lr=6e-4, alpha=0.99, eps=0.01),
    unroll_length=20,
    batch_size=640,
    lambda_=1.0,
    value_cost=0.25,
    entropy_cost=0.01,
)
SMALL = Recipe(
    SmallNetwork,
    frame_size=42,
    optimiser=partial(torch.optim.Adam, lr=1e-3, eps=1e-3, fused=True),
    unroll_length=8,
    batch_size=128,
    lambda_=0.9,
    value_cost=0.5,
    entropy_cost=0.005,
)


def impala_loss(policy: headrace.TorchPolicy, batch: dict, recipe: Recipe) -> torch.Tensor:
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
        lambda_=recipe.lambda_,
    )
    value_loss = recipe.value_cost * (vs - now.values).square()
    return (-advantages * now.logp + value_loss - recipe.entropy_cost * now.entropy).sum()


def train(args: argparse.Namespace, progress: learner_cli.Progress) -> None:
    if not find_spec("ale_py"):
        sys.exit("error: this learner needs the extra headrace[atari]")
    from ale_py import roms

    if args.game not in roms.get_all_rom_ids():
        sys.exit(f"error: there is no game {args.game!r}. The games are: {', '.join(roms.get_all_rom_ids())}")
    torch.set_num_threads(args.threads)
    torch.manual_seed(args.seed)
    torch.set_flush_denormal(True)  # The optimiser's averages decay into denormal floats, which are slow.
    recipe = SMALL if args.small else PAPER
    env = make_env(args.game, recipe.frame_size, 1)
    network = recipe.network(env.single_action_space.n)
    # SmallNetwork's running mean moves in the learner's pass. V-trace corrects for that as for any other update.
    config = {"device": args.device, "module_mode": "mixed"}
    policy = headrace.TorchPolicy(env.single_observation_space, env.single_action_space, config, module=network)
    env.close()
    optimiser = recipe.optimiser(network.parameters())
    with headrace.sample_stream(
        env=partial(make_env, args.game, recipe.frame_size, ENVS_PER_WORKER),
        policy=policy,
        num_workers=args.num_workers,
        num_envs_per_worker=ENVS_PER_WORKER,
        rollout_fragment_length=recipe.unroll_length,
        train_batch_size=recipe.batch_size,
        broadcast_interval=1,
        deterministic=args.deterministic,
        seed=args.seed,
    ) as stream:
        for batch in stream:
            optimiser.zero_grad()
            impala_loss(policy, headrace.to_torch(batch.time_major(), args.device), recipe).backward()
            nn.utils.clip_grad_norm_(network.parameters(), MAX_GRADIENT_NORM)
            optimiser.step()
            if progress.finished(stream, target_return=args.target_return, max_seconds=args.seconds):
                break
            share_left = 1 - progress.curve[-1]["env_steps"] / args.max_steps
            optimiser.param_groups[0]["lr"] = optimiser.defaults["lr"] * share_left


if __name__ == "__main__":
    parser = learner_cli.make_parser(__doc__, max_steps=50_000_000)
    parser.add_argument("--game", "--env", default="breakout", help="an ALE game, such as pong or space_invaders")
    parser.add_argument("--small", action="store_true", help="the recipe for a few CPU cores")
    parser.add_argument("--target-return", type=float, default=math.inf, help="stop at this mean score of 100 games")
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop this long after the start")
    parser.add_argument("--device", default="cpu", help="the learner's torch device")
    parser.add_argument("--threads", type=int, default=1, help="the learner's CPU threads")
    learner_cli.run(parser, train)
