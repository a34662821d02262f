"""IMPALA with continuous actions, on Pendulum. Stops when the mean return of the last 100 episodes reaches -300."""

import learner_cli

# isort: split
import argparse

import gymnasium as gym
import torch
from torch import nn

import headrace

ENV = "Pendulum-v1"
TARGET_RETURN = -300
GAMMA = 0.95
LAMBDA = 0.8
ACTOR_RATE = 2e-3
CRITIC_RATE = 5e-3
ENTROPY_COST = 0.01
REWARD_SCALE = 0.1
MAX_TORQUE = 2.0


def mlp(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs))


class GaussianActorCritic(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.actor, self.critic = mlp(3, 1), mlp(3, 1)
        self.log_std = nn.Parameter(torch.zeros(1))
        self.register_buffer("obs_scale", torch.tensor([1.0, 1.0, 0.25]))  # The angular speed reaches 8.
        for parameter in self.actor[-1].parameters():
            parameter.data *= 0.01

    def forward(self, obs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        obs = obs * self.obs_scale
        # Workers clip actions to the space, so a mean far outside it would stop exploring.
        mean = MAX_TORQUE * self.actor(obs).tanh()
        return torch.cat([mean, self.log_std.expand_as(mean)], dim=1), self.critic(obs)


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
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    return (-advantages * now.logp + 0.5 * (vs - now.values).square() - ENTROPY_COST * now.entropy).mean()


def train(args: argparse.Namespace, progress: learner_cli.Progress) -> None:
    torch.set_num_threads(1)  # The other cores are the workers'.
    torch.manual_seed(args.seed)
    network = GaussianActorCritic()
    with gym.make(ENV) as env:
        policy = headrace.TorchPolicy(env.observation_space, env.action_space, module=network)
    actor = {"params": [*network.actor.parameters(), network.log_std], "lr": ACTOR_RATE}
    critic = {"params": network.critic.parameters(), "lr": CRITIC_RATE}
    optimiser = torch.optim.Adam([actor, critic], betas=(0.0, 0.999))
    with headrace.sample_stream(
        env=ENV,
        policy=policy,
        num_workers=args.num_workers,
        num_envs_per_worker=32,
        rollout_fragment_length=10,
        train_batch_size=320,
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
    learner_cli.run(learner_cli.make_parser(__doc__, max_steps=2_000_000), train)
