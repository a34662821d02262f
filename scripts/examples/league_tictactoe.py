"""A self-play league on tic-tac-toe. One policy trains against snapshots, most often those that it beats least.

Now and then it is frozen, and an exploiter trains against it and joins its opponents. Neither trains against the random
player that measures the league. With --checkpoint DIR, the same command goes on from the last generation.
It needs headrace[torch,multiagent] and pygame.
"""

import argparse
import json
import shutil
import sys
import time
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from pathlib import Path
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
EXPLOITER_EVERY = 4
GAMES_REMEMBERED = 200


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


def seating(
    learner: str, opponent: headrace.StrategySpec | str, agent: str, eps_id: int
) -> headrace.StrategySpec | str:
    """The main policy moves first in every other game."""
    return learner if (agent == "player_1") == (eps_id % 2 == 0) else opponent


class Opponents:
    """The snapshots, and the main policy's recent win rate against each. A draw counts half."""

    def __init__(self, win_rates: dict[str, float]) -> None:
        self.win_rates = win_rates
        self.strategy = headrace.StrategySpec("opponents", list(win_rates))

    def note(self, episodes: list[headrace.Episode]) -> None:
        for episode in episodes:
            returns = {result.policy_id: result.episode_return for result in episode.agents.values()}
            for name in returns.keys() & self.win_rates.keys():
                self.win_rates[name] += ((1 - returns[name]) / 2 - self.win_rates[name]) / GAMES_REMEMBERED

    def reweigh(self) -> None:
        """Prioritised fictitious self-play: the harder an opponent, the more often it is drawn."""
        hardness = np.array([(1 - self.win_rates[name]) ** 2 + 0.01 for name in self.strategy.policy_ids])
        self.strategy.set_probabilities(hardness / hardness.sum())

    def add(self, workers: headrace.WorkerSet, name: str, policy: headrace.TorchPolicy, most: int) -> None:
        """Adds a snapshot. To make room, it removes those that are easiest to beat."""
        hardest_first = sorted(self.win_rates, key=self.win_rates.get)
        self.win_rates[name] = 0.5
        self.strategy.add(name)
        workers.add_policy(name, policy)
        for weak in hardest_first[most - 1 :]:
            del self.win_rates[weak]
            self.strategy.remove(weak)
            workers.remove_policy(weak)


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
    with headrace.RolloutWorker(
        ENV, None, 20, 5, seed, policy_mapping_fn=partial(seating, "main", "random"), **players
    ) as w:
        steps = w.sample(num_episodes=games, explore=False)["main"]
    results = steps["rewards"][steps["terminateds"]]
    return {name: float(np.mean(results == reward)) for name, reward in (("won", 1), ("drawn", 0), ("lost", -1))}


def log(writer: Any, stream: headrace.SampleStream, episodes: list[headrace.Episode]) -> None:
    """For TensorBoard. The two players' returns sum to 0, so this logs the main policy's."""
    stats = stream.stats()
    steps = stats["num_steps_delivered"]
    for name, value in stats.items():
        writer.add_scalar(f"stream/{name}", value, steps)
    for episode in episodes:
        (own,) = [result for result in episode.agents.values() if result.policy_id == "main"]
        writer.add_scalar("episode/return", own.episode_return, steps)


def saves_in(checkpoint: Path) -> list[Path]:
    """The finished saves, oldest first. It creates the folder, so that a bad path fails before any training."""
    try:
        checkpoint.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"error: --checkpoint needs a folder: {error}")
    return sorted(checkpoint.glob("generation-" + "[0-9]" * 6))


def save(checkpoint: Path, generation: int, stream: headrace.SampleStream, opponents: Opponents) -> None:
    """Writes under a temporary name and then renames, so a run that is killed here resumes from the last save."""
    unfinished = checkpoint / "unfinished"
    stream.workers.save_policies(unfinished)
    stream.save(unfinished / "stream.zip")
    (unfinished / "league.json").write_text(json.dumps({"generation": generation, "win_rates": opponents.win_rates}))
    unfinished.rename(checkpoint / f"generation-{generation:06}")
    for older in saves_in(checkpoint)[:-1]:
        shutil.rmtree(older)


def new_league(seed: int) -> tuple[dict, dict]:
    env = ENV()
    spaces = env.observation_space("player_1"), env.action_space("player_1")
    main, exploiter = (headrace.TorchPolicy(*spaces, {"module_class": Board, "seed": seed}) for _ in range(2))
    return {"main": main, "exploiter": exploiter, "main-0": main}, {"generation": 0, "win_rates": {"main-0": 0.5}}


