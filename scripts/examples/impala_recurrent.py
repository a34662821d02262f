"""IMPALA with an LSTM, on a task that needs memory. Stops when 95 of the last 100 answers are right.

With --feed-forward the network has no memory, and stays at chance: one in four.
"""

import learner_cli

# isort: split
import argparse

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import headrace

TARGET_RETURN = 0.95
GAMMA = 0.95
LEARNING_RATE = 3e-3
ENTROPY_COST = 0.01
CUES = 4
HIDDEN = 64


class Recall(gym.Env):
    """Shows one of four cues, then nothing for 3 to 8 steps, then asks. Naming the cue at that step earns 1."""

    observation_space = gym.spaces.Box(0, 1, (CUES + 1,))
    action_space = gym.spaces.Discrete(CUES)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.until_question = self.np_random.integers(CUES), self.np_random.integers(4, 10)
        obs = np.zeros(CUES + 1, np.float32)
        obs[self.cue] = 1
        return obs, {}

    def step(self, action):
        answered = bool(self.until_question == 0)
        self.until_question -= 1
        obs = np.zeros(CUES + 1, np.float32)
        obs[CUES] = self.until_question == 0
        return obs, float(answered and action == self.cue), answered, False, {}


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.core = nn.LSTMCell(CUES + 1, HIDDEN)
        self.logits, self.value = nn.Linear(HIDDEN, CUES), nn.Linear(HIDDEN, 1)
        # With the forget gates open, the LSTM keeps the cue long enough to learn that it matters.
        nn.init.constant_(self.core.bias_hh[HIDDEN : 2 * HIDDEN], 2.0)

    def initial_state(self, batch_size: int) -> tuple:
        return torch.zeros(batch_size, HIDDEN), torch.zeros(batch_size, HIDDEN)

    def forward(self, obs: torch.Tensor, state: tuple) -> tuple:
        hidden, cell = self.core(obs, state)
        return self.logits(hidden), self.value(hidden), (hidden, cell)


class FeedForward(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.core = nn.Sequential(nn.Linear(CUES + 1, HIDDEN), nn.Tanh())
        self.logits, self.value = nn.Linear(HIDDEN, CUES), nn.Linear(HIDDEN, 1)

    def forward(self, obs: torch.Tensor) -> tuple:
        hidden = self.core(obs)
        return self.logits(hidden), self.value(hidden)


def impala_loss(policy: headrace.TorchPolicy, batch: dict) -> torch.Tensor:
    now = policy.evaluate(batch)  # Unrolls from initial_state, and starts afresh with each episode.
    vs, advantages = headrace.vtrace(
        behaviour_logp=batch["action_logp"],
        target_logp=now.logp,
        rewards=batch["rewards"],
        values=now.values,
        next_values=headrace.next_values(now.values, now.bootstrap_values, now.final_values, batch["final_index"]),
        terminateds=batch["terminateds"],
        truncateds=batch["truncateds"],
        gamma=GAMMA,
    )
    return (-advantages * now.logp + 0.5 * (vs - now.values).square() - ENTROPY_COST * now.entropy).mean()


def train(args: argparse.Namespace, progress: learner_cli.Progress) -> None:
    torch.set_num_threads(1)  # The other cores are the workers'.
    torch.manual_seed(args.seed)
    network = FeedForward() if args.feed_forward else Recurrent()
    policy = headrace.TorchPolicy(Recall.observation_space, Recall.action_space, module=network)
    optimiser = torch.optim.Adam(network.parameters(), lr=LEARNING_RATE, betas=(0.0, 0.999))
    with headrace.sample_stream(
        env=Recall,
        policy=policy,
        num_workers=args.num_workers,
        num_envs_per_worker=32,
        rollout_fragment_length=20,
        train_batch_size=640,
        broadcast_interval=1,
        deterministic=args.deterministic,
        seed=args.seed,
    ) as stream:
        for batch in stream:
            optimiser.zero_grad()
            impala_loss(policy, headrace.to_torch(batch.time_major())).backward()
            optimiser.step()
            if progress.finished(stream, target_return=TARGET_RETURN):
                break


if __name__ == "__main__":
    parser = learner_cli.make_parser(__doc__, max_steps=300_000)
    parser.add_argument("--feed-forward", action="store_true", help="use a network without memory, which fails")
    learner_cli.run(parser, train)
