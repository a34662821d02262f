"""PPO (Schulman et al. 2017) on a task with continuous actions. It needs headrace[torch] and gymnasium[mujoco].

The workers sample the next batch while the learner trains on this one. With --checkpoint DIR, Ctrl-C stops the run
and the same command takes it up again.
"""

import learner_cli

# isort: split
import argparse
import math
import shutil
import signal
import sys
import threading
from concurrent.futures import Future
from pathlib import Path
from statistics import fmean

import gymnasium as gym
import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import headrace
from headrace import connectors

GAMMA = 0.995
LAMBDA = 0.95
REWARD_SCALE = 0.1
ACTOR_RATE, CRITIC_RATE = 3e-4, 2e-3  # A critic that keeps up with the policy saves many steps.
FIRST_LOG_STD = -0.4
CLIP = 0.2
MAX_IMPORTANCE = 2.0
MAX_GRADIENT_NORM = 0.5
EPOCHS = 5
MINIBATCHES = 4
BATCH_SIZE = 1024
ENVS_PER_WORKER = 8
UNROLL_LENGTH = 64
EVALUATION_EPISODES = 10
SAVE_EVERY = 100_000


def mlp(inputs: int, outputs: int, last_gain: float) -> nn.Sequential:
    layers = nn.Sequential(
        *(nn.Linear(inputs, 64), nn.LayerNorm(64), nn.ReLU()),
        *(nn.Linear(64, 64), nn.LayerNorm(64), nn.ReLU()),
        nn.Linear(64, outputs),
    )
    for layer, gain in zip(layers[::3], (2**0.5, 2**0.5, last_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return layers


class ActorCritic(nn.Module):
    def __init__(self, inputs: int, actions: int) -> None:
        super().__init__()
        self.actor, self.critic = mlp(inputs, actions, last_gain=0.01), mlp(inputs, 1, last_gain=1.0)
        self.log_std = nn.Parameter(torch.full([actions], FIRST_LOG_STD))

    def forward(self, obs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        mean = self.actor(obs)
        return torch.cat([mean, self.log_std.expand_as(mean)], dim=1), self.critic(obs)


def make_policy(env: str, seed: int) -> headrace.TorchPolicy:
    observations, actions = headrace.env_spaces(env)
    if not isinstance(actions, gym.spaces.Box):
        sys.exit(f"error: this learner needs continuous actions, but {env} has {actions}")
    config = {
        "module_class": ActorCritic,
        "module_kwargs": {"inputs": gym.spaces.flatdim(observations), "actions": gym.spaces.flatdim(actions)},
        # The statistics are merged over all workers, and go along into evaluations and checkpoints.
        "connectors": [
            connectors.FlattenObservations(),
            connectors.NormalizeObservations(),
            connectors.RescaleActions(),
        ],
        "seed": seed,
    }
    return headrace.TorchPolicy(observations, actions, config)


@torch.no_grad()
def with_targets(policy: headrace.TorchPolicy, batch: headrace.SampleBatch) -> headrace.SampleBatch:
    """The columns that the loss needs, from the weights as they are before this batch's updates."""
    view = headrace.to_torch(batch.time_major())
    now = policy.evaluate(view)
    returns, advantages = headrace.gae(
        rewards=view["rewards"] * REWARD_SCALE,
        values=now.values,
        next_values=headrace.next_values(now.values, now.bootstrap_values, now.final_values, view["final_index"]),
        terminateds=view["terminateds"],
        truncateds=view["truncateds"],
        gamma=GAMMA,
        lambda_=LAMBDA,
    )
    # The batch may be a version old. Weighting by the importance ratio makes up for that, and lets the loss clip
    # around the current policy, not the one that acted (Hilton et al. 2022). At lag 0 this is plain PPO.
    importance = (now.logp - view["action_logp"]).exp().clamp(max=MAX_IMPORTANCE)
    advantages = importance * (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    targets = {"returns": returns, "advantages": advantages, "first_logp": now.logp}
    rows = {name: target.T.flatten().numpy() for name, target in targets.items()}  # From [T, B] to the batch's order.
    return headrace.SampleBatch(rows | {"obs": batch["obs"], "actions": batch["actions"]})


def ppo_loss(policy: headrace.TorchPolicy, rows: dict) -> torch.Tensor:
    now = policy.evaluate(rows)
    ratio = (now.logp - rows["first_logp"]).exp()
    gain = torch.minimum(ratio * rows["advantages"], ratio.clamp(1 - CLIP, 1 + CLIP) * rows["advantages"])
    return (0.5 * (rows["returns"] - now.values).square() - gain).mean()


def saves_in(checkpoint: Path) -> list[Path]:
    """The finished saves, oldest first. It creates the folder, so that a bad path fails before any training."""
    try:
        checkpoint.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"error: --checkpoint needs a folder: {error}")
    return sorted(checkpoint.glob("step-" + "[0-9]" * 12))


def save(checkpoint: Path, policy: headrace.TorchPolicy, adam: torch.optim.Adam, stream: headrace.SampleStream) -> None:
    """Writes under a temporary name and then renames, so a run that is killed here resumes from the last save."""
    partial = checkpoint / "step-partial"
    headrace.save_policies(partial, {"main": policy})
    stream.save(partial / "stream.zip")
    state = adam.state_dict()["state"]
    save_file({f"{i}/{name}": state[i][name] for i in state for name in state[i]}, partial / "adam.safetensors")
    partial.rename(checkpoint / f"step-{stream.stats()['num_steps_delivered']:012}")
    for older in saves_in(checkpoint)[:-1]:
        shutil.rmtree(older)


def load_adam(saved: Path, adam: torch.optim.Adam) -> None:
    contents = adam.state_dict()
    for key, tensor in load_file(saved / "adam.safetensors").items():
        index, name = key.split("/")
        contents["state"].setdefault(int(index), {})[name] = tensor
    adam.load_state_dict(contents)


def report(steps: int, evaluation: Future) -> float:
    mean = fmean(episode.episode_return for episode in evaluation.result())
    print(f"evaluation at {steps:,} steps: return {mean:.2f} over {EVALUATION_EPISODES} episodes", flush=True)
    return mean


def train(args: argparse.Namespace, progress: learner_cli.Progress) -> None:
    torch.set_num_threads(1)  # The other cores are the workers'.
    saved = max(saves_in(args.checkpoint), default=None) if args.checkpoint else None
    if saved:
        policy = headrace.load_policies_from_checkpoint(saved, policy_classes=[ActorCritic])["main"]
    else:
        policy = make_policy(args.env, args.seed)
    net = policy.module
    groups = [{"params": [*net.actor.parameters(), net.log_std]}, {"params": net.critic.parameters()}]
    adam = torch.optim.Adam(groups, eps=1e-5, fused=True)
    if saved:
        load_adam(saved, adam)

    with headrace.sample_stream(
        env=args.env,
        policy=policy,
        num_workers=args.num_workers,
        num_envs_per_worker=ENVS_PER_WORKER,
        rollout_fragment_length=UNROLL_LENGTH,
        train_batch_size=BATCH_SIZE,
        broadcast_interval=1,
        max_policy_lag=args.max_policy_lag,
        deterministic=args.deterministic,
        seed=args.seed,
        resume_from=saved and saved / "stream.zip",
    ) as stream:
        steps = stream.stats()["num_steps_delivered"]
        rng = np.random.default_rng([args.seed, steps])
        evaluation, evaluated_at, stop = None, steps, threading.Event()
        for number in (signal.SIGINT, signal.SIGTERM) if args.checkpoint else ():
            signal.signal(number, lambda *_: stop.set())
        for batch in stream:
            for group, rate in zip(adam.param_groups, (ACTOR_RATE, CRITIC_RATE), strict=True):
                group["lr"] = rate * max(0, 1 - steps / max(args.max_steps, 1))
            rows = with_targets(policy, batch)
            for _ in range(EPOCHS):
                for minibatch in rows.minibatches(MINIBATCHES, rng):
                    adam.zero_grad()
                    ppo_loss(policy, headrace.to_torch(minibatch)).backward()
                    for group in adam.param_groups:
                        nn.utils.clip_grad_norm_(group["params"], MAX_GRADIENT_NORM, foreach=True)
                    adam.step()

            before, steps = steps, steps + batch.count
            done = progress.finished(stream, target_return=args.target_return) or stop.is_set()
            if args.checkpoint and (done or before // SAVE_EVERY < steps // SAVE_EVERY):
                save(args.checkpoint, policy, adam, stream)
            if done:
                break
            if evaluation and evaluation.done():
                report(evaluated_at, evaluation)
                evaluation = None
            if args.evaluate_every and not evaluation and steps - evaluated_at >= args.evaluate_every:
                evaluation, evaluated_at = stream.evaluate(EVALUATION_EPISODES), steps  # Another process plays.

        if args.evaluate_every and not stop.is_set():
            if evaluation:
                report(evaluated_at, evaluation)
            progress.curve[-1]["evaluation_return_mean"] = report(steps, stream.evaluate(EVALUATION_EPISODES))


if __name__ == "__main__":
    parser = learner_cli.make_parser(__doc__, max_steps=1_000_000)
    parser.add_argument("--env", default="Hopper-v5", help="a Gymnasium id")
    parser.add_argument(
        "--target-return", type=float, default=math.inf, help="stop at this mean return of 100 episodes"
    )
    parser.add_argument("--max-policy-lag", type=int, default=1, help="0 is on-policy: workers and learner take turns")
    parser.add_argument("--evaluate-every", type=int, default=200_000, metavar="STEPS", help="0 never evaluates")
    parser.add_argument("--checkpoint", type=Path, metavar="DIR", help="save here, and resume from what is here")
    learner_cli.run(parser, train)
