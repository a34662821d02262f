"""MAPPO (Yu et al. 2022) on simple_spread, where three agents must cover three landmarks without colliding.

The agents share one actor, which sees only its agent's observation. The critic sees the env's whole state, and never
leaves the learner. It needs headrace[torch,multiagent] and mpe2.
"""

import learner_cli

# isort: split
import argparse
import math
from statistics import fmean

import numpy as np
import torch
from mpe2.simple_spread import simple_spread
from torch import nn

import headrace

GAMMA = 0.9
LAMBDA = 0.8
LEARNING_RATE = 2e-3
ENTROPY_COST = 0.01
CLIP = 0.2
MAX_IMPORTANCE = 2.0
MAX_GRADIENT_NORM = 0.5
EPOCHS = 6
MINIBATCHES = 4
TEAMS_A_BATCH = 32
EPISODE_LENGTH = 25
RANDOM_EPISODES = 100


def mlp(inputs: int, outputs: int, last_gain: float) -> nn.Sequential:
    layers = nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs))
    for layer, gain in zip(layers[::2], (2**0.5, 2**0.5, last_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return layers


def logp_and_entropy(actor: nn.Module, rows: dict) -> tuple[torch.Tensor, torch.Tensor]:
    choices = torch.distributions.Categorical(logits=actor(rows["obs"]))
    return choices.log_prob(rows["actions"]), choices.entropy()


@torch.no_grad()
def with_targets(actor: nn.Module, critic: nn.Module, batch: headrace.MultiAgentBatch) -> dict:
    """One row for each step of an env. All agents act in every step here; elsewhere, mask with `valid`."""
    view = headrace.to_torch(batch.teams())  # [T, B, agents, ...], but the states are [T, B, ...].
    returns, advantages = headrace.gae(
        rewards=view["rewards"].mean(dim=2) * (1 - GAMMA),
        values=critic(view["state"]).squeeze(-1),
        next_values=critic(view["new_state"]).squeeze(-1),
        terminateds=view["terminateds"].all(dim=2),
        truncateds=view["truncateds"].any(dim=2),
        gamma=GAMMA,
        lambda_=LAMBDA,
    )
    logp, _ = logp_and_entropy(actor, view)
    # The batch may be a version old, which the importance ratio makes up for, as in ppo_mujoco.py.
    importance = (logp - view["action_logp"]).exp().clamp(max=MAX_IMPORTANCE)
    advantages = importance * ((advantages - advantages.mean()) / (advantages.std() + 1e-8))[..., None]
    rows = {name: view[name] for name in ("obs", "actions", "state")}
    rows |= {"returns": returns, "advantages": advantages, "first_logp": logp}
    return {name: column.flatten(0, 1) for name, column in rows.items()}


def mappo_loss(actor: nn.Module, critic: nn.Module, rows: dict) -> torch.Tensor:
    logp, entropy = logp_and_entropy(actor, rows)
    ratio = (logp - rows["first_logp"]).exp()
    gain = torch.minimum(ratio * rows["advantages"], ratio.clamp(1 - CLIP, 1 + CLIP) * rows["advantages"])
    value_error = (critic(rows["state"]).squeeze(-1) - rows["returns"]).square()
    return value_error.mean() - (gain + ENTROPY_COST * entropy).mean()


def random_play(seed: int) -> float:
    with headrace.RolloutWorker(simple_spread.parallel_env, headrace.RandomPolicy, 4, EPISODE_LENGTH, seed) as worker:
        rewards = worker.sample(num_episodes=RANDOM_EPISODES)["default_policy"]["rewards"]
    return fmean(rewards.reshape(RANDOM_EPISODES, -1).sum(axis=1))


def train(args: argparse.Namespace, progress: learner_cli.Progress) -> None:
    torch.set_num_threads(1)  # The other cores are the workers'.
    torch.manual_seed(args.seed)
    env, chance = simple_spread.parallel_env(), random_play(args.seed)
    print(f"random play: return {chance:.2f} over {RANDOM_EPISODES} episodes", flush=True)
    observations, actions = env.observation_space("agent_0"), env.action_space("agent_0")
    actor, critic = mlp(*observations.shape, actions.n, last_gain=0.01), mlp(*env.state_space.shape, 1, last_gain=0.1)
    adam = torch.optim.Adam([*actor.parameters(), *critic.parameters()], LEARNING_RATE, eps=1e-5, fused=True)
    rng = np.random.default_rng(args.seed)

    with headrace.sample_stream(
        env=simple_spread.parallel_env,
        policy=headrace.TorchPolicy(observations, actions, module=actor),
        keep_agents_together=True,
        include_state=True,
        num_workers=args.num_workers,
        num_envs_per_worker=16,
        rollout_fragment_length=EPISODE_LENGTH,
        train_batch_size=TEAMS_A_BATCH * EPISODE_LENGTH * len(env.possible_agents),
        broadcast_interval=1,
        max_policy_lag=1,
        deterministic=args.deterministic,
        seed=args.seed,
    ) as stream:
        for batch in stream:
            steps = stream.stats()["num_steps_delivered"] - batch.count
            adam.param_groups[0]["lr"] = LEARNING_RATE * max(0, 1 - steps / max(args.max_steps, 1))
            rows = with_targets(actor, critic, batch)
            for _ in range(EPOCHS):
                for chosen in np.array_split(rng.permutation(len(rows["state"])), MINIBATCHES):
                    adam.zero_grad()
                    mappo_loss(actor, critic, {name: column[chosen] for name, column in rows.items()}).backward()
                    for network in (actor, critic):
                        nn.utils.clip_grad_norm_(network.parameters(), MAX_GRADIENT_NORM, foreach=True)
                    adam.step()
            if progress.finished(stream, target_return=args.target_return):
                break
    progress.curve[-1]["random_return_mean"] = chance


if __name__ == "__main__":
    parser = learner_cli.make_parser(__doc__, max_steps=300_000)
    parser.add_argument(
        "--target-return", type=float, default=math.inf, help="stop at this mean return of 100 episodes"
    )
    learner_cli.run(parser, train)
