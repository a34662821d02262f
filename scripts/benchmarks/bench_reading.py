"""Measures how fast recordings are read, beside another checkout, and the memory that a shuffled pass takes.

It needs the extras `atari` and `offline`. Each figure comes from a process of its own.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from bench_recording import write

import headrace

# It uses only what the first release has, unless it is given options.
READ = """
import ast, resource, sys, time, zlib
import headrace, pyarrow.parquet

read_recording, options = headrace.read_recording, ast.literal_eval(sys.argv[2])
steps, seconds, checksum, start = 0, 0.0, 0, time.perf_counter()
for batch in read_recording(sys.argv[1], **options):
    seconds += time.perf_counter() - start
    steps += batch.count
    if not options:
        checksum = sum(zlib.crc32(row) for name in ("obs", "new_obs") for row in batch[name]) + checksum
    start = time.perf_counter()
seconds += time.perf_counter() - start
try:  # On Linux, getrusage's figure is inherited from the parent process.
    peak = int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) / 1024
except FileNotFoundError:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
print(steps / seconds, peak, checksum)
"""
SHUFFLED = {
    "CartPole": ({"batch_size": 256, "shuffle_buffer": 100_000}, 200_000),
    "Pong": ({"batch_size": 32, "shuffle_buffer": 2_000}, 8_000),
}


def read(folder: str, source: Path, **options: object) -> tuple[float, float, int]:
    """Steps a second, peak MiB, and a checksum of the observations. `source` is the folder that holds the package."""
    environment = os.environ | {"PYTHONPATH": str(source)}
    command = [sys.executable, "-c", READ, folder, repr(options)]
    printed = subprocess.run(command, env=environment, cwd=folder, stdout=subprocess.PIPE, check=True, timeout=600)
    rate, peak, checksum = printed.stdout.split()
    return float(rate), float(peak), int(checksum)


def speed(sources: dict[str, Path], rounds: int) -> None:
    """The checkouts take turns on the same files, so that a drift in the machine's speed falls on both alike."""
    with tempfile.TemporaryDirectory() as folder:
        write(folder, "Pong", 16_000, episodes=False)
        results = [{name: read(folder, source) for name, source in sources.items()} for _ in range(rounds)]
    if len({checksum for result in results for _, _, checksum in result.values()}) > 1:
        sys.exit("The readers gave different observations.")
    for name in sources:
        print(f"Pong, step rows, {name}: {statistics.median(result[name][0] for result in results):,.0f} steps/s")
    if "baseline" in sources:
        ratios = [result["this"][0] / result["baseline"][0] for result in results]
        print(f"{statistics.median(ratios):.1f} times as fast ({min(ratios):.1f} to {max(ratios):.1f})")


def memory(name: str, source: Path, rounds: int) -> None:
    """The largest recording is ten links to each file of the one before, which spares the sampling."""
    options, fewer = SHUFFLED[name]
    with tempfile.TemporaryDirectory() as root:
        write(f"{root}/1", name, fewer, episodes=False)
        write(f"{root}/10", name, 10 * fewer, episodes=False)
        for copy in range(10):
            shutil.copytree(f"{root}/10", f"{root}/100/{copy}", copy_function=os.link)
        for times in (1, 10, 100):
            peaks = [read(f"{root}/{times}", source, seed=seed, **options)[1] for seed in range(rounds)]
            spread = f"{statistics.median(peaks):.0f} MiB ({min(peaks):.0f} to {max(peaks):.0f})"
            print(f"{name}, {times * fewer:,} steps, {options}: {spread}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["speed", "memory"], help="measure just this")
    parser.add_argument("--env", choices=list(SHUFFLED), help="for memory, just this environment")
    parser.add_argument("--baseline", type=Path, help="another checkout of Headrace, to read the same files with")
    parser.add_argument("--rounds", type=int, default=5, help="runs for each figure (default: %(default)s)")
    arguments = parser.parse_args()
    sources = {"this": Path(headrace.__file__).parents[1]}
    if arguments.baseline:
        sources["baseline"] = arguments.baseline.resolve() / "src"
        if not (sources["baseline"] / "headrace").is_dir():
            parser.error(f"{arguments.baseline} is no checkout of Headrace: it lacks src/headrace")
    if arguments.only != "memory":
        speed(sources, arguments.rounds)
    if arguments.only != "speed":
        for name in [arguments.env] if arguments.env else SHUFFLED:
            memory(name, sources["this"], arguments.rounds)


if __name__ == "__main__":
    main()
