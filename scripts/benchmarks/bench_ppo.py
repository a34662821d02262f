"""Races scripts/examples/ppo_mujoco.py against Stable-Baselines3's PPO to a mean return, by the clock.

A run is timed from its process's start to its exit, and ends when the mean return of its last 100 training episodes
reaches the target. The learners take turns, seed by seed, so each has the whole machine and a slow spell falls on all.
Stable-Baselines3 gets a virtual environment of its own, normalised observations and rewards, and several settings. Each
of them runs with the threads and the kind of vector env that were fastest for it in a short trial. It needs
gymnasium[mujoco], and a quiet machine.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import time
from importlib.metadata import version
from itertools import product
from pathlib import Path
from statistics import median
from typing import NamedTuple

from comparison.peers import TORCH

HERE = Path(__file__).resolve().parent
SB3 = "stable-baselines3==2.9.2"
TIMEOUT_S = 3600
TRIAL_S = 15

# The number of envs, and PPO's arguments.
SETTINGS = {
    "defaults": (1, {}),
    "defaults, 16 envs": (16, {"n_steps": 128}),
    # Hopper-v4 in rl_zoo3 2.9.2, hyperparams/ppo.yml.
    "RL Zoo's for Hopper": (
        1,
        {
            "n_steps": 512,
            "batch_size": 32,
            "n_epochs": 5,
            "gamma": 0.999,
            "gae_lambda": 0.99,
            "learning_rate": 9.80828e-05,
            "ent_coef": 0.00229519,
            "vf_coef": 0.835671,
            "max_grad_norm": 0.7,
            "policy_kwargs": {
                "log_std_init": -2,
                "ortho_init": False,
                "activation_fn": "ReLU",
                "net_arch": {"pi": [256, 256], "vf": [256, 256]},
            },
        },
    ),
    # Its arguments have no learning rate for the critic alone, so this one is between the example's two.
    "ppo_mujoco.py's": (
        16,
        {
            "n_steps": 64,
            "batch_size": 256,
            "n_epochs": 5,
            "gamma": 0.995,
            "learning_rate": 1e-3,
            "anneal": True,
            "layer_norm": True,
            "policy_kwargs": {"log_std_init": -0.4, "optimizer_kwargs": {"eps": 1e-5, "fused": True}},
        },
    ),
    # The best that we know for its own networks on Hopper.
    "tuned": (
        16,
        {
            "n_steps": 128,
            "batch_size": 256,
            "gamma": 0.995,
            "gae_lambda": 0.97,
            "learning_rate": 1e-3,
            "anneal": True,
            "policy_kwargs": {"optimizer_kwargs": {"eps": 1e-5, "fused": True}},
        },
    ),
}


class Run(NamedTuple):
    seconds: float
    steps: int
    reached: bool

    def __str__(self) -> str:
        return f"{'' if self.reached else 'not in '}{self.seconds:.0f} s, {self.steps:,} steps"


def output_of(*command: object) -> str:
    # Each side sets its own threads.
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=TIMEOUT_S, env=environment)
    if done.returncode:
        sys.exit(f"error: `{' '.join(done.args)}` failed:\n{done.stderr[-4000:]}")
    return done.stdout


def install_sb3(home: Path) -> Path:
    """With the Gymnasium and MuJoCo that Headrace has here. torch goes first, so that nothing brings another."""
    python = home / "bin" / "python"
    if not python.exists():
        output_of(sys.executable, "-m", "venv", home)
    same = f"gymnasium[mujoco]=={version('gymnasium')}", f"mujoco=={version('mujoco')}"
    for packages in ([TORCH], [TORCH, SB3, *same]):
        output_of(python, "-m", "pip", "install", *packages)
    return python


def timed(command: list[object], target: float) -> Run:
    began = time.perf_counter()
    result = json.loads(output_of(*command).splitlines()[-1])
    score = result["episode_return_mean"]
    return Run(time.perf_counter() - began, result["env_steps"], score is not None and score >= target)


def sb3_command(python: Path, setting: str, seconds: float, **arguments: object) -> list[object]:
    num_envs, options = SETTINGS[setting]
    arguments |= {"num_envs": num_envs, "options": options, "deadline": time.time() + seconds}
    return [python, HERE / "sb3_ppo.py", json.dumps(arguments)]


def fastest_layout(python: Path, setting: str, env: str, threads: list[int]) -> dict[str, int]:
    def rate(layout: dict[str, int]) -> float:
        trial = {"env": env, "seed": 0, "target": math.inf, "max_steps": 1_000_000}
        found = json.loads(output_of(*sb3_command(python, setting, TRIAL_S, **trial, **layout)).splitlines()[-1])
        print(f"Trial of {setting}, {layout}: {found['steps_per_s']:,.0f} steps/s", file=sys.stderr)
        return found["steps_per_s"]

    kinds = (False, True) if SETTINGS[setting][0] > 1 else (False,)
    return max(({"processes": kind, "threads": count} for kind, count in product(kinds, threads)), key=rate)


def print_table(results: dict[str, list[Run]], seeds: list[int]) -> None:
    print("| Learner | Median |", " | ".join(f"Seed {seed}" for seed in seeds), "|")
    print("|---|" + "--:|" * (len(seeds) + 1))
    for name, runs in results.items():
        middle = median(run.seconds if run.reached else math.inf for run in runs)
        print("|", " | ".join([name, f"{middle:.0f} s" if middle < math.inf else "not reached", *map(str, runs)]), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--env", default="Hopper-v5")
    add("--target", type=float, default=2000)
    add("--max-steps", type=int, default=1_000_000)
    add("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    add("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS), help="those of Stable-Baselines3 to run")
    add("--threads", type=int, nargs="+", default=sorted({1, os.cpu_count() or 1}), help="those of torch to try for it")
    add("--cutoff", type=float, default=2, help="stop its runs at this many times Headrace's on the same seed")
    add("--peers-dir", type=Path, default=HERE.parents[1] / ".peers", help="where it is installed (default: .peers)")
    add("--curves", type=Path, metavar="DIR", help="write Headrace's curves here, for plot_curves.py")
    args = parser.parse_args()
    if args.cutoff < 1:
        parser.error("--cutoff must be 1 or more, or a run that would win could be stopped")
    python = install_sb3(args.peers_dir.absolute() / "sb3")
    layouts = {setting: fastest_layout(python, setting, args.env, args.threads) for setting in args.settings}

    example = [sys.executable, HERE.parent / "examples" / "ppo_mujoco.py", "--json", "--evaluate-every=0"]
    example += [f"--env={args.env}", f"--target-return={args.target}", f"--max-steps={args.max_steps}"]
    race = {"env": args.env, "target": args.target, "max_steps": args.max_steps}
    results: dict[str, list[Run]] = {}

    def enter(name: str, command: list[object]) -> Run:
        results.setdefault(name, []).append(run := timed(command, args.target))
        print(f"{name}: {run}", file=sys.stderr)
        return run

    task = args.env.partition("-")[0].lower()
    for seed in args.seeds:
        curve = ["--csv", args.curves / f"ppo-{task}-seed{seed}.csv"] if args.curves else []
        seconds = min(args.cutoff * enter("Headrace", [*example, f"--seed={seed}", *curve]).seconds, TIMEOUT_S - 60)
        for setting, layout in layouts.items():
            kind = "SubprocVecEnv" if layout["processes"] else "DummyVecEnv"
            name = f"SB3, {setting} ({kind}, threads: {layout['threads']})"
            enter(name, sb3_command(python, setting, seconds, seed=seed, **race, **layout))
    print_table(results, args.seeds)


if __name__ == "__main__":
    main()