def load_league(saved: Path) -> tuple[dict, dict]:
    policies = headrace.load_policies_from_checkpoint(saved, policy_classes=[Board])
    return policies, json.loads((saved / "league.json").read_text())


def train(args: argparse.Namespace, writer: Any = None) -> list[dict]:
    """Returns the results against the random player: before training, and after every fourth generation."""
    torch.set_num_threads(1)  # The other cores are the workers'.
    saved = max(saves_in(args.checkpoint), default=None) if args.checkpoint else None
    policies, progress = load_league(saved) if saved else new_league(args.seed)
    opponents, began, results = Opponents(progress["win_rates"]), time.monotonic(), []
    optimisers = {
        name: torch.optim.Adam(policies[name].module.parameters(), LEARNING_RATE, betas=(0.0, 0.999))
        for name in ("main", "exploiter")
    }

    def learn(name: str, opponent: headrace.StrategySpec | str) -> None:
        """The other policies are frozen, so each batch holds only the main policy's steps."""
        stream.workers.set_policies_to_train([name])
        stream.workers.set_policy_mapping_fn(partial(seating, name, opponent))
        enough = stream.stats()["num_steps_delivered"] + args.steps_per_generation // 2
        while stream.stats()["num_steps_delivered"] < enough:
            optimisers[name].zero_grad()
            impala_loss(policies[name], headrace.to_torch(stream.next_batch()[name].time_major())).backward()
            optimisers[name].step()
            episodes = stream.pop_episodes()
            opponents.note(episodes)
            if writer:
                log(writer, stream, episodes)

    def report(generation: int) -> None:
        shares, steps = against_random(policies["main"], args.games, args.seed), stream.stats()["num_steps_delivered"]
        results.append(
            shares | {"snapshots": generation + 1, "agent_steps": steps, "win_rates": dict(opponents.win_rates)}
        )
        told = "  ".join(f"{name} {share:6.1%}" for name, share in shares.items())
        print(
            f"{time.monotonic() - began:5.1f} s  {steps:>8,} steps  {len(opponents.win_rates):3} opponents  {told}",
            flush=True,
        )

    with headrace.sample_stream(
        env=ENV,
        policies=policies,
        policies_to_train=["main"],
        policy_mapping_fn=partial(seating, "main", opponents.strategy),
        deliver_frozen=False,
        policy_map_capacity=args.capacity,
        num_workers=args.num_workers,
        num_envs_per_worker=16,
        rollout_fragment_length=8,
        train_batch_size=256,
        broadcast_interval=1,
        deterministic=args.deterministic,
        seed=args.seed,
        resume_from=saved and saved / "stream.zip",
    ) as stream:
        report(progress["generation"])
        for generation in range(progress["generation"] + 1, args.generations + 1):
            opponents.reweigh()
            learn("main", opponents.strategy)
            opponents.add(stream.workers, f"main-{generation}", policies["main"], args.opponents)
            if generation % EXPLOITER_EVERY == 0:
                learn("exploiter", "main")
                opponents.add(stream.workers, f"exploiter-{generation}", policies["exploiter"], args.opponents)
            if args.checkpoint:
                save(args.checkpoint, generation, stream, opponents)
            if generation % 4 == 0 or generation == args.generations:
                report(generation)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--num-workers", type=int, default=2, help="0 samples in this process, without Ray")
    parser.add_argument("--generations", type=int, default=16, help="how many snapshots of the main policy to take")
    parser.add_argument("--opponents", type=int, default=8, help="the most snapshots in the league")
    parser.add_argument("--steps-per-generation", type=int, default=8000, help="moves of both players")
    parser.add_argument("--capacity", type=int, default=4, help="policies that stay in a worker's memory when idle")
    parser.add_argument("--games", type=int, default=500, help="games of each match against the random player")
    parser.add_argument("--deterministic", action="store_true", help="make the run repeatable")
    parser.add_argument("--checkpoint", type=Path, metavar="DIR", help="save here, and resume from what is here")
    parser.add_argument("--logdir", metavar="DIR", help="write for TensorBoard (needs tensorboard)")
    parser.add_argument("--json", action="store_true", help="end with the results as one line of JSON")
    args = parser.parse_args()
    if args.opponents < 1:
        parser.error("--opponents must be at least 1")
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
