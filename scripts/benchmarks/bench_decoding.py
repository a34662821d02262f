"""Measures how fast a stream turns ready-compressed fragments into train batches, beside another checkout.

The batches are replayed, so nothing is sampled meanwhile. Run it on an idle machine: where the other cores are
busy, the scheduler may put all decoding threads on one. It needs the extra `atari`.
"""

import argparse
import os
import statistics
import subprocess
import sys
from pathlib import Path

import headrace

# For each line with an env and a batch size that it reads, it prints the steps a second of one short turn.
CONTESTANT = """
import sys, time
import headrace

options = dict(num_workers=0, num_envs_per_worker=8, replay_proportion=1e6, replay_buffer_num_slots=16, seed=0)
streams = {}
for line in sys.stdin:
    env, size = line.split()
    if line not in streams:
        streams[line] = headrace.sample_stream(env, train_batch_size=int(size), **options)
    for _ in range(8):
        streams[line].next_batch()
    steps, start = 0, time.perf_counter()
    while time.perf_counter() - start < 0.15:
        batch = streams[line].next_batch()
        steps += batch.count
    assert batch["replayed"].all()
    print(steps / (time.perf_counter() - start), flush=True)
for stream in streams.values():
    stream.close()
"""
CASES = [("ALE/Breakout-v5", 2000), ("ALE/Breakout-v5", 500), ("ALE/Breakout-v5", 100), ("CartPole-v1", 500)]


def start(source: Path) -> subprocess.Popen[str]:
    environment = os.environ | {"PYTHONPATH": str(source)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", CONTESTANT], env=environment, cwd=source, text=True, **pipes)


def turn(contestant: subprocess.Popen[str], env: str, size: int) -> float:
    print(env, size, file=contestant.stdin, flush=True)
    return float(contestant.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", type=Path, help="another checkout of Headrace")
    parser.add_argument("--rounds", type=int, default=11, help="turns for each figure (default: %(default)s)")
    arguments = parser.parse_args()
    baseline = arguments.baseline.resolve() / "src"
    if not (baseline / "headrace").is_dir():
        parser.error(f"{arguments.baseline} is no checkout of Headrace: it lacks src/headrace")
    with start(Path(headrace.__file__).parents[1]) as this, start(baseline) as other:
        for env, size in CASES:
            rates = [(turn(this, env, size), turn(other, env, size)) for _ in range(arguments.rounds)]
            ours, theirs = map(statistics.median, zip(*rates, strict=True))
            ratios = [own / other_rate for own, other_rate in rates]
            print(
                f"{env}, batches of {size:,}: {ours:,.0f} steps/s, baseline {theirs:,.0f}; "
                f"{statistics.median(ratios):.2f} times ({min(ratios):.2f} to {max(ratios):.2f})",
                flush=True,
            )


if __name__ == "__main__":
    main()
