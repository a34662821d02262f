"""Draws the example learners' curves as one picture, with a panel for each task and a line for each seed.

It reads FOLDER/TASK-seedN.csv, as an example writes it with --csv: the columns env_steps, seconds and score.
"""

import argparse
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

DOCS = Path(__file__).resolve().parents[2] / "docs"
COLOURS = ("#1667b8", "#e08214", "#1b9e77", "#7b3294", "#555555")


class Task(NamedTuple):
    title: str
    published: float
    source: str
    """docs/learning.md cites each."""
    score: str = "mean return of the last 100 episodes"
    legend: str = "lower right"


TASKS = {
    "ppo-hopper": Task("PPO on Hopper-v5", 2383, "CleanRL's PPO on v4, at 1 M steps"),
    "ppo-invertedpendulum": Task("PPO on InvertedPendulum-v5", 963, "CleanRL's PPO on v4"),
    "dqn-lunarlander": Task("DQN on LunarLander-v3", 154, "RL Zoo's DQN on v2, at 100 k steps", "return in evaluation"),
    "impala-pong": Task("IMPALA on Pong, 42 x 42 pixels", 17.3, "RL Zoo's A2C, at 10 M steps", legend="center left"),
}


def draw_panel(axes: Axes, task: Task, files: list[Path]) -> None:
    axes.set_prop_cycle(color=COLOURS)
    for file in files:
        curve = np.genfromtxt(file, delimiter=",", names=True)
        axes.plot(curve["env_steps"], curve["score"], linewidth=1.4, label=f"seed {file.stem.rpartition('seed')[2]}")
    axes.axhline(task.published, color="#777777", linestyle="--", linewidth=1, label=task.source)
    axes.set_title(task.title, loc="left", fontsize=11, fontweight="bold")
    axes.set(xlabel="environment steps", ylabel=task.score, xlim=(0, None))
    axes.xaxis.set_major_formatter(EngFormatter())
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#eeeeee")
    axes.legend(loc=task.legend, ncols=1 if len(files) < 4 else 2, fontsize=8, frameon=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, nargs="?", default=DOCS / "curves", help="default: docs/curves")
    parser.add_argument("--output", type=Path, default=DOCS / "learning.png", help="default: docs/learning.png")
    args = parser.parse_args()
    page = Figure(figsize=(11, 7), facecolor="white", layout="constrained")
    for axes, (name, task) in zip(page.subplots(2, 2).flat, TASKS.items(), strict=True):
        if not (files := sorted(args.folder.glob(f"{name}-seed*.csv"))):
            sys.exit(f"error: {args.folder} has no {name}-seedN.csv")
        draw_panel(axes, task, files)
    page.savefig(args.output, dpi=130)


if __name__ == "__main__":
    main()
