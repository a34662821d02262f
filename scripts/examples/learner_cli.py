"""What the example learners share: flags, the progress line, TensorBoard, the plot and the JSON. Import it first."""

import argparse
import json
import math
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import headrace

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

STARTED = time.monotonic()  # The reported seconds include the imports of torch and Ray.


def make_parser(description: str, max_steps: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--num-workers", type=int, default=2, help="0 samples in this process, without Ray")
    parser.add_argument("--max-steps", type=int, default=max_steps, help="stop after this many environment steps")
    parser.add_argument("--deterministic", action="store_true", help="make the run repeatable")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the learning curve (needs headrace[plot])")
    parser.add_argument("--logdir", type=Path, metavar="DIR", help="write for TensorBoard (needs tensorboard)")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="write the learning curve")
    parser.add_argument("--json", action="store_true", help="end with the result as one line of JSON")
    return parser


class Progress:
    """Keeps the learning curve, and prints a line about once a second."""

    def __init__(self, max_steps: int, writer: "SummaryWriter | None") -> None:
        self._writer = writer
        self.curve: list[dict] = []
        self.score = "episode_return_mean"
        """The statistic that --csv and --plot show. They skip the points of the curve that lack it."""
        self._max_steps = max_steps
        self._next_line = 0.0

    def finished(
        self, stream: headrace.SampleStream, *, target_return: float = math.inf, max_seconds: float = math.inf
    ) -> bool:
        """Records one update, and says whether it should be the last."""
        stats = stream.stats()
        mean, steps, seconds = stats["episode_return_mean"], stats["num_steps_delivered"], time.monotonic() - STARTED
        self.curve.append({"episode_return_mean": mean, "env_steps": steps, "seconds": round(seconds, 2)})
        solved = mean >= target_return and stats["episodes"] >= 100
        done = solved or steps >= self._max_steps or seconds >= max_seconds
        if done or seconds >= self._next_line:
            lag, self._next_line = stats["policy_lag_mean"], seconds + 1
            print(f"{seconds:6.1f} s  {steps:>9,} steps  return {mean:7.2f}  policy lag {lag:.1f}", flush=True)
            for name, value in stats.items() if self._writer else ():
                self._writer.add_scalar(f"stream/{name}", value, steps)
        for episode in stream.pop_episodes() if self._writer else ():
            self._writer.add_scalar("episode/return", episode.episode_return, steps)
            self._writer.add_scalar("episode/length", episode.length, steps)
        return done


def run(parser: argparse.ArgumentParser, train: Callable[[argparse.Namespace, Progress], None]) -> None:
    args = parser.parse_args()
    if args.plot and not find_spec("matplotlib"):
        parser.error("--plot needs the extra headrace[plot]")
    if args.logdir and not find_spec("tensorboard"):
        parser.error("--logdir needs tensorboard: pip install tensorboard")
    if args.logdir:
        from torch.utils.tensorboard import SummaryWriter
    try:
        with SummaryWriter(args.logdir) if args.logdir else nullcontext() as writer:
            progress = Progress(args.max_steps, writer)
            train(args, progress)
    except headrace.HeadraceError as error:
        sys.exit(f"error: {error}")

    curve = progress.curve
    if args.json:  # JSON has no NaN, which is the mean until an episode ends.
        print(json.dumps({key: None if math.isnan(value) else value for key, value in curve[-1].items()}))
    scored = [point for point in curve if progress.score in point]
    if args.csv:
        args.csv.parent.mkdir(parents=True, exist_ok=True)
        rows = (f"{point['env_steps']},{point['seconds']},{point[progress.score]:.6g}\n" for point in scored)
        args.csv.write_text("env_steps,seconds,score\n" + "".join(rows))
    if args.plot:
        from matplotlib.figure import Figure

        axes = Figure(layout="tight").add_subplot(title=parser.prog, xlabel="environment steps", ylabel="mean return")
        axes.plot([point["env_steps"] for point in scored], [point[progress.score] for point in scored])
        args.plot.parent.mkdir(parents=True, exist_ok=True)
        axes.figure.savefig(args.plot)
