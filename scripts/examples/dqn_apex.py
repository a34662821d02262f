"""Ape-X DQN: an epsilon for each worker, n-step returns and priorities. Stops when the greedy policy solves the env.

Any env with vector observations and discrete actions will do. LunarLander needs Box2D: pip install box2d
"""

import learner_cli

# isort: split
import argparse
import copy
import math

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import headrace

GAMMA = 0.99
N_STEP = 3
ALPHA, BETA = 0.6, 0.4
REWARD_SCALE = 0.1
CAPACITY = 200_000
LEARNING_STARTS = 2_000
LEARNING_RATE = 1e-3
BATCH_SIZE = 128
STEPS_PER_UPDATE = 12
UPDATES_PER_TARGET = 50
STEPS_PER_EVALUATION = 10_000


class DuelingNetwork(nn.Module):
    def __init__(self, inputs: int, actions: int) -> None:
        super().__init__()
        hidden = [nn.Sequential(nn.Linear(width, 128), nn.LayerNorm(128), nn.ReLU()) for width in (inputs, 128)]
        self.layers = nn.Sequential(*hidden, nn.Linear(128, 1 + actions))

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        output = self.layers(obs.float())
        value, advantages = output[:, :1], output[:, 1:]
        return value + advantages - advantages.mean(dim=1, keepdim=True)


class EpsilonGreedy(headrace.TorchPolicy):
    """Epsilon-greedy. Each worker has its own epsilon, and the first has the largest."""

    def seed(self, seed: int | None) -> None:
        self.random = np.random.default_rng(seed)

    def compute_actions(self, obs, state=(), *, explore=True, action_mask=None):
        actions = super().compute_actions(obs, explore=False, action_mask=action_mask).actions
        if explore:
            worker = headrace.worker_context()
            # From 0.4 down to 0.01.
            epsilon = 0.4 ** (1 + 4 * max(worker.worker_index - 1, 0) / max(worker.num_workers - 1, 1))
            allowed = True if action_mask is None else action_mask
            lots = np.where(allowed, self.random.random((len(actions), self.action_space.n)), -1)
            any_action = self.action_space.start + lots.argmax(axis=1)
            actions = np.where(self.random.random(len(actions)) < epsilon, any_action, actions)
        return actions, (), {}


def td_errors(network: nn.Module, target: nn.Module, steps: dict, first_action: int) -> torch.Tensor:
    """Double Q-learning. The buffer has summed the rewards, and its discounts are 0 after a termination."""
    with torch.no_grad():
        choices = network(steps["new_obs"])
        if "new_action_mask" in steps:
            choices = choices.masked_fill(~steps["new_action_mask"], -math.inf)
        best = choices.argmax(dim=1, keepdim=True)
        next_values = target(steps["new_obs"]).gather(1, best)[:, 0]
        returns = REWARD_SCALE * steps["rewards"] + steps["discounts"] * next_values
    return returns - network(steps["obs"]).gather(1, steps["actions"].long()[:, None] - first_action)[:, 0]


def evaluate(stream: headrace.SampleStream, target_return: float, point: dict) -> float:
    """The greedy policy's mean return. A good result may be luck, so it is measured again on 100 new episodes."""
    for num_episodes in (16, 100):
        score = float(np.mean([episode.episode_return for episode in stream.evaluate(num_episodes).result()]))
        if score < target_return:
            break
    print(f"{point['seconds']:6.1f} s  {point['env_steps']:>9,} steps  greedy {score:7.2f}  in {num_episodes} episodes")
    return score


def train(args: argparse.Namespace, progress: learner_cli.Progress) -> None:
    torch.set_num_threads(1)  # The other cores are the workers'.
    torch.manual_seed(args.seed)
    observations, actions = headrace.env_spaces(args.env)
    if not (isinstance(actions, gym.spaces.Discrete) and len(observations.shape or ()) == 1):
        raise SystemExit(f"error: {args.env} needs vector observations and discrete actions.")
    threshold = gym.spec(args.env).reward_threshold
    target_return = next(value for value in (args.target_return, threshold, math.inf) if value is not None)

    network = DuelingNetwork(observations.shape[0], int(actions.n))
    target = copy.deepcopy(network)
    optimiser = torch.optim.Adam(network.parameters(), lr=LEARNING_RATE, fused=True)
    buffer = headrace.ReplayBuffer(CAPACITY, n_step=N_STEP, gamma=GAMMA, alpha=ALPHA, seed=args.seed)
    progress.score = "evaluation_return"  # The stream's own returns are lower, since its workers explore.
    updates, next_evaluation = 0, STEPS_PER_EVALUATION
    with headrace.sample_stream(
        env=args.env,
        policy=EpsilonGreedy(observations, actions, module=network),
        num_workers=args.num_workers,
        num_envs_per_worker=8,
        rollout_fragment_length=25,
        train_batch_size=200,
        broadcast_interval=1,
        deterministic=args.deterministic,
        seed=args.seed,
    ) as stream:
        for batch in stream:
            buffer.add(batch)
            for _ in range(batch.count // STEPS_PER_UPDATE if len(buffer) >= LEARNING_STARTS else 0):
                steps = headrace.to_torch(buffer.sample(BATCH_SIZE, beta=BETA))
                errors = td_errors(network, target, steps, int(actions.start))
                losses = nn.functional.huber_loss(errors, torch.zeros_like(errors), reduction="none")
                optimiser.zero_grad()
                (steps["replay_weight"] * losses).mean().backward()
                optimiser.step()
                buffer.update_priorities(steps["replay_key"], errors.detach().abs() + 1e-3)
                updates += 1
                if updates % UPDATES_PER_TARGET == 0:
                    target.load_state_dict(network.state_dict())

            finished, point = progress.finished(stream), progress.curve[-1]
            if finished or point["env_steps"] >= next_evaluation:
                next_evaluation += STEPS_PER_EVALUATION
                point["evaluation_return"] = evaluate(stream, target_return, point)
                if finished or point["evaluation_return"] >= target_return:
                    break


if __name__ == "__main__":
    parser = learner_cli.make_parser(__doc__, max_steps=500_000)
    parser.add_argument("--env", default="LunarLander-v3", help="a Gymnasium id")
    parser.add_argument("--target-return", type=float, help="by default the env's own reward_threshold")
    learner_cli.run(parser, train)
